"""One execution of a step's code, on the loop or in a thread, until it ends or is cut short."""

import asyncio
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, Literal, NoReturn

from msgspec import Struct

from jalon.journal.format.entries import MessageLogged
from jalon.statemachine.core.failures import is_interrupt
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING, StepContext
from jalon.statemachine.core.runtime.scope import Scope

Cut = Literal["timed out", "interrupted"]

_CATCH_UP_SECONDS: Final = 0.01


class InvocationResult(Struct):
    how: Literal["returned", "raised", "timed out", "interrupted"]
    value: Any = None


class Invocation:
    """With `hurried`, a thread that outlives its time-out is left behind rather than awaited."""

    def __init__(self, context: StepContext, timeout_us: int | None, *, hurried: bool) -> None:
        self.effect = context.effect
        self._context = context
        self._scope = context.scope
        self._timeout_us = timeout_us
        self._deadline = None if timeout_us is None else context.scope.execution.clock.now() + timeout_us
        self._hurried = hurried
        self._cut: Cut | None = None
        self._in_thread = self._has_cancelled = self.was_blocking = False

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and self._scope.execution.clock.now() > self._deadline

    async def run(self, invoke: Callable[[], Any], *, is_async: bool) -> InvocationResult:
        scope, run, pid = self._scope, self._scope.execution, os.getpid()
        assert scope.task
        timer = None if self._deadline is None else run.clock.call_at(self._deadline, self._time_out)
        scope.invocation = self
        token = RUNNING.set(self._context)
        try:
            with run.awaiting_io:
                result = InvocationResult("returned", await (invoke() if is_async else self._fly_in_thread(invoke)))
        except BaseException as error:
            result = self._judge(error, pid)
        else:
            _end_if_forked(pid, None)
        finally:
            RUNNING.reset(token)
            scope.invocation = None
            if timer:
                timer.cancel()
            if self._has_cancelled:
                scope.task.uncancel()
        if self.was_blocking:
            # What it kept from the loop, such as a stop, comes before any further attempt.
            with run.awaiting_io:
                await asyncio.sleep(_CATCH_UP_SECONDS)
        elif is_async and not self._cut and self.is_overdue:
            self._warn("outlived its time-out, which could not end it because the event loop was blocked")
        if result.how != "returned" and self.effect != "none" and self._context.offloaded:
            await self._outlast_offloaded()
        return result

    def _judge(self, error: BaseException, pid: int) -> InvocationResult:
        _end_if_forked(pid, error)
        scope, is_cancellation = self._scope, isinstance(error, asyncio.CancelledError)
        if is_cancellation and not self._cut and scope.task and scope.task.cancelling():
            raise error
        if not is_cancellation and is_interrupt(error):
            if isinstance(error, GeneratorExit):
                raise error
            scope.execution.give_up(error)
            raise scope.unwind() from None
        # Whatever a step raises on being cut short says nothing of its effect.
        return InvocationResult(self._cut) if self._cut else InvocationResult("raised", error)

    async def _outlast_offloaded(self) -> None:
        run = self._scope.execution
        run.threads += 1
        try:
            with run.awaiting_io:
                run.note_progress()
                await asyncio.wait(self._context.offloaded)
        finally:
            run.threads -= 1

    async def _fly_in_thread(self, invoke: Callable[[], Any]) -> Any:
        run = self._scope.execution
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
        if asyncio.current_task() is not self._scope.task:
            self._cut_short(cut)
        self._cut, self.was_blocking = self._cut or cut, True
        raise asyncio.CancelledError

    def _time_out(self) -> None:
        assert self._deadline is not None and self._timeout_us is not None
        seen_at, blocker, who = self._scope.execution.host.watchdog.last_block or (0, self._context, "")
        if blocker is not self._context and seen_at > self._deadline - self._timeout_us:
            self._warn(f"ran out of time while other code blocked the event loop: {who}")
        if not self._in_thread or (self.effect == "none" and self._hurried):
            self._cut_short("timed out")
        else:
            self._warn("has outlived its time-out; waiting for its thread to end")

    def _warn(self, text: str) -> None:
        warn(self._scope, self._context.position, f"{self._context.name} {text}")

    def _cut_short(self, how: Cut) -> None:
        if not self._cut and self._scope.task:
            self._cut, self._has_cancelled = how, True
            self._scope.task.cancel()


def warn(scope: Scope, position: int, message: str) -> None:
    """Say something about a step, in its run's log."""
    scope.execution.append(MessageLogged(scope.path, position, message, in_step=True))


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
