"""Group commit: all that the runs of one event loop have queued goes to disk in a single transaction."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Final, TypeVar

from jalon.journal.entries import Entry
from jalon.journal.errors import JalonError, taken_over
from jalon.journal.rows import Append, Lease

if TYPE_CHECKING:
    from jalon.journal.store import Store

T = TypeVar("T")
_Job = tuple[Callable[["Store"], Any], "asyncio.Future[Any]"]

# Entries that nobody awaits stay this long, to share the commit of whatever comes next.
_LINGER_SECONDS: Final = 0.002
# A commit may hold up the event loop only while commits are at least this quick.
_INLINE_SECONDS: Final = 0.002


class _Batch:
    def __init__(self) -> None:
        self.leases: dict[Lease, None] = {}
        self.jobs: list[_Job] = []
        self.waiters: list[asyncio.Future[None]] = []
        self.appends: list[Append] = []
        self.lapsed: list[Lease] = []
        self.results: list[tuple[Any, Exception | None]] = []
        self.error: Exception | None = None


class Writer:
    def __init__(self, store: "Store") -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="jalon-writer")
        self._next = _Batch()
        self._committing: _Batch | None = None
        self._scheduled = False
        self._linger: asyncio.TimerHandle | None = None
        self._disk_is_quick = True
        self._on_loss: dict[Lease, Callable[[Exception], None]] = {}

    def hold(self, lease: Lease, on_loss: Callable[[Exception], None]) -> None:
        """Accept appends under `lease`. If one fails, `on_loss` is told before any waiter wakes."""
        self._on_loss[lease] = on_loss

    def drop(self, lease: Lease) -> None:
        self._on_loss.pop(lease, None)

    def append(self, lease: Lease, entry: Entry, letter: int | None = None) -> None:
        """Queue an entry. Those queued with no `await` between them are committed together or not at all."""
        if lease not in self._on_loss:
            return
        lease.add(entry, letter)
        self._next.leases[lease] = None
        if self._linger is None:
            self._linger = self._loop.call_later(_LINGER_SECONDS, self._end_linger)

    def flush(self) -> "asyncio.Future[None]":
        """Done once all that was queued so far is on disk, or its lease has been told otherwise."""
        waiter: asyncio.Future[None] = self._loop.create_future()
        self._next.waiters.append(waiter)
        self._schedule()
        return waiter

    def transact(self, job: Callable[["Store"], T]) -> "asyncio.Future[T]":
        """Run `job` in the next commit, after its entries. A job that refuses must do so before it writes.

        If the commit is lost on its way, the job is run again: it must change nothing outside the journal.
        """
        result: asyncio.Future[T] = self._loop.create_future()
        self._next.jobs.append((job, result))
        self._schedule()
        return result

    async def close(self) -> None:
        await self.flush()
        self._thread.shutdown()

    def _end_linger(self) -> None:
        self._linger = None
        if self._next.leases:
            self._schedule()

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            if self._committing is None:
                self._loop.call_soon(self._begin)

    def _begin(self) -> None:
        batch, self._next = self._next, _Batch()
        self._scheduled = False
        self._committing = batch
        if self._linger is not None:
            self._linger.cancel()
            self._linger = None
        batch.appends = [lease.take() for lease in batch.leases]
        if not (batch.appends or batch.jobs):
            self._end()
            return
        # A run that is alone has nothing else to do meanwhile, and is spared two thread switches.
        is_alone = len(self._on_loss) == 1 and not batch.jobs
        if is_alone and self._disk_is_quick and self._commit(batch, wait=False):
            self._end()
        else:
            self._thread.submit(self._commit_in_thread, batch)

    def _commit_in_thread(self, batch: _Batch) -> None:
        self._commit(batch, wait=True)
        self._loop.call_soon_threadsafe(self._end)

    def _commit(self, batch: _Batch, *, wait: bool) -> bool:
        def work() -> None:
            batch.lapsed = self._store.append(batch.appends)
            batch.results = [self._run_job(job) for job, _ in batch.jobs]

        started = time.monotonic()
        try:
            self._store.commit(work, wait=wait)
        except BlockingIOError:
            return False
        except Exception as error:
            batch.error = error
        self._disk_is_quick = time.monotonic() - started < _INLINE_SECONDS
        return True

    def _run_job(self, job: Callable[["Store"], Any]) -> tuple[Any, Exception | None]:
        try:
            return job(self._store), None
        except JalonError as refusal:
            return None, refusal

    def _end(self) -> None:
        batch, self._committing = self._committing, None
        assert batch is not None
        for lease in batch.leases if batch.error else batch.lapsed:
            if on_loss := self._on_loss.pop(lease, None):
                on_loss(batch.error or taken_over(lease.run_id))
        for waiter in batch.waiters:
            if not waiter.done():
                waiter.set_result(None)
        for index, (_, future) in enumerate(batch.jobs):
            value, error = (None, batch.error) if batch.error else batch.results[index]
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(value)
        if self._scheduled:
            self._loop.call_soon(self._begin)
