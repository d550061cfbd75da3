"""95% intervals for [seed, prompt] arrays, which include the variance along both axes.

An untrained arm has one row, which broadcasts against the seeds of a trained one.
"""

from collections.abc import Callable

import numpy as np

from expost.stats import intervals
from expost.stats.arrays import Floats
from expost.stats.intervals import Estimate


def estimate_mean(
    values_sp: Floats, estimator: Callable[[Floats], Estimate] = intervals.estimate_mean
) -> Estimate:
    """Estimate the mean, leaving out the prompts for which any seed has NaN."""
    values_sp = values_sp[:, ~np.isnan(values_sp).any(0)]
    estimate = estimator(values_sp.mean(0))
    if len(values_sp) == 1 or not values_sp.size:
        return estimate
    value, low, high = intervals.add_seed_variance(values_sp.mean(1), estimate)
    # That interval is symmetric, and so may not contain a Wilson interval.
    return Estimate(value, min(low, estimate.low), max(high, estimate.high))


def estimate_bounded_mean(values_sp: Floats) -> Estimate:
    """Estimate the mean of values in [0, 1], with an interval inside that range."""
    return estimate_mean(values_sp, intervals.estimate_bounded_mean).clip(0, 1)
