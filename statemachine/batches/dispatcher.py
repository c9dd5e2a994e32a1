"""Dispatches a file's rows, and keeps track of what other processes do to them."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import msgspec

from jalon.common.times import SECOND
from jalon.journal.queries import ready
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.statemachine.batches import output
from jalon.statemachine.batches.permits import RowPermits
from jalon.statemachine.batches.plan import Item, Plan
from jalon.statemachine.batches.roster import Entrant, Roster, Tally
from jalon.statemachine.batches.rows import GoAhead, Rows
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.frontend import from_nanos, is_lost, is_still_owner, report_progress, run_history, to_nanos
from jalon.statemachine.core.runs import PATIENCE_US, LocalDispatcher, Purpose, RunSummary, current_host

POLL_SECONDS: Final = 0.25
_QUICKEST_POLL_SECONDS: Final = 0.005
_SLOWEST_REPORT_SECONDS: Final = 5.0
# Another process's entry is timed before its commit, so a poll for changes goes back a little.
_OVERLAP_US: Final = 2 * SECOND


class RowDispatcher(LocalDispatcher):
    """It lives as long as one process owns the pass, and knows rows by their keys."""

    def __init__(self, spec: PassSpec, plan: Plan, roster: Roster) -> None:
        super().__init__(current_host())
        self._spec = spec
        self._plan = plan
        self._roster = roster
        self._rows = Rows(spec, roster, self._free_slot)
        self._permits = RowPermits(spec, self.changed.set)
        # The rows that the file has yet to be read for, and those that it has been read for and have not started.
        self._due: Iterator[tuple[Item, Purpose]] = iter(())
        self._read: dict[str, tuple[Item, Purpose]] = {}
        # Rows last seen running in other processes, by id. Those that are `True` take a slot.
        self._elsewhere: dict[str, bool] = {}
        # Rows that are done, and need no slot while that is committed.
        self._finishing: set[str] = set()
        self._has_swept = False
        self._ran = self._failures = 0
        self._expects_permits = False
        self._poll_now = asyncio.Event()
        self._since = self._polled_at = self._ran_at = self.host.now()
        self._reported: dict[str, int] = {}

    @property
    def has_given_up(self) -> bool:
        return self._spec.max_failures is not None and self._failures >= self._spec.max_failures

    @property
    def is_out_of_money(self) -> bool:
        most = run_history().limits.get("max_cost")
        return most is not None and self._roster.cost_nanos >= to_nanos(most)

    async def has_news(self) -> bool:
        await self.host.permits.catch_up()
        await self._poll(for_changes=True)
        return self.has_queued or self._roster.counts != self._reported

    async def sweep(self, go_ahead: GoAhead) -> Tally:
        """Return once every row has ended or waits. Being cancelled stops the rows that are running."""
        watching = asyncio.create_task(self._watch())
        try:
            self._permits.begin()
            await self._rows.offers.begin()
            await self._poll(for_changes=False)
            self._due = self._find_due(go_ahead)
            with self.host.permits.watched(self._poll_now.set):
                await self.dispatch()
        finally:
            watching.cancel()
            self._permits.give_back_spare(0)
            tally = self._report(self._roster.tally())
            if self._spec.out and not is_lost():
                await self.host.read(
                    lambda reader: output.write(reader, self._spec, self._plan, self._roster, self._rows.workflow)
                )
        return tally

    def _find_due(self, go_ahead: GoAhead) -> Iterator[tuple[Item, Purpose]]:
        """Only the first sweep goes through the file. All its rows are counted as pending before any starts."""
        due: dict[str, Purpose] = {}
        for entrant in () if self._has_swept else self._roster.entrants.values():
            if entrant.rows and (purpose := self._rows.purpose(entrant, go_ahead)):
                due[entrant.key] = purpose
                self.discard(entrant.key)
                self._roster.move(entrant, "pending", entrant.reason, entrant.error)
        self._has_swept = True
        self._report()
        return ((item, due.pop(item.key)) for item in (self._plan if due else ()) if item.key in due)

    async def is_stopping(self) -> bool:
        # The pass may have been stopped or taken over while this process was suspended.
        is_over = self.has_given_up or self.is_out_of_money or self.error is not None
        return not await is_still_owner() or self.host.is_draining or is_over

    @property
    def is_finished(self) -> bool:
        return not (self.running or self._expects_permits)

    @property
    def slots_used(self) -> int:
        return len(self.running) - len(self._finishing) + sum(self._elsewhere.values())

    def _free_slot(self, key: str) -> None:
        self._finishing.add(key)
        self.changed.set()

    def has_slot(self) -> bool:
        # A slot is needed only once there is a row for it.
        return not self.has_queued or self._permits.has_slot(self.slots_used)

    def admit(self, key: str) -> bool:
        # A row that was parked at a limiter has started already, and its permit there would be idle.
        return self._roster.entrants[key].is_queued or self._permits.take_start()

    async def count_deaths(self, key: str) -> int:
        return await super().count_deaths(self._roster.run_id(self._roster.entrants[key]))

    async def find_ready(self) -> bool:
        if turn := next(self._due, None):
            self._read[turn[0].key] = turn
            self.add(turn[0].key)
            return True
        self._permits.give_back_spare(self.slots_used)
        if self.running:
            return False
        # Rows that are parked at a limiter are waited for, as a run waits for a timer that is near.
        is_patient = self._roster.queued > 0 and self.host.now() < self._ran_at + PATIENCE_US
        self._expects_permits = is_patient and (await self.host.permits.catch_up()).is_moving(self.host.near_us)
        await self._poll(for_changes=not self._expects_permits)
        return self.has_queued

    async def execute(self, key: str, alone: bool) -> None:
        entrant = self._roster.entrants[key]
        item, purpose = self._read.pop(key, None) or (None, "recover")
        try:
            if not await self._rows.work_on(entrant, item, purpose, alone):
                return
        finally:
            self._finishing.discard(key)
            if entrant.state == "running":
                self._elsewhere[self._roster.run_id(entrant)] = True
        self._ran += entrant.rows * (entrant.state != "waiting")
        self._ran_at = self.host.now()
        self._failures += entrant.state == "error"

    def interrupt(self) -> None:
        for key in self.running:
            self._rows.interrupt(self._roster.run_id(self._roster.entrants[key]))

    async def _watch(self) -> None:
        began = reported = time.monotonic()
        while True:
            await asyncio.sleep(_QUICKEST_POLL_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._poll_now.wait()
            self._poll_now.clear()
            await self._poll(for_changes=False)
            self.changed.set()
            # Reports get rarer, so that a pass of many hours adds few entries.
            now = time.monotonic()
            if now - reported >= min(max((now - began) / 200, POLL_SECONDS), _SLOWEST_REPORT_SECONDS):
                reported = now
                if self._roster.counts != self._reported:
                    self._report()

    async def _poll(self, *, for_changes: bool) -> None:
        """Find the rows that were answered, are due or were interrupted, and what other processes did to any."""
        now = self.host.now()
        self._polled_at = min(self._polled_at, now)
        since = self._polled_at - _OVERLAP_US if for_changes else None
        was_running, elsewhere = set(self.running), list(self._elsewhere)
        await self._rows.offers.look_for_workers()

        def read(reader: Reader) -> list[RunRow]:
            changed = () if since is None else ready.changed_rows(reader, self._spec.batch, since)
            # Nearly all of those are rows that this process has seen to their end.
            unknown = [run_id for run_id in changed if not self._roster.is_done(run_id)]
            return [*ready.row_news(reader, self._spec.batch, now), *reader.runs_among([*unknown, *elsewhere])]

        rows = await self.host.read(read)
        for run_id in elsewhere:
            self._elsewhere.pop(run_id, None)
        self._polled_at = now if for_changes else self._polled_at
        for row in rows:
            entrant = self._roster.find(row.id)
            if entrant:
                self._roster.charge(entrant, row.cost)
            if entrant and entrant.key not in was_running and entrant.key not in self.running:
                self._update(entrant, row, RunSummary.of(row, now))
                if row.is_owned:
                    self._elsewhere[row.id] = not row.open_requests

    def _update(self, entrant: Entrant, row: RunRow, summary: RunSummary) -> None:
        is_settled = entrant.state in ("done", "error") and row.state not in ("done", "error")
        if is_settled or (entrant.state == "pending" and row.state != "pending" and self._has_swept):
            return
        if entrant.is_queued and summary.is_ready and summary.state == "waiting":
            self.add_first(entrant.key)
        elif summary.reason == "interrupted" or summary.is_ready or (row.owner and not row.is_owned):
            self.add(entrant.key, may_have_crashed=summary.reason == "interrupted")
        else:
            self._roster.move(entrant, summary.state, summary.reason, summary.error, is_queued=entrant.is_queued)

    def _report(self, tally: Tally | None = None) -> Tally:
        tally = tally or Tally(dict(self._roster.counts))
        tally.ran, tally.since = self._ran, self._since
        tally.is_one_to_one = self._roster.is_one_to_one
        tally.queued, tally.cost = self._roster.queued, from_nanos(self._roster.cost_nanos)
        self._reported = tally.counts
        report_progress(msgspec.Raw(msgspec.json.encode(tally)))
        return tally
