"""What every format of input file offers."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jalon.specs.tables.names import fold, loosen, number_repeats
from jalon.specs.tables.options import Options
from jalon.specs.tables.rows import Row
from jalon.specs.tables.texts import to_text
from jalon.specs.text import InvalidFile


class Table(ABC):
    """The rows of a file as it was when opened. Each pass streams them from the start."""

    options = Options()
    # Empty unless the file is delimited text.
    separator = ""
    # Its name in a database.
    name: str | None = None

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path = path
        self.columns = number_repeats(names)
        self.warnings: list[str] = []
        self._names = dict(zip(self.columns, names, strict=True))

    @abstractmethod
    def __iter__(self) -> Iterator[Row]:
        """Rows that aren't empty, each with a cell for every column. InvalidFile if reading can't go on."""

    def column(self, name: str) -> str | None:
        """The column that `name` means. Its exact spelling wins over a looser one."""
        header = self.options.columns.get(name, name)
        found = [column for column, spelt in self._names.items() if spelt == header]
        for key in (fold,) if self.options.keeps_punctuation else (fold, loosen):
            found = found or [it for it in self.columns if key(header) in (key(self._names[it]), key(it))]
        if len(found) > 1:
            listed = " and ".join(repr(self._names[column]) for column in found)
            raise InvalidFile(
                f"{self.path} has {len(found)} columns that could be {name!r}: {listed}. "
                f"Rename one, or choose as in --column {shlex.quote(f'{name}={found[-1]}')}."
            )
        if not found and name in self.options.columns:
            raise InvalidFile(f"{self.path} has no column {header!r}. It has {', '.join(map(repr, self.columns))}.")
        return found[0] if found else None

    def text(self, row: Row, column: str) -> str:
        """A cell as text that is the same in every format of the file."""
        return to_text(row.cells[column])


class ListedTable(Table):
    """Rows that are lists of values, as a query gives them. Each one's number stands for its line."""

    def __init__(
        self, path: Path, names: Sequence[str], read_rows: Callable[[], Iterator[list[Any]]], name: str | None
    ) -> None:
        super().__init__(path, names)
        self.name = name
        self._read_rows = read_rows

    def __iter__(self) -> Iterator[Row]:
        for line, cells in enumerate(self._read_rows(), 1):
            if any(cell not in (None, "") for cell in cells):
                yield Row(line, dict(zip(self.columns, cells, strict=True)))
