"""Metrics of several scorers on the same items, and their paired differences from the first's.

The suffix `_sr` marks a [scorer, row] array. Intervals are at 95%, clustered by prompt.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from expost.stats import metrics
from expost.stats.arrays import Floats, Ints
from expost.stats.best_of_n import estimate_best_of_n
from expost.stats.intervals import Estimate, compute_bootstrap_interval, estimate_clustered_mean

Statistic = Callable[[Floats, Floats], float]

ROW_STATISTICS: dict[str, Statistic] = {
    "log_loss": metrics.compute_log_loss,
    "auc": metrics.compute_auc,
    "calibration_error": metrics.compute_calibration_error,
}
# The metrics that can be a regression, with 1 where higher is worse and -1 where lower is.
# Log loss already penalizes miscalibration.
REGRESSION_SIGNS = {"log_loss": 1, "auc": -1, "best_of_n": -1, "pair_accuracy": -1, "cost": 1}
# Smaller differences can come from batching or the number format.
MIN_REGRESSION = 1e-4


@dataclass
class MetricComparison:
    """One metric of every scorer.

    Attributes:
        metric: Such as `log_loss`, `auc`, `best_of_n` or `cost`.
        count: The rows, pairs or prompts that it was measured on.
        values: The metric of each scorer.
        differences: For each scorer after the first, its metric minus the first's.
        criterion: None for pairs and for a policy, which combine the criteria.
        group: The value of the column `by`, or None for all the data.
    """

    metric: str
    count: int
    values: list[Estimate]
    differences: list[Estimate]
    criterion: str | None = None
    group: str | None = None

    def is_regression(self, scorer_index: int, tolerance: float) -> bool:
        """Return whether a scorer is significantly worse than the first, by over `tolerance`."""
        value, low, high = REGRESSION_SIGNS.get(self.metric, 0) * np.array(
            self.differences[scorer_index - 1]
        )
        return bool(low > 0 and high > 0 and value > max(tolerance, MIN_REGRESSION))


def compare_means(metric: str, values_sr: Floats, prompt_ids: Ints) -> MetricComparison:
    """Compare the means of `values_sr`, which are not negative."""
    maximum = 1 if metric not in ("cost", "samples") else np.inf
    return MetricComparison(
        metric,
        len(prompt_ids),
        [estimate_clustered_mean(values, prompt_ids).clip(0, maximum) for values in values_sr],
        [estimate_clustered_mean(values - values_sr[0], prompt_ids) for values in values_sr[1:]],
    )


def compare_rows(
    scores_sr: Floats, labels: Floats, prompt_ids: Ints, n: int
) -> Iterator[MetricComparison]:
    """Compare the scores of one criterion by `ROW_STATISTICS` and by best of `n`."""
    for name, statistic in ROW_STATISTICS.items():
        bounds = (0, np.inf if name == "log_loss" else 1)
        values, differences = [], []
        for index, scores in enumerate(scores_sr):
            compute = _bind_statistic(statistic, labels, scores)
            values.append(compute_bootstrap_interval(compute, prompt_ids, bounds))
            if index:
                compute = _bind_statistic(statistic, labels, scores, scores_sr[0])
                differences.append(compute_bootstrap_interval(compute, prompt_ids))
        if not np.isnan(values[0].value):
            yield MetricComparison(name, len(labels), values, differences)
    quality_sp = compute_best_of_n(scores_sr, labels, prompt_ids, n)
    if quality_sp.size:
        yield compare_means("best_of_n", quality_sp, np.arange(quality_sp.shape[1]))


def _bind_statistic(
    statistic: Statistic, labels: Floats, scores: Floats, baseline_scores: Floats | None = None
) -> Callable[[Ints], float]:
    def compute(indices: Ints) -> float:
        value = statistic(scores[indices], labels[indices])
        if baseline_scores is not None:
            value -= statistic(baseline_scores[indices], labels[indices])
        return value

    return compute


def compute_best_of_n(scores_sr: Floats, labels: Floats, prompt_ids: Ints, n: int) -> Floats:
    """Return the expected label of each scorer's best of `n`, as [scorer, prompt].

    Prompts with one row are left out. One with fewer than `n` rows uses them all.
    """
    order = np.argsort(prompt_ids, kind="stable")
    _, starts, sizes = np.unique(prompt_ids[order], return_index=True, return_counts=True)
    parts = [np.empty((len(scores_sr), 0))]
    # Grouping by size avoids padding every prompt to the largest.
    for size in np.unique(sizes[sizes > 1]):
        indices_pn = order[starts[sizes == size, None] + np.arange(size)]
        pool_sizes = np.full(len(indices_pn), size)
        qualities = [
            estimate_best_of_n(scores[indices_pn], labels[indices_pn], pool_sizes, n)
            for scores in scores_sr
        ]
        parts.append(np.array(qualities))
    return np.concatenate(parts, axis=1)
