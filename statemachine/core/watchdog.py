"""Noticing, from another thread, that code is blocking the event loop, and with it every run of the engine."""

import asyncio
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import FrameType
from typing import TYPE_CHECKING, Final, NamedTuple

from jalon.journal import entries as e
from jalon.journal.errors import JournalError
from jalon.journal.threads import start_thread
from jalon.statemachine.core import process
from jalon.statemachine.core.calls import RUNNING
from jalon.statemachine.core.failures import is_plumbing, user_lines
from jalon.statemachine.core.flights import Cut, StepContext
from jalon.statemachine.core.machine import Machine
from jalon.statemachine.core.targets import IMPORTING

if TYPE_CHECKING:
    from jalon.statemachine.core.host import Host

# Time is counted in ticks, so that a process which was suspended whole isn't taken for blocked.
TICK_SECONDS = 0.25
_TICKS_TO_NOTICE: Final = 12
# From when there is a reason to end the code, to interrupting it, and to ending the process if that does nothing.
_TICKS_OF_GRACE: Final = 12
_TICKS_TO_EXIT: Final = 24
# A time limit alone is less of a reason to cut the other runs' steps short.
_TICKS_TO_EXIT_UNASKED: Final = 240
# One that programs hardly ever use.
_SIGNAL: Final = signal.SIGVTALRM
_ADVICE: Final = "No run of this engine can go on meanwhile. Put blocking calls in a step that is a plain `def`."

_log = logging.getLogger("jalon")


class _Reason(NamedTuple):
    text: str
    cut: Cut
    is_asked: bool = False


class Watchdog:
    """`on_tick` is told whether a run's code is blocking the loop. Only in our own process is that code ever ended."""

    def __init__(self, host: "Host") -> None:
        self.on_tick: Callable[[bool], object] = bool
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._closing: SimpleQueue[None] = SimpleQueue()
        self._is_started = self._may_interrupt = False
        self._task: asyncio.Task[object] | None = None
        self._has_turned = True
        self._blocked_ticks = self._overdue_ticks = 0
        self._target: tuple[StepContext, Cut] | None = None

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
                return self._closing.get(timeout=TICK_SECONDS)
            # The loop may close, or go on and change what is being looked at.
            with suppress(RuntimeError):
                self.on_tick(self._look())
        return None

    def _turn(self) -> None:
        self._has_turned = True

    def _look(self) -> bool:
        task, earlier = asyncio.current_task(self._loop), self._task
        self._task = task
        if self._has_turned or task is not earlier or not (self._host.tenures and self._loop.is_running()):
            self._blocked_ticks = self._overdue_ticks = 0
            self._target = None
            if self._has_turned and self._host.tenures:
                self._has_turned = False
                self._loop.call_soon_threadsafe(self._turn)
            return False
        self._blocked_ticks += 1
        return self._blocked_ticks >= _TICKS_TO_NOTICE and self._act()

    def _act(self) -> bool:
        stack = list(traceback.walk_stack(sys._current_frames()[self._loop_thread]))[::-1]
        # Each callback of the loop runs in its task's context, which says whose code this is.
        contexts = [frame.f_locals["self"]._context for frame, _ in stack if frame.f_code is _RUN_CALLBACK]
        if any(context.get(IMPORTING) for context in contexts):
            return False
        running = contexts[-1].get(RUNNING) if contexts else None
        who = _describe(running) + "".join(f" ({line.splitlines()[0]})" for line in user_lines(stack)[-1:])
        if self._blocked_ticks == _TICKS_TO_NOTICE:
            _log.warning("%s has blocked the event loop for %g s. %s", who, _TICKS_TO_NOTICE * TICK_SECONDS, _ADVICE)
        if running and (reason := self._reason_to_end(running)):
            self._overdue_ticks += 1
            self._end(running, who, reason)
        return running is not None

    def _end(self, running: Machine | StepContext, who: str, reason: _Reason) -> None:
        ticks = self._overdue_ticks
        if ticks == 1:
            _log.warning("%s is still blocking the event loop, though %s.", who, reason.text)
        if not self._may_interrupt:
            return
        if ticks > (_TICKS_TO_EXIT if reason.is_asked else _TICKS_TO_EXIT_UNASKED):
            _log.error("%s can't be interrupted, so this process ends. Its runs can be resumed.", who)
            os._exit(1)
        if ticks > _TICKS_OF_GRACE and isinstance(running, StepContext):
            self._target = running, reason.cut
            signal.pthread_kill(self._loop_thread, _SIGNAL)

    def _reason_to_end(self, running: Machine | StepContext) -> _Reason | None:
        machine, now = running if isinstance(running, Machine) else running.machine, self._host.clock.now()
        if process.is_signalled:
            return _Reason("the process was told to end", "interrupted", is_asked=True)
        if self._is_told_to_stop(machine):
            return _Reason("its run was told to stop", "interrupted", is_asked=True)
        if any((end := budget.runs_out_at(now)) is not None and end <= now for _, budget in machine.budgets):
            return _Reason("its workflow's time has run out", "interrupted")
        if machine.flight and machine.flight.is_overdue:
            return _Reason("its time-out has passed", "timed out")
        return None

    def _is_told_to_stop(self, machine: Machine) -> bool:
        """The inbox is read here, and handed to the loop for when it turns again."""
        host, created = self._host, machine.run.history.created
        run_ids = [machine.run.id, *filter(None, [created.batch and created.parent])]
        try:
            reading = host.journal.start_reading(lambda reader: [each for id in run_ids for each in reader.letters(id)])
            letters = reading.result(TICK_SECONDS * _TICKS_OF_GRACE)
        except (JournalError, TimeoutError):
            return False
        if not any(isinstance(letter.message, e.StopRequested | e.CancelRequested) for letter in letters):
            return False
        self._loop.call_soon_threadsafe(host.deliver, letters)
        return True

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        """A signal's handler runs in the midst of the code that blocks, so it can raise there."""
        if self._target and frame and not is_plumbing(frame):
            step, cut = self._target
            if RUNNING.get() is step and step.machine.flight:
                step.machine.flight.raise_inside(cut)


_RUN_CALLBACK: Final = asyncio.Handle._run.__code__


def _describe(running: Machine | StepContext | None) -> str:
    if isinstance(running, StepContext):
        return f"The step {running.name} of run {running.run_id}"
    return f"The workflow {running.record.name} of run {running.run.id}" if running else "Code"
