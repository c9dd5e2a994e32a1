"""What every format of input file offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

from jalon.specs.tables.names import fold, number_repeats
from jalon.specs.tables.rows import Row
from jalon.specs.tables.texts import to_text
from jalon.specs.text import InvalidFile


class Table(ABC):
    """The rows of a file as it was when opened. Each pass streams them from the start."""

    # Semicolons come from countries where 1.234 is usually a thousand and more.
    points_may_group: bool = False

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
        found = [column for column, spelt in self._names.items() if spelt == name]
        found = found or [column for column in self.columns if fold(name) in (fold(self._names[column]), fold(column))]
        if len(found) > 1:
            listed = " and ".join(repr(self._names[column]) for column in found)
            raise InvalidFile(f"{self.path} has {len(found)} columns that could be {name!r}: {listed}. Rename one.")
        return found[0] if found else None

    def text(self, row: Row, column: str) -> str:
        """A cell as text that is the same in every format of the file."""
        return to_text(row.cells[column])
