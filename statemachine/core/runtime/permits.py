"""One engine's side of the journal's limiters: it asks for permits, gives them back, and hears when they come."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Final

from jalon.common.futures import shield
from jalon.common.times import SECOND
from jalon.journal.errors import JournalError
from jalon.journal.journal import Journal
from jalon.journal.limiters.queue import Queue
from jalon.journal.limiters.records import BATCH_PREFIX, Settings, Ticket
from jalon.journal.queries import limiters
from jalon.journal.queries.limiters import Outlook
from jalon.statemachine.core.clock import Clock, Timer
from jalon.statemachine.core.runtime.permit_batch import Batch, Declaration, Outcome, Permit, apply, log_conflict

# No notification comes when a process dies, so that is looked for this often while anyone waits.
_CHECK_SECONDS: Final = 0.25
# A notification may be lost, and so may a ticket, if this process was taken for dead.
_AUDIT_SECONDS: Final = 5.0
# A wait that has lasted this long is taken to be a long one.
PATIENCE_US: Final = 60 * SECOND
# An attempt that ends sooner reports its start together with its end.
_REPORT_SECONDS: Final = 0.1
_JUDGED_AT_ONCE: Final = 200


class Permits:
    # A dead process's permits come back only after this long, since a server may still be working on its requests.
    grace_seconds = 0.25

    def __init__(self, journal: Journal, clock: Clock, near_us: Callable[[], int]) -> None:
        self._journal = journal
        self._clock = clock
        self._near_us = near_us
        self._loop = asyncio.get_running_loop()
        self._serials = itertools.count(1)
        self._declared: dict[str, Settings] = {}
        self._next: Batch | None = None
        self._in_flight: set[asyncio.Future[Outcome]] = set()
        # The queued ones by their serial, and those of them whose wait is not known to be long, oldest first.
        self._waiting: dict[int, Permit] = {}
        self._short: OrderedDict[int, Permit] = OrderedDict()
        self._dead_since: dict[str, float] = {}
        self._changed = asyncio.Event()
        self._listeners: list[Callable[[], object]] = []
        self._watcher: asyncio.Task[None] | None = None
        journal.writer.on_limiter_news = self._changed.set

    def declare(self, declarations: Iterable[Declaration]) -> None:
        for each in declarations:
            if self._declared.get(each.settings.name) != each.settings:
                self._batch().declarations[each.settings.name] = each

    def take_over(self, holder: str, limiters: Iterable[Settings]) -> None:
        """For limiters that have one user at a time: drop the last one's tickets, and replace its settings."""
        self._batch().changes.append(lambda queue: queue.drop_all(holder))
        self._batch().declarations |= {each.name: Declaration(each, time.monotonic()) for each in limiters}

    def request(self, ticket: Ticket, *, gives_way: bool, has_rate: bool, proxies: Sequence[Ticket] = ()) -> Permit:
        """Whoever calls this must call `release` or `park` in the end, unless a workflow has begun on the permit."""
        ticket.serial = next(self._serials)
        permit, batch = Permit(ticket, self._loop.create_future(), gives_way, has_rate), self._batch()
        batch.requests.append(permit)
        batch.proxies += proxies
        return permit

    def begin(self, permit: Permit, period_us: int | None) -> None:
        """The work starts now. `period_us` is the shortest of its rates'. It is None for a workflow."""

        def report(queue: Queue, ticket: Ticket) -> None:
            queue.begin(ticket, permit.begun_at, 0 if period_us is None else None)
            queue.save(ticket)

        if permit.begun_at is not None:
            return
        permit.begun_at = self._clock.now()
        if period_us is None:
            self._change(permit, report)
        else:
            seconds = min(period_us / 2 / SECOND or _REPORT_SECONDS, _REPORT_SECONDS)
            permit.report = self._loop.call_later(seconds, self._change, permit, report)

    def pause(self, permit: Permit, duration_us: int) -> None:
        self._batch().changes.append(lambda queue: queue.pause(permit.ticket.lane, duration_us))

    def release(self, permit: Permit) -> None:
        self._release(permit, max(self._clock.now() - (permit.begun_at or 0), 0))

    def use_up(self, permit: Permit, begun_at: int) -> None:
        """Count a start that takes no time, and so stays in its rate's window no longer than the period."""
        permit.begun_at = begun_at
        self._release(permit, 0)

    def _release(self, permit: Permit, lasted_us: int) -> None:
        def release(queue: Queue, ticket: Ticket) -> None:
            queue.begin(ticket, permit.begun_at, lasted_us)
            queue.drop(ticket)

        self._forget(permit)
        self._change(permit, release)
        self._batch().has_release = True

    def park(self, permit: Permit, origin: str) -> None:
        self._forget(permit)
        self._change(permit, lambda queue, ticket: queue.park(ticket, origin))

    def _forget(self, permit: Permit) -> None:
        self._stop_waiting(permit.ticket.serial)
        permit.answered.cancel()
        permit.is_over = True
        if permit.report:
            permit.report.cancel()

    def _stop_waiting(self, serial: int) -> Permit | None:
        self._short.pop(serial, None)
        return self._waiting.pop(serial, None)

    def _change(self, permit: Permit, change: Callable[[Queue, Ticket], None]) -> None:
        ours = permit.ticket

        def if_still_ours(queue: Queue) -> None:
            found = queue.find(ours.run_id, ours.place)
            if found and (found.owner, found.serial) == (ours.owner, ours.serial):
                change(queue, found)

        self._batch().changes.append(if_still_ours)

    def _batch(self) -> Batch:
        if self._next is None:
            self._next = Batch()
            self._loop.call_soon(self._flush_if_idle, context=Context())
        return self._next

    def _flush_if_idle(self) -> None:
        if not self._in_flight:
            self.flush()

    def flush(self) -> None:
        """Hand all that is due to the writer, ahead of any job that follows."""
        batch, self._next = self._next, None
        if batch is None:
            return
        batch.requests = [permit for permit in batch.requests if not permit.is_over]
        # A server that restarts may lose a commit that it didn't sync. After a request, the intent's commit follows.
        must_sync = self._journal.is_distributed and batch.has_release and not batch.requests
        is_brief = len(batch.requests) + len(batch.changes) <= 2 and not batch.proxies
        near_us = self._near_us()
        outcome = self._journal.writer.transact(
            lambda store: apply(store, batch, near_us), is_brief=is_brief, must_sync=must_sync
        )
        self._in_flight.add(outcome)
        outcome.add_done_callback(lambda _: self._end(batch, outcome), context=Context())

    def _end(self, batch: Batch, committed: "asyncio.Future[Outcome]") -> None:
        self._in_flight.discard(committed)
        if error := committed.exception():
            for permit in (permit for permit in batch.requests if not permit.answered.done()):
                permit.answered.set_exception(error)
            # Or these permits would be held for as long as this process lives.
            if batch.changes and not self._journal.writer.is_closed:
                self._loop.call_later(_CHECK_SECONDS, lambda: self._batch().changes.extend(batch.changes))
        else:
            self._take(batch, committed.result())
        self._flush_if_idle()

    def _take(self, batch: Batch, outcome: Outcome) -> None:
        for (ours, _), (old, present) in zip(batch.declarations.values(), outcome.settings, strict=True):
            if not ours.name.startswith(BATCH_PREFIX):
                self._declared[ours.name] = ours
                log_conflict(ours, old, present)
        now = self._clock.now()
        for permit in (permit for permit in batch.requests if not permit.answered.done()):
            serial, permit.queued_at = permit.ticket.serial, now
            self._waiting[serial], permit.is_long = permit, serial in outcome.long
            if not permit.is_long:
                self._short[serial] = permit
            permit.answered.set_result(None)
        self._grant(it.serial for it in (*outcome.held, *outcome.served) if it.owner == self._journal.owner)
        if self._waiting and batch.requests:
            self._watch()

    def _grant(self, serials: Iterable[int]) -> None:
        for permit in filter(None, map(self._stop_waiting, serials)):
            permit.is_held = True
            permit.on_change()

    @contextmanager
    def watched(self, listener: Callable[[], object]) -> Iterator[None]:
        """For a dispatcher: serve parked waiters as time passes, and call `listener` when a run should go first."""
        self._listeners.append(listener)
        try:
            self._journal.listen("urgent", self._on_urgent)
            self._watch()
            yield
        finally:
            self._listeners.remove(listener)

    def _on_urgent(self) -> None:
        for listener in self._listeners:
            listener()

    def _watch(self) -> None:
        self._changed.set()
        if self._watcher is None:
            self._journal.listen("limiters", self._changed.set)
        if self._watcher is None or self._watcher.done():
            self._watcher = self._loop.create_task(self._keep_watching(), context=Context())

    async def _keep_watching(self) -> None:
        """One task does this for all of an engine's waiters."""
        audited_at = self._loop.time()
        while self._waiting or self._listeners:
            self._changed.clear()
            seen = Outlook(has_waiters=True)
            # A journal that can't be used will soon fail its runs' own writes.
            with suppress(JournalError):
                seen = await self._serve_due()
                if self._waiting and self._loop.time() > audited_at + _AUDIT_SECONDS:
                    await self._audit()
                    audited_at = self._loop.time()
            seconds = _CHECK_SECONDS if seen.has_waiters else _AUDIT_SECONDS
            timers: list[Timer] = [self._loop.call_later(seconds, self._changed.set)]
            if seen.next_in_us is not None and (self._waiting or self._listeners):
                timers.append(self._clock.call_at(self._clock.now() + seen.next_in_us, self._changed.set))
            try:
                await self._changed.wait()
            finally:
                for timer in timers:
                    timer.cancel()

    async def catch_up(self) -> Outlook:
        """Serve the waiters whose turn has come with time or by a process's death, and return how things then stand."""
        if (seen := await self._serve_due()).dead_holders:
            await asyncio.sleep(self.grace_seconds)
            return await self._serve_due()
        return seen

    async def _serve_due(self) -> Outlook:
        seen = await self._look()
        now = self._loop.time()
        self._dead_since = {owner: self._dead_since.get(owner, now) for owner in seen.dead_holders}
        dead = [owner for owner, since in self._dead_since.items() if now >= since + self.grace_seconds]
        if not dead and (seen.next_in_us is None or seen.next_in_us > 0):
            return seen
        self._batch().changes.append(lambda queue: list(map(queue.forget_owner, dead)))
        self._batch().changes.append(Queue.check_grants)
        await self.settle()
        return await self._look()

    async def _look(self) -> Outlook:
        owner = self._journal.owner if self._waiting else None
        # Only those that were queued before the read can be judged by it. Any more are judged as these make room.
        judged = list(itertools.islice(self._short.values(), _JUDGED_AT_ONCE))
        seen = await self._journal.read(lambda reader: limiters.outlook(reader, owner))
        self._grant(seen.held)
        too_old, near_us = self._clock.now() - PATIENCE_US, self._near_us()
        for permit in judged:
            is_moving = seen.is_moving(near_us, permit.ticket.lane, has_rate=permit.has_rate)
            is_long = permit.queued_at <= too_old or not is_moving
            if is_long and self._short.pop(permit.ticket.serial, None) is permit:
                permit.is_long = True
                permit.on_change()
                self._changed.set()
        return seen

    async def _audit(self) -> None:
        owner, expected = self._journal.owner, set(self._waiting)
        known = await self._journal.read(lambda reader: limiters.serials_of(reader, owner))
        if lost := [self._waiting[serial] for serial in sorted(expected - known) if serial in self._waiting]:
            self._batch().requests += lost

    async def settle(self) -> None:
        """Wait until all that is due has been committed. Raises if that fails."""
        self.flush()
        for committing in list(self._in_flight):
            await shield(committing)

    def close(self) -> None:
        self.flush()
        if self._watcher:
            self._watcher.cancel()
