"""Deals a schedule's faults to the simulated processes of one environment, each at its point."""

import asyncio
import contextvars
import threading
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar, Final

from jalon.journal.errors import OwnershipLost
from jalon.journal.lease import Lease
from jalon.journal.rows import RunRow
from jalon.journal.store.store import Store
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.testing.crashable import DiskFull
from jalon.statemachine.testing.faults import DELAY, KINDS, Fault, read_schedule
from jalon.statemachine.testing.points import MAIN_RUN, Point
from jalon.statemachine.testing.simulation import CrashableEngine, Environment

# About as many turns of the event loop as two quick steps take.
_TURNS_A_DELAY: Final = 60


class Injector:
    """`dealt` has each fault that has fallen, with where it fell. A subclass may add kinds, and aim at other runs."""

    kinds: ClassVar[tuple[str, ...]] = KINDS
    fatal_kinds: ClassVar[tuple[str, ...]] = ("crash",)

    def __init__(self, environment: Environment, schedule: Sequence[str]) -> None:
        faults = read_schedule(schedule, self.kinds)
        self.environment = environment
        self.dealt: list[tuple[Fault, str]] = []
        self.engine: CrashableEngine | None = None
        # What people and other processes are doing to the live process's runs.
        self.errands: list[asyncio.Task[None]] = []
        # Another owner's hold on a run that it has taken from the live process.
        self.usurped: Lease | None = None
        self.is_process_lost = False
        self._usurper: Store | None = None
        self._due = [fault for fault in faults if fault.kind != DELAY]
        self._delays = {fault.step: fault for fault in faults if fault.kind == DELAY}
        self._passed = 0
        self._steps: dict[str, int] = {}
        environment.on_step = self._on_step

    @asynccontextmanager
    async def process(self) -> AsyncIterator[CrashableEngine]:
        """One process. Afterwards `is_process_lost` says whether it died, or had a run taken from it."""
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._thread = threading.current_thread()
        try:
            async with self.environment.process(self.is_fatal) as engine:
                self.engine = engine
                try:
                    with suppress(OwnershipLost):
                        yield engine
                finally:
                    self.engine, engine.store.failures_due = None, 0
                    for errand in self.errands:
                        errand.cancel()
                    await asyncio.gather(*self.errands, return_exceptions=True)
                    self.errands.clear()
        finally:
            was_usurped = self._end_takeover()
        self.is_process_lost = engine.switch.is_dead or was_usurped

    async def finish_errands(self) -> None:
        while self.errands:
            await asyncio.wait(self.errands[:1])
            if not (errand := self.errands.pop(0)).cancelled():
                errand.result()

    def start_errand(self, work: Coroutine[Any, Any, None]) -> None:
        self.errands.append(self._loop.create_task(work, context=self._context.copy()))

    def _on_step(self, key: str, name: str) -> int:
        """Number a step that is about to start, and give the turns of the event loop for which it is to wait."""
        if key not in self._steps:
            self._steps[key] = len(self._steps) + 1
            self._due = [fault for fault in self._due if fault.step is None or fault.step >= len(self._steps)]
            if self._due and self._due[0].step == len(self._steps):
                self._passed = 0
        # Each attempt of it is late, or a crash would undo the delay.
        delay = self._delays.get(self._steps[key])
        if delay and (delay, name) not in self.dealt:
            self.dealt.append((delay, name))
        return delay.size * _TURNS_A_DELAY if delay else 0

    def is_fatal(self, point: Point) -> bool:
        self._passed += 1
        fault = self._due[0] if self._due and not self._usurper else None
        if fault is None or len(self._steps) < (fault.step or 0) or self._passed <= fault.size:
            return False
        if fault.kind not in self.fatal_kinds and not self._deal(fault.kind, point):
            return False
        self._passed = 0
        self.dealt.append((self._due.pop(0), point.name))
        return fault.kind in self.fatal_kinds

    def choose_run(self) -> str:
        return MAIN_RUN

    def count_failures(self) -> int:
        """How many writes in a row are to fail."""
        return 1

    async def act(self, engine: CrashableEngine, run_id: str, kind: str) -> None:
        await (engine.stop if kind == "stop" else engine.cancel)(run_id)

    def _deal(self, kind: str, point: Point) -> bool:
        """Start a fault that is no crash. False if it must wait for a later point."""
        row, engine = self.environment.reader.run(self.choose_run()), self.engine
        # Before a commit, this process has the journal's lock.
        if row is None or engine is None or (kind == "takeover" and point.name.startswith("before")):
            return False
        if kind == "failed write":
            engine.store.failures_due = self.count_failures()
        elif kind == "takeover":
            return self._take_over(row)
        else:
            self.start_errand(self._try_to_act(engine, row.id, kind))
        return True

    def _take_over(self, row: RunRow) -> bool:
        store = Store(self.environment.connect())
        try:
            # A step's thread mustn't wait for a commit, since the commit's own point waits for that thread.
            with store.writing(wait=threading.current_thread() is self._thread):
                # It is read again, since a commit may have come between.
                self.usurped = store.claim(store.run(row.id) or row)
        except BlockingIOError:
            store.db.close()
            return False
        self._usurper = store
        # A stop would wait, in real time, for a new owner that never acts.
        for errand in self.errands:
            self._loop.call_soon_threadsafe(errand.cancel)
        return True

    async def _try_to_act(self, engine: CrashableEngine, run_id: str, kind: str) -> None:
        with suppress(Refused, DiskFull):
            await self.act(engine, run_id, kind)

    def _end_takeover(self) -> bool:
        """The other owner dies having done nothing, so that the next process takes the run up."""
        (store, lease), self._usurper, self.usurped = (self._usurper, self.usurped), None, None
        if store and lease:
            row = store.run(lease.run_id)
            store.db.die()
            store.db.close()
            if row and row.seq != lease.seq:
                self.environment.witness.faults.append("An owner appended after another had taken its run.")
        return store is not None
