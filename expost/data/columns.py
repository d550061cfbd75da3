"""Column names, and paths such as `data.prompt` into nested records."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from expost.data.cells import decode_structure


@lru_cache(maxsize=16384)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, with `_` between words."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def resolve_path(record: dict[str, Any], path: str) -> list[str]:
    """Return the keys of `record` that `path` selects, after flattening `record` along `path`.

    An object on the path is replaced, in place, by one `parent.child` key per child. In a list, a
    numeric segment selects one element, and any other segment applies to every element. A `*` in
    `path` matches any text.
    """
    if path in record:
        return [path]
    segments = path.split(".")
    for length in range(1, len(segments)):
        for parent in _find_key(record, ".".join(segments[:length])):
            value = decode_structure(record[parent])
            if isinstance(value, dict):
                del record[parent]
                record.update({f"{parent}.{key}": child for key, child in value.items()})
            elif isinstance(value, list) and "*" not in path:
                record[path] = _select_nested(value, segments[length:])
    if "*" in path:
        return [key for key in record if fnmatchcase(key, path)]
    return _find_key(record, path)


def _find_key(record: dict[str, Any], name: str) -> list[str]:
    if name in record:
        return [name]
    if "*" in name:
        return []
    normalized = normalize_name(name)
    return [key for key in record if normalize_name(key) == normalized][:1]


def _select_nested(value: Any, segments: Sequence[str]) -> Any:
    if not segments:
        return value
    segment, remaining = segments[0], segments[1:]
    if isinstance(value, dict):
        keys = _find_key(value, segment)
        return _select_nested(value[keys[0]], remaining) if keys else None
    if not isinstance(value, list):
        return None
    if not re.fullmatch(r"-?\d{1,9}", segment):
        selected = [_select_nested(element, segments) for element in value]
        return selected if any(element is not None for element in selected) else None
    index = int(segment)
    return _select_nested(value[index], remaining) if -len(value) <= index < len(value) else None
