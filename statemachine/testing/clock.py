"""A clock that stands still until it is moved, so that a run reads the same times in every test."""

import asyncio
from collections.abc import Callable
from typing import Final

from jalon.common.times import SECOND
from jalon.statemachine.core.clock import Clock, Timer

# 2030-01-01 00:00 UTC.
START: Final = 1_893_456_000 * SECOND


class ManualClock(Clock):
    """An alarm that nobody advances to rings after its real delay, so a step that hangs still times out."""

    def __init__(self) -> None:
        self._now = START
        self._alarms: dict[tuple[int, Callable[[], None]], asyncio.TimerHandle] = {}

    def now(self) -> int:
        return self._now

    def call_at(self, when: int, callback: Callable[[], None]) -> Timer:
        loop, alarm = asyncio.get_running_loop(), (when, callback)
        # A busy run sets the same alarm again and again, which must not put it off for ever.
        earlier = self._alarms.get(alarm)
        rings_at = earlier.when() if earlier else loop.time() + (when - self._now) / SECOND
        self._alarms[alarm] = timer = loop.call_at(rings_at, self.move_to, when)
        return timer

    def move_to(self, when: int) -> None:
        """Go forward to `when`, and ring the alarms on the way, in order."""
        self._now = max(self._now, when)
        for alarm in sorted((alarm for alarm in self._alarms if alarm[0] <= self._now), key=lambda alarm: alarm[0]):
            timer = self._alarms.pop(alarm)
            if not timer.cancelled():
                timer.cancel()
                alarm[1]()
