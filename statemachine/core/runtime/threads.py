"""The threads that sync steps run in. A thread can't be cancelled, so each is tracked until it ends."""

import asyncio
import contextvars
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any, Final

from jalon.journal.format.entries import Effect
from jalon.journal.threads import ThreadPool

STEP_THREADS: Final = "jalon-step"
_MAX_THREADS: Final = 1024
# Room may also come from outside the engine, with no notice.
_RETRY_SECONDS: Final = 0.25
_BRIEF_SECONDS: Final = 0.0005


class StepThreads(ThreadPool):
    def __init__(self) -> None:
        super().__init__(_MAX_THREADS, STEP_THREADS)
        self.running: dict[futures.Future[Any], tuple[str, Effect]] = {}
        self._by_key: dict[str, futures.Future[Any]] = {}
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._has_warned = False

    @property
    def effectful(self) -> dict[futures.Future[Any], str]:
        """What is running for steps with an effect, and for which run. Its owner must outlive it."""
        return {thread: run_id for thread, (run_id, effect) in self.running.copy().items() if effect != "none"}

    async def await_room(self) -> None:
        """Return when `ensure_idle` is worth trying again."""
        if self.size < self.limit and not self._has_warned:
            self._has_warned = True
            logging.getLogger("jalon").warning("This process can start no more threads, so sync steps wait for one.")
        self._waiters.append(waiter := asyncio.get_running_loop().create_future())
        await asyncio.wait([waiter], timeout=_RETRY_SECONDS)
        if waiter.cancel():
            self._waiters.remove(waiter)

    async def run(self, key: str, run_id: str, effect: Effect, work: Callable[[], Any], *, is_alone: bool) -> Any:
        """Run `work` in a thread, once any thread of the step's earlier attempt has ended.

        If the step `is_alone` in its engine, the event loop first waits for it briefly, to spare being woken.
        """
        earlier = self._by_key.get(key)

        def in_turn() -> Any:
            if earlier:
                futures.wait([earlier])
            return work()

        thread = self._by_key[key] = self.submit(contextvars.copy_context().run, in_turn)
        self.track(thread, run_id, effect)
        try:
            if not (is_alone and _ends_soon(thread)):
                return await asyncio.wrap_future(thread)
            # What the step has left for the loop, such as its chunks and its spending, comes before its outcome.
            await asyncio.sleep(0)
            return thread.result()
        finally:
            thread.add_done_callback(lambda _: self._by_key.get(key) is thread and self._by_key.pop(key, None))
            if self._waiters:
                self._waiters.popleft().set_result(None)

    def note_waiting_for_loop(self) -> None:
        """A step's thread is about to wait for the event loop. A test's pool, which holds the loop up, must know."""

    def track(self, thread: futures.Future[Any], run_id: str, effect: Effect) -> None:
        self.running[thread] = run_id, effect
        thread.add_done_callback(self.running.pop)


def _ends_soon(thread: futures.Future[Any]) -> bool:
    # The future's own wait would wake this thread while the other still has callbacks to run, and holds the GIL.
    (ended := threading.Lock()).acquire()
    thread.add_done_callback(lambda _: ended.release())
    return ended.acquire(timeout=_BRIEF_SECONDS)
