"""Queries that find runs to execute. Each uses an index, so parked runs add nothing to their cost."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Final

from jalon.journal.backend import NO_LIMIT, id_list
from jalon.journal.rows import RunRow
from jalon.journal.store.projections import start_key
from jalon.journal.store.reader import Reader

# Besides running runs, this finds those whose owner died while the run waited, leaving no wake time, or died just after
# recording the previous owner's death, or left a cancellation or another message unhandled in a run that is in error.
_UNDER_WAY: Final = """
    SELECT number FROM runs WHERE {batch} AND state = 'running'
    UNION SELECT number FROM runs INDEXED BY runs_owned
        WHERE owner IS NOT NULL AND {batch} AND (state = 'waiting' OR reason = 'interrupted'
            OR state = 'error' AND final = 0 AND (has_cancel = 1 OR id IN (SELECT run_id FROM inbox)))
"""
# A pending run's wake time is the end of its delay, or of its reservation for the command that created it.
_DUE_WHEN: Final = (
    "state = 'waiting' AND wake_at <= :now",
    "state = 'pending' AND wake_at IS NULL",
    "state = 'pending' AND wake_at <= :free AND coalesce(starts_at, 0) <= :now",
)
_DUE: Final = " UNION ALL ".join(f"SELECT number FROM runs WHERE {{batch}} AND {when}" for when in _DUE_WHEN)
# The limit keeps other conditions out, which could lead PostgreSQL to an index that has every run.
_DUE_WITH_PRIORITY: Final = (
    " UNION ALL ".join(
        "SELECT number, priority, workflow, batch, served, version FROM runs INDEXED BY runs_with_priority"
        f" WHERE priority <> 0 AND {when}"
        for when in _DUE_WHEN
    )
    + f" LIMIT {NO_LIMIT}"
)
_IS_WANTED: Final = """
    workflow IN (SELECT value FROM json_each(:names)) AND batch IS NULL AND (coalesce(version, '') = ''
        OR coalesce(served, workflow) || ' ' || version IN (SELECT value FROM json_each(:versions)))
"""
_PASSES_TO_WAKE: Final = """
    SELECT number FROM runs AS pass INDEXED BY runs_passes WHERE pass_of IS NOT NULL AND state = 'waiting' AND (
        EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'waiting' AND wake_at <= :now)
        OR NOT EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state IN ('running', 'waiting')))
"""
_IDLE_BATCHES: Final = """
    SELECT pass_of, state FROM runs AS pass
    WHERE number IN (SELECT max(number) FROM runs INDEXED BY runs_passes WHERE pass_of IS NOT NULL GROUP BY pass_of)
    AND owner IS NULL AND (state IN ('waiting', 'done') OR reason = 'failed') AND (
        EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'running')
        OR EXISTS (SELECT 1 FROM runs INDEXED BY runs_owned WHERE owner IS NOT NULL AND batch = pass.pass_of)
        OR EXISTS (SELECT 1 FROM runs WHERE batch = pass.pass_of AND state = 'waiting' AND wake_at <= :now))
"""
_FOR_EVER: Final = 2**62


def ready(
    reader: Reader,
    now: int,
    *,
    limit: int = NO_LIMIT,
    takes_reserved: bool = True,
    with_served: bool = False,
    with_interrupted: bool = True,
) -> list[RunRow]:
    """List the interrupted runs, then at most `limit` due ones. A pass that can continue replaces its batch's rows."""
    values = {"now": now, "limit": limit, "free": _FOR_EVER if takes_reserved else now}
    due = _due(reader, "batch IS NULL" + ("" if with_served else " AND served IS NULL"), "runs_by_state", values)
    unfinished = left_unfinished(reader, now, with_interrupted=with_interrupted)
    rows = (row for row in (*unfinished, *due) if with_served or not row.served)
    return list({row.id: row for row in rows if not row.is_owned}.values())


def left_unfinished(reader: Reader, now: int, *, with_interrupted: bool = True) -> list[RunRow]:
    """List the ready runs that no wake time leads to: those whose owner died, and the work that batches have.

    To find the interrupted ones, it reads every run that is under way.
    """
    numbers = f"{_UNDER_WAY} UNION {_PASSES_TO_WAKE}" if with_interrupted else _PASSES_TO_WAKE
    under_way = _select(reader, numbers, {"now": now})
    return [row for row in (*under_way, *_unwatched_rows(reader, now)) if not row.is_owned]


def due_by_name(
    reader: Reader, now: int, workflows: Sequence[str], versions: Collection[tuple[str, str]], limit: int
) -> list[RunRow]:
    """List up to `limit` due runs of these workflows. One that has a version must be among `versions`."""
    values = {"now": now, "free": now, "limit": limit} | _wanted(workflows, versions)
    rows = _due(reader, _IS_WANTED, "runs_by_workflow", values)
    if len(rows) < limit or len(workflows) == 1:
        return [row for row in rows if not row.is_owned]
    # One workflow's backlog must not hide the runs of another. They take turns.
    each = [due_by_name(reader, now, [workflow], versions, limit) for workflow in workflows]
    in_turn = (row for turn in itertools.zip_longest(*each) for row in turn if row)
    return sorted(in_turn, key=lambda row: -row.priority)[:limit]


def woken_by_name(
    reader: Reader, now: int, workflows: Sequence[str], versions: Collection[tuple[str, str]], limit: int
) -> list[RunRow]:
    """Like `due_by_name`, without the pending runs that have no priority."""
    values = {"now": now, "free": now, "limit": limit} | _wanted(workflows, versions)
    return [row for row in _due(reader, _IS_WANTED, "runs_by_workflow", values, with_new=False) if not row.is_owned]


def newest(
    reader: Reader, workflow: str, versions: Collection[tuple[str, str]], after: int, limit: int
) -> tuple[int, list[RunRow]]:
    """List a workflow's last pending runs, among those numbered past `after`. Return the last number too."""
    where = f"workflow = :workflow AND {_DUE_WHEN[1]} AND number > :after AND priority = 0 AND {_IS_WANTED}"
    query = f"SELECT number, id FROM runs INDEXED BY runs_by_workflow WHERE {where} ORDER BY number DESC LIMIT :limit"
    values = {"workflow": workflow, "after": after, "limit": limit} | _wanted([workflow], versions)
    found = dict(reader.db.execute(query, values).fetchall())
    return max(found, default=after), [row for row in reader.runs_among(list(found.values())) if not row.is_owned]


def _wanted(workflows: Sequence[str], versions: Collection[tuple[str, str]]) -> dict[str, Any]:
    return {"names": id_list(workflows), "versions": id_list([f"{name} {version}" for name, version in versions])}


def _due(reader: Reader, where: str, index: str, values: dict[str, Any], *, with_new: bool = True) -> list[RunRow]:
    """List up to `limit` due runs, the highest priority first. Unless `with_new`, a pending one needs a priority."""
    # Those that have none need no sorting, so a long queue of them costs no more than a short one.
    plain = " UNION ALL ".join(
        f"SELECT number FROM runs INDEXED BY {index} WHERE priority = 0 AND {where} AND {when}"
        for when in _DUE_WHEN[: None if with_new else 1]
    )
    numbers = f"""
        SELECT number FROM (SELECT number FROM ({_DUE_WITH_PRIORITY}) AS due WHERE {where}
            ORDER BY priority DESC, number LIMIT :limit) AS ranked
        UNION ALL SELECT number FROM ({plain} LIMIT :limit) AS plain
    """
    return reader.select_runs(f"WHERE number IN ({numbers}) ORDER BY priority DESC, number LIMIT :limit", values)


def debounced(reader: Reader, key: str, after: int) -> list[RunRow]:
    """List the runs with this debounce key that were to start after a time, oldest first."""
    return reader.select_runs(
        "INDEXED BY runs_debounced WHERE debounce = ? AND starts_at > ? ORDER BY number", (key, after)
    )


def joined_by(reader: Reader, key: str, start_id: str) -> RunRow | None:
    """Return the run that a start has joined, among the latest with its debounce key."""
    latest = "SELECT id FROM runs INDEXED BY runs_debounced WHERE debounce = ? ORDER BY starts_at DESC LIMIT 1000"
    joined = f"SELECT run_id FROM signal_keys WHERE run_id IN ({latest}) AND key = ?"
    return next(iter(reader.select_runs(f"WHERE id IN ({joined})", (key, start_key(start_id)))), None)


def first_due_at(reader: Reader, now: int) -> int | None:
    """Return the time since which the longest-waiting due run has been due."""
    since = "CASE state WHEN 'pending' THEN coalesce(starts_at, created_at) ELSE wake_at END"
    due = _DUE.format(batch="batch IS NULL AND owner IS NULL")
    query = f"SELECT min({since}) FROM runs WHERE number IN ({due})"
    (at,) = reader.db.execute(query, {"now": now, "free": now}).fetchone()
    return None if at is None else int(at)


def _select(reader: Reader, numbers: str, values: dict[str, Any]) -> list[RunRow]:
    """Select among the rows of the batch named in `values` or, if there is none, among the runs outside batches."""
    numbers = numbers.format(batch="batch = :batch" if "batch" in values else "batch IS NULL")
    return reader.select_runs(f"WHERE number IN ({numbers}) ORDER BY number", values)


def offered(reader: Reader) -> list[RunRow]:
    """List the batch rows that have been offered to any worker, and that nobody has claimed."""
    return [row for row in reader.runs_among(reader.coordinator.offered_ids()) if not row.is_owned]


def _unwatched_rows(reader: Reader, now: int) -> Iterator[RunRow]:
    """Yield the rows with work to do that their batch's latest pass won't notice, since it is parked or has ended."""
    for batch, state in reader.db.execute(_IDLE_BATCHES, {"now": now}).fetchall():
        rows = row_news(reader, batch, now)
        yield from (row for row in rows if state != "waiting" or row.state in ("running", "error"))


def passes_over(reader: Reader, run_ids: Sequence[str]) -> list[str]:
    """List the passes over the batches that these runs are rows of."""
    batches = "SELECT batch FROM runs WHERE id IN (SELECT value FROM json_each(?))"
    given = id_list(run_ids)
    return [run_id for (run_id,) in reader.db.execute(f"SELECT id FROM runs WHERE pass_of IN ({batches})", (given,))]


def row_news(reader: Reader, batch: str, now: int) -> list[RunRow]:
    """List a batch's rows that are under way or due."""
    return _select(reader, f"{_UNDER_WAY} UNION {_DUE}", {"batch": batch, "now": now, "free": _FOR_EVER})


def changed_rows(reader: Reader, batch: str, since: int) -> Iterator[str]:
    """Yield the ids of a batch's rows that changed after a time."""
    return (id for (id,) in reader.db.execute("SELECT id FROM runs WHERE batch = ? AND updated_at > ?", (batch, since)))
