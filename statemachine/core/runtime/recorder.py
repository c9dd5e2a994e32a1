"""Appends a run's entries to its history and to the journal's writer."""

from collections.abc import Callable, Iterable

from jalon.journal.errors import JournalError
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

    def receive(self, item: InboxMessage) -> bool:
        """Record a message from the inbox, with the time at which it was accepted. False if it was seen before."""
        if item.number <= self._last_message or item.epoch != self.lease.epoch:
            return False
        self._last_message = item.number
        self.history.apply(item.message)
        self.writer.append(self.lease, item.message, item.number)
        return True

    async def confirm_ownership(self) -> None:
        """Check that the run is still ours. If it is not, its owner is told, as it is after a failed write."""
        try:
            await self.writer.transact(lambda store: store.confirm(self.lease))
        except JournalError as error:
            self.writer.report_loss(self.lease, error)
