"""An open journal, as an event loop uses it: one writer, and reads that never wait for it."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Self, TypeVar

from jalon.journal.fleet import Topic
from jalon.journal.location import Location
from jalon.journal.pruned import PrunedRun
from jalon.journal.reader import Reader
from jalon.journal.rows import RunRow
from jalon.journal.store import Store
from jalon.journal.writer import Writer

if TYPE_CHECKING:
    from jalon.journal.keeper import Keeper

T = TypeVar("T")


class Journal:
    def __init__(self, store: Store, reader: Reader) -> None:
        self.location = store.location
        # What the journal's files on this machine are named after.
        self.path = store.location.path
        self.is_spread = store.fleet.is_spread
        self.writer = Writer(store)
        self._store = store
        self._reader = reader
        self._reading = ThreadPoolExecutor(1, thread_name_prefix="jalon-reader")
        self._news: dict[Topic, asyncio.Event] = {}

    @classmethod
    async def open(cls, location: Location) -> Self:
        return cls(*await asyncio.to_thread(_connect, location))

    @property
    def owner(self) -> str | None:
        """The name under which this journal's runs are owned, once it has claimed one."""
        return self._store.db.owner

    async def read(self, query: Callable[[Reader], T]) -> T:
        return await asyncio.wrap_future(self._reading.submit(self._reader.at_one_instant, query))

    async def keep(self, work: Callable[["Keeper"], T]) -> T:
        """Do long work on a thread and a connection of its own, so that no live run waits behind it.

        If this is cancelled, the work ends before its next transaction.
        """
        given_up, db = threading.Event(), self._store.db

        def run() -> T:
            with db.explaining_errors(), closing(db.keeper(given_up)) as keeper:
                return work(keeper)

        try:
            return await asyncio.to_thread(run)
        finally:
            given_up.set()

    async def pruned_run(self, run_id: str) -> PrunedRun | None:
        return await self.read(lambda reader: reader.pruned_run(run_id))

    def news(self, topic: Topic) -> asyncio.Event:
        """Set when another process has announced something."""
        if topic not in self._news:
            event, loop = asyncio.Event(), asyncio.get_running_loop()

            def hear() -> None:
                # The loop may have closed.
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(event.set)

            self._store.fleet.listen(topic, hear)
            self._news[topic] = event
        return self._news[topic]

    async def await_news(self, topic: Topic, poll_seconds: float) -> None:
        """Return when it is time to look again: after `poll_seconds`, or later if this store announces its news."""
        news = self.news(topic)
        timer = asyncio.get_running_loop().call_later(max(poll_seconds, self._store.fleet.poll_seconds), news.set)
        try:
            await news.wait()
        finally:
            timer.cancel()
        news.clear()

    def stir(self) -> None:
        """End every wait for news."""
        for news in self._news.values():
            news.set()

    async def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        """The first few of these for a worker to claim: where workers are many, those that no other is about to."""
        if not self.is_spread:
            return self._store.fleet.pick(rows, most)
        return await self.writer.transact(lambda store: store.fleet.pick(rows, most))

    async def close(self) -> None:
        await self.writer.close()
        self._reader.db.is_hurried = True
        self._reading.shutdown()
        self._reader.db.close()
        self._store.db.close()


def _connect(location: Location) -> tuple[Store, Reader]:
    db = location.open()
    try:
        return Store(db), Reader(db.another())
    except BaseException:
        db.close()
        raise
