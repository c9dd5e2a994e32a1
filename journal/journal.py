"""An open journal, as an event loop uses it: there is one writer, and reads never wait for it."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from jalon.common.futures import shield
from jalon.common.wording import missing_extra
from jalon.journal.backend import Database, Topic
from jalon.journal.errors import InvalidJournal, JournalError, NoThread
from jalon.journal.location import Location
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.store.writer import CLOSED, Writer
from jalon.journal.threads import ThreadPool, in_own_thread

if TYPE_CHECKING:
    from jalon.journal.maintenance.base import Maintenance

T = TypeVar("T")


class Journal:
    def __init__(self, store: Store, reader: Reader) -> None:
        self.location = store.location
        # The journal's files on this machine are named after this path.
        self.path = store.location.path
        self.is_distributed = store.coordinator.is_distributed
        self.writer = Writer(store)
        self._store = store
        self._reader = reader
        self._reading = ThreadPool(1, "jalon-reader")
        self._reads_on_loop = False
        self._closing: futures.Future[None] | None = None
        self._notifications: dict[Topic, asyncio.Event] = {}

    @classmethod
    async def open(cls, location: Location) -> Self:
        connections = await in_own_thread("jalon-open", lambda: _connect(location), _disconnect)
        journal = cls(*connections)
        # Both threads start now, so that no commit can fail later for lack of a thread.
        if not (journal.writer.thread.ensure_idle() and journal._reading.ensure_idle()):
            journal.writer.thread.shutdown()
            _disconnect(connections)
            raise NoThread
        return journal

    @property
    def owner(self) -> str | None:
        """The name under which this process owns runs, or None until it has claimed one."""
        return self._store.db.owner

    async def read(self, query: Callable[[Reader], T]) -> T:
        if self._reads_on_loop and not self._closing:
            return self._reader.at_one_instant(query)
        return await asyncio.wrap_future(self.start_reading(query))

    def read_on_loop(self) -> None:
        """Spare each read two thread switches. It is for a loop that runs no workflow and none of the user's code.

        A read from a server may stall, so that stays on its thread.
        """
        self._reads_on_loop = not self.is_distributed

    def start_reading(self, query: Callable[[Reader], T]) -> futures.Future[T]:
        """Like `read`, but it can be called from any thread."""
        if self._closing:
            raise JournalError(CLOSED)
        return self._reading.submit(self._reader.at_one_instant, query)

    @property
    def is_stalled(self) -> bool:
        """Whether the journal has been waiting a long time for another process's lock, or for its server."""
        return self._store.db.is_stalled or self._reader.db.is_stalled

    def keep_endings(self, when: Callable[[], bool]) -> None:
        """Have each run's end listed until it is announced, if `when()` is true then. Any thread may call that."""
        self._store.keeps_endings = when

    def use_clock(self, now: Callable[[], int]) -> None:
        """Replace the system's clock and the server's, for a test."""
        self._store.db.clock = self._reader.db.clock = now

    def fail_fast(self) -> None:
        """From now on, raise an error instead of staying stalled."""
        self._store.db.fails_fast = self._reader.db.fails_fast = True

    async def maintain(self, work: Callable[["Maintenance"], T]) -> T:
        """Do long work on a thread and a connection of its own, so that no live run waits behind it.

        If this is cancelled, the work ends before its next transaction.
        """
        cancelled, db = threading.Event(), self._store.db

        def run() -> T:
            with db.explaining_errors(), closing(_open_maintenance(db, cancelled)) as maintenance:
                maintenance.db.clock = db.clock
                return work(maintenance)

        try:
            return await in_own_thread("jalon-maintenance", run)
        finally:
            cancelled.set()

    def notification(self, topic: Topic) -> asyncio.Event:
        """Return an event that is set whenever another process announces something on this topic."""
        if topic not in self._notifications:
            self.listen(topic, (event := asyncio.Event()).set)
            self._notifications[topic] = event
        return self._notifications[topic]

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        """Call `callback` on this event loop at each notification. A topic has one listener."""
        loop = asyncio.get_running_loop()

        def notify() -> None:
            # The loop may have closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(callback)

        self._store.coordinator.listen(topic, notify)

    async def await_notification(self, topic: Topic, poll_seconds: float) -> None:
        """Wait for a notification or `poll_seconds`. A backend that sends notifications may poll less often."""
        notification = self.notification(topic)
        timer = asyncio.get_running_loop().call_later(
            max(poll_seconds, self._store.coordinator.poll_seconds), notification.set
        )
        try:
            await notification.wait()
        finally:
            timer.cancel()
        notification.clear()

    def wake_listeners(self) -> None:
        """Make every `await_notification` return now."""
        for notification in self._notifications.values():
            notification.set()

    def join_workers(self, kind: str) -> None:
        """Take turns to be on duty with the workers of this kind. Call it before listening for work."""
        self._store.coordinator.join_workers(kind)

    def has_been_on_duty(self) -> bool:
        return self._store.coordinator.has_been_on_duty()

    async def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        """Choose up to `most` of these runs to claim, skipping those that another worker is about to claim."""
        if not self.is_distributed:
            return self._store.coordinator.pick(rows, most)
        return await self.writer.transact(lambda store: store.coordinator.pick(rows, most))

    async def close(self, outlasting: Sequence[futures.Future[Any]] = ()) -> None:
        """Commit what is queued and disconnect. The owner stays alive until the work in `outlasting` has ended."""
        try:
            await self.writer.close()
        finally:
            closing = self.start_closing(outlasting)
        if not outlasting:
            await shield(asyncio.wrap_future(closing))

    def start_closing(self, outlasting: Sequence[futures.Future[Any]]) -> futures.Future[None]:
        """Close without an event loop. Each connection is closed by its own thread, which may still be using it."""
        if self._closing is None:
            self.writer.is_closed = self._reader.db.fails_fast = True
            first = [self._reading.submit(self._reader.db.close), *outlasting]

            def close() -> None:
                futures.wait(first)
                self._store.db.close()

            self._closing = self.writer.thread.submit(close)
            for thread in (self._reading, self.writer.thread):
                thread.shutdown(wait=False)
        return self._closing


def journal_exists(location: Location) -> bool:
    """Whether there is a journal to open. Asking creates nothing."""
    return _backend_of(location).exists(location)


def open_database(location: Location) -> Database:
    """Connect to a journal, creating or migrating it if necessary."""
    return _backend_of(location).open(location)


def _backend_of(location: Location) -> type[Database]:
    # The backends are imported on first use, since either driver would double the time that `import jalon` takes.
    if not location.url:
        from jalon.journal.sqlite.database import SqliteDatabase

        return SqliteDatabase
    try:
        from jalon.journal.postgres.database import PostgresDatabase
    except ImportError as error:
        raise InvalidJournal(missing_extra("A journal on PostgreSQL", "postgres", error)) from None
    return PostgresDatabase


def _open_maintenance(db: Database, cancelled: threading.Event) -> "Maintenance":
    if db.location.url:
        from jalon.journal.maintenance.postgres import PostgresMaintenance

        return PostgresMaintenance(db.another(cancelled), cancelled)
    from jalon.journal.maintenance.sqlite import SqliteMaintenance

    return SqliteMaintenance(db.another(cancelled), cancelled)


def _connect(location: Location) -> tuple[Store, Reader]:
    db = open_database(location)
    try:
        return Store(db), Reader(db.another())
    except BaseException:
        db.close()
        raise


def _disconnect(connections: tuple[Store, Reader]) -> None:
    for each in reversed(connections):
        each.db.close()
