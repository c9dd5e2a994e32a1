"""Recognising a report's rows of totals, and the notes after them, which must not run as more rows."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Final

from jalon.specs.tables.rows import BadRow, BadValue, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.texts import to_text

_WORDS: Final = r"(?:sub)?total(?:s|e|es)?|totaux|totaal|sum|(?:zwischen)?summe|(?:ins)?gesamt\w*|итого"
_LABEL: Final = re.compile(rf"(?<![^\W_])(?:{_WORDS})(?![^\W_])|[合小总總][計计]", re.I)
_PARTIAL: Final = re.compile("sub|sous|zwischen|小", re.I)
_LONGEST_LABEL: Final = 80
_MOST_NOTES: Final = 10
_HALF_A_CENT: Final = Decimal("0.005")
_ADVICE: Final = "Remove that row, or give --no-totals if the file has none."

_Numbers = dict[str, Decimal]


def _find_label(row: Row) -> str | None:
    texts = ((column, it) for column, it in row.cells.items() if isinstance(it, str) and len(it) <= _LONGEST_LABEL)
    return next((column for column, text in texts if _LABEL.search(text)), None)


class _Sums:
    """Of all the rows so far, and of those since the last total."""

    def __init__(self) -> None:
        self.above: Counter[str] = Counter()
        self.section: Counter[str] = Counter()
        self.size = 0

    def add(self, numbers: _Numbers) -> None:
        self.above.update(numbers)
        self.section.update(numbers)
        self.size += 1

    def end_section(self) -> None:
        self.section, self.size = Counter(), 0

    def find_in(self, numbers: _Numbers) -> set[str]:
        """The columns that hold a sum. A sheet adds amounts before it rounds them, so cents may be off."""
        return {
            name
            for name, it in numbers.items()
            for known in (self.above[name], self.section[name])
            if it and abs(it - known) <= _HALF_A_CENT * min(self.size, 20) * bool(known % 1 or it % 1)
        }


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
        may_have_some = not self._table.options.no_totals and any(map(_find_label, self._table))
        for row, problem in self._find() if may_have_some else ():
            found.setdefault(row.line, []).append((row.cells, problem))
        return found

    def _find(self) -> Iterator[tuple[Row, BadRow]]:
        # One row adds up to itself, so a subtotal of one is in doubt until a later total shows whether it counts it.
        sums, sums_without_doubts, doubts = _Sums(), _Sums(), list[tuple[Row, BadRow]]()
        # The latest total, then the rows after it for as long as they may be its notes.
        held: list[tuple[Row, BadRow]] = []
        summed, has_data, may_end, first = set[str](), False, False, None
        latest: deque[_Numbers] = deque([{}, {}], 2)
        for row in self._table:
            numbers, label = self._read(row), _find_label(row)
            with_them, without_them = (it.find_in(numbers) if label else set() for it in (sums, sums_without_doubts))
            # Ids count up, and 1 and 2 make 3.
            counting = {it for it, n in numbers.items() if (latest[0].get(it), latest[1].get(it)) == (n - 2, n - 1)}
            found = (with_them | without_them) - (counting if len(numbers) > 1 else set())
            if label and found:
                yield from () if has_data else held
                held, summed, has_data = [(row, self._problem(row, label))], found, False
                if without_them - with_them:
                    yield from doubts
                    sums.above, doubts = sums_without_doubts.above.copy(), []
                sums_without_doubts.end_section()
                may_end = not _PARTIAL.search(row.cells[label])
                if (sums.size > 1 and found - counting) or without_them - with_them:
                    yield held[0]
                    sums.end_section()
                else:
                    may_end = False
                    doubts += held
                    sums.add(numbers)
                continue
            has_data = has_data or bool(summed & numbers.keys())
            if held and (not has_data or (may_end and len(held) <= _MOST_NOTES)):
                note = f"comes after the totals on line {held[0][0].line}. {_ADVICE}"
                held.append((row, BadRow(row.line, "", next(filter(None, map(to_text, row.cells.values()))), note)))
            else:
                held = []
            if numbers:
                first = first or (row, label, numbers)
                sums.add(numbers)
                sums_without_doubts.add(numbers)
                latest.append(numbers)
        yield from held
        # Some reports put their totals first.
        above = sums.above
        if first and first[1] and sums.size > 2 and any(it and 2 * it == above[name] for name, it in first[2].items()):
            yield first[0], self._problem(first[0], first[1])

    def _problem(self, row: Row, label: str) -> BadRow:
        return BadRow(row.line, label, row.cells[label], f"labels a row that adds up other rows. {_ADVICE}")

    def _read(self, row: Row) -> _Numbers:
        numbers = {}
        for column, value in row.cells.items():
            with suppress(BadValue):
                numbers[column] = self._number_readers[column](to_text(value) if isinstance(value, str) else value)
        return numbers
