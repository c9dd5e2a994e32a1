"""Checking every row of a file before any of them runs, and keeping them as they were at that moment."""

import tempfile
from collections.abc import Iterator
from typing import Any, Final

import msgspec

from jalon.specs.tables import BadRow, Row
from jalon.statemachine.batches.jobs import RowJob, cell_checker, require_column
from jalon.statemachine.batches.spec import PassSpec, short_digest
from jalon.statemachine.core.errors import InvalidInput

MOST_LISTED: Final = 20
KEY_DIGITS: Final = 20
CONTENT_DIGITS: Final = 10


class Item(msgspec.Struct, array_like=True, gc=False):
    """A row. `key` and `content` are digests; one that is invalid has none, and a `problem` instead."""

    line: int
    key: str
    content: str
    arguments: msgspec.Raw
    cells: msgspec.Raw
    problem: str = ""


_decode_item = msgspec.json.Decoder(Item).decode
_NOTHING: Final = msgspec.Raw(b"null")


class Plan:
    """The rows wait in a temporary file, so that memory doesn't grow with their size."""

    def __init__(self, spec: PassSpec) -> None:
        self.job = RowJob(spec)
        self.columns = self.job.table.columns
        self.invalid = 0
        self.problems: list[str] = []
        self._spec = spec
        self._key = spec.key and require_column(self.job.table, spec.key, "The key")
        self._key_check = cell_checker(self.job.table, [self._key]) if self._key else None
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._check_rows()
        except BaseException:
            self.close()
            raise

    def _check_rows(self) -> None:
        first_lines: dict[str, int] = {}
        repeats: list[str] = []
        for row in self.job.table:
            item = self._item(row)
            if item.problem:
                self.invalid += 1
                self.problems += [item.problem] * (len(self.problems) < MOST_LISTED)
            elif self._key and first_lines.setdefault(item.key, row.line) != row.line:
                key = self.job.table.text(row, self._key)
                repeats.append(
                    f"Line {row.line}, column {self._key!r}: {key!r} is on line {first_lines[item.key]} too."
                )
            self._spool.write(msgspec.json.encode(item) + b"\n")
        if repeats:
            raise self._refusal(len(repeats), "a repeated key", repeats, "Give each row a key of its own.")
        if self.invalid and not self._spec.skip_invalid:
            advice = "Correct the file, or go on without those rows with --skip-invalid."
            raise self._refusal(self.invalid, "a problem", self.problems, advice)

    def _refusal(self, count: int, what: str, lines: list[str], advice: str) -> InvalidInput:
        listed = [*lines[:MOST_LISTED], *([f"and {count - MOST_LISTED:,} more"] if count > MOST_LISTED else [])]
        rows = "1 row has" if count == 1 else f"{count:,} rows have"
        return InvalidInput("\n".join([f"In {self._spec.file}, {rows} {what}, so none was run.", *listed, advice]))

    def _item(self, row: Row) -> Item:
        cells = _encode([row.cells.get(column) for column in self.columns]) if self._spec.out else _NOTHING
        try:
            arguments = _encode(self.job.arguments(row))
            if self._key_check:
                self._key_check.convert(row)
            call = self.job.call(arguments)
            digest = call.workflow.signature.digest(call.given)
        except BadRow as error:
            return Item(row.line, "", "", _NOTHING, cells, str(error))
        except InvalidInput as error:
            return Item(row.line, "", "", _NOTHING, cells, f"Line {row.line}: {error}")
        if not self._key:
            return Item(row.line, digest[-KEY_DIGITS:], digest[:CONTENT_DIGITS], arguments, cells)
        if not (key := self.job.table.text(row, self._key)):
            return Item(row.line, "", "", _NOTHING, cells, f"Line {row.line}, column {self._key!r}: the key is empty.")
        return Item(row.line, short_digest(key, KEY_DIGITS), digest[:CONTENT_DIGITS], arguments, cells)

    def __iter__(self) -> Iterator[Item]:
        """One reader at a time."""
        self._spool.seek(0)
        return map(_decode_item, self._spool)

    def close(self) -> None:
        self._spool.close()


def _encode(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
