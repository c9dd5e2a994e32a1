"""Points in time, which Jalon keeps as microseconds since 1970."""

from datetime import UTC, datetime, timedelta
from typing import Final

SECOND: Final = 1_000_000
_EPOCH: Final = datetime.fromtimestamp(0, UTC)


def to_datetime(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def earliest(*times: int | None) -> int | None:
    return min((at for at in times if at is not None), default=None)
