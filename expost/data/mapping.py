"""Apply `--column` and a layout to a record, which gives one or more flat lists of cells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from expost.data import names
from expost.data.cells import MAX_NESTING_DEPTH, decode_structure, is_blank, is_missing
from expost.data.columns import normalize_name, resolve_path
from expost.data.conversation import ROLE_ALIASES, render_context
from expost.data.labels import get_votes, normalize_value
from expost.data.layouts import Layout
from expost.data.schema import Column, Origin
from expost.errors import InputError
from expost.utils.settings import suggest_name

Record = dict[str, Any]
Cells = tuple[tuple[Column, ...], list[Any]]

IGNORE = "ignore"


@dataclass(frozen=True)
class Selector:
    """The right side of `--column NAME=...`: `PATH`, `PATH+PATH` or `PATH:VALUES/VALUES`.

    Attributes:
        paths: The columns to join.
        values: What each stored value means. The key `*` stands for any other value.
    """

    paths: Sequence[str]
    values: Mapping[str, Any]

    def translate(self, value: Any) -> Any:
        """Return what the cell `value` means under the value list of this mapping."""
        if not self.values or is_missing(value):
            return value
        if isinstance(value, list):
            return [self.translate(vote) for vote in get_votes(value)]
        return self.values.get(normalize_value(value), self.values.get("*", value))


@cache
def parse_selector(name: str, spec: str) -> Selector:
    """Parse `spec`. Its values are those of a, b and tie for a winner, or else true and false."""
    path, _, value_spec = spec.rpartition(":")
    is_winner = names.FIELD_BY_NAME.get(name) == "winner"
    if not path or "/" not in value_spec:
        return Selector(spec.split("+"), {})
    values: dict[str, Any] = {}
    meanings: Sequence[Any] = ("a", "b", "tie") if is_winner else (True, False)
    if value_spec.count("/") >= len(meanings):
        raise InputError(f"--column {name}={spec}: give at most {len(meanings)} values.")
    for meaning, alternatives in zip(meanings, value_spec.split("/"), strict=False):
        values |= dict.fromkeys(map(normalize_value, alternatives.split("|")), meaning)
    return Selector([path], values)


class Mapper:
    """Turns records into cells, and tracks which of the user's paths have selected a value.

    Args:
        columns: The `--column` options, by name.
        criterion_paths: The columns that `--criteria` names.

    Raises:
        InputError: If a key of `columns` is not a known name.
    """

    def __init__(self, columns: Mapping[str, str], criterion_paths: Sequence[str]):
        self.selectors = {}
        for name, spec in columns.items():
            name = normalize_name(name)
            if name != IGNORE and not names.is_known_name(name):
                known = [*names.FIELD_NAMES, *names.LABEL_NAMES, IGNORE]
                raise InputError(f"--column: unknown field {name!r}. {suggest_name(name, known)}")
            self.selectors[name] = parse_selector(name, spec)
        self.criterion_paths = criterion_paths
        self._found_paths: set[str] = set()
        self._filled_paths: set[str] = set()
        self._keys: dict[str, None] = {}

    def map_record(self, record: Record, layout: Layout | None) -> Iterator[Cells]:
        """Yield the cells of each flat record in `record`."""
        if not (layout or self.selectors or self.criterion_paths):
            yield _get_file_columns(tuple(record)), list(record.values())
            return
        flat_records: Iterator[Record] = iter([dict(record)])
        if layout and layout.annotations:
            flat_records = _expand_annotations(record, layout.annotations)
        elif layout and layout.tree:
            flat_records = _expand_tree(record, layout.tree)
        for flat_record in flat_records:
            cells = self._select_cells(flat_record, layout)
            yield tuple(cells), list(cells.values())

    def check_paths(self, require_values: bool) -> None:
        """Raise an InputError for a path of `--column` that has selected nothing so far."""
        for name, selector in self.selectors.items():
            for path in selector.paths:
                if path not in self._found_paths:
                    suggestion = suggest_name(path, list(self._keys))
                    raise InputError(f"--column {name}: there is no column {path!r}. {suggestion}")
                if require_values and name != IGNORE and path not in self._filled_paths:
                    raise InputError(f"--column {name}: every cell of {path!r} is empty.")

    def _select_cells(self, record: Record, layout: Layout | None) -> dict[Column, Any]:
        cells: dict[Column, Any] = {}
        consumed: set[str] = set()
        for name, selector in self.selectors.items():
            keys = self._resolve_option(record, selector)
            consumed.update(keys)
            if name != IGNORE:
                values = [record[key] for key in keys]
                value = _join_texts(values) if len(selector.paths) > 1 else next(iter(values), None)
                column = Column(name, "+".join(selector.paths), Origin.OPTION)
                cells[column] = selector.translate(value)
        if self.selectors:
            self._keys.update(dict.fromkeys(record))
        criterion_keys = {
            key for path in self.criterion_paths for key in resolve_path(record, path)
        }
        if layout:
            cells |= _select_layout_cells(record, layout, consumed)
        file_cells = {}
        for key, value in record.items():
            if key in criterion_keys:
                file_cells[Column(normalize_name(key), key, Origin.CRITERION)] = value
            elif key not in consumed:
                file_cells[Column(normalize_name(key), key)] = value
        return file_cells | cells

    def _resolve_option(self, record: Record, selector: Selector) -> list[str]:
        keys = []
        for path in selector.paths:
            for key in resolve_path(record, path):
                keys.append(key)
                self._found_paths.add(path)
                if not is_blank(record[key]):
                    self._filled_paths.add(path)
        return keys


@lru_cache(maxsize=256)
def _get_file_columns(keys: tuple[str, ...]) -> tuple[Column, ...]:
    return tuple(Column(normalize_name(key), str(key)) for key in keys)


def _join_texts(values: list[Any]) -> str:
    return "\n\n".join(filter(None, map(render_context, values)))


def _select_layout_cells(record: Record, layout: Layout, consumed: set[str]) -> dict[Column, Any]:
    """Return the cells that `layout` names, and add their keys to `consumed`."""
    cells = {}
    for name, spec in layout.columns.items():
        if any(normalize_name(key) == name and key not in consumed for key in record):
            continue
        for alternative in spec.split("||"):
            selector = parse_selector(name, alternative)
            keys = [key for key in resolve_path(record, selector.paths[0]) if key not in consumed]
            if keys:
                cells[Column(name, keys[0], Origin.LAYOUT)] = selector.translate(record[keys[0]])
                consumed.add(keys[0])
                break
    for pattern in (*layout.inputs, *layout.questions):
        prefix, suffix = pattern.split("*")
        is_question = pattern in layout.questions
        for key in resolve_path(record, pattern):
            if key in consumed:
                continue
            name = normalize_name(key.removeprefix(prefix).removesuffix(suffix))
            value = record[key]
            if is_question:
                value = get_votes(value, decode_structure(record.get(f"{key}.status")))
            cells[Column(name, key, Origin.LAYOUT, is_question)] = value
            consumed.update([key, f"{key}.status"])
    return cells


def _expand_annotations(record: Record, key: str) -> Iterator[Record]:
    """Yield `record` once per annotation, with a `QUESTION.TYPE` column for each result."""
    shared = {name: value for name, value in record.items() if normalize_name(name) != key}
    annotations = [
        annotation
        for annotation in _get_objects(record.get(key), key)
        if not annotation.get("was_cancelled")
    ]
    for annotation in annotations or [{}]:
        flat_record = shared | {"completed_by": annotation.get("completed_by")}
        for result in _get_objects(annotation.get("result"), "result"):
            if isinstance(result.get("value"), dict):
                for result_type, value in result["value"].items():
                    flat_record[f"{result.get('from_name')}.{result_type}"] = value
        yield flat_record


def _expand_tree(record: Record, key: str) -> Iterator[Record]:
    """Yield a record with `messages` and `answers` for each user message that has replies."""
    shared = {name: value for name, value in record.items() if normalize_name(name) != key}
    root = decode_structure(record.get(key))
    if not isinstance(root, dict):
        yield dict(record)
        return
    stack = [[root]]
    while stack:
        thread = stack.pop()
        if len(thread) > MAX_NESTING_DEPTH:
            raise InputError(f"`replies` are nested over {MAX_NESTING_DEPTH} levels deep")
        replies = _get_objects(thread[-1].get("replies"), "replies")
        role = str(thread[-1].get("role")).lower()
        if ROLE_ALIASES.get(role, role) == "user" and (replies or len(thread) == 1):
            answers = [reply | {"replies": None} for reply in replies]
            yield shared | {"messages": thread, "answers": answers}
        stack += [[*thread, reply] for reply in reversed(replies)]


def _get_objects(value: Any, name: str) -> list[Record]:
    objects = decode_structure(value) or []
    if not isinstance(objects, list) or not all(isinstance(item, dict) for item in objects):
        raise InputError(f"`{name}` must be a list of objects, not {value!r:.40}")
    return objects
