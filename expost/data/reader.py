"""Stream the entries of one or more sources, and report what was not used."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from expost.data import names
from expost.data.cells import decode_structure, is_missing
from expost.data.columns import normalize_name
from expost.data.context_check import ContextCheck
from expost.data.layouts import find_layout
from expost.data.mapping import Mapper
from expost.data.parsing import ANSWER_LISTS, RecordParser, decode_fields
from expost.data.records import Entry, build_record
from expost.data.schema import Column, Fields, Origin, Schema, Usage
from expost.data.sources import Source, format_source_names, read_records
from expost.errors import InputError

log = logging.getLogger(__name__)

ColumnMap = Mapping[str, str] | None

METADATA_FIELDS = ("rater", "split")
MAX_LISTED_COLUMNS = 50


class Reader:
    """Reads sources with one set of options.

    Args:
        columns: The path of each field, as `--column` gives it.
        criterion_paths: The columns that `--criteria` names.

    Attributes:
        usage: The columns seen and used so far.
        layout_names: The layouts seen so far.
        declared_criteria: The criteria that the records list in `expost_criteria`.
    """

    def __init__(self, columns: ColumnMap = None, criterion_paths: Sequence[str] = ()):
        self.usage = Usage()
        self.layout_names: dict[str, None] = {}
        self.declared_criteria: dict[str, None] = {}
        self._mapper = Mapper(columns or {}, criterion_paths)
        self._context_check = ContextCheck()
        self._sources: list[Source] = []
        self._get_schema = lru_cache(maxsize=256)(self._build_schema)
        paths = [path for selector in self._mapper.selectors.values() for path in selector.paths]
        self._stated_names = set(map(normalize_name, [*paths, *criterion_paths]))

    @property
    def source_names(self) -> str:
        """The sources that were read, for messages."""
        return format_source_names(self._sources)

    def read(self, source: Source) -> Iterator[Entry]:
        """Yield the entries of `source`.

        Raises:
            InputError: If a record is invalid. The message starts with its location.
        """
        self._sources.append(source)
        for location, record in read_records(source, self._is_known_name):
            try:
                entries = self._parse_record(location, record)
            except InputError as error:
                self._check_paths(location, require_values=False)
                raise InputError(f"{location}: {error}.") from None
            except RecursionError:
                raise InputError(f"{location} is too deeply nested.") from None
            yield from entries

    def check_paths(self) -> None:
        """Check, after reading, that every path of `--column` selected a value."""
        self._check_paths(self.source_names, require_values=True)

    def check_options(self, used_fields: Collection[str] = ()) -> None:
        """Check, after reading any labels, that every `--column` option had an effect.

        Args:
            used_fields: The fields that the caller uses itself.
        """
        for column in self.usage.seen:
            if names.FIELD_BY_NAME.get(column.name, column.name) in used_fields:
                self.usage.used.add(column)
            elif column.origin == Origin.OPTION and column not in self.usage.used:
                raise InputError(
                    f"{self.source_names}: --column {column.name}={column.source} has no effect "
                    f"here, where the data is read as {', '.join(self.layout_names)}. Remove it, "
                    "or map the other columns that it needs."
                )

    def log_report(self) -> None:
        """Log the unused columns, and the records that were read in a way that needs a note."""
        for note, count in self.usage.notes.items():
            log.warning("%s: %d %s.", self.source_names, count, note)
        if unused := self.usage.get_unused_sources():
            listing = ", ".join(unused[:MAX_LISTED_COLUMNS])
            if len(unused) > MAX_LISTED_COLUMNS:
                listing += f" and {len(unused) - MAX_LISTED_COLUMNS:,} more"
            log.warning("%s: unused columns: %s.", self.source_names, listing)

    def _check_paths(self, location: str, require_values: bool) -> None:
        try:
            self._mapper.check_paths(require_values)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None

    def _is_known_name(self, name: str) -> bool:
        return name in self._stated_names or (len(name) > 1 and names.is_known_name(name))

    def _build_schema(self, columns: tuple[Column, ...]) -> Schema:
        schema = Schema(columns)
        self.usage.add_schema(schema)
        return schema

    def _parse_record(self, location: str, record: dict[str, Any]) -> list[Entry]:
        layout = find_layout(tuple(record))
        entries, shape = [], ""
        for columns, values in self._mapper.map_record(record, layout):
            fields = Fields(self._get_schema(columns), values, self.usage)
            if layout and layout.encoded:
                decode_fields(fields, layout.encoded)
            if isinstance(declared := decode_structure(fields.get("expost_criteria")), list):
                self.declared_criteria |= dict.fromkeys(map(str, declared))
            metadata = {}
            for name in METADATA_FIELDS:
                if not is_missing(value := fields.peek(name)):
                    metadata[name] = str(value).strip()
            make_entry = partial(
                Entry,
                location,
                record,
                extras=fields.get_extras(),
                metadata=metadata,
                source_index=len(self._sources) - 1,
            )
            shape, parsed = RecordParser(fields, make_entry, self._mapper.criterion_paths).parse()
            self.layout_names[f"{shape} ({layout.name})" if layout else shape] = None
            self._context_check.check(fields, parsed[0].prompt, location)
            entries += parsed
        if len(entries) > 1 or shape == ANSWER_LISTS:
            for entry in entries:
                entry.record = _build_own_record(entry)
        return entries


def _build_own_record(entry: Entry) -> dict[str, Any]:
    """Return a record that reads back as `entry` alone, with its scalar cells."""
    cells = dict(entry.extras)
    for side, extras in zip(("chosen", "rejected"), entry.side_extras, strict=False):
        cells |= {f"{side}_{name}": value for name, value in extras.items()}
    scalars = {
        name: value
        for name, value in cells.items()
        if not isinstance(value, list | dict) and name not in names.FIELD_NAMES["answers"]
    }
    return build_record(entry, scalars)
