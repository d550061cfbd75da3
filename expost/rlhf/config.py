"""The settings of an RLHF run."""

from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from expost.stats.best_of_n import compute_kl_bound
from expost.utils.settings import PathOrHubId, StrictModel

LORA_LEARNING_RATE = 5e-4
FULL_LEARNING_RATE = 3e-6
# Settings that do not affect the result, so a run can resume after they change.
EXECUTION_SETTINGS = {
    "checkpoint_steps",
    "gradient_checkpointing",
    "report_to",
    "shard",
    "vllm",
    "vllm_memory_share",
    "vllm_sleep",
    "vllm_tensor_parallel_size",
}
DEFAULT_KL_PRICE = 0.05

KlPrice = Annotated[float, Field(gt=0)]


class KlPenalty(NamedTuple):
    """A fixed `price` per nat of KL, or a price that is adjusted to reach the KL of `best_of`."""

    price: float | None = None
    best_of: int | None = None

    @property
    def target_kl(self) -> float | None:
        """The KL of selecting the best of `best_of` samples, in nats."""
        return float(compute_kl_bound(np.array(self.best_of))) if self.best_of else None

    def format_label(self, symbol: str = "λ") -> str:
        """Return a label such as "λ=0.05" or "at the KL of best of 4"."""
        if self.best_of:
            return f"at the KL of best of {self.best_of}"
        return f"{symbol}={self.price:g}"


class RlhfConfig(StrictModel):
    """The hyperparameters of RLHF and of optional fine-tuning before it. See docs/rlhf.md."""

    lambdas: list[KlPrice] = Field(default=[DEFAULT_KL_PRICE], min_length=1)
    match_best_of: list[Annotated[int, Field(ge=2, le=1_000_000)]] = Field(default_factory=list)
    reward_clip: tuple[float, float] | None = None

    steps: int = Field(default=200, ge=1)
    plateau_steps: int | None = Field(default=None, ge=2)
    prompts_per_step: int = Field(default=8, ge=1)
    samples_per_prompt: int = Field(default=4, ge=2)
    learning_rate: float | None = Field(default=None, gt=0)
    lora_rank: int = Field(default=16, ge=0)

    fine_tune_on: list[PathOrHubId] = Field(default_factory=list)
    fine_tune_epochs: float = Field(default=1, gt=0)

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    gradient_accumulation: int = Field(default=1, ge=1)
    gradient_checkpointing: bool = False
    shard: bool = False
    vllm: bool = False
    vllm_memory_share: float = Field(default=0.5, gt=0, lt=1)
    vllm_sleep: bool = True
    vllm_tensor_parallel_size: int = Field(default=1, ge=1)
    checkpoint_steps: int = Field(default=20, ge=1)
    report_to: list[str] = Field(default_factory=list)
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.reward_clip and self.reward_clip[0] >= self.reward_clip[1]:
            raise ValueError(
                f"reward_clip must be [min, max] with min < max; got {list(self.reward_clip)}"
            )
        for name in ("lambdas", "match_best_of"):
            values = getattr(self, name)
            if len(set(values)) < len(values):
                raise ValueError(f"{name} must be unique; got {values}")
        if self.match_best_of and self.lambdas != [DEFAULT_KL_PRICE]:
            raise ValueError("match_best_of chooses λ, so it can't be combined with lambdas")
        if self.plateau_steps and self.steps < 3 * self.plateau_steps:
            raise ValueError(
                f"steps={self.steps} must be at least 3 × plateau_steps={self.plateau_steps}: two "
                "windows to compare, and one in which the learning rate decays"
            )
        return self

    @property
    def kl_penalties(self) -> list[KlPenalty]:
        """One entry per run: those of `match_best_of`, or else those of `lambdas`."""
        if self.match_best_of:
            return [KlPenalty(best_of=n) for n in self.match_best_of]
        return [KlPenalty(price=price) for price in self.lambdas]

    @property
    def effective_learning_rate(self) -> float:
        """`learning_rate` if set, or else the default for LoRA or for full training."""
        return self.learning_rate or (LORA_LEARNING_RATE if self.lora_rank else FULL_LEARNING_RATE)
