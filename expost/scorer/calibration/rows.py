"""Labelled rows as arrays, and the rows that may calibrate or test a scorer."""

import logging
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from expost.data.records import Row
from expost.data.splits import get_prompt_key
from expost.scorer.scorer import Scorer
from expost.stats.arrays import Floats, Ints

log = logging.getLogger(__name__)

MIN_FULL_CONTEXT_ROWS = 10


def build_label_matrix(rows: Sequence[Row], criteria: Sequence[str]) -> Floats:
    """Return the labels as [row, criterion], with NaN for a missing label."""
    labels = [[row.labels.get(name, math.nan) for name in criteria] for row in rows]
    return np.array(labels).reshape(len(rows), len(criteria))


def get_prompt_indices(rows: Sequence[Row]) -> Ints:
    """Return each row's prompt index, where prompts are numbered by first occurrence."""
    indices: dict[str, int] = {}
    keys = [get_prompt_key(row.prompt) for row in rows]
    return np.array([indices.setdefault(key, len(indices)) for key in keys], dtype=int)


def select_full_context_rows(scorer: Scorer, rows: Sequence[Row], part_name: str) -> list[Row]:
    """Leave out the rows whose prompt is shortened, since their scores are not calibrated.

    Args:
        scorer: The scorer whose `max_length` applies.
        rows: Labelled rows.
        part_name: What the rows are for, as the log names it.

    Returns:
        The rows whose prompt is read in full, or all rows if that leaves a criterion too few.
    """
    rendered = scorer.renderer.render([(row.prompt, row.completion) for row in rows])
    selected = [row for row, item in zip(rows, rendered, strict=True) if not item.prompt_cut]
    if len(selected) == len(rows):
        return selected
    shortened = (
        f"{len(rows) - len(selected)} of {len(rows)} {part_name} rows have a prompt that is "
        f"shortened to fit max_length={scorer.manifest.max_length}"
    )
    labelled_criteria = {name for row in rows for name in row.labels}
    remaining_counts = Counter(name for row in selected for name in row.labels)
    if any(remaining_counts[name] < MIN_FULL_CONTEXT_ROWS for name in labelled_criteria):
        log.warning("%s. Too few others remain, so they are used. Raise max_length.", shortened)
        return list(rows)
    log.warning("%s, and are left out.", shortened)
    return selected
