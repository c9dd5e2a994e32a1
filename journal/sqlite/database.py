"""A connection to a journal file: opened safely, and with SQLite's errors put in the user's terms."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Final, NoReturn, Self

import msgspec

from jalon.common.files import sync
from jalon.journal.backend import GONE, MOVE_HEAD, Cursor, Database, EntryRow, Values, damaged, still_in_use, too_new
from jalon.journal.errors import InvalidJournal, JournalError
from jalon.journal.format.entries import APPLICATION_ID, FORMAT_VERSION
from jalon.journal.lease import Append
from jalon.journal.location import Location
from jalon.journal.locks import Locks, WriteLock, new_owner_name
from jalon.journal.sqlite import forks
from jalon.journal.sqlite.coordination import SqliteCoordinator
from jalon.journal.sqlite.guard import Guard
from jalon.journal.sqlite.schema import has_table, migrate
from jalon.journal.sqlite.waiting import wait_to_write

_BUSY_SECONDS: Final = 60
_BRIEFLY_MS: Final = 100
_SYNC_NORMAL: Final = 1
# The suffix on the name of an owner that also holds a lock in the journal's own file.
_GUARDED: Final = "-g"
_SMALLEST_PAGE_BYTES: Final = 512
# A short write-ahead log is soon reused, and syncing it then costs half as much as syncing a file that has grown.
_LOG_PAGES: Final = 450
# A commit of this many entries would fill that log at once, so that every page was written twice.
_MANY_ROWS: Final = 200
_LONG_LOG_PAGES: Final = 4000
# A commit of this many entries changes more pages than SQLite caches, and would write some of them several times.
_VERY_MANY_ROWS: Final = 2000
_LARGE_CACHE_KIB: Final = 16_000
# Pages are small because one step's commit writes about four of them, however little of each it changes.
_PAGE_BYTES: Final = 2048
# Rows are inserted in groups, since each statement pays to set up its trigger and to take the GIL back.
_ROWS_PER_INSERT: Final = 16
# Larger rows go in singly: a multi-row INSERT copies them to a temporary table, which stays in memory until reused.
_LARGE_ROW_BYTES: Final = 32 * 1024
_INSERTS: Final = [
    "INSERT INTO entries VALUES " + ", ".join(["(?, ?, CAST(? AS TEXT), ?)"] * count)
    for count in range(_ROWS_PER_INSERT + 1)
]


class SqliteDatabase(Database):
    """SQLite gives a writer the whole file to itself, so there are no locks on rows or names."""

    owner: str | None = None
    coordinator: SqliteCoordinator

    def __init__(self, location: Location, locks: Locks, *, is_first: bool) -> None:
        self.location = location
        self.locks = locks
        self.coordinator = SqliteCoordinator(locks.folder)
        self._is_first = is_first
        self._write_lock = locks.write_lock()
        self._waits: bool | None = None
        # While syncing is switched off: the connection's usual setting.
        self._usual_sync: int | None = None
        # Commits that don't sync would otherwise bring the checkpoints closer, and each of those syncs three times.
        self._has_skipped_sync = False
        self._is_closed = self._has_long_log = self._has_large_cache = False
        self._guard = Guard.acquire(location.path)
        try:
            self.conn = _open_journal(location, locks, self.living) if is_first else connect(location.path)
        except BaseException:
            self._guard.release(lambda: None)
            raise

    @classmethod
    def exists(cls, location: Location) -> bool:
        return location.path.exists()

    @classmethod
    def open(cls, location: Location) -> Self:
        locks = Locks(Path(f"{location.path}.locks"))
        forks.require_usable(location.path)
        with _explaining_errors(location), forks.held_off(locks, location.path):
            _ensure_file(location, locks)
            db = cls(location, locks, is_first=True)
            try:
                db._guard.hold_log()
            except BaseException:
                db.close()
                raise
        return db

    def another(self, cancelled: threading.Event | None = None) -> Self:
        with self.explaining_errors(), forks.held_off(object(), self.location.path):
            self.require_same_files()
            return type(self)(self.location, self.locks, is_first=False)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.coordinator.close()
        with forks.held_off(self, self.location.path):
            with suppress(JournalError, OSError):
                self.require_same_files()
            self._guard.drop_owner(self.owner or "")
            self._guard.release(self.conn.close)
        self._write_lock.disown()
        if self._is_first:
            self.locks.close()

    def require_same_files(self) -> None:
        """Raise if the files that this connection has open are no longer the journal. Call it between transactions."""
        if not (problem := self._guard.check()):
            return
        advice = "Put the journal back as it was, then resume. Without it, effects that it recorded would be repeated."
        if self._guard.must_leave_log:
            advice = (
                "Its last commits are in the -wal file. Once the file beside that holds just what it did, resume. To "
                "use an older copy or none instead, stop every process, move the -wal and -shm files away, and only "
                "then put the copy there."
            )
        elif self._guard.has_log:
            # The file may have been moved. Checkpoint, so that it gets its last commits and no other file does.
            with suppress(sqlite3.Error):
                self.conn.execute(f"PRAGMA busy_timeout = {_BRIEFLY_MS}")
                self.conn.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        raise JournalError(f"The journal is no longer the one that was opened: {problem}. No step will start. {advice}")

    def execute(self, sql: str, values: Values = (), /) -> Cursor:
        return self.conn.execute(sql, values)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.conn.executemany(sql, rows)

    def explaining_errors(self) -> AbstractContextManager[None]:
        return _explaining_errors(self.location)

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.require_same_files()
        with forks.held_off(self, self.location.path), _transaction(self.conn, "BEGIN"):
            yield

    def writing(self, *, wait: bool = True) -> AbstractContextManager[None]:
        if self._guard.problem:
            self.require_same_files()
        return _Writing(self, self._write_lock, wait)

    def begin_writing(self, wait: bool) -> None:
        if wait != self._waits:
            # With no write-ahead log, even a commit waits for readers. With one, only BEGIN waits, and is retried.
            patience_ms = _BRIEFLY_MS if self._guard.has_log else _BUSY_SECONDS * 1000
            self.conn.execute(f"PRAGMA busy_timeout = {patience_ms if wait else 0}")
            self._waits = wait
        if (self.must_sync or not self._guard.has_log) != (self._usual_sync is None):
            self._switch_sync()
        self.conn.execute("BEGIN IMMEDIATE")

    def _switch_sync(self) -> None:
        """NORMAL never damages a write-ahead log. A power cut may only lose its last commits."""
        if self._usual_sync is None:
            (usual,) = self.conn.execute("PRAGMA synchronous").fetchone()
            self._usual_sync, self._has_skipped_sync = usual, True
            self.conn.execute(f"PRAGMA synchronous = {min(usual, _SYNC_NORMAL)}")
        else:
            self.conn.execute(f"PRAGMA synchronous = {self._usual_sync}")
            self._usual_sync = None

    def roll_back(self) -> None:
        try:
            self.conn.rollback()
        finally:
            forks.end(self)
            self._write_lock.release()

    def lock_name(self, name: str) -> None: ...

    def move_heads(self, appends: Sequence[Append]) -> list[bool]:
        if self.conn.executemany(MOVE_HEAD, map(Append.head_move, appends)).rowcount == len(appends):
            return [True] * len(appends)
        query = "SELECT 1 FROM runs WHERE seq = ? AND head = ? AND updated_at = ? AND id = ? AND epoch = ?"
        return [bool(self.conn.execute(query, append.head_move()[:-1]).fetchall()) for append in appends]

    def insert_entries(self, rows: Sequence[EntryRow]) -> None:
        if self._has_long_log != (is_many := len(rows) >= _MANY_ROWS or self._has_skipped_sync):
            self.conn.execute(f"PRAGMA wal_autocheckpoint = {_LONG_LOG_PAGES if is_many else _LOG_PAGES}").fetchall()
            self._has_long_log = is_many
        if len(rows) >= _VERY_MANY_ROWS and not self._has_large_cache:
            self.conn.execute(f"PRAGMA cache_size = -{_LARGE_CACHE_KIB}")
            self._has_large_cache = True
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            values: list[object] = []
            for run_id, seq, body, link in (some := rows[start : start + _ROWS_PER_INSERT]):
                if len(body) > _LARGE_ROW_BYTES:
                    self.conn.executemany(_INSERTS[1], some)
                    break
                # A bytearray is faster, since the driver looks for an adapter for bytes.
                values += run_id, seq, bytearray(body), bytearray(link)
            else:
                self.conn.execute(_INSERTS[len(values) // 4], values)

    @property
    def changes(self) -> int:
        return self.conn.total_changes

    def take_owner(self) -> str:
        if self.owner is None:
            # While a dead owner has runs, its lock file may be the only proof that it is dead, so that file is kept.
            self.locks.forget(filter(self.locks.has_died, set(self.locks.owners()) - _owners_in(self.conn)))
            owner = new_owner_name()
            if self._guard.hold_owner(owner + _GUARDED):
                owner += _GUARDED
            self.locks.hold(owner)
            self.owner = owner
        return self.owner

    def living(self, owners: set[str]) -> set[str]:
        return {owner for owner in owners if self._guard.has_owner(owner) or self.locks.is_alive(owner)}

    def may_still_run(self, owner: str) -> bool:
        return owner != GONE and not owner.endswith(_GUARDED) and not self.locks.has_died(owner)

    def die(self) -> None:
        self._guard.drop_owner(self.owner or "")
        self.locks.disown()


def _owners_in(db: sqlite3.Connection) -> set[str]:
    return {name for (name,) in db.execute("SELECT owner FROM runs WHERE owner IS NOT NULL")}


def _foreign(path: Path) -> InvalidJournal:
    return InvalidJournal(
        f"{path} is not a Jalon journal, and was left as it is. Name another file with --db or JALON_DB."
    )


def _code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


@contextmanager
def _explaining_errors(location: Location) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise
    except (sqlite3.Error, OSError) as error:
        code = _code_of(error)
        if code == sqlite3.SQLITE_NOTADB:
            raise _foreign(location.path) from None
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
            raise damaged(location, str(error)) from None
        raise JournalError(
            f"Can't use the journal {location}: {error}. Nothing recorded is lost. "
            "Check that the disk has space and that you may write the file and its folder, then try again."
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(location, f"an entry can't be read ({error})") from None


def connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        connection.execute("PRAGMA synchronous = FULL")
        # On macOS a plain fsync stops at the drive's cache; elsewhere this does nothing.
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
    except BaseException:
        connection.close()
        raise
    return connection


def is_journal_file(path: Path) -> bool:
    """Told without changing the file. A new journal's mark may still be in its write-ahead log alone."""
    if not path.is_file():
        return False
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as db:
        return bool(db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)
    return False


def scratch_journal() -> sqlite3.Connection:
    """Create an empty journal in memory."""
    connection = connect(Path(":memory:"))
    with _transaction(connection, "BEGIN"):
        migrate(connection)
    return connection


@contextmanager
def _transaction(db: sqlite3.Connection, begin: str) -> Iterator[None]:
    db.execute(begin)
    try:
        yield
        db.execute("COMMIT")
    finally:
        db.rollback()


class _Writing:
    """A write transaction. It is a class because nested generator-based contexts would cost a tenth of a step."""

    def __init__(self, db: SqliteDatabase, lock: WriteLock, wait: bool) -> None:
        self._db = db
        self._lock = lock
        self._wait = wait

    def __enter__(self) -> None:
        try:
            if self._wait:
                wait_to_write(self._db.location.path, self._begin, self._db)
            elif not self._begin():
                raise BlockingIOError
        except BaseException as error:
            self._give_up(error)

    def _begin(self) -> bool:
        if not self._lock.take():
            return False
        try:
            forks.begin(self._db, self._db.location.path)
            self._db.begin_writing(self._wait)
        except sqlite3.OperationalError as error:
            # An ordinary SQLite client knows nothing of our lock, and may stay in its transaction for long.
            if _code_of(error) != sqlite3.SQLITE_BUSY:
                raise
            forks.end(self._db)
            return False
        return True

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self._give_up(error)
        try:
            self._db.conn.execute("COMMIT")
            # Checking after the commit proves that it is in the journal, and not in a file that was replaced.
            self._db.require_same_files()
        except BaseException as failure:
            self._give_up(failure)
        forks.end(self._db)
        self._lock.release()
        self._db.coordinator.notify()

    def _give_up(self, error: BaseException) -> NoReturn:
        with self._db.explaining_errors():
            self._db.roll_back()
            if not self._wait and _code_of(error) == sqlite3.SQLITE_BUSY:
                raise BlockingIOError from None
            if isinstance(error, sqlite3.Error):
                self._db.require_same_files()
            raise error


@contextmanager
def sole_writer(location: Location, locks: Locks) -> Iterator[None]:
    """Hold the write lock, for a change that is not an ordinary transaction."""
    lock = locks.write_lock()
    try:
        with forks.allowed(locks):
            wait_to_write(location.path, lock.take)
        yield
    finally:
        lock.release()
        lock.disown()


def _ensure_file(location: Location, locks: Locks) -> None:
    path = location.path
    if path.is_dir():
        raise InvalidJournal(f"{path} is a folder. Name a journal file, such as {path / 'journal.db'}.")
    if not path.exists() or path.stat().st_size == 0:
        _create(location, locks)
    if path.stat().st_size < _SMALLEST_PAGE_BYTES:
        raise _foreign(path)


def _open_journal(location: Location, locks: Locks, living: Callable[[set[str]], set[str]]) -> sqlite3.Connection:
    """Connect, and migrate if necessary. A file that is not a journal is refused, and left untouched."""
    db = connect(location.path)
    try:
        if _read_version(location, db) < FORMAT_VERSION:
            with sole_writer(location, locks):
                db.execute("PRAGMA journal_mode = WAL")
                with _transaction(db, "BEGIN IMMEDIATE"):
                    if _read_version(location, db) < FORMAT_VERSION:
                        if has_table(db, "runs") and (owners := living(_owners_in(db))):
                            raise still_in_use(location, owners)
                        migrate(db)
    except BaseException:
        db.close()
        raise
    return db


def _create(location: Location, locks: Locks) -> None:
    path = location.path
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with sole_writer(location, locks):
        wal = Path(f"{path}-wal")
        # SQLite would delete the write-ahead log of an empty file, and with it the only data that is left.
        has_log = wal.exists() and wal.stat().st_size
        if not path.exists():
            if has_log:
                raise JournalError(
                    f"The journal {path} is gone, but its last commits are still in {wal.name}. Put the file back, "
                    f"or delete {wal.name} to start an empty journal."
                )
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if path.stat().st_size:
            return
        if not path.is_file():
            raise _foreign(path)
        if has_log:
            raise damaged(location, "it is empty, but its write-ahead log is not")
        path.chmod(0o600)
        # SQLite syncs only the file's own folder, which a power cut could still lose if that folder is new.
        for folder in path.parents[1:]:
            # A folder that we may not read, or that is on a read-only file system, is not one that we made.
            with suppress(OSError):
                sync(folder)
        with closing(connect(path)) as db:
            db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            # This can only be set on an empty file. It lets `prune` shrink the file gradually, with no VACUUM.
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")


def _read_version(location: Location, db: sqlite3.Connection) -> int:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise _foreign(location.path)
    if version > FORMAT_VERSION:
        raise too_new(location, version, FORMAT_VERSION)
    return int(version)
