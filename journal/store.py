"""Writes to a SQLite journal."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jalon.journal.chain import chain_for_new_runs, chain_of
from jalon.journal.database import explaining_errors, transaction
from jalon.journal.entries import Entry, Message, RunCreated, encode_entry
from jalon.journal.index import INDEXED, index_answer, index_creation, index_entry
from jalon.journal.pruned import PrunedRun, RunPruned, decode_pruned
from jalon.journal.reader import Reader
from jalon.journal.rows import Append, Lease, Letter, RunRow

# Stands for an owner that gave a run up without recording how it ended. It is never alive.
GONE = "gone"


class Store(Reader):
    """Every method that writes is called inside `writing`."""

    owner: str | None = None

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        """One durable transaction. Unless `wait`, raises BlockingIOError if another process is writing."""
        with explaining_errors(self.path), self.locks.writing(wait=wait), transaction(self.db):
            yield

    def _own_name(self) -> str:
        self.owner = self.owner or self.locks.take_owner()
        return self.owner

    def append(self, appends: Sequence[Append]) -> list[Lease]:
        """Store each run's entries. Gives the leases that have lapsed, whose entries are left out."""
        db = self.db.conn
        lapsed, rows = [], []
        for append in appends:
            lease, links = append.lease, append.links
            last = links[-1]
            # The write checks its own right to happen, and that no earlier one was lost.
            moved = db.execute(
                "UPDATE runs SET seq = ?, head = ?, updated_at = ? WHERE id = ? AND epoch = ? AND seq = ?",
                (last.seq, last.hash, last.entry.at, lease.run_id, lease.epoch, links[0].seq - 1),
            )
            if not moved.rowcount:
                lapsed.append(lease)
                continue
            for link in links:
                rows.append((lease.run_id, link.seq, link.body, link.hash))
                if type(link.entry) in INDEXED:
                    index_entry(db, lease.run_id, link)
            for number in append.letters:
                db.execute("DELETE FROM inbox WHERE number = ?", (number,))
        db.executemany("INSERT INTO entries VALUES (?, ?, CAST(? AS TEXT), ?)", rows)
        return lapsed

    def pruned_run(self, run_id: str) -> PrunedRun | None:
        found = self.db.conn.execute("SELECT body FROM pruned WHERE run_id = ?", (run_id,)).fetchone()
        return decode_pruned(found[0]) if found else None

    def create(self, run_id: str, created: RunCreated, *, own: bool) -> Lease | None:
        """Record a pending run; None if the id is taken."""
        if pruned := self.pruned_run(run_id):
            raise RunPruned(f"{pruned.describe()} An id never runs twice: if this is new work, give it another id.")
        chain = chain_for_new_runs()
        created.key_id = chain.key_id
        lease = Lease(run_id, int(own), 0, chain.first_link(run_id), chain)
        owner = self._own_name() if own else None
        if not index_creation(self.db.conn, run_id, created, lease.head, owner, lease.epoch):
            return None
        lease.add(created)
        self.append([lease.take()])
        return lease

    def claim(self, row: RunRow) -> Lease:
        """Become the run's owner. Whoever had it can append no more."""
        lease = row.lease(row.epoch + 1)
        self.db.execute("UPDATE runs SET owner = ?, epoch = epoch + 1 WHERE id = ?", (self._own_name(), row.id))
        return lease

    def release(self, lease: Lease) -> list[Letter]:
        """Let go of a run, unless it has letters: then give those, and keep it."""
        # After a takeover they are the new owner's, and the old one would try for ever to empty the inbox.
        letters = [letter for letter in self.letters(lease.run_id) if letter.epoch == lease.epoch]
        if not letters:
            self._set_owner(lease, None)
        return letters

    def abandon(self, lease: Lease) -> None:
        """Leave a run as this process's death would."""
        self._set_owner(lease, GONE)

    def _set_owner(self, lease: Lease, owner: str | None) -> None:
        self.db.conn.execute("UPDATE runs SET owner = ? WHERE id = ? AND epoch = ?", (owner, lease.run_id, lease.epoch))

    def post(self, row: RunRow, messages: Sequence[Message]) -> None:
        """Accept messages: into the inbox of a live owner, or else straight into the journal."""
        if row.is_owned:
            # The owner will sign what it finds in the inbox, so the sender must hold the key as well.
            chain_of(row.id, row.key_id)
            for message in messages:
                self.db.execute(
                    "INSERT INTO inbox (run_id, body) VALUES (?, CAST(? AS TEXT))",
                    (row.id, encode_entry(message)),
                )
                index_answer(self.db.conn, row.id, message)
        elif messages:
            self.record(row, messages)

    def record(self, row: RunRow, entries: Sequence[Entry]) -> None:
        """Append to a run that has no owner, after the letters that its last one left unread."""
        lease = row.lease(row.epoch)
        for letter in self.letters(row.id):
            lease.add(letter.message, letter.number)
        for entry in entries:
            lease.add(entry)
        self.append([lease.take()])
