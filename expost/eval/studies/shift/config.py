"""The settings of an objective-shift study."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from expost.eval.studies.inputs import ScorerRecipe
from expost.generator import Sampling
from expost.rlhf.config import KlPenalty, KlPrice, RlhfConfig
from expost.rlhf.rewards import SpuriousReward
from expost.router.policy.config import MAX_SAMPLES, Policy
from expost.scorer.training.config import TrainConfig
from expost.stats.arrays import Floats
from expost.utils.settings import FunctionName, PathOrHubId, StrictModel

Weights = Annotated[
    dict[str, Any], AfterValidator(lambda value: Policy.parse({"weights": value}, "it").weights)
]
DEFAULT_KL_PRICES = [0.3, 0.1, 0.03]
DEFAULT_DPO_BETA = 0.1


class GoldConfig(StrictModel):
    """The source of gold labels: exactly one of `function`, `judge` and `pool`."""

    function: FunctionName | None = None
    judge: PathOrHubId | None = None
    model: str | None = None
    questions: dict[str, str] = Field(default_factory=dict)
    pool: PathOrHubId | None = None
    criteria: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if sum(source is not None for source in (self.function, self.judge, self.pool)) != 1:
            raise ValueError("give exactly one of `function`, `judge` and `pool`")
        if bool(self.judge) != bool(self.questions) or (self.model and not self.judge):
            raise ValueError(
                "`judge` and `questions` (a yes/no question per criterion) must be given together, "
                "and `model` requires `judge`"
            )
        if self.criteria and not self.pool:
            raise ValueError("`criteria` names the labels of a pool, so it requires `pool`")
        return self


class MisspecifiedReward(SpuriousReward):
    """A reward with a spurious feature. `lambdas` overrides the KL prices for it."""

    lambdas: list[KlPrice] | None = None

    @property
    def spurious(self) -> SpuriousReward:
        """The reward's settings without `lambdas`."""
        return SpuriousReward(**self.model_dump(exclude={"lambdas"}))


class SampledScorerRecipe(StrictModel):
    """A scorer that the study trains on the generator's own answers, labelled by `gold`."""

    prompts: int = Field(ge=1)
    samples: int = Field(default=4, ge=1, le=MAX_SAMPLES)
    training: TrainConfig = TrainConfig()


class DpoSettings(StrictModel):
    """How DPO differs from `rlhf`. An unset key takes its value from there."""

    betas: list[KlPrice] | None = Field(default=None, min_length=1)
    prompts: int | None = Field(default=None, ge=1)
    samples: int | None = Field(default=None, ge=2, le=MAX_SAMPLES)
    pairs_per_step: int | None = Field(default=None, ge=1)
    learning_rate: float | None = Field(default=None, gt=0)

    def get_kl_penalties(self, rlhf: RlhfConfig) -> list[KlPenalty]:
        """Return the penalties of `betas`, or else the KL targets of `rlhf`, or else β = 0.1."""
        if rlhf.match_best_of and not self.betas:
            return _sort_penalties(rlhf.kl_penalties)
        return _sort_penalties([KlPenalty(beta) for beta in self.betas or [DEFAULT_DPO_BETA]])

    def apply(self, rlhf: RlhfConfig) -> RlhfConfig:
        """Return the training settings of a DPO run, which does not sample with vLLM."""
        changes = {
            "prompts_per_step": self.pairs_per_step or rlhf.prompts_per_step,
            "learning_rate": self.learning_rate or rlhf.learning_rate,
            "vllm": False,
        }
        return rlhf.model_copy(update=changes)


def _sort_penalties(penalties: list[KlPenalty]) -> list[KlPenalty]:
    """Return the distinct `penalties`, weakest optimisation first."""
    return sorted(set(penalties), key=lambda penalty: penalty.best_of or -(penalty.price or 0))


# These validate a mapping as one member of a union, so that an error names only its problem.
def _validate_scorer(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, Mapping):
        return value
    recipe = SampledScorerRecipe if "prompts" in value else ScorerRecipe
    return recipe.model_validate(value, context=info.context)


def _validate_dpo(value: Any) -> Any:
    return value if isinstance(value, bool) else DpoSettings.model_validate(value)


class Config(StrictModel):
    """The settings of a shift study. RLHF trains on `weights`; `shifts` apply at deployment."""

    generator: PathOrHubId | None = None
    model: str | None = None
    prompts: PathOrHubId | None = None
    scorer: Annotated[
        PathOrHubId | ScorerRecipe | SampledScorerRecipe, BeforeValidator(_validate_scorer)
    ]
    gold: GoldConfig

    weights: Weights
    shifts: list[Weights] = Field(default_factory=list, max_length=20)
    misspecified: MisspecifiedReward | None = None
    rlhf: RlhfConfig | None = None
    dpo: Annotated[bool | DpoSettings, BeforeValidator(_validate_dpo)] = True
    seeds: list[Annotated[int, Field(ge=0)]] | None = Field(
        default=None, min_length=1, max_length=100
    )
    accelerate: PathOrHubId | None = None

    test_from: PathOrHubId | None = None
    test_prompts: int = Field(default=200, ge=2)
    samples: int = Field(default=32, ge=2, le=MAX_SAMPLES)
    rlhf_samples: int = Field(default=8, ge=2, le=MAX_SAMPLES)
    sample_price: float = Field(default=0.01, ge=0)
    sampling: Sampling = Sampling()
    seed: int = Field(default=0, ge=0)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        generation_keys = {"generator", "model", "prompts", "rlhf", "sampling", "test_prompts"}
        generation_keys |= {"test_from"}
        given_keys = sorted(generation_keys & self.model_fields_set)
        if self.gold.pool and given_keys:
            raise ValueError(
                f"{given_keys[0]}: a labelled pool can't judge new answers. Remove this key, or "
                "give `gold` a function or a judge"
            )
        if not self.gold.pool and not (self.generator and self.prompts):
            raise ValueError("give `generator` and `prompts`, or a labelled pool as `gold.pool`")
        if self.gold.pool and isinstance(self.scorer, SampledScorerRecipe):
            raise ValueError("scorer.prompts needs a generator, and a `gold` function or judge")
        if not self.rlhf and (self.seeds or (self.dpo and "dpo" in self.model_fields_set)):
            raise ValueError("`seeds` and `dpo` apply to training, so they require `rlhf`")
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError(f"seeds must be unique; got {self.seeds}")
        missing_criteria = set(self.criteria) - set(self.gold.questions)
        if self.gold.judge and missing_criteria:
            raise ValueError(f"gold.questions has no entry for criterion {min(missing_criteria)!r}")
        return self

    @property
    def criteria(self) -> list[str]:
        """The criteria with a non-zero weight in `weights` or `shifts`, in order of appearance."""
        names = []
        for weights in (self.weights, *self.shifts):
            names += [name for name, weight in weights.items() if weight]
        return list(dict.fromkeys(names))

    def make_weight_vector(self, weights: dict[str, float]) -> Floats:
        """Return `weights` in the order of `criteria`, normalised to sum to 1."""
        weights_c = np.array([weights.get(name, 0.0) for name in self.criteria])
        return weights_c / weights_c.sum()

    @property
    def dpo_settings(self) -> DpoSettings:
        """`dpo`, or the default settings if that is a boolean."""
        return self.dpo if isinstance(self.dpo, DpoSettings) else DpoSettings()

    def get_kl_penalties(self, misspecified: bool = False) -> list[KlPenalty]:
        """Return the distinct penalties of RLHF and the tilt, weakest optimisation first."""
        override = self.misspecified.lambdas if misspecified and self.misspecified else None
        if self.rlhf and not override:
            return _sort_penalties(self.rlhf.kl_penalties)
        return _sort_penalties([KlPenalty(price) for price in override or DEFAULT_KL_PRICES])
