"""CSV for people to fill in. A spreadsheet must neither run a cell nor turn it into a number."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

# This column holds the format's version, and tells the reader to undo the escaping.
VERSION_COLUMN, FORMAT_VERSION = "expost_sheet", 1
CONVERTED_TEXT = (
    r"(?i:[\s'=+\-@#$€£(.\d＝＋－＠]|[\[{]|(true|false)$|[a-z]{3,9}[ \-/]\d[\d ,\-/]*$)"  # noqa: RUF001
)


def write_sheet(records: Sequence[Mapping[str, Any]], file: TextIO) -> None:
    """Write `records` as CSV, with an apostrophe before text that a spreadsheet would convert."""
    file.write("\ufeff")  # Without it, Excel doesn't read UTF-8.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow([*records[0], VERSION_COLUMN])
    writer.writerows([*map(_escape_cell, record.values()), FORMAT_VERSION] for record in records)


def _escape_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if re.match(CONVERTED_TEXT, value) else value


def unescape_cell(cell: Any) -> Any:
    """Remove the apostrophe that `write_sheet` added to `cell`, if any."""
    return cell[1:] if isinstance(cell, str) and re.match("'" + CONVERTED_TEXT, cell) else cell
