"""Reading a duration that a person wrote. Each caller decides what a bare number means, and sets its own bounds."""

import math
import re
from contextlib import suppress
from datetime import timedelta
from typing import Final

import msgspec

_SPELLINGS: Final = {
    "milliseconds": "ms",
    "seconds": "s sec secs second seconds seconde secondes",
    "minutes": "m mn min mins minute minutes",
    "hours": "h hr hrs hour hours heure heures",
    "days": "d j day days jour jours",
    "weeks": "w week weeks semaine semaines",
}
# Maps each way to write a unit to the name that `timedelta` has for it.
UNITS: Final = {spelling: unit for unit, spellings in _SPELLINGS.items() for spelling in spellings.split()}
NUMBER: Final = r"\d+(?:\.\d+)?"
_PART: Final = rf"({NUMBER}) ?({'|'.join(sorted(UNITS, key=len, reverse=True))}) ?"
_CLOCK: Final = r"(?:(\d+) days?,? )?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"


def read_timedelta(text: str) -> timedelta | None:
    """Read `500ms`, `1h30m`, `2 days`, `1:30:00` or `PT90M`. Raises OverflowError if no timedelta can hold it."""
    text = " ".join(text.lower().split())
    if re.fullmatch(f"(?:{_PART})+", text):
        return sum((timedelta(**{UNITS[unit]: float(count)}) for count, unit in re.findall(_PART, text)), timedelta())
    if match := re.fullmatch(_CLOCK, text):
        days, hours, minutes, seconds = map(float, match.groups("0"))
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    with suppress(msgspec.ValidationError, UnicodeEncodeError):
        return msgspec.convert(text, timedelta)
    return None


def read_seconds(text: str) -> float | None:
    """Read a length of time, which can't be negative. One that is too long for a timedelta is infinite."""
    try:
        duration = read_timedelta(text)
    except OverflowError:
        return math.inf
    return None if duration is None or duration < timedelta() else duration.total_seconds()
