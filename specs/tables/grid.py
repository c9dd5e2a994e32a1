"""A table whose cells are known by their position under a header: CSV, TSV or a sheet."""

from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

from jalon.specs.tables.header import Header, Record, measure_reach
from jalon.specs.tables.names import fold, trim
from jalon.specs.tables.rows import Flaw, FlawedCells, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.texts import to_text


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
