"""Reading xlsx. Imported only for such a file, because openpyxl is slow to load."""

import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, Final

import msgspec
import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from jalon.specs.tables.grid import BrokenCell, Header, Record, SheetGrid, find_header
from jalon.specs.tables.snapshot import Snapshot, spool
from jalon.specs.tables.table import Table
from jalon.specs.text import InvalidFile

_ZERO_PADDED: Final = re.compile(r"0[0 -]*0")
_ERROR: Final = "is a spreadsheet error. Repair its formula, or type a value."
_NOT_CALCULATED: Final = "is a formula with no saved result. Open the file in a spreadsheet and save it again."


def read_workbook(path: Path, snapshot: Snapshot, expected: Sequence[str]) -> Table:
    try:
        with warnings.catch_warnings():
            # They are about styles and extensions that would be lost on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            return _read_best_sheet(path, _Workbook(snapshot), expected)
    except InvalidFile:
        raise
    except Exception as error:  # A damaged archive makes openpyxl raise nearly anything.
        raise InvalidFile(f"{path} can't be read as a workbook ({error}). Save it again as .xlsx or CSV.") from None


def _read_best_sheet(path: Path, workbook: "_Workbook", expected: Sequence[str]) -> Table:
    headers: dict[str, Header] = {}
    for title in workbook.list_visible():
        if header := find_header(workbook.read_records(title), expected):
            headers[title] = header
    if not headers:
        raise InvalidFile(f"{path} has no visible sheet with anything in it. Put the rows under a row of column names.")
    title = max(headers, key=lambda title: headers[title].matches)

    # Parsing the XML is most of the cost, so it is done once and later passes read the result.
    read_records = spool(workbook.read_records(title))
    table = SheetGrid(path, headers[title], read_records, max(len(cells) for _, cells in read_records()))
    rivals = [other for other in headers if other != title and headers[other].matches == headers[title].matches]
    if rivals:
        table.warnings.append(f"{path}: only sheet {title!r} is read, not {', '.join(map(repr, rivals))}.")
    return table


class _Workbook:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._values = self._load(data_only=True)

    @cached_property
    def _formulas(self) -> Any:
        return self._load(data_only=False)

    def _load(self, *, data_only: bool) -> Any:
        book: Any = openpyxl.load_workbook(self._snapshot.open(), read_only=True, data_only=data_only, keep_links=False)
        for sheet in book.worksheets:
            # Some programs record a wrong size, which would cut rows off.
            sheet.reset_dimensions()
        return book

    def list_visible(self) -> list[str]:
        return [sheet.title for sheet in self._values.worksheets if sheet.sheet_state == "visible"]

    def _read_formulas(self, title: str) -> Iterator[tuple[int, Any]]:
        yield from enumerate(self._formulas[title].iter_rows(values_only=True), 1)

    def read_records(self, title: str) -> Iterator[Record]:
        # A formula without a result looks like a blank cell. Only a second reading tells them apart.
        formula_rows = self._read_formulas(title)
        for line, row in enumerate(self._values[title].iter_rows(), 1):
            cells = [_read_cell(cell) for cell in row]
            if blanks := [at for at, cell in enumerate(row) if _may_lack_result(cell)]:
                formulas = next(found for number, found in formula_rows if number == line)
                for at in blanks:
                    if formulas[at]:
                        cells[at] = BrokenCell(str(getattr(formulas[at], "text", formulas[at])), _NOT_CALCULATED)
            while cells and cells[-1] == "":
                cells.pop()
            if cells:
                yield line, cells


def _may_lack_result(cell: Any) -> bool:
    return cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n"


def _read_cell(cell: Any) -> object:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return BrokenCell(str(value), _ERROR)
    if isinstance(value, str):
        # Excel escapes a carriage return, and openpyxl leaves the escape in.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, datetime) and value.time() == time() and "h" not in cell.number_format.lower():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return msgspec.to_builtins(value)
    return value if isinstance(value, bool) else _read_number(value, cell.number_format)


def _read_number(number: float, number_format: str) -> object:
    if isinstance(number, float):
        # A spreadsheet shows and exports 15 digits: 0.1 + 0.2 is 0.3 there.
        number = float(f"{number:.15g}")
        if not number.is_integer() or abs(number) >= 1e15:
            return number
        number = int(number)
    pattern = number_format.partition(";")[0].replace("\\", "").replace('"', "")
    if number < 0 or not _ZERO_PADDED.fullmatch(pattern):
        return number
    places = pattern.count("0")
    digits = str(number).zfill(places)
    return digits[:-places] + pattern.replace("0", "{}").format(*digits[-places:])
