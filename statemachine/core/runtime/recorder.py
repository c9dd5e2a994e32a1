"""An owner's pen: each entry goes into the run's history and, in the same breath, to the writer."""

from collections.abc import Callable, Iterable

from jalon.journal.format.entries import Entry
from jalon.journal.lease import Lease
from jalon.journal.rows import InboxMessage
from jalon.journal.store.writer import Writer
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.state.history import History


class Recorder:
    def __init__(self, writer: Writer, lease: Lease, history: History, clock: Clock) -> None:
        self.lease = lease
        self.history = history
        self.flush = writer.flush
        self.flush_at_once = writer.flush_at_once
        self.watchers: list[Callable[[Entry], None]] = []
        self._writer = writer
        self._now = clock.now
        self._last_message = 0

    def append(self, entry: Entry) -> None:
        entry.at = self._now()
        self.history.apply(entry)
        self._writer.append(self.lease, entry)
        for watch in self.watchers:
            watch(entry)

    def extend(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.append(entry)

    def receive(self, item: InboxMessage) -> bool:
        """Journal a message, with the time at which it was accepted. False if it was seen before."""
        if item.number <= self._last_message or item.epoch != self.lease.epoch:
            return False
        self._last_message = item.number
        self.history.apply(item.message)
        self._writer.append(self.lease, item.message, item.number)
        return True
