"""The live risk of one policy and scorer version, from its spot checks.

Spot checks are read in the order of their decisions, never in the order of their verdicts. One
without a verdict counts as good for the lower bound and the alarm, and as bad for the upper bound.
So the results stay valid whichever items reviewers take first or skip, and an undone verdict
leaves no trace.
"""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from expost.monitoring.confidence import compute_lower_bound, find_exceedance
from expost.stats.arrays import Bools, Floats

RECENT_VERDICT_COUNT = 200


class RiskEstimate(TypedDict):
    """The share of shown answers that are bad.

    `lower` and `upper` are a 95% confidence sequence on its average up to the newest reviewed spot
    check. `estimate` is its value among all verdicts, and `recent_estimate` among the newest 200.
    """

    reviewed_count: int
    bad_count: int
    pending_count: int
    estimate: float
    lower: float
    upper: float
    recent_estimate: float


@dataclass(frozen=True)
class RiskAssessment:
    """What the spot checks show.

    Attributes:
        estimate: None until one is reviewed.
        exceedance: The evidence that `max_risk` is exceeded, as a sentence, or None.
        suspicion: The same for the reviewed spot checks alone, which need not be a random sample.
            None if there is an `exceedance`.
    """

    estimate: RiskEstimate | None = None
    exceedance: str | None = None
    suspicion: str | None = None


def assess_risk(outcomes: Floats, max_risk: float | None) -> RiskAssessment:
    """Assess `outcomes`, in the order of their decisions: 1 is bad, 0 good and NaN unreviewed."""
    reviewed_indices = np.flatnonzero(~np.isnan(outcomes))
    if not len(reviewed_indices):
        return RiskAssessment()
    is_bad = outcomes[: reviewed_indices[-1] + 1] == 1
    verdicts = is_bad[reviewed_indices]
    bad_count = int(verdicts.sum())
    estimate: RiskEstimate = {
        "reviewed_count": len(verdicts),
        "bad_count": bad_count,
        "pending_count": len(outcomes) - len(verdicts),
        "estimate": bad_count / len(verdicts),
        "lower": compute_lower_bound(bad_count, len(is_bad)),
        "upper": 1 - compute_lower_bound(len(verdicts) - bad_count, len(is_bad)),
        "recent_estimate": float(verdicts[-RECENT_VERDICT_COUNT:].mean()),
    }
    if max_risk is None:
        return RiskAssessment(estimate)
    if exceedance := _describe_exceedance(is_bad, max_risk, "consecutive"):
        return RiskAssessment(estimate, exceedance)
    return RiskAssessment(estimate, suspicion=_describe_exceedance(verdicts, max_risk, "reviewed"))


def _describe_exceedance(is_bad: Bools, max_risk: float, adjective: str) -> str | None:
    exceedance = find_exceedance(is_bad, max_risk)
    if exceedance is None:
        return None
    window = is_bad[exceedance.start : exceedance.end]
    return (
        f"{window.sum():,} of {len(window):,} {adjective} spot checks were bad, "
        f"which exceeds max_risk={max_risk:g}."
    )
