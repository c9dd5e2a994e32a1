"""One call of a step's function, on the event loop or in a thread, until it ends or is interrupted."""

import asyncio
import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, Final, Literal, NoReturn

from msgspec import Struct

from jalon.common.futures import shield
from jalon.journal.format.entries import Effect
from jalon.journal.threads import fulfil
from jalon.statemachine.core.failures import is_interrupt
from jalon.statemachine.core.runtime.activity import EMBEDDED
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import RUNNING, StepContext
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scope import Scope

Interruption = Literal["timed out", "interrupted"]
# How an invocation ended, and what it returned or raised.
InvocationResult = tuple[Literal["returned", "raised"] | Interruption, Any]

_CATCH_UP_SECONDS: Final = 0.01


class Invocation(Struct, eq=False):
    """If it `is_last`, a thread with no effect that outlives its time-out is left running, and not waited for."""

    execution: Execution
    scope: Scope
    context: StepContext
    effect: Effect
    timeout_us: int | None
    is_last: bool
    was_blocking: bool = False
    _deadline: int | None = None
    _interruption: Interruption | None = None
    _in_thread: bool = False
    _has_cancelled: bool = False

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and self.execution.now() > self._deadline

    async def run(self, invoke: Callable[[], Any], is_async: bool) -> InvocationResult:
        scope, timer, pid = self.scope, None, os.getpid()
        if self.timeout_us is not None:
            self._deadline = self.execution.now() + self.timeout_us
            timer = self.execution.clock.call_at(self._deadline, self._time_out)
        scope.invocation = self
        token = RUNNING.set(self.context)
        result: InvocationResult
        try:
            result = "returned", await (invoke() if is_async else self._run_in_thread(invoke))
        except BaseException as error:
            _end_if_forked(pid, error)
            result = self._classify(error)
        else:
            _end_if_forked(pid, None)
        finally:
            RUNNING.reset(token)
            scope.invocation = None
            if timer:
                timer.cancel()
            if self._has_cancelled and scope.task:
                scope.task.uncancel()
        if self.was_blocking:
            # Let the loop handle what the step held up, such as a stop, before any further attempt.
            await asyncio.sleep(_CATCH_UP_SECONDS)
        elif timer and is_async and not self._interruption and self.is_overdue:
            self._warn("outlived its time-out, which could not end it because the event loop was blocked")
        if (offloaded := self.context.offloaded) and result[0] != "returned" and self.effect != "none":
            await self._wait_for(offloaded)
        self.context.end()
        return result

    def _classify(self, error: BaseException) -> InvocationResult:
        scope, is_cancellation = self.scope, isinstance(error, asyncio.CancelledError)
        if is_cancellation and not self._interruption and scope.task and scope.task.cancelling():
            raise error
        if not is_cancellation and is_interrupt(error):
            if isinstance(error, GeneratorExit):
                raise error
            scope.crash(error)
            raise scope.unwind() from None
        # Whatever a step raises on being interrupted says nothing about its effect.
        return (self._interruption, None) if self._interruption else ("raised", error)

    async def _wait_for(self, offloaded: set[asyncio.Future[Any]]) -> None:
        scheduler = self.scope.scheduler
        scheduler.threads += 1
        try:
            scheduler.note_progress()
            await asyncio.wait(offloaded)
        finally:
            scheduler.threads -= 1

    async def _run_in_thread(self, invoke: Callable[[], Any]) -> Any:
        scheduler, threads, step = self.scope.scheduler, self.execution.threads, self.context
        self._in_thread = True
        scheduler.threads += 1
        try:
            work = functools.partial(_by_value, invoke)
            error, value = await threads.run(step.key, step.run_id, step.effect, work, is_alone=self.execution.is_alone)
        finally:
            self._in_thread = False
            scheduler.threads -= 1
        if error is not None:
            raise error
        # A plain decorator around an async function makes it look synchronous.
        return await value if inspect.isawaitable(value) and not isinstance(value, Call) else value

    def interrupt(self) -> None:
        # A thread can't be stopped. Its effect would go on unseen, so we stay to record how it ends.
        if not self._in_thread or self.effect == "none":
            self._cancel("interrupted")

    def raise_inside(self, why: Interruption) -> NoReturn:
        """Cancel a step that is blocking the event loop. Call this from a signal handler, in the step's own code."""
        if asyncio.current_task() is not self.scope.task:
            self._cancel(why)
        self._interruption, self.was_blocking = self._interruption or why, True
        raise asyncio.CancelledError

    def _time_out(self) -> None:
        assert self._deadline is not None and self.timeout_us is not None
        if blocker := self.execution.services.blocker_since(self._deadline - self.timeout_us, other_than=self.context):
            self._warn(f"ran out of time while other code blocked the event loop: {blocker}")
        if not self._in_thread or (self.effect == "none" and self.is_last):
            self._cancel("timed out")
        else:
            self._warn("has outlived its time-out; waiting for its thread to end")

    def _warn(self, text: str) -> None:
        self.scope.log_from_step(self.context.position, f"{self.context.name} {text}")

    def _cancel(self, why: Interruption) -> None:
        if not self._interruption and self.scope.task:
            self._interruption, self._has_cancelled = why, True
            self.scope.task.cancel()


def _by_value(invoke: Callable[[], Any]) -> tuple[BaseException | None, Any]:
    """Return an error in place of raising it, since asyncio's futures refuse some."""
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


class _Watched:
    """Tracks the threads that an async step starts, as with `asyncio.to_thread`, so that its owner outlives them."""

    def __init__(self, run_in_executor: Callable[..., "asyncio.Future[Any]"]) -> None:
        self._run_in_executor = run_in_executor

    def __call__(
        self, executor: futures.Executor | None, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        step = RUNNING.get()
        if not isinstance(step, StepContext):
            future = self._run_in_executor(executor, func, *args)
            if code := EMBEDDED.get():
                code.note_thread(future)
            return future
        if executor is None or type(executor) is futures.ThreadPoolExecutor:
            future = self._run_or_refuse(step, executor, functools.partial(func, *args))
        else:
            future = self._run_in_executor(executor, func, *args)
        step.offloaded = step.offloaded or set()
        step.offloaded.add(future)
        future.add_done_callback(step.offloaded.discard)
        # Shielded, so that it stays pending for as long as its thread runs.
        return shield(future)

    def _run_or_refuse(
        self, step: StepContext, executor: futures.Executor | None, work: Callable[[], Any]
    ) -> "asyncio.Future[Any]":
        """A standard pool that can't start a thread raises, and yet keeps the work for later."""
        thread: futures.Future[Any] = futures.Future()
        try:
            # Its own future ends first only if the pool drops the work.
            self._run_in_executor(executor, fulfil, thread, work).add_done_callback(lambda _: thread.cancel())
        except RuntimeError:
            if thread.cancel():
                raise
        step.threads.track(thread, step.run_id, step.effect)
        return asyncio.wrap_future(thread)


def watch_executors() -> None:
    """Wrap the one method under `asyncio.to_thread`. Replacing the default executor would lose the user's own."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop.run_in_executor, _Watched):
        loop.run_in_executor = _Watched(loop.run_in_executor)  # type: ignore[method-assign, assignment]
