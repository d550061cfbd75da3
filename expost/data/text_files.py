"""Read the lines of a text file."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from expost.data.cells import is_unicode
from expost.errors import InputError, get_first_line

MAX_LINE_CHARS = 16_000_000


def read_lines(path: Path, limit: int = MAX_LINE_CHARS) -> Iterator[str]:
    """Yield the lines of a UTF-8 file, which may be gzipped.

    Raises:
        InputError: If the file can't be read, is not UTF-8, or has a line of `limit` characters.
    """
    opener: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit), ""), 1):
                if len(line) == limit:
                    raise InputError(f"{path}, line {number} is over {limit:,} characters.")
                if not is_unicode(line) or (number == 1 and "\0" in line):
                    raise InputError(f"{path}, line {number} is not UTF-8. Save the file as UTF-8.")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"can't read {path}: {get_first_line(error)}") from None


def read_nonblank_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield `(location, line)` for each line that is not whitespace."""
    for number, line in enumerate(read_lines(path), 1):
        if not line.isspace():
            yield f"{path}, line {number}", line
