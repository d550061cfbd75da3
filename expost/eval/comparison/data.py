"""The rows and pairs on which scorers can be compared fairly."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from expost.data.cells import is_missing
from expost.data.columns import normalize_name, resolve_path
from expost.data.criteria import collect_cells
from expost.data.labelling import label_entries
from expost.data.labels import Criterion
from expost.data.provenance import LabelSource, combine_label_sources, select_trusted
from expost.data.reader import METADATA_FIELDS, ColumnMap, Reader
from expost.data.reading import Source, require_candidates
from expost.data.records import Entry, Pair, Row
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.utils.settings import suggest_name

MIN_PROMPTS = 2
MAX_GROUPS = 100
EMPTY_GROUP = "(empty)"


@dataclass
class EvaluationData:
    """Rows with only the labels that may test a scorer, and pairs without ties.

    Attributes:
        row_groups: Each row's value in the column `by`, or "" without that option.
        pair_groups: The same for each pair.
        notes: What was left out, and whose labels these are.
    """

    criteria: list[str]
    rows: list[Row]
    row_groups: list[str]
    pairs: list[Pair]
    pair_groups: list[str]
    notes: list[str]


def read_evaluation_data(
    sources: Sequence[Source],
    scorer_criteria: Sequence[str],
    specs: Sequence[str],
    columns: ColumnMap,
    by: str | None,
    seen_prompts: Collection[str],
) -> EvaluationData:
    """Read `sources`, and leave out what would bias a comparison.

    Args:
        sources: Labelled rows, pairs or both.
        scorer_criteria: The label columns to use, where they exist and `specs` is empty.
        specs: The label columns, as `--criteria` gives them.
        columns: The path of each field, as `--column` gives it.
        by: The column whose values group the results.
        seen_prompts: The digests of the prompts that any of the scorers learned from.

    Raises:
        InputError: If the data is invalid, or too little of it is left.
    """
    entries, criteria = _read_entries(sources, scorer_criteria, specs, columns, by)
    groups = _read_groups(entries, by) if by else [""] * len(entries)
    data = EvaluationData(criteria, [], [], [], [], [])
    items = [require_candidates(entry) for entry in entries]
    is_seen = [compute_prompt_digest(item.prompt) in seen_prompts for item in items]
    for flags, cause in (
        (is_seen, "a scorer was trained or calibrated on their prompts"),
        ([item.is_selection_biased for item in items], "by selected_by, they are no random sample"),
        ([isinstance(item, Pair) and item.tie for item in items], "they are ties"),
    ):
        if any(flags):
            data.notes.append(f"{sum(flags):,} of {len(items):,} items are left out: {cause}.")

    row_entries, pairs = [], []
    for entry, item, group, seen in zip(entries, items, groups, is_seen, strict=True):
        if seen or item.is_selection_biased:
            continue
        if isinstance(item, Row):
            row_entries.append((entry, item, group))
        elif not item.tie:
            pairs.append((item, group))
    _add_rows(data, row_entries)
    _add_pairs(data, pairs)
    kept_items: list[Row | Pair] = [*data.rows, *data.pairs]
    if len({compute_prompt_digest(item.prompt) for item in kept_items}) < MIN_PROMPTS:
        hint = " Label other prompts, or pass --include-seen." if any(is_seen) else ""
        raise InputError(
            " ".join([f"fewer than {MIN_PROMPTS} labelled prompts are usable.", *data.notes]) + hint
        )
    return data


def _read_entries(
    sources: Sequence[Source],
    scorer_criteria: Sequence[str],
    specs: Sequence[str],
    columns: ColumnMap,
    by: str | None,
) -> tuple[list[Entry], list[str]]:
    stated = [Criterion.parse(spec) for spec in specs]
    reader = Reader(columns, [criterion.column for criterion in stated])
    entries = [entry for source in sources for entry in reader.read(source)]
    reader.check_paths()
    cells = collect_cells(entry.extras for entry in entries)
    stated = stated or [Criterion(name, name) for name in scorer_criteria if name in cells]
    entries, criteria = label_entries(reader, entries, stated, require_labels=True)
    reader.usage.use_extra(normalize_name(by or ""))
    reader.check_options(METADATA_FIELDS)
    reader.log_report()
    return entries, criteria


def _read_groups(entries: list[Entry], by: str) -> list[str]:
    groups = []
    for entry in entries:
        record = dict(entry.record)
        value = next((record[key] for key in resolve_path(record, by)), None)
        groups.append(EMPTY_GROUP if is_missing(value) else " ".join(str(value).split()))
    if set(groups) == {EMPTY_GROUP}:
        suggestion = suggest_name(by, list(entries[0].record))
        raise InputError(f"--by: no row has a value in {by!r}. {suggestion}")
    if len(set(groups)) > MAX_GROUPS:
        raise InputError(
            f"--by: {by!r} has {len(set(groups)):,} values, over the limit of {MAX_GROUPS}."
        )
    return groups


def _add_rows(data: EvaluationData, row_entries: list[tuple[Entry, Row, str]]) -> None:
    """Add the rows, each with the labels of the most trusted kind that its criteria have."""
    trusted_labels: list[dict[str, float]] = [{} for _ in row_entries]
    for name in data.criteria:
        labels = [
            _Label(index, entry.label_sources.get(name, row.label_source))
            for index, (entry, row, _) in enumerate(row_entries)
            if name in row.labels
        ]
        for index in _select_trusted_indices(labels, name, data.notes):
            trusted_labels[index][name] = row_entries[index][1].labels[name]
    for (_, row, group), row_labels in zip(row_entries, trusted_labels, strict=True):
        if row_labels:
            data.rows.append(replace(row, labels=row_labels))
            data.row_groups.append(group)
    if unlabelled_count := sum(not row.labels for _, row, _ in row_entries):
        data.notes.append(f"{unlabelled_count:,} rows are left out: they have no label.")


def _add_pairs(data: EvaluationData, pairs: list[tuple[Pair, str]]) -> None:
    labels = [_Label(index, pair.label_source) for index, (pair, _) in enumerate(pairs)]
    for index in _select_trusted_indices(labels, "pairs", data.notes):
        data.pairs.append(pairs[index][0])
        data.pair_groups.append(pairs[index][1])


@dataclass(frozen=True, slots=True)
class _Label:
    index: int
    label_source: LabelSource | None


def _select_trusted_indices(labels: list[_Label], name: str, notes: list[str]) -> list[int]:
    trusted = select_trusted(labels)
    source = combine_label_sources(label.label_source for label in trusted)
    if len(trusted) < len(labels):
        notes.append(
            f"{name}: only the {len(trusted):,} labels by people are used, of {len(labels):,}."
        )
    elif source in ("judge", "rule"):
        notes.append(f"{name}: the labels were made by a {source}, not by people.")
    return [label.index for label in trusted]
