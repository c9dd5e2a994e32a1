"""Running an event loop and handling signals, where the loop or the whole process is Jalon's own."""

import asyncio
import os
import signal
import threading
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from types import FrameType
from typing import Any, Final, TypeVar

from jalon.journal.threads import ThreadPool
from jalon.statemachine.core.failures import is_interrupt
from jalon.statemachine.core.runtime.context import RUNNING, StepContext

T = TypeVar("T")

# Each cancellation gets a task past one more wait for something that an interrupt has lost.
_CANCELLATIONS: Final = 4
_CANCELLATION_SECONDS: Final = 0.5
_TURNS_TO_RUN: Final = 3
# As many as asyncio's own default executor has.
_EXECUTOR_THREADS: Final = min(32, (os.cpu_count() or 1) + 4)

# Those of the signals that we handle which have come. They are noted even while the event loop is blocked.
signals_received: set[int] = set()
# For each signal that we handle, what the process did with it before.
_displaced: dict[int, Any] = {}
_forking = threading.local()


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but its end waits only a moment for a task or a thread that is stuck."""
    runner, executor = asyncio.Runner(), ThreadPool(_EXECUTOR_THREADS, "asyncio")
    loop, displaced = runner.get_loop(), dict(_displaced)
    try:
        loop.set_default_executor(executor)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            # The runner is about to replace it.
            _displaced.setdefault(signal.SIGINT, signal.default_int_handler)
        task = loop.create_task(main)
        while True:
            try:
                return runner.run(_result_of(task))
            except (SystemExit, KeyboardInterrupt) as error:
                if task.done() or is_interrupt(error) or not _ended_a_task_of_a_step(error):
                    raise
    finally:
        for _ in range(_CANCELLATIONS):
            _cancel_tasks(loop)
        # An interrupt may have left the loop marked as running, or about to stop.
        with suppress(RuntimeError):
            loop.run_until_complete(loop.shutdown_asyncgens())
        executor.shutdown()
        asyncio.set_event_loop(None)
        # `close` would do this only after closing the loop's socket. A signal in between would be written to
        # that descriptor, which another thread may have reused for a file.
        for number in list(getattr(loop, "_signal_handlers", ())):
            loop.remove_signal_handler(number)
        with suppress(RuntimeError):
            loop.close()
        for number in _displaced.keys() - displaced.keys():
            del _displaced[number]


async def _result_of(task: "asyncio.Task[T]") -> T:
    return await task


def _ended_a_task_of_a_step(error: BaseException) -> bool:
    """asyncio lets an exit out of the loop even from such a task, though the step is about to get it from there."""
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    owner = getattr(getattr(_handle_in(stack), "_callback", None), "__self__", None)
    return isinstance(owner, asyncio.Task) and isinstance(context_of(stack).get(RUNNING), StepContext)


def context_of(stack: list[FrameType]) -> Context:
    """That of the loop's callback which is running in this stack: it says whose code that is."""
    return getattr(_handle_in(stack), "_context", Context())


def _handle_in(stack: list[FrameType]) -> asyncio.Handle | None:
    running = (frame for frame in reversed(stack) if frame.f_code is asyncio.Handle._run.__code__)
    return next((frame.f_locals["self"] for frame in running), None)


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> None:
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        with suppress(RuntimeError):
            loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCELLATION_SECONDS))


async def end_lost_tasks() -> None:
    """An interrupt inside asyncio can drop a task's wake-up. `asyncio.run` would wait for that task for ever."""
    # It is set on a task that was cancelled when already due to run, and cleared as soon as it does.
    lost = [task for task in asyncio.all_tasks() if getattr(task, "_must_cancel", False)]
    for _ in range(_TURNS_TO_RUN):
        await asyncio.sleep(0)
        lost = [task for task in lost if getattr(task, "_must_cancel", False)]
    for task in lost:
        asyncio.Future.cancel(task)


def on_signal(number: int, callback: Callable[[], object]) -> None:
    """Have the running loop call it at each such signal. A child that a step forks doesn't inherit this."""
    _displaced.setdefault(number, signal.getsignal(number))
    asyncio.get_running_loop().add_signal_handler(number, callback)
    # The loop hears of signals through its socket, so the handler itself is free for this.
    signal.signal(number, lambda *_: signals_received.add(number))


def _before_fork() -> None:
    """A signal sent to the child must wait until it has its own handlers, or it would be lost or reach our loop."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_displaced))


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    if _displaced:
        signal.set_wakeup_fd(-1)
    while _displaced:
        signal.signal(*_displaced.popitem())
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
