"""Working through a file's rows, so many at a time and no faster than the rate."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Final

import msgspec

from jalon.common.times import SECOND
from jalon.journal.format.entries import ProgressReported
from jalon.journal.queries import ready
from jalon.journal.rows import RunRow
from jalon.journal.store.writer import defer_interrupt
from jalon.statemachine.batches import output
from jalon.statemachine.batches.plan import Item, Plan
from jalon.statemachine.batches.roster import Entrant, Roster, Tally
from jalon.statemachine.batches.rows import Licence, Rows
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.engine import control
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.state.decisions import Purpose
from jalon.statemachine.core.views.run import RunSummary

POLL_SECONDS: Final = 0.25
_SLOWEST_REPORT_SECONDS: Final = 5.0
# Another process's entry is timed before its commit, so a look for changes goes back a little.
_OVERLAP_US: Final = 2 * SECOND

Turn = tuple[Entrant, Item | None, Purpose]


class Sweeper:
    """Lives as long as one process holds the pass."""

    def __init__(self, run: Execution, spec: PassSpec, plan: Plan, roster: Roster) -> None:
        self._run = run
        self._host = run.host
        self._spec = spec
        self._plan = plan
        self._roster = roster
        self._rows = Rows(run, spec, roster)
        self._flying: dict[str, asyncio.Task[None]] = {}
        # Rows last seen at work in other processes, by id. Those that are `True` take a seat.
        self._elsewhere: dict[str, bool] = {}
        self._woken: dict[str, Entrant] = {}
        self._interrupted: list[str] = []
        self._suspects: dict[str, Entrant] = {}
        self._changed = asyncio.Event()
        self._crash: BaseException | None = None
        self._has_swept = False
        self._ran = self._failures = self._next_start = 0
        self._since = self._looked_at = run.clock.now()
        self._reported: dict[str, int] = {}

    @property
    def has_given_up(self) -> bool:
        return self._spec.max_failures is not None and self._failures >= self._spec.max_failures

    async def has_news(self) -> bool:
        await self._look(for_changes=True)
        return bool(self._woken or self._interrupted or self._suspects) or self._roster.counts != self._reported

    async def sweep(self, licence: Licence) -> Tally:
        """Return once every row has ended or waits. Being cancelled stops the rows in flight."""
        watching = asyncio.create_task(self._watch())
        try:
            await self._rows.offers.begin()
            await self._look(for_changes=False)
            await self._admit(self._turns(licence))
        finally:
            watching.cancel()
            await self._land()
            tally = self._report(self._roster.tally())
            if self._spec.out and not self._run.crash:
                await self._host.read(lambda reader: output.write(reader, self._spec, self._plan, self._roster))
        return tally

    def _turns(self, licence: Licence) -> Iterator[Turn]:
        """The first sweep goes through the file. All its rows are counted as pending before any starts."""
        due: dict[str, Purpose] = {}
        for entrant in () if self._has_swept else self._roster.entrants.values():
            if entrant.rows and (purpose := self._rows.purpose(entrant, licence)):
                due[entrant.key] = purpose
                self._woken.pop(entrant.key, None)
                self._roster.move(entrant, "pending", entrant.reason, entrant.error)
        self._interrupted = [id for id in self._interrupted if (e := self._roster.find(id)) and e.key not in due]
        self._has_swept = True
        self._report()
        items = (item for item in self._plan if item.key in due) if due else ()
        return ((self._roster.entrants[item.key], item, due.pop(item.key)) for item in items)

    async def _admit(self, turns: Iterator[Turn]) -> None:
        coming = next(turns, None)
        while not (self._host.is_draining or self.has_given_up or self._crash or self._run.crash):
            self._changed.clear()
            if self._run.lease.may_have_lapsed:
                # The pass may have been stopped or taken over while this process was frozen.
                await self._host.owners[self._run.id].confirm()
            elif self._interrupted:
                await self._triage(self._interrupted[0])
            elif self._suspects and not self._flying:
                await self._try_alone(self._suspects.pop(next(iter(self._suspects))))
            elif len(self._flying) + sum(self._elsewhere.values()) >= self._spec.concurrency:
                await self._changed.wait()
            elif (self._woken or coming) and (early_us := self._until_next_start()) > 0:
                await self._pause(early_us)
            elif self._woken:
                self._start(self._woken.pop(next(iter(self._woken))), None, "recover")
            elif coming:
                self._start(*coming)
                coming = next(turns, None)
            elif self._flying:
                await self._changed.wait()
            else:
                await self._look(for_changes=True)
                if not (self._woken or self._interrupted):
                    return
        await asyncio.gather(*map(asyncio.shield, self._flying.values()))
        if self._crash:
            raise self._crash

    def _until_next_start(self) -> int:
        now = self._run.clock.now()
        # Never more than one gap away, even if the clock has been set back.
        self._next_start = min(self._next_start, now + self._spec.gap_us)
        return self._next_start - now

    async def _pause(self, duration_us: int) -> None:
        timer = self._run.clock.call_at(self._run.clock.now() + duration_us, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def _start(self, entrant: Entrant, item: Item | None, purpose: Purpose, *, alone: bool = False) -> None:
        if gap_us := self._spec.gap_us:
            # A timer that fires a little late must not slow the rate, nor a pause be made up for by a burst.
            self._next_start = max(self._next_start, self._run.clock.now() - min(gap_us, SECOND // 100)) + gap_us
        self._flying[entrant.key] = asyncio.create_task(self._fly(entrant, item, ClaimOptions(purpose, alone=alone)))

    async def _fly(self, entrant: Entrant, item: Item | None, options: ClaimOptions) -> None:
        try:
            await self._rows.work_on(entrant, item, options)
            self._ran += entrant.rows
            self._failures += entrant.state == "error"
        except BaseException as crash:
            contained = defer_interrupt(crash)
            self._crash = self._crash or contained
        finally:
            del self._flying[entrant.key]
            if entrant.state == "running":
                self._elsewhere[self._roster.run_id(entrant)] = True
            self._changed.set()

    async def _triage(self, run_id: str) -> None:
        """A row that has died twice with no progress runs alone, so that it can be blamed and set aside."""
        deaths = await control.deaths_of(self._host, run_id)
        self._interrupted.remove(run_id)
        if entrant := self._roster.find(run_id):
            (self._suspects if deaths else self._woken)[entrant.key] = entrant

    async def _try_alone(self, entrant: Entrant) -> None:
        self._woken.pop(entrant.key, None)
        self._start(entrant, None, "recover", alone=True)
        await asyncio.shield(self._flying[entrant.key])

    async def _land(self) -> None:
        for key in self._flying:
            if owner := self._host.owners.get(self._roster.run_id(self._roster.entrants[key])):
                self._rows.land(owner)
        while self._flying:
            with suppress(asyncio.CancelledError):
                await asyncio.wait(self._flying.values())

    async def _watch(self) -> None:
        began = reported = time.monotonic()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._look(for_changes=False)
            self._changed.set()
            # Less and less often, so that a pass of many hours adds few entries.
            if (now := time.monotonic()) - reported >= min((now - began) / 200, _SLOWEST_REPORT_SECONDS):
                reported = now
                if self._roster.counts != self._reported:
                    self._report()

    async def _look(self, *, for_changes: bool) -> None:
        """Find the rows that were answered, are due or were interrupted, and what other processes did to any."""
        now = self._run.clock.now()
        self._looked_at = min(self._looked_at, now)
        since = self._looked_at - _OVERLAP_US if for_changes else None
        flying, elsewhere = set(self._flying), list(self._elsewhere)
        await self._rows.offers.look_for_workers()
        rows = await self._host.read(
            lambda reader: [*ready.row_news(reader, self._spec.batch, now, since), *reader.runs_among(elsewhere)]
        )
        for run_id in elsewhere:
            self._elsewhere.pop(run_id, None)
        self._looked_at = now if for_changes else self._looked_at
        for row in rows:
            entrant = self._roster.find(row.id)
            if entrant and entrant.key not in flying and entrant.key not in self._flying:
                self._hear(entrant, row, RunSummary.of(row, now))
                if row.is_owned:
                    self._elsewhere[row.id] = not row.open_requests

    def _hear(self, entrant: Entrant, row: RunRow, summary: RunSummary) -> None:
        is_settled = entrant.state in ("done", "error") and row.state not in ("done", "error")
        if is_settled or (entrant.state == "pending" and row.state != "pending" and self._has_swept):
            return
        if summary.reason == "interrupted":
            if row.id not in self._interrupted and entrant.key not in self._woken and entrant.key not in self._suspects:
                self._interrupted.append(row.id)
        elif summary.is_ready or (row.owner and not row.is_owned):
            self._woken[entrant.key] = entrant
        else:
            self._roster.move(entrant, summary.state, summary.reason, summary.error)

    def _report(self, tally: Tally | None = None) -> Tally:
        tally = tally or Tally(dict(self._roster.counts))
        tally.ran, tally.since = self._ran, self._since
        self._reported = tally.counts
        self._run.append(ProgressReported(msgspec.Raw(msgspec.json.encode(tally))))
        return tally
