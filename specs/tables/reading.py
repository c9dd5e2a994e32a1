"""Opening an input file in the format that its name gives."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Final

from jalon.specs.tables.delimited import read_delimited
from jalon.specs.tables.objects import read_objects
from jalon.specs.tables.options import Options
from jalon.specs.tables.snapshot import Snapshot, TextFile
from jalon.specs.tables.table import ListedTable, Table
from jalon.specs.text import InvalidFile

_JSON: Final = (".json", ".jsonl", ".ndjson")
_WORKBOOKS: Final = (".xlsx", ".xlsm")
_UNSUPPORTED: Final = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".pdf", ".gz", ".zip", ".xml", ".yaml", ".yml")
_ZIP_START: Final = b"PK\x03\x04"
_SMALLEST_DATABASE: Final = 512
_OLE_START: Final = b"\xd0\xcf\x11\xe0"


def read_table(path: str | Path, *, expected: Sequence[str] = (), rows: Snapshot | None = None, **given: Any) -> Table:
    """`expected` names help to find sheet, header and separator, and `given` are the `Options`.

    With `rows`, which are JSON Lines, the path is only a name for messages.
    """
    path, options = Path(path), Options(**given)
    expected = [options.columns.get(name, name) for name in expected]
    if rows:
        table = read_objects(TextFile(path, rows, None), expected, may_be_empty=True)
    else:
        table = _read_file(path, expected, options)
    table.options = options
    if options.separator and not table.separator:
        raise InvalidFile(f"--delimiter is for CSV and the like, which {path} is not. Leave it out.")
    if (options.table, options.sql) != (None, None) and not isinstance(table, ListedTable):
        raise InvalidFile(f"--table and --sql are for a SQLite file, which {path} is not. Leave them out.")
    return table


def _is_database(path: Path) -> bool:
    """SQLite is asked, since to open and close the file here would drop the locks that the program holds on it."""
    if not path.is_file() or path.stat().st_size < _SMALLEST_DATABASE:
        return False
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as db:
            db.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        return error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT
    return True


def _read_file(path: Path, expected: Sequence[str], options: Options) -> Table:
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED:
        raise InvalidFile(f"{path} is in a format that can't be read. Save it as CSV, TSV, JSON Lines, JSON or xlsx.")
    try:
        if _is_database(path):
            from jalon.specs.tables.database import read_database

            return read_database(path, options)
        with path.open("rb") as file:
            snapshot = Snapshot(iter(lambda: file.read(1 << 16), b""))
    except OSError as error:
        raise InvalidFile(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None
    start = snapshot.read_at(0, 4)
    if start == _OLE_START:
        raise InvalidFile(f"{path} is an old or password-protected workbook. Save it as .xlsx without a password.")
    if suffix in _WORKBOOKS or start == _ZIP_START:
        from jalon.specs.tables.workbook import read_workbook

        return read_workbook(path, snapshot, expected)
    text = TextFile(path, snapshot, options.encoding)
    if suffix in _JSON or (not suffix and start.startswith((b"{", b"["))):
        return read_objects(text, expected)
    return read_delimited(text, expected, options.separator)
