"""Read the labels of entries."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from expost.data.columns import normalize_name
from expost.data.criteria import check_criterion, collect_cells, detect_criteria
from expost.data.labels import Criterion
from expost.data.messages import get_completion_text, get_turns
from expost.data.provenance import LabelSource, combine_label_sources, parse_label_sources
from expost.data.reader import Reader
from expost.data.records import Entry, Pair, Row, get_rows
from expost.errors import InputError

log = logging.getLogger(__name__)


def label_entries(
    reader: Reader, entries: list[Entry], stated: Sequence[Criterion], require_labels: bool
) -> tuple[list[Entry], list[str]]:
    """Read the labels of `entries`, which `reader` has read.

    Args:
        reader: Records which columns are used.
        entries: Their rows get labels, in place.
        stated: The criteria of `--criteria`. If there are none, they are detected.
        require_labels: Whether rows without any label column are an error.

    Returns:
        The entries, followed by a row for each labelled side of a pair, and the criteria.

    Raises:
        InputError: If the criteria are unclear, or a cell is not a label.
    """
    rows = [entry for entry in entries if isinstance(entry.item, Row)]
    sides = _list_sides(entries)
    pair_sources = {entry.source_index for entry in entries if isinstance(entry.item, Pair)}
    try:
        criteria = _choose_criteria(reader, rows, sides, stated)
        if not criteria:
            for entry in rows:
                entry.is_unjudged |= entry.source_index in pair_sources
            if require_labels:
                _reject_unlabelled_rows([entry for entry in rows if not entry.is_unjudged])
    except InputError as error:
        raise InputError(f"{reader.source_names}: {error}") from None
    if criteria:
        read_labels(reader, rows + sides, criteria)
    entries = _drop_unjudged(entries, require_labels) + _select_labelled_sides(sides)
    return entries, _add_pair_criteria(entries, [criterion.name for criterion in criteria])


def read_labels(reader: Reader, rows: Sequence[Entry], criteria: Sequence[Criterion]) -> None:
    """Set the labels of `rows` for `criteria`."""
    for criterion in criteria:
        column = normalize_name(criterion.column)
        reader.usage.use_extra(column)
        for entry in rows:
            assert isinstance(entry.item, Row)
            try:
                label = criterion.read_label(entry.extras.get(column))
            except InputError as error:
                raise InputError(f"{entry.source_location}: {error}.") from None
            if label is not None:
                entry.item.labels[criterion.name] = label
    for entry in rows:
        if "label_sources" in entry.extras:
            _read_label_sources(entry, criteria)


def _read_label_sources(entry: Entry, criteria: Sequence[Criterion]) -> None:
    """Set the row's `label_source` to the least trusted source of the labels that were read."""
    row = entry.item
    assert isinstance(row, Row)
    by_column = get_column_sources(entry)
    sources = {
        criterion.name: by_column.get(normalize_name(criterion.column), row.label_source)
        for criterion in criteria
        if criterion.name in row.labels
    }
    if sources:
        row.label_source = combine_label_sources(sources.values())
    if len(set(sources.values())) > 1:
        entry.label_sources = sources


def get_column_sources(entry: Entry) -> dict[str, LabelSource | None]:
    """Return the `label_sources` cell of `entry`, by normalized column name."""
    try:
        return parse_label_sources(entry.extras.get("label_sources"))
    except InputError as error:
        raise InputError(f"{entry.source_location}: {error}.") from None


def _list_sides(entries: list[Entry]) -> list[Entry]:
    sides = []
    for entry in entries:
        if isinstance(entry.item, Pair) and any(entry.side_extras):
            for row, extras in zip(get_rows(entry.item), entry.side_extras, strict=True):
                sides.append(replace(entry, item=row, extras=extras, side_extras=()))
    return sides


def _choose_criteria(
    reader: Reader,
    rows: list[Entry],
    sides: list[Entry],
    stated: Sequence[Criterion],
) -> list[Criterion]:
    if stated:
        if len({criterion.name for criterion in stated}) < len(stated):
            raise InputError("two criteria have the same name. Name each, as in 'good:rating>=3'.")
        columns = collect_cells(entry.extras for entry in rows + sides)
        for criterion in stated:
            # With pairs alone, a bare name only names what they were judged on.
            if rows or criterion.comparison or criterion.name != normalize_name(criterion.column):
                check_criterion(criterion, columns)
        return list(stated)
    if reader.declared_criteria:
        return [Criterion(name, name) for name in reader.declared_criteria]

    # An answer of a pair or a list is usable without a label. A row of its own is not.
    own_rows = [entry for entry in rows if not entry.is_unjudged]
    columns = collect_cells(entry.extras for entry in own_rows)
    judgement_names = reader.usage.get_judgement_names()
    for scores in columns.get("scores", [])[:1]:
        judgement_names.update(scores if isinstance(scores, dict) else ())
    criteria = detect_criteria(columns, judgement_names)
    other_answers = [entry for entry in rows if entry.is_unjudged] + sides
    side_columns = collect_cells(entry.extras for entry in other_answers)
    side_criteria = detect_criteria(side_columns, judgement_names, is_optional=True)
    return list(dict.fromkeys(criteria + side_criteria))


def _reject_unlabelled_rows(rows: list[Entry]) -> None:
    if rows:
        columns = dict.fromkeys(name for entry in rows for name in entry.extras)
        raise InputError(
            "no column holds labels (true/false, yes/no or a share from 0 to 1). "
            f"Other columns: {', '.join(columns) or 'none'}. Say what is acceptable with "
            "--criteria, as in 'verdict=fine'. For ratings, state the cut, as in 'helpfulness>=3'."
        )


def _drop_unjudged(entries: list[Entry], require_labels: bool) -> list[Entry]:
    """Leave out, with a warning, the compared answers that have no outcome and no label."""
    kept: list[Entry] = []
    dropped: list[Entry] = []
    for entry in entries:
        has_labels = isinstance(entry.item, Row) and bool(entry.item.labels)
        (dropped if entry.is_unjudged and not has_labels else kept).append(entry)
    if dropped and not kept:
        if not require_labels:
            return entries
        raise InputError(
            f"{dropped[0].source_location}: no answer has a winner, rank, rating or label. The "
            "winner must be a, b or tie: fill it in, or name the column with --column winner=NAME, "
            "rank=NAME or rating=NAME, or with --criteria."
        )
    if dropped:
        log.warning(
            "%d answers have no winner, rank, rating or label and are left out, starting at %s.",
            len(dropped),
            dropped[0].source_location,
        )
    return kept


def _select_labelled_sides(sides: list[Entry]) -> list[Entry]:
    """Return the sides with a label. One rater's label counts once if several pairs repeat it."""
    unique: dict[object, Entry] = {}
    for entry in sides:
        if isinstance(row := entry.item, Row) and row.labels:
            text = get_completion_text(row.completion)
            key = (
                get_turns(row.prompt),
                text,
                tuple(row.labels.items()),
                entry.metadata.get("rater"),
            )
            unique.setdefault(key, entry)
    return list(unique.values())


def _add_pair_criteria(entries: list[Entry], criteria: list[str]) -> list[str]:
    """Validate the criteria that pairs name. Without other criteria, return those or `label`."""
    accepts_new_names = not criteria
    for entry in entries:
        if isinstance(pair := entry.item, Pair) and pair.criterion:
            pair.criterion = normalize_name(pair.criterion)
            if pair.criterion in criteria:
                continue
            if not accepts_new_names:
                raise InputError(
                    f"{entry.source_location}: the criterion {pair.criterion!r} is not one of "
                    f"{', '.join(criteria)}."
                )
            criteria.append(pair.criterion)
    return criteria or ["label"]
