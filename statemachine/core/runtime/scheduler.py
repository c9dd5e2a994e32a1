"""Who is working and who is resting in a live run.

A strand is one asyncio task: the run's own, or a branch's. Each machine counts the strands under it that
are `busy`, and those that are `active`: busy, or asleep on a timer. With none busy it is waiting; with none
active a branch gives back its seat. Whoever wakes a strand counts it at once, so a run never looks idle
between one strand's end and another's start.
"""

import asyncio
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from jalon.statemachine.core.state.decisions import move

if TYPE_CHECKING:
    from jalon.statemachine.core.runtime.scope import Scope


def count_in(scope: "Scope", *, busy: int = 1, active: int = 1) -> None:
    above: Scope | None = scope
    while above:
        above.busy += busy
        above.active += active
        above = above.parent


def count_out(scope: "Scope", *, active: int = 1) -> None:
    run = scope.execution
    above: Scope | None = scope
    while above:
        above.busy -= 1
        above.active -= active
        if above.slots and not above.active:
            above.slots.give_back(above)
        if not (above.busy or above.stop_level or above.closed) and above.record.state == "running":
            run.append(move(above.record, "wait"))
        above = above.parent
    run.note_progress()


class Slots:
    """The places in one group. A branch back from a wait comes before one that has yet to start."""

    def __init__(self, count: int, on_vacancy: Callable[[], None]) -> None:
        self.free = count
        self.returning: deque[Wait] = deque()
        self._on_vacancy = on_vacancy

    def take(self, branch: "Scope") -> None:
        self.free -= 1
        branch.has_slot = True
        branch.execution.live_branches += 1

    def give_back(self, branch: "Scope") -> None:
        if branch.has_slot:
            self.free += 1
            branch.has_slot = False
            branch.execution.live_branches -= 1
        while self.free and self.returning:
            self.returning.popleft().end()
        self._on_vacancy()


class Wait:
    """One rest of one strand."""

    def __init__(self, scope: "Scope", *, keeps_slot: bool = False) -> None:
        self.scope = scope
        self.is_over = False
        self.timed_out = False
        self._active = int(not keeps_slot)
        self._future: asyncio.Future[None] = scope.execution.loop.create_future()

    async def rest(self) -> None:
        count_out(self.scope, active=self._active)
        try:
            await self._future
        finally:
            self.interrupt()

    def end(self) -> None:
        """Wake the strand as soon as it has a seat in each group that it is in."""
        if self.is_over:
            return
        needed: list[tuple[Slots, Scope]] = []
        above: Scope | None = self.scope
        while above:
            if above.slots and not above.has_slot:
                if not above.slots.free:
                    above.slots.returning.append(self)
                    above.returning += (self,)
                    return
                needed.append((above.slots, above))
            above = above.parent
        for slots, branch in needed:
            slots.take(branch)
        self.interrupt()
        for _, branch in needed:
            # One seat serves every strand of a branch.
            others, branch.returning = branch.returning, ()
            for other in others:
                other.end()

    def interrupt(self) -> None:
        """Wake the strand now, seats or not."""
        if not self.is_over:
            self.is_over = True
            count_in(self.scope, active=self._active)
            if not self._future.done():
                self._future.set_result(None)


class Limiter:
    """A semaphore whose width can change, and whose queue a frozen machine leaves."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._inside = 0
        self._queue: deque[asyncio.Future[bool]] = deque()

    async def enter(self, scope: "Scope") -> None:
        if self._inside < self._width:
            self._inside += 1
            return
        scope.queued = turn = scope.execution.loop.create_future()
        self._queue.append(turn)
        try:
            with scope.execution.awaiting_io:
                is_inside = await turn
        finally:
            scope.queued = None
        if not is_inside:
            raise scope.unwind()

    def leave(self) -> None:
        self._inside -= 1
        if self._queue:
            self.resize(self._width)

    def resize(self, width: int) -> None:
        self._width = width
        while self._queue and self._inside < width:
            if not (turn := self._queue.popleft()).done():
                self._inside += 1
                turn.set_result(True)


class Appointment(NamedTuple):
    at: int
    is_deadline: bool
    order: int
    wait: Wait


class WaitQueue:
    def __init__(self) -> None:
        self._heap: list[Appointment] = []
        self._order = itertools.count()
        self._tidy_at = 0
        # By request id or signal name.
        self.listeners: defaultdict[tuple[str, str], dict[Wait, None]] = defaultdict(dict)
        self.sleepers: dict[Wait, int] = {}

    def add(self, wait: Wait, at: int, *, is_deadline: bool) -> None:
        # Behind one long wait, the deadlines of waits that are over would pile up for ever.
        if len(self._heap) > self._tidy_at:
            self._heap = sorted(appointment for appointment in self._heap if not appointment.wait.is_over)
            self._tidy_at = 2 * len(self._heap)
        heapq.heappush(self._heap, Appointment(at, is_deadline, next(self._order), wait))

    def announce(self, topic: tuple[str, str], at: int) -> None:
        for wait in self.listeners.get(topic, ()):
            self.add(wait, at, is_deadline=False)

    def forget(self, wait: Wait, topic: tuple[str, str] | None) -> None:
        if topic is None:
            self.sleepers.pop(wait, None)
            return
        del self.listeners[topic][wait]
        if not self.listeners[topic]:
            del self.listeners[topic]

    def first(self) -> Appointment | None:
        while self._heap and self._heap[0].wait.is_over:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def keep_first(self) -> None:
        _, is_deadline, _, wait = heapq.heappop(self._heap)
        wait.timed_out |= is_deadline
        wait.end()


class StopLevel(IntEnum):
    NO = 0
    # Nothing new starts and waits unwind; steps in flight finish, and open intents are settled.
    DRAIN = 1
    # Also, steps with no effect are interrupted.
    ABANDON = 2
    # Also, nothing is settled, and effectful steps are interrupted after the grace.
    HALT = 3
