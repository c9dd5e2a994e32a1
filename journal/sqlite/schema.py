"""The SQLite tables, as migrations. A journal's format version is the number of them that it has had.

They are plain statements, since importing a migration library would take a quarter of a short run's time.
"""

import sqlite3
from collections.abc import Iterator
from typing import Final

from jalon.journal import search
from jalon.journal.backend import FLOW_CONTROL_INDEXES
from jalon.journal.format.entries import APPLICATION_ID, FORMAT_VERSION


def _append_only(table: str, *, same: str, is_kept: str) -> Iterator[str]:
    # INSERT OR REPLACE skips delete triggers in any client that leaves recursive_triggers off.
    replaces = f"EXISTS (SELECT 1 FROM {table} WHERE {same}) OR EXISTS (SELECT 1 FROM {table} WHERE rowid = NEW.rowid)"
    refusals = (("update", "UPDATE", "1"), ("delete", "DELETE", is_kept), ("replace", "INSERT", replaces))
    for name, action, condition in refusals:
        yield (
            f"CREATE TRIGGER {table}_refuse_{name} BEFORE {action} ON {table} WHEN {condition}"
            " BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END"
        )


_FIRST: Final = (
    """CREATE TABLE entries (run_id TEXT NOT NULL, seq INTEGER NOT NULL, body TEXT NOT NULL, hash BLOB NOT NULL,
        PRIMARY KEY (run_id, seq))""",
    "CREATE TABLE pruned (seq INTEGER PRIMARY KEY, run_id TEXT NOT NULL, body TEXT NOT NULL, hash BLOB NOT NULL)",
    "CREATE UNIQUE INDEX pruned_by_run ON pruned (run_id)",
    # Entries can be deleted only once their run is recorded as pruned, so nobody ever has to disable the trigger.
    *_append_only(
        "entries",
        same="run_id = NEW.run_id AND seq = NEW.seq",
        is_kept="NOT EXISTS (SELECT 1 FROM pruned WHERE run_id = OLD.run_id)",
    ),
    *_append_only("pruned", same="run_id = NEW.run_id", is_kept="1"),
    """CREATE TABLE runs (number INTEGER PRIMARY KEY, id TEXT NOT NULL, name TEXT, workflow TEXT NOT NULL,
        state TEXT NOT NULL, reason TEXT, error TEXT, final INTEGER NOT NULL, created_at INTEGER NOT NULL,
        updated_at INTEGER, wake_at INTEGER, seq INTEGER NOT NULL, head BLOB NOT NULL, owner TEXT,
        epoch INTEGER NOT NULL, key_id TEXT NOT NULL, batch TEXT, pass_of TEXT, result_seq INTEGER)""",
    "CREATE UNIQUE INDEX runs_by_id ON runs (id)",
    "CREATE INDEX runs_by_state ON runs (batch, state, wake_at)",
    "CREATE INDEX runs_owned ON runs (batch) WHERE owner IS NOT NULL",
    "CREATE INDEX runs_passes ON runs (pass_of) WHERE pass_of IS NOT NULL",
    """CREATE TABLE requests (run_id TEXT NOT NULL, id TEXT NOT NULL, seq INTEGER NOT NULL, state TEXT NOT NULL,
        answer TEXT, PRIMARY KEY (run_id, id))""",
    "CREATE INDEX requests_by_state ON requests (state, run_id)",
    # AUTOINCREMENT: an owner knows a message by its number, so none may be used twice.
    "CREATE TABLE inbox (number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL, body TEXT NOT NULL)",
    """CREATE TABLE plans (batch TEXT NOT NULL, number INTEGER NOT NULL, pass_id TEXT NOT NULL, data BLOB NOT NULL,
        PRIMARY KEY (batch, number))""",
    "CREATE INDEX plans_by_pass ON plans (pass_id)",
)
_SECOND: Final = (
    "ALTER TABLE runs ADD COLUMN served TEXT",
    "ALTER TABLE runs ADD COLUMN version TEXT DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN tags TEXT",
    "ALTER TABLE runs ADD COLUMN status TEXT",
    "ALTER TABLE runs ADD COLUMN last_chunk INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN has_chunks INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN priority INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN starts_at INTEGER",
    "ALTER TABLE runs ADD COLUMN debounce TEXT",
    "ALTER TABLE runs ADD COLUMN cost REAL NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN has_cancel INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE requests ADD COLUMN subject TEXT",
    """CREATE TABLE run_texts (number INTEGER PRIMARY KEY, names TEXT NOT NULL, input TEXT NOT NULL,
        status TEXT NOT NULL DEFAULT '', error TEXT NOT NULL DEFAULT '', cause TEXT NOT NULL DEFAULT '')""",
    "CREATE TABLE tokens (key TEXT PRIMARY KEY, hash TEXT NOT NULL, body TEXT NOT NULL) WITHOUT ROWID",
    "CREATE INDEX runs_by_workflow ON runs (state, workflow, wake_at)",
    "CREATE INDEX runs_streamed ON runs (has_chunks) WHERE has_chunks = 1",
    """CREATE TABLE tags (run_id TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, number INTEGER NOT NULL,
        PRIMARY KEY (run_id, name)) WITHOUT ROWID""",
    "CREATE INDEX tags_by_value ON tags (name, value, number)",
    "CREATE TABLE signal_keys (run_id TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (run_id, key)) WITHOUT ROWID",
    """CREATE TABLE chunks (run_id TEXT NOT NULL, number INTEGER NOT NULL, path TEXT NOT NULL, step TEXT NOT NULL,
        attempt INTEGER NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run_id, number))""",
    """CREATE TABLE served (workflow TEXT NOT NULL, version TEXT NOT NULL, number INTEGER NOT NULL, body TEXT NOT NULL,
        PRIMARY KEY (workflow, version)) WITHOUT ROWID""",
    """CREATE TABLE endings (run_id TEXT NOT NULL, seq INTEGER NOT NULL, at INTEGER NOT NULL,
        PRIMARY KEY (run_id, seq)) WITHOUT ROWID""",
    """CREATE TABLE limiter_clock (id INTEGER PRIMARY KEY, now INTEGER NOT NULL, skew INTEGER NOT NULL,
        counter INTEGER NOT NULL)""",
    """CREATE TABLE limiters (name TEXT PRIMARY KEY, concurrency INTEGER NOT NULL, rate INTEGER NOT NULL,
        period_us INTEGER NOT NULL, keyed_by TEXT NOT NULL, declared_at INTEGER NOT NULL) WITHOUT ROWID""",
    """CREATE TABLE buckets (id TEXT PRIMARY KEY, held INTEGER NOT NULL, started INTEGER NOT NULL,
        pauses INTEGER NOT NULL) WITHOUT ROWID""",
    "CREATE TABLE expiries (bucket TEXT NOT NULL, until INTEGER NOT NULL, is_pause INTEGER NOT NULL)",
    """CREATE TABLE lanes (id TEXT PRIMARY KEY, bucket TEXT NOT NULL, priority INTEGER NOT NULL,
        turn INTEGER NOT NULL) WITHOUT ROWID""",
    """CREATE TABLE tickets (run_id TEXT NOT NULL, place TEXT NOT NULL, lane TEXT NOT NULL, priority INTEGER NOT NULL,
        number INTEGER NOT NULL, state TEXT NOT NULL, owner TEXT, serial INTEGER NOT NULL, origin TEXT,
        check_at INTEGER, has_begun INTEGER NOT NULL, PRIMARY KEY (run_id, place)) WITHOUT ROWID""",
    *(f"CREATE INDEX {name} ON {columns}" for name, columns in FLOW_CONTROL_INDEXES.items()),
)
_MIGRATIONS: Final = (_FIRST, _SECOND)


def has_table(connection: sqlite3.Connection, name: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone())


def migrate(connection: sqlite3.Connection) -> None:
    """Bring a journal to this format. Call it inside a transaction."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    # A journal that has lost a table must still open, so that `verify` can say so, or rebuild it.
    lost = [table for table in search.FORMAT_1_TABLES if version and not has_table(connection, table)]
    for statements in _MIGRATIONS[version:]:
        for statement in statements:
            if not any(f" {table} " in statement for table in lost):
                connection.execute(statement)
    if version == 1:
        search.index_format_1(connection, lost)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
