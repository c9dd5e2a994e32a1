"""Recognising the row of totals that a report ends with, which must not run as one more row."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Final

from jalon.specs.tables.rows import BadRow, BadValue, Row
from jalon.specs.tables.table import Table
from jalon.specs.tables.texts import to_text

_LABEL: Final = re.compile(r"\s*(?:(?:grand )?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


class Totals:
    """A label isn't enough, since Total is also a company: the row must be last and hold a column's sum."""

    def __init__(self, table: Table, number_readers: Mapping[str, Callable[[object], Decimal]]) -> None:
        self._table = table
        self._number_readers = number_readers

    def refuse(self, row: Row) -> None:
        column = self._table.columns[0]
        label = row.cells[column]
        if isinstance(label, str) and _LABEL.fullmatch(label) and row == self._row:
            raise BadRow(row.line, column, label, "starts a row that adds up the rows above it. Remove that row.")

    @cached_property
    def _row(self) -> Row | None:
        (last,) = deque(self._table, maxlen=1)
        sums = dict.fromkeys(self._number_readers, Decimal())
        for row in self._table:
            for column in sums:
                sums[column] += self._read(row, column)
        # Each sum includes the last row.
        return last if any(total and total == 2 * self._read(last, name) for name, total in sums.items()) else None

    def _read(self, row: Row, column: str) -> Decimal:
        value = row.cells[column]
        with suppress(BadValue):
            return self._number_readers[column](to_text(value) if isinstance(value, str) else value)
        return Decimal()
