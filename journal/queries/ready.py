"""Queries for whoever looks for work. Each follows an index, so parked runs cost them nothing."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Final

from jalon.journal.backend import NO_LIMIT, id_list
from jalon.journal.rows import RunRow

if TYPE_CHECKING:
    from jalon.journal.store.reader import Reader

# An owner may also die while its run waits, leaving no word of when to wake it, or just after it has
# recorded the death of the one before.
_UNDER_WAY: Final = """
    SELECT number FROM runs WHERE {batch} AND state = 'running'
    UNION SELECT number FROM runs INDEXED BY runs_owned
        WHERE owner IS NOT NULL AND {batch} AND (state = 'waiting' OR reason = 'interrupted')
"""
_DUE: Final = """
    SELECT number FROM runs WHERE {batch} AND state = 'waiting' AND wake_at <= :now
    UNION ALL SELECT number FROM runs WHERE {batch} AND state = 'pending' AND coalesce(wake_at, 0) <= :free
"""
_PASSES_WITH_NEWS: Final = """
    SELECT number FROM runs AS pass INDEXED BY runs_passes WHERE pass_of IS NOT NULL AND state = 'waiting' AND (
        EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'waiting' AND wake_at <= :now)
        OR NOT EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state IN ('running', 'waiting')))
"""
_IDLE_BATCHES: Final = """
    SELECT pass_of, state FROM runs AS pass
    WHERE number IN (SELECT max(number) FROM runs INDEXED BY runs_passes WHERE pass_of IS NOT NULL GROUP BY pass_of)
    AND owner IS NULL AND (state IN ('waiting', 'done') OR reason = 'failed') AND (
        EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'running')
        OR EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'waiting' AND wake_at <= :now))
"""
_FOR_EVER: Final = 2**62


def ready(reader: "Reader", now: int, *, limit: int = NO_LIMIT, takes_reserved: bool = True) -> list[RunRow]:
    """The interrupted runs, then at most `limit` that are due. A pass that can go on stands for its rows."""
    values = {"now": now, "limit": limit, "free": _FOR_EVER if takes_reserved else now}
    under_way = _select(reader, f"{_UNDER_WAY} UNION {_PASSES_WITH_NEWS}", values)
    due = _select(reader, f"{_DUE} LIMIT :limit", values)
    return list({row.id: row for row in (*under_way, *_strays(reader, now), *due) if not row.is_owned}.values())


def _select(reader: "Reader", numbers: str, values: dict[str, Any]) -> list[RunRow]:
    """Among the rows of the batch in `values` or, with none, the runs that are no row."""
    numbers = numbers.format(batch="batch = :batch" if "batch" in values else "batch IS NULL")
    return reader.select_runs(f"WHERE number IN ({numbers}) ORDER BY number", values)


def offered(reader: "Reader") -> list[RunRow]:
    """The rows that their passes would like a worker to run."""
    return [row for row in reader.runs_among(reader.coordinator.offered_ids()) if not row.is_owned]


def _strays(reader: "Reader", now: int) -> Iterator[RunRow]:
    """Rows with work to do that their batch's latest pass, parked or over, will not notice by itself."""
    for batch, state in reader.db.execute(_IDLE_BATCHES, {"now": now}).fetchall():
        rows = row_news(reader, batch, now, None)
        yield from (row for row in rows if state != "waiting" or row.state == "running")


def passes_over(reader: "Reader", run_ids: Sequence[str]) -> list[str]:
    """The passes over the batches that these runs are rows of."""
    batches = "SELECT batch FROM runs WHERE id IN (SELECT value FROM json_each(?))"
    given = id_list(run_ids)
    return [run_id for (run_id,) in reader.db.execute(f"SELECT id FROM runs WHERE pass_of IN ({batches})", (given,))]


def row_news(reader: "Reader", batch: str, now: int, since: int | None) -> list[RunRow]:
    """A batch's rows that are under way or due and, unless `since` is None, those that changed after it."""
    values = {"batch": batch, "now": now, "since": since, "free": _FOR_EVER}
    changed = "" if since is None else "UNION SELECT number FROM runs WHERE batch = :batch AND updated_at > :since"
    return _select(reader, f"{_UNDER_WAY} UNION {_DUE} {changed}", values)
