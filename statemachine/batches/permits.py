"""A batch's `--concurrency` and `--rate`, as two limiters of the journal whose permits its pass takes for the rows."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Final

from jalon.common.times import SECOND
from jalon.journal.limiters.records import BATCH_PREFIX, Settings, Ticket, bucket_id, lane_id
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core.frontend import run_history
from jalon.statemachine.core.runs import Permit, current_host

# Each window of a rate takes a transaction, so a high rate has several starts in a window this long.
_SHORTEST_WINDOW_US: Final = SECOND // 50
# A permit that comes a little late must not slow the rate, and a pause must not be made up for by a burst.
_MOST_MADE_UP_US: Final = SECOND // 100
_FIRST_SLOTS: Final = 16


class _Tickets:
    """Those that a pass has at one limiter, oldest first."""

    def __init__(self, settings: Settings, batch: str, on_change: Callable[[], object]) -> None:
        self.settings, self._batch, self._on_change = settings, batch, on_change
        self._host = current_host()
        self._serials = itertools.count()
        self.asked: deque[Permit] = deque()

    def ask_for(self, count: int) -> None:
        while len(self.asked) < count:
            place = f"{'rate' if self.settings.rate else 'slot'}:{next(self._serials)}"
            ticket = Ticket(self._batch, place, lane_id("step", [bucket_id(self.settings.name)]), 0)
            ticket.owner = self._host.journal.owner
            permit = self._host.permits.request(ticket, gives_way=False, has_rate=bool(self.settings.rate))
            permit.on_change = self._on_change
            permit.answered.add_done_callback(lambda _: self._on_change())
            self.asked.append(permit)

    def is_held(self, index: int) -> bool:
        """Raises if the journal could not be asked."""
        if index >= len(self.asked):
            return False
        if self.asked[index].answered.done():
            self.asked[index].answered.result()
        return self.asked[index].is_held

    def keep(self, count: int) -> None:
        while len(self.asked) > count:
            self._host.permits.release(self.asked.pop())


class RowPermits:
    """A row that ends leaves its slot's permit to the next, so that a batch with no rate makes no commit for a row."""

    def __init__(self, spec: PassSpec, on_change: Callable[[], object]) -> None:
        self._host, self._batch = current_host(), spec.batch
        name = run_history().created.name
        self._slots = _Tickets(Settings(f"{BATCH_PREFIX}slots:{name}", spec.concurrency), spec.batch, on_change)
        count = min(math.ceil(_SHORTEST_WINDOW_US / spec.gap_us), spec.concurrency) if spec.gap_us else 0
        rate = Settings(f"{BATCH_PREFIX}rate:{name}", 0, count, count * spec.gap_us)
        self._starts = _Tickets(rate, spec.batch, on_change)
        self._started_at = deque[int](maxlen=count)

    def begin(self) -> None:
        """Take the limiters over from any earlier pass. Its last starts still count toward the rate."""
        self._host.permits.take_over(self._batch, [self._slots.settings, self._starts.settings])

    def has_slot(self, used: int) -> bool:
        # Asking ahead fills the slots in a few commits.
        self._slots.ask_for(min(2 * used + _FIRST_SLOTS, self._slots.settings.concurrency))
        return self._slots.is_held(used)

    def take_start(self) -> bool:
        """Count a row's start now, if the rate allows one."""
        starts, settings, now = self._starts, self._starts.settings, self._host.now()
        if not settings.rate:
            return True
        starts.ask_for(settings.rate)
        if not starts.is_held(0):
            return False
        is_full = len(self._started_at) == settings.rate
        due_at = min(self._started_at[0] + settings.period_us, now) if is_full else now
        self._started_at.append(max(due_at, now - min(settings.period_us, _MOST_MADE_UP_US)))
        self._host.permits.use_up(starts.asked.popleft(), self._started_at[-1])
        return True

    def give_back_spare(self, used: int) -> None:
        self._slots.keep(used)
        self._starts.keep(0)
