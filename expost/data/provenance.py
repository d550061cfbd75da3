"""Who or what made a label, and which labels may calibrate, test and certify."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol

from expost.data.cells import decode_structure, is_blank
from expost.data.columns import normalize_name
from expost.errors import InputError

LabelSource = Literal["human", "judge", "rule"]

# From the least to the most trusted. A set of labels is described by its least trusted source.
SOURCE_NAMES: dict[LabelSource, tuple[str, ...]] = {
    "judge": ("judge", "llm", "model", "ai", "llm_judge"),
    "rule": ("rule", "rules", "heuristic"),
    "human": ("human", "humans", "people", "person", "manual"),
}


class HasLabelSource(Protocol):
    """A row or a pair."""

    @property
    def label_source(self) -> LabelSource | None:
        """Who or what made the labels, or None if the data does not say."""


def parse_label_source(value: Any) -> LabelSource | None:
    """Return the source that a `label_source` cell names, or None if the cell is empty.

    Raises:
        InputError: If `value` names no known source.
    """
    if is_blank(value):
        return None
    name = normalize_name(str(value))
    for source, synonyms in SOURCE_NAMES.items():
        if name in synonyms:
            return source
    raise InputError(
        f"label_source must be human, judge or rule, not {value!r:.40}. If the column means "
        "something else, pass --column ignore=label_source"
    )


def parse_label_sources(value: Any) -> dict[str, LabelSource | None]:
    """Parse a `label_sources` cell: the columns whose source is not the row's `label_source`.

    Raises:
        InputError: If `value` is not an object, or names an unknown source.
    """
    if is_blank(value):
        return {}
    if not isinstance(sources := decode_structure(value), dict):
        raise InputError(f"label_sources must map columns to sources, not be {value!r:.40}")
    return {
        normalize_name(column): parse_label_source(source)
        for column, source in sources.items()
        if source is not None
    }


def is_human_labelled(item: HasLabelSource) -> bool:
    """Return whether people made the labels of `item`. An unstated source counts as people."""
    return item.label_source in (None, "human")


def select_trusted[Item: HasLabelSource](items: Iterable[Item]) -> list[Item]:
    """Return the `items` that may calibrate, test and certify: people's if any, or else all.

    Pass only items that have the label in question.
    """
    items = list(items)
    return [item for item in items if is_human_labelled(item)] or items


def combine_label_sources(sources: Iterable[LabelSource | None]) -> LabelSource | None:
    """Return the least trusted of `sources`, or None if none is stated."""
    stated = set(sources)
    return next((source for source in SOURCE_NAMES if source in stated), None)
