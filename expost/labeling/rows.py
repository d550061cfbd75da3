"""Read the rows to label, and write a judge's labels into their records."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from expost.data import names
from expost.data.cells import decode_structure, is_blank, is_missing
from expost.data.columns import normalize_name
from expost.data.conversation import render_context
from expost.data.criteria import collect_cells, detect_criteria
from expost.data.labelling import get_column_sources
from expost.data.labels import Criterion, get_votes, parse_number, try_parse_label
from expost.data.messages import get_turns
from expost.data.provenance import LabelSource, combine_label_sources
from expost.data.reader import METADATA_FIELDS, ColumnMap, Reader
from expost.data.reading import Source, require_candidates
from expost.data.records import Entry, Row
from expost.errors import InputError
from expost.utils.settings import suggest_name

Record = dict[str, Any]


@dataclass(slots=True)
class PoolRow:
    """A row to label.

    Attributes:
        entry: The stored record and its cells.
        row: The prompt and the completion.
        sources: The source of each column that may hold a label.
        kept_labels: The labels by people or a rule, under the criteria or else under `label`.
    """

    entry: Entry
    row: Row
    sources: dict[str, LabelSource]
    kept_labels: dict[str, float]

    def build_record(self, judge_labels: Mapping[str, float | None]) -> Record:
        """Return the stored record with `judge_labels`, none of which replaces a kept label."""
        record, sources = dict(self.entry.record), dict(self.sources)
        keys = {normalize_name(key): key for key in record}
        cells: Record = {}
        unused_labels = {}
        for key, label in judge_labels.items():
            name = normalize_name(key)
            if name in self.kept_labels:
                record.setdefault(keys.get(name, key), self.kept_labels[name])
                unused_labels[name] = label
            else:
                record[keys.get(name, key)], sources[name] = label, "judge"
        cells["label_source"] = combine_label_sources(sources.values())
        cells["label_sources"] = {
            name: source for name, source in sources.items() if source != cells["label_source"]
        }
        earlier_labels = decode_structure(self.entry.extras.get("judge_labels"))
        cells["judge_labels"] = (
            earlier_labels if isinstance(earlier_labels, dict) else {}
        ) | unused_labels
        for name, value in cells.items():
            if value or name in keys:
                record[keys.get(name, name)] = value or None
        return record


def read_pool_rows(
    source: Source, criterion_names: Sequence[str], columns: ColumnMap, reference: str | None
) -> list[PoolRow]:
    """Return the rows of `source`. The column `reference` is never taken for a field.

    Raises:
        InputError: If a record is not a row, or a criterion's column holds something else.
    """
    reader = Reader(columns, [reference] if reference else ())
    entries = list(reader.read(source))
    reader.check_paths()
    reader.check_options((*names.LABEL_NAMES, *METADATA_FIELDS))
    rows = []
    for entry in entries:
        if not isinstance(row := require_candidates(entry), Row):
            raise InputError(
                f"{entry.source_location} is a pair. The judge labels one answer at a time: give "
                "it rows with a prompt and a completion."
            )
        sources = _find_label_sources(entry, row, criterion_names)
        sources.pop(normalize_name(reference or ""), None)
        rows.append(
            PoolRow(entry, row, sources, _read_kept_labels(entry, sources, criterion_names))
        )
    return rows


def _find_label_sources(
    entry: Entry, row: Row, criterion_names: Sequence[str]
) -> dict[str, LabelSource]:
    stated_sources = get_column_sources(entry)
    return {
        name: stated_sources.get(name) or row.label_source or "human"
        for name, cell in entry.extras.items()
        if get_votes(cell) and (name in criterion_names or _may_hold_label(name, cell))
    }


def _may_hold_label(name: str, cell: Any) -> bool:
    if name in names.OUTPUT_NAMES or names.BOOKKEEPING.search(name):
        return False
    vote = get_votes(cell)[0]
    is_label_value = parse_number(vote) is not None or try_parse_label(vote) is not None
    patterns = (names.JUDGEMENT, names.RATING, names.NEGATIVE_POLARITY)
    return is_label_value or any(pattern.search(name) for pattern in patterns)


def _read_kept_labels(
    entry: Entry, sources: Mapping[str, LabelSource], criterion_names: Sequence[str]
) -> dict[str, float]:
    labels = {}
    for name in (*criterion_names, "label"):
        if sources.get(name, "judge") == "judge":
            continue
        try:
            labels[name] = Criterion(name, name).read_label(entry.extras[name]) or 0.0
        except InputError:
            if name in criterion_names:
                raise InputError(
                    f"{entry.source_location}: the column {name!r} holds "
                    f"{entry.extras[name]!r:.40}, which is not a label and would be overwritten. "
                    "Give the criterion another name."
                ) from None
    return labels


def read_references(
    rows: Sequence[PoolRow], column: str, source: Source | None, columns: ColumnMap
) -> list[str]:
    """Return each row's reference from `column`: its own, or else that of its prompt in `source`.

    Raises:
        InputError: If no row has a reference.
    """
    name = normalize_name(column)
    entries = list(Reader(columns, [column]).read(source)) if source is not None else []
    cells_by_prompt = {get_turns(entry.prompt): entry.extras.get(name) for entry in entries}
    references = []
    for row in rows:
        cell = row.entry.extras.get(name)
        if is_blank(cell):
            cell = cells_by_prompt.get(get_turns(row.row.prompt))
        references.append(render_context(decode_structure(cell)))
    if not any(references):
        known = collect_cells(entry.extras for entry in [*entries, *(row.entry for row in rows)])
        raise InputError(
            f"--reference: no row has a value in {column!r}. "
            f"{suggest_name(column, list(known) or ['(none)'])} "
            "If the column is in the file of prompts, pass that file as --reference-data."
        )
    return references


def declare_criteria(rows: Iterable[PoolRow], criterion_names: Sequence[str]) -> Record:
    """Return the `expost_criteria` cell that makes `train` use the new labels, if it needs one."""
    entries = [row.entry for row in rows]
    declared: list[str] = []
    for key, cell in entries[0].record.items():
        if normalize_name(key) == "expost_criteria" and not is_missing(cell):
            declared = list(decode_structure(cell))
    # A declaration would skip the check on which direction is acceptable.
    new_names = [name for name in criterion_names if not names.has_negative_polarity(name)]
    if not declared:
        cells = collect_cells(entry.extras for entry in entries) | {
            name: [0.5] for name in new_names
        }
        with suppress(InputError):
            declared = [criterion.name for criterion in detect_criteria(cells)]
        if len(new_names) < len(criterion_names) or set(new_names) <= set(declared):
            return {}
    return {"expost_criteria": list(dict.fromkeys([*declared, *new_names]))}
