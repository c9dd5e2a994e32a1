"""Slows the start of a long queue of runs that only go on to park at a limiter.

Each must be started to learn its key. At full speed that would fill the journal's commits, and leave the permits idle
while the runs that hold them wait their turn to write.
"""

import math
import time
from collections.abc import Collection
from typing import Final

from jalon.journal.queries import ready
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader

_AT_A_TIME: Final = 32
_NEWEST: Final = 8
_LEAST_GAP_SECONDS: Final = 0.1
# After some have parked, no more start for this many times as long as they took.
_REST_FACTOR: Final = 3
_LONGEST_REST_SECONDS: Final = 0.75
_MEMORY_SECONDS: Final = 2.0


class Pacer:
    def __init__(self, versions: Collection[tuple[str, str]]) -> None:
        self.next_at = -math.inf
        self._versions = versions
        self._parked_at: dict[str, float] = {}
        self._has_long_queue = False
        self._newest_seen: dict[str, int] = {}
        self._early_ids: list[str] = []

    @property
    def workflows(self) -> list[str]:
        """Those whose new runs have lately parked at a limiter."""
        return [name for name, at in list(self._parked_at.items()) if time.monotonic() < at + _MEMORY_SECONDS]

    def note_parked(self, workflow: str, started_at: float) -> None:
        now = self._parked_at[workflow] = time.monotonic()
        self.next_at = max(self.next_at, now + min((now - started_at) * _REST_FACTOR, _LONGEST_REST_SECONDS))

    def due(self, reader: Reader, now: int, workflows: list[str], foreign: int) -> list[RunRow]:
        """List the runs of these workflows that may start now. Up to `foreign` of them may not be ours."""
        limit = _AT_A_TIME + foreign
        if self._has_long_queue and time.monotonic() < self.next_at:
            return ready.woken_by_name(reader, now, workflows, self._versions, limit)
        self.next_at = time.monotonic() + _LEAST_GAP_SECONDS
        rows = ready.due_by_name(reader, now, workflows, self._versions, limit)
        self._has_long_queue = len(rows) > limit // 2
        return self._early(reader, workflows) + rows if len(rows) == limit and rows[-1].priority <= 0 else rows

    def _early(self, reader: Reader, workflows: list[str]) -> list[RunRow]:
        """The newest few start early, so that another key's runs don't wait behind the whole queue."""
        # A busy process may read the journal again before it has taken them, so they are listed until they start.
        rows = [row for row in reader.runs_among(self._early_ids) if row.state == "pending" and not row.is_owned]
        for name in workflows:
            seen = self._newest_seen.get(name, 0)
            self._newest_seen[name], newest = ready.newest(reader, name, self._versions, seen, _NEWEST)
            rows += newest
        self._early_ids = [row.id for row in rows[-_AT_A_TIME:]]
        return rows
