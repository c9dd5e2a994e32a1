"""What stays of a pruned run. These records form one chain of their own, in the order of the removals."""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from jalon.journal.errors import JalonError
from jalon.journal.format.chain import Chain


class RunPruned(JalonError):
    """A run with this id has ended and been pruned. It is not run again, and its result is gone."""


class PrunedRun(Struct, frozen=True, omit_defaults=True):
    """A stored format, like an entry's. `outcome` is `done`, an error's reason, or `lost` if it had no entries."""

    id: str
    workflow: str
    outcome: str
    head: str
    entries: int
    ended_at: int
    at: int
    by: str
    key_id: str = ""

    def describe(self) -> str:
        when = f"{_to_datetime(self.at):%Y-%m-%d %H:%M:%S} UTC"
        return f"Run {self.id} ({self.outcome}) was pruned by {self.by} at {when}; its head was {self.head}."

    def to_json(self) -> dict[str, Any]:
        times = {"endedAt": _to_datetime(self.ended_at).isoformat(), "prunedAt": _to_datetime(self.at).isoformat()}
        return {key: getattr(self, key) for key in ("id", "workflow", "outcome", "head", "entries", "by")} | times


class StoredRecord(Struct, gc=False):
    run_id: str
    body: bytes
    hash: bytes


def link_record(chain: Chain, previous: bytes, body: bytes) -> bytes:
    """Each record is keyed as its run was, so one journal may hold records of both kinds."""
    return chain.seal("pruned", previous + body)


def _to_datetime(at: int) -> datetime:
    return datetime.fromtimestamp(at / 1e6, UTC)


decode_pruned = msgspec.json.Decoder(PrunedRun).decode
