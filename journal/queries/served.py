"""The workflows that engines have served, for processes that know them only by name."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store


class ServedCode(Struct):
    """`source` is the digest of its code, as the last engine to serve it had it."""

    workflow: str
    version: str
    source: str


def record(store: Store, served: Sequence[ServedCode]) -> None:
    """The last version of each name becomes the one that new runs take."""
    store.db.lock_name("served")
    (last,) = store.db.execute("SELECT coalesce(max(number), 0) FROM served").fetchone()
    for number, code in enumerate(served, last + 1):
        store.db.execute(
            "INSERT INTO served VALUES (?, ?, ?, ?) ON CONFLICT (workflow, version)"
            " DO UPDATE SET number = excluded.number, body = excluded.body",
            (code.workflow, code.version, number, msgspec.json.encode(code).decode()),
        )


def find(reader: Reader, workflow: str, version: str | None = None) -> ServedCode | None:
    """Return this version of a workflow, or else the one that was served last."""
    query = "SELECT body FROM served WHERE workflow = ? ORDER BY CASE version WHEN ? THEN 0 ELSE 1 END, number DESC"
    found = reader.db.execute(f"{query} LIMIT 1", (workflow, version)).fetchone()
    return msgspec.json.decode(found[0], type=ServedCode) if found else None
