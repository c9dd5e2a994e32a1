"""One execution of a step's code, on the loop or in a thread, until it ends or is cut short."""

import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, Literal, NoReturn

from msgspec import Struct

from jalon.journal.entries import Effect, MessageLogged
from jalon.statemachine.core.calls import RUNNING, Call
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.failures import is_interrupt
from jalon.statemachine.core.machine import Machine

Cut = Literal["timed out", "interrupted"]

_CATCH_UP_SECONDS: Final = 0.01


class StepContext:
    """What `jalon.current()` gives. `key` is the same for every attempt of one step of one run."""

    def __init__(self, machine: Machine, position: int, name: str, key: str, attempt: int, effect: Effect) -> None:
        self.run_id = machine.run.id
        self.key = key
        self.attempt = attempt
        self.resources = machine.run.host.resources
        self.name = name
        self.effect = effect
        self.machine = machine
        self.position = position
        self.offloaded: set[asyncio.Future[Any]] = set()
        self.thread = threading.get_ident()
        # A front end that hands the step secrets takes them out of what it logs.
        self.redact: Callable[[str], str] = str


def current() -> StepContext:
    """Inside a step: its `run_id`, `key`, `attempt` and `resources`."""
    running = RUNNING.get()
    if not isinstance(running, StepContext):
        raise InvalidInput("jalon.current() describes the running step, so it can only be called inside one.")
    return running


class Landing(Struct):
    how: Literal["returned", "raised", "timed out", "interrupted"]
    value: Any = None


class Flight:
    """With `hurried`, a thread that outlives its time-out is left behind rather than awaited."""

    def __init__(self, context: StepContext, timeout_us: int | None, *, hurried: bool) -> None:
        self.effect = context.effect
        self._context = context
        self._machine = context.machine
        self._timeout_us = timeout_us
        self._deadline = None if timeout_us is None else context.machine.run.clock.now() + timeout_us
        self._hurried = hurried
        self._cut: Cut | None = None
        self._in_thread = self._has_cancelled = self.was_blocking = False

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and self._machine.run.clock.now() > self._deadline

    async def fly(self, invoke: Callable[[], Any], *, is_async: bool) -> Landing:
        machine, run, pid = self._machine, self._machine.run, os.getpid()
        assert machine.task
        timer = None if self._deadline is None else run.clock.call_at(self._deadline, self._time_out)
        machine.flight = self
        token = RUNNING.set(self._context)
        try:
            with run.outside:
                landing = Landing("returned", await (invoke() if is_async else self._fly_in_thread(invoke)))
        except BaseException as error:
            landing = self._judge(error, pid)
        else:
            _end_if_forked(pid, None)
        finally:
            RUNNING.reset(token)
            machine.flight = None
            if timer:
                timer.cancel()
            if self._has_cancelled:
                machine.task.uncancel()
        if self.was_blocking:
            # What it kept from the loop, such as a stop, comes before any further attempt.
            with run.outside:
                await asyncio.sleep(_CATCH_UP_SECONDS)
        elif is_async and not self._cut and self.is_overdue:
            self._warn("outlived its time-out, which could not end it because the event loop was blocked")
        if landing.how != "returned" and self.effect != "none" and self._context.offloaded:
            await self._outlast_offloaded()
        return landing

    def _judge(self, error: BaseException, pid: int) -> Landing:
        _end_if_forked(pid, error)
        machine, is_cancellation = self._machine, isinstance(error, asyncio.CancelledError)
        if is_cancellation and not self._cut and machine.task and machine.task.cancelling():
            raise error
        if not is_cancellation and is_interrupt(error):
            if isinstance(error, GeneratorExit):
                raise error
            machine.run.give_up(error)
            raise machine.unwind() from None
        # Whatever a step raises on being cut short says nothing of its effect.
        return Landing(self._cut) if self._cut else Landing("raised", error)

    async def _outlast_offloaded(self) -> None:
        run = self._machine.run
        run.threads += 1
        try:
            with run.outside:
                run.note_progress()
                await asyncio.wait(self._context.offloaded)
        finally:
            run.threads -= 1

    async def _fly_in_thread(self, invoke: Callable[[], Any]) -> Any:
        run = self._machine.run
        self._in_thread = True
        run.threads += 1
        try:
            error, value = await run.host.threads.run(self._context, lambda: _by_value(invoke))
        finally:
            self._in_thread = False
            run.threads -= 1
        if error is not None:
            raise error
        # A plain decorator around an async function makes it look synchronous.
        return await value if inspect.isawaitable(value) and not isinstance(value, Call) else value

    def interrupt(self) -> None:
        # A thread can't be stopped. Its effect would go on unseen, so we stay to record how it ends.
        if not self._in_thread or self.effect == "none":
            self._cut_short("interrupted")

    def raise_inside(self, cut: Cut) -> NoReturn:
        """Cancel a step that is blocking the event loop. Call it from a signal's handler, in the step's own code."""
        if asyncio.current_task() is not self._machine.task:
            self._cut_short(cut)
        self._cut, self.was_blocking = self._cut or cut, True
        raise asyncio.CancelledError

    def _time_out(self) -> None:
        assert self._deadline is not None and self._timeout_us is not None
        seen_at, blocker, who = self._machine.run.host.watchdog.last_block or (0, self._context, "")
        if blocker is not self._context and seen_at > self._deadline - self._timeout_us:
            self._warn(f"ran out of time while other code blocked the event loop: {who}")
        if not self._in_thread or (self.effect == "none" and self._hurried):
            self._cut_short("timed out")
        else:
            self._warn("has outlived its time-out; waiting for its thread to end")

    def _warn(self, text: str) -> None:
        warn(self._machine, self._context.position, f"{self._context.name} {text}")

    def _cut_short(self, how: Cut) -> None:
        if not self._cut and self._machine.task:
            self._cut, self._has_cancelled = how, True
            self._machine.task.cancel()


def warn(machine: Machine, position: int, message: str) -> None:
    """Say something about a step, in its run's log."""
    machine.run.append(MessageLogged(machine.path, position, message, in_step=True))


def _by_value(invoke: Callable[[], Any]) -> tuple[BaseException | None, Any]:
    """Errors go by value, since asyncio refuses some."""
    pid, error, value = os.getpid(), None, None
    try:
        value = invoke()
    except BaseException as raised:
        error = raised
    _end_if_forked(pid, error)
    return error, value


def _end_if_forked(pid: int, error: BaseException | None) -> None:
    """A child that a step forked ends where the step does. It would otherwise go on with the run, as a second owner."""
    if os.getpid() == pid:
        return
    code = (error.code or 0) if isinstance(error, SystemExit) else error or 0
    with suppress(Exception):
        if not isinstance(code, int):
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code if isinstance(code, int) else 1)
