"""Calibrators: increasing, piecewise-linear maps from a raw logit to a calibrated one."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator

from expost.stats.arrays import Floats, Ints, sigmoid
from expost.stats.logistic import fit_logistic
from expost.stats.metrics import compute_log_loss
from expost.utils.settings import StrictModel

# Ordered from the simplest method. Knots are stored as `Calibrator.bends`.
KNOT_COUNT_BY_METHOD = {"identity": 0, "platt": 0, "two_slopes": 1, "spline": 4}
FOLD_COUNT = 5
# Strictly increasing, so that calibration never changes which candidate is best.
MIN_SLOPE = 0.02
# The held-out log-likelihood that each knot must gain, so that noise does not select it.
KNOT_PENALTY = 0.5
# Prefix lengths, in tokens, at which a prefix calibrator may have its own slope and intercept.
POSITION_KNOTS = (0, 2, 8, 32, 128, 512, 2048)
# A position knot is used only if this many prompts have a prefix of at least half its length.
MIN_PROMPTS_PER_KNOT = 10
# The precision of the prior that keeps each position knot near the fit to all positions.
POSITION_PRECISION = 4.0


class PiecewiseLinear(StrictModel):
    """A piecewise-linear function of the logit, with knots at `bends`."""

    method: str = "identity"
    bends: tuple[float, ...] = ()
    slopes: tuple[float, ...] = (1.0,)
    intercept: float = 0.0

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if len(self.slopes) != len(self.bends) + 1:
            raise ValueError(
                f"expected len(bends) + 1 = {len(self.bends) + 1} slopes; got {len(self.slopes)}"
            )
        return self

    def transform_logits(self, logits: Floats) -> Floats:
        """Return the function's value at each of `logits`."""
        return _compute_segment_features(logits, self.bends) @ self.slopes + self.intercept


class Calibrator(PiecewiseLinear):
    """Maps the raw logit of a finished candidate to a probability."""

    def __call__(self, logits: Floats) -> Floats:
        """Return the calibrated probabilities for raw `logits`."""
        return sigmoid(self.transform_logits(logits))


class PrefixCalibrator(PiecewiseLinear):
    """Maps the raw logit of a prefix to a probability, depending on the prefix's length.

    A slope and an intercept apply before the piecewise-linear function. They are given at
    `positions` and interpolated in the logarithm of the position. The defaults are the identity.
    """

    positions: tuple[int, ...] = (0,)
    position_slopes: tuple[float, ...] = (1.0,)
    position_intercepts: tuple[float, ...] = (0.0,)

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if (
            not 0
            < len(self.positions)
            == len(self.position_slopes)
            == len(self.position_intercepts)
        ):
            raise ValueError("expected one slope and one intercept for each of positions")
        return self

    def __call__(self, logits: Floats, positions: Ints) -> Floats:
        """Return the probabilities for the raw `logits` of prefixes with `positions` tokens."""
        slopes = _interpolate(positions, self.positions, self.position_slopes)
        intercepts = _interpolate(positions, self.positions, self.position_intercepts)
        return sigmoid(self.transform_logits(slopes * logits + intercepts))


def _interpolate(positions: Ints, knots: Sequence[int], values: ArrayLike) -> Floats:
    return np.interp(np.log1p(positions), np.log1p(knots), np.asarray(values, dtype=float))


def _compute_segment_features(logits: Floats, bends: tuple[float, ...]) -> Floats:
    """Return the signed overlap of `[0, logit]` with each linear segment, as [row, segment]."""
    low, high = np.array([-np.inf, *bends]), np.array([*bends, np.inf])
    return np.clip(logits[:, None], low, high) - np.clip(0, low, high)


def _fit_method(method: str, logits: Floats, labels: Floats) -> Calibrator:
    if method == "identity":
        return Calibrator()
    quantiles = np.linspace(0, 1, KNOT_COUNT_BY_METHOD[method] + 2)[1:-1]
    bends = tuple(np.quantile(logits, quantiles).tolist())
    features = np.column_stack([_compute_segment_features(logits, bends), np.ones(len(logits))])
    ones = np.ones(len(bends) + 1)
    prior = np.append(ones, 0)
    lower_bounds = np.append(MIN_SLOPE * ones, -np.inf)
    *slopes, intercept = fit_logistic(features, labels, prior, lower_bounds).tolist()
    return Calibrator(method=method, bends=bends, slopes=tuple(slopes), intercept=intercept)


def fit_calibrator(logits: Floats, labels: Floats, prompt_ids: Ints) -> Calibrator:
    """Select a method by log loss, cross-validated over prompts, and refit it on all rows."""
    folds = np.unique(prompt_ids, return_inverse=True)[1] % FOLD_COUNT
    if not folds.any():
        return _fit_method("platt" if len(logits) else "identity", logits, labels)

    def compute_held_out_loss(method: str) -> float:
        scores = np.empty(len(logits))
        for fold in np.unique(folds):
            is_held_out = folds == fold
            calibrator = _fit_method(method, logits[~is_held_out], labels[~is_held_out])
            scores[is_held_out] = calibrator(logits[is_held_out])
        penalty = KNOT_PENALTY * KNOT_COUNT_BY_METHOD[method] / len(logits)
        return compute_log_loss(scores, labels) + penalty

    return _fit_method(min(KNOT_COUNT_BY_METHOD, key=compute_held_out_loss), logits, labels)


def fit_prefix_calibrator(
    logits: Floats, positions: Ints, labels: Floats, prompt_ids: Ints
) -> PrefixCalibrator:
    """Fit a slope and an intercept by position, and then one calibrator to all prefixes.

    Args:
        logits: The raw logit of each prefix.
        positions: Its number of completion tokens.
        labels: The label of its finished candidate.
        prompt_ids: Its prompt.
    """
    knots = [0]
    for knot in POSITION_KNOTS[1:]:
        if len(np.unique(prompt_ids[2 * positions >= knot])) >= MIN_PROMPTS_PER_KNOT:
            knots.append(knot)
    basis = np.column_stack([_interpolate(positions, knots, unit) for unit in np.eye(len(knots))])
    features = np.hstack([basis * logits[:, None], basis])
    pooled = _fit_method("platt", logits, labels)
    prior = np.repeat([pooled.slopes[0], pooled.intercept], len(knots))
    lower_bounds = np.repeat([MIN_SLOPE, -np.inf], len(knots))
    # The prefixes of a prompt are strongly correlated, so the prior grows with their number.
    prefixes_per_knot = len(logits) / len(np.unique(prompt_ids)) / len(knots)
    weights = fit_logistic(
        features, labels, prior, lower_bounds, POSITION_PRECISION * max(1, prefixes_per_knot)
    )
    return PrefixCalibrator(
        **fit_calibrator(features @ weights, labels, prompt_ids).model_dump(),
        positions=tuple(knots),
        position_slopes=tuple(weights[: len(knots)].tolist()),
        position_intercepts=tuple(weights[len(knots) :].tolist()),
    )
