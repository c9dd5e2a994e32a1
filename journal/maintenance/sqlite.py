"""The maintenance that is specific to SQLite: checking the file's pages and schema, shrinking it and copying it."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from jalon.journal.backend import GONE, damaged
from jalon.journal.errors import JournalError
from jalon.journal.maintenance.base import TURN_SECONDS, Maintenance
from jalon.journal.maintenance.chain_check import Finding
from jalon.journal.maintenance.schema_check import Fault, changed, column_names, foreign_trigger, lost_columns, missing
from jalon.journal.sqlite.database import SqliteDatabase, connect, sole_writer

_BATCH_PAGES: Final = 1000
_READER_PATIENCE_MS: Final = 200
_ERASURE_PATIENCE_SECONDS: Final = 10
_SCHEMA: Final = (
    "SELECT type, name, sql FROM sqlite_master WHERE sql NOT NULL AND name NOT LIKE 'sqlite%' ORDER BY rowid"
)


class SqliteMaintenance(Maintenance):
    db: SqliteDatabase

    def check_file(self) -> Finding | None:
        (verdict,) = self.db.execute("PRAGMA integrity_check(1)").fetchone()
        return None if verdict == "ok" else Finding("schema", f"SQLite finds the file damaged: {verdict}.")

    def table_names(self) -> set[str]:
        return {name for kind, name, _ in self.db.execute(_SCHEMA) if kind == "table"}

    def _schema_faults(self) -> list[Fault]:
        present = {(kind, name): sql for kind, name, sql in self.db.execute(_SCHEMA)}
        expected = {(kind, name): sql for kind, name, sql in self._scratch.execute(_SCHEMA)}
        faults = []
        for (kind, name), sql in expected.items():
            if (kind, name) not in present:
                faults.append(missing(kind, name, sql))
            elif kind == "table":
                if lacking := column_names(self._scratch, name) - column_names(self.db.conn, name):
                    faults.append(lost_columns(name, lacking))
            elif present[kind, name] != sql:
                faults.append(changed(kind, name, f"DROP {kind} {name}", sql))
        for name in (name for kind, name in present if kind == "trigger" and (kind, name) not in expected):
            faults.append(foreign_trigger(name, 'DROP TRIGGER "{}"'.format(name.replace('"', '""'))))
        return faults

    def delete_entries(self, run_ids: Sequence[str]) -> None:
        self.db.execute("PRAGMA secure_delete = ON")
        super().delete_entries(run_ids)

    def shrink(self) -> int:
        """Return free pages to the file system, in short transactions, and count the bytes."""
        freed = 0
        # The pages are counted first, so that those which live runs free meanwhile can't keep this going.
        for _ in range(0, self._pragma("freelist_count"), _BATCH_PAGES):
            self.raise_if_cancelled()
            with sole_writer(self.location, self.db.locks):
                before = self._pragma("page_count")
                # It runs as a script, since `execute` would stop after the first page.
                self.db.conn.executescript(f"PRAGMA incremental_vacuum({_BATCH_PAGES})")
                freed += before - self._pragma("page_count")
            time.sleep(TURN_SECONDS)
        # The file only shrinks at a checkpoint. If a reader blocks this one, a later checkpoint does it.
        self._empty_log()
        return freed * self._pragma("page_size")

    def erase_deleted(self) -> None:
        # `secure_delete` is not enough: rows that SQLite moved between pages earlier have left copies behind.
        with sole_writer(self.location, self.db.locks):
            self.db.execute("VACUUM")
        give_up_at = time.monotonic() + _ERASURE_PATIENCE_SECONDS
        while not self._empty_log():
            self.raise_if_cancelled()
            if time.monotonic() > give_up_at:
                raise JournalError(
                    f"The runs are removed, but their bytes are still in {self.location} and its log, because another "
                    "program is in a long read of it. When that has ended, give the same command again."
                )
            time.sleep(_READER_PATIENCE_MS / 1000)

    def _empty_log(self) -> bool:
        """Move the write-ahead log into the file. False if a reader kept that from finishing."""
        self.db.execute(f"PRAGMA busy_timeout = {_READER_PATIENCE_MS}")
        with sole_writer(self.location, self.db.locks):
            return not self._pragma("wal_checkpoint(TRUNCATE)")

    def _pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchall()[0][0])

    def _copy_to(self, draft: Path) -> int:
        try:
            with self.reading(), closing(connect(draft)) as copy:
                # This read fixes the snapshot. Otherwise each commit of a live run would restart the copy.
                (runs,) = self.db.execute("SELECT count(*) FROM runs").fetchone()
                self.db.conn.backup(copy, pages=_BATCH_PAGES, progress=lambda *_: self.raise_if_cancelled())
                (verdict,) = copy.execute("PRAGMA quick_check(1)").fetchone()
                if verdict != "ok":
                    raise damaged(self.location, verdict)
                copy.execute("UPDATE runs SET owner = ? WHERE owner NOT NULL", (GONE,))
                # Closing the copy would checkpoint it too, but would not report a failure.
                copy.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        except sqlite3.OperationalError as error:
            raise JournalError(
                f"Can't write the backup in {draft.parent}: {error}. Check that the disk has space."
            ) from None
        return int(runs)
