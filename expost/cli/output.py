"""Prints results on stdout."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO


def print_rows(rows: Iterable[Mapping[str, Any]], file: TextIO | None = None) -> None:
    """Print `rows` as JSON Lines, to `file` or else to stdout."""
    # pandas stores a missing value as NaN, which JSON lacks.
    lines = []
    for row in rows:
        record = {key: None if value != value else value for key, value in row.items()}
        lines.append(json.dumps(record, default=str) + "\n")
    print("".join(lines), end="", file=file, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns without wrapping, so that terminals and logs show the same text."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def print_metrics(columns: Mapping[str, Mapping[str, Any]]) -> None:
    """Print one row per metric. `columns` maps each column heading to its metrics."""
    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    rows = []
    for name in names:
        cells = [format(metrics.get(name, "")) for metrics in columns.values()]
        rows.append([name, *cells])
    print_table(["", *columns], rows)
