"""Maintenance on either backend: reading a journal as it is stored, reindexing it, pruning it and copying it."""

import functools
import shutil
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Final, TypeVar

import msgspec

from jalon.journal.backend import GONE, Database
from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import RunClaimed
from jalon.journal.format.pruned import PrunedRun, StoredRecord, link_record
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.chain_check import ChainEnd, Finding, StoredEntry
from jalon.journal.maintenance.schema_check import Fault, IndexRows, Row, derive_rows
from jalon.journal.sqlite.database import is_journal_file, scratch_journal
from jalon.journal.store.projections import SIDE_TABLES, unindex
from jalon.journal.store.store import Store

T = TypeVar("T")

# Every release must spell this the same, or their processes would not exclude each other.
MAINTENANCE_LOCK: Final = "keeper"
# One transaction deletes at most this much, so that a live run never waits long for its commit.
_BATCH_ENTRIES: Final = 2000
_BATCH_BYTES: Final = 4 * 2**20
# flock is not fair: without a pause this thread could take the lock back before a waiting writer wakes.
TURN_SECONDS: Final = 0.002
_SIDE_FILES: Final = ("-wal", "-shm", "-journal")


class Maintenance(ABC):
    """Call its methods inside `read`, or inside `write` if they change the journal, unless they say otherwise."""

    def __init__(self, db: Database, cancelled: threading.Event) -> None:
        self.db = db
        self.location = db.location
        self.store = Store(db)
        self._cancelled = cancelled

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def read(self, query: Callable[[], T]) -> T:
        """Run `query` on one snapshot of the journal, without blocking any writer."""
        return self.db.run_transaction(self.reading, query)

    def write(self, work: Callable[[], T]) -> T:
        """Run `work` in one transaction, and return the result of the attempt that was committed."""
        return self.db.run_transaction(self._writing, work)

    def reading(self) -> AbstractContextManager[None]:
        self.raise_if_cancelled()
        return self.db.reading()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.raise_if_cancelled()
        with self.db.writing():
            # Only one process may do maintenance at a time, since each record of a prune is chained to the last.
            self.db.lock_name(MAINTENANCE_LOCK)
            self.raise_if_cancelled()
            self.store.limiter_changes, self.store.has_limiter_news = [], False
            yield
            if self.store.limiter_changes:
                self.store.change_limiters()
        time.sleep(TURN_SECONDS)

    @functools.cached_property
    def _scratch(self) -> sqlite3.Connection:
        return scratch_journal()

    def close(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.close()
        self.db.close()

    def check_file(self) -> Finding | None:
        """Run the database's own integrity check, if it offers one to clients."""
        return None

    @abstractmethod
    def table_names(self) -> set[str]: ...

    @abstractmethod
    def _schema_faults(self) -> list[Fault]: ...

    def _repair(self, statement: str) -> None:
        self.db.execute(statement)

    def check_schema(self) -> list[Finding]:
        return [finding for finding, _ in self._schema_faults()]

    def has_every_table(self) -> bool:
        return {"entries", "pruned", "runs", "inbox", "tickets", "run_texts", *SIDE_TABLES} <= self.table_names()

    def repair_schema(self) -> list[Finding]:
        """Repair the schema and return what was wrong. If a table that can't be rebuilt is damaged, repair nothing."""
        faults = self._schema_faults()
        if not all(statements for _, statements in faults):
            return []
        for _, statements in faults:
            for statement in statements:
                self._repair(statement)
        # A run that has lost its row gets another number, and no prune would find the text under its old one.
        self.db.execute("DELETE FROM run_texts WHERE NOT EXISTS (SELECT 1 FROM runs WHERE number = run_texts.number)")
        return [finding for finding, _ in faults]

    def mentioned_ids(self) -> list[str]:
        """List every run that the entries or an index mention, oldest first."""
        queries = (
            "SELECT run_id FROM entries GROUP BY run_id ORDER BY min(rowid)",
            "SELECT id FROM runs",
            *(f"SELECT DISTINCT run_id FROM {table}" for table in SIDE_TABLES),
        )
        return list(dict.fromkeys(str(id) for query in queries for (id,) in self.db.execute(query)))

    def fingerprint(self) -> tuple[int, ...]:
        """Return counts that change whenever anything is recorded. The first is the number of runs."""
        query = "SELECT count(*), sum(seq), (SELECT count(*) FROM inbox), (SELECT count(*) FROM pruned) FROM runs"
        return tuple(self.db.execute(query).fetchone())

    def has_entries(self, run_id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM entries WHERE run_id = ? LIMIT 1", (run_id,)).fetchone())

    def stored_entries(self, run_id: str) -> list[StoredEntry]:
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS BLOB) FROM entries WHERE run_id = ? ORDER BY seq"
        return [StoredEntry(*row) for row in self.db.execute(query, (run_id,))]

    def chain_end(self, run_id: str) -> ChainEnd | None:
        query = "SELECT CAST(seq AS INTEGER), CAST(head AS BLOB), key_id FROM runs WHERE id = ?"
        row = self.db.execute(query, (run_id,)).fetchone()
        return ChainEnd(*row) if row else None

    def _expected_rows(self, run_id: str, links: Sequence[ChainedEntry]) -> IndexRows:
        return derive_rows(self._scratch, run_id, links, self.store.inbox(run_id))

    def check_index(self, run_id: str, links: Sequence[ChainedEntry]) -> str | None:
        """Describe how the indexes disagree with a run's verified entries, or return None if they agree."""
        return IndexRows(self.db, run_id).differ_from(self._expected_rows(run_id, links))

    def reindex(self, run_id: str, links: Sequence[ChainedEntry]) -> None:
        """Rebuild a run's rows in the indexes from its verified entries. A live owner keeps the run."""
        expected = self._expected_rows(run_id, links)
        if links and self.chain_end(run_id):
            # The row is updated in place, since a writer that is waiting to lock it would not find a replacement.
            changes = ", ".join(f"{column} = :{column}" for column in expected.run)
            self.db.execute(f"UPDATE runs SET {changes} WHERE id = :id", expected.run)
            unindex(self.db, run_id, keeps_run=True)
        else:
            unindex(self.db, run_id)
            if links:
                self._insert("runs", expected.run | self._restored_columns(expected.run, links))
        (number,) = self.db.execute("SELECT max(number) FROM runs WHERE id = ?", (run_id,)).fetchone()
        for (table, _), row in expected.others.items():
            self._insert(table, row | {"number": number} if "number" in row else row)

    def _restored_columns(self, run: Row, links: Sequence[ChainedEntry]) -> Row:
        """For a lost row, choose its old place in the list if that is free, and an epoch that nobody holds."""
        free = self.db.execute(
            "SELECT number FROM (SELECT coalesce(max(number), 0) + 1 AS number FROM runs WHERE created_at <= ?) AS turn"
            " WHERE number NOT IN (SELECT number FROM runs) AND number < (SELECT max(number) FROM runs)",
            (run["created_at"],),
        ).fetchone()
        epoch = max((link.entry.epoch for link in links if isinstance(link.entry, RunClaimed)), default=1) + 1
        # Its owner may have died while it waited, leaving no wake time, so `resume --all` must look at it once.
        place: Row = {"owner": GONE if run["state"] == "waiting" else None, "epoch": epoch}
        (last,) = self.db.execute("SELECT max(number) FROM chunks WHERE run_id = ?", (run["id"],)).fetchone()
        place |= {"last_chunk": last or 0, "has_chunks": int(bool(last))}
        return place | {"number": free[0]} if free else place

    def _insert(self, table: str, row: Row) -> None:
        marks = ", ".join("?" * len(row))
        self.db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", list(row.values()))

    def stored_records(self) -> list[StoredRecord]:
        query = "SELECT run_id, CAST(body AS BLOB), CAST(hash AS BLOB) FROM pruned ORDER BY seq"
        return [StoredRecord(*row) for row in self.db.execute(query)]

    def is_pruned(self, run_id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM pruned WHERE run_id = ?", (run_id,)).fetchone())

    def record_pruned(self, pruned: PrunedRun) -> None:
        """Record a run as pruned, which hides it from every reader. `delete_entries` removes its entries later."""
        last = self.db.execute("SELECT seq, CAST(hash AS BLOB) FROM pruned ORDER BY seq DESC LIMIT 1").fetchone()
        seq, previous = last or (0, b"")
        body = msgspec.json.encode(pruned)
        link = link_record(chain_of(pruned.id, pruned.key_id), previous, body)
        self._insert("pruned", {"seq": seq + 1, "run_id": pruned.id, "body": body.decode(), "hash": link})
        unindex(self.db, pruned.id)
        for table in ("inbox", "endings", "chunks"):
            self.db.execute(f"DELETE FROM {table} WHERE run_id = ?", (pruned.id,))
        if self.db.execute("SELECT 1 FROM tickets WHERE run_id = ?", (pruned.id,)).fetchone():
            self.store.limiter_changes.append(lambda queue: queue.drop_all(pruned.id))
        self.db.execute("DELETE FROM plans WHERE pass_id = ?", (pruned.id,))

    def half_pruned_ids(self) -> list[str]:
        """List the runs that are recorded as pruned but still have entries."""
        query = (
            "SELECT run_id FROM pruned WHERE EXISTS (SELECT 1 FROM entries WHERE run_id = pruned.run_id)"
            " AND run_id NOT IN (SELECT id FROM runs) ORDER BY seq"
        )
        return [run_id for (run_id,) in self.db.execute(query)]

    def delete_entries(self, run_ids: Sequence[str]) -> None:
        """Delete pruned runs' entries. It opens its own transactions, and keeps each one short."""
        left = list(run_ids)
        while left:
            with self._writing():
                self._delete_batch(left)

    def _delete_batch(self, left: list[str]) -> None:
        query = f"SELECT seq, length(CAST(body AS BLOB)) FROM entries WHERE run_id = ? LIMIT {_BATCH_ENTRIES}"
        keys: list[tuple[str, int]] = []
        size = 0
        while left and len(keys) < _BATCH_ENTRIES and size < _BATCH_BYTES:
            with closing(self.db.execute(query, (left[-1],))) as rows:
                for seq, length in rows:
                    keys.append((left[-1], seq))
                    size += length
                    if len(keys) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                        break
                else:
                    left.pop()
        self.db.executemany("DELETE FROM entries WHERE run_id = ? AND seq = ?", keys)

    @abstractmethod
    def shrink(self) -> int:
        """After a prune, free what space it can, and return the number of bytes. It opens its own transactions."""

    def forget_idle_keys(self) -> None:
        """A limiter's keys may name customers. Those that it no longer needs are otherwise dropped at its next use."""
        self.store.change_limiters()

    def erase_deleted(self) -> None:  # noqa: B027
        """Leave no trace of deleted rows in the journal's files, where a client can. It needs no transaction."""

    def copy_to(self, draft: Path) -> int:
        """Copy one snapshot into an empty file, with no live owners, and count its runs. It needs no transaction."""
        try:
            return self._copy_to(draft)
        finally:
            for suffix in _SIDE_FILES:
                Path(f"{draft}{suffix}").unlink(missing_ok=True)
            shutil.rmtree(f"{draft}.locks", ignore_errors=True)

    @abstractmethod
    def _copy_to(self, draft: Path) -> int: ...

    def why_not_copy_to(self, file: Path) -> str | None:
        """Say why a copy must never be put at this resolved path, even on request. It needs no transaction."""
        ours = self.location.path
        own = [Path(f"{ours}{suffix}") for suffix in ("", ".locks", ".logs", *_SIDE_FILES)]
        if any(file.is_relative_to(path) for path in own) or (file.exists() and ours.exists() and file.samefile(ours)):
            return "it is the journal itself, or one of its files"
        # SQLite would apply another database's log to the copy.
        if logs := [f"{file.name}{suffix}" for suffix in _SIDE_FILES if Path(f"{file}{suffix}").exists()]:
            return f"{logs[0]} is beside it, so a database of that name is in use or was not closed"
        if file.exists() and not is_journal_file(file):
            return "it exists, and is not a Jalon journal"
        return None
