"""Assign a record's columns to fields, and track which columns are used."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from expost.data import names
from expost.errors import InputError

# Fields that take all their columns. For the others, a second column is ambiguous or unused.
MULTI_COLUMN_FIELDS = {"context"}
UNAMBIGUOUS_FIELDS = {"prompt", "completion", "messages", "chosen", "rejected", "a", "b", "winner"}
# Fields whose columns may also be criteria.
SHARED_FIELDS = {"rank", "rating", "answers"}


class Origin(IntEnum):
    """What named a column. A higher value takes precedence."""

    FILE = 0
    LAYOUT = 1
    OPTION = 2
    # A column that `--criteria` names, which is never a field.
    CRITERION = 3


class Column(NamedTuple):
    """A column with its normalized `name`, and its `source`: its name or path in the file."""

    name: str
    source: str
    origin: Origin = Origin.FILE
    is_judgement: bool = False


class Schema:
    """The meaning of one sequence of columns. Values are column indices.

    Attributes:
        fields: The columns of each field.
        extras: The columns that belong to no field, by name. Labels are among them.
        side_extras: For each side of a pair, its own extras by name without the side's suffix.
        side_suffixes: The suffixes of the columns of `a` and `b`, such as "1" and "2".

    Raises:
        InputError: If two columns could be the same field.
    """

    def __init__(self, columns: Sequence[Column]):
        self.columns = columns
        self.fields: dict[str, list[int]] = {}
        self.side_suffixes = ("a", "b")
        indices_by_field = defaultdict(list)
        for index, column in enumerate(columns):
            # In a file, columns named A and B are more probably the options of a question.
            is_option_label = column.name in ("a", "b") and column.origin != Origin.OPTION
            if column.origin == Origin.CRITERION or is_option_label:
                continue
            if column.name in names.FIELD_BY_NAME:
                indices_by_field[names.FIELD_BY_NAME[column.name]].append(index)
        for field, indices in indices_by_field.items():
            self.fields[field] = self._choose_columns(field, indices)
        self._assign_sides()
        assigned = {
            index
            for field, indices in self.fields.items()
            for index in indices
            if field not in SHARED_FIELDS
        }
        self.extras: dict[str, int] = {}
        for index, column in sorted(enumerate(columns), key=lambda item: item[1].origin):
            if index not in assigned:
                self.extras[column.name] = index
        self.side_extras: dict[str, dict[str, int]] = {
            side: self._find_side_extras(side)
            for side in ("a", "b", "chosen", "rejected")
            if side in self.fields
        }

    def _choose_columns(self, field: str, indices: list[int]) -> list[int]:
        if field in MULTI_COLUMN_FIELDS:
            return indices
        origin = max(self.columns[index].origin for index in indices)
        indices = [index for index in indices if self.columns[index].origin == origin]
        precedence = {name: position for position, name in enumerate(names.FIELD_NAMES[field])}
        indices.sort(key=lambda index: precedence.get(self.columns[index].name, 0))
        if len(indices) > 1 and field in UNAMBIGUOUS_FIELDS:
            first, second = (self.columns[index] for index in indices[:2])
            if first.name != field or second.name == field:
                raise InputError(
                    f"{first.source!r} and {second.source!r} could both be the {field}. "
                    f"Choose with --column {field}=NAME"
                )
        return indices[:1]

    def _assign_sides(self) -> None:
        """Find the columns of `a` and `b`, such as `output_1` and `output_2`."""
        has_other_answers = "completion" in self.fields or "rejected" in self.fields
        indices_by_suffix = defaultdict(list)
        for index, column in enumerate(self.columns):
            match = names.SIDE_NAME.fullmatch(column.name)
            if match and ("winner" in self.fields or not has_other_answers or column.origin):
                indices_by_suffix[match[1]].append(index)
        for suffixes in names.SIDE_SUFFIXES:
            sides = dict(zip("ab", suffixes, strict=True))
            missing = {side: suffix for side, suffix in sides.items() if side not in self.fields}
            if all(suffix in indices_by_suffix for suffix in missing.values()):
                self.side_suffixes = suffixes
                for side, suffix in missing.items():
                    self.fields[side] = self._choose_columns(side, indices_by_suffix[suffix])
                self._assign_winner()
                return
        for side in "ab":
            self.fields.pop(side, None)

    def _assign_winner(self) -> None:
        """Without a winner column, take one such as `label` to hold the winner."""
        if not self.fields.keys().isdisjoint(("winner", "a_wins", "b_wins", "rejected")):
            return
        index_by_name = {column.name: index for index, column in enumerate(self.columns)}
        for name in names.WINNER_FALLBACK_NAMES:
            if name in index_by_name:
                self.fields["winner"] = [index_by_name[name]]
                self.fields.pop("chosen", None)
                return

    def _find_side_extras(self, side: str) -> dict[str, int]:
        suffix = self.side_suffixes["ab".index(side)] if side in ("a", "b") else side
        column_name = re.escape(self.columns[self.fields[side][0]].name)
        marker = re.compile(
            rf"(^|_){column_name}(_|$)|^({side}|{suffix})_|_({side}|{suffix})$|(?<=[a-z])(?=\d){suffix}$"
        )
        extras = {}
        for name, index in self.extras.items():
            if marker.search(name):
                stem = marker.sub("_", name, count=1).strip("_").removeprefix("is_")
                extras["label" if stem == "acceptable" else stem] = index
        return extras


class Usage:
    """The columns that were seen and used while reading, and counts of what to report."""

    def __init__(self) -> None:
        self.seen: dict[Column, None] = {}
        self.used: set[Column] = set()
        self.columns_by_extra: dict[str, set[Column]] = defaultdict(set)
        self.notes: Counter[str] = Counter()

    def add_schema(self, schema: Schema) -> None:
        """Record the columns of `schema`."""
        self.seen |= dict.fromkeys(schema.columns)
        for extras in (schema.extras, *schema.side_extras.values()):
            for name, index in extras.items():
                self.columns_by_extra[name].add(schema.columns[index])

    def add_extra(self, column: Column) -> None:
        """Record a column that holds no known field."""
        self.seen[column] = None
        self.columns_by_extra[column.name].add(column)

    def use_extra(self, name: str) -> None:
        """Mark the extra columns named `name` as used."""
        self.used |= self.columns_by_extra.get(name, set())

    def get_judgement_names(self) -> set[str]:
        """Return the names of the columns that their layout declares to be raters' answers."""
        return {column.name for column in self.seen if column.is_judgement}

    def get_unused_sources(self) -> list[str]:
        """Return the file's names of the columns of which no part was used."""
        used_paths: set[str] = set()
        for column in self.used:
            segments = column.source.split(".")
            used_paths.update(".".join(segments[: end + 1]) for end in range(len(segments)))
        unused = [
            column.source
            for column in self.seen
            if column.source not in used_paths and column.name not in names.OUTPUT_NAMES
        ]
        return list(dict.fromkeys(unused))


@dataclass(slots=True)
class Fields:
    """The values of one record, by field."""

    schema: Schema
    values: Sequence[Any]
    usage: Usage

    def __contains__(self, field: str) -> bool:
        return field in self.schema.fields

    def get_column(self, field: str) -> Column:
        """Return the first column that holds `field`."""
        return self.schema.columns[self.schema.fields[field][0]]

    def peek(self, field: str) -> Any:
        """Return the value of `field`, or None, without marking its column as used."""
        indices = self.schema.fields.get(field)
        return self.values[indices[0]] if indices else None

    def get(self, field: str) -> Any:
        """Return the value of `field`, or None, and mark its column as used."""
        return self.get_all(field)[0] if field in self.schema.fields else None

    def get_all(self, field: str) -> list[Any]:
        """Return the value of each column of `field`, and mark the columns as used."""
        indices = self.schema.fields.get(field, ())
        self.usage.used.update([self.schema.columns[index] for index in indices])
        return [self.values[index] for index in indices]

    def get_extras(self, side: str | None = None) -> dict[str, Any]:
        """Return the values that belong to no field: all, or those about one `side` of a pair."""
        extras = self.schema.extras if side is None else self.schema.side_extras.get(side, {})
        return {name: self.values[index] for name, index in extras.items()}

    def list_sources(self) -> str:
        """Return the names of the columns of the record, for messages."""
        return ", ".join(column.source for column in self.schema.columns)
