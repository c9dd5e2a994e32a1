"""The SQLite tables, as migrations. A journal's format version is the number of them that it has had."""

from typing import Final

from sqlite_utils import Database, Migrations

APPLICATION_ID: Final = int.from_bytes(b"JALN")
FORMAT_VERSION: Final = 1

migrations = Migrations("jalon")


@migrations(name="1")
def _create_tables(db: Database) -> None:
    db.table("entries").create(
        {"run_id": str, "seq": int, "body": str, "hash": bytes},
        pk=("run_id", "seq"),
        not_null={"run_id", "seq", "body", "hash"},
    )
    for action in ("UPDATE", "DELETE"):
        db.execute(
            f"CREATE TRIGGER entries_refuse_{action.lower()} BEFORE {action} ON entries"
            " BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END"
        )
    # INSERT OR REPLACE skips delete triggers in any client that leaves recursive_triggers off.
    db.execute(
        "CREATE TRIGGER entries_refuse_replace BEFORE INSERT ON entries"
        " WHEN EXISTS (SELECT 1 FROM entries WHERE run_id = NEW.run_id AND seq = NEW.seq)"
        " OR EXISTS (SELECT 1 FROM entries WHERE rowid = NEW.rowid)"
        " BEGIN SELECT RAISE(ABORT, 'journal entries are append-only'); END"
    )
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
        },
        pk="number",
        not_null={"id", "workflow", "state", "final", "created_at", "seq", "head", "epoch", "key_id"},
    )
    runs.create_index(["id"], unique=True)
    runs.create_index(["state"])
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


def migrate(db: Database) -> None:
    """Bring a journal to this format. Call it inside a transaction."""
    migrations.apply(db)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
