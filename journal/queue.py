"""Queries for whoever looks for work. Each follows an index, so parked runs cost them nothing."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Final, NamedTuple

import msgspec

from jalon.journal.entries import Reason, State, Transitioned
from jalon.journal.pruned import decode_pruned
from jalon.journal.rows import RunRow

if TYPE_CHECKING:
    from jalon.journal.reader import Reader

# An owner that died while its run waited left no word of when to wake it, so that run is looked at too.
_UNDER_WAY: Final = """
    SELECT number FROM runs WHERE batch IS :batch AND state = 'running'
    UNION SELECT number FROM runs INDEXED BY runs_owned
        WHERE owner IS NOT NULL AND batch IS :batch AND state = 'waiting'
"""
_DUE: Final = """
    SELECT number FROM runs WHERE batch IS :batch AND state = 'waiting' AND wake_at <= :now
    UNION ALL SELECT number FROM runs WHERE batch IS :batch AND state = 'pending'
"""
_PASSES_WITH_NEWS: Final = """
    SELECT number FROM runs AS pass INDEXED BY runs_passes WHERE pass_of IS NOT NULL AND state = 'waiting' AND (
        EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'waiting' AND wake_at <= :now)
        OR NOT EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state IN ('running', 'waiting')))
"""


class KnownRow(NamedTuple):
    id: str
    state: State
    reason: Reason | None
    error: str | None
    is_pruned: bool = False


def ready(reader: "Reader", now: int, *, limit: int = -1) -> list[RunRow]:
    """The interrupted runs, then at most `limit` that are due. A batch's rows are left to its pass."""
    values = {"batch": None, "now": now, "limit": limit}
    under_way = reader.select_runs(f"WHERE number IN ({_UNDER_WAY} UNION {_PASSES_WITH_NEWS}) ORDER BY number", values)
    due = reader.select_runs(f"WHERE number IN ({_DUE} LIMIT :limit) ORDER BY number", values)
    return list({row.id: row for row in (*under_way, *due) if not row.is_owned}.values())


def passes(reader: "Reader", batch: str) -> list[RunRow]:
    """Oldest first."""
    return reader.select_runs("WHERE pass_of = ? ORDER BY number", (batch,))


def passes_over(reader: "Reader", run_ids: Sequence[str]) -> list[str]:
    """The passes over the batches that these runs are rows of."""
    batches = "SELECT batch FROM runs WHERE id IN (SELECT value FROM json_each(?))"
    given = msgspec.json.encode(run_ids).decode()
    return [run_id for (run_id,) in reader.db.execute(f"SELECT id FROM runs WHERE pass_of IN ({batches})", (given,))]


def rows_of(reader: "Reader", batch: str) -> Iterator[KnownRow]:
    """Every run that a batch has made, oldest first. Their ids start with the batch's."""
    pruned = "SELECT body FROM pruned WHERE run_id > ? AND run_id < ? ORDER BY seq"
    for (body,) in reader.db.execute(pruned, (batch, f"{batch}~")):
        run = decode_pruned(body)
        yield KnownRow(run.id, "done" if run.outcome == "done" else "error", None, run.describe(), is_pruned=True)
    kept = "SELECT id, state, reason, error FROM runs WHERE batch = ? ORDER BY number"
    yield from (KnownRow(*row) for row in reader.db.execute(kept, (batch,)))


def row_news(reader: "Reader", batch: str, now: int, since: int | None) -> list[RunRow]:
    """A batch's rows that are under way or due and, unless `since` is None, those that changed after it."""
    values = {"batch": batch, "now": now, "since": since}
    changed = "" if since is None else "UNION SELECT number FROM runs WHERE batch = :batch AND updated_at > :since"
    return reader.select_runs(f"WHERE number IN ({_UNDER_WAY} UNION {_DUE} {changed}) ORDER BY number", values)


def results(reader: "Reader", run_ids: list[str]) -> dict[str, bytes]:
    """The JSON result of each of these runs that is done."""
    marks = ", ".join("?" * len(run_ids))
    found = reader.db.execute(
        "SELECT id, CAST(body AS BLOB) FROM runs JOIN entries ON run_id = id AND entries.seq = result_seq"
        f" WHERE id IN ({marks})",
        run_ids,
    )
    return {run_id: bytes(msgspec.json.decode(body, type=Transitioned).result) for run_id, body in found}
