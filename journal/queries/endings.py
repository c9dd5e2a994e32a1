"""The ends of runs that have yet to be announced. Each is listed in the commit that records it."""

from typing import Final

from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store

_AT_ONCE: Final = 100


def recorded_before(reader: Reader, at: int) -> list[tuple[str, int]]:
    """List some of them, as a run's id and its entry's number."""
    return reader.db.execute("SELECT run_id, seq FROM endings WHERE at < ? LIMIT ?", (at, _AT_ONCE)).fetchall()


def remove(store: Store, run_id: str, seq: int) -> None:
    store.db.execute("DELETE FROM endings WHERE run_id = ? AND seq = ?", (run_id, seq))
