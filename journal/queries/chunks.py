"""What steps emit. Chunks are numbered from 1 in each run, and are no part of its hash chain."""

from collections.abc import Mapping, Sequence
from typing import Final

from jalon.common.times import SECOND
from jalon.journal.lease import Lease
from jalon.journal.rows import ChunkRow
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store

KEPT_US: Final = 24 * 3600 * SECOND
# One transaction drops at most this many, so that no run waits long for its commit.
_DROPPED_AT_ONCE: Final = 5000


def add(store: Store, by_run: Mapping[Lease, Sequence[ChunkRow]]) -> None:
    """Store each run's chunks, unless the run has been taken from their owner."""
    for lease, chunks in by_run.items():
        _add(store, lease, chunks)


def _add(store: Store, lease: Lease, chunks: Sequence[ChunkRow]) -> None:
    db, run_id = store.db, lease.run_id
    count = "UPDATE runs SET last_chunk = last_chunk + ?, has_chunks = 1 WHERE id = ? AND epoch = ?"
    if db.execute(count, (len(chunks), run_id, lease.epoch)).rowcount:
        (last,) = db.execute("SELECT last_chunk FROM runs WHERE id = ?", (run_id,)).fetchone()
        numbered = enumerate(chunks, last - len(chunks) + 1)
        rows = [(run_id, number, chunk.path, chunk.step, chunk.attempt, chunk.value) for number, chunk in numbered]
        db.executemany("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?)", rows)


def after(reader: Reader, run_id: str, number: int, limit: int) -> list[tuple[int, ChunkRow]]:
    query = "SELECT number, path, step, attempt, value FROM chunks WHERE run_id = ? AND number > ? ORDER BY number"
    return [(row[0], ChunkRow(*row[1:])) for row in reader.db.execute(f"{query} LIMIT ?", (run_id, number, limit))]


def drop_expired(store: Store, now: int) -> bool:
    """Drop some of the chunks of runs that ended long ago. Return whether more may be left."""
    db, left = store.db, _DROPPED_AT_ONCE
    expired = "has_chunks = 1 AND updated_at < ? AND state IN ('done', 'error') AND owner IS NULL"
    query = f"SELECT id FROM runs INDEXED BY runs_streamed WHERE {expired} LIMIT ?"
    if locks_rows := db.for_update:
        query += f"{locks_rows} SKIP LOCKED"
    for (run_id,) in db.execute(query, (now - KEPT_US, left)).fetchall():
        first = "SELECT min(number) FROM chunks WHERE run_id = :run"
        drop = f"DELETE FROM chunks WHERE run_id = :run AND number < ({first}) + :most"
        left -= db.execute(drop, {"run": run_id, "most": left}).rowcount
        if not left:
            return True
        db.execute("UPDATE runs SET has_chunks = 0 WHERE id = ?", (run_id,))
    return False
