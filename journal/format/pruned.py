"""The records that remain of pruned runs. They form a hash chain of their own, in the order of removal."""

from typing import Any

import msgspec
from msgspec import Struct

from jalon.common.times import to_datetime
from jalon.common.wording import utc_time
from jalon.journal.errors import JalonError
from jalon.journal.format.chain import Chain


class RunPruned(JalonError):
    """The run with this id has ended and been pruned. It can't run again, and its result is gone. A `JalonError`."""


class PrunedRun(Struct, frozen=True, omit_defaults=True):
    """Its fields are a stored format. `outcome` is `done`, an error's reason, or `lost` if the run had no entries."""

    id: str
    workflow: str
    outcome: str
    head: str
    entries: int
    ended_at: int
    at: int
    by: str
    key_id: str = ""
    cost: float = 0

    def describe(self) -> str:
        when = utc_time(self.at)
        return f"Run {self.id} ({self.outcome}) was pruned by {self.by} at {when}; its head was {self.head}."

    def to_json(self) -> dict[str, Any]:
        times = {"endedAt": to_datetime(self.ended_at).isoformat(), "prunedAt": to_datetime(self.at).isoformat()}
        return {key: getattr(self, key) for key in ("id", "workflow", "outcome", "head", "entries", "by")} | times


class StoredRecord(Struct, gc=False):
    run_id: str
    body: bytes
    hash: bytes


def link_record(chain: Chain, previous: bytes, body: bytes) -> bytes:
    """Hash a record with the key that its run had, so one journal may hold both keyed and plain records."""
    return chain.seal("pruned", previous + body)


decode_pruned = msgspec.json.Decoder(PrunedRun).decode
