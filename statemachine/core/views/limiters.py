"""Limiters as their users see them."""

import dataclasses
from datetime import datetime
from typing import Any, Final

from jalon.common.rates import describe_rate
from jalon.common.times import to_datetime
from jalon.journal.limiters.records import bucket_id, key_of
from jalon.journal.queries import limiters
from jalon.journal.store.reader import Reader

_MOST_KEYS: Final = 100
_MOST_HOLDERS: Final = 10


@dataclasses.dataclass(frozen=True)
class KeyStatus:
    key: str
    in_use: int
    waiting: int
    paused_until: datetime | None
    held_by: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"key": self.key} | _usage_as_json(self)


@dataclasses.dataclass(frozen=True)
class LimiterStatus:
    """`in_use` and `waiting` are over all its keys. `keys` has the busiest, if it goes `by` something.

    `held_by` has the first few runs whose workflows hold a permit. With `by`, each key lists its own.
    """

    name: str
    rate: str | None
    concurrency: int | None
    by: str | None
    in_use: int
    waiting: int
    paused_until: datetime | None
    held_by: list[str]
    keys: list[KeyStatus]

    def to_json(self) -> dict[str, Any]:
        settings = {"name": self.name, "rate": self.rate, "concurrency": self.concurrency, "by": self.by}
        return settings | _usage_as_json(self) | {"keys": [key.to_json() for key in self.keys]}


def _usage_as_json(of: KeyStatus | LimiterStatus) -> dict[str, Any]:
    until = of.paused_until and of.paused_until.isoformat()
    return {"inUse": of.in_use, "waiting": of.waiting, "pausedUntil": until, "heldBy": of.held_by}


def list_limiters(reader: Reader, now: int) -> list[LimiterStatus]:
    return [_status_of(usage, now) for usage in limiters.usage(reader)]


def _status_of(usage: limiters.Usage, now: int) -> LimiterStatus:
    settings, in_use, waiting, paused_us, holders = usage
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
        holders[bucket_id(settings.name)][:_MOST_HOLDERS],
        [
            KeyStatus(key, in_use[it], waiting[it], paused.get(key), holders[it][:_MOST_HOLDERS])
            for it in busiest
            if (key := key_of(it))
        ],
    )
