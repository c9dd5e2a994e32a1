"""Opening a journal file safely, and putting SQLite's errors in the user's terms."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import msgspec
from sqlite_utils import Database

from jalon.journal.errors import InvalidJournal, JournalError
from jalon.journal.locks import Locks
from jalon.journal.schema import APPLICATION_ID, FORMAT_VERSION, migrate

_BUSY_SECONDS: Final = 60
_SMALLEST_PAGE_BYTES: Final = 512


def damaged(path: Path, detail: str) -> InvalidJournal:
    return InvalidJournal(
        f"The journal {path} is damaged: {detail}. It was left as it is. "
        "Restore it from a backup, or name another with --db."
    )


def _foreign(path: Path) -> InvalidJournal:
    return InvalidJournal(
        f"{path} is not a Jalon journal, and was left as it is. Name another file with --db or JALON_DB."
    )


@contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise
    except (sqlite3.Error, OSError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            raise _foreign(path) from None
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise damaged(path, str(error)) from None
        raise JournalError(
            f"Can't use the journal {path}: {error}. Nothing recorded is lost. "
            "Check that the disk has space and that you may write the file and its folder, then try again."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(path, f"an entry can't be read ({error})") from None


def connect(path: Path) -> Database:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        connection.execute("PRAGMA synchronous = FULL")
        # On macOS a plain fsync stops at the drive's cache; elsewhere this does nothing.
        connection.execute("PRAGMA fullfsync = ON")
        return Database(connection, execute_plugins=False)
    except BaseException:
        connection.close()
        raise


@contextmanager
def transaction(db: Database, begin: str = "BEGIN IMMEDIATE") -> Iterator[None]:
    db.conn.execute(begin)
    try:
        yield
        db.conn.execute("COMMIT")
    finally:
        db.rollback()


def open_journal(path: Path, locks: Locks) -> Database:
    """Connect to the journal at `path`, creating or migrating it. Any other file is left untouched."""
    if path.is_dir():
        raise InvalidJournal(f"{path} is a folder. Name a journal file, such as {path / 'journal.db'}.")
    if not path.exists() or path.stat().st_size == 0:
        _create(path, locks)
    if path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise _foreign(path)
    db = connect(path)
    try:
        if _read_version(path, db) < FORMAT_VERSION:
            with locks.writing():
                db.execute("PRAGMA journal_mode = WAL")
                with transaction(db):
                    if _read_version(path, db) < FORMAT_VERSION:
                        migrate(db)
    except BaseException:
        db.close()
        raise
    return db


def _create(path: Path, locks: Locks) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with locks.writing():
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if path.stat().st_size:
            return
        if not path.is_file():
            raise _foreign(path)
        wal = Path(f"{path}-wal")
        if wal.exists() and wal.stat().st_size:
            # SQLite would delete the log of an empty file, and with it all that is left.
            raise damaged(path, "it is empty, but its write-ahead log is not")
        path.chmod(0o600)
        with connect(path) as db:
            # Only an empty file takes this. It lets `prune` shrink the file a little at a time, with no VACUUM.
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")


def _read_version(path: Path, db: Database) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise _foreign(path)
    if version > FORMAT_VERSION:
        raise InvalidJournal(
            f"The journal {path} has format version {version}, and this Jalon reads up to version "
            f"{FORMAT_VERSION}. It was left as it is. Upgrade Jalon to open it."
        )
    return int(version)
