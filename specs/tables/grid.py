"""A table whose cells are known by their position under a header: CSV, TSV or a sheet."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, Final, NamedTuple

from jalon.specs.tables.names import fold, loosen, trim
from jalon.specs.tables.rows import Flaw, FlawedCells, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.texts import to_text

SAMPLE_ROWS: Final = 60
_NUMBER_OR_DATE: Final = re.compile(r"[-+]?\d[\d.,/: -]*")

# A row as the file holds it: the line where it starts, and its cells by position.
Record = tuple[int, list[Any]]


class Header(NamedTuple):
    line: int
    names: list[str]
    matches: int
    above: list[Record]
    below: list[Record]


class BrokenCell(NamedTuple):
    shown: str
    problem: str


class Grid(Table):
    """Skips what isn't data. `width` is the number of positions that may hold a column."""

    def __init__(self, path: Path, header: Header, read_records: Callable[[], Iterator[Record]], width: int) -> None:
        self._header = header
        self._read_records = read_records
        names = (header.names + [""] * width)[:width]
        self._positions = self._find_used(names)
        super().__init__(path, [names[at] or f"column {at + 1}" for at in self._positions])
        self._folded_names = [fold(names[at]) for at in self._positions]
        self._first_name = names[self._positions[0]].casefold()
        self._warn_of_skipped_rows()

    def _read_body(self) -> Iterator[Record]:
        return dropwhile(lambda record: record[0] <= self._header.line, self._read_records())

    def _find_used(self, names: list[str]) -> list[int]:
        """A column without a name is kept if anything is in it."""
        unused = {at for at, name in enumerate(names) if not name}
        for _, cells in self._read_body():
            if not unused:
                break
            unused -= {at for at in unused if at < len(cells) and to_text(cells[at])}
        return [at for at in range(len(names)) if at not in unused]

    def _warn_of_skipped_rows(self) -> None:
        header = self._header
        could_be_data = any(sum(map(bool, cells)) >= len(self.columns) for _, cells in header.above)
        if header.above and (could_be_data or not header.matches):
            self.warnings.append(
                f"{self.path}: line {header.line} is read as the header, and what is above is skipped."
            )

    def _repeats_header(self, cells: list[Any]) -> bool:
        first = cells[0]
        # In a list of words under `word`, "word" is data.
        if not isinstance(first, str) or self._first_name not in first.casefold() or len(cells) == 1:
            return False
        return [fold(to_text(cell)) for cell in cells] == self._folded_names

    def _pick(self, cells: list[Any]) -> list[Any]:
        return [cells[at] if at < len(cells) else "" for at in self._positions]


class DelimitedGrid(Grid):
    """A separator too many or too few moves every later cell, so a row must be as wide as the others."""

    def __init__(self, path: Path, header: Header, read_records: Callable[[], Iterator[Record]]) -> None:
        self._min_width = measure_reach(header.names)
        # Some programs end every row but the header with a separator.
        widths = [len(cells) for _, cells in header.below if len(cells) >= self._min_width]
        self._max_width = max(len(header.names), min(widths, default=0))
        super().__init__(path, header, read_records, self._min_width)

    def __iter__(self) -> Iterator[Row]:
        columns = self.columns
        plain_width = len(columns) if len(columns) == self._min_width else None
        for line, cells in self._read_body():
            if not (cells and cells[0].isalnum()) and not trim("".join(cells)):
                continue
            is_plain = len(cells) == plain_width
            picked = cells if is_plain else self._pick(cells)
            if self._repeats_header(picked):
                continue
            named = dict(zip(columns, picked, strict=False))
            flaw = None if is_plain else self._check_width(cells)
            yield Row(line, FlawedCells(named, [flaw]) if flaw else named)

    def _check_width(self, cells: list[str]) -> Flaw | None:
        counts = f"has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has {self._min_width}."
        if len(cells) < self._min_width:
            return Flaw("", cells, f"{counts} Add the missing ones, even if they are empty.", spoils_row=True)
        # An empty last cell proves nothing: it may be the one that an unquoted separator pushed out.
        if len(cells) > self._max_width or trim("".join(cells[self._min_width :])):
            fix = "Put quotes around a value that holds the separator, or remove the extra cells."
            return Flaw("", cells, f"{counts} {fix}", spoils_row=True)
        return None


class SheetGrid(Grid):
    """Its records hold a list, the fields of a BrokenCell, where a cell has no usable value."""

    def __iter__(self) -> Iterator[Row]:
        for line, cells in self._read_body():
            picked = self._pick(cells)
            if not any(map(to_text, picked)) or self._repeats_header(picked):
                continue
            named = dict(zip(self.columns, picked, strict=True))
            broken = {column: BrokenCell(*cell) for column, cell in named.items() if isinstance(cell, list)}
            if broken:
                flaws = [Flaw(column, *cell, spoils_row=False) for column, cell in broken.items()]
                named = FlawedCells(named | {column: cell.shown for column, cell in broken.items()}, flaws)
            yield Row(line, named)


def find_header(records: Iterable[Record], expected: Sequence[str]) -> Header | None:
    """The row with the most `expected` names or, failing that, the first that isn't a title."""
    texts = ((line, [to_text(cell) for cell in cells]) for line, cells in records)
    sample = list(islice((record for record in texts if any(record[1])), SAMPLE_ROWS))
    if not sample:
        return None
    wanted = {loosen(name) for name in expected}
    matches = [len(wanted.intersection(map(loosen, filter(None, cells)))) for _, cells in sample]
    if any(matches):
        # "Customer: ACME" above the table can hold a name too, but is narrower than the header.
        index = max(range(len(sample)), key=lambda at: (matches[at], measure_reach(sample[at][1])))
    else:
        index = _skip_titles([cells for _, cells in sample])
    return Header(*sample[index], matches[index], sample[:index], sample[index + 1 :])


def measure_reach(cells: Sequence[str]) -> int:
    """How many cells there are up to the last that isn't empty."""
    return max((at + 1 for at, cell in enumerate(cells) if cell), default=0)


def _skip_titles(rows: list[list[str]]) -> int:
    usual_reach = max(statistics.multimode(map(measure_reach, rows)))
    for index, cells in enumerate(rows):
        if measure_reach(cells) >= usual_reach and not cells[0].startswith("# "):
            # If this row holds data, what came before was a narrow header and no title.
            return 0 if any(map(_NUMBER_OR_DATE.fullmatch, cells)) else index
    return 0
