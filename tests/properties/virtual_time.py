"""An event loop that skips to its next timer, so that a simulation takes no time and always goes one way."""

import asyncio
import selectors

from properties.outside import Broken

_MAX_TURNS = 50_000


class _Skipping(selectors.DefaultSelector):
    now = 0.0
    turns = 0

    def select(self, timeout=None):
        if timeout is None:
            raise Broken("The run hangs: nothing is left that could wake it.")
        self.turns += 1
        if self.turns > _MAX_TURNS:
            raise Broken(f"The run spins: it has not ended after {_MAX_TURNS:,} turns of the loop.")
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Skipping())

    def time(self):
        return self._selector.now


def run_in_virtual_time(coroutine):
    loop = _Loop()
    # What a broken run leaves behind is of no interest, and may never end.
    loop.set_exception_handler(lambda *_: None)
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


class LoopClock:
    """The engine's clock, in step with the loop's, plus the time that no process was running."""

    def __init__(self, start):
        self._start = start
        self._loop = None

    def now(self):
        # Remembered, so that a step's thread can read the time too.
        self._loop = self._loop or asyncio.get_running_loop()
        return self._start + round(self._loop.time() * 1e6)

    def call_at(self, when, callback):
        return asyncio.get_running_loop().call_at((when - self._start) / 1e6, callback)

    def move_to(self, when):
        self._start += max(when - self.now(), 0)
