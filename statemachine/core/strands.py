"""Who is working and who is resting in a live run.

A strand is one asyncio task: the run's own, or a branch's. Each machine counts the strands under it that
are `busy`, and those that are `active`: busy, or asleep on a timer. With none busy it is waiting; with none
active a branch gives back its seat. Whoever wakes a strand counts it at once, so a run never looks idle
between one strand's end and another's start.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from jalon.statemachine.core.endings import move

if TYPE_CHECKING:
    from jalon.statemachine.core.machine import Machine


def count_in(machine: "Machine", *, busy: int = 1, active: int = 1) -> None:
    above: Machine | None = machine
    while above:
        above.busy += busy
        above.active += active
        above = above.parent


def count_out(machine: "Machine", *, active: int = 1) -> None:
    run = machine.run
    above: Machine | None = machine
    while above:
        above.busy -= 1
        above.active -= active
        if above.seats and not above.active:
            above.seats.give_back(above)
        if not (above.busy or above.frozen or above.closed) and above.record.state == "running":
            run.append(move(above.record, "wait"))
        above = above.parent
    run.note_progress()


class Seats:
    """The places in one group. A branch back from a wait comes before one that has yet to start."""

    def __init__(self, count: int, on_vacancy: Callable[[], None]) -> None:
        self.free = count
        self.returning: deque[Wait] = deque()
        self._on_vacancy = on_vacancy

    def take(self, branch: "Machine") -> None:
        self.free -= 1
        branch.seated = True
        branch.run.live_branches += 1

    def give_back(self, branch: "Machine") -> None:
        if branch.seated:
            self.free += 1
            branch.seated = False
            branch.run.live_branches -= 1
        while self.free and self.returning:
            self.returning.popleft().end()
        self._on_vacancy()


class Wait:
    """One rest of one strand."""

    def __init__(self, machine: "Machine", *, keeps_seat: bool = False) -> None:
        self.machine = machine
        self.is_over = False
        self.timed_out = False
        self._active = int(not keeps_seat)
        self._future: asyncio.Future[None] = machine.run.loop.create_future()

    async def rest(self) -> None:
        count_out(self.machine, active=self._active)
        try:
            await self._future
        finally:
            self.interrupt()

    def end(self) -> None:
        """Wake the strand as soon as it has a seat in each group that it is in."""
        if self.is_over:
            return
        needed: list[tuple[Seats, Machine]] = []
        above: Machine | None = self.machine
        while above:
            if above.seats and not above.seated:
                if not above.seats.free:
                    above.seats.returning.append(self)
                    above.returning += (self,)
                    return
                needed.append((above.seats, above))
            above = above.parent
        for seats, branch in needed:
            seats.take(branch)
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
            count_in(self.machine, active=self._active)
            if not self._future.done():
                self._future.set_result(None)


class Gate:
    """A semaphore whose width can change, and whose queue a frozen machine leaves."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._inside = 0
        self._queue: deque[asyncio.Future[bool]] = deque()

    async def enter(self, machine: "Machine") -> None:
        if self._inside < self._width:
            self._inside += 1
            return
        machine.queued = turn = machine.run.loop.create_future()
        self._queue.append(turn)
        try:
            with machine.run.outside:
                is_inside = await turn
        finally:
            machine.queued = None
        if not is_inside:
            raise machine.unwind()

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
