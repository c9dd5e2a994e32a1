"""Reading CSV and TSV."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Final

from jalon.specs.tables.grid import SAMPLE_ROWS, DelimitedGrid, Header, Record, find_header, measure_reach
from jalon.specs.tables.snapshot import TextFile
from jalon.specs.tables.table import Table
from jalon.specs.text import InvalidFile

MAX_CELL_CHARACTERS: Final = 10_000_000
_SEPARATORS: Final = ",;\t|"
_NO_SEPARATOR: Final = "\x1f"
_SEPARATOR_HINT: Final = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)


def read_delimited(file: TextFile, expected: Sequence[str], given: str | None) -> Table:
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    with file.open() as stream:
        hint = _SEPARATOR_HINT.fullmatch(stream.readline())
    separator = given or (hint[1] if hint else _choose_separator(file, expected))
    read_records = partial(_read_records, file, separator, has_hint=bool(hint))
    header = find_header(read_records(), expected)
    if header is None:
        raise InvalidFile(f"{file.path} is empty. Give it a line of column names, then a line for each row.")
    table = DelimitedGrid(file.path, header, read_records)
    table.separator = separator
    return table


def _choose_separator(file: TextFile, expected: Sequence[str]) -> str:
    usual = "\t" if file.path.suffix.lower() in (".tsv", ".tab") else ","
    headers = {}
    for separator in dict.fromkeys(usual + _SEPARATORS):
        if header := find_header(_sample_records(file, separator), expected):
            headers[separator] = header
    if not headers:
        return usual
    best = max(headers, key=lambda separator: _rate(headers[separator]))
    # With one column, a spreadsheet that separates by semicolons leaves 12,50 without quotes.
    return best if len(headers[best].names) > 1 else _NO_SEPARATOR


def _sample_records(file: TextFile, separator: str) -> Iterator[Record]:
    """Forgives bad quoting, which may only show that this is the wrong separator."""
    with file.open() as stream:
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        try:
            yield from islice(((reader.line_num, cells) for cells in reader if any(cells)), 2 * SAMPLE_ROWS)
        except csv.Error:
            return


def _rate(header: Header) -> tuple[int, bool, float, int]:
    width = measure_reach(header.names)
    fitting = sum(measure_reach(cells) <= width <= len(cells) for _, cells in header.below)
    return header.matches, len(header.names) > 1, fitting / max(len(header.below), 1), width


def _read_records(file: TextFile, separator: str, *, has_hint: bool) -> Iterator[Record]:
    with file.open() as stream:
        last_text = ""
        lines = ((last_text := text) for text in stream)
        # Without `strict`, an unclosed quote would swallow the rows after it.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        if has_hint:
            next(reader)
        while True:
            line = reader.line_num + 1
            try:
                yield line, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise InvalidFile(
                        f"{file.path}, line {line}: a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters. "
                        "Look for a quote that isn't closed, or move the text to a file and give its path."
                    ) from None
                cells = _split_loosely(last_text, separator) if reader.line_num == line else None
                if cells is None:
                    raise InvalidFile(
                        f"{file.path}, line {line}: a quote opens a cell and isn't closed at its end. "
                        'Close it, and write a quote inside a quoted cell as "".'
                    ) from None
                yield line, cells


def _split_loosely(text: str, separator: str) -> list[str] | None:
    """Allows spaces after a closing quote, and a bare cell that starts with a quotation: `"No" he said`."""
    mark = re.escape(separator)
    cell = re.compile(rf' *+(?:"((?:[^"]|"")*+)" *|((?:"[^"{mark}]*"|(?!"))[^{mark}]*)){mark}')
    text = text.removesuffix("\n") + separator
    cells, position = [], 0
    while match := cell.match(text, position):
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        position = match.end()
    return cells if position == len(text) else None
