"""Writing xlsx. Imported only for such a file, because openpyxl is slow to load."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, Final

import msgspec
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from jalon.specs.tables.rows import RESULTS

_MOST_CHARACTERS: Final = 32_767
_CUT: Final = "… (cut short; `jalon result` has it all)"
# A spreadsheet keeps 15 digits of a number.
_LARGEST: Final = 10**15
# XML can't hold these characters. The format spells them as _x0001_, so text that looks like that is spelt out too.
_TO_SPELL: Final = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")


def write_sheet(file: BinaryIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet(RESULTS)

    def to_cell(value: object) -> object:
        if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _LARGEST):
            return value
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        text = _TO_SPELL.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
        if len(units := text.encode("utf-16-le")) > 2 * _MOST_CHARACTERS:
            text = units[: 2 * (_MOST_CHARACTERS - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
        cell = WriteOnlyCell(sheet, text)
        # Or one that starts with = would be a formula.
        cell.data_type = "s"
        return cell

    sheet.append(list(map(to_cell, columns)))
    for row in rows:
        sheet.append(list(map(to_cell, row)))
    book.save(file)
