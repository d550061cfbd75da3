"""`expost convert`: data in any layout as standard records, and a summary of it."""

from collections.abc import Iterator
from typing import Any

from expost.data import names
from expost.data.criteria import detect_criteria
from expost.data.messages import get_turns
from expost.data.reading import LabelledEntries
from expost.data.records import Pair, Row, build_record
from expost.errors import InputError


def build_records(data: LabelledEntries) -> Iterator[dict[str, Any]]:
    """Yield a standard record for each entry. The records read back as `data` with no options.

    Raises:
        InputError: If a criterion has the name of a field.
    """
    has_labels = any(isinstance(entry.item, Row) and entry.item.labels for entry in data.entries)
    criteria = data.criteria if has_labels else []
    for name in criteria:
        if names.FIELD_BY_NAME.get(name) not in (None, "rank", "rating"):
            raise InputError(
                f"the criterion {name!r} has the name of a field. Rename it, as in "
                f"--criteria good_{name}:{name}."
            )
    declaration = {} if _are_detected(criteria) else {"expost_criteria": criteria}
    for entry in data.entries:
        if isinstance(row := entry.item, Row):
            labels = {name: _format_label(row.labels.get(name)) for name in criteria}
            yield build_record(entry, labels | declaration)
        else:
            yield build_record(entry, {})


def summarize(data: LabelledEntries) -> list[str]:
    """Return lines that give the layout, the counts and each criterion's pass rate."""
    rows = [entry.item for entry in data.entries if isinstance(entry.item, Row)]
    pairs = [entry.item for entry in data.entries if isinstance(entry.item, Pair)]
    prompt_count = len({get_turns(entry.prompt) for entry in data.entries})
    lines = [
        f"Layout: {', '.join(data.layout_names)}.",
        f"{prompt_count:,} prompts, {len(rows):,} rows and {len(pairs):,} pairs "
        f"({sum(pair.tie for pair in pairs):,} ties).",
    ]
    for name in data.criteria:
        if labels := [row.labels[name] for row in rows if name in row.labels]:
            lines.append(
                f"{name}: {len(labels):,} labels, pass rate {sum(labels) / len(labels):.3f}."
            )
    return lines


def _are_detected(criteria: list[str]) -> bool:
    """Return whether columns of labels under these names are all detected as criteria."""
    try:
        detected = detect_criteria(dict.fromkeys(criteria, (True,)))
    except InputError:
        return False
    return [criterion.name for criterion in detected] == criteria


def _format_label(label: float | None) -> bool | float | None:
    return bool(label) if label in (0, 1) else label
