"""Fit a scorer's calibrators and base rates on labelled rows."""

from collections.abc import Sequence

import numpy as np

from expost.data.records import Row
from expost.scorer.calibration.prefixes import compute_prefix_logits
from expost.scorer.calibration.rows import build_label_matrix, get_prompt_indices
from expost.scorer.held_out import group_scores
from expost.scorer.scorer import Scorer
from expost.stats.arrays import Floats
from expost.stats.calibration import fit_calibrator, fit_prefix_calibrator


def set_base_rates(scorer: Scorer, rows: Sequence[Row]) -> None:
    """Store each criterion's mean label over `rows` in the scorer's manifest."""
    base_rates = {}
    for name in scorer.criteria:
        if labels := [row.labels[name] for row in rows if name in row.labels]:
            base_rates[name] = float(np.mean(labels))
    scorer.manifest = scorer.manifest.update_heads("base_rate", base_rates)


def calibrate_heads(scorer: Scorer, rows: Sequence[Row], logits: Floats) -> None:
    """Fit the calibrator of each criterion that `rows` label, and set `scorer.held_out_scores`.

    Args:
        scorer: The scorer to update.
        rows: Labelled rows whose prompts the model was not trained on.
        logits: Their raw logits, as [row, criterion].
    """
    labels, prompt_indices = build_label_matrix(rows, scorer.criteria), get_prompt_indices(rows)
    calibrators = {}
    for index, name in enumerate(scorer.criteria):
        has_label = ~np.isnan(labels[:, index])
        if has_label.any():
            calibrators[name] = fit_calibrator(
                logits[has_label, index], labels[has_label, index], prompt_indices[has_label]
            )
    scorer.manifest = scorer.manifest.update_heads("calibrator", calibrators)

    scores = np.empty_like(logits)
    for index, head in enumerate(scorer.manifest.criteria.values()):
        scores[:, index] = head.calibrator(logits[:, index])
    scorer.held_out_scores = group_scores(scores, prompt_indices)


def calibrate_prefixes(scorer: Scorer, rows: Sequence[Row]) -> None:
    """Fit the prefix calibrator of each criterion that `rows` label."""
    prefixes = compute_prefix_logits(scorer, rows)
    labels = build_label_matrix(rows, scorer.criteria)[prefixes.row_indices]
    prompt_indices = get_prompt_indices(rows)[prefixes.row_indices]
    calibrators = {}
    for index, name in enumerate(scorer.criteria):
        has_label = ~np.isnan(labels[:, index])
        if has_label.any():
            calibrators[name] = fit_prefix_calibrator(
                prefixes.logits[has_label, index],
                prefixes.positions[has_label],
                labels[has_label, index],
                prompt_indices[has_label],
            )
    scorer.manifest = scorer.manifest.update_heads("prefix_calibrator", calibrators)
