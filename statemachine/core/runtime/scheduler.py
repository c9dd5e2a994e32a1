"""Tracks which of a run's tasks are working and which are waiting, and wakes the waiting ones in order.

A run has one asyncio task, and one more for each live branch. Each scope counts the tasks under it that are `busy`,
and those that are `active`: busy, or asleep on a timer. A scope with no busy task is `waiting`, and a branch with no
active task gives its slot back. Whoever wakes a task counts it at once, so a run never looks idle between the end of
one task and the start of another.
"""

import asyncio
import functools
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context
from enum import IntEnum
from typing import Any, NamedTuple, Self

from jalon.journal.format.entries import Entry
from jalon.statemachine.core.state.decisions import move
from jalon.statemachine.core.state.records import MachineRecord

# What a task waits for: a kind, such as "request" or "signal", and its id or name.
Topic = tuple[str, str]


class StopLevel(IntEnum):
    """How firmly a scope has been told to stop. Each level includes those before it."""

    NO = 0
    # Nothing new starts, and waits unwind. Running steps finish, and open intents are settled.
    DRAIN = 1
    # Running steps that have no effect are interrupted.
    ABANDON = 2
    # Open intents stay open, and steps that have an effect are interrupted after a grace period.
    HALT = 3


class Scheduler:
    """The tasks of one execution. `notify` tells the supervisor that there may be something for it to do."""

    root: "TaskCounter"

    def __init__(self, append: Callable[[Entry], None]) -> None:
        self.append = append
        self.loop = asyncio.get_running_loop()
        self.notify: Callable[[], object] = bool
        self.awaiting_io = _AwaitingIo(self)
        self.branch_tasks: set[asyncio.Task[None]] = set()
        self.live_branches = 0
        # Busy tasks that no stop can end, because they wait for a thread.
        self.threads = 0
        # Set while a wait is due, which the supervisor ends only once the run is quiet.
        self.wants_quiet = False

    @functools.cached_property
    def waits(self) -> "WaitQueue":
        return WaitQueue()

    @functools.cached_property
    def short_waits(self) -> set[object]:
        """The waits at limiters that should soon be over, for which the run stays in memory."""
        return set()

    @property
    def is_quiet(self) -> bool:
        """Whether no workflow code can run until something happens outside it."""
        return self.root.busy == self.awaiting_io.count

    @property
    def has_only_threads(self) -> bool:
        """Whether a stop has interrupted everything that it can."""
        return self.root.forced and self.root.busy == self.threads

    def note_progress(self) -> None:
        if not self.root.busy or self.root.forced or (self.wants_quiet and self.is_quiet):
            self.notify()

    def announce(self, topic: Topic, at: int = 0) -> None:
        """Something happened at the time `at`. The tasks that wait for it are woken in their turn."""
        for wait in self.waits.listeners.get(topic, ()):
            self.waits.add(wait, at, is_deadline=False)
        self.notify()

    def spawn(self, branch: Coroutine[Any, Any, None], context: Context | None = None) -> None:
        task = self.loop.create_task(branch, context=context)
        self.branch_tasks.add(task)
        task.add_done_callback(self.branch_tasks.discard)


class _AwaitingIo:
    """Counts the tasks that await a step or the disk, and so can run no workflow code. Use it in `with`, unnested."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.count = 0
        self._scheduler = scheduler

    def __enter__(self) -> None:
        self.count += 1
        if self._scheduler.wants_quiet:
            self._scheduler.note_progress()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.count -= 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside the `with`, while the task is suspended and so isn't busy either."""
        self.count -= 1
        try:
            yield
        finally:
            self.__enter__()


class TaskCounter:
    """The part of a scope that the scheduler works with: its place in the tree, its task counts and its slot."""

    __slots__ = (
        "active", "busy", "closed", "forced", "has_slot", "parent", "queued", "record", "returning", "scheduler",
        "slots", "stop_level", "wait",
    )  # fmt: skip

    def __init__(self, scheduler: Scheduler, parent: Self | None, record: MachineRecord) -> None:
        self.scheduler = scheduler
        self.parent: Self | None = parent
        self.record = record
        self.stop_level: StopLevel = parent.stop_level if parent else StopLevel.NO
        self.busy = self.active = 0
        self.closed = self.forced = self.has_slot = False
        # For a branch: its group's slots, and its tasks that are ready to go on but need one.
        self.slots: Slots | None = None
        self.returning: tuple[Wait, ...] = ()
        # What its own task is suspended on, if anything: a wait, or its turn at a semaphore.
        self.wait: Wait | None = None
        self.queued: asyncio.Future[bool] | None = None

    def count_in(self, *, active: int = 1) -> None:
        """A task has started or woken here."""
        above: TaskCounter | None = self
        while above:
            above.busy += 1
            above.active += active
            above = above.parent

    def count_out(self, *, active: int = 1) -> None:
        """A task has ended or begun to wait here."""
        above: TaskCounter | None = self
        while above:
            above.busy -= 1
            above.active -= active
            if above.slots and not above.active:
                above.slots.give_back(above)
            if not (above.busy or above.stop_level or above.closed) and above.record.state == "running":
                self.scheduler.append(move(above.record, "wait"))
            above = above.parent
        self.scheduler.note_progress()


class Slots:
    """Bounds the live branches of one group. A branch that returns from a wait goes before one that has not started."""

    def __init__(self, count: int, on_vacancy: Callable[[], None]) -> None:
        self.free = count
        self.returning: deque[Wait] = deque()
        self._on_vacancy = on_vacancy

    def take(self, branch: TaskCounter) -> None:
        self.free -= 1
        branch.has_slot = True
        branch.scheduler.live_branches += 1

    def give_back(self, branch: TaskCounter) -> None:
        if branch.has_slot:
            self.free += 1
            branch.has_slot = False
            branch.scheduler.live_branches -= 1
        while self.free and self.returning:
            self.returning.popleft().end()
        self._on_vacancy()


class Wait:
    """One suspension of one task."""

    def __init__(self, waiter: TaskCounter, *, keeps_slot: bool = False) -> None:
        self.is_over = False
        self.timed_out = False
        self._waiter = waiter
        self._active = int(not keeps_slot)
        self._future: asyncio.Future[None] = waiter.scheduler.loop.create_future()

    async def suspend(self) -> None:
        self._waiter.count_out(active=self._active)
        try:
            await self._future
        finally:
            self.interrupt()

    def end(self) -> None:
        """Wake the task as soon as it has a slot in each group that it is in."""
        if self.is_over:
            return
        needed: list[tuple[Slots, TaskCounter]] = []
        above: TaskCounter | None = self._waiter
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
            # One slot serves every task of a branch.
            others, branch.returning = branch.returning, ()
            for other in others:
                other.end()

    def interrupt(self) -> None:
        """Wake the task now, with or without its slots."""
        if not self.is_over:
            self.is_over = True
            self._waiter.count_in(active=self._active)
            if not self._future.done():
                self._future.set_result(None)


class BusyWait(Wait):
    """A wait for something outside the run, such as a socket. The task stays busy, so its run doesn't park."""

    async def suspend(self) -> None:
        with self._waiter.scheduler.awaiting_io:
            await self._future

    def end(self) -> None:
        self.interrupt()

    def interrupt(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


class WakeUp(NamedTuple):
    at: int
    is_deadline: bool
    order: int
    wait: Wait


class WaitQueue:
    """Orders wake-ups by the time of their cause, so that answers and deadlines apply in order after downtime."""

    def __init__(self) -> None:
        self._heap: list[WakeUp] = []
        self._order = itertools.count()
        self._tidy_at = 0
        self.listeners: defaultdict[Topic, dict[Wait, None]] = defaultdict(dict)
        # The waits that only a deadline can end.
        self.sleepers: dict[Wait, int] = {}

    def add(self, wait: Wait, at: int, *, is_deadline: bool) -> None:
        # Behind one long wait, the deadlines of waits that are over would pile up for ever.
        if len(self._heap) > self._tidy_at:
            self._heap = sorted(wake_up for wake_up in self._heap if not wake_up.wait.is_over)
            self._tidy_at = 2 * len(self._heap)
        heapq.heappush(self._heap, WakeUp(at, is_deadline, next(self._order), wait))

    def remove(self, wait: Wait, topic: Topic | None) -> None:
        if topic is None:
            self.sleepers.pop(wait, None)
            return
        del self.listeners[topic][wait]
        if not self.listeners[topic]:
            del self.listeners[topic]

    def first(self) -> WakeUp | None:
        while self._heap and self._heap[0].wait.is_over:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def wake_first(self) -> None:
        _, is_deadline, _, wait = heapq.heappop(self._heap)
        wait.timed_out |= is_deadline
        wait.end()


class Semaphore:
    """Unlike asyncio's, it can be resized, and a scope that is stopped leaves its queue."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._queue: deque[asyncio.Future[bool]] | None = None

    def try_acquire(self) -> bool:
        is_free = self._taken < self._size
        self._taken += is_free
        return is_free

    async def wait(self, waiter: TaskCounter) -> bool:
        """Queue for a permit after `try_acquire` has failed. False if the scope was stopped first."""
        turn: asyncio.Future[bool] = waiter.scheduler.loop.create_future()
        waiter.queued = turn
        self._queue = self._queue or deque()
        self._queue.append(turn)
        try:
            return await turn
        finally:
            waiter.queued = None

    def release(self) -> None:
        self._taken -= 1
        if self._queue:
            self.resize(self._size)

    def resize(self, size: int) -> None:
        self._size = size
        while self._queue and self._taken < size:
            if not (turn := self._queue.popleft()).done():
                self._taken += 1
                turn.set_result(True)
