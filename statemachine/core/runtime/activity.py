"""Tells when embedded code has nothing left to do, by watching what it schedules on the event loop.

asyncio has no hook for that. So while any code is embedded, the loop's scheduling methods are wrapped, and each call
is charged to the code in whose context it will run.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any, Final

_NEAR_SECONDS: Final = 1.0
_METHODS: Final = ("call_soon", "call_at", "call_later")


class Activity:
    """`has_run` is set whenever the code is about to run. If it stays clear for a turn of the loop, it is idle."""

    def __init__(self) -> None:
        self.has_run = False
        self.on_run: Callable[[], object] | None = None
        self.threads: set[asyncio.Future[Any]] = set()
        # The loop's time at which the last of the code's short timers is due.
        self.timer_at = 0.0

    def note_run(self) -> None:
        self.has_run = True
        if on_run := self.on_run:
            self.on_run = None
            on_run()

    def note_thread(self, future: "asyncio.Future[Any]") -> None:
        self.threads.add(future)
        future.add_done_callback(self.threads.discard)


EMBEDDED: Final[ContextVar[Activity | None]] = ContextVar("jalon embedded", default=None)

_watchers: Final[Counter[asyncio.AbstractEventLoop]] = Counter()
_replaced: Final[dict[asyncio.AbstractEventLoop, dict[str, tuple[Any, Any]]]] = {}


@contextmanager
def watching(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    if not _watchers[loop]:
        wrappers = _wrappers(loop)
        _replaced[loop] = {name: (vars(loop).get(name), wrappers[name]) for name in _METHODS}
        vars(loop).update(wrappers)
    _watchers[loop] += 1
    try:
        yield
    finally:
        _watchers[loop] -= 1
        if not _watchers[loop]:
            del _watchers[loop]
            for name, (earlier, ours) in _replaced.pop(loop).items():
                # Another library may have wrapped ours since.
                if vars(loop).get(name) is ours:
                    setattr(loop, name, earlier) if earlier else delattr(loop, name)


def _wrappers(loop: asyncio.AbstractEventLoop) -> dict[str, Any]:
    soon, at, later = loop.call_soon, loop.call_at, loop.call_later

    def call_soon(callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:
        if activity := EMBEDDED.get() if context is None else context.get(EMBEDDED):
            activity.note_run()
        return soon(callback, *args, context=context)

    def note_timer(delay: float) -> None:
        if delay <= _NEAR_SECONDS and (activity := EMBEDDED.get()):
            activity.timer_at = max(activity.timer_at, loop.time() + delay)

    def call_at(when: float, callback: Any, *args: Any, context: Context | None = None) -> asyncio.TimerHandle:
        note_timer(when - loop.time())
        return at(when, callback, *args, context=context)

    def call_later(delay: float, callback: Any, *args: Any, context: Context | None = None) -> asyncio.TimerHandle:
        note_timer(delay)
        return later(delay, callback, *args, context=context)

    return {"call_soon": call_soon, "call_at": call_at, "call_later": call_later}
