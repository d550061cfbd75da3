"""Measure a calibrated scorer on test rows, and write the summary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson

from expost.data.records import Row
from expost.reporting.reliability import plot_reliability
from expost.scorer.calibration.prefixes import compute_prefix_logits
from expost.scorer.calibration.rows import (
    build_label_matrix,
    get_prompt_indices,
    select_full_context_rows,
)
from expost.scorer.manifest import SUMMARY_FILE_NAME
from expost.scorer.scorer import Scorer
from expost.stats import metrics
from expost.stats.agreement import Agreement
from expost.stats.arrays import Floats, Ints
from expost.stats.intervals import Estimate, compute_bootstrap_interval

METRICS: dict[str, Callable[[Floats, Floats], float]] = {
    "auc": metrics.compute_auc,
    "log_loss": metrics.compute_log_loss,
    "brier": metrics.compute_brier_score,
    "calibration_error": metrics.compute_calibration_error,
}


@dataclass
class PrefixSummary:
    """Metrics of the prefixes that have `min_tokens` to `max_tokens` completion tokens."""

    min_tokens: int
    max_tokens: int
    # The number of test rows that have such a prefix.
    rows: int
    auc: float
    log_loss: float
    calibration_error: float


@dataclass
class CriterionSummary:
    """One criterion's metrics on the test rows."""

    rows: int
    pass_rate: float
    metrics: dict[str, Estimate]
    calibration_floor: float
    # The mean score and mean label of each equal-mass bin.
    bins: tuple[list[float], list[float]]
    prefixes: list[PrefixSummary] = field(default_factory=list)
    # The share of all test rows that is flagged. The metrics are of the capped scores.
    out_of_distribution_share: float = 0.0
    judge_agreement: Agreement | None = None


Summary = dict[str, CriterionSummary]


def evaluate_scorer(scorer: Scorer, rows: Sequence[Row]) -> Summary:
    """Score the test rows whose prompt is read in full, and summarise the result."""
    rows = select_full_context_rows(scorer, rows, "test")
    candidates = [(row.prompt, row.completion) for row in rows]
    result = scorer.score_candidates(candidates, show_progress=True)
    summary = summarise_scores(result.scores, rows, scorer.criteria)
    for criterion in summary.values():
        criterion.out_of_distribution_share = float(result.out_of_distribution.mean())
    if not scorer.manifest.has_prefix_calibrators:
        return summary
    prefixes = compute_prefix_logits(scorer, rows)
    labels = build_label_matrix(rows, scorer.criteria)[prefixes.row_indices]
    for index, (name, head) in enumerate(scorer.manifest.criteria.items()):
        has_label = ~np.isnan(labels[:, index])
        if head.prefix_calibrator and has_label.any():
            positions = prefixes.positions[has_label]
            summary[name].prefixes = summarise_prefixes(
                head.prefix_calibrator(prefixes.logits[has_label, index], positions),
                labels[has_label, index],
                positions,
                prefixes.row_indices[has_label],
            )
    return summary


def summarise_scores(scores: Floats, rows: Sequence[Row], criteria: Sequence[str]) -> Summary:
    """Return the metrics of `scores` ([row, criterion]) for each criterion that `rows` label."""
    labels, prompt_indices = build_label_matrix(rows, criteria), get_prompt_indices(rows)
    summary = {}
    for index, name in enumerate(criteria):
        has_label = ~np.isnan(labels[:, index])
        if has_label.any():
            summary[name] = _summarise_criterion(
                scores[has_label, index], labels[has_label, index], prompt_indices[has_label]
            )
    return summary


def _summarise_criterion(scores: Floats, labels: Floats, prompt_indices: Ints) -> CriterionSummary:
    def estimate_metric(metric: Callable[[Floats, Floats], float]) -> Estimate:
        bounds = (0, np.inf if metric is metrics.compute_log_loss else 1)
        return compute_bootstrap_interval(
            lambda indices: metric(scores[indices], labels[indices]), prompt_indices, bounds
        )

    mean_scores, mean_labels, _ = metrics.compute_reliability_bins(scores, labels)
    return CriterionSummary(
        rows=len(scores),
        pass_rate=float(labels.mean()),
        metrics={name: estimate_metric(metric) for name, metric in METRICS.items()},
        calibration_floor=metrics.simulate_calibration_floor(scores),
        bins=(mean_scores.tolist(), mean_labels.tolist()),
    )


def summarise_prefixes(
    scores: Floats, labels: Floats, positions: Ints, row_indices: Ints
) -> list[PrefixSummary]:
    """Return the metrics at positions 0, 1, 2 to 3, 4 to 7 and so on. All arrays are [prefix]."""
    summaries, min_tokens = [], 0
    while min_tokens <= positions.max():
        max_tokens = max(0, 2 * min_tokens - 1)
        in_range = (min_tokens <= positions) & (positions <= max_tokens)
        if in_range.any():
            range_scores, range_labels = scores[in_range], labels[in_range]
            summary = PrefixSummary(
                min_tokens=min_tokens,
                max_tokens=max_tokens,
                rows=len(np.unique(row_indices[in_range])),
                auc=metrics.compute_auc(range_scores, range_labels),
                log_loss=metrics.compute_log_loss(range_scores, range_labels),
                calibration_error=metrics.compute_calibration_error(range_scores, range_labels),
            )
            summaries.append(summary)
        min_tokens = max_tokens + 1
    return summaries


def write_summary(summary: Summary, directory: Path) -> None:
    """Write `summary.json` into `directory`, and `reliability.png` unless `summary` is empty."""
    content = {"format_version": 1, "criteria": summary}
    encoded = orjson.dumps(content, lambda estimate: estimate._asdict(), orjson.OPT_INDENT_2)
    (directory / SUMMARY_FILE_NAME).write_bytes(encoded)
    if summary:
        curves = {name: criterion.bins for name, criterion in summary.items()}
        plot_reliability(curves).savefig(directory / "reliability.png")
