"""Reading runs, entries, requests and inboxes from a journal."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import Any, Final, TypeVar

import msgspec

from jalon.journal.backend import NO_LIMIT, Database, Values, damaged, id_list
from jalon.journal.errors import KeyNeeded
from jalon.journal.format import entries as e
from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import decode_entry
from jalon.journal.format.pruned import PrunedRun, decode_pruned
from jalon.journal.rows import InboxMessage, RequestRow, RunRow, Snapshot

T = TypeVar("T")

_RUN_COLUMNS: Final = (
    "id, name, workflow, state, reason, error, final, created_at, updated_at, wake_at, seq, head, owner,"
    " epoch, key_id, served, version, tags, status, last_chunk, priority, starts_at, cost, has_cancel, batch,"
    " (SELECT count(*) FROM requests WHERE run_id = runs.id AND state = 'open')"
)

UNENDED: Final = """(state IN ('pending', 'running', 'waiting') OR reason = 'interrupted'
    OR id IN (SELECT run_id FROM requests WHERE state = 'open'))"""
_SUMMARY: Final = b'{"type":"history_summed"'


class Reader:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.location = db.location
        self.coordinator = db.coordinator
        self._dead_owners: set[str] = set()

    def at_one_instant(self, query: Callable[["Reader"], T]) -> T:
        """Run `query` on one snapshot of the journal. It may be run more than once."""
        while True:
            known_dead = len(self._dead_owners)
            with self.db.explaining_errors():
                result = self.db.run_transaction(self.db.reading, lambda: query(self))
            # An owner that seems dead may have finished its run and exited after the snapshot began, so read again.
            if len(self._dead_owners) == known_dead:
                return result

    def select_runs(self, clause: str, values: Values = ()) -> list[RunRow]:
        rows = [RunRow(*row) for row in self.db.execute(f"SELECT {_RUN_COLUMNS} FROM runs {clause}", values)]
        if owners := {row.owner for row in rows if row.owner}:
            living = self.db.living(owners)
            self._dead_owners |= owners - living
            for row in rows:
                row.is_owned = row.owner in living
        return rows

    def run(self, run_id: str) -> RunRow | None:
        """Return a run's row. While `writing`, this also locks it against other writers."""
        return next(iter(self.select_runs(f"WHERE id = ?{self.db.for_update}", (run_id,))), None)

    def runs_among(self, run_ids: Sequence[str]) -> list[RunRow]:
        clause = "WHERE id IN (SELECT value FROM json_each(?)) ORDER BY number"
        return self.select_runs(clause, (id_list(run_ids),)) if run_ids else []

    def owned_runs(self) -> list[RunRow]:
        return [row for row in self.select_runs("WHERE owner IS NOT NULL") if row.is_owned]

    def epochs_of(self, owner: str | None) -> dict[str, int]:
        """Return the epoch of each run that an owner has, by the run's id."""
        return dict(self.db.execute("SELECT id, epoch FROM runs WHERE owner = ?", (owner,)).fetchall())

    def pruned_run(self, run_id: str) -> PrunedRun | None:
        found = self.db.execute("SELECT body FROM pruned WHERE run_id = ?", (run_id,)).fetchone()
        return decode_pruned(found[0]) if found else None

    def runs(self, *, include_ended: bool, limit: int | None = None, but: str = "") -> list[RunRow]:
        """List runs, newest first, leaving out those of the workflow named `but`."""
        clause = f"WHERE workflow <> ? {'' if include_ended else f'AND {UNENDED}'} ORDER BY number DESC LIMIT ?"
        return self.select_runs(clause, (but, NO_LIMIT if limit is None else limit))

    def matching_ids(self, reference: str) -> list[str]:
        """Find the run with this id, or else the latest with this name, or else a few with this piece of an id."""
        for where, limit in (("id = ?", 1), ("name = ?", 1), ("instr(id, ?) > 0", 5)) if reference else ():
            query = f"SELECT id FROM runs WHERE {where} ORDER BY number DESC LIMIT ?"
            if ids := [run_id for (run_id,) in self.db.execute(query, (reference, limit))]:
                return ids
        return []

    def _bodies(self, run_id: str, after: int, limit: int = NO_LIMIT) -> list[tuple[bytes, bytes]]:
        return self.db.execute(
            "SELECT CAST(body AS BLOB), hash FROM entries WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?",
            (run_id, after, limit),
        ).fetchall()

    def entries(self, run_id: str, *, after: int = 0) -> list[e.Entry]:
        """Return a run's entries without checking their hashes, so that a damaged run can still be inspected."""
        return [decode_entry(body) for body, _ in self._bodies(run_id, after)]

    def creation(self, run_id: str) -> e.RunCreated:
        for body, _ in self._bodies(run_id, 0, limit=1):
            if isinstance(entry := decode_entry(body), e.RunCreated):
                return entry
        raise damaged(self.location, f"run {run_id} has lost its first entry")

    def creations(self, run_ids: Sequence[str]) -> dict[str, e.RunCreated]:
        """Return each run's first entry, leaving out any that can't be read."""
        query = "SELECT run_id, CAST(body AS BLOB) FROM entries WHERE run_id IN (SELECT value FROM json_each(?))"
        found = {}
        for run_id, body in self.db.execute(f"{query} AND seq = 1", (id_list(run_ids),)):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                found[run_id] = msgspec.json.decode(body, type=e.RunCreated)
        return found

    def snapshot(self, row: RunRow) -> Snapshot:
        """Return all of a run's entries, checked against their hashes, and the messages in its inbox."""
        bodies = self._bodies(row.id, 0)
        is_checked = self._check(row, bodies, row.head)
        return Snapshot(row, [decode_entry(body) for body, _ in bodies], self.inbox(row.id), is_checked=is_checked)

    def recent(self, row: RunRow) -> Snapshot:
        """Like `snapshot`, but it skips from the run's first entry to its last summary."""
        bodies, links, before = self._since_summary(row)
        first = self._bodies(row.id, 0, limit=1) if before else []
        if first:
            self._check(row, first, first[0][1])
        is_checked = self._check(row, zip(bodies, links, strict=True), row.head, before)
        texts = [body for body, _ in first] + bodies
        entries = list(map(decode_entry, texts))
        # The hashes tie a summary to its run only if they are checked from the start, so compare the nonces.
        if before and not _belong_together(*entries[:2]):
            raise damaged(self.location, f"entry {before[0] + 1} of run {row.id} sums up another run")
        unsummed = sum(map(len, texts[len(first) + 1 :]))
        inbox = self.inbox(row.id)
        return Snapshot(row, entries, inbox, is_whole=False, bytes_since_summary=unsummed, is_checked=is_checked)

    def _since_summary(self, row: RunRow) -> tuple[list[bytes], list[bytes], tuple[int, bytes] | None]:
        """Return the entries from the last summary on, their hashes, and the number and hash of the entry before."""
        # Not a list of pairs, which the garbage collector would walk again and again.
        bodies, links, before = [], [], None
        with closing(self.db.execute(self.db.newest_first, {"run": row.id})) as newest_first:
            for body, link in newest_first:
                bodies.append(body)
                links.append(link)
                if body.startswith(_SUMMARY) and (earlier := newest_first.fetchone()):
                    before = row.seq - len(bodies), earlier[1]
                    break
        return bodies[::-1], links[::-1], before

    def _check(
        self, row: RunRow, bodies: Iterable[tuple[bytes, bytes]], head: bytes, before: tuple[int, bytes] | None = None
    ) -> bool:
        """Raise if a hash is wrong. Return False if the key is missing, when a run can be read but not added to."""
        with suppress(KeyNeeded):
            chain = chain_of(row.id, row.key_id)
            seq, link = before or (0, chain.first_link(row.id))
            if (count := chain.first_break(link, bodies, head)) is not None:
                raise damaged(
                    self.location, f"entry {seq + count} of run {row.id} is missing or doesn't match its hash"
                )
            return True
        return False

    def head_at(self, run_id: str, seq: int) -> bytes:
        """Return the chain's hash as of one entry."""
        return self._bodies(run_id, seq - 1, limit=1)[0][1]

    def _inbox(self, where: str, value: str) -> list[InboxMessage]:
        # CROSS JOIN keeps the inbox, which is nearly always empty, as the outer loop.
        rows = self.db.execute(
            "SELECT inbox.number, run_id, epoch, body FROM inbox CROSS JOIN runs"
            f" WHERE runs.id = run_id AND {where} ORDER BY inbox.number",
            (value,),
        )
        return [InboxMessage(number, run_id, epoch, e.decode_message(body)) for number, run_id, epoch, body in rows]

    def inbox(self, run_id: str) -> list[InboxMessage]:
        return self._inbox("run_id = ?", run_id)

    def inbox_of_owner(self, owner: str) -> list[InboxMessage]:
        return self._inbox("owner = ?", owner)

    def has_signal_key(self, run_id: str, key: str) -> bool:
        query = "SELECT 1 FROM signal_keys WHERE run_id = ? AND key = ?"
        return bool(self.db.execute(query, (run_id, key)).fetchone())

    def _requests(self, where: str, values: Sequence[Any]) -> list[RequestRow]:
        rows = self.db.execute(
            "SELECT run_id, state, answer, body FROM requests JOIN entries USING (run_id, seq)"
            f" WHERE {where} ORDER BY entries.rowid",
            values,
        )
        return [decode_request(*row) for row in rows]

    def request(self, run_id: str, request_id: str) -> RequestRow | None:
        return next(iter(self._requests("run_id = ? AND id = ?", (run_id, request_id))), None)

    def open_requests(self, run_id: str | None = None) -> list[RequestRow]:
        if run_id is None:
            return self._requests("state = 'open'", ())
        # A batch's pass makes no requests itself, so those of the batch's rows are listed for it.
        rows = "SELECT id FROM runs WHERE batch = (SELECT pass_of FROM runs WHERE id = ?)"
        return self._requests(f"state = 'open' AND run_id IN (SELECT ? UNION ALL {rows})", (run_id, run_id))


def decode_request(run_id: str, state: str, answer: str | None, body: str) -> RequestRow:
    answered = msgspec.json.decode(answer, type=e.RequestAnswered) if answer else None
    return RequestRow(run_id, msgspec.json.decode(body, type=e.RequestOpened), state, answered)


def _belong_together(created: e.Entry, summed: e.Entry) -> bool:
    return isinstance(created, e.RunCreated) and isinstance(summed, e.HistorySummed) and created.nonce == summed.nonce
