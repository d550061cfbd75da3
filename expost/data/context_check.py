"""Detect context in a column that is not part of the prompt."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from expost.data import names
from expost.data.cells import decode_structure, is_missing
from expost.data.columns import normalize_name
from expost.data.labels import parse_number
from expost.data.messages import Text, get_turns
from expost.data.schema import Fields, Origin, Schema
from expost.errors import InputError

ANSWER_FIELDS = ("completion", "chosen", "a", "answers")
PROSE = re.compile(r"(\b[^\W\d]{2,}\W+(\d+\W+)*){3}[^\W\d]{2}|[^\x00-\x7f]{12}")


class ContextCheck:
    """Remembers a hash of each prompt's possible context, and rejects a second value."""

    def __init__(self) -> None:
        self._first_seen: dict[tuple[int, str], tuple[int, str]] = {}

    def check(self, fields: Fields, prompt: Text, source_location: str) -> None:
        """Raise an InputError if an earlier record has this `prompt` but other context."""
        for source, value in _find_possible_context(fields):
            key, value_hash = (hash(get_turns(prompt)), source), hash(value)
            first_hash, location = self._first_seen.setdefault(key, (value_hash, source_location))
            if first_hash != value_hash:
                raise InputError(
                    f"this row and {location} have the same prompt but differ in {source!r}, which "
                    f"looks like context. Add it to the prompt with --column context={source}, or "
                    f"pass --column ignore={source}"
                )


def _find_possible_context(fields: Fields) -> Iterator[tuple[str, str]]:
    """Yield `(path, text)` for cells named like context, and for prose before the answer."""
    for index, is_context_name, is_before_answer in _list_unmapped_columns(fields.schema):
        source, value = fields.schema.columns[index].source, fields.values[index]
        if is_context_name:
            if parse_number(value) is None:
                yield source, "" if is_missing(value) else str(value).strip()
        elif isinstance(nested := decode_structure(value), dict):
            for key, child in nested.items():
                if _is_context_name(normalize_name(key)) and parse_number(child) is None:
                    yield f"{source}.{key}", str(child)
        elif is_before_answer and _is_prose(value):
            yield source, value.strip()


@lru_cache(maxsize=256)
def _list_unmapped_columns(schema: Schema) -> list[tuple[int, bool, bool]]:
    """Return `(index, is_context_name, is_before_answer)` for each column of no field."""
    answer_indices = [schema.fields[name][0] for name in ANSWER_FIELDS if name in schema.fields]
    answer_index = min(answer_indices, default=len(schema.columns))
    side_indices = {index for extras in schema.side_extras.values() for index in extras.values()}
    columns = []
    for name, index in schema.extras.items():
        column = schema.columns[index]
        is_assigned = index in side_indices or index in answer_indices or column.is_judgement
        if is_assigned or column.origin >= Origin.OPTION or name in names.OUTPUT_NAMES:
            continue
        is_descriptive = names.BOOKKEEPING.search(name) or names.COMMENTARY.search(name)
        columns.append((index, _is_context_name(name), index < answer_index and not is_descriptive))
    return columns


def _is_context_name(name: str) -> bool:
    return bool(names.CONTEXT.search(name)) and not names.JUDGEMENT.search(name)


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(PROSE.search(value[:500]))
