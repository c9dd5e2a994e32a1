"""Group commit: all that the runs of one event loop have queued goes to disk in a single transaction."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, Final, NoReturn, TypeVar

from msgspec import Struct

from jalon.journal.errors import JalonError, JournalError, taken_over
from jalon.journal.format.entries import Entry
from jalon.journal.lease import Append, Lease
from jalon.journal.store.store import Store
from jalon.journal.threads import ThreadPool

T = TypeVar("T")
_Job = tuple[Callable[[Store], Any], "asyncio.Future[Any]"]

CLOSED: Final = "The engine has been closed. Use it inside its `async with` block."
# Entries that nobody awaits stay this long, to share the commit of whatever comes next.
_LINGER_SECONDS: Final = 0.002
# They linger again after a commit that leaves them out, since what comes next may be waiting for that one, and while
# embedded code is on its way to its next call.
_MOST_LINGERS: Final = 10
# A commit may hold up the event loop only while commits are at least this quick.
_INLINE_SECONDS: Final = 0.002
# And a run may go from commit to commit for this long before the loop has a turn.
_TURN_SECONDS: Final = 0.005


class CommitGroup(Struct):
    leases: dict[Lease, None] = {}
    jobs: list[_Job] = []
    # Whether it may be committed on the event loop: it has no job, or one brief job.
    is_brief: bool = True
    # False while it has only jobs that need not wait for the disk, and entries that may still linger.
    must_sync: bool = False
    should_linger: bool = False
    lingers_left: int = _MOST_LINGERS
    waiters: "list[asyncio.Future[None]]" = []
    appends: Sequence[Append] = ()
    lapsed: Sequence[Lease] = ()
    results: Sequence[tuple[Any, Exception | None]] = ()
    news: Sequence[tuple[str, int, Entry]] = ()
    has_limiter_news: bool = False
    error: BaseException | None = None


def defer_interrupt(error: BaseException) -> BaseException:
    """Return the error that should end the current work. Ctrl-C or an exit is raised later, by the event loop."""
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        return error
    # No workflow's code can catch it there, and it need not wait for work that it may have left half done.
    asyncio.get_running_loop().call_soon(_raise, error, context=Context())
    return JournalError("The program was interrupted. Nothing recorded is lost: resume the run.")


def _raise(error: BaseException) -> NoReturn:
    raise error


class Writer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self.thread = ThreadPool(1, "jalon-writer")
        self._next = CommitGroup()
        self._committing: CommitGroup | None = None
        self._scheduled = False
        self._is_lingering = False
        self._turn_ends_at = 0.0
        self._disk_is_quick = True
        self.is_closed = False
        # They are told of the `Store.news` of each commit.
        self.news_listeners: list[Callable[[str, int, Entry], object]] = []
        self.on_limiter_news: Callable[[], object] = bool
        self._on_loss: dict[Lease, Callable[[BaseException], None]] = {}

    def hold(self, lease: Lease, on_loss: Callable[[BaseException], None]) -> None:
        """Accept appends under `lease`. If one fails, `on_loss` is told before any waiter wakes."""
        self._on_loss[lease] = on_loss

    def drop(self, lease: Lease) -> None:
        self._on_loss.pop(lease, None)

    def report_loss(self, lease: Lease, error: BaseException) -> None:
        if on_loss := self._on_loss.pop(lease, None):
            on_loss(error)

    def append(self, lease: Lease, entry: Entry, message_number: int | None = None) -> None:
        """Queue an entry. Those queued with no `await` between them are committed together or not at all."""
        if lease not in self._on_loss:
            return
        lease.add(entry, message_number)
        self._next.leases[lease] = None
        if not self._is_lingering:
            self._start_lingering()

    @property
    def has_one_run(self) -> bool:
        return len(self._on_loss) <= 1

    def expect_more(self) -> None:
        """A run's code is at work, and its next intent may soon share the commit of what is queued."""
        self._next.should_linger = True

    def flush_at_once(self) -> bool:
        """Commit now, on the event loop, if no other run could share the commit. Return whether it did."""
        if self._scheduled or self._committing or not self._is_alone() or time.monotonic() > self._turn_ends_at:
            return False
        self._next.must_sync = True
        return self._commit_next()

    def flush(self) -> "asyncio.Future[None]":
        """Done once all that was queued so far is on disk, or the loss of its lease has been reported."""
        waiter: asyncio.Future[None] = self._loop.create_future()
        self._next.waiters.append(waiter)
        self._next.must_sync = True
        self._schedule()
        return waiter

    def transact(
        self, job: Callable[[Store], T], *, is_brief: bool = False, must_sync: bool = True, may_linger: bool = False
    ) -> "asyncio.Future[T]":
        """Run `job` in the next commit, after its entries. A job that refuses must do so before it writes.

        If the commit is lost on its way, the job is run again: it must change nothing outside the journal.
        One that `is_brief` may be run on the event loop. Unless it `must_sync`, it may be committed ahead of the
        entries, with no wait for the disk. One that `may_linger` waits briefly to share the commit of what comes next.
        """
        result: asyncio.Future[T] = self._loop.create_future()
        self._next.is_brief = is_brief and not self._next.jobs
        self._next.jobs.append((job, result))
        self._next.must_sync |= must_sync
        if not may_linger:
            self._schedule()
            return result
        self.expect_more()
        if not self._is_lingering:
            self._start_lingering()
        return result

    async def close(self) -> None:
        """Commit what is queued, without relying on any state that an interrupt may have left half changed."""
        group, self._next = self._next, CommitGroup()
        self.is_closed = group.must_sync = True
        group.appends = list(map(Lease.take, group.leases))
        if group.appends or group.jobs:
            await asyncio.wrap_future(self.thread.submit(self._commit, group, wait=True))
        self._report(group)

    def _start_lingering(self) -> None:
        self._is_lingering = True
        self._linger(self._next)

    def _linger(self, group: CommitGroup) -> None:
        # Never cancelled: a timer for each commit would cost more than a tenth of a step.
        self._loop.call_later(_LINGER_SECONDS, self._end_linger, group)

    def _end_linger(self, group: CommitGroup) -> None:
        if group is self._next:
            if (group.should_linger or (self._committing and not self._committing.must_sync)) and group.lingers_left:
                group.should_linger, group.lingers_left = False, group.lingers_left - 1
                self._linger(group)
                return
            group.must_sync = True
            self._schedule()
        elif self._next.leases or self._next.jobs:
            self._linger(self._next)
            return
        self._is_lingering = False

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            if self._committing is None:
                self._loop.call_soon(self._begin)

    def _is_alone(self) -> bool:
        """A run that is alone has nothing else to do during a commit, and is spared two thread switches."""
        return self._disk_is_quick and self.has_one_run

    def _begin(self) -> None:
        self._scheduled = False
        self._turn_ends_at = time.monotonic() + _TURN_SECONDS
        self._commit_next()

    def _commit_next(self) -> bool:
        """Start to commit what is queued. Return True if that has already ended."""
        group = self._committing = self._take_next()
        try:
            group.appends = list(map(Lease.take, group.leases))
            if self.is_closed:
                group.error = JournalError(CLOSED)
            is_empty = self.is_closed or not (group.appends or group.jobs)
            has_ended = is_empty or (group.is_brief and self._is_alone() and self._commit(group, wait=False))
        except BaseException as interrupt:
            # It may or may not have been committed, so its run ends as in a crash.
            group.error, has_ended = defer_interrupt(interrupt), True
            self._store.db.roll_back()
        if not has_ended:
            self.thread.submit(self._commit_in_thread, group)
            return False
        self._end()
        return True

    def _take_next(self) -> CommitGroup:
        group = self._next
        if group.must_sync:
            self._next = CommitGroup()
            return group
        only_jobs = CommitGroup(jobs=group.jobs, is_brief=group.is_brief)
        group.jobs, group.is_brief, group.should_linger = [], True, bool(group.leases)
        return only_jobs

    def _commit_in_thread(self, group: CommitGroup) -> None:
        self._commit(group, wait=True)
        self._loop.call_soon_threadsafe(self._end)

    def _commit(self, group: CommitGroup, *, wait: bool) -> bool:
        def work() -> None:
            group.news = self._store.news = []
            self._store.limiter_changes, self._store.has_limiter_news = [], False
            if group.appends:
                group.lapsed = self._store.append(group.appends)
            if group.jobs:
                group.results = [self._run_job(job) for job, _ in group.jobs]
            if self._store.limiter_changes:
                self._store.change_limiters()
            group.has_limiter_news = self._store.has_limiter_news

        started, self._store.db.must_sync = time.monotonic(), group.must_sync
        try:
            self._store.db.run_transaction(lambda: self._store.writing(wait=wait), work)
        except BlockingIOError:
            return False
        except Exception as error:
            group.error = error
        if group.must_sync:
            self._disk_is_quick = time.monotonic() - started < _INLINE_SECONDS
        return True

    def _run_job(self, job: Callable[[Store], Any]) -> tuple[Any, Exception | None]:
        try:
            return job(self._store), None
        except JalonError as refusal:
            return None, refusal

    def _end(self) -> None:
        group, self._committing = self._committing, None
        assert group is not None
        self._report(group)
        if self._scheduled:
            self._loop.call_soon(self._begin)

    def _report(self, group: CommitGroup) -> None:
        for lease in group.leases if group.error else group.lapsed:
            self.report_loss(lease, group.error or taken_over(lease.run_id))
        for news in () if group.error or self.is_closed else group.news:
            for listener in self.news_listeners:
                listener(*news)
        if group.has_limiter_news:
            self.on_limiter_news()
        for waiter in group.waiters:
            if not waiter.done():
                waiter.set_result(None)
        for index, (_, future) in enumerate(group.jobs):
            value, error = (None, group.error) if group.error else group.results[index]
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(value)
