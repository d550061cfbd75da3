"""Turn the rows of a CSV file or a worksheet into records."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from expost.data.cells import decode_messages
from expost.data.columns import normalize_name
from expost.data.spreadsheet import VERSION_COLUMN, unescape_cell
from expost.data.text_files import MAX_LINE_CHARS, read_lines
from expost.errors import InputError

# A record with its location.
Located = tuple[str, dict[str, Any]]
NamePredicate = Callable[[str], bool]

MAX_COLUMNS = 5000
HEADER_SEARCH_ROWS = 50
SEPARATORS = ",;\t|"


def score_header(cells: Iterable[Any], is_known_name: NamePredicate) -> int:
    """Return the number of known column names in `cells`, up to 2."""
    names = {normalize_name(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    return min(2, sum(map(is_known_name, names)))


def read_csv(path: Path, is_known_name: NamePredicate) -> Iterator[Located]:
    """Yield the records of a CSV or TSV file. Locations count rows as a spreadsheet does."""
    csv.field_size_limit(MAX_LINE_CHARS)
    lines = read_lines(path)
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    if not first_lines:
        return

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        line_index, separator = candidate
        cells = first_lines[line_index].split(separator)
        return score_header(cells, is_known_name), -line_index, len(cells)

    candidates = itertools.product(range(len(first_lines)), SEPARATORS)
    header_index, separator = max(candidates, key=score_candidate)
    # Spaces after the header's separators are formatting. Otherwise they belong to the text.
    is_spaced = all(cell[:1] == " " for cell in first_lines[header_index].split(separator)[1:])
    rows = csv.reader(
        itertools.chain(first_lines[header_index:], lines),
        delimiter=separator,
        skipinitialspace=is_spaced,
        strict=True,
    )

    def locate_rows() -> Iterator[tuple[str, Sequence[Any]]]:
        for number in itertools.count(header_index + 1):
            location = f"{path}, row {number}"
            try:
                cells = next(rows, None)
            except csv.Error as error:
                message = f"{location} is cut off or badly quoted ({error}). Repair it."
                raise InputError(message) from None
            if cells is None:
                return
            yield location, cells

    yield from build_records(locate_rows())


def build_records(rows: Iterator[tuple[str, Sequence[Any]]]) -> Iterator[Located]:
    """Yield a record for each `(location, cells)` after the first, which is the header.

    Empty rows and repeated headers are skipped.

    Raises:
        InputError: If two columns have one name, or a row does not fit the header.
    """
    location, header_cells = next(rows, ("", []))
    header = [str(cell).strip() for cell in header_cells]
    while header and not header[-1]:
        header.pop()
    names = [name or f"unnamed_{number}" for number, name in enumerate(header, 1)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{location}: two columns are named {duplicates[0]!r}. Rename one.")
    is_escaped = VERSION_COLUMN in map(normalize_name, names)
    for location, cells in rows:
        texts = [str(cell).strip() for cell in cells]
        if not any(texts) or texts[: len(header)] == header:
            continue
        if len(cells) < len(names) or any(texts[len(names) :]):
            raise InputError(
                f"{location} has {len(cells)} cells under {len(names)} columns. Complete the row "
                "or the header, and in a CSV file put quotes around text that has the separator."
            )
        values = map(decode_messages, cells)
        yield (
            location,
            dict(zip(names, map(unescape_cell, values) if is_escaped else values, strict=False)),
        )
