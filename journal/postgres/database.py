"""A connection to a journal on PostgreSQL, which outlives the server's restarts.

Writers run at READ COMMITTED, and whoever changes a run, its requests or its inbox first locks its row in `runs`.
"""

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Final, Self

import psycopg
from psycopg.pq import TransactionStatus

from jalon.journal.database import Cursor, Database, EntryRow, Values, without_nul
from jalon.journal.errors import Unreachable
from jalon.journal.location import Location
from jalon.journal.postgres import schema
from jalon.journal.postgres.fleet import PostgresFleet
from jalon.journal.postgres.pulse import Pulse
from jalon.journal.postgres.server import Connection, connect, explaining_errors, lease_seconds, refused
from jalon.journal.postgres.spelling import respell
from jalon.journal.rows import Append

if TYPE_CHECKING:
    from jalon.journal.keeper import Keeper

# How long an outage is waited out. An owner holds outcomes that would otherwise become doubts.
PATIENCE_SECONDS = 30.0
OWNERS_PATIENCE_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS: Final = 1.0
# A statement over arrays costs about as much as this many plain ones.
_WORTH_AN_ARRAY: Final = 4
# What no wait will mend.
_REFUSAL: Final = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba|permission denied")

# Each transaction stores its number, which tells afterwards whether it landed. Its xid would not: after a crash
# the server may give that to another. The time-out frees the runs that a frozen process has locked.
_BEGIN: Final = """
    BEGIN; SET LOCAL idle_in_transaction_session_timeout = {lease_ms};
    INSERT INTO commits VALUES ('{writer}', {number}, now())
    ON CONFLICT (writer) DO UPDATE SET number = excluded.number, at = excluded.at;
"""
# Commits that each hold several runs can deadlock, and the server undoes one such tangle a second. So a first
# attempt soon gives way, and further attempts take turns.
_GIVE_WAY: Final = "SET LOCAL lock_timeout = 250"
_TAKE_TURNS: Final = "SELECT pg_advisory_xact_lock(hashtextextended('jalon retries', 0))"
# A write, so that it waits for the lost connection's transaction to end one way or the other.
_LAST_COMMIT: Final = """
    INSERT INTO commits VALUES (%s, 0, now()) ON CONFLICT (writer) DO UPDATE SET at = excluded.at RETURNING number
"""
_MOVE_HEADS: Final = """
    UPDATE runs SET seq = new.seq, head = new.head, updated_at = new.at
    FROM unnest(%(0)b::text[], %(1)b::bigint[], %(2)b::bigint[], %(3)b::bigint[], %(4)b::bytea[], %(5)b::bigint[])
        WITH ORDINALITY AS new (id, epoch, after, seq, head, at, place)
    WHERE runs.id = ANY(%(0)b::text[]) AND runs.id = new.id AND runs.epoch = new.epoch AND runs.seq = new.after
    RETURNING new.place
"""
_INSERT_ENTRIES: Final = """
    INSERT INTO entries (run_id, seq, body, hash) SELECT run_id, seq, convert_from(body, 'UTF8'), hash
    FROM unnest(%b::text[], %b::bigint[], %b::bytea[], %b::bytea[]) AS new (run_id, seq, body, hash)
"""
# Nobody could renew while the server was down, so after a restart each lease begins anew.
_LIVING: Final = """
    SELECT name FROM owners WHERE name = ANY(?) AND greatest(renewed_at, pg_postmaster_start_time()) + lease > now()
"""


class PostgresDatabase(Database):
    newest_first = """
        SELECT seq, CAST(body AS BLOB), hash FROM entries WHERE run_id = :run AND seq >= coalesce((
            SELECT seq - 1 FROM entries WHERE run_id = :run AND substr(body, 1, 24) = '{"type":"history_summed"'
            ORDER BY seq DESC LIMIT 1), 0) ORDER BY seq DESC
    """

    def __init__(self, location: Location, shared: Pulse | None = None) -> None:
        self.location = location
        self.pulse = shared or Pulse(location)
        self.fleet = PostgresFleet(self, self.pulse)
        self._is_first = shared is None
        self._writer = secrets.token_hex(16)
        self._number = self._changes = 0
        self._manner = ""
        self._is_commit_unanswered = False
        with self.explaining_errors():
            self.conn = _first_connection(location)

    @classmethod
    def exists(cls, location: Location) -> bool:
        with explaining_errors(location), closing(_first_connection(location)) as connection:
            return bool(schema.table_names(connection))

    @classmethod
    def open(cls, location: Location) -> Self:
        db = cls(location)
        try:
            with db.explaining_errors():
                schema.prepare(db.conn, location)
        except BaseException:
            db.close()
            raise
        return db

    def another(self) -> Self:
        return type(self)(self.location, self.pulse)

    def keeper(self, given_up: threading.Event) -> "Keeper":
        from jalon.journal.postgres.keeper import PostgresKeeper

        return PostgresKeeper(self.another(), given_up)

    def close(self) -> None:
        if self._number:
            with suppress(psycopg.Error):
                self.conn.execute("DELETE FROM commits WHERE writer = %s", [self._writer])
        self.conn.close()
        if self._is_first:
            self.pulse.close()

    def execute(self, sql: str, values: Values = (), /) -> Cursor:
        cursor = self.conn.execute(respell(sql), _storable(values))
        self._changes += cursor.rowcount > 0 and not sql.lstrip().startswith("SELECT")
        return cursor

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.conn.cursor().executemany(respell(sql), rows)
        self._changes += 1

    def stream(self, sql: str) -> Iterator[Any]:
        with self.conn.cursor("stream") as cursor:
            yield from cursor.execute(respell(sql), ())

    def explaining_errors(self) -> AbstractContextManager[None]:
        return explaining_errors(self.location)

    def reading(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "")

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        if not wait:
            raise BlockingIOError
        self._number += 1
        lease_ms = round(self.pulse.lease_seconds * 1000)
        begin = _BEGIN.format(lease_ms=lease_ms, writer=self._writer, number=self._number)
        with self.explaining_errors(), self._transaction(begin + self._manner, " FOR UPDATE"):
            yield

    @contextmanager
    def _transaction(self, begin: str, for_update: str) -> Iterator[None]:
        self._is_commit_unanswered = False
        self._reconnect()
        try:
            self.conn.execute(begin, prepare=False)
            self.for_update = for_update
            yield
            # Or COMMIT would roll back, and say nothing.
            assert self.conn.info.transaction_status != TransactionStatus.INERROR
            self._is_commit_unanswered = bool(for_update)
            self.conn.commit()
            self._is_commit_unanswered = False
        except BaseException:
            with suppress(psycopg.Error):
                self.conn.rollback()
            raise
        finally:
            self.for_update = ""

    def _reconnect(self) -> None:
        if self.conn.broken:
            self.conn = connect(self.location, self.pulse.lease_seconds)

    def see_through(self, transaction: Callable[[], object]) -> None:
        self._is_commit_unanswered, self._manner = False, _GIVE_WAY
        give_up_at, pause = None, 0.0
        while True:
            try:
                if not (self._is_commit_unanswered and self._has_landed()):
                    transaction()
                return
            except Unreachable as error:
                patience = OWNERS_PATIENCE_SECONDS if self.owner else PATIENCE_SECONDS
                give_up_at = give_up_at or time.monotonic() + patience
                if self.is_hurried or time.monotonic() > give_up_at:
                    raise self._give_up(error) from None
            self._manner = _TAKE_TURNS
            time.sleep(pause)
            pause = min(pause * 2 + 0.02, _LONGEST_PAUSE_SECONDS)

    def _has_landed(self) -> bool:
        with self.explaining_errors():
            self._reconnect()
            return self.conn.execute(_LAST_COMMIT, [self._writer]).fetchone() == (self._number,)

    def _give_up(self, error: Unreachable) -> Unreachable:
        if self._number:
            # This process may now hold runs that it won't run, and only their lease's end can free them.
            self.pulse.retire()
        if self._is_commit_unanswered:
            return Unreachable(f"{error} The last change may or may not be recorded: look before you repeat it.")
        return error

    def lock_name(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", (f"jalon {name}",))

    def move_heads(self, appends: Sequence[Append]) -> list[bool]:
        # Read before the epochs are checked: whoever locks a row afterwards finds this owner alive until then.
        sure_until = self.sure_until(owner := self.owner)
        moved = super().move_heads(appends) if len(appends) < _WORTH_AN_ARRAY else self._move_many_heads(appends)
        for append, has_moved in zip(appends, moved, strict=True):
            append.lease.sure_until = sure_until if has_moved and append.lease.owner == owner else 0
        return moved

    def _move_many_heads(self, appends: Sequence[Append]) -> list[bool]:
        moves = []
        for append in appends:
            lease, first, last = append.lease, append.links[0], append.links[-1]
            moves.append((lease.run_id, lease.epoch, first.seq - 1, last.seq, last.hash, last.entry.at))
        columns = {str(place): list(column) for place, column in enumerate(zip(*moves, strict=True))}
        moved = {place for (place,) in self.conn.execute(_MOVE_HEADS, columns).fetchall()}
        return [place in moved for place in range(1, len(appends) + 1)]

    def insert_entries(self, rows: Sequence[EntryRow]) -> None:
        if len(rows) >= _WORTH_AN_ARRAY:
            self.conn.execute(_INSERT_ENTRIES, list(map(list, zip(*rows, strict=True))))
            self._changes += 1
        elif rows:
            values = ", ".join(["(?, ?, convert_from(?, 'UTF8'), ?)"] * len(rows))
            self.execute(f"INSERT INTO entries VALUES {values}", [value for row in rows for value in row])

    @property
    def changes(self) -> int:
        return self._changes

    @property
    def owner(self) -> str | None:
        return self.pulse.owner

    def take_owner(self) -> str:
        return self.pulse.take_owner()

    def living(self, owners: set[str]) -> set[str]:
        others = [owner for owner in owners if owner != self.owner and not self.pulse.has_died_here(owner)]
        leased = {name for (name,) in self.execute(_LIVING, (others,))} if others else set()
        return {owner for owner in owners if owner == self.owner or owner in leased}

    def may_still_run(self, owner: str) -> bool:
        # In this order, since a dead owner's row is deleted before its lock's file.
        if self.pulse.has_died_here(owner):
            return False
        return bool(self.execute("SELECT 1 FROM owners WHERE name = ?", (owner,)).fetchone())

    def sure_until(self, owner: str | None) -> float:
        return self.pulse.sure_until(owner)

    def die(self) -> None:
        self.pulse.close(as_if_killed=True)


def _first_connection(location: Location) -> Connection:
    """A server that says that it is starting is waited for. Any other failure may be a mistake, and is told at once."""
    give_up_at = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return connect(location, lease_seconds())
        except psycopg.OperationalError as error:
            # Its words are all that a failed connection gives.
            if _REFUSAL.search(str(error)):
                raise refused(location, error) from None
            if "the database system is" not in str(error) or time.monotonic() > give_up_at:
                raise
        time.sleep(_LONGEST_PAUSE_SECONDS / 5)


def _storable(values: Values) -> Values:
    """The server refuses a NUL in text, and one bad id must not fail the commit that it shares with other runs."""
    if isinstance(values, Mapping):
        return dict(zip(values, _storable(list(values.values())), strict=True))
    return [without_nul(value) if type(value) is str else value for value in values]
