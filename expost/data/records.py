"""Rows and pairs, whatever layout they were stored in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from expost.data.messages import Text
from expost.data.provenance import LabelSource

# The values of `selected_by` that mean a random sample of traffic.
RANDOM_SELECTIONS = (None, "random", "spot_check")


@dataclass(slots=True)
class Row:
    """One candidate. A label runs from 0 to 1, where 1 is acceptable; a missing one is absent."""

    prompt: Text
    completion: Text
    labels: dict[str, float] = field(default_factory=dict)
    tokens: int | None = None
    finish_reason: str | None = None
    generator: str | None = None
    # How the row came to be labelled. Not in the repr, which checkpoints and study stages hash.
    selected_by: str | None = field(default=None, repr=False, compare=False)
    # Whether the candidate was drawn at temperature 0. Not in the repr, for the same reason.
    greedy: bool = field(default=False, repr=False, compare=False)
    # Who or what made the labels; None counts as people. Not in the repr, for the same reason.
    label_source: LabelSource | None = field(default=None, repr=False, compare=False)

    @property
    def is_selection_biased(self) -> bool:
        """Whether the row is not a random sample of traffic, so that only training may use it."""
        return self.selected_by not in RANDOM_SELECTIONS


@dataclass(slots=True)
class Pair:
    """A preference: on `criterion`, or on all criteria together if that is None."""

    prompt: Text
    chosen: Text
    rejected: Text
    tie: bool = False
    criterion: str | None = None
    # Whether the chosen answer was shown first, where that is recorded.
    chosen_first: bool | None = None
    # As in `Row`, and not in the repr either.
    selected_by: str | None = field(default=None, repr=False, compare=False)
    label_source: LabelSource | None = field(default=None, repr=False, compare=False)

    @property
    def is_selection_biased(self) -> bool:
        """Whether the pair is not a random sample of traffic, so that only training may use it."""
        return self.selected_by not in RANDOM_SELECTIONS


@dataclass(slots=True)
class Entry:
    """One row, pair or bare prompt, with the stored record that it came from.

    Attributes:
        source_location: The file and the line or row.
        record: The stored record. If that holds several items, a record of this item alone.
        item: The row or pair, or the prompt if the record has no candidate.
        extras: The cells that belong to no field, by normalized name. Labels are read from them.
        side_extras: The cells about a pair's chosen answer, and those about its rejected answer.
        metadata: The record's `rater` and `split`, where it has them.
        is_unjudged: Whether `item` is one of several answers, and has no winner, rank or rating.
        source_index: The index of the source, where several are read together.
        label_sources: The source of each of the row's labels, if they differ.
    """

    source_location: str
    record: dict[str, Any]
    item: Row | Pair | Text
    extras: dict[str, Any] = field(default_factory=dict)
    side_extras: tuple[dict[str, Any], ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    is_unjudged: bool = False
    source_index: int = 0
    label_sources: dict[str, LabelSource | None] = field(default_factory=dict)

    @property
    def prompt(self) -> Text:
        """The prompt of the item."""
        return self.item.prompt if isinstance(self.item, Row | Pair) else self.item


def get_rows(item: Row | Pair) -> list[Row]:
    """Return `[item]` for a row, or the chosen and rejected candidates of a pair."""
    if isinstance(item, Row):
        return [item]
    return [
        Row(item.prompt, text, selected_by=item.selected_by, label_source=item.label_source)
        for text in (item.chosen, item.rejected)
    ]


def split_by_label_source(row: Row, sources: Mapping[str, LabelSource | None]) -> list[Row]:
    """Return a copy of `row` for each source among `sources`, with that source's labels."""
    rows: dict[LabelSource | None, Row] = {}
    for name, source in sources.items():
        rows.setdefault(source, replace(row, labels={}, label_source=source))
        rows[source].labels[name] = row.labels[name]
    return list(rows.values())


def build_record(entry: Entry, labels: Mapping[str, Any]) -> dict[str, Any]:
    """Return `entry` under the standard column names, with `labels` after the answers."""
    item = entry.item
    record: dict[str, Any] = {"prompt": entry.prompt}
    optional: dict[str, Any] = {}
    if isinstance(item, Row):
        record["completion"] = item.completion
        optional = {
            "tokens": item.tokens,
            "finish_reason": item.finish_reason,
            "generator": item.generator,
            "greedy": item.greedy or None,
        }
    elif isinstance(item, Pair):
        record |= {"chosen": item.chosen, "rejected": item.rejected, "tie": item.tie}
        optional = {"criterion": item.criterion, "chosen_first": item.chosen_first}
    if isinstance(item, Row | Pair):
        optional |= {"selected_by": item.selected_by, "label_source": item.label_source}
        optional["label_sources"] = {
            name: source or "human" for name, source in entry.label_sources.items()
        } or None
    record |= {name: value for name, value in labels.items() if name not in record}
    record |= {name: value for name, value in optional.items() if value is not None}
    return record | entry.metadata
