"""Direct preference optimisation with TRL's `DPOTrainer`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from expost.data.messages import get_completion_text
from expost.data.records import Row
from expost.generator.backends.transformers.causal_model import CausalModel
from expost.rlhf import trl_setup
from expost.rlhf.config import RlhfConfig
from expost.rlhf.measurement import Sampler
from expost.rlhf.method import Objective
from expost.rlhf.shared_prompts import can_share_prompts


class DpoMethod:
    """Trains on `prompts_per_step` pairs per step, rounded up to whole microbatches.

    DPO draws no samples, so each step also samples that many answers to measure reward and KL.
    """

    # Of DPO's implicit reward, which is the log-odds of a preference.
    reward_std = 1.0
    # The loss has no gradient on pairs that are ranked correctly, so raising β does not lower KL.
    has_kl_feedback = False

    def __init__(
        self,
        model: CausalModel,
        objective: Objective,
        config: RlhfConfig,
        work_directory: Path,
        optimizers: tuple[Any, Any],
    ):
        self.model, self.objective = model, objective
        self.example_count = len(objective.pairs)
        microbatch_count = trl_setup.get_microbatch_count(config)
        microbatch_size = math.ceil(config.prompts_per_step / microbatch_count)
        self.examples_per_step = microbatch_size * microbatch_count
        self._examples = [self._encode_pair(*pair) for pair in objective.pairs]
        arguments = DPOConfig(
            **trl_setup.build_preference_arguments(config, work_directory),
            per_device_train_batch_size=microbatch_size,
            train_sampling_strategy="sequential",
            max_length=None,
        )
        # TRL tokenizes the constructor's dataset, and would append an end token to a truncated
        # completion. So the constructor gets a placeholder, which `build_dataset` replaces.
        placeholder = dict.fromkeys(("prompt", "chosen", "rejected"), model.tokenizer.eos_token)
        self.trainer = DPOTrainer(
            model.network,
            args=arguments,
            train_dataset=Dataset.from_list([placeholder]),
            processing_class=model.tokenizer,
            optimizers=optimizers,
        )
        self._sampler = Sampler(model, self.trainer, objective, can_share_prompts(model, config))

    def _encode_pair(self, chosen: Row, rejected: Row) -> dict[str, list[int]]:
        example = {
            "prompt_ids": self.model.encode_prompt(chosen.prompt, self.objective.sampling)[0]
        }
        for key, row in {"chosen_ids": chosen, "rejected_ids": rejected}.items():
            text = get_completion_text(row.completion)
            example[key] = self.model.encode_completion(text, row.finish_reason != "length")
        return example

    def build_dataset(self, indices: Sequence[int]) -> Dataset:
        """Return the tokenized pairs with `indices`, in that order."""
        return Dataset.from_list([self._examples[index] for index in indices])

    def measure_step(self, logs: dict[str, float]) -> dict[str, float]:
        """Sample from the current model, and return the metrics of those answers."""
        return self._sampler.measure(self.examples_per_step)
