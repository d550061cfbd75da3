"""Read a labelled pool for tuning or comparing policies."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from expost.data.reading import ColumnMap, Source, read_labelled_entries, read_pool
from expost.data.records import Entry, Row
from expost.errors import InputError
from expost.router.policy.compiled import NULL_CRITERIA

log = logging.getLogger(__name__)


def read_labelled_pool(
    source: Source, needed: Sequence[str] | None, specs: Sequence[str], columns: ColumnMap
) -> tuple[list[Row], list[Entry]]:
    """Return the rows of a pool and their entries.

    Args:
        source: The pool.
        needed: The criteria to read. With None, for no scorer, every label column is read, and a
            row's one label is their product.
        specs: The value of `--criteria`.
        columns: The value of `--column`.

    Raises:
        InputError: A label is missing, other than a verdict that a judge left unreadable.
    """
    names = needed
    if names is None:
        names = read_labelled_entries(
            [source], specs or None, columns, uses_metadata=False
        ).criteria
    rows, entries = read_pool(source, names, specs, columns, allow_missing=True)
    missing_count = 0
    for row, entry in zip(rows, entries, strict=True):
        missing = [name for name in names if name not in row.labels]
        if missing and row.label_source != "judge":
            raise InputError(
                f"{entry.source_location} has no label for {missing[0]!r}. Label every row of a "
                f"pool, or name the column with --criteria {missing[0]}:COLUMN."
            )
        missing_count += bool(missing)
    if missing_count:
        log.warning("%d rows lack a verdict of the judge, and count as failures.", missing_count)
    if needed is None:
        for index, row in enumerate(rows):
            label = math.prod(row.labels.get(name, 0.0) for name in names)
            rows[index] = replace(row, labels=dict.fromkeys(NULL_CRITERIA, label))
    return rows, entries
