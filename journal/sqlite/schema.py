"""The SQLite tables, as migrations. A journal's format version is the number of them that it has had."""

import sqlite3

from sqlite_utils import Database, Migrations

from jalon.journal.format import APPLICATION_ID, FORMAT_VERSION

migrations = Migrations("jalon")


@migrations(name="1")
def _create_tables(db: Database) -> None:
    db.table("entries").create(
        {"run_id": str, "seq": int, "body": str, "hash": bytes},
        pk=("run_id", "seq"),
        not_null={"run_id", "seq", "body", "hash"},
    )
    db.table("pruned").create(
        {"seq": int, "run_id": str, "body": str, "hash": bytes}, pk="seq", not_null={"run_id", "body", "hash"}
    ).create_index(["run_id"], unique=True)
    # The only way past the trigger is to leave a record, so no process ever has to switch it off.
    is_kept = "NOT EXISTS (SELECT 1 FROM pruned WHERE run_id = OLD.run_id)"
    _make_append_only(db, "entries", same="run_id = NEW.run_id AND seq = NEW.seq", is_kept=is_kept)
    _make_append_only(db, "pruned", same="run_id = NEW.run_id", is_kept="1")
    runs = db.table("runs").create(
        {
            "number": int,
            "id": str,
            "name": str,
            "workflow": str,
            "state": str,
            "reason": str,
            "error": str,
            "final": int,
            "created_at": int,
            "updated_at": int,
            "wake_at": int,
            "seq": int,
            "head": bytes,
            "owner": str,
            "epoch": int,
            "key_id": str,
            "batch": str,
            "pass_of": str,
            "result_seq": int,
        },
        pk="number",
        not_null={"id", "workflow", "state", "final", "created_at", "seq", "head", "epoch", "key_id"},
    )
    runs.create_index(["id"], unique=True)
    runs.create_index(["batch", "state", "wake_at"])
    db.execute("CREATE INDEX runs_owned ON runs (batch) WHERE owner IS NOT NULL")
    db.execute("CREATE INDEX runs_passes ON runs (pass_of) WHERE pass_of IS NOT NULL")
    requests = db.table("requests").create(
        {"run_id": str, "id": str, "seq": int, "state": str, "answer": str},
        pk=("run_id", "id"),
        not_null={"run_id", "id", "seq", "state"},
    )
    requests.create_index(["state", "run_id"])
    # AUTOINCREMENT: an owner knows a message by its number, so none may be used twice.
    db.execute(
        "CREATE TABLE inbox (number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL, body TEXT NOT NULL)"
    )
    db.table("plans").create(
        {"batch": str, "number": int, "pass_id": str, "data": bytes},
        pk=("batch", "number"),
        not_null={"batch", "number", "pass_id", "data"},
    ).create_index(["pass_id"])


def _make_append_only(db: Database, table: str, *, same: str, is_kept: str) -> None:
    # INSERT OR REPLACE skips delete triggers in any client that leaves recursive_triggers off.
    replaces = f"EXISTS (SELECT 1 FROM {table} WHERE {same}) OR EXISTS (SELECT 1 FROM {table} WHERE rowid = NEW.rowid)"
    refusals = (("update", "UPDATE", "1"), ("delete", "DELETE", is_kept), ("replace", "INSERT", replaces))
    for name, action, condition in refusals:
        db.execute(
            f"CREATE TRIGGER {table}_refuse_{name} BEFORE {action} ON {table} WHEN {condition}"
            " BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END"
        )


def migrate(connection: sqlite3.Connection) -> None:
    """Bring a journal to this format. Call it inside a transaction."""
    db = Database(connection, execute_plugins=False)
    migrations.apply(db)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
