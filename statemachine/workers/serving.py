"""Runs the ready runs of an engine's served workflows in its own process, and fires their schedules."""

import asyncio
import logging
import math
import random
import time
from typing import Final

import msgspec

from jalon.common.futures import shield
from jalon.journal.errors import JalonError, JournalError
from jalon.journal.format.entries import SERVED
from jalon.journal.queries import ready, served
from jalon.journal.queries.scheduled import SCHEDULE
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine.dispatch import LocalDispatcher
from jalon.statemachine.core.engine.host import POLL_SECONDS, Host
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.served import is_servable
from jalon.statemachine.core.errors import RunOwned, SimulatedCrash
from jalon.statemachine.core.operations.limiter import DECLARED
from jalon.statemachine.core.views.run import history_of
from jalon.statemachine.schedules.status import read_schedule
from jalon.statemachine.workers.pacing import Pacer
from jalon.statemachine.workers.ready_runs import ReadyRuns

_RECOVERY_SECONDS: Final = 1.0
_PAUSE_AFTER_ERROR_SECONDS: Final = 1.0
_SHORT_ENTRIES: Final = 32
# After a burst of looks for work, they are this far apart. A steady flow of runs then shares its commits.
_LOOK_GAP_SECONDS: Final = 0.01
_BURST_SECONDS: Final = 0.2
# A service can't stand still for a suspect, which may have an hour's step. It waits longer after each further death.
_LONE_SECONDS: Final = (2, 8, 32, 128, 512)
_PASS: Final = "batch"
_log: Final = logging.getLogger("jalon")


async def announce(host: Host) -> None:
    """Tell other processes which workflows this one serves, and the settings of the limiters that it has declared."""
    code = host.served.describe()
    host.permits.declare(DECLARED.values())
    await host.permits.settle()
    await host.transact(lambda store: served.record(store, code))


class Server(LocalDispatcher):
    def __init__(self, host: Host, concurrency: int) -> None:
        super().__init__(host, concurrency)
        host.journal.join_workers(repr(sorted((workflow.name, workflow.version) for workflow in host.served)))
        # Not `changed`, which is cleared at each start: a look for work is made only after this has been set.
        self._news = host.journal.notification("served")
        self._must_look = True
        self._names = list(dict.fromkeys(workflow.name for workflow in host.served))
        self._versions = [(workflow.name, workflow.version) for workflow in host.served if workflow.version]
        self._queue = ReadyRuns(host, self._query, self.running.keys, _RECOVERY_SECONDS)
        self._pacer = Pacer(self._versions)
        self._taken: dict[str, RunRow] = {}
        self._next_look = -math.inf
        self._lone_seconds: dict[str, float] = {}
        # The ready runs that are not ours, each with the number of its last entry when it was judged.
        self._foreign: dict[str, int] = {}

    async def serve(self) -> None:
        """Return once the host is draining, and its runs have ended or parked."""
        with self.host.permits.watched(self._queue.read_again):
            while not self.host.is_draining:
                await self.dispatch()

    async def start(self, key: str, *, alone: bool) -> None:
        if alone and self.running and (seconds := self._lone_seconds[key]) > _LONE_SECONDS[0]:
            # Or it would never be blamed in a busy service, and would go on killing the runs beside it.
            self._park_sleepers()
            await asyncio.wait(self.running.values(), timeout=seconds)
        await super().start(key, alone=alone)
        self._lone_seconds.pop(key, None)
        if task := self.running.get(key):
            task.add_done_callback(lambda _: self._news.set())

    async def count_deaths(self, key: str) -> int:
        if deaths := await super().count_deaths(key):
            self._lone_seconds[key] = _LONE_SECONDS[:deaths][-1]
        return deaths

    async def await_suspect(self, key: str, task: "asyncio.Task[None]") -> None:
        await asyncio.wait([task], timeout=self._lone_seconds[key])

    def _park_sleepers(self) -> None:
        for submission in filter(None, map(self.host.submission_of, self.running)):
            submission.park_at_any_wait()

    async def find_ready(self) -> bool:
        if not (self._must_look or self._queue.has_read_ahead):
            return False
        self._must_look = self._must_look and self._queue.has_read_ahead
        try:
            rows = await self._queue.take(int(self.concurrency) - self.slots_used, reserves_one=False)
        except Exception as error:
            await self._pause_after(error)
            return False
        # Of two suspects that always die together, each must sometimes be the first, and so run alone.
        for row in sorted(rows or (), key=lambda row: random.random() if _was_interrupted(row) else 1):
            self._taken[row.id] = row
            self.add(row.id, may_have_crashed=_was_interrupted(row))
        return rows is not None

    async def wait(self) -> None:
        try:
            # A run that only sleeps, or waits at a limiter, keeps its slot, unless another run needs it.
            if self.slots_used >= self.concurrency and (self.has_queued or await self._queue.has_any()):
                self._park_sleepers()
        except Exception as error:
            await self._pause_after(error)
        rest_seconds = self._pacer.next_at - time.monotonic()
        timer = asyncio.get_running_loop().call_later(rest_seconds, self._news.set) if rest_seconds > 0 else None
        await self.host.journal.await_notification("served", POLL_SECONDS)
        if timer:
            timer.cancel()
        self._must_look, now = True, time.monotonic()
        self._next_look = max(self._next_look, now - _BURST_SECONDS) + _LOOK_GAP_SECONDS
        if self._next_look > now and not (self.has_queued or self._queue.has_read_ahead):
            await asyncio.sleep(min(self._next_look - now, _LOOK_GAP_SECONDS))
        self._next_look = min(self._next_look, time.monotonic())

    async def _pause_after(self, error: Exception) -> None:
        if not self.host.is_draining:
            trace = None if isinstance(error, JalonError) else error
            _log.error("Can't look for runs to serve, and will try again. %s", error, exc_info=trace)
            await asyncio.sleep(_PAUSE_AFTER_ERROR_SECONDS)

    @property
    def is_finished(self) -> bool:
        return False

    def can_run_alone(self, *, others_are_ready: bool) -> bool:
        """A busy service is never empty. The host doesn't blame a suspect that has company."""
        return self.slots_used < self.concurrency

    def _query(self, reader: Reader, now: int, limit: int, recovers: bool) -> list[RunRow]:
        rows = ready.left_unfinished(reader, now) if recovers else []
        paced = self._pacer.workflows
        names = [name for name in (*self._names, SCHEDULE, _PASS) if name not in paced]
        rows += ready.due_by_name(reader, now, names, self._versions, limit + len(self._foreign))
        self._must_look |= len(rows) >= limit
        if paced:
            rows += self._pacer.due(reader, now, paced, len(self._foreign))
            rows.sort(key=lambda row: -row.priority)
        foreign = {row.id: row.seq for row in rows if not self._is_ours(reader, row)}
        self._foreign = foreign if recovers else self._foreign | foreign
        return [row for row in rows if row.id not in foreign]

    def _is_ours(self, reader: Reader, row: RunRow) -> bool:
        if row.served:
            return self.host.can_run(row)
        if self._foreign.get(row.id) == row.seq:
            return False
        # One damaged run must not hold up the others. `verify` says what is wrong with it.
        try:
            if row.workflow != SCHEDULE:
                return self.host.served.find(row.workflow, row.version) is not None and is_servable(
                    reader.creation(row.id)
                )
            view = read_schedule(reader, row)
        except (JournalError, msgspec.DecodeError):
            return False
        launch = view and view.job.terms.launch
        return launch is not None and launch.target.kind in (SERVED, "python") and launch.workflow in self._names

    async def execute(self, key: str, alone: bool) -> None:
        row, started_at = self._taken.pop(key), time.monotonic()
        workflow = self.host.served.find(row.workflow, row.version) if row.served == row.workflow else None
        options = ClaimOptions(
            "recover", alone=alone, epoch=row.epoch, is_short=row.seq <= _SHORT_ENTRIES, gives_way=True
        )
        try:
            # Shielded, since a cancellation here only means that the process is ending. Nobody has asked for a stop.
            run = await shield(self.host.submit(key, options, workflow).outcome)
        except RunOwned:
            return
        except (Exception, SimulatedCrash) as error:
            trace = None if isinstance(error, JalonError) else error
            message = "Run %s was left as it is, to be tried again in %g s: %s"
            _log.error(message, key, self._queue.back_off(key), error, exc_info=trace, extra={"run_id": key})
            return
        self._queue.end_backoff(key)
        if run and run.state == "waiting" and row.state == "pending" and history_of(run).has_awaited_limiter:
            self._pacer.note_parked(row.workflow, started_at)
        wake_at = run and run.state == "waiting" and history_of(run).wake_at
        if wake_at and wake_at < self.host.now() + self.host.near_us:
            self.host.clock.call_at(wake_at, self._news.set)


def _was_interrupted(row: RunRow) -> bool:
    return row.state in ("running", "error")
