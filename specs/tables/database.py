"""Reading and writing tables of a SQLite file. Imported only for such a file, because sqlite-utils is slow to load."""

import math
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Final

import msgspec
from sqlite_utils import Database

from jalon.specs.tables.names import number_repeats
from jalon.specs.tables.options import Options
from jalon.specs.tables.rows import RESULT_COLUMNS, RESULTS
from jalon.specs.tables.snapshot import spool
from jalon.specs.tables.table import ListedTable, Table
from jalon.specs.text import InvalidFile

_BUSY_SECONDS: Final = 60


@contextmanager
def _open(path: Path, mode: str, doing: str) -> Iterator[Database]:
    try:
        address = f"{path.absolute().as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)) as connection:
            yield Database(connection, execute_plugins=False)
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidFile(f"{path} can't be {doing}: {str(error).rstrip('.')}. It was left as it is.") from None


def read_database(path: Path, options: Options) -> Table:
    with _open(path, "ro", "read with that --sql" if options.sql else "read") as db:
        name = None if options.sql is not None else _choose_table(path, db, options.table)
        # Read-only mode alone would let ATTACH and VACUUM INTO write other files.
        db.conn.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action == sqlite3.SQLITE_ATTACH))
        rows = db.execute(options.sql or "" if name is None else f"SELECT * FROM {_quoted(name)}")
        if rows.description is None:
            raise InvalidFile("--sql gave no columns. Write one SELECT, as in: SELECT * FROM orders WHERE unpaid")
        # JSON has no infinity, and would make it null.
        cells = ([str(it) if it in (math.inf, -math.inf) else it for it in row] for row in rows)
        return ListedTable(path, [column[0] for column in rows.description], spool(cells), name)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _choose_table(path: Path, db: Database, wanted: str | None) -> str:
    tables = [name for name in db.table_names() if not name.startswith("sqlite_")]
    named = [*tables, *db.view_names()]
    if wanted is None:
        # An earlier pass may have written its results beside its rows.
        found = [name for name in tables if len(tables) == 1 or not _holds_results(db, name)]
    else:
        found = [name for name in named if name.casefold() == wanted.casefold()]
    if len(found) != 1:
        problem = f"has no table {wanted!r}" if wanted is not None else f"has {len(tables)} tables"
        raise InvalidFile(f"{path} {problem}. Choose with --table or --sql, among: {', '.join(named) or 'none'}.")
    return found[0]


def _holds_results(db: Database, name: str) -> bool:
    return name.casefold() == RESULTS and set(RESULT_COLUMNS) <= db[name].columns_dict.keys()


def _refuse_other_results(path: Path, db: Database) -> None:
    for name in (*db.table_names(), *db.view_names()):
        if name.casefold() == RESULTS and not (name in db.table_names() and _holds_results(db, name)):
            raise InvalidFile(f"{path} has a `{name}` of its own, which would be lost. Rename it, or write elsewhere.")


def check_database(path: Path) -> None:
    with _open(path, "rw", "written") as db:
        _refuse_other_results(path, db)


def write_database(
    path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]], is_typical: Callable[[Sequence[Any]], bool]
) -> None:
    """Replace the table of results in one transaction. A column's type is that of its values in the typical rows."""
    kinds: list[set[type]] = [set() for _ in columns]

    def note_kinds(row: Sequence[Any]) -> list[Any]:
        values = list(map(_to_value, row))
        for found, value in zip(kinds, values, strict=True) if is_typical(row) else ():
            found.add(type(value))
        return values

    read_again = spool(map(note_kinds, rows))
    with _open(path, "rw", "written") as db:
        db.execute("BEGIN IMMEDIATE")
        _refuse_other_results(path, db)
        table = db.table(RESULTS)
        db.execute(f"DROP TABLE IF EXISTS {RESULTS}")
        table.create(dict(zip(number_repeats(columns, str.casefold), map(_type_of, kinds), strict=True)))
        # `insert_all` takes 25 times as long.
        db.conn.executemany(f"INSERT INTO {RESULTS} VALUES ({', '.join('?' * len(columns))})", read_again())
        db.execute("COMMIT")


def _to_value(value: object) -> object:
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else str(value)
    return value if isinstance(value, str | float | None) else msgspec.json.encode(value).decode()


def _type_of(kinds: set[type]) -> type:
    """A column of both text and numbers is a BLOB, the one type in which SQLite converts neither."""
    kinds = kinds - {type(None)}
    return str if kinds <= {str} else int if kinds == {int} else bytes if str in kinds else float
