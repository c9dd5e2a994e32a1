"""Noticing, from another thread, that code is blocking the event loop, and with it every run of the engine."""

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sized
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Final, NamedTuple

from jalon.journal.errors import JournalError
from jalon.journal.format import entries as e
from jalon.journal.journal import Journal
from jalon.journal.rows import InboxMessage
from jalon.journal.threads import start_thread
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine import event_loop
from jalon.statemachine.core.engine.loading import IMPORTING
from jalon.statemachine.core.failures import is_framework_frame, user_lines
from jalon.statemachine.core.runtime.context import RUNNING, StepContext
from jalon.statemachine.core.runtime.invocation import Interruption, Invocation
from jalon.statemachine.core.runtime.scope import Scope

# Time is counted in ticks, so that a process which was suspended whole isn't taken for blocked.
TICK_SECONDS = 0.25
_TICKS_TO_NOTICE: Final = 12
# A large library can take this long.
_TICKS_TO_NOTICE_IMPORT: Final = 120
# From when there is a reason to end the code to interrupting it, and from then to ending the process.
_TICKS_OF_GRACE: Final = 12
# A drain lets effects end, and a time limit alone is little reason to cut the other runs' steps short.
_TICKS_OF_PATIENCE: Final = 120
# One that programs hardly ever use.
_SIGNAL: Final = signal.SIGVTALRM
_ADVICE: Final = "No run of this engine can go on meanwhile. Put blocking calls in a step that is a plain `def`."
_ADVICE_ON_IMPORT: Final = "Move what waits out of the top level of its module."

_log = logging.getLogger("jalon")


class _Reason(NamedTuple):
    text: str
    interruption: Interruption
    ticks_to_interrupt: int = _TICKS_OF_GRACE
    ticks_to_exit: int = 2 * _TICKS_OF_GRACE


class Watchdog:
    """Tells `on_tick` whether a run's code, or its import, blocks the loop. Only our own processes end such code."""

    def __init__(
        self, journal: Journal, clock: Clock, runs: Sized, deliver: Callable[[list[InboxMessage]], None]
    ) -> None:
        self.on_tick: Callable[[bool], object] = bool
        # When the loop was last seen blocked, whose code that was, and its description.
        self.last_block: tuple[int, object, str] | None = None
        self._journal = journal
        self._clock = clock
        self._runs = runs
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._closing: SimpleQueue[None] = SimpleQueue()
        self._is_started = self._may_interrupt = False
        self._task: asyncio.Task[object] | None = None
        self._has_turned = True
        self._blocked_ticks = self._overdue_ticks = 0
        self._reason: _Reason | None = None
        self._target: tuple[StepContext, Interruption] | None = None

    def allow_interrupts(self) -> None:
        """Call it on the main thread."""
        signal.signal(_SIGNAL, self._interrupt)
        self._may_interrupt = True

    def start(self) -> bool:
        """False if there is no thread for it yet."""
        self._is_started = self._is_started or start_thread("jalon-watchdog", self._watch)
        return self._is_started

    def close(self) -> None:
        self._closing.put(None)

    def _watch(self) -> None:
        while not self._loop.is_closed():
            with suppress(Empty):
                self._closing.get(timeout=TICK_SECONDS)
                return
            # The loop may close, or go on and change what is being looked at.
            with suppress(RuntimeError):
                self.on_tick(self._look())

    def _turn(self) -> None:
        self._has_turned = True

    def _look(self) -> bool:
        task, earlier = asyncio.current_task(self._loop), self._task
        self._task = task
        is_wanted = self._may_interrupt or bool(self._runs)
        if self._has_turned or task is not earlier or not (is_wanted and self._loop.is_running()):
            self._blocked_ticks = self._overdue_ticks = 0
            self._target = None
            if self._has_turned and is_wanted:
                self._has_turned = False
                self._loop.call_soon_threadsafe(self._turn)
            return False
        self._blocked_ticks += 1
        return self._blocked_ticks >= _TICKS_TO_NOTICE and self._act()

    def _act(self) -> bool:
        stack = list(traceback.walk_stack(sys._current_frames()[self._loop_thread]))[::-1]
        context = event_loop.context_of([frame for frame, _ in stack])
        running, is_importing = context.get(RUNNING), bool(context.get(IMPORTING))
        who = "An import" if is_importing else _describe(running)
        who += "".join(f" ({line.splitlines()[0]})" for line in user_lines(stack)[-1:])
        self.last_block = self._clock.now(), running, who
        noticed_at = _TICKS_TO_NOTICE_IMPORT if is_importing else _TICKS_TO_NOTICE
        if self._blocked_ticks == noticed_at:
            advice = _ADVICE_ON_IMPORT if is_importing else _ADVICE
            _log.warning("%s has blocked the event loop for %g s. %s", who, noticed_at * TICK_SECONDS, advice)
        is_a_runs = is_importing or running is not None
        if is_a_runs and (reason := self._reason_to_end(running)):
            self._overdue_ticks += 1
            self._end(running, who, reason)
        return is_a_runs and self._blocked_ticks >= noticed_at

    def _end(self, running: Scope | StepContext | None, who: str, reason: _Reason) -> None:
        if reason != self._reason:
            self._reason, self._overdue_ticks = reason, 1
        if self._overdue_ticks == 1:
            _log.warning("%s is still blocking the event loop, though %s.", who, reason.text)
        if not self._may_interrupt:
            return
        if self._overdue_ticks > reason.ticks_to_exit:
            _log.error("%s can't be interrupted, so this process ends. Its runs can be resumed.", who)
            os._exit(1)
        if self._overdue_ticks > reason.ticks_to_interrupt and isinstance(running, StepContext):
            self._target = running, reason.interruption
            signal.pthread_kill(self._loop_thread, _SIGNAL)

    def _reason_to_end(self, running: Scope | StepContext | None) -> _Reason | None:
        has_effect = isinstance(running, StepContext) and running.effect != "none"
        scope = running.scope if isinstance(running, StepContext) else running
        if signal.SIGINT in event_loop.signals_received or (event_loop.signals_received and not has_effect):
            return _Reason("the process was told to end", "interrupted")
        if scope is None:
            return None
        if self._is_told_to_stop(scope):
            return _Reason("its run was told to stop", "interrupted")
        now = self._clock.now()
        if any((end := budget.runs_out_at(now)) is not None and end <= now for _, budget in scope.budgets):
            return _Reason("its workflow's time has run out", "interrupted", ticks_to_exit=_TICKS_OF_PATIENCE)
        if isinstance(scope.invocation, Invocation) and scope.invocation.is_overdue:
            return _Reason("its time-out has passed", "timed out", ticks_to_exit=_TICKS_OF_PATIENCE)
        if event_loop.signals_received:
            return _Reason(
                "the process is draining", "interrupted", _TICKS_OF_PATIENCE, _TICKS_OF_PATIENCE + _TICKS_OF_GRACE
            )
        return None

    def _is_told_to_stop(self, scope: Scope) -> bool:
        """The inbox is read here, and handed to the loop for when it turns again."""
        run_ids = [scope.execution.id, *scope.history.created.stops_with]
        try:
            reading = self._journal.start_reading(lambda reader: [each for id in run_ids for each in reader.inbox(id)])
            inbox = reading.result(TICK_SECONDS * _TICKS_OF_GRACE)
        except (JournalError, TimeoutError):
            return False
        if not any(isinstance(item.message, e.StopRequested | e.CancelRequested) for item in inbox):
            return False
        self._loop.call_soon_threadsafe(self._deliver, inbox)
        return True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """A signal's handler runs in the midst of the code that blocks, so it can raise there."""
        if self._target and frame and not is_framework_frame(frame):
            step, why = self._target
            invocation = step.scope.invocation
            if RUNNING.get() is step and isinstance(invocation, Invocation) and not invocation.was_blocking:
                invocation.raise_inside(why)


def _describe(running: Scope | StepContext | None) -> str:
    if isinstance(running, StepContext):
        return f"The step {running.name} of run {running.run_id}"
    return f"The workflow {running.record.name} of run {running.execution.id}" if running else "Code"
