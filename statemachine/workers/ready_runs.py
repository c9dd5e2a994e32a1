"""The runs that are ready in the journal, as one process reads them ahead and takes its share."""

import math
import time
from collections.abc import Callable, Collection
from typing import Final

from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput

_FIRST_BACKOFF_SECONDS: Final = 2.0
_LONGEST_BACKOFF_SECONDS: Final = 60.0
_READ_AHEAD: Final = 200
_STALE_SECONDS: Final = 1.0

# Lists ready runs, given the time, how many are wanted, and whether to look for those whose owner died. It is called on
# the reader's thread, maybe more than once.
Query = Callable[[Reader, int, int, bool], list[RunRow]]


class ReadyRuns:
    """No notification comes when an owner dies, so a worker on duty looks for its runs every `recovery_seconds`."""

    def __init__(self, host: Host, query: Query, busy: Callable[[], Collection[str]], recovery_seconds: float) -> None:
        self._host = host
        self._query = query
        self._busy = busy
        self._polled: list[RunRow] = []
        self._polled_at = 0.0
        self._is_stale = self._knows_of_death = False
        self._recovery_seconds, self._recovered_at = recovery_seconds, -math.inf
        # For each run that couldn't be started: when to try it again, and how long that delay is.
        self._backoffs: dict[str, tuple[float, float]] = {}

    async def take(self, most: int, *, reserves_one: bool = True) -> list[RunRow] | None:
        """Take up to `most` runs. None if the journal has just been read and has none; otherwise ask again.

        To reserve a single run costs a commit. For a process that claims at once, it saves at most a failed claim.
        """
        is_fresh = await self._refresh()
        picked = self._polled if most > 0 else []
        if len(picked) > (0 if reserves_one else 1):
            picked = await self._host.journal.pick(picked, most)
        if not picked:
            self._polled = []
            return None if is_fresh else []
        # The rows that were passed over, up to the last one picked, have gone to other processes.
        self._polled = self._polled[self._polled.index(picked[-1]) + 1 :]
        return picked

    def read_again(self) -> None:
        """A run may have become ready that should go before those read ahead."""
        self._is_stale = True

    def note_death(self) -> None:
        """An owner is known to have died, so the next read looks for its runs."""
        self._knows_of_death = True

    @property
    def has_read_ahead(self) -> bool:
        return bool(self._polled)

    async def has_any(self) -> bool:
        await self._refresh()
        return bool(self._polled)

    async def _refresh(self) -> bool:
        # An old list is read again, so that a long backlog doesn't hide a run that has been interrupted since.
        is_recent = not self._is_stale and time.monotonic() <= self._polled_at + _STALE_SECONDS
        # Nothing announces that a run of ordinary priority should go before one of less.
        if self._polled and is_recent and self._polled[0].priority >= 0:
            return False
        self._is_stale = False
        for chore in self._host.housekeeping:
            chore()
        # This is taken before the read, or a run that ends during the read could be submitted again from its old row.
        busy = set(self._busy())
        now, limit = self._host.now(), _READ_AHEAD + len(busy) + len(self._backoffs)
        skipped = busy | {run_id for run_id, (until, _) in self._backoffs.items() if until > time.monotonic()}
        is_due = time.monotonic() > self._recovered_at + self._recovery_seconds
        if recovers := self._knows_of_death or (is_due and self._host.journal.has_been_on_duty()):
            self._knows_of_death, self._recovered_at = False, time.monotonic()
        rows = await self._host.read(lambda reader: self._query(reader, now, limit, recovers))
        self._polled = list({row.id: row for row in rows if row.id not in skipped}.values())
        self._polled_at = time.monotonic()
        return True

    def back_off(self, run_id: str) -> float:
        """Leave a run alone for a time that grows at each call, and return it in seconds."""
        _, last = self._backoffs.get(run_id, (0, _FIRST_BACKOFF_SECONDS / 2))
        seconds = min(last * 2, _LONGEST_BACKOFF_SECONDS)
        self._backoffs[run_id] = (time.monotonic() + seconds, seconds)
        return seconds

    def end_backoff(self, run_id: str) -> None:
        self._backoffs.pop(run_id, None)


def check_concurrency(concurrency: object) -> None:
    if type(concurrency) is not int or concurrency < 1:
        raise InvalidInput(f"The concurrency must be a whole number from 1, not {concurrency!r}.")
