"""Queries on batches. Each row of a batch is a run, and so is each pass: one attempt to work through the rows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Final, NamedTuple

import msgspec

from jalon.journal.backend import id_list
from jalon.journal.format.entries import Reason, State, Transitioned
from jalon.journal.format.pruned import decode_pruned
from jalon.journal.limiters.queue import Queue
from jalon.journal.limiters.records import bucket_id
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store

_PIECE_BYTES: Final = 2**20
_GROUPS: Final = """
    state,
    CASE state WHEN 'error' THEN (SELECT cause FROM run_texts WHERE number = runs.number) ELSE '' END,
    CASE state WHEN 'running' THEN owner END,
    CASE WHEN state = 'running' THEN EXISTS (SELECT 1 FROM requests WHERE run_id = runs.id AND state = 'open') END,
    count(*), min(number), sum(cost)
    FROM runs WHERE batch = :batch{}
"""


class KnownRow(NamedTuple):
    id: str
    state: State
    reason: Reason | None
    error: str | None
    updated_at: int
    cost: float
    is_pruned: bool = False


def passes(reader: Reader, batch: str) -> list[RunRow]:
    """List the passes over a batch, oldest first."""
    return reader.select_runs("WHERE pass_of = ? ORDER BY number", (batch,))


def every_pass(reader: Reader) -> list[RunRow]:
    """List the passes over all batches, newest first."""
    return reader.select_runs("INDEXED BY runs_passes WHERE pass_of IS NOT NULL ORDER BY number DESC")


def any_row_id(reader: Reader, batch: str) -> str | None:
    """Return the run id of any one of a batch's rows, pruned or not."""
    query = "SELECT id FROM runs WHERE batch = ? UNION ALL SELECT run_id FROM pruned WHERE run_id > ? AND run_id < ?"
    found = reader.db.execute(f"{query} LIMIT 1", (batch, batch, f"{batch}~")).fetchone()
    return str(found[0]) if found else None


def rows_of(reader: Reader, batch: str) -> Iterator[KnownRow]:
    """Yield every run that a batch has created, oldest first. Their ids start with the batch's id."""
    pruned = "SELECT body FROM pruned WHERE run_id > ? AND run_id < ? ORDER BY seq"
    for (body,) in reader.db.execute(pruned, (batch, f"{batch}~")):
        run = decode_pruned(body)
        state: State = "done" if run.outcome == "done" else "error"
        yield KnownRow(run.id, state, None, run.describe(), run.ended_at, run.cost, is_pruned=True)
    kept = "SELECT id, state, reason, error, updated_at, cost FROM runs WHERE batch = ? ORDER BY number"
    yield from (KnownRow(*row) for row in reader.db.execute(kept, (batch,)))


def results(reader: Reader, run_ids: list[str]) -> dict[str, bytes]:
    """Return the JSON result of each of these runs that is done."""
    found = reader.db.execute(
        "SELECT id, CAST(body AS BLOB) FROM runs JOIN entries ON run_id = id AND entries.seq = result_seq"
        " WHERE id IN (SELECT value FROM json_each(?))",
        (id_list(run_ids),),
    )
    return {run_id: bytes(msgspec.json.decode(body, type=Transitioned).result) for run_id, body in found}


def latest_passes(reader: Reader, *, offset: int, limit: int) -> list[RunRow]:
    """List the last pass over each batch, newest first."""
    latest = "SELECT max(number) FROM runs WHERE pass_of IS NOT NULL GROUP BY pass_of"
    clause = f"WHERE number IN ({latest}) ORDER BY number DESC LIMIT ? OFFSET ?"
    return reader.select_runs(clause, (limit, offset))


def latest_pass(reader: Reader, batch: str) -> RunRow | None:
    return next(iter(reader.select_runs("WHERE pass_of = ? ORDER BY number DESC LIMIT 1", (batch,))), None)


class RowGroup(NamedTuple):
    """Runs of a batch that stand alike. `first` is the number of the oldest. Only failed ones have a `cause`."""

    state: State
    cause: str
    is_owned: bool
    is_asking: bool
    size: int
    first: int
    cost: float


def group_rows(reader: Reader, batch: str, weights: Mapping[str, int]) -> list[RowGroup]:
    """Count a batch's runs, pruned or not. Each counts once, unless `weights` has another number for its id."""
    values = {"batch": batch, "end": f"{batch}~", "ids": id_list(list(weights))}
    weighted = "id IN (SELECT value FROM json_each(:ids))"
    plain = f" AND NOT ({weighted})" if weights else ""
    queries = [f"SELECT NULL, {_GROUPS.format(plain)} GROUP BY 2, 3, 4, 5"]
    queries += [f"SELECT id, {_GROUPS.format(f' AND {weighted}')} GROUP BY 1, 2, 3, 4, 5"] if weights else []
    found = [row for query in queries for row in reader.db.execute(query, values)]
    living = reader.db.living({owner for _, _, _, owner, *_ in found if owner})
    groups = [
        RowGroup(state, cause, owner in living, bool(asks), size * weights.get(id, 1), first, cost)
        for id, state, cause, owner, asks, size, first, cost in found
    ]
    for (body,) in reader.db.execute("SELECT body FROM pruned WHERE run_id > :batch AND run_id < :end", values):
        run = decode_pruned(body)
        state: State = "done" if run.outcome == "done" else "error"
        groups.append(RowGroup(state, "", False, False, weights.get(run.id, 1), 0, run.cost))
    return groups


def errors_of(reader: Reader, numbers: Sequence[int]) -> dict[int, tuple[str, str]]:
    """Return the id and the error of the runs with these numbers."""
    marks = ", ".join("?" * len(numbers))
    query = f"SELECT number, id, substr(coalesce(error, ''), 1, 500) FROM runs WHERE number IN ({marks})"
    return {number: (id, error) for number, id, error in reader.db.execute(query, numbers)} if numbers else {}


class Booking:
    """The time until a start that was reserved. It is known once the transaction has been committed."""

    delay_us = 0


def book_start(store: Store, batch: str, gap_us: int) -> Booking:
    """Reserve a batch's next start among those of all machines, since a worker may take up a row some time late."""
    booking = Booking()

    def book(queue: Queue) -> None:
        # No limiter has an empty name. A pass with another rate doesn't wait out this one's gap.
        booking.delay_us = queue.book(bucket_id("", f"{batch} {gap_us}"), gap_us)

    if gap_us:
        store.limiter_changes.append(book)
    return booking


def save_plan(store: Store, batch: str, pass_id: str, file: IO[bytes]) -> None:
    """Store a pass's rows, so that any machine can continue it. They replace those of any earlier pass."""
    store.db.execute("DELETE FROM plans WHERE batch = ?", (batch,))
    file.seek(0)
    for number, piece in enumerate(iter(functools.partial(file.read, _PIECE_BYTES), b"")):
        store.db.execute("INSERT INTO plans VALUES (?, ?, ?, ?)", (batch, number, pass_id, piece))


def load_plan(reader: Reader, batch: str, file: IO[bytes]) -> None:
    """Write the batch's stored rows to `file`, which is left empty if there are none."""
    file.seek(0)
    file.truncate()
    query, number = "SELECT data FROM plans WHERE batch = ? AND number = ?", 0
    while piece := reader.db.execute(query, (batch, number)).fetchone():
        file.write(piece[0])
        number += 1
    file.seek(0)


def discard_plan(store: Store, pass_id: str) -> None:
    store.db.execute("DELETE FROM plans WHERE pass_id = ?", (pass_id,))
