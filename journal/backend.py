"""The interface that SQLite and PostgreSQL both implement. Everything that differs between the two is behind it.

Queries are written once, in SQLite's dialect, with `?` or `:name` parameters.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, Literal, NamedTuple, Protocol, Self, TypeVar, get_args

import msgspec

from jalon.journal.errors import InvalidJournal, JournalError
from jalon.journal.lease import Append
from jalon.journal.location import Location
from jalon.journal.locks import describe_owner
from jalon.journal.rows import RunRow

# `work` means that a run may be ready, and `letters` that an inbox has a message. Both name NOTIFY channels,
# which workers of earlier releases use too. `served` is `work`, for a listener that takes no batch's offers. `urgent`
# means that a run is ready which should go before others, and `limiters` that a limiter's queue has moved.
Topic = Literal["work", "served", "letters", "urgent", "limiters"]
# The notification that the listeners of each topic hear.
HEARD_AS: Final[dict[Topic, str]] = {topic: "work" if topic == "served" else topic for topic in get_args(Topic)}

# An offer stays open long enough for a worker to start a process for the project.
OFFER_SECONDS: Final = 3.0
T = TypeVar("T")
Values = Sequence[Any] | Mapping[str, Any]
# A run's id, followed by an entry's sequence number, JSON and hash.
EntryRow = tuple[str, int, bytes, bytes]

NO_LIMIT: Final = 2**62
# A wait for a lock or for the server is reported once it has lasted this long.
STALL_SECONDS: Final = 2.0
# The owner recorded for a run that was abandoned with no outcome. This owner always counts as dead.
GONE: Final = "gone"
MOVE_HEAD: Final = "UPDATE runs SET seq = ?, head = ?, updated_at = ? WHERE id = ? AND epoch = ? AND seq = ?"
# Both backends spell these alike.
FLOW_CONTROL_INDEXES: Final = {
    "runs_with_priority": "runs (state, wake_at) WHERE priority <> 0",
    "runs_debounced": "runs (debounce, starts_at) WHERE debounce IS NOT NULL",
    "expiries_by_time": "expiries (until)",
    "expiries_by_bucket": "expiries (bucket, is_pause, until)",
    "lanes_by_turn": "lanes (bucket, priority DESC, turn)",
    "tickets_waiting": "tickets (lane, priority DESC, number) WHERE state = 'waiting'",
    "tickets_by_owner": "tickets (state, owner) WHERE owner IS NOT NULL",
    "tickets_by_origin": "tickets (origin, state) WHERE origin IS NOT NULL",
    "tickets_to_check": "tickets (check_at) WHERE check_at IS NOT NULL",
}


class Offer(NamedTuple):
    """Permission for any worker to run one row of a batch, at least `gap_us` after the previous row started."""

    batch: str
    purpose: str
    gap_us: int


class Coordinator:
    """How processes share a journal's work. The defaults suit one machine, where they race to claim runs.

    Methods that write must be called while `writing`.
    """

    # Whether processes may be on other machines, where an unresponsive one can't be told from a dead one.
    is_distributed = False
    # How long a listener may rely on notifications before it polls anyway.
    poll_seconds = 0.0

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        """Call `callback` on another thread at each notification. Notifications are hints, and may be lost."""

    def announce(self, topic: Literal["work", "urgent", "limiters"]) -> None: ...

    def announce_message(self, owner: str) -> None: ...

    def join_workers(self, kind: str) -> None:
        """Take turns to be on duty with the workers of this kind, which can run the same things."""

    def has_been_on_duty(self) -> bool:
        """Whether this worker has had a turn to look for the runs of dead owners, since it last asked."""
        return True

    def set_inbox_watermark(self, run_id: str, now: int) -> None:
        """Record that the inbox was read up to `now`, so that a slower clock can't date a later answer before that."""

    def inbox_watermark(self, run_ids: Sequence[str]) -> int:
        """Lock these runs, and return the earliest timestamp that an answer to them may have."""
        return 0

    def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        """Reserve up to `most` of these runs, skipping those that another worker is about to claim."""
        return list(rows[:most])

    def count_workers(self) -> int:
        """Count the workers that accept offers."""
        return 0

    def offer(self, run_id: str, offer: Offer) -> None: ...

    def offered_ids(self) -> list[str]:
        return []

    def take_offer(self, run_id: str) -> Offer | None:
        """Remove and return a run's offer. If several workers try, only one gets it."""
        return None

    def withdraw_offers(self, batch: str) -> None: ...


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
    # Append this to a SELECT on `runs` while `writing`, to keep other writers from those runs and their inboxes.
    for_update = ""
    # In place of the system's, for tests.
    clock: Callable[[], int] | None = None
    # Cleared for a transaction that need not wait for the disk. The next one that does wait makes it durable too.
    must_sync = True
    # Once this is set, the connection raises instead of waiting through an outage or for another process's lock.
    fails_fast = False
    # True while such a wait has lasted longer than STALL_SECONDS.
    is_stalled = False
    # Selects a run's entries, newest first, going back at least to the entry before its last summary.
    newest_first = "SELECT CAST(body AS BLOB), hash FROM entries WHERE run_id = :run ORDER BY seq DESC"

    @classmethod
    @abstractmethod
    def exists(cls, location: Location) -> bool: ...

    @classmethod
    @abstractmethod
    def open(cls, location: Location) -> Self: ...

    @abstractmethod
    def another(self, cancelled: threading.Event | None = None) -> Self:
        """Open one more connection with the same owner, which must be closed before this one.

        A connection for maintenance is given `cancelled`, and stops waiting for its server once that is set.
        """

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def execute(self, sql: str, values: Values = (), /) -> Cursor: ...

    @abstractmethod
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None: ...

    def now(self) -> int:
        return self.clock() if self.clock else time.time_ns() // 1000

    def shared_now(self) -> int:
        """Return the time on a clock that all the journal's processes read."""
        return self.now()

    def stream(self, sql: str) -> Iterator[Any]:
        """Iterate over a result that may be too large for memory."""
        return iter(self.execute(sql))

    @abstractmethod
    def explaining_errors(self) -> AbstractContextManager[None]:
        """Turn the driver's errors into JournalErrors."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Open a read transaction, which sees one snapshot and blocks no writer."""

    @abstractmethod
    def writing(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """Open a durable write transaction, in which the driver's errors become JournalErrors.

        With `wait=False`, raise BlockingIOError instead of waiting for another process.
        """

    def roll_back(self) -> None:  # noqa: B027
        """Clean up after an interrupt on the writing thread, which may have left its transaction open."""

    def retry_transaction(self, transaction: Callable[[], object]) -> None:
        """Call `transaction`, again after a lost connection, so that it takes effect exactly once or raises."""
        transaction()

    def run_transaction(self, begin: Callable[[], AbstractContextManager[None]], work: Callable[[], T]) -> T:
        """Return what `work` gives inside `begin()`. It may be retried, so it must change nothing but the journal."""
        results: list[T] = []

        def attempt() -> None:
            with begin():
                results[:] = [work()]

        self.retry_transaction(attempt)
        return results[0]

    @abstractmethod
    def lock_name(self, name: str) -> None:
        """Block any other transaction that locks the same name, until this one ends."""

    @abstractmethod
    def move_heads(self, appends: Sequence[Append]) -> list[bool]:
        """Advance each run's row if its epoch and last entry are as the append expects. Return which ones moved."""

    @abstractmethod
    def insert_entries(self, rows: Sequence[EntryRow]) -> None: ...

    @property
    @abstractmethod
    def changes(self) -> int:
        """A counter that grows whenever this connection changes a row."""

    @property
    @abstractmethod
    def owner(self) -> str | None:
        """The name under which this process owns runs, once it has taken one."""

    @abstractmethod
    def take_owner(self) -> str:
        """Return this process's owner name, which counts as alive from now on. Call it while `writing`."""

    @abstractmethod
    def living(self, owners: set[str]) -> set[str]: ...

    def may_still_run(self, owner: str) -> bool:
        """Whether an owner that doesn't count as alive is only unresponsive, and so might still be running steps."""
        return False

    def valid_until(self, owner: str | None) -> float:
        """Return the `uptime` until which no other process can conclude that this owner of ours is dead."""
        return math.inf

    @abstractmethod
    def die(self) -> None:
        """Simulate a killed process: give up the owner's name, and clean nothing up."""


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


def still_in_use(location: Location, owners: set[str]) -> JournalError:
    return JournalError(
        f"The journal {location} must be upgraded to this Jalon's format, but an older Jalon still has runs live in "
        f"it: {', '.join(sorted(map(describe_owner, owners)))}. It was left as it is. Let those runs end or park, or "
        "send SIGTERM to drain them, then try again."
    )


def id_list(ids: Sequence[str]) -> str:
    """Pack any number of ids into one parameter, for `IN (SELECT value FROM json_each(?))`."""
    return msgspec.json.encode([without_nul(id) for id in ids]).decode()


def without_nul(text: str) -> str:
    """Replace each NUL character, which PostgreSQL can't store in text."""
    return text.replace("\0", "\ufffd")


def select(db: Executor, sql: str, values: Values = ()) -> list[dict[str, Any]]:
    cursor = db.execute(sql, values)
    columns = [column[0] for column in cursor.description]
    return [dict(zip(columns, row, strict=True)) for row in cursor]
