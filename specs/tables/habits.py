"""What a column's other cells say about a value with two readings."""

from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from typing import Final

from jalon.specs.tables.dates import list_orders
from jalon.specs.tables.numbers import list_readings, split_money
from jalon.specs.tables.rows import FlawedCells
from jalon.specs.tables.table import Table

_TO_SHAPE: Final = str.maketrans("23456789", "11111111")


class Habits:
    """Each question costs a pass over the file, so it is asked only when a value needs it, and once."""

    def __init__(self, table: Table, column: str) -> None:
        self._table = table
        self._column = column

    @property
    def date_format(self) -> str | None:
        return self._table.options.date_format

    def find_shown_mark(self) -> str | None:
        """The decimal mark, if one was given, or if the column shows one and only one."""
        return self._table.options.decimal or (next(iter(self._marks)) if len(self._marks) == 1 else None)

    def find_mark(self, text: str) -> str | None:
        """The same, except that a point is a decimal point where nothing suggests otherwise."""
        # Semicolons come from countries where 1.234 is usually a thousand and more.
        is_plain = "." in text and self._table.separator != ";" and not split_money(text)[1]
        return self.find_shown_mark() or ("." if is_plain and not self._marks else None)

    def find_whole_mark(self, text: str) -> str | None:
        """For a whole number. A spreadsheet that separates cells by commas puts none before a fraction."""
        is_grouped = "," in text and self._table.separator == ","
        return self.find_shown_mark() or ("." if is_grouped and not self._marks else None)

    @cached_property
    def currencies(self) -> set[str]:
        return self._collect(lambda text: [sign] if (sign := split_money(text)[1]) else [])

    def find_date_order(self) -> str | None:
        return next(iter(self._orders)) if len(self._orders) == 1 else None

    @cached_property
    def _marks(self) -> set[str]:
        # Only a number's shape matters here, and a column has few shapes.
        list_marks = lru_cache(maxsize=1024)(list_readings)
        return self._collect(lambda text: list_marks(split_money(text)[0].translate(_TO_SHAPE)))

    @cached_property
    def _orders(self) -> set[str]:
        return self._collect(lru_cache(maxsize=4096)(list_orders))

    def _collect(self, list_possible: Callable[[str], Collection[str]]) -> set[str]:
        shown: set[str] = set()
        for _, cells in self._table:
            value = cells[self._column]
            if not isinstance(value, str):
                continue
            if isinstance(cells, FlawedCells) and any(flaw.spoils_row for flaw in cells.flaws):
                continue
            if len(possible := list_possible(value.strip())) == 1:
                shown.update(possible)
        return shown
