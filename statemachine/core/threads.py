"""Seeing the threads that async steps start, since cancelling a step doesn't end them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from jalon.statemachine.core.calls import RUNNING
from jalon.statemachine.core.flights import StepContext


class _Watched:
    def __init__(self, run_in_executor: Callable[..., "asyncio.Future[Any]"]) -> None:
        self._run_in_executor = run_in_executor

    def __call__(self, executor: Executor | None, func: Callable[..., Any], *args: Any) -> "asyncio.Future[Any]":
        future = self._run_in_executor(executor, func, *args)
        step = RUNNING.get()
        if not isinstance(step, StepContext):
            return future
        step.offloaded.add(future)
        future.add_done_callback(step.offloaded.discard)
        # Shielded, so that it stays pending for as long as its thread runs.
        return asyncio.shield(future)


def watch_executors() -> None:
    """Wrap the one method under `asyncio.to_thread`. Replacing the default executor would lose the user's own."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop.run_in_executor, _Watched):
        loop.run_in_executor = _Watched(loop.run_in_executor)  # type: ignore[method-assign, assignment]
