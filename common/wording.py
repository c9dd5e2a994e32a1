"""Times, durations and counts as people read them, the same in the terminal, the dashboard and reports."""

from datetime import datetime
from typing import Final

from jalon.common.times import to_datetime

_UNITS: Final = ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))


def wall_time(moment: datetime) -> str:
    """In its own zone, which is not named."""
    return f"{moment:%Y-%m-%d %H:%M:%S}"


def local_time(moment: datetime | int) -> str:
    return wall_time((to_datetime(moment) if isinstance(moment, int) else moment).astimezone())


def zoned_time(moment: datetime) -> str:
    return f"{wall_time(moment)} {moment:%Z}"


def utc_time(at: int) -> str:
    return zoned_time(to_datetime(at))


def duration(seconds: float) -> str:
    for size, unit, lesser_size, lesser in _UNITS:
        if seconds >= size:
            count, rest = divmod(int(seconds), size)
            return f"{count:,} {unit}" + (f" {rest // lesser_size} {lesser}" if rest >= lesser_size else "")
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"


def count_of(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or f'{one}s'}"


def missing_extra(what: str, extra: str, error: ImportError) -> str:
    return f"{what} needs the `{extra}` extra ({error}). In Jalon's source folder, run: pip install '.[{extra}]'"
