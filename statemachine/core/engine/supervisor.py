"""Runs one execution of a run's code, wakes its waits in time order, and parks it when everything in it waits."""

import asyncio
from typing import Any, Final, Protocol

from jalon.common.times import SECOND, earliest
from jalon.journal.format import entries as e
from jalon.statemachine.core.clock import Timer
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import decisions

# The event loop's clock stands still while the computer is suspended, so no timer is set further ahead than this.
_LONGEST_TIMER_US: Final = 60 * SECOND


class Owner(Protocol):
    def read_inbox(self) -> "asyncio.Future[Any]":
        """Deliver every message that has been accepted so far."""

    def report_stuck(self, execution: Execution) -> None:
        """A stop has left nothing but threads to wait for."""


class Supervisor:
    """It has no task. Its checks are callbacks, so a run that only goes from step to step causes none.

    Unless it `stays`, it parks the run, except for a timer that is less than `near_us` away or a short wait at a
    limiter.
    """

    _wake_at: int | None = None
    _timer: Timer | None = None
    _inbox_read_at = -1
    _is_check_due = _is_reading = _has_recorded_end = _parks_at_any_wait = False
    # Whether it parked the run because all its code had come to a wait.
    has_parked_idle = False
    _branches_ended: "asyncio.Future[None] | None" = None

    def __init__(self, execution: Execution, owner: Owner, *, stays: bool, near_us: int) -> None:
        self.root = Scope(execution, None, execution.history.root)
        self._execution = execution
        self._scheduler = execution.scheduler
        self._scheduler.notify = self._notify
        self._owner = owner
        self._stays = stays
        self._near_us = near_us

    @property
    def is_parking(self) -> bool:
        return self.root.closed or (bool(self.root.stop_level) and self.root.fault is None)

    def branches_ended(self) -> "asyncio.Future[None]":
        """For a root whose code has ended while it is still busy, as it is when a race's loser runs on."""
        self._branches_ended = self._scheduler.loop.create_future()
        return self._branches_ended

    def _notify(self) -> None:
        if self.root.closed and not self.root.busy:
            if self._timer:
                self._timer.cancel()
            if self._branches_ended and not self._branches_ended.done():
                self._branches_ended.set_result(None)
        elif not self._is_check_due:
            self._is_check_due = True
            self._scheduler.loop.call_soon(self._check)

    def _check(self) -> None:
        self._is_check_due = False
        if self._timer:
            self._timer.cancel()
        try:
            while (self.root.busy or not self.root.closed) and not self._is_reading and self._act():
                pass
        except BaseException as error:
            self.root.crash(error)

    def _act(self) -> bool:
        """Do the next thing that is due, or set a timer for it. True if there may be more to do at once."""
        execution, scheduler, root = self._execution, self._scheduler, self.root
        if scheduler.has_only_threads and not self._has_recorded_end:
            self.record_end()
            self._owner.report_stuck(execution)
        now = execution.now()
        alarm = earliest(*(check_time(budget) for budget, check_time in list(execution.timed.items())))
        first = scheduler.waits.first()
        scheduler.wants_quiet = first is not None and (first.at <= now or not first.is_deadline)
        if first and scheduler.wants_quiet and scheduler.is_quiet:
            # An answer accepted just before a deadline may still be in the inbox, and must come first.
            if first.is_deadline and first.at > self._inbox_read_at and scheduler.waits.listeners:
                self._pause_for_inbox(now)
                return False
            scheduler.waits.wake_first()
            return True
        wake_at = earliest(alarm, first.at if first and not scheduler.wants_quiet else None)
        if not (root.busy or self._stays or self._will_soon_wake(now)):
            self._wake_at, self.has_parked_idle = wake_at, not root.stop_level
            root.stop(StopLevel.HALT)
        if wake_at is not None:
            self._timer = execution.clock.call_at(min(wake_at, now + _LONGEST_TIMER_US), self._notify)
        return False

    def _will_soon_wake(self, now: int) -> bool:
        scheduler = self._scheduler
        if self._parks_at_any_wait:
            return any(at <= now for at in scheduler.waits.sleepers.values())
        return bool(scheduler.short_waits) or any(at <= now + self._near_us for at in scheduler.waits.sleepers.values())

    def _pause_for_inbox(self, now: int) -> None:
        def resume(_: object) -> None:
            self._inbox_read_at, self._is_reading = now, False
            self._notify()

        self._is_reading = True
        self._owner.read_inbox().add_done_callback(resume)

    def receive(self, message: e.Message) -> None:
        """Act on a message that has been recorded."""
        root = self.root
        match message:
            case e.RequestAnswered(id=request_id):
                self._scheduler.announce(("request", request_id), message.at)
            case e.SignalSent(name=name):
                self._scheduler.announce(("signal", name), message.at)
            case e.StopRequested() if root.is_halted:
                root.force()
            case e.StopRequested():
                root.end_with(decisions.stopped(message), StopLevel.HALT)
            case e.CancelRequested():
                for scope in root.subtree():
                    if scope.must_cancel and scope.wait:
                        scope.wait.end()
                    if scope.must_cancel and scope.invocation and scope.invocation.effect == "none":
                        scope.invocation.interrupt()
        self._notify()

    def park_when_idle(self) -> None:
        self._stays = False
        self._notify()

    def park_at_any_wait(self) -> None:
        self._parks_at_any_wait = True
        self.park_when_idle()

    def drain(self) -> None:
        """Let the running steps end, start no more, and leave the run ready for its next owner."""
        if not self.root.stop_level:
            now, first = self._execution.now(), self._scheduler.waits.first()
            deadlines = (budget.runs_out_at(now) for budget in self._execution.timed)
            self._wake_at = now if self.root.busy else earliest(first.at if first else None, *deadlines)
            self.root.stop(StopLevel.DRAIN)

    def record_end(self) -> None:
        """If the root has no outcome, record why it is no longer running."""
        execution, root = self._execution, self.root
        has_recorded, self._has_recorded_end = self._has_recorded_end, True
        if has_recorded or execution.crash or root.record.has_outcome:
            return
        if root.fault:
            execution.extend(decisions.halt(root.record, root.fault))
            return
        if root.record.state != "waiting":
            root.wake()
        execution.extend(decisions.suspend(root.record))
        execution.append(e.RunParked(self._wake_at))
