"""The store interface: all that differs between SQLite and PostgreSQL. The queries above it are written once.

They are in SQLite's spelling, with `?` or `:name` parameters.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Final, Protocol, Self

import msgspec

from jalon.journal.coordination import Coordinator
from jalon.journal.errors import InvalidJournal
from jalon.journal.lease import Append
from jalon.journal.location import Location

if TYPE_CHECKING:
    from jalon.journal.maintenance.base import Maintenance

Values = Sequence[Any] | Mapping[str, Any]
# A run's id, and an entry's number, JSON and hash.
EntryRow = tuple[str, int, bytes, bytes]

NO_LIMIT: Final = 2**62
# A wait this long for a lock or a server is reported.
STALL_SECONDS: Final = 2.0
# Stands for an owner that gave a run up without recording how it ended. It is never alive.
GONE: Final = "gone"


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    @property
    def description(self) -> Any: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def close(self) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...


class Executor(Protocol):
    def execute(self, sql: str, values: Any = ..., /) -> Cursor: ...


class Database(ABC):
    """One connection to a journal, for one thread at a time."""

    location: Location
    coordinator: Coordinator
    # Ends a SELECT on `runs`, so that while `writing` no other writer changes those runs or their inbox.
    for_update = ""
    # Once set, an outage or another process's lock is no longer waited out.
    fails_fast = False
    # Set while such a wait has lasted STALL_SECONDS.
    is_stalled = False
    # A run's entries, last first, at least as far back as the one before its last summary.
    newest_first = "SELECT seq, CAST(body AS BLOB), hash FROM entries WHERE run_id = :run ORDER BY seq DESC"

    @classmethod
    @abstractmethod
    def exists(cls, location: Location) -> bool: ...

    @classmethod
    @abstractmethod
    def open(cls, location: Location) -> Self: ...

    @abstractmethod
    def another(self) -> Self:
        """A further connection, with the same owner. Close it before this one."""

    @abstractmethod
    def maintenance(self, given_up: threading.Event) -> "Maintenance":
        """On a further connection."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def execute(self, sql: str, values: Values = (), /) -> Cursor: ...

    @abstractmethod
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None: ...

    def stream(self, sql: str) -> Iterator[Any]:
        """Rows that may not all fit in memory."""
        return iter(self.execute(sql))

    @abstractmethod
    def explaining_errors(self) -> AbstractContextManager[None]:
        """Turns the driver's errors into JournalErrors."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """One snapshot, which holds up no writer."""

    @abstractmethod
    def writing(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """One durable transaction, with its errors explained.

        Unless `wait`, raises BlockingIOError rather than depend on another process.
        """

    def roll_back(self) -> None:  # noqa: B027
        """After an interrupt on the thread that was `writing`, which may have left the transaction open."""

    def retry_transaction(self, transaction: Callable[[], object]) -> None:
        """Call what makes one transaction, again if need be, so that it takes effect exactly once or raises."""
        transaction()

    @abstractmethod
    def lock_name(self, name: str) -> None:
        """Until this transaction ends, hold up any other that locks the same name."""

    def move_heads(self, appends: Sequence[Append]) -> list[bool]:
        """Advance each run's row, if it has the lease's epoch and ends just before the append. Says which did."""
        query = "UPDATE runs SET seq = ?, head = ?, updated_at = ? WHERE id = ? AND epoch = ? AND seq = ?"
        moved = []
        for append in appends:
            lease, last = append.lease, append.links[-1]
            values = (last.seq, last.hash, last.entry.at, lease.run_id, lease.epoch, append.links[0].seq - 1)
            moved.append(self.execute(query, values).rowcount > 0)
        return moved

    @abstractmethod
    def insert_entries(self, rows: Sequence[EntryRow]) -> None: ...

    @property
    @abstractmethod
    def changes(self) -> int:
        """Grows whenever this connection changes a row."""

    @property
    @abstractmethod
    def owner(self) -> str | None:
        """The name under which this process owns runs, once it has taken one."""

    @abstractmethod
    def take_owner(self) -> str:
        """Call it while `writing`. The name is alive from then on."""

    @abstractmethod
    def living(self, owners: set[str]) -> set[str]: ...

    def may_still_run(self, owner: str) -> bool:
        """Whether an owner that isn't alive has only fallen silent, and is not known to be dead."""
        return False

    def valid_until(self, owner: str | None) -> float:
        """The `uptime` before which nobody can take this name of ours for dead."""
        return math.inf

    @abstractmethod
    def die(self) -> None:
        """Give up the owner's name as a killed process does, with nothing tidied."""


def damaged(location: Location, detail: str) -> InvalidJournal:
    return InvalidJournal(
        f"The journal {location} is damaged: {detail}. It was left as it is. "
        "Restore it from a backup, or name another with --db."
    )


def too_new(location: Location, version: int, ours: int) -> InvalidJournal:
    return InvalidJournal(
        f"The journal {location} has format version {version}, and this Jalon reads up to version "
        f"{ours}. It was left as it is. Upgrade Jalon to open it."
    )


def id_list(ids: Sequence[str]) -> str:
    """Any number of ids as one parameter, for `IN (SELECT value FROM json_each(?))`."""
    return msgspec.json.encode([without_nul(id) for id in ids]).decode()


def without_nul(text: str) -> str:
    """PostgreSQL's text can't hold one."""
    return text.replace("\0", "\ufffd")


def select(db: Executor, sql: str, values: Values = ()) -> list[dict[str, Any]]:
    cursor = db.execute(sql, values)
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor]
