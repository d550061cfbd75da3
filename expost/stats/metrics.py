"""Metrics for predicted probabilities. Labels may be soft; all arrays are [row]."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from expost.stats.arrays import EPSILON, Floats

BIN_COUNT = 10


def compute_auc(scores: Floats, labels: Floats) -> float:
    """Return the area under the ROC curve, or NaN if only one class is present."""
    _, rank = np.unique(scores, return_inverse=True)
    positives, negatives = np.bincount(rank, labels), np.bincount(rank, 1 - labels)
    pair_count = positives.sum() * negatives.sum()
    return (
        float(positives @ (np.cumsum(negatives) - negatives / 2) / pair_count)
        if pair_count
        else np.nan
    )


def compute_log_loss(scores: Floats, labels: Floats) -> float:
    """Return the mean binary cross-entropy, in nats."""
    clipped = np.clip(scores, EPSILON, 1 - EPSILON)
    return float(-np.mean(labels * np.log(clipped) + (1 - labels) * np.log1p(-clipped)))


def compute_brier_score(scores: Floats, labels: Floats) -> float:
    """Return the Brier score. A soft label counts as the mean over its votes."""
    return float(np.mean(labels * (1 - scores) ** 2 + (1 - labels) * scores**2))


def compute_reliability_bins(scores: Floats, labels: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean score, mean label and row count of each equal-mass bin.

    Equal scores share a bin, and empty bins are omitted.
    """
    # The highest score of each bin but the last. A bootstrap searches these for every resample.
    edges = np.sort(scores)[(np.arange(1, BIN_COUNT) * len(scores) - 1) // BIN_COUNT]
    bins = np.searchsorted(edges, scores)
    counts = np.bincount(bins).astype(float)
    is_nonempty = counts > 0
    mean_scores = np.bincount(bins, scores)[is_nonempty] / counts[is_nonempty]
    return (
        mean_scores,
        np.bincount(bins, labels)[is_nonempty] / counts[is_nonempty],
        counts[is_nonempty],
    )


def compute_calibration_error(scores: Floats, labels: Floats) -> float:
    """Return the expected calibration error (ECE) over equal-mass bins."""
    mean_scores, mean_labels, counts = compute_reliability_bins(scores, labels)
    return float(np.average(np.abs(mean_scores - mean_labels), weights=counts))


def simulate_calibration_floor(scores: Floats, simulation_count: int = 100) -> float:
    """Simulate the ECE that sampling noise gives `scores` if they are perfectly calibrated."""
    rng = np.random.default_rng(0)
    simulated_labels = (
        (rng.random(len(scores)) < scores).astype(float) for _ in range(simulation_count)
    )
    return float(
        np.mean([compute_calibration_error(scores, labels) for labels in simulated_labels])
    )


def compute_disagreement_rate(values: Sequence[Hashable]) -> float:
    """Return the probability that two `values` drawn without replacement differ.

    The result is NaN for fewer than two values.
    """
    pair_count = len(values) * (len(values) - 1)
    equal_pair_count = sum(count * (count - 1) for count in Counter(values).values())
    return 1 - equal_pair_count / pair_count if pair_count else np.nan
