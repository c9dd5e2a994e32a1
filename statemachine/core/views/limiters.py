"""Limiters as their users see them."""

import dataclasses
from datetime import datetime
from typing import Any, Final

from jalon.common.rates import describe_rate
from jalon.common.times import to_datetime
from jalon.journal.limiters.records import key_of
from jalon.journal.queries import limiters
from jalon.journal.store.reader import Reader

_MOST_KEYS: Final = 100


@dataclasses.dataclass(frozen=True)
class KeyStatus:
    key: str
    in_use: int
    waiting: int
    paused_until: datetime | None

    def to_json(self) -> dict[str, Any]:
        until = self.paused_until and self.paused_until.isoformat()
        return {"key": self.key, "inUse": self.in_use, "waiting": self.waiting, "pausedUntil": until}


@dataclasses.dataclass(frozen=True)
class LimiterStatus:
    """`in_use` and `waiting` are over all its keys. `keys` has the busiest, if it goes `by` something."""

    name: str
    rate: str | None
    concurrency: int | None
    by: str | None
    in_use: int
    waiting: int
    paused_until: datetime | None
    keys: list[KeyStatus]

    def to_json(self) -> dict[str, Any]:
        settings = {"name": self.name, "rate": self.rate, "concurrency": self.concurrency, "by": self.by}
        until = self.paused_until and self.paused_until.isoformat()
        counts = {"inUse": self.in_use, "waiting": self.waiting, "pausedUntil": until}
        return settings | counts | {"keys": [key.to_json() for key in self.keys]}


def list_limiters(reader: Reader, now: int) -> list[LimiterStatus]:
    return [_status_of(usage, now) for usage in limiters.usage(reader)]


def _status_of(usage: limiters.Usage, now: int) -> LimiterStatus:
    settings, in_use, waiting, paused_us = usage
    paused = {key_of(bucket): to_datetime(now + left) for bucket, left in paused_us.items()}
    busiest = sorted({*in_use, *waiting, *paused_us}, key=lambda it: (-waiting[it], -in_use[it], it))[:_MOST_KEYS]
    return LimiterStatus(
        settings.name,
        describe_rate(settings.rate, settings.period_us) if settings.rate else None,
        settings.concurrency or None,
        settings.keyed_by or None,
        in_use.total(),
        waiting.total(),
        paused.get(""),
        [KeyStatus(key, in_use[it], waiting[it], paused.get(key)) for it in busiest if (key := key_of(it))],
    )
