"""Reading a rate that a person wrote, and writing one."""

import math
import re
from typing import Final

from jalon.common.durations import read_seconds
from jalon.common.times import SECOND

RATE_ADVICE: Final = "Write it like 10/s, 600/m, 1000/h or 5/10s."
_RATE: Final = re.compile(r"\s*(\d+(?:\.\d+)?(?:e-\d\d?)?)\s*(?:/\s*(\S.*))?", re.ASCII)
_UNITS: Final = (("d", 86400 * SECOND), ("h", 3600 * SECOND), ("m", 60 * SECOND), ("s", SECOND), ("ms", 1000))
_LONGEST_US: Final = 2**55


def read_rate(rate: object) -> tuple[int, int] | None:
    """Return a count and its period in microseconds. A bare number is by the second, and `0.5/s` is 1 in 2 s."""
    match = _RATE.fullmatch(str(rate).lower())
    if not match or not 0 < (count := float(match[1])) < 2**53:
        return None
    unit = match[2] or "s"
    seconds = read_seconds(unit if unit[0].isdigit() else f"1{unit}")
    if not seconds or not math.isfinite(seconds):
        return None
    whole, period_us = (int(count), seconds * SECOND) if count.is_integer() else (1, seconds * SECOND / count)
    return (whole, max(round(period_us), 1)) if period_us < _LONGEST_US else None


def describe_rate(count: int, period_us: int) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if not period_us % size), ("s", SECOND))
    return f"{count}/{unit}" if period_us == size else f"{count}/{period_us / size:g}{unit}"
