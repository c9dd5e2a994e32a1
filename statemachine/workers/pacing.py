"""Slows the start of a long queue of runs that only go on to park at a limiter.

Each must be started to learn its key. At full speed that would fill the journal's commits, and leave the permits idle
while the runs that hold them wait their turn to write.
"""

import math
import time
from collections.abc import Callable
from typing import Final

from jalon.journal.rows import RunRow

AT_A_TIME: Final = 32
_LEAST_GAP_SECONDS: Final = 0.05
# After some have parked, no more start for this many times as long as they took.
_REST_FACTOR: Final = 2
_LONGEST_REST_SECONDS: Final = 0.5
_MEMORY_SECONDS: Final = 2.0


class Pacer:
    def __init__(self) -> None:
        self.next_at = -math.inf
        self._parked_at: dict[str, float] = {}

    @property
    def workflows(self) -> list[str]:
        """Those whose new runs have lately parked at a limiter."""
        return [name for name, at in list(self._parked_at.items()) if time.monotonic() < at + _MEMORY_SECONDS]

    def note_parked(self, workflow: str, started_at: float) -> None:
        now = self._parked_at[workflow] = time.monotonic()
        self.next_at = max(self.next_at, now + min((now - started_at) * _REST_FACTOR, _LONGEST_REST_SECONDS))

    def admit(self, rows: list[RunRow], newest: Callable[[str], list[RunRow]]) -> list[RunRow]:
        """Choose among the ready runs. A workflow's `newest` start early, so that another key's runs needn't queue."""
        paced = self.workflows
        new = [row for row in rows if row.state == "pending" and row.workflow in paced and row.priority <= 0]
        if len(new) < AT_A_TIME // 2:
            return rows
        held_back = {row.id for row in new}
        others = [row for row in rows if row.id not in held_back]
        if (now := time.monotonic()) < self.next_at:
            return others
        self.next_at = now + _LEAST_GAP_SECONDS
        return [*others, *new[:AT_A_TIME], *(row for workflow in paced for row in newest(workflow))]
