"""The decision-theoretic value of calibrated scores.

`q` holds probabilities of passing. A `threshold` encodes the costs: accepting a failing candidate
costs `threshold`, and rejecting a passing one costs `1 − threshold`.
"""

from typing import Literal

import numpy as np
from scipy.special import entr, xlogy

from expost.stats.arrays import Bools, Floats
from expost.stats.intervals import Estimate

Order = Literal["dominates", "dominated", "crosses", "can't tell"]


def compute_weighted_prediction(
    q: Floats, positive_weight: float, negative_weight: float
) -> Floats:
    """Return the prediction that minimises the class-weighted log loss at probability `q`."""
    return positive_weight * q / (positive_weight * q + negative_weight * (1 - q))


def compute_weighted_risk(q: Floats, positive_weight: float, negative_weight: float) -> Floats:
    """Return the minimum of the expected class-weighted log loss at probability `q`."""
    prediction = compute_weighted_prediction(q, positive_weight, negative_weight)
    return -xlogy(positive_weight * q, prediction) - xlogy(
        negative_weight * (1 - q), 1 - prediction
    )


def compute_curvature_ratio(q: Floats, positive_weight: float, negative_weight: float) -> Floats:
    """Return the curvature of the weighted risk divided by that of the log loss.

    Below 1, the weighted loss rewards additional information less than the log loss does.
    """
    return (
        positive_weight
        * negative_weight
        / (negative_weight + q * (positive_weight - negative_weight))
    )


def compute_realised_cost(is_accepted: Bools, labels: Floats, threshold: float | Floats) -> Floats:
    """Return the cost of each accept or reject decision, given its label."""
    return np.where(is_accepted, (1 - labels) * threshold, labels * (1 - threshold))


def compute_value_of_information(q: Floats, threshold: float) -> float:
    """Return the expected cost saved by deciding on `q` instead of on the mean of `q`."""

    def compute_expected_cost(probabilities: Floats) -> Floats:
        return compute_realised_cost(probabilities >= threshold, probabilities, threshold)

    return float(compute_expected_cost(q.mean(keepdims=True))[0] - compute_expected_cost(q).mean())


def compute_mutual_information(q: Floats) -> float:
    """Return the mutual information between the label and the score, in nats."""
    mean = q.mean()
    return float(entr(mean) + entr(1 - mean) - (entr(q) + entr(1 - q)).mean())


def compute_attention_price(value: float, information: float) -> float:
    """Return the break-even price per nat, `value / information`, or NaN for 0 nats.

    Above this price, a scorer is not worth using. If the arguments are differences between two
    scorers, the less informative scorer is better above it.
    """
    return value / information if information else np.nan


def compute_stop_loss(q: Floats, levels: Floats) -> Floats:
    """Return the stop-loss transform `max(q - level, 0)`, as [row, level].

    One distribution dominates another in convex order if and only if its mean stop-loss is at least
    as high at every level.
    """
    return np.maximum(q[:, None] - levels, 0)


def classify_convex_order(gaps: list[Estimate]) -> Order:
    """Classify a simultaneous confidence band on the difference of two stop-loss curves."""
    is_above, is_below = any(gap.low > 0 for gap in gaps), any(gap.high < 0 for gap in gaps)
    if is_above:
        return "crosses" if is_below else "dominates"
    return "dominated" if is_below else "can't tell"
