"""Read the table of an Excel workbook."""

import datetime
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from expost.data.cells import InvalidCell
from expost.data.tables import (
    HEADER_SEARCH_ROWS,
    Located,
    NamePredicate,
    build_records,
    score_header,
)
from expost.errors import InputError, get_first_line
from expost.utils.settings import suggest_name

log = logging.getLogger(__name__)

MAX_UNCOMPRESSED_BYTES = 1_000_000_000
MAX_CELLS = 20_000_000

Grid = list[list[Any]]


def read_workbook(
    path: Path, sheet_name: str | None, is_known_name: NamePredicate
) -> Iterator[Located]:
    """Yield the records of the sheet `sheet_name`, or of the only sheet that has a known header.

    Raises:
        InputError: If the file is not a workbook or is too large, or if several sheets have data.
    """
    try:
        grids = _load_sheets(path, sheet_name)
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(f"can't read {path} as an xlsx file: {get_first_line(error)}") from None
    if not grids:
        return
    headers = {name: _find_header(grid, is_known_name) for name, grid in grids.items()}
    best_score = max(score for score, _ in headers.values())
    candidates = [name for name, (score, _) in headers.items() if score == best_score]
    if len(candidates) > 1:
        raise InputError(
            f"{path} has data in several sheets: {', '.join(candidates)}. "
            f"Name each sheet to read, as in '{path}:{candidates[0]}'."
        )
    (name,) = candidates
    if other_names := [other_name for other_name in grids if other_name != name]:
        log.warning("%s: unused sheets: %s.", path, ", ".join(other_names))
    prefix = f"{path}:{name}" if other_names or sheet_name else path
    header_index = headers[name][1]
    yield from build_records(
        (f"{prefix}, row {number}", [_convert_cell(cell) for cell in cells])
        for number, cells in enumerate(grids[name][header_index:], header_index + 1)
    )


def _load_sheets(path: Path, sheet_name: str | None) -> dict[str, Grid]:
    """Return the cells of `sheet_name`, or of each visible sheet that is not empty."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise InputError(
                f"{path} is over {MAX_UNCOMPRESSED_BYTES:,} bytes uncompressed. Save it as CSV."
            )
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = [
            sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ]
        names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        if sheet_name is not None:
            if sheet_name not in workbook.sheet_names:
                suggestion = suggest_name(sheet_name, workbook.sheet_names)
                raise InputError(f"{path} has no sheet {sheet_name!r}. {suggestion}")
            names = [sheet_name]
        elif hidden_names := [sheet.name for sheet in sheets if sheet.name not in names]:
            log.warning("%s: unused hidden sheets: %s.", path, ", ".join(hidden_names))
        grids, cell_count = {}, 0
        for name in names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
            if sheet.end is None:
                continue
            cell_count += (sheet.end[0] + 1) * (sheet.end[1] + 1)
            if cell_count > MAX_CELLS:
                raise InputError(
                    f"{path} spans over {MAX_CELLS:,} cells. Clear any cells far from the table, "
                    "or save it as CSV."
                )
            grids[name] = _read_grid(sheet)
    return grids


def _read_grid(sheet: CalamineSheet) -> Grid:
    """Return the cells from A1. A cell that is merged over several rows is repeated in each."""
    grid: Grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (first_row, column), (last_row, _) in sheet.merged_cell_ranges:
        if first_row < len(grid) and column < len(grid[first_row]):
            for cells in grid[first_row + 1 : last_row + 1]:
                cells[column] = grid[first_row][column]
    return grid


def _find_header(grid: Grid, is_known_name: NamePredicate) -> tuple[int, int]:
    """Return the score and the index of the first row with the most known column names."""
    scores = [score_header(cells, is_known_name) for cells in grid[:HEADER_SEARCH_ROWS]]
    if max(scores):
        return max(scores), scores.index(max(scores))
    return 0, next((index for index, cells in enumerate(grid) if any(cells)), 0)


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() else cell
    if isinstance(cell, CellError):
        return InvalidCell(cell.value)
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return cell
