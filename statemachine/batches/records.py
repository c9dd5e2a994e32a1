"""A batch's rows as a program gives them: dicts or records, from any iterable."""

import asyncio
import sqlite3
import tempfile
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from decimal import Decimal
from typing import Any, Final

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import plain
from jalon.specs.tables import Snapshot
from jalon.statemachine.core.frontend import InvalidInput

_ROWS_A_TURN: Final = 500
_MASKED: Final = b'"**********"'


async def copy_rows(rows: Iterable[Any] | AsyncIterable[Any], decimal: str | None) -> Snapshot:
    """As JSON Lines. They are read on the caller's thread, since a database's cursor may work on no other."""
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable | AsyncIterable):
        raise InvalidInput(f"A batch takes a file's path, or an iterable of dicts or records, not {rows!r:.80}.")
    with tempfile.TemporaryFile() as file:
        number = 0
        async for row in rows if isinstance(rows, AsyncIterable) else _in_turns(rows):
            file.write(_encode(row, number := number + 1, decimal) + b"\n")
        file.seek(0)
        return Snapshot(file)


async def _in_turns(rows: Iterable[Any]) -> AsyncIterator[Any]:
    for number, row in enumerate(rows, 1):
        yield row
        if number % _ROWS_A_TURN == 0:
            await asyncio.sleep(0)


def _encode(row: Any, number: int, decimal: str | None) -> bytes:
    given = dict(row) if isinstance(row, Mapping | sqlite3.Row) else row._asdict() if hasattr(row, "_asdict") else row
    # It is where `csv.DictReader` puts them.
    if isinstance(given, dict) and None in given:
        raise InvalidInput(f"Row {number} has more cells than there are columns. Correct it. Nothing was run.")
    try:
        fields = plain(given)
    except Unstorable as error:
        raise InvalidInput(f"Row {number} can't be stored: {error}. Nothing was run.") from None
    if not isinstance(fields, dict):
        raise InvalidInput(
            f"Row {number} is {row!r:.80}, and not a dict or a record, so nothing was run. "
            'For a DataFrame, give frame.to_dict("records").'
        )
    for name, text in fields.items() if decimal == "," else ():
        # A Decimal has become text, which will be read by that mark.
        if isinstance(given.get(name) if isinstance(given, dict) else getattr(given, name, None), Decimal):
            fields[name] = text.replace(".", ",")
    data = msgspec.json.encode(fields)
    if _MASKED in data and "Secret" in repr(given):
        raise InvalidInput(f"Row {number} holds a secret, which would reach its run masked. Give it in `resources`.")
    return data
