"""95% confidence intervals, clustered by prompt."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from expost.stats.arrays import Bools, Floats, Ints

Z_95 = 1.959964
RESAMPLE_COUNT = 300


class Estimate(NamedTuple):
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return "{:{s}} [{:{s}}, {:{s}}]".format(*self, s=spec or ".3f")

    def clip(self, minimum: float, maximum: float) -> Estimate:
        """Clip the value and both bounds to `[minimum, maximum]`."""
        return Estimate(*np.clip(self, minimum, maximum).tolist())


def estimate_mean(per_prompt: Floats) -> Estimate:
    """Estimate the mean of one value per prompt. For a paired test, pass the differences."""
    return estimate_ratio(per_prompt, np.ones(len(per_prompt)))


def estimate_nanmean(per_prompt: Floats) -> Estimate:
    """Estimate the mean of one value per prompt, ignoring NaN."""
    return estimate_mean(per_prompt[~np.isnan(per_prompt)])


def compute_wilson_interval(flags: Bools) -> Estimate:
    """Estimate a proportion from one flag per prompt, with the Wilson score interval."""
    prompt_count = len(flags)
    if not prompt_count:
        return Estimate(np.nan, np.nan, np.nan)
    value, correction = float(flags.mean()), Z_95**2 / prompt_count
    centre = (value + correction / 2) / (1 + correction)
    margin = float(np.sqrt(correction * value * (1 - value) + correction**2 / 4) / (1 + correction))
    return Estimate(value, min(value, centre - margin), max(value, centre + margin)).clip(0, 1)


def estimate_bounded_mean(per_prompt: Floats) -> Estimate:
    """Estimate the mean of values in [0, 1], with an interval inside that range."""
    if len(per_prompt) > 1 and np.isin(per_prompt, (0, 1)).all():
        return compute_wilson_interval(per_prompt == 1)
    return estimate_mean(per_prompt).clip(0, 1)


def estimate_ratio(numerator: Floats, denominator: Floats) -> Estimate:
    """Estimate `sum(numerator) / sum(denominator)` by the delta method.

    Both arrays have one entry per prompt. With fewer than two prompts, the bounds are NaN.
    """
    prompt_count, total = len(numerator), denominator.sum()
    value = float(numerator.sum() / total) if total else np.nan
    if prompt_count < 2 or not total:
        return Estimate(value, np.nan, np.nan)
    from scipy.special import stdtrit

    residual_std = np.std(numerator - value * denominator, ddof=1)
    margin = float(stdtrit(prompt_count - 1, 0.975) * residual_std * np.sqrt(prompt_count) / total)
    return Estimate(value, value - margin, value + margin)


def compute_bootstrap_interval(
    statistic: Callable[[Ints], float],
    prompt_ids: Ints,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> Estimate:
    """Estimate `statistic` with a cluster bootstrap over prompts.

    Args:
        statistic: Computes the value from an array of row indices.
        prompt_ids: The prompt of each row.
        bounds: The range to which the estimate is clipped.
    """
    rng = np.random.default_rng(0)
    unique_ids, cluster_indices = np.unique(prompt_ids, return_inverse=True)
    row_indices, cluster_count = np.arange(len(prompt_ids)), len(unique_ids)
    replicates = np.empty(RESAMPLE_COUNT)
    for index in range(RESAMPLE_COUNT):
        repeats_by_cluster = rng.multinomial(
            cluster_count, np.full(cluster_count, 1 / cluster_count)
        )
        replicates[index] = statistic(np.repeat(row_indices, repeats_by_cluster[cluster_indices]))
    replicates = replicates[np.isfinite(replicates)]
    value = statistic(row_indices)
    if cluster_count < 2 or not len(replicates):
        return Estimate(value, np.nan, np.nan)
    # Centred on the estimate, since resampling inflates a statistic such as calibration error.
    low, high = np.quantile(replicates, [0.025, 0.975]) - np.median(replicates) + value
    return Estimate(value, low, high).clip(*bounds)


def estimate_clustered_mean(values: Floats, prompt_ids: Ints) -> Estimate:
    """Estimate the mean over rows, where `prompt_ids` gives the cluster of each row."""
    cluster_indices = np.unique(prompt_ids, return_inverse=True)[1]
    return estimate_ratio(
        np.bincount(cluster_indices, values).astype(float),
        np.bincount(cluster_indices).astype(float),
    )


def add_seed_variance(
    values_by_seed: Floats, mean_estimate: Estimate, test_count: int = 1
) -> Estimate:
    """Widen `mean_estimate`, an interval over prompts, by the variance between training seeds.

    The interval is Bonferroni-corrected for `test_count` simultaneous tests.
    """
    from scipy.special import ndtri, stdtrit

    level, seed_count = 1 - 0.025 / test_count, len(values_by_seed)
    prompt_margin = (mean_estimate.high - mean_estimate.low) / 2 / Z_95 * ndtri(level)
    seed_standard_error = np.std(values_by_seed, ddof=1) / np.sqrt(seed_count)
    margin = float(np.hypot(prompt_margin, stdtrit(seed_count - 1, level) * seed_standard_error))
    return Estimate(mean_estimate.value, mean_estimate.value - margin, mean_estimate.value + margin)
