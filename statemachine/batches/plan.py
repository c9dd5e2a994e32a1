"""A file's rows as a pass found them: checked before any runs, and kept in the journal, out of reach of later edits."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, Final

import msgspec

from jalon.journal.queries import batches
from jalon.journal.store.reader import Reader
from jalon.journal.values.canonical import digest, plain, to_json
from jalon.specs.tables import MOST_SHEET_ROWS, BadRow, Row, Snapshot, output_format
from jalon.statemachine.batches.jobs import RowJob, cell_checker, require_column
from jalon.statemachine.batches.spec import PassSpec, short_digest
from jalon.statemachine.core.frontend import InvalidInput, Refused, storable_text
from jalon.statemachine.core.runs import AnyWorkflow

MOST_LISTED: Final = 20
_KEY_DIGITS: Final = 20
_CONTENT_DIGITS: Final = 10
_KEY_CHARACTERS: Final = 200
_NOTHING: Final = msgspec.Raw(b"null")


class Item(msgspec.Struct, array_like=True, gc=False):
    """A row. `key` and `content` are digests; one that is invalid has none, and a `problem` instead.

    `key_text` is its key as the file has it. Format 1 lacks that.
    """

    line: int
    key: str
    content: str
    arguments: msgspec.Raw
    cells: msgspec.Raw
    problem: str = ""
    key_text: str = ""


class Heading(msgspec.Struct):
    """The first line of a plan. A stored format, like Item: a parked pass reads both again."""

    pass_id: str
    columns: tuple[str, ...]
    warnings: list[str]


_decode_item = msgspec.json.Decoder(Item).decode


class Plan:
    """Read from a temporary file each time, so that memory doesn't grow with the rows' size."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def load(self, reader: Reader, batch: str, pass_id: str) -> None:
        batches.load_plan(reader, batch, self._file)
        if not (first := self._file.readline()):
            raise Refused("This pass's rows are gone, since a later pass has finished. Run `jalon batch` again.")
        self.heading = msgspec.json.decode(first, type=Heading)
        self._start = self._file.tell()
        if self.heading.pass_id != pass_id:
            raise Refused(f"A later pass has taken over. Resume that one: {self.heading.pass_id}")

    def __iter__(self) -> Iterator[Item]:
        """One reader at a time."""
        self._file.seek(self._start)
        return map(_decode_item, self._file)

    def close(self) -> None:
        self._file.close()


class Checker:
    def __init__(self, spec: PassSpec, workflow: AnyWorkflow, rows: Snapshot | None) -> None:
        self._spec = spec
        self._job = RowJob(spec, workflow, rows)
        self._table = self._job.table
        self._key = spec.key and require_column(self._table, spec.key, "The key")
        self._key_check = cell_checker(self._table, [self._key] if self._key else [])
        self._scheme = spec.scheme
        self._output = spec.out and output_format(Path(spec.out))

    def keys(self) -> set[str]:
        return {self._item(row).key for row in self._table} - {""}

    def write_plan(self, file: IO[bytes], pass_id: str) -> PassSpec:
        """Write the plan as JSON Lines, and return the spec with what was found. It is the batch's once recorded."""
        file.write(msgspec.json.encode(Heading(pass_id, self._table.columns, self._job.warnings)) + b"\n")
        first_lines: dict[str, int] = {}
        problems: list[str] = []
        repeats: list[str] = []
        for count, row in enumerate(self._table, 1):
            if count > MOST_SHEET_ROWS and self._output == "xlsx":
                raise InvalidInput(f"A sheet holds {MOST_SHEET_ROWS:,} rows, so none was run. Write a .db or a .csv.")
            file.write(msgspec.json.encode(item := self._item(row)) + b"\n")
            if item.problem:
                problems.append(item.problem if len(problems) < MOST_LISTED else "")
            elif self._key and item.key in first_lines:
                key, first = self._table.text(row, self._key), first_lines[item.key]
                repeats.append(f"Line {row.line}, column {self._key!r}: {key!r} is on line {first} too.")
            elif self._key:
                first_lines[item.key] = row.line
        if repeats:
            raise self._refusal("a repeated key", repeats, "Give each row a key of its own.")
        if problems and not self._spec.skip_invalid:
            raise self._refusal("a problem", problems, "Correct the file, or leave those rows out with --skip-invalid.")
        options = self._spec.options | ({"table": self._table.name} if self._table.name else {})
        return msgspec.structs.replace(self._spec, warnings=tuple(self._job.warnings), options=options)

    def _refusal(self, what: str, lines: list[str], advice: str) -> InvalidInput:
        more = [f"And {len(lines) - MOST_LISTED:,} more."] if len(lines) > MOST_LISTED else []
        rows = "1 row has" if len(lines) == 1 else f"{len(lines):,} rows have"
        title = f"In {self._spec.file or self._spec.source.lower()}, {rows} {what}, so none was run."
        return InvalidInput("\n".join([title, *lines[:MOST_LISTED], *more, advice]))

    def _item(self, row: Row) -> Item:
        cells = _encode([row.cells.get(column) for column in self._table.columns]) if self._spec.out else _NOTHING
        try:
            arguments = self._job.arguments(row)
            given = self._job.identifying(data := _encode(arguments))
            values = plain(self._job.workflow.signature.without_defaults(given), defaults=False)
            content = digest(to_json(_from_cells(values, plain(given), arguments)))
            key = self._key_of(row, self._key, arguments) if self._key else content
        except BadRow as error:
            return Item(row.line, "", "", _NOTHING, cells, str(error))
        except ValueError as error:
            return Item(row.line, "", "", _NOTHING, cells, f"Line {row.line}: {' '.join(str(error).split())}")
        if self._output in ("sqlite", "xlsx"):
            # These have types, so a cell that is an argument is written as what it was read as.
            cells = _encode([self._typed(column, row, arguments) for column in self._table.columns])
        key, text = self._scheme + short_digest(key, _KEY_DIGITS), self._table.text(row, self._key) if self._key else ""
        return Item(
            row.line, key, content[:_CONTENT_DIGITS], data, cells, key_text=storable_text(text, _KEY_CHARACTERS)
        )

    def _typed(self, column: str, row: Row, arguments: dict[str, Any]) -> object:
        value = self._job.value_in(column, arguments)
        if self._output == "xlsx" and column in self._job.decimal_columns and isinstance(value, str):
            # People add amounts up in a sheet, which has only floats.
            with suppress(ArithmeticError):
                return float(value) if Decimal(value) == Decimal(f"{float(Decimal(value)):.15g}") else value
        if value is not None:
            return value
        return None if row.cells[column] == "" else row.cells[column]

    def _key_of(self, row: Row, column: str, arguments: dict[str, Any]) -> str:
        """As converted, if it is an argument too: `1000` and `1000.0` are then one key."""
        self._key_check.convert(row)
        if not (text := self._table.text(row, column)):
            raise InvalidInput(f"its key, in the column {column!r}, is empty.")
        value = self._job.value_in(column, arguments)
        return str(value) if isinstance(value, str | int | float) else text


def _from_cells(value: Any, whole: Any, given: Any) -> Any:
    """Only what the file said: a default may be a new id each time, and an agent's model is no part of a row.

    `value` is the decoded row without its defaults, `whole` with them, and `given` the row before decoding.
    """
    if isinstance(value, dict) and isinstance(given, Mapping):
        if not given.keys() <= whole.keys():
            # Decoding has respelt its keys, so they can't be paired.
            return given
        return {key: _from_cells(value[key], whole[key], given[key]) for key in value.keys() & given.keys()}
    if isinstance(value, list) and isinstance(given, list) and len(value) == len(given):
        return list(map(_from_cells, value, whole, given))
    return value


def _encode(value: Any) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
