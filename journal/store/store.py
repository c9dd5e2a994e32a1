"""Writes to a journal: creates, claims and releases runs, appends their entries, and accepts messages for them."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Final

from jalon.journal.backend import GONE, Database, EntryRow, id_list
from jalon.journal.errors import KeyNeeded, taken_over
from jalon.journal.format.chain import chain_for_new_runs, chain_of
from jalon.journal.format.entries import (
    ROOT,
    Entry,
    Message,
    OwnerLapsed,
    RequestOpened,
    RunCreated,
    RunForked,
    RunParked,
    RunWoken,
    Transitioned,
    encode_entry,
    is_ending,
)
from jalon.journal.format.pruned import RunPruned
from jalon.journal.lease import Append, Lease
from jalon.journal.limiters.queue import Queue, Waking
from jalon.journal.locks import describe_owner
from jalon.journal.rows import InboxMessage, RunRow
from jalon.journal.store.projections import INDEXED, index_creation, index_entry, index_message, unindex
from jalon.journal.store.reader import Reader

# It reads one ticket of each run, which may have very many.
_WITH_TICKETS: Final = """
    SELECT id FROM runs WHERE id IN (SELECT value FROM json_each(?))
    AND (SELECT 1 FROM tickets WHERE run_id = runs.id LIMIT 1) IS NOT NULL
"""


class Store(Reader):
    """Every method that writes is called inside `writing`, with rows that `run` gave in the same transaction."""

    def __init__(self, db: Database) -> None:
        super().__init__(db)
        # The requests opened and the runs ended in this transaction, each with its run's id and its entry's number.
        self.news: list[tuple[str, int, Entry]] = []
        # Whether to list each run's end in the table `endings`, until someone has announced it.
        self.keeps_endings: Callable[[], bool] = bool
        self.limiter_changes: list[Callable[[Queue], object]] = []
        self.has_limiter_news = False

    def writing(self, *, wait: bool = True) -> AbstractContextManager[None]:
        """One durable transaction. Unless `wait`, raises BlockingIOError rather than depend on another process."""
        return self.db.writing(wait=wait)

    def append(self, appends: Sequence[Append]) -> list[Lease]:
        """Store each run's entries. Return the leases that have lapsed, whose entries are left out."""
        db = self.db
        lapsed = []
        rows: list[EntryRow] = []
        # By run, the paths of the machines that have ended and may have a limiter's ticket.
        ended: dict[str, set[str]] = {}
        # The write checks its own right to happen, and that no earlier one was lost.
        for append, has_moved in zip(appends, db.move_heads(appends), strict=True):
            lease = append.lease
            if not has_moved:
                lapsed.append(lease)
                continue
            for link in append.links:
                rows.append((lease.run_id, link.seq, link.body, link.hash))
                if type(entry := link.entry) in INDEXED:
                    index_entry(db, lease.run_id, link)
                    if type(entry) is RunParked and entry.wake_at is not None and entry.wake_at <= entry.at:
                        self.coordinator.announce("work")
                    elif type(entry) is RequestOpened or is_ending(entry):
                        self._note_news(append, link.seq, entry)
                    if type(entry) is Transitioned and _may_free_permits(entry, lease):
                        ended.setdefault(lease.run_id, set()).add(entry.path)
                if link.message_number is not None:
                    db.execute("DELETE FROM inbox WHERE number = ?", (link.message_number,))
        db.insert_entries(rows)
        if ended:
            self._drop_tickets(ended)
        return lapsed

    def change_limiters(self) -> None:
        """Call it last in a transaction, so that whoever holds the limiters' lock waits for no other lock."""
        changes, self.limiter_changes = self.limiter_changes, []
        with Queue(self) as queue:
            for change in changes:
                change(queue)
        if self.has_limiter_news:
            self.coordinator.announce("limiters")
            # Others will act on this commit, so a restart of the server must not lose it.
            self.db.must_sync = True

    def _drop_tickets(self, ended: dict[str, set[str]]) -> None:
        """A workflow's permits come back in the commit that ends it, so that no crash can come between the two."""
        for (run_id,) in self.db.execute(_WITH_TICKETS, (id_list(list(ended)),)).fetchall():
            self.limiter_changes.append(functools.partial(Queue.end_machines, run_id=run_id, paths=ended[run_id]))

    def wake(self, run_id: str) -> Waking:
        """Make a parked run ready."""
        # The limiters are locked by now, and whoever has locked this run may be waiting for them.
        lock = self.db.for_update and f"{self.db.for_update} SKIP LOCKED"
        row = next(iter(self.select_runs(f"WHERE id = ?{lock}", (run_id,))), None)
        if row is None:
            return "busy" if self.db.execute("SELECT 1 FROM runs WHERE id = ?", (run_id,)).fetchone() else "ended"
        # A stopped run that still has a ticket is to go on with its batch.
        if row.has_ended and row.reason != "stopped":
            return "ended"
        if row.is_owned:
            return "owned"
        now = self.db.now()
        if row.state == "waiting" and not row.owner and (row.wake_at is None or row.wake_at > now):
            try:
                self.record(row, [RunWoken(at=now)])
            except KeyNeeded:
                return "busy"
        return "ready"

    def _note_news(self, append: Append, seq: int, entry: Entry) -> None:
        run_id = append.lease.run_id
        # A fork's first commit holds copies of what happened to another run.
        if append.links[0].seq == 2 and any(type(link.entry) is RunForked for link in append.links):
            return
        self.news.append((run_id, seq, entry))
        if type(entry) is not RequestOpened and self.keeps_endings():
            self.db.execute("INSERT INTO endings VALUES (?, ?, ?)", (run_id, seq, entry.at))

    def create(self, run_id: str, created: RunCreated, *, own: bool) -> Lease | None:
        """Record a pending run; None if the id is taken."""
        chain = chain_for_new_runs()
        created.key_id = chain.key_id
        lease = Lease(run_id, int(own), 0, chain.first_link(run_id), chain)
        if own:
            lease.owner = self.db.take_owner()
            lease.valid_until = self.db.valid_until(lease.owner)
        lease.add(created)
        is_new = index_creation(self.db, run_id, created, lease.head, lease.owner, lease.epoch)
        # Only now, since the insertion may have waited for a prune of this very id.
        if pruned := self.pruned_run(run_id):
            if is_new:
                unindex(self.db, run_id)
            raise RunPruned(f"{pruned.describe()} An id never runs twice: if this is new work, give it another id.")
        if not is_new:
            return None
        self.db.insert_entries([(run_id, link.seq, link.body, link.hash) for link in lease.take().links])
        if not (own or created.reserved_until or created.batch):
            self.coordinator.announce("work")
            if created.priority > 0:
                self.coordinator.announce("urgent")
        return lease

    def evict(self, row: RunRow, now: int) -> RunRow:
        """If the run's last owner is only unresponsive, revoke its lease and record that. Call it before a change."""
        if not (row.owner and self.db.may_still_run(row.owner)):
            return row
        lease = row.lease(row.epoch + 1)
        self.db.execute("UPDATE runs SET owner = ?, epoch = epoch + 1 WHERE id = ?", (GONE, row.id))
        if not row.final:
            lease.add(OwnerLapsed(describe_owner(row.owner), at=now))
            self.append([lease.take()])
        return self.run(row.id) or row

    def claim(self, row: RunRow) -> Lease:
        """Become the run's owner. Whoever had it can append no more."""
        lease = row.lease(row.epoch + 1)
        lease.owner = self.db.take_owner()
        self.db.execute("UPDATE runs SET owner = ?, epoch = epoch + 1 WHERE id = ?", (lease.owner, row.id))
        return lease

    def confirm(self, lease: Lease) -> None:
        """Check that a lease still holds and extend it, or raise OwnershipLost."""
        is_ours = self.db.take_owner() == lease.owner
        valid_until = self.db.valid_until(lease.owner)
        if not (is_ours and self._has_same_epoch(lease)):
            raise taken_over(lease.run_id)
        lease.valid_until = valid_until

    def _has_same_epoch(self, lease: Lease) -> bool:
        return self.lock_run(lease.run_id) == lease.epoch

    def lock_run(self, run_id: str) -> int | None:
        """Lock a run against other writers, as `run` does, and return its epoch."""
        found = self.db.execute(f"SELECT epoch FROM runs WHERE id = ?{self.db.for_update}", (run_id,)).fetchone()
        return found[0] if found else None

    def lock_batch(self, batch: str) -> None:
        """Block any other transaction that is recording a pass over this batch."""
        self.db.lock_name(f"batch {batch}")

    def inbox_until(self, lease: Lease, now: int) -> list[InboxMessage]:
        """Return the run's messages. No other will ever be accepted with a time before `now`."""
        self.coordinator.set_inbox_watermark(lease.run_id, now)
        return self.inbox(lease.run_id)

    def release(self, lease: Lease) -> list[InboxMessage]:
        """Give up a run. If its inbox has messages, keep the run and return them."""
        # After a takeover they are the new owner's, and the old one would try for ever to empty the inbox.
        if not self._has_same_epoch(lease):
            return []
        inbox = self.inbox(lease.run_id)
        if not inbox:
            self._set_owner(lease, None)
        return inbox

    def abandon(self, lease: Lease) -> None:
        """Leave a run as this process's death would."""
        self._set_owner(lease, GONE)

    def _set_owner(self, lease: Lease, owner: str | None) -> None:
        self.db.execute("UPDATE runs SET owner = ? WHERE id = ? AND epoch = ?", (owner, lease.run_id, lease.epoch))

    def post(self, row: RunRow, messages: Sequence[Message]) -> None:
        """Accept messages: into the inbox of a live owner, or else straight into the journal."""
        if row.is_owned and row.owner:
            # The owner will sign what it finds in the inbox, so the sender must hold the key as well.
            chain_of(row.id, row.key_id)
            for message in messages:
                body = encode_entry(message).decode()
                self.db.execute("INSERT INTO inbox (run_id, body) VALUES (?, ?)", (row.id, body))
                index_message(self.db, row.id, message)
            self.coordinator.announce_message(row.owner)
        elif messages:
            self.record(row, messages)

    def record(self, row: RunRow, entries: Sequence[Entry]) -> Lease:
        """Append to a run that has no owner, after the messages that its last owner left unread."""
        row = self.evict(row, entries[0].at)
        lease = row.lease(row.epoch)
        for unread in self.inbox(row.id):
            lease.add(unread.message, unread.number)
        for entry in entries:
            lease.add(entry)
        self.append([lease.take()])
        self.coordinator.announce("work")
        if row.priority > 0 or type(entries[0]) is RunWoken:
            self.coordinator.announce("urgent")
        return lease


def _may_free_permits(moved: Transitioned, lease: Lease) -> bool:
    if moved.trigger in ("finish", "fail"):
        # Only code that is running can end so, and it has asked for its permits under this lease.
        return moved.path == ROOT or lease.has_limited_child
    if moved.failure is None or moved.failure.reason == "interrupted":
        return False
    # A stop reaches the whole run, so it is judged at the root.
    return moved.failure.reason != "stopped" or (moved.path == ROOT and not moved.failure.is_stop_of_batch)
