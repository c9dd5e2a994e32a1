"""Writing a batch's results."""

import csv
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Final, TextIO

import msgspec

from jalon.common.files import open_draft, put_in_place
from jalon.specs.tables.names import number_repeats
from jalon.specs.text import InvalidFile

MOST_SHEET_ROWS: Final = 2**20 - 1
_FORMATS: Final = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "xlsx"}
_FORMATS.update(dict.fromkeys((".db", ".sqlite", ".sqlite3"), "sqlite"))
_FORMULA_START: Final = re.compile(r"[\t\r]|[\s\ufeff\u200b]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER: Final = re.compile(r"-[.,]?[0-9]+(?:[.,][0-9]+)*(?:[eE][-+]?[0-9]+)?")

_Rows = Iterable[Sequence[Any]]


def output_format(path: Path) -> str:
    if found := _FORMATS.get(path.suffix.lower()):
        return found
    raise InvalidFile(
        f"{path} can't be written: its extension names no output format. End it in .csv or .jsonl, .xlsx or .db."
    )


def check_output(path: Path) -> None:
    """Refuse now, before any work is paid for, what `write_table` would refuse."""
    is_database = output_format(path) == "sqlite"
    with _open_draft(path) as (_, target):
        if is_database and target.exists():
            from jalon.specs.tables.database import check_database

            check_database(target)


def write_table(
    path: Path, columns: Sequence[str], rows: _Rows, is_typical: Callable[[Sequence[Any]], bool] = bool
) -> None:
    """Replace a file, or a database's table, wholly or not at all. A repeated name becomes `name (2)`."""
    kind, columns = output_format(path), number_repeats(columns)
    with _open_draft(path) as (draft, target):
        if kind == "sqlite":
            from jalon.specs.tables.database import write_database

            is_new = not target.exists()
            write_database(Path(draft.name) if is_new else target, columns, rows, is_typical)
            if not is_new:
                return
        elif kind == "xlsx":
            from jalon.specs.tables.sheet import write_sheet

            write_sheet(draft, columns, rows)
        else:
            text = io.TextIOWrapper(draft, "utf-8", "backslashreplace", newline="")
            (_write_csv if kind == "csv" else _write_json_lines)(text, columns, rows)
            text.detach()
        put_in_place(draft, target)


@contextmanager
def _open_draft(path: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A new file, and the one that it is to replace. The draft is removed unless it was renamed."""
    target = Path(os.path.realpath(path))
    try:
        if not target.parent.is_dir():
            raise InvalidFile(f"{path} can't be written: there is no folder {target.parent}. Create it first.")
        # Not `exists`, which from Python 3.14 hides every error, such as a name that is too long.
        with suppress(FileNotFoundError):
            target.stat()
        if target.exists() and not target.is_file():
            raise InvalidFile(f"{path} can't be written: it is not a regular file. Choose another name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise InvalidFile(f"{path} can't be written: it is read-only. Change its permissions, or the name.")
        with open_draft(target) as draft:
            with suppress(OSError):
                shutil.copymode(target, draft.name)
            yield draft, target
    except OSError as error:
        raise InvalidFile(
            f"{path} can't be written: {error.strerror or error}. Check the folder's permissions and free space."
        ) from None


def _write_json_lines(file: TextIO, columns: Sequence[str], rows: _Rows) -> None:
    for row in rows:
        file.write(msgspec.json.encode(dict(zip(columns, row, strict=True))).decode() + "\n")


def _write_csv(file: TextIO, columns: Sequence[str], rows: _Rows) -> None:
    writer = csv.writer(file)
    writer.writerow(map(_to_cell, columns))
    writer.writerows(map(_to_cell, row) for row in rows)


def _to_cell(value: object) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    if not isinstance(value, str) and text.startswith('"'):
        text = msgspec.json.decode(text)  # A date or a Decimal is text in JSON.
    return "'" + text if _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
