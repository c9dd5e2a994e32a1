"""When a schedule fires. Times are microseconds since 1970, and bad text raises ValueError with an example."""

from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Final, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from msgspec import Struct

from jalon.common.times import SECOND, from_datetime, to_datetime
from jalon.specs.cron import Cron, instant_of
from jalon.specs.intervals import read_interval

DEFAULT_ZONE: Final = "UTC"
_LONGEST_INTERVAL_SECONDS: Final = 10 * 366 * 86400


class Timing(Struct, frozen=True, omit_defaults=True):
    """`us` is the length of an `every`, or the instant of an `at`. Schedules store this, so its fields stay."""

    kind: Literal["cron", "every", "at"]
    text: str
    zone: str = DEFAULT_ZONE
    us: int = 0

    def after(self, moment: int) -> int | None:
        """Its first time that is later than `moment`, which for an interval is where the count starts."""
        if self.kind == "every":
            return moment + self.us
        if self.kind == "at":
            return self.us if self.us > moment else None
        found = Cron(self.text).after(self.local(moment), read_zone(self.zone))
        return None if found is None else from_datetime(found)

    def local(self, moment: int) -> datetime:
        return to_datetime(moment).astimezone(read_zone(self.zone))

    def end_of_day(self, moment: int) -> int:
        midnight = datetime.combine(self.local(moment).date() + timedelta(days=1), time())
        return from_datetime(instant_of(midnight, read_zone(self.zone)))

    def is_same(self, other: "Timing") -> bool:
        """Whether it names the same times, however it is written."""
        if self.kind == other.kind == "cron":
            return (self.text.upper(), self.zone) == (other.text.upper(), other.zone)
        return (self.kind, self.us) == (other.kind, other.us)


def read_timing(when: str, zone: str | None = None) -> Timing:
    """From `every 5m`, `at 2030-06-01T09:00`, or a cron expression, which `cron` may precede."""
    zone = DEFAULT_ZONE if zone is None else zone.strip()
    read_zone(zone)
    text = " ".join(when.split())
    word, _, rest = text.partition(" ")
    if word.lower() in ("at", "once"):
        # Rounded up, so that it never starts early.
        return Timing("at", text, zone, -(-read_time(rest, zone) // SECOND) * SECOND)
    if word.lower() == "cron":
        Cron(rest)
        return Timing("cron", rest, zone)
    amount = rest if word.lower() == "every" else text
    # With no `every`, 09:00:00 more likely means a time of day than nine hours.
    seconds = None if ":" in word else read_interval(amount)
    if seconds is None and word.lower() != "every":
        return read_timing(f"cron {text}", zone)
    if seconds is None or not 1 <= seconds <= _LONGEST_INTERVAL_SECONDS:
        raise ValueError(
            f"{amount!r:.80} is not an interval from 1 second to 10 years. Write it like 90s, 5m, 1h30m or '2 days'."
        )
    return Timing("every", text, zone, round(seconds * SECOND))


def read_zone(name: str) -> tzinfo:
    try:
        return UTC if name.upper() == DEFAULT_ZONE else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r:.80} is not a time zone. Write it like Europe/Paris or America/New_York.") from None


def read_time(text: str, zone: str) -> int:
    """ISO 8601. With no offset, it is a time on the wall in `zone`."""
    place = read_zone(zone)
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        moment = datetime.min
    if not 1970 <= moment.year < 9000:
        raise ValueError(f"{text!r:.80} is not a time. Write it like 2030-06-01T09:00 or 2030-06-01T09:00:00+02:00.")
    return from_datetime(moment if moment.tzinfo else instant_of(moment, place))
