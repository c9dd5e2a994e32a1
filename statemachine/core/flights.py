"""One execution of a step's code, on the loop or in a thread, until it ends or is cut short."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from jalon.journal.entries import Effect, MessageLogged
from jalon.statemachine.core.calls import RUNNING, Call
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.machine import Machine


class StepContext:
    """What `jalon.current()` gives. `key` is the same for every attempt of one step of one run."""

    def __init__(self, machine: Machine, position: int, name: str, key: str, attempt: int) -> None:
        self.run_id = machine.run.id
        self.key = key
        self.attempt = attempt
        self.resources = machine.run.host.resources
        self.name = name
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

    def __init__(self, context: StepContext, effect: Effect, timeout_us: int | None, *, hurried: bool) -> None:
        self.effect = effect
        self._context = context
        self._machine = context.machine
        self._timeout_us = timeout_us
        self._hurried = hurried
        self._cut: Literal["timed out", "interrupted"] | None = None
        self._in_thread = False

    async def fly(self, invoke: Callable[[], Any], *, is_async: bool) -> Landing:
        machine, run = self._machine, self._machine.run
        assert machine.task
        timer = None
        if self._timeout_us is not None:
            timer = run.clock.call_at(run.clock.now() + self._timeout_us, self._time_out)
        machine.flight = self
        token = RUNNING.set(self._context)
        try:
            with run.outside:
                return Landing("returned", await (invoke() if is_async else self._fly_in_thread(invoke)))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            # Whatever a step raises on being cut short says nothing of its effect.
            if not self._cut and isinstance(error, asyncio.CancelledError) and machine.task.cancelling():
                raise
            landing = Landing(self._cut) if self._cut else Landing("raised", error)
        finally:
            RUNNING.reset(token)
            machine.flight = None
            if timer:
                timer.cancel()
            if self._cut:
                machine.task.uncancel()
        if self.effect != "none" and self._context.offloaded:
            await self._outlast_offloaded()
        return landing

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
        run, key = self._machine.run, self._context.key
        work = functools.partial(_after, run.host.threads_by_key.get(key), invoke)
        thread = run.host.threads_by_key[key] = run.host.threads.submit(contextvars.copy_context().run, work)
        self._in_thread = True
        run.threads += 1
        try:
            failed, value = await asyncio.wrap_future(thread)
        finally:
            self._in_thread = False
            run.threads -= 1
            thread.add_done_callback(functools.partial(run.host.forget_thread, key))
        if failed:
            raise value
        # A plain decorator around an async function makes it look synchronous.
        return await value if inspect.isawaitable(value) and not isinstance(value, Call) else value

    def interrupt(self) -> None:
        # A thread can't be stopped. Its effect would go on unseen, so we stay to record how it ends.
        if not self._in_thread or self.effect == "none":
            self._cut_short("interrupted")

    def _time_out(self) -> None:
        if not self._in_thread or (self.effect == "none" and self._hurried):
            self._cut_short("timed out")
        else:
            message = f"{self._context.name} has outlived its time-out; waiting for its thread to end"
            self._machine.run.append(MessageLogged(self._machine.path, self._context.position, message, True))

    def _cut_short(self, how: Literal["timed out", "interrupted"]) -> None:
        if not self._cut and self._machine.task:
            self._cut = how
            self._machine.task.cancel()


def _after(earlier: "concurrent.futures.Future[Any] | None", invoke: Callable[[], Any]) -> tuple[bool, Any]:
    """Run once the thread of the earlier attempt has ended. Errors go by value: asyncio refuses some."""
    if earlier:
        with suppress(concurrent.futures.CancelledError):
            earlier.result()
    try:
        return False, invoke()
    except BaseException as error:
        return True, error
