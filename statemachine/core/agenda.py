"""The waits of a live run, and the order in which they end: that of the times of their causes."""

import heapq
import itertools
from collections import defaultdict
from typing import NamedTuple

from jalon.statemachine.core.strands import Wait


class Appointment(NamedTuple):
    at: int
    is_deadline: bool
    order: int
    wait: Wait


class Agenda:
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
