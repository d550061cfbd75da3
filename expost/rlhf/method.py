"""What a run optimises, and the interface between the training loop and a TRL trainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from datasets import Dataset

from expost.data.messages import Text
from expost.data.records import Row
from expost.generator.base import Sampling
from expost.rlhf.config import KlPenalty
from expost.rlhf.rewards import RewardFunction


@dataclass(frozen=True)
class Objective:
    """The data, reward and KL penalty of one run.

    Attributes:
        prompts: The prompts to sample answers for.
        reward: RLOO maximises it. DPO only measures it.
        penalty: The price of KL from the initial model, or a target for that KL.
        sampling: Provides `temperature` and `max_tokens`.
        pairs: (chosen, rejected) rows. If there are any, the method is DPO.
    """

    prompts: Sequence[Text]
    reward: RewardFunction
    penalty: KlPenalty
    sampling: Sampling
    pairs: Sequence[tuple[Row, Row]] = ()


class Method(Protocol):
    """A TRL trainer, with its data and metrics.

    Attributes:
        trainer: Its `beta` is the KL price.
        example_count: The number of prompts or pairs to train on.
        examples_per_step: How many of them a step takes, over all processes.
        reward_std: The expected standard deviation of the reward that `beta` is relative to.
        has_kl_feedback: Whether changing `beta` during a run controls the KL.
    """

    trainer: Any
    example_count: int
    examples_per_step: int
    reward_std: float
    has_kl_feedback: bool

    def build_dataset(self, indices: Sequence[int]) -> Dataset:
        """Return the examples with `indices`, in that order."""

    def measure_step(self, logs: dict[str, float]) -> dict[str, float]:
        """Return the mean `reward`, `kl` and `tokens` of the step that TRL logged as `logs`."""
