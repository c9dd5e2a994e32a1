"""The threads of steps: those that sync steps run in, and those that async steps start. None can be cancelled."""

import asyncio
import contextvars
import functools
import logging
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, Final

from jalon.journal.threads import ThreadPool, fulfil
from jalon.statemachine.core.runtime.context import RUNNING, StepContext

STEP_THREADS: Final = "jalon-step"
_MAX_THREADS: Final = 1024
# Room may also come from outside the engine, with no notice.
_RETRY_SECONDS: Final = 0.25


class StepThreads(ThreadPool):
    def __init__(self) -> None:
        super().__init__(_MAX_THREADS, STEP_THREADS)
        self.running: dict[futures.Future[Any], StepContext] = {}
        self._by_key: dict[str, futures.Future[Any]] = {}
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._has_warned = False

    @property
    def effectful(self) -> dict[futures.Future[Any], str]:
        """What is running for steps with an effect, and for which run. Its owner must outlive it."""
        return {thread: step.run_id for thread, step in self.running.copy().items() if step.effect != "none"}

    async def await_room(self) -> None:
        """Return when `ensure_idle` is worth trying again."""
        if self.size < self.limit and not self._has_warned:
            self._has_warned = True
            logging.getLogger("jalon").warning("This process can start no more threads, so sync steps wait for one.")
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await asyncio.wait([waiter], timeout=_RETRY_SECONDS)
        if waiter.cancel():
            self._waiters.remove(waiter)

    async def run(self, step: StepContext, work: Callable[[], Any]) -> Any:
        """It starts once the thread of the step's earlier attempt has ended."""
        key, earlier = step.key, self._by_key.get(step.key)

        def in_turn() -> Any:
            if earlier:
                futures.wait([earlier])
            return work()

        thread = self._by_key[key] = self.submit(contextvars.copy_context().run, in_turn)
        self.keep_track(step, thread)
        try:
            return await asyncio.wrap_future(thread)
        finally:
            thread.add_done_callback(lambda _: self._by_key.get(key) is thread and self._by_key.pop(key, None))
            if self._waiters:
                self._waiters.popleft().set_result(None)

    def keep_track(self, step: StepContext, thread: futures.Future[Any]) -> None:
        self.running[thread] = step
        thread.add_done_callback(self.running.pop)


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
        step.scope.execution.host.threads.keep_track(step, thread)
        return asyncio.wrap_future(thread)


def watch_executors() -> None:
    """Wrap the one method under `asyncio.to_thread`. Replacing the default executor would lose the user's own."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop.run_in_executor, _Watched):
        loop.run_in_executor = _Watched(loop.run_in_executor)  # type: ignore[method-assign, assignment]
