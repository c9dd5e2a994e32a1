"""Watching over one pass through a run: ending waits in time order, parking, and recording a halt."""

from collections.abc import Awaitable, Callable
from typing import Any, Final

from jalon.common.times import SECOND
from jalon.journal.format import entries as e
from jalon.statemachine.core.clock import earliest
from jalon.statemachine.core.errors import Unwind
from jalon.statemachine.core.operations.workflow import WorkflowCall
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scheduler import StopLevel, count_in, count_out
from jalon.statemachine.core.state import decisions

_LONGEST_NAP_US: Final = 60 * SECOND


class Supervisor:
    def __init__(self, run: Execution, read_inbox: Callable[[], Awaitable[None]], *, stays: bool) -> None:
        self.run = run
        self.stays = stays
        self._read_inbox = read_inbox
        self._inbox_read_at = -1
        self._wake_at: int | None = None
        self._is_recorded = False

    @property
    def is_parking(self) -> bool:
        root = self.run.root
        return root.closed or (bool(root.stop_level) and root.fault is None)

    def start(self, call: WorkflowCall[Any]) -> None:
        count_in(self.run.root)
        self.run.spawn(self._strand(call))

    async def _strand(self, call: WorkflowCall[Any]) -> None:
        root = self.run.root
        try:
            await call.enter(root)
        except Unwind:
            pass
        except BaseException as crash:
            self.run.give_up(crash)
        root.close()
        count_out(root)

    async def watch(self, *, but_for_threads: bool) -> None:
        """Return when nothing runs any more or, `but_for_threads`, nothing that a stop could interrupt."""
        run, root = self.run, self.run.root
        while root.busy or not root.closed:
            if but_for_threads and root.forced and root.busy == run.threads:
                return
            run.changed.clear()
            now = run.clock.now()
            alarm = earliest(*(scope.check_time(budget) for budget, scope in list(run.timed.items())))
            first = run.waits.first()
            run.wants_quiet = first is not None and (first.at <= now or not first.is_deadline)
            if first and run.wants_quiet and run.is_quiet:
                await self._keep_appointment(first.at if first.is_deadline else None, now)
                continue
            wake_at = earliest(alarm, first.at if first and not run.wants_quiet else None)
            if not root.busy and not self.stays and self._may_park(now):
                self._wake_at = wake_at
                root.freeze(StopLevel.HALT)
            await self._nap(wake_at, now)

    async def _keep_appointment(self, deadline: int | None, now: int) -> None:
        # An answer accepted just before a deadline may still be in the inbox, and must come first.
        if deadline is not None and deadline > self._inbox_read_at and self.run.waits.listeners:
            await self._read_inbox()
            self._inbox_read_at = now
        else:
            self.run.waits.keep_first()

    def _may_park(self, now: int) -> bool:
        return all(at > now + self.run.host.near_us for at in self.run.waits.sleepers.values())

    async def _nap(self, until: int | None, now: int) -> None:
        run = self.run
        # Never long: the loop's clock stands still while the computer is suspended.
        timer = None if until is None else run.clock.call_at(min(until, now + _LONGEST_NAP_US), run.changed.set)
        try:
            await run.changed.wait()
        finally:
            if timer:
                timer.cancel()

    def receive(self, message: e.Message) -> None:
        run, root = self.run, self.run.root
        match message:
            case e.RequestAnswered(id=request_id):
                run.waits.announce(("request", request_id), message.at)
            case e.SignalSent(name=name):
                run.waits.announce(("signal", name), message.at)
            case e.StopRequested() if root.stop_level is StopLevel.HALT:
                root.force()
            case e.StopRequested():
                root.end_with(decisions.stopped(message), StopLevel.HALT)
            case e.CancelRequested():
                self._interrupt_for_cancel()
        run.changed.set()

    def _interrupt_for_cancel(self) -> None:
        for scope in self.run.root.subtree():
            if scope.must_cancel and scope.wait:
                scope.wait.end()
            if scope.must_cancel and scope.invocation and scope.invocation.effect == "none":
                scope.invocation.interrupt()

    def drain(self) -> None:
        """Let the steps in flight end, start no more, and leave the run ready for its next owner."""
        if not self.run.root.stop_level:
            now = self.run.clock.now()
            first = self.run.waits.first()
            deadlines = (budget.runs_out_at(now) for budget in self.run.timed)
            self._wake_at = now if self.run.root.busy else earliest(first.at if first else None, *deadlines)
            self.run.root.freeze(StopLevel.DRAIN)

    def record_ending(self) -> None:
        """If the root has no outcome, record why it is no longer running."""
        run, root = self.run, self.run.root
        if self._is_recorded or run.crash or root.record.has_outcome:
            return
        self._is_recorded = True
        if root.fault:
            run.extend(decisions.halt(root.record, root.fault))
            return
        if root.record.state != "waiting":
            root.wake()
        run.extend(decisions.suspend(root.record))
        run.append(e.RunParked(self._wake_at))
