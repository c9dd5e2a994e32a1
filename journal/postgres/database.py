"""A connection to a journal on PostgreSQL, which survives the server's restarts and failovers.

Writers run at READ COMMITTED, and whoever changes a run, its requests or its inbox first locks its row in `runs`.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, Final, Self, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from jalon.journal.backend import MOVE_HEAD, Cursor, Database, EntryRow, Values, without_nul
from jalon.journal.errors import JournalError, Unreachable
from jalon.journal.lease import Append
from jalon.journal.location import Location
from jalon.journal.postgres import errors, schema
from jalon.journal.postgres.connection import Connection
from jalon.journal.postgres.coordination import PostgresCoordinator
from jalon.journal.postgres.dialect import translate
from jalon.journal.postgres.heartbeat import RECONNECT_SECONDS, Heartbeat
from jalon.journal.postgres.outage import Outage, Warnings
from jalon.journal.postgres.reconnect import ReconnectingConnection
from jalon.journal.postgres.server import Server

T = TypeVar("T")

# How long to keep retrying in an outage. An owner tries for longer: giving up would leave its steps in doubt.
PATIENCE_SECONDS = 30.0
OWNERS_PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS: Final = 1.0
# A statement over arrays costs about as much as this many plain ones.
_ARRAY_THRESHOLD: Final = 4
# A connection to a standby is reopened this often, in case the URL now leads to the primary.
STANDBY_SECONDS = 5.0

# Each transaction stores its number, which shows later whether it was committed. Its xid would not, since the server
# may reuse that after a crash. The time-out frees the runs that a frozen process has locked.
_BEGIN: Final = """
    BEGIN; SET LOCAL idle_in_transaction_session_timeout = {lease_ms};
    INSERT INTO commits VALUES ('{writer}', {number}, now())
    ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at;
"""
# Commits that each lock several runs can deadlock, and the server resolves only one deadlock a second. So a first
# attempt gives up on a lock quickly, and retries run one at a time.
_GIVE_WAY: Final = "SET LOCAL lock_timeout = 250"
_TAKE_TURNS: Final = "SELECT pg_advisory_xact_lock(hashtextextended('jalon retries', 0))"
# This is a write, so that it waits for the lost connection's transaction to commit or roll back.
_LAST_COMMIT: Final = """
    INSERT INTO commits VALUES (%s, 0, now()) ON CONFLICT (writer) DO UPDATE SET at = excluded.at RETURNING number
"""
_MOVE_HEADS: Final = """
    UPDATE runs SET seq = new.seq, head = new.head, updated_at = new.at
    FROM unnest(%(0)b::bigint[], %(1)b::bytea[], %(2)b::bigint[], %(3)b::text[], %(4)b::bigint[], %(5)b::bigint[])
        WITH ORDINALITY AS new (seq, head, at, id, epoch, after, place)
    WHERE runs.id = ANY(%(3)b::text[]) AND runs.id = new.id AND runs.epoch = new.epoch AND runs.seq = new.after
    RETURNING new.place
"""
_INSERT_ENTRIES: Final = """
    INSERT INTO entries (run_id, seq, body, hash) SELECT run_id, seq, convert_from(body, 'UTF8'), hash
    FROM unnest(%b::text[], %b::bigint[], %b::bytea[], %b::bytea[]) AS new (run_id, seq, body, hash)
"""
_NOW: Final = "SELECT CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
# Nobody could renew a lease while the server was down, so each lease starts again at a restart.
_LIVING: Final = """
    SELECT name FROM owners WHERE name = ANY(?) AND greatest(renewed_at, pg_postmaster_start_time()) + lease > now()
"""


class PostgresDatabase(Database):
    changes = 0
    newest_first = """
        SELECT CAST(body AS BLOB), hash FROM entries WHERE run_id = :run AND seq >= coalesce((
            SELECT seq - 1 FROM entries WHERE run_id = :run AND substr(body, 1, 24) = '{"type":"history_summed"'
            ORDER BY seq DESC LIMIT 1), 0) ORDER BY seq DESC
    """

    def __init__(self, location: Location, first: Self | None = None, cancelled: threading.Event | None = None) -> None:
        """The connection is opened when it is first used."""
        self.location = location
        self._server: Server = first._server if first else Server(location)
        self._warnings: Warnings = first._warnings if first else Warnings(location)
        self.heartbeat: Heartbeat = first.heartbeat if first else Heartbeat(self._server)
        self.coordinator = PostgresCoordinator(self, self.heartbeat)
        self._first, self._cancelled = first, cancelled
        self._outage = Outage(self._must_fail_fast, self._warnings)
        self._reconnecting = ReconnectingConnection(self._server, self._outage)
        self._writer = secrets.token_hex(16)
        self._number = 0
        self._lock_policy = ""
        self._is_commit_unanswered = self._was_read_only = False

    def _must_fail_fast(self) -> bool:
        if self._first and self._cancelled and (self._cancelled.is_set() or self._first.fails_fast):
            return True
        return self.fails_fast

    @property
    def is_stalled(self) -> bool:  # type: ignore[override]
        return self._outage.is_stalled

    @property
    def conn(self) -> Connection:
        return self._reconnecting.connection

    @classmethod
    def exists(cls, location: Location) -> bool:
        with closing(cls(location)) as db:
            db._connect_first()
            return bool(db.retry_during_outage(lambda: schema.table_names(db._reconnecting.open())))

    @classmethod
    def open(cls, location: Location) -> Self:
        db = cls(location)
        try:
            db._connect_first()
            db.retry_during_outage(lambda: schema.prepare(db._reconnecting.open(), location, db.living))
        except BaseException:
            db.close()
            raise
        return db

    def _connect_first(self) -> None:
        """Wait only for a server that says it is starting or read-only. Any other failure may mean a wrong URL."""

        def connect() -> None:
            try:
                self._reconnecting.open()
            except psycopg.OperationalError as error:
                raise errors.refusal(self.location, error) or error from None

        self.retry_during_outage(
            connect, lambda error: error.sqlstate == errors.READ_ONLY or "the database system is" in error.cause
        )

    def another(self, cancelled: threading.Event | None = None) -> Self:
        db = type(self)(self.location, self, cancelled)
        db.retry_during_outage(db._reconnecting.open)
        return db

    def close(self) -> None:
        self._reconnecting.close("DELETE FROM commits WHERE writer = %s" if self._number else "", (self._writer,))
        self._warnings.discard(self._outage)
        if not self._first:
            self.heartbeat.close()

    def execute(self, sql: str, values: Values = (), /) -> Cursor:
        cursor = self.conn.execute(translate(sql), _storable(values))
        self.changes += cursor.rowcount > 0 and not sql.lstrip().startswith("SELECT")
        return cursor

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.conn.cursor().executemany(translate(sql), rows)
        self.changes += 1

    def shared_now(self) -> int:
        return self.clock() if self.clock else int(self.execute(_NOW).fetchone()[0])

    def stream(self, sql: str) -> Iterator[Any]:
        with self.conn.cursor("stream") as cursor:
            yield from cursor.execute(translate(sql), ())

    def explaining_errors(self) -> AbstractContextManager[None]:
        return errors.explaining_errors(self.location)

    def reading(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "")

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        if not wait:
            raise BlockingIOError
        if self._was_read_only:
            self._let_owners_renew()
        self._number += 1
        lease_ms = round(self._server.lease_seconds * self._reconnecting.timeout_factor * 1000)
        begin = _BEGIN.format(lease_ms=lease_ms, writer=self._writer, number=self._number)
        with self.explaining_errors(), self._transaction(begin + self._lock_policy, " FOR UPDATE"):
            yield

    def _let_owners_renew(self) -> None:
        """Pause after a read-only period: no lease could be renewed in it, so the first writer could take any run."""
        with self.explaining_errors():
            self._last_commit()
        self._was_read_only = False
        time.sleep(RECONNECT_SECONDS * 3)

    @contextmanager
    def _transaction(self, begin: str, for_update: str) -> Iterator[None]:
        self._is_commit_unanswered = False
        self._reconnect()
        try:
            self.conn.execute(begin, prepare=False)
            self._outage.note_progress()
            self.for_update = for_update
            yield
            # After a failed statement, COMMIT would silently roll back.
            assert self.conn.info.transaction_status != TransactionStatus.INERROR
            if for_update:
                self._commit()
            else:
                # What was read is valid even if the connection is lost now.
                with suppress(psycopg.Error):
                    self.conn.commit()
        except BaseException:
            with suppress(psycopg.Error):
                self.conn.rollback()
            raise
        finally:
            self.for_update = ""

    def _commit(self) -> None:
        if not self.must_sync:
            self.conn.execute("SET LOCAL synchronous_commit = off", prepare=False)
        self._is_commit_unanswered = self._server.was_written_to = True
        self.conn.commit()
        self._is_commit_unanswered = False

    def _reconnect(self) -> None:
        is_old = time.monotonic() > self._reconnecting.opened_at + STANDBY_SECONDS
        if self.conn.is_standby and (is_old or self._server.was_written_to):
            self._reconnecting.drop()
        if self._reconnecting.open().is_standby and self._server.was_written_to:
            raise errors.read_only(self.location, "it is a standby, which may lack what this process has written")

    def retry_transaction(self, transaction: Callable[[], object]) -> None:
        # Maintenance may be slow, so it must not hold the lock that retrying writers queue for.
        policies = (
            itertools.repeat("") if self._cancelled else itertools.chain([_GIVE_WAY], itertools.repeat(_TAKE_TURNS))
        )

        def attempt() -> None:
            self._lock_policy = next(policies)
            if not (self._is_commit_unanswered and self._last_commit() == self._number):
                transaction()

        self._is_commit_unanswered = False
        try:
            self.retry_during_outage(attempt)
        except JournalError as error:
            if isinstance(error, Unreachable) or self.conn.broken or self._is_commit_unanswered:
                raise self._give_up(error) from None
            raise

    def retry_during_outage(
        self, work: Callable[[], T], is_transient: Callable[[errors.PassingError], bool] = lambda _: True
    ) -> T:
        """Call `work` until no outage interrupts it, or it is time to give up. It must be safe to repeat."""
        pause, is_over = 0.0, True
        try:
            while True:
                try:
                    with self.explaining_errors():
                        return work()
                except errors.PassingError as error:
                    if not (is_transient(error) and self._prepare_to_retry(error, pause)):
                        is_over = False
                        raise
                pause = min(pause * 2 + 0.02, _LONGEST_PAUSE_SECONDS)
        finally:
            self._outage.end(is_over=is_over)
            self._reconnecting.timeout_factor = 1

    def _prepare_to_retry(self, error: errors.PassingError, pause: float) -> bool:
        """Pause before the next attempt, or return False if it is time to give up."""
        if error.sqlstate == errors.READ_ONLY:
            # The session may be on a standby, or keep a setting that has been switched off since.
            self._reconnecting.drop()
            self._was_read_only = True
        elif error.sqlstate == errors.IDLE_TOO_LONG:
            self._reconnecting.allow_more_time()
        if self._outage.lost_seconds > (OWNERS_PATIENCE_SECONDS if self.owner else PATIENCE_SECONDS):
            return False
        try:
            self._outage.pause(error.cause, pause)
        except errors.Dropped:
            return False
        return True

    def _last_commit(self) -> int:
        self._reconnect()
        [(number,)] = self.conn.execute(_LAST_COMMIT, [self._writer]).fetchall()
        return int(number)

    def _give_up(self, error: JournalError) -> JournalError:
        if self._number and not self._first:
            # This process may now own runs that it won't execute, and only the end of its lease can free them.
            self.heartbeat.retire()
        if self._is_commit_unanswered:
            return type(error)(f"{error} The last change may or may not be recorded: look before you repeat it.")
        return error

    def lock_name(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (f"jalon {name}",))

    def move_heads(self, appends: Sequence[Append]) -> list[bool]:
        # Read this before the epochs are checked, so whoever locks a row later finds this owner alive until then.
        valid_until = self.valid_until(owner := self.owner)
        moves = [append.head_move() for append in appends]
        if len(moves) < _ARRAY_THRESHOLD:
            moved = [self.execute(MOVE_HEAD, move).rowcount > 0 for move in moves]
        else:
            columns = {str(place): list(column) for place, column in enumerate(zip(*moves, strict=True))}
            places = {place for (place,) in self.conn.execute(_MOVE_HEADS, columns).fetchall()}
            moved = [place in places for place in range(1, len(moves) + 1)]
        for append, has_moved in zip(appends, moved, strict=True):
            append.lease.valid_until = valid_until if has_moved and append.lease.owner == owner else 0
        return moved

    def insert_entries(self, rows: Sequence[EntryRow]) -> None:
        if len(rows) >= _ARRAY_THRESHOLD:
            self.conn.execute(_INSERT_ENTRIES, list(map(list, zip(*rows, strict=True))))
            self.changes += 1
        elif rows:
            values = ", ".join(["(?, ?, convert_from(?, 'UTF8'), ?)"] * len(rows))
            self.execute(f"INSERT INTO entries VALUES {values}", [value for row in rows for value in row])

    @property
    def owner(self) -> str | None:
        return self.heartbeat.owner

    def take_owner(self) -> str:
        with self._outage.waiting("this process's lease can't be renewed") as tick:
            return self.heartbeat.take_owner(tick)

    def living(self, owners: set[str]) -> set[str]:
        others = [owner for owner in owners if owner != self.owner and not self.heartbeat.has_died_here(owner)]
        leased = {name for (name,) in self.execute(_LIVING, (others,))} if others else set()
        return {owner for owner in owners if owner == self.owner or owner in leased}

    def may_still_run(self, owner: str) -> bool:
        # The file is checked first, since a dead owner's row is deleted before its lock file.
        if self.heartbeat.has_died_here(owner):
            return False
        return bool(self.execute("SELECT 1 FROM owners WHERE name = ?", (owner,)).fetchone())

    def valid_until(self, owner: str | None) -> float:
        return self.heartbeat.valid_until(owner)

    def die(self) -> None:
        self.heartbeat.close(as_if_killed=True)


def _storable(values: Values) -> Values:
    """Remove NULs, which the server refuses: one bad id must not fail a commit that it shares with other runs."""
    if isinstance(values, Mapping):
        return dict(zip(values, _storable(list(values.values())), strict=True))
    return [without_nul(value) if type(value) is str else value for value in values]
