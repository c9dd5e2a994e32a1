"""Recognising a report's rows of totals, and the notes after them, which must not run as more rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Final

from jalon.specs.tables.rows import BadRow, BadValue, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.texts import to_text

_LABEL: Final = re.compile(
    r"\b(?:(?:sub)?total(?:s|e|es)?|totaux|totaal|sum|(?:gesamt|zwischen)?summe|(?:ins)?gesamt)\b", re.I
)
_LONGEST_LABEL: Final = 40
_ADVICE: Final = "Remove that row."

_Numbers = dict[str, Decimal]


def _find_label(row: Row) -> str | None:
    texts = ((column, it) for column, it in row.cells.items() if isinstance(it, str) and len(it) <= _LONGEST_LABEL)
    return next((column for column, text in texts if _LABEL.search(text)), None)


class Totals:
    """A label isn't enough, since Total is also a company: the row must hold the sum of other rows."""

    def __init__(self, table: Table, number_readers: Mapping[str, Callable[[object], Decimal]]) -> None:
        self._table = table
        self._number_readers = number_readers

    def refuse(self, row: Row) -> None:
        # The rows of a JSON array may all be on one line.
        for cells, problem in self._refused.get(row.line, ()):
            if cells == row.cells:
                raise problem

    @cached_property
    def _refused(self) -> dict[int, list[tuple[object, BadRow]]]:
        found: dict[int, list[tuple[object, BadRow]]] = {}
        for row, problem in self._find() if any(map(_find_label, self._table)) else ():
            found.setdefault(row.line, []).append((row.cells, problem))
        return found

    def _find(self) -> Iterator[tuple[Row, BadRow]]:
        above: Counter[str] = Counter()
        section: Counter[str] = Counter()
        size, previous = 0, _Numbers()
        # A row that holds a sum is told from a coincidence by what follows it, so it waits here with its notes.
        held: list[tuple[Row, BadRow]] = []
        summed, is_sure, first = set[str](), False, None
        for row in self._table:
            numbers, label = self._read(row), _find_label(row)
            sums = {name for name, it in numbers.items() if label and it and it in (above[name], section[name])}
            if held and not sums and not (summed & numbers.keys()):
                note = f"comes after the totals on line {held[0][0].line}, and has no number where they do. {_ADVICE}"
                held.append((row, BadRow(row.line, "", next(filter(None, map(to_text, row.cells.values()))), note)))
                continue
            yield from held if sums else held[:is_sure]
            held = [(row, self._problem(row, label))] if label and sums else []
            # More rows follow a subtotal. Ids and years count up, and one row adds up to itself.
            summed, is_sure = sums, size > 1 and any(numbers[name] != previous.get(name, 0) + 1 for name in sums)
            if is_sure:
                section, size = Counter(), 0
            elif numbers:
                first = first or (row, label, numbers)
                above.update(numbers)
                section.update(numbers)
                size, previous = size + 1, numbers
        yield from held
        # Some reports put their totals first.
        if first and first[1] and size > 2 and any(it and 2 * it == above[name] for name, it in first[2].items()):
            yield first[0], self._problem(first[0], first[1])

    def _problem(self, row: Row, label: str) -> BadRow:
        return BadRow(row.line, label, row.cells[label], f"labels a row that adds up other rows. {_ADVICE}")

    def _read(self, row: Row) -> _Numbers:
        numbers = {}
        for column, value in row.cells.items():
            with suppress(BadValue):
                numbers[column] = self._number_readers[column](to_text(value) if isinstance(value, str) else value)
        return numbers
