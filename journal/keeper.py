"""The upkeep of a SQLite journal: reading it as stored, rebuilding its indexes, pruning and copying it."""

import functools
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Final, TypeVar

import msgspec
from sqlite_utils import Database

from jalon.journal.blueprint import Row, Rows, derive_rows, schema_faults
from jalon.journal.breaks import Finding, StoredEntry, Tip
from jalon.journal.chain import chain_of
from jalon.journal.database import connect, damaged, explaining_errors, transaction
from jalon.journal.entries import RunClaimed
from jalon.journal.errors import JournalError
from jalon.journal.locks import Locks
from jalon.journal.pruned import PrunedRun, StoredRecord, link_record
from jalon.journal.rows import Link
from jalon.journal.schema import APPLICATION_ID, migrate
from jalon.journal.store import GONE, Store

T = TypeVar("T")

# The most that one transaction removes, so that a live run never waits long for its commit.
_BATCH_ENTRIES: Final = 2000
_BATCH_BYTES: Final = 4 * 2**20
_BATCH_PAGES: Final = 1000
# flock is not fair: without a pause this thread could take the lock back before a waiting writer wakes.
_TURN_SECONDS: Final = 0.002
_READER_PATIENCE_MS: Final = 200
_APPLICATION_ID_BYTES: Final = slice(68, 72)
_SIDE_FILES: Final = ("-wal", "-shm", "-journal")


class Keeper(Store):
    """Methods that say nothing of transactions are called inside `reading` or, if they write, `writing`."""

    def __init__(self, path: Path, db: Database, locks: Locks, given_up: threading.Event) -> None:
        super().__init__(path, db, locks)
        self._given_up = given_up

    def _go_on(self) -> None:
        if self._given_up.is_set():
            raise CancelledError

    @contextmanager
    def reading(self) -> Iterator[None]:
        """One snapshot of the file, which holds up no writer."""
        self._go_on()
        with transaction(self.db, "BEGIN"):
            yield

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        self._go_on()
        with super().writing(wait=wait):
            yield
        time.sleep(_TURN_SECONDS)

    @functools.cached_property
    def _scratch(self) -> sqlite3.Connection:
        db = connect(Path(":memory:"))
        with transaction(db):
            migrate(db)
        return db.conn

    def close(self) -> None:
        if "_scratch" in vars(self):
            self._scratch.close()
        self.db.close()

    def check_file(self) -> Finding | None:
        """SQLite's own check of its pages and b-trees."""
        (verdict,) = self.db.execute("PRAGMA integrity_check(1)").fetchone()
        return None if verdict == "ok" else Finding("schema", f"SQLite finds the file damaged: {verdict}.")

    def check_schema(self) -> list[Finding]:
        return [finding for finding, _ in schema_faults(self.db.conn, self._scratch)]

    def has_every_table(self) -> bool:
        return {"entries", "pruned", "runs", "requests", "inbox"} <= set(self.db.table_names())

    def mend_schema(self) -> list[Finding]:
        """Gives what it mended: nothing, if a table that is no index is gone."""
        faults = schema_faults(self.db.conn, self._scratch)
        if not all(statements for _, statements in faults):
            return []
        for _, statements in faults:
            for statement in statements:
                self.db.execute(statement)
        return [finding for finding, _ in faults]

    def mentioned_ids(self) -> list[str]:
        """Every run that the entries or an index speak of, oldest first."""
        queries = (
            "SELECT run_id FROM entries GROUP BY run_id ORDER BY min(rowid)",
            "SELECT id FROM runs",
            "SELECT DISTINCT run_id FROM requests",
        )
        return list(dict.fromkeys(str(id) for query in queries for (id,) in self.db.execute(query)))

    def has_entries(self, run_id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM entries WHERE run_id = ? LIMIT 1", (run_id,)).fetchone())

    def stored_entries(self, run_id: str) -> list[StoredEntry]:
        query = "SELECT seq, CAST(body AS BLOB), CAST(hash AS BLOB) FROM entries WHERE run_id = ? ORDER BY seq"
        return [StoredEntry(*row) for row in self.db.execute(query, (run_id,))]

    def tip(self, run_id: str) -> Tip | None:
        query = "SELECT CAST(seq AS INTEGER), CAST(head AS BLOB), key_id FROM runs WHERE id = ?"
        row = self.db.execute(query, (run_id,)).fetchone()
        return Tip(*row) if row else None

    def _due_rows(self, run_id: str, links: Sequence[Link]) -> Rows:
        return derive_rows(self._scratch, run_id, links, self.letters(run_id))

    def check_index(self, run_id: str, links: Sequence[Link]) -> str | None:
        """How the indexes disagree with a run's checked entries, if they do."""
        return Rows(self.db.conn, run_id).differ_from(self._due_rows(run_id, links))

    def reindex(self, run_id: str, links: Sequence[Link]) -> None:
        """Make the indexes agree with a run's checked entries. A live owner keeps the run."""
        due = self._due_rows(run_id, links)
        place = next(self.db.query("SELECT number, owner, epoch FROM runs WHERE id = ?", (run_id,)), None)
        self._unindex(run_id)
        if links:
            self._insert("runs", due.run | (place or self._new_place(due.run, links)))
        for request in due.requests.values():
            self._insert("requests", request)

    def _new_place(self, run: Row, links: Sequence[Link]) -> Row:
        """For a row that was lost: its old turn in the list if that is free, and an epoch that nobody holds."""
        (number,) = self.db.execute(
            "SELECT (SELECT number FROM (SELECT coalesce(max(number), 0) + 1 AS number FROM runs WHERE created_at <= ?)"
            " WHERE number NOT IN (SELECT number FROM runs))",
            (run["created_at"],),
        ).fetchone()
        epoch = max((link.entry.epoch for link in links if isinstance(link.entry, RunClaimed)), default=1) + 1
        # Its owner may have died as it waited, leaving no wake time: `resume --all` must look at it once.
        return {"number": number, "owner": GONE if run["state"] == "waiting" else None, "epoch": epoch}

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
        last = self.db.execute("SELECT CAST(hash AS BLOB) FROM pruned ORDER BY seq DESC LIMIT 1").fetchone()
        body = msgspec.json.encode(pruned)
        link = link_record(chain_of(pruned.id, pruned.key_id), last[0] if last else b"", body)
        self._insert("pruned", {"run_id": pruned.id, "body": body.decode(), "hash": link})
        self._unindex(pruned.id)
        self.db.execute("DELETE FROM inbox WHERE run_id = ?", (pruned.id,))

    def half_pruned_ids(self) -> list[str]:
        """The runs recorded as pruned that still have entries."""
        query = (
            "SELECT run_id FROM pruned WHERE EXISTS (SELECT 1 FROM entries WHERE run_id = pruned.run_id)"
            " AND run_id NOT IN (SELECT id FROM runs) ORDER BY seq"
        )
        return [run_id for (run_id,) in self.db.execute(query)]

    def delete_entries(self, run_ids: Sequence[str]) -> None:
        """Delete pruned runs' entries, in as many bounded transactions as that takes."""
        self.db.execute("PRAGMA secure_delete = ON")
        left = list(run_ids)
        while left:
            with self.writing():
                self._delete_batch(left)

    def _delete_batch(self, left: list[str]) -> None:
        query = "SELECT rowid, length(CAST(body AS BLOB)) FROM entries WHERE run_id = ?"
        doomed: list[tuple[int]] = []
        size = 0
        while left and len(doomed) < _BATCH_ENTRIES and size < _BATCH_BYTES:
            with closing(self.db.execute(query, (left[-1],))) as rows:
                for rowid, length in rows:
                    doomed.append((rowid,))
                    size += length
                    if len(doomed) >= _BATCH_ENTRIES or size >= _BATCH_BYTES:
                        break
                else:
                    left.pop()
        self.db.conn.executemany("DELETE FROM entries WHERE rowid = ?", doomed)

    def shrink(self) -> int:
        """Give free pages back to the file system, in bounded transactions. Gives the number of bytes."""
        freed = 0
        # Counted first, so that pages which live runs free meanwhile can't keep this going.
        for _ in range(0, self._pragma("freelist_count"), _BATCH_PAGES):
            self._go_on()
            with self.locks.writing():
                before = self._pragma("page_count")
                # As a script, since `execute` would stop after the first page.
                self.db.conn.executescript(f"PRAGMA incremental_vacuum({_BATCH_PAGES})")
                freed += before - self._pragma("page_count")
            time.sleep(_TURN_SECONDS)
        # The file is cut at a checkpoint. If a reader is in the way, a later checkpoint does it.
        self.db.execute(f"PRAGMA busy_timeout = {_READER_PATIENCE_MS}")
        with self.locks.writing():
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return freed * self._pragma("page_size")

    def _pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchall()[0][0])

    def copy_to(self, draft: Path) -> int:
        """Fill an empty file with one snapshot of the journal, in which no run has an owner. Counts its runs."""
        try:
            with self.reading(), closing(connect(draft).conn) as copy:
                # This read fixes the snapshot. Otherwise each commit of a live run would restart the copy.
                (runs,) = self.db.execute("SELECT count(*) FROM runs").fetchone()
                self.db.conn.backup(copy, pages=_BATCH_PAGES, progress=lambda *_: self._go_on())
                (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise damaged(self.path, verdict)
                copy.execute("UPDATE runs SET owner = ? WHERE owner NOT NULL", (GONE,))
                # Closing would do it too, but would say nothing if it failed.
                copy.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        except sqlite3.OperationalError as error:
            raise JournalError(
                f"Can't write the backup in {draft.parent}: {error}. Check that the disk has space."
            ) from None
        finally:
            for suffix in _SIDE_FILES:
                Path(f"{draft}{suffix}").unlink(missing_ok=True)
        return int(runs)

    def why_not_copy_to(self, file: Path) -> str | None:
        """Why a copy must never be put at this resolved path, even on request. Needs no transaction."""
        own = [Path(f"{self.path}{suffix}") for suffix in ("", ".locks", ".logs", *_SIDE_FILES)]
        if any(file.is_relative_to(path) for path in own) or (file.exists() and file.samefile(self.path)):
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


def run_keeper(path: Path, locks: Locks, given_up: threading.Event, work: Callable[[Keeper], T]) -> T:
    with explaining_errors(path), closing(Keeper(path, connect(path), locks, given_up)) as keeper:
        return work(keeper)
