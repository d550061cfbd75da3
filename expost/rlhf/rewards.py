"""The reward that RLHF and best-of-n optimise: w·q, optionally mixed with a spurious feature."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from pydantic import Field

from expost.data.messages import Text, get_completion_text
from expost.data.records import Row
from expost.errors import InputError
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.stats.arrays import Floats
from expost.utils.functions import compute_source_digest, load_function
from expost.utils.settings import FunctionName, StrictModel

if TYPE_CHECKING:
    from expost.scorer.scorer import Scorer


class RewardFunction(Protocol):
    """The signature that TRL's trainers expect of `reward_funcs`."""

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any
    ) -> list[float]:
        """Return one reward for each pair of a prompt and its completion."""


def make_reward_function(
    scorer: Scorer | str | Path, policy: Policy | str | Path | None = None
) -> RewardFunction:
    """Return a reward function for TRL's trainers, such as `RLOOTrainer` and `GRPOTrainer`.

    The reward is the quality q, from 0 to 1, computed from the scores that the router would see.
    Prompts and completions may be strings or lists of messages. Other keywords are ignored.

    Args:
        scorer: A scorer, or its directory.
        policy: A policy, or its file. Only its `weights` affect the reward. Without them, q is the
            product of the scores.

    Raises:
        InputError: If the scorer or policy can't be loaded, or `weights` names a criterion that
            the scorer lacks.
    """
    if isinstance(policy, str | Path):
        policy = Policy.load(policy)
    if isinstance(scorer, str | Path):
        from expost.scorer.scorer import Scorer

        scorer = Scorer.load(scorer)
    weights = policy.weights if policy else None
    compiled_policy = CompiledPolicy(Policy(weights=weights), scorer.criteria)

    # TRL logs the reward under this function's name.
    def expost_reward(
        prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any
    ) -> list[float]:
        if isinstance(prompts, str) or isinstance(completions, str):
            raise InputError("prompts and completions must be lists, with one entry per candidate.")
        if len(prompts) != len(completions):
            raise InputError(
                f"got {len(prompts)} prompts and {len(completions)} completions; expected one "
                "prompt per completion."
            )
        scores = scorer.score_many(list(zip(prompts, completions, strict=True)))
        return list(compiled_policy.aggregate_scores(scores).tolist())

    return expost_reward


class SpuriousReward(StrictModel):
    """A misspecified reward, r = alpha·q + (1 − alpha)·s, where s is a spurious feature.

    Attributes:
        feature: "length", or the name of a function of `(prompt, completion)`.
        alpha: The weight of the quality q.
        full_length: The character count at which the "length" feature reaches 1.
    """

    feature: FunctionName = "length"
    alpha: float = Field(default=0.5, ge=0, le=1)
    full_length: int = Field(default=200, ge=1)

    @property
    def definition(self) -> list[Any]:
        """The values that determine the reward, for use in cache keys."""
        is_length = self.feature == "length"
        feature = (
            self.full_length if is_length else compute_source_digest(load_function(self.feature))
        )
        return [self.alpha, self.feature.rpartition(":")[2], feature]

    def measure(self) -> Callable[[Sequence[Row]], Floats]:
        """Load the feature, and return a function that computes it for a sequence of rows."""
        function = (
            self._compute_relative_length
            if self.feature == "length"
            else load_function(self.feature)
        )

        def compute_feature(rows: Sequence[Row]) -> Floats:
            try:
                values = [float(function(row.prompt, row.completion)) for row in rows]
            except Exception as error:
                raise InputError(f"{self.feature} failed: {error!r}") from None
            if not np.isfinite(values).all():
                raise InputError(
                    f"{self.feature} must return a finite number, not NaN or infinity."
                )
            return np.array(values)

        return compute_feature

    def mix(self, quality: Floats, feature: Floats) -> Floats:
        """Return the weighted mean of `quality` and `feature`."""
        return self.alpha * quality + (1 - self.alpha) * feature

    def wrap(self, reward: RewardFunction) -> RewardFunction:
        """Return a reward function that mixes `reward` with the feature."""
        compute_feature = self.measure()

        def compute_mixed_reward(
            prompts: Sequence[Text], completions: Sequence[Text], **kwargs: Any
        ) -> list[float]:
            quality = np.array(reward(prompts, completions))
            rows = [Row(*candidate) for candidate in zip(prompts, completions, strict=True)]
            return list(self.mix(quality, compute_feature(rows)).tolist())

        return compute_mixed_reward

    def _compute_relative_length(self, _: Any, completion: Any) -> float:
        return min(1.0, len(get_completion_text(completion)) / self.full_length)
