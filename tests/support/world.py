"""A journal, a clock and an effects file, for tests that run the engine in their own process."""

import asyncio
import time

import jalon
from jalon.statemachine.core.clock import Clock, to_microseconds
from jalon.statemachine.core.errors import SimulatedCrash as Crash


class SkippingClock(Clock):
    """Real time, plus whatever the test has skipped."""

    def __init__(self):
        self._skipped = 0
        self._timers = []

    def now(self):
        return super().now() + self._skipped

    def call_at(self, when, callback):
        timer = super().call_at(when, callback)
        self._timers.append((when, callback, timer))
        return timer

    def set_back(self, duration):
        self._skipped -= to_microseconds(duration)

    def advance(self, duration):
        self._skipped += to_microseconds(duration)
        for when, callback, timer in list(self._timers):
            if when <= self.now() and not timer.cancelled():
                timer.cancel()
                callback()


async def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := await outcome if asyncio.iscoroutine(outcome := condition()) else outcome):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.005)
    return found


class World:
    """Each call opens an engine of its own, so that nothing but the journal carries over."""

    def __init__(self, folder, url=None):
        self.db = url or folder / "journal.db"
        self.clock = SkippingClock()
        self._effects = folder / "effects"
        self._effects.touch()

    def mark(self, text):
        with self._effects.open("a") as file:
            file.write(f"{text}\n")

    @property
    def effects(self):
        return self._effects.read_text().splitlines()

    def crash_once(self, effect):
        self.mark(effect)
        if self.effects.count(effect) == 1:
            raise Crash

    def engine(self, **options):
        return jalon.Engine(self.db, clock=self.clock, **options)

    async def run(self, call, **options):
        async with self.engine() as engine:
            return await engine.run(call, id="run", **options)

    async def crash(self, call):
        try:
            run = await self.run(call)
        except Crash:
            return
        raise AssertionError(f"it didn't crash: {run}")

    def __getattr__(self, method):
        """`world.resume()`, `world.approve("r1")` and so on, on the run called "run"."""

        async def on_a_new_engine(*args, **options):
            async with self.engine() as engine:
                return await getattr(engine, method)("run", *args, **options)

        return on_a_new_engine
