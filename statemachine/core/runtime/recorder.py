"""Appends a run's entries to its history and to the journal's writer."""

from collections.abc import Callable, Iterable

from jalon.journal.format.entries import Entry
from jalon.journal.lease import Lease
from jalon.journal.rows import InboxMessage
from jalon.journal.store.writer import Writer
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.state.history import History


class Recorder:
    """`watchers` are told of each entry that is appended."""

    def __init__(self, writer: Writer, lease: Lease, history: History, clock: Clock) -> None:
        self.writer = writer
        self.lease = lease
        self.history = history
        self.clock = clock
        self.watchers: tuple[Callable[[Entry], None], ...] = ()
        self._last_message = 0

    def append(self, entry: Entry) -> None:
        entry.at = self.clock.now()
        self.history.apply(entry)
        self.writer.append(self.lease, entry)
        for watch in self.watchers:
            watch(entry)

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.append(entry)

    def receive(self, received: InboxMessage) -> bool:
        """Record a message from the inbox, with the time at which it was accepted. False if it was seen before."""
        if received.number <= self._last_message or received.epoch != self.lease.epoch:
            return False
        self._last_message = received.number
        self.history.apply(received.message)
        self.writer.append(self.lease, received.message, received.number)
        return True
