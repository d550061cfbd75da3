"""Read prompts, candidates and labels from any source.

Every function logs the columns that it did not use, and raises an `InputError` that names the file
and the row for invalid data.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from expost.data.criteria import check_criterion, collect_cells
from expost.data.labelling import label_entries, read_labels
from expost.data.labels import Criterion
from expost.data.messages import Text, get_turns
from expost.data.reader import METADATA_FIELDS, ColumnMap, Reader
from expost.data.records import Entry, Pair, Row, get_rows, split_by_label_source
from expost.data.sources import Source, format_source_names
from expost.errors import InputError

log = logging.getLogger(__name__)

__all__ = [
    "ColumnMap",
    "LabelledData",
    "LabelledEntries",
    "Source",
    "as_sources",
    "format_source_names",
    "group_by_prompt",
    "read_candidates",
    "read_entries",
    "read_labelled",
    "read_labelled_entries",
    "read_pool",
    "read_prompts",
    "require_candidates",
]


@dataclass
class LabelledData:
    """Rows and pairs, and the names of their criteria."""

    items: list[Row | Pair]
    criteria: list[str]

    @property
    def rows(self) -> list[Row]:
        """The items that are rows and not pairs."""
        return [item for item in self.items if isinstance(item, Row)]


@dataclass
class LabelledEntries:
    """Entries whose rows have labels, and the names of their criteria and layouts."""

    entries: list[Entry]
    criteria: list[str]
    layout_names: list[str]


def as_sources(data: Source | Sequence[str | Path]) -> list[Any]:
    """Return `data` if it is a list of paths, or else `[data]`."""
    if isinstance(data, list | tuple) and all(isinstance(item, str | Path) for item in data):
        return list(data)
    return [data]


def read_entries(source: Source, columns: ColumnMap = None, report: bool = True) -> Iterator[Entry]:
    """Stream the entries of `source`, without labels.

    Args:
        source: A file, a directory, a Hub name, or records in memory.
        columns: The path of each field, as `--column` gives it.
        report: False if the data is read a second time, which then checks and reports its columns.
    """
    reader = Reader(columns)
    yield from reader.read(source)
    if report:
        reader.check_paths()
        reader.check_options()
        reader.log_report()


def require_candidates(entry: Entry) -> Row | Pair:
    """Return the row or pair of `entry`, or raise an InputError if it is a bare prompt."""
    if isinstance(entry.item, Row | Pair):
        return entry.item
    raise InputError(
        f"{entry.source_location}: no completion among the columns "
        f"{', '.join(map(str, entry.record))}. "
        "Fill it in, or name its column with --column completion=NAME."
    )


def read_prompts(source: Source, columns: ColumnMap = None) -> list[Text]:
    """Return every bare prompt. Rows and pairs that share a prompt give it once."""
    prompts: dict[object, Text] = {}
    for index, entry in enumerate(read_entries(source, columns)):
        is_bare = not isinstance(entry.item, Row | Pair)
        prompts.setdefault(index if is_bare else get_turns(entry.prompt), entry.prompt)
    return list(prompts.values())


def read_candidates(source: Source, columns: ColumnMap = None) -> list[list[Row]]:
    """Return the candidates of each prompt, in file order."""
    rows: list[Row] = []
    location, record_start = None, 0
    for entry in read_entries(source, columns):
        if entry.source_location != location:
            location, record_start = entry.source_location, len(rows)
        item = require_candidates(entry)
        # The pairs of one record repeat its answers.
        repeated = rows[record_start:] if isinstance(item, Pair) else []
        rows += [row for row in get_rows(item) if row not in repeated]
    return group_by_prompt(rows)


def group_by_prompt[Item: Row | Pair](items: Iterable[Item]) -> list[list[Item]]:
    """Group `items` by prompt, in order of first occurrence."""
    groups: dict[object, list[Item]] = defaultdict(list)
    for item in items:
        groups[get_turns(item.prompt)].append(item)
    return list(groups.values())


def read_labelled(
    sources: Sequence[Source],
    criteria: Sequence[str | Criterion] | None = None,
    columns: ColumnMap = None,
) -> LabelledData:
    """Return the labelled rows and the pairs of `sources`.

    Without `criteria`, the label columns are detected. A row whose labels have several sources
    becomes one row per source.
    """
    labelled = read_labelled_entries(sources, criteria, columns, uses_metadata=False)
    items: list[Row | Pair] = []
    for entry in labelled.entries:
        item = require_candidates(entry)
        if isinstance(item, Row) and entry.label_sources:
            items += split_by_label_source(item, entry.label_sources)
        else:
            items.append(item)
    return LabelledData(items, labelled.criteria)


def read_labelled_entries(
    sources: Sequence[Source],
    criteria: Sequence[str | Criterion] | None = None,
    columns: ColumnMap = None,
    *,
    require_labels: bool = True,
    uses_metadata: bool = True,
) -> LabelledEntries:
    """Return the entries of `sources`, with labels.

    Args:
        sources: Files, directories, Hub names, or records in memory.
        criteria: The label columns, as `--criteria` gives them. By default they are detected.
        columns: The path of each field, as `--column` gives it.
        require_labels: Whether bare prompts and data without a label column are errors.
        uses_metadata: Whether the caller uses the rater and the split.
    """
    stated = [Criterion.parse(spec) if isinstance(spec, str) else spec for spec in criteria or ()]
    reader = Reader(columns, [criterion.column for criterion in stated])
    entries = [entry for source in sources for entry in reader.read(source)]
    reader.check_paths()
    if require_labels:
        for entry in entries:
            require_candidates(entry)
    entries, names = label_entries(reader, entries, stated, require_labels)
    reader.check_options(METADATA_FIELDS if uses_metadata else ())
    reader.log_report()
    return LabelledEntries(entries, names, list(reader.layout_names))


def read_pool(
    source: Source,
    needed: Sequence[str],
    criteria: Sequence[str] = (),
    columns: ColumnMap = None,
    allow_missing: bool = False,
) -> tuple[list[Row], list[Entry]]:
    """Return the rows of a pool and their entries. Each row has every `needed` label.

    A label is read as `criteria` says, or else from the column of its name. With
    `allow_missing`, a row may lack a label, as long as another row has it. Pairs that only train,
    such as a review's corrections, are counted and left out.
    """
    stated = {criterion.name: criterion for criterion in map(Criterion.parse, criteria)}
    reader = Reader(columns, [criterion.column for criterion in stated.values()])
    entries = list(reader.read(source))
    reader.check_paths()
    entries, rows = _drop_selected_pairs(entries), []
    for entry in entries:
        if not isinstance(row := require_candidates(entry), Row):
            raise InputError(f"{entry.source_location} is a pair. A pool is labelled rows.")
        rows.append(row)
    if stated:
        cells = collect_cells(entry.extras for entry in entries)
        try:
            for criterion in stated.values():
                check_criterion(criterion, cells)
        except InputError as error:
            raise InputError(f"{reader.source_names}: {error}") from None
    read_labels(reader, entries, [stated.get(name, Criterion(name, name)) for name in needed])
    optional = {name for row in rows for name in row.labels} if allow_missing else set()
    for entry, row in zip(entries, rows, strict=True):
        if missing := [name for name in needed if name not in row.labels and name not in optional]:
            raise InputError(
                f"{entry.source_location} has no label for {missing[0]!r}. Label every row of a "
                f"pool, or name the column with --criteria {missing[0]}:COLUMN."
            )
    reader.check_options()
    reader.log_report()
    return rows, entries


def _drop_selected_pairs(entries: list[Entry]) -> list[Entry]:
    """Return `entries` without the pairs that are no random sample, unless nothing else is left."""
    kept = [
        entry
        for entry in entries
        if not (isinstance(entry.item, Pair) and entry.item.is_selection_biased)
    ] or entries
    if dropped_count := len(entries) - len(kept):
        log.warning("%d pairs are left out: by selected_by, they may only train.", dropped_count)
    return kept
