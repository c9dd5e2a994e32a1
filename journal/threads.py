"""Threads for a process that may be at its limit of threads, and may have to exit while one of them is stuck."""

import asyncio
import functools
import threading
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any, Final, ParamSpec, TypeVar

from jalon.journal.errors import NoThread

P = ParamSpec("P")
T = TypeVar("T")

_SHUTDOWN_SECONDS: Final = 2.0


class _Daemon(threading.Thread):
    """Doesn't delay exit, but hides that once it runs, so that threads started by a step don't inherit `daemon`."""

    _has_begun = False

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not self._has_begun

    def run(self) -> None:
        self._has_begun = True
        super().run()


def start_thread(name: str, work: Callable[[], object]) -> bool:
    """Start a daemon thread, or return False if the process is at its limit of threads."""
    try:
        _Daemon(target=work, name=name, daemon=True).start()
    except RuntimeError:
        return False
    return True


class ThreadPool(futures.ThreadPoolExecutor):
    """A pool that never runs work which it refused. The standard one queues work before it fails to start a thread.

    It inherits from the standard pool only because asyncio requires that type of a loop's default executor.
    """

    def __init__(self, limit: int, name: str) -> None:
        self.limit = limit
        self.size = 0
        self._name = name
        # Neither of these needs a lock, which a KeyboardInterrupt could leave held.
        self._queue: SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._unfinished: set[futures.Future[Any]] = set()
        self._is_shut = False

    def ensure_idle(self) -> bool:
        """Start another thread if one is needed, and return whether new work would begin at once."""
        if len(self._unfinished) >= self.size < self.limit and start_thread(self._name, self._serve):
            self.size += 1
        return len(self._unfinished) < self.size

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Queue work for the next free thread. If this raises, the work never runs."""
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if not self.ensure_idle() and not self.size:
            raise NoThread
        future: futures.Future[T] = futures.Future()
        self._unfinished.add(future)
        self._queue.put((future, functools.partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Let the threads end once the queue is empty. With `wait`, wait for them briefly."""
        self._is_shut = True
        self._queue.put(None)
        if wait:
            futures.wait(self._unfinished.copy(), _SHUTDOWN_SECONDS)

    def _serve(self) -> None:
        while item := self._queue.get():
            fulfil(*item, before_telling=self._unfinished.discard)
            del item
        self._queue.put(None)


def fulfil(
    future: futures.Future[T], work: Callable[[], T], before_telling: Callable[[futures.Future[T]], object] = id
) -> None:
    """Give `future` the outcome of `work`, which doesn't run if the future was cancelled."""
    try:
        try:
            if not future.set_running_or_notify_cancel():
                return
            result = work()
        finally:
            before_telling(future)
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


async def in_own_thread(name: str, work: Callable[[], T], if_unwanted: Callable[[T], object] = id) -> T:
    """Run `work` on a new thread. Cancelling returns at once, and a later result is passed to `if_unwanted`."""
    future: futures.Future[T] = futures.Future()
    if not start_thread(name, lambda: fulfil(future, work)):
        raise NoThread
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda _: future.cancelled() or future.exception() or if_unwanted(future.result()))
        raise
