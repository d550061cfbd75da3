"""Stream the records of a file, directory, Hub data set or DataFrame, each with its location."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from expost.data.cells import decode_messages
from expost.data.tables import MAX_COLUMNS, Located, NamePredicate, read_csv
from expost.data.text_files import read_lines, read_nonblank_lines
from expost.errors import InputError, get_first_line

# A file, a directory, a Hub name, or records in memory: dicts, a `Dataset` or a `DataFrame`.
Source = str | Path | Iterable[Mapping[str, Any]]

MAX_JSON_CHARS = 1_000_000_000
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".txt", ".parquet")


def format_source_names(sources: Sequence[Source]) -> str:
    """Return the names of `sources`, for a message."""
    names = [str(source) if isinstance(source, str | Path) else "the data" for source in sources]
    return ", ".join(names)


def read_records(source: Source, is_known_name: NamePredicate) -> Iterator[Located]:
    """Yield `(location, record)` for each record of `source`.

    Args:
        source: What to read.
        is_known_name: Recognizes normalized column names, to find a table's header.

    Raises:
        InputError: If `source` can't be read, or is a file without records.
    """
    is_stored = isinstance(source, str | Path)
    records = (
        _read_path(source, is_known_name)
        if isinstance(source, str | Path)
        else _read_memory(source)
    )
    location = None
    for location, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{location}: expected an object such as {{"prompt": ...}}.')
        if len(record) > MAX_COLUMNS:
            raise InputError(
                f"{location} has over {MAX_COLUMNS:,} columns. Remove the unused ones."
            )
        yield location, record
    if location is None and is_stored:
        raise InputError(f"{source} has no rows.")


def _read_path(source: str | Path, is_known_name: NamePredicate) -> Iterator[Located]:
    path, sheet_name = Path(source), None
    if match := re.fullmatch(r"(?i)(.+\.xlsx):(.+)", str(source)):
        path, sheet_name = Path(match[1]), match[2]
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir() or (not path.exists() and suffix not in SUFFIXES):
        return _read_dataset(str(source))
    if not path.exists():
        raise InputError(f"{path}: no such file.")
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix == ".xlsx":
        from expost.data.workbook import read_workbook

        return read_workbook(path, sheet_name, is_known_name)
    if suffix in (".csv", ".tsv"):
        return read_csv(path, is_known_name)
    if suffix == ".txt":
        return (
            (location, {"prompt": line.strip()}) for location, line in read_nonblank_lines(path)
        )
    if suffix == ".json" or (suffix == ".jsonl" and _starts_with_list(path)):
        return _read_json(path)
    if suffix in (".jsonl", ".ndjson", ""):
        return _read_json_lines(path)
    raise InputError(f"{path}: can't read {suffix} files. Use one of {', '.join(SUFFIXES)}.")


def _read_memory(records: Iterable[Mapping[str, Any]]) -> Iterator[Located]:
    # A DataFrame can exist only if pandas is already imported.
    if (pandas := sys.modules.get("pandas")) and isinstance(records, pandas.DataFrame):
        records = _convert_data_frame(records)
    for number, record in enumerate(records, 1):
        yield f"row {number}", dict(record) if isinstance(record, Mapping) else record


def _convert_data_frame(frame: Any) -> Iterator[dict[str, Any]]:
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"the data has two columns named {name!r}. Rename one.")
    # JSON turns arrays, NumPy scalars and each of pandas' missing values into plain Python.
    text = frame.to_json(orient="records", date_format="iso", double_precision=15)
    for record in json.loads(text):
        yield {name: decode_messages(value) for name, value in record.items()}


def _starts_with_list(path: Path) -> bool:
    # A pipe can be read only once.
    return path.is_file() and next(read_nonblank_lines(path), ("", ""))[1].lstrip().startswith("[")


def _read_json_lines(path: Path) -> Iterator[Located]:
    for location, line in read_nonblank_lines(path):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deeply nested")
            raise InputError(
                f"{location} is cut off or not JSON ({cause}). "
                "Each line must be one whole object: repair or remove this one."
            ) from None
        yield location, record


def _read_json(path: Path) -> Iterator[Located]:
    lines, size = [], 0
    for line in read_lines(path, MAX_JSON_CHARS):
        lines.append(line)
        if (size := size + len(line)) > MAX_JSON_CHARS:
            raise InputError(f"{path} is over {MAX_JSON_CHARS:,} characters. Save it as JSONL.")
    try:
        content = json.loads("".join(lines))
    except RecursionError:
        raise InputError(f"{path} is too deeply nested.") from None
    except json.JSONDecodeError as error:
        # `datasets` and pandas write JSON lines to files named .json.
        if error.msg == "Extra data":
            yield from _read_json_lines(path)
            return
        raise InputError(
            f"{path}, line {error.lineno} is cut off or not JSON ({error.msg}). Repair it."
        ) from None
    if isinstance(content, dict):
        content = next(
            (content[key] for key in ("data", "rows") if isinstance(content.get(key), list)),
            [content],
        )
    if not isinstance(content, list):
        raise InputError(f"{path}: expected a list of objects.")
    for number, record in enumerate(content, 1):
        yield f"{path}, row {number}", record


def _read_parquet(path: Path) -> Iterator[Located]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, record in enumerate(records, 1):
            yield f"{path}, row {number}", record
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"can't read {path}: {get_first_line(error)}") from None


def _read_dataset(source: str) -> Iterator[Located]:
    """Read a directory or a Hub data set, named as NAME, NAME:SPLIT or NAME:CONFIG:SPLIT."""
    import datasets

    name, *selection = [source] if Path(source).exists() else source.split(":")
    try:
        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            data = datasets.load_from_disk(name)
        else:
            data = datasets.load_dataset(name, *selection[:-1], streaming=True)
        if isinstance(data, dict):
            if not selection and len(data) == 1:
                selection = list(data)
            if not selection or selection[-1] not in data:
                raise ValueError(f"choose a split, as {name}:SPLIT, from {', '.join(data)}")
            data = data[selection[-1]]
        for number, record in enumerate(data, 1):
            yield f"{source}, row {number}", record
    except Exception as error:  # The Hub client, fsspec and pyarrow share no base class.
        raise InputError(
            f"can't read {source} as a file or data set: {get_first_line(error)}"
        ) from None
