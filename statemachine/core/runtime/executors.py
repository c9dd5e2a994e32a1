"""Tracks the threads that an async step starts, as with `asyncio.to_thread`, so that its owner outlives them."""

import asyncio
import functools
from collections.abc import Callable
from concurrent import futures
from typing import Any

from jalon.journal.threads import fulfil
from jalon.statemachine.core.runtime.context import RUNNING, StepContext


class _Watched:
    def __init__(self, run_in_executor: Callable[..., "asyncio.Future[Any]"]) -> None:
        self._run_in_executor = run_in_executor

    def __call__(
        self, executor: futures.Executor | None, func: Callable[..., Any], *args: Any
    ) -> "asyncio.Future[Any]":
        step = RUNNING.get()
        if not isinstance(step, StepContext):
            return self._run_in_executor(executor, func, *args)
        if executor is None or type(executor) is futures.ThreadPoolExecutor:
            future = self._run_or_refuse(step, executor, functools.partial(func, *args))
        else:
            future = self._run_in_executor(executor, func, *args)
        step.offloaded = step.offloaded or set()
        step.offloaded.add(future)
        future.add_done_callback(step.offloaded.discard)
        # Shielded, so that it stays pending for as long as its thread runs.
        return asyncio.shield(future)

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
