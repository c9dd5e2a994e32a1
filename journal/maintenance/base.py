"""The upkeep of a journal: reading it as stored, rebuilding its indexes, pruning and copying it."""

import functools
import shutil
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final

import msgspec

from jalon.journal.backend import GONE, Database
from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import APPLICATION_ID, RunClaimed
from jalon.journal.format.pruned import PrunedRun, StoredRecord, link_record
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.chain_check import Finding, StoredEntry, Tip
from jalon.journal.maintenance.schema_check import Fault, Row, Rows, derive_rows
from jalon.journal.sqlite.database import scratch_journal
from jalon.journal.store.store import Store

# The most that one transaction removes, so that a live run never waits long for its commit.
_BATCH_ENTRIES: Final = 2000
_BATCH_BYTES: Final = 4 * 2**20
# flock is not fair: without a pause this thread could take the lock back before a waiting writer wakes.
TURN_SECONDS: Final = 0.002
_APPLICATION_ID_BYTES: Final = slice(68, 72)
_SIDE_FILES: Final = ("-wal", "-shm", "-journal")


class Maintenance(Store, ABC):
    """Methods that say nothing of transactions are called inside `reading` or, if they write, `writing`."""

    def __init__(self, db: Database, given_up: threading.Event) -> None:
        super().__init__(db)
        self._given_up = given_up

    def go_on(self) -> None:
        """Raises once nobody waits for the work."""
        if self._given_up.is_set():
            raise CancelledError

    @contextmanager
    def reading(self) -> Iterator[None]:
        """One snapshot of the journal, which holds up no writer."""
        self.go_on()
        with self.db.reading():
            yield

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        self.go_on()
        with super().writing(wait=wait):
            # Keepers take turns, since each record of a prune is chained to the one before.
            self.db.lock_name("keeper")
            self.go_on()
            yield
        time.sleep(TURN_SECONDS)

    @functools.cached_property
    def _scratch(self) -> sqlite3.Connection:
        return scratch_journal()

    def close(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.close()
        self.db.close()

    def check_file(self) -> Finding | None:
        """The database's own check of its pages, where a client can ask for one."""
        return None

    @abstractmethod
    def table_names(self) -> set[str]: ...

    @abstractmethod
    def _schema_faults(self) -> list[Fault]: ...

    def _mend(self, statement: str) -> None:
        self.db.execute(statement)

    def check_schema(self) -> list[Finding]:
        return [finding for finding, _ in self._schema_faults()]

    def has_every_table(self) -> bool:
        return {"entries", "pruned", "runs", "requests", "inbox"} <= self.table_names()

    def mend_schema(self) -> list[Finding]:
        """Gives what it mended: nothing, if a table that is no index is gone."""
        faults = self._schema_faults()
        if not all(statements for _, statements in faults):
            return []
        for _, statements in faults:
            for statement in statements:
                self._mend(statement)
        return [finding for finding, _ in faults]

    def mentioned_ids(self) -> list[str]:
        """Every run that the entries or an index speak of, oldest first."""
        queries = (
            "SELECT run_id FROM entries GROUP BY run_id ORDER BY min(rowid)",
            "SELECT id FROM runs",
            "SELECT DISTINCT run_id FROM requests",
        )
        return list(dict.fromkeys(str(id) for query in queries for (id,) in self.db.execute(query)))

    def extent(self) -> tuple[int, ...]:
        """Changes with whatever is recorded."""
        query = "SELECT count(*), sum(seq), (SELECT count(*) FROM inbox), (SELECT count(*) FROM pruned) FROM runs"
        return tuple(self.db.execute(query).fetchone())

    def has_entries(self, run_id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM entries WHERE run_id = ? LIMIT 1", (run_id,)).fetchone())

    def stored_entries(self, run_id: str) -> list[StoredEntry]:
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS BLOB) FROM entries WHERE run_id = ? ORDER BY seq"
        return [StoredEntry(*row) for row in self.db.execute(query, (run_id,))]

    def tip(self, run_id: str) -> Tip | None:
        query = "SELECT CAST(seq AS INTEGER), CAST(head AS BLOB), key_id FROM runs WHERE id = ?"
        row = self.db.execute(query, (run_id,)).fetchone()
        return Tip(*row) if row else None

    def _due_rows(self, run_id: str, links: Sequence[ChainedEntry]) -> Rows:
        return derive_rows(self._scratch, run_id, links, self.inbox(run_id))

    def check_index(self, run_id: str, links: Sequence[ChainedEntry]) -> str | None:
        """How the indexes disagree with a run's checked entries, if they do."""
        return Rows(self.db, run_id).differ_from(self._due_rows(run_id, links))

    def reindex(self, run_id: str, links: Sequence[ChainedEntry]) -> None:
        """Make the indexes agree with a run's checked entries. A live owner keeps the run."""
        due = self._due_rows(run_id, links)
        if links and self.tip(run_id):
            # In place: a writer that is waiting for the row would not find one inserted in its stead.
            changes = ", ".join(f"{column} = :{column}" for column in due.run)
            self.db.execute(f"UPDATE runs SET {changes} WHERE id = :id", due.run)
            self.db.execute("DELETE FROM requests WHERE run_id = ?", (run_id,))
        else:
            self._unindex(run_id)
            if links:
                self._insert("runs", due.run | self._new_place(due.run, links))
        for request in due.requests.values():
            self._insert("requests", request)

    def _new_place(self, run: Row, links: Sequence[ChainedEntry]) -> Row:
        """For a row that was lost: its old turn in the list if that is free, and an epoch that nobody holds."""
        free = self.db.execute(
            "SELECT number FROM (SELECT coalesce(max(number), 0) + 1 AS number FROM runs WHERE created_at <= ?) AS turn"
            " WHERE number NOT IN (SELECT number FROM runs) AND number < (SELECT max(number) FROM runs)",
            (run["created_at"],),
        ).fetchone()
        epoch = max((link.entry.epoch for link in links if isinstance(link.entry, RunClaimed)), default=1) + 1
        # Its owner may have died as it waited, leaving no wake time: `resume --all` must look at it once.
        place: Row = {"owner": GONE if run["state"] == "waiting" else None, "epoch": epoch}
        return place | {"number": free[0]} if free else place

    def _insert(self, table: str, row: Row) -> None:
        marks = ", ".join("?" * len(row))
        self.db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", list(row.values()))

    def _unindex(self, run_id: str) -> None:
        self.db.execute("DELETE FROM runs WHERE id = ?", (run_id,))
        self.db.execute("DELETE FROM requests WHERE run_id = ?", (run_id,))

    def stored_records(self) -> list[StoredRecord]:
        query = "SELECT run_id, CAST(body AS BLOB), CAST(hash AS BLOB) FROM pruned ORDER BY seq"
        return [StoredRecord(*row) for row in self.db.execute(query)]

    def is_pruned(self, run_id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM pruned WHERE run_id = ?", (run_id,)).fetchone())

    def record_pruned(self, pruned: PrunedRun) -> None:
        """From this commit on the run is gone for every reader. Its entries are left for `delete_entries`."""
        last = self.db.execute("SELECT seq, CAST(hash AS BLOB) FROM pruned ORDER BY seq DESC LIMIT 1").fetchone()
        seq, previous = last or (0, b"")
        body = msgspec.json.encode(pruned)
        link = link_record(chain_of(pruned.id, pruned.key_id), previous, body)
        self._insert("pruned", {"seq": seq + 1, "run_id": pruned.id, "body": body.decode(), "hash": link})
        self._unindex(pruned.id)
        self.db.execute("DELETE FROM inbox WHERE run_id = ?", (pruned.id,))
        self.db.execute("DELETE FROM plans WHERE pass_id = ?", (pruned.id,))

    def half_pruned_ids(self) -> list[str]:
        """The runs recorded as pruned that still have entries."""
        query = (
            "SELECT run_id FROM pruned WHERE EXISTS (SELECT 1 FROM entries WHERE run_id = pruned.run_id)"
            " AND run_id NOT IN (SELECT id FROM runs) ORDER BY seq"
        )
        return [run_id for (run_id,) in self.db.execute(query)]

    def delete_entries(self, run_ids: Sequence[str]) -> None:
        """Delete pruned runs' entries, in as many bounded transactions as that takes."""
        left = list(run_ids)
        while left:
            with self.writing():
                self._delete_batch(left)

    def _delete_batch(self, left: list[str]) -> None:
        query = f"SELECT seq, length(CAST(body AS BLOB)) FROM entries WHERE run_id = ? LIMIT {_BATCH_ENTRIES}"
        doomed: list[tuple[str, int]] = []
        size = 0
        while left and len(doomed) < _BATCH_ENTRIES and size < _BATCH_BYTES:
            with closing(self.db.execute(query, (left[-1],))) as rows:
                for seq, length in rows:
                    doomed.append((left[-1], seq))
                    size += length
                    if len(doomed) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                        break
                else:
                    left.pop()
        self.db.executemany("DELETE FROM entries WHERE run_id = ? AND seq = ?", doomed)

    @abstractmethod
    def shrink(self) -> int:
        """After a prune, give back what room can be. Gives the number of bytes."""

    def copy_to(self, draft: Path) -> int:
        """Fill an empty file with one snapshot of the journal, in which no run has an owner. Counts its runs."""
        try:
            return self._copy_to(draft)
        finally:
            for suffix in _SIDE_FILES:
                Path(f"{draft}{suffix}").unlink(missing_ok=True)
            shutil.rmtree(f"{draft}.locks", ignore_errors=True)

    @abstractmethod
    def _copy_to(self, draft: Path) -> int: ...

    def why_not_copy_to(self, file: Path) -> str | None:
        """Why a copy must never be put at this resolved path, even on request. Needs no transaction."""
        ours = self.location.path
        own = [Path(f"{ours}{suffix}") for suffix in ("", ".locks", ".logs", *_SIDE_FILES)]
        if any(file.is_relative_to(path) for path in own) or (file.exists() and ours.exists() and file.samefile(ours)):
            return "it is the journal itself, or one of its files"
        # SQLite would apply another database's log to the copy.
        if logs := [f"{file.name}{suffix}" for suffix in _SIDE_FILES if Path(f"{file}{suffix}").exists()]:
            return f"{logs[0]} is beside it, so a database of that name is in use or was not closed"
        if file.exists() and not (file.is_file() and _is_journal(file)):
            return "it exists, and is not a Jalon journal"
        return None


def _is_journal(file: Path) -> bool:
    with file.open("rb") as opened:
        return int.from_bytes(opened.read(_APPLICATION_ID_BYTES.stop)[_APPLICATION_ID_BYTES]) == APPLICATION_ID
