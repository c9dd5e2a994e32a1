"""Cron expressions of five, six or seven fields, and the instants that they name in a zone."""

import re
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Final

from cronsim import CronSim, CronSimError

_EXAMPLE: Final = "Write it like '30 9 * * MON-FRI': minute, hour, day of the month, month, day of the week."
_YEARS: Final = range(1970, 2200)
_MAX_CHARACTERS: Final = 1000
_SHORTHANDS: Final = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * SUN",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}


class Cron:
    """Raises ValueError, with an example. Six fields add seconds first, and seven the year last."""

    def __init__(self, expression: str) -> None:
        text = expression.strip().upper()
        fields = ["*" if field == "?" else field for field in _SHORTHANDS.get(text, text).split()]
        try:
            if len(text) > _MAX_CHARACTERS:
                raise ValueError(f"it is over {_MAX_CHARACTERS:,} characters long")
            if not 5 <= len(fields) <= 7:
                raise ValueError(f"it has {len(fields)} field{'s' * (len(fields) != 1)}, not 5, 6 or 7")
            self._years = _read_years(fields.pop()) if len(fields) == 7 else None
            if len(fields) == 5:
                fields.insert(0, "0")
            else:
                fields[5] = ",".join(map(_from_sunday_as_one, fields[5].split(",")))
            fields[5] = re.sub(r"(?<!SUN)(?<!0)-SUN", "-7", fields[5])
            self._fields = " ".join(fields)
            CronSim(self._fields, datetime.min)
        except (ValueError, CronSimError) as error:
            why = str(error)[:1].lower() + str(error)[1:]
            raise ValueError(f"{expression!r:.80} is not a cron expression: {why}. {_EXAMPLE}") from None
        # As in Debian's cron: a job with `*` in its hour or minute follows real time through a change of the clocks.
        self._follows_the_wall = not any(field.startswith("*") for field in fields[1:3])

    def after(self, moment: datetime, zone: tzinfo) -> datetime | None:
        """The first of its instants that is later than `moment`, in UTC."""
        start, moment = moment.astimezone(zone), moment.astimezone(UTC)
        while (found := self._first_from(start, moment, zone)) and self._years is not None:
            year = found.astimezone(zone).year
            if year in self._years:
                break
            coming = min((later for later in self._years if later > year), default=None)
            if coming is None:
                return None
            start = datetime(coming, 1, 1, tzinfo=zone) - timedelta(seconds=1)
        return found

    def _first_from(self, start: datetime, moment: datetime, zone: tzinfo) -> datetime | None:
        times = CronSim(self._fields, start.replace(tzinfo=None, fold=0) if self._follows_the_wall else start)
        instants = (time.astimezone(UTC) if time.tzinfo else instant_of(time, zone) for time in times)
        # From inside a repeated hour, the next time on the wall can be in the past.
        return next((instant for instant in instants if instant > moment), None)


def instant_of(wall: datetime, zone: tzinfo) -> datetime:
    """In UTC: a repeated time's first occurrence, and for a skipped one the first instant after the gap."""
    while (instant := wall.replace(tzinfo=zone, fold=0).astimezone(UTC)).astimezone(zone).replace(tzinfo=None) != wall:
        wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)
    return instant


def _from_sunday_as_one(term: str) -> str:
    def shift(number: re.Match[str]) -> str:
        if not 1 <= int(number[0]) <= 7:
            raise ValueError("with 6 or 7 fields, days of the week go from 1 (Sunday) to 7; names are safer")
        return str(int(number[0]) - 1)

    days, mark, rest = term.partition("#" if "#" in term else "/")
    days = re.sub(r"[0-9]+", shift, days)
    # Left open, the step would run on to 7, which is Sunday again.
    return f"{days}-6/{rest}" if mark == "/" and days.isalnum() else f"{days}{mark}{rest}"


def _read_years(field: str) -> set[int] | None:
    if field == "*":
        return None
    years: set[int] = set()
    for term in field.split(","):
        match = re.fullmatch(r"(?:\*|([0-9]{4})(?:-([0-9]{4}))?)(?:/([1-9][0-9]?))?", term)
        first = int(match[1] or _YEARS[0]) if match else 0
        last = int(match[2] or (first if match[1] and not match[3] else _YEARS[-1])) if match else 0
        if not match or first > last or first not in _YEARS or last not in _YEARS:
            raise ValueError(f"bad year, which goes from {_YEARS[0]} to {_YEARS[-1]}")
        years.update(range(first, last + 1, int(match[3] or 1)))
    return years
