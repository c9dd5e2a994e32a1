"""Dates, times and durations as people write them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Final

from jalon.common.durations import read_timedelta
from jalon.specs.tables.rows import AmbiguousValue, BadValue

# Not `calendar.month_name`, which follows the locale: a file must mean the same on every machine.
_MONTH_NAMES: Final = "january february march april may june july august september october november december"
_MONTHS: Final = {name[:size]: at for at, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, None)}
_THEN_TIME: Final = r"(?:(?:T|,?\s+)(?P<time>.+))?"
_DAY: Final = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR: Final = r"(?P<year>\d{4})"
_CERTAIN: Final = [
    re.compile(pattern + _THEN_TIME, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
        rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
        rf"{_DAY}\. ?(?P<month>\d\d?)\. ?{_YEAR}",
        rf"{_DAY}\.?[ -](?P<month>[a-z]+)[.,]?[ -]{_YEAR}",
        rf"(?P<month>[a-z]+)\.? {_DAY},? {_YEAR}",
    )
]
_EITHER_ORDER: Final = re.compile(rf"(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]{_YEAR}{_THEN_TIME}")
_SHORT_YEAR: Final = re.compile(r"\d\d?[-/. ]\w{1,9}[-/. ]\d\d(?!\d)")
_TIME: Final = re.compile(
    r"(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)?\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|[-+]\d\d(?::?\d\d)?)?"
)


def list_orders(text: str) -> dict[str, date]:
    """What a text such as 01/02/2024 means with the `day` first and with the `month` first."""
    readings = {}
    if match := _EITHER_ORDER.fullmatch(text):
        first, second, year = int(match["first"]), int(match["second"]), int(match["year"])
        for order, month, day in (("day", second, first), ("month", first, second)):
            with suppress(ValueError):
                readings[order] = date(year, month, day)
    return readings


def read_date(text: str, find_order: Callable[[], str | None], format: str | None) -> date:
    # `fromisoformat` alone would take a week, or the first eight digits of a timestamp, for a date.
    if text[7:8] == "-" and not format:
        with suppress(ValueError):
            return date.fromisoformat(text)
    moment = read_datetime(text, find_order, format)
    if moment.time() != time():
        raise BadValue("has a time of day, but only a date is wanted. Remove the time.")
    return moment.date()


def read_datetime(text: str, find_order: Callable[[], str | None], format: str | None) -> datetime:
    """`find_order` gives the column's order of day and month. It is asked only when both would do."""
    if format:
        return _read_in_format(text, format)
    # `fromisoformat` takes any character between date and time, and so reads some long numbers too.
    if text[10:11] in ("T", " "):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    day, clock = _split(text, find_order)
    return datetime.combine(day, read_time(clock) if clock else time())


def _read_in_format(text: str, format: str) -> datetime:
    """A time of day may follow. ISO 8601 is taken too, since that is how a sheet's or a database's own dates come."""
    for day, clock in ((text, ""), *((text[:at], text[at + 1 :]) for at, it in enumerate(text[:40]) if it == " ")):
        with suppress(ValueError, BadValue):
            moment = datetime.strptime(day, format)
            return datetime.combine(moment.date(), read_time(clock)) if clock else moment
    with suppress(ValueError):
        if text[4:5] == text[7:8] == "-":
            return datetime.fromisoformat(text)
    raise BadValue(f"is not a date in the format {format}. Correct it, or --date-format.")


def _split(text: str, find_order: Callable[[], str | None]) -> tuple[date, str | None]:
    for pattern in _CERTAIN:
        if match := pattern.fullmatch(text):
            with suppress(ValueError):
                month = _MONTHS.get(match["month"].lower()) or int(match["month"])
                return date(int(match["year"]), month, int(match["day"])), match["time"]
    match, readings = _EITHER_ORDER.fullmatch(text), list_orders(text)
    if not match or not readings:
        problem = "has a year of two digits" if _SHORT_YEAR.match(text) else "is not a date"
        raise BadValue(f"{problem}. Write it like 2024-01-31, or say how it is written, as in --date-format %d/%m/%y.")
    order = next(iter(readings)) if len(set(readings.values())) == 1 else find_order()
    if order is None:
        raise AmbiguousValue(
            "could have the day or the month first, and its column doesn't settle which. "
            f"Write {readings['day']} or {readings['month']}, or give --date-format "
            + " or ".join(text[match.end("first")].join(it) for it in (("%d", "%m", "%Y"), ("%m", "%d", "%Y")))
        )
    return readings[order], match["time"]


def read_time(text: str) -> time:
    match = _TIME.fullmatch(text.upper())
    if match and (int(match["hour"]) <= 12 if match["half"] else match["rest"]):
        hour = int(match["hour"])
        if match["half"]:
            hour = hour % 12 + 12 * (match["half"] == "PM")
        with suppress(ValueError):
            return time.fromisoformat(f"{hour:02}{match['rest'] or ':00'}{(match['zone'] or '').replace('UTC', 'Z')}")
    raise BadValue("has no valid time of day. Write it like 14:30, 2:30 PM or 14:30:00+01:00.")


def read_duration(text: str, read_seconds: Callable[[], float]) -> timedelta:
    if re.fullmatch(r"\d+:\d\d", text):
        raise AmbiguousValue(f"could be hours or minutes. Write {text}:00 or 0:{text.zfill(5)}.")
    try:
        duration = read_timedelta(text)
        return timedelta(seconds=read_seconds()) if duration is None else duration
    except AmbiguousValue:
        raise
    except (BadValue, OverflowError):
        raise BadValue("is not a duration. Write it like 90s, 1h30m, 1:30:00 or PT90M.") from None
