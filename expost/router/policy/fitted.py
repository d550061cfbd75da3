"""The parts of a policy file that `expost tune` writes."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from expost.data.provenance import LabelSource
from expost.stats.arrays import Floats
from expost.utils.settings import StrictModel

# The number of histogram bins of each component of a `Prior`.
BIN_COUNT = 25
# Method 1 routed held-out prompts in file order, so its certificates can be false.
CERTIFICATE_METHOD = 2

Probability = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(gt=0)]


class LinearModel(StrictModel):
    """A model with one field for each feature's weight."""

    @property
    def weights(self) -> Floats:
        """The weights, in the order of the features."""
        return np.array(list(vars(self).values()))

    @classmethod
    def from_weights(cls, weights: Floats) -> Self:
        """Return the model with these `weights`, rounded."""
        return cls(**dict(zip(cls.model_fields, weights.round(4).tolist(), strict=True)))


class Prior(StrictModel):
    """A mixture of histograms of q: the share of prompts and the histogram of each component."""

    shares: list[Weight] = Field(min_length=1)
    histograms: list[list[Weight]]
    # Those of the greedy candidate, where it has its own.
    greedy_histograms: list[list[Weight]] | None = None
    # Those of the fallback generator's candidate, and of the prompt's own score.
    fallback_histograms: list[list[Weight]] | None = None
    prompt_histograms: list[list[Weight]] | None = None

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        optional = self.greedy_histograms, self.fallback_histograms, self.prompt_histograms
        for histograms in (self.histograms, *filter(None, optional)):
            if list(map(len, histograms)) != [BIN_COUNT] * len(self.shares):
                raise ValueError(f"each share needs a histogram of {BIN_COUNT} bins")
        return self


class Correction(LinearModel):
    """A logistic regression of gold on the features of a chosen candidate.

    They are its logit, the mean logit of all drawn, the log of their number, 1, and whether it is
    the greedy candidate.
    """

    own: float = Field(gt=0)
    peers: float
    count: float
    intercept: float
    greedy: float = 0.0


class VoteWeights(LinearModel):
    """The weights of an answer's log-odds against "no answer so far is right".

    The features are log(votes), votes - 1, -log(1 + other candidates), the best and the mean logit
    of its candidates' q, whether the greedy and the fallback candidate gave it, whether it is a
    candidate without an answer, the log of the number drawn, and 1. The defaults here and in
    `StoppingWeights` are near the fit on GSM8K's training pools.
    """

    log_votes: float = 2.0
    votes: float = 0.0
    dissent: float = 0.3
    best_score: float = 0.5
    mean_score: float = 0.5
    greedy: float = 0.0
    fallback: float = 1.5
    unanswered: float = -2.5
    count: float = -0.3
    intercept: float = 0.0


class StoppingWeights(LinearModel):
    """The weights of the log of the saving per further draw, under agreement, in units of `bad`.

    The features are the log of the value of information, of the runner-up's share of the leader's
    probability, of the leader's chance to fail, of the draws so far and of those left, and 1.
    """

    information: float = 0.5
    rival: float = -0.3
    doubt: float = 0.9
    count: float = -0.4
    remaining: float = 0.1
    intercept: float = -2.0


class FallbackTuning(StrictModel):
    """The calibration of the fallback generator with the identity `generator`."""

    generator: str
    correction: Correction
    # The share of its candidates that may be shown and are not uncertifiable.
    usable_share: Probability = 1.0


class Tuning(StrictModel):
    """The fit of `expost tune`. It applies only to this `scorer` fingerprint and `objective`."""

    scorer: str
    objective: str
    prior: Prior
    correction: Correction
    # The identity of the generator that sampled the tuning pool.
    generator: str | None = None
    # The tokens of an average sampled candidate, which is what `costs.sample` is the price of.
    mean_tokens: float | None = Field(default=None, gt=0)
    # The share of those tokens that a draw generates, given cancelling.
    spent_share: float = Field(default=1.0, gt=0)
    # Added to the logit of a prefix's probability, for incremental streaming.
    release_offset: float = 0.0
    votes: VoteWeights | None = None
    stopping: StoppingWeights | None = None
    fallback: FallbackTuning | None = None


class Certificate(StrictModel):
    """The certified threshold, the digests that it holds for, and the held-out counts."""

    show_from: Probability
    scorer: str
    generator: str | None = None
    policy: str
    prompts: int
    shown: int
    bad: int
    method: int = 1
    # Whether the bound was also tested for requests that stream incrementally.
    incremental: bool = False
    # Who made the held-out labels, where the pool says so.
    label_source: LabelSource | None = None

    @property
    def label_caveat(self) -> str:
        """What to add to a statement of the bound, unless people made the labels."""
        is_automatic = self.label_source in ("judge", "rule")
        return f" against a {self.label_source}'s labels" if is_automatic else ""
