"""Time, in microseconds since 1970. The engine is handed a clock, so that tests can move it."""

import asyncio
import math
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Final, Protocol

from jalon.common.durations import NUMBER, read_seconds
from jalon.common.times import SECOND
from jalon.statemachine.core.errors import InvalidInput

Duration = float | timedelta | str

_MAX_SECONDS: Final = 1000 * 365 * 86400


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    def now(self) -> int:
        return time.time_ns() // 1000

    def call_at(self, when: int, callback: Callable[[], None]) -> Timer:
        return asyncio.get_running_loop().call_later((when - self.now()) / SECOND, callback)


async def wait_at_most(clock: Clock, duration_us: int, event: asyncio.Event) -> None:
    """Wait for `event`, and set it if the time passes first."""
    timer = clock.call_at(clock.now() + duration_us, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()


def to_microseconds(duration: Duration) -> int:
    """Seconds, a timedelta, or text such as `90s` or `1h30m`. A duration in the past counts as none."""
    seconds: object = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(duration, str):
        seconds = float(duration.strip()) if re.fullmatch(NUMBER, duration.strip()) else read_seconds(duration)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise InvalidInput(f"{duration!r} is not a duration. Write it like 500ms, 90s, 30m, 1h30m or 2d.")
    if seconds > _MAX_SECONDS:
        raise InvalidInput(f"The duration {duration!r} is over the limit of 1,000 years.")
    return round(max(seconds, 0) * SECOND)


def optional_microseconds(duration: Duration | None) -> int | None:
    return None if duration is None else to_microseconds(duration)
