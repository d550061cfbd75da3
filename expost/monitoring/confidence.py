"""Anytime-valid inference on a sequence of binary outcomes whose mean can change.

Both results mix Bernoulli likelihood ratios over fixed odds ratios. Each mixture is a nonnegative
supermartingale under its null hypothesis, so Ville's inequality bounds the chance that it ever
reaches 1 / alpha, however often it is read.
"""

import math
from dataclasses import dataclass

import numpy as np

from expost.stats.arrays import Bools, Floats
from expost.stats.risk import SIGNIFICANCE_LEVEL

# Each pairs with a sample size at which it gives the tightest bound, from a few to millions.
INTERVAL_LOG_ODDS_RATIOS = 4.0 / 2.0 ** np.arange(10)
CHANGE_LOG_ODDS_RATIOS = np.log([1.25, 2.0, 4.0, 16.0])
# The prior on the index of a change: this mass on 0, and the rest with this median.
INITIAL_CHANGE_WEIGHT = 0.25
MEDIAN_CHANGE_INDEX = 5000


@dataclass(frozen=True)
class Exceedance:
    """The outcomes `start` to `end` (exclusive), which show that the risk exceeded its bound."""

    start: int
    end: int


def find_exceedance(is_bad: Bools, max_risk: float) -> Exceedance | None:
    """Return the first evidence that the chance of a bad outcome has exceeded `max_risk`.

    A test starts at every index, so a long good run doesn't hide a change. If no outcome's
    conditional chance is above `max_risk`, the chance of ever returning evidence is at most
    `SIGNIFICANCE_LEVEL`. Replacing bad outcomes by good ones never adds evidence.
    """
    counts = np.arange(len(is_bad) + 1)
    bad_counts = np.concatenate([[0], np.cumsum(is_bad)])
    # Axes: r is the odds ratio, and t the number of outcomes.
    log_ratios_rt = _compute_log_ratios(
        CHANGE_LOG_ODDS_RATIOS[:, None], bad_counts, counts, max_risk
    )
    start_terms_rt = _compute_log_start_weights(counts) - log_ratios_rt
    log_evidence_rt = log_ratios_rt + np.logaddexp.accumulate(start_terms_rt, axis=1)
    threshold = math.log(len(CHANGE_LOG_ODDS_RATIOS) / SIGNIFICANCE_LEVEL)
    crossings = np.flatnonzero(np.logaddexp.reduce(log_evidence_rt, axis=0) >= threshold)
    if not len(crossings):
        return None
    end = int(crossings[0])
    terms_rt = log_ratios_rt[:, end, None] + start_terms_rt[:, :end]
    return Exceedance(int(terms_rt.max(axis=0).argmax()), end)


def compute_lower_bound(event_count: int, count: int) -> float:
    """Return a lower bound on the average chance of an event over `count` outcomes.

    It holds for every `count` at once with probability 1 - `SIGNIFICANCE_LEVEL` / 2, even if the
    chance varies. The upper bound is 1 minus the lower bound of the complementary event.
    """
    from scipy.optimize import brentq

    threshold = math.log(2 * len(INTERVAL_LOG_ODDS_RATIOS) / SIGNIFICANCE_LEVEL)

    def compute_excess(mean: float) -> float:
        log_ratios = _compute_log_ratios(INTERVAL_LOG_ODDS_RATIOS, event_count, count, mean)
        return float(np.logaddexp.reduce(log_ratios)) - threshold

    return float(brentq(compute_excess, 0.0, 1.0)) if compute_excess(0.0) > 0 else 0.0


def _compute_log_ratios(
    log_odds_ratios: Floats, event_counts: np.ndarray | int, counts: np.ndarray | int, mean: float
) -> Floats:
    return log_odds_ratios * event_counts - counts * np.log1p(mean * np.expm1(log_odds_ratios))


def _compute_log_start_weights(indices: np.ndarray) -> Floats:
    """Return the log prior of a change at each of `indices`. Over all indices it sums to 1."""
    shifted = indices + float(MEDIAN_CHANGE_INDEX)
    weights = (1 - INITIAL_CHANGE_WEIGHT) * MEDIAN_CHANGE_INDEX / (shifted * (shifted + 1))
    weights[0] += INITIAL_CHANGE_WEIGHT
    return np.log(weights)
