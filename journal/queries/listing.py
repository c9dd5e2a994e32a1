"""Queries for browsing a journal, a page at a time. Their SQL runs unchanged on both backends."""

from typing import Any, Final, get_args

from msgspec import Struct

from jalon.journal.format.entries import State
from jalon.journal.queries.scheduled import SCHEDULE
from jalon.journal.rows import RequestRow, RunRow
from jalon.journal.store.reader import UNENDED, Reader

_SEARCHED: Final = ("id", "name", "workflow", "error")
# Enough to tell a rare tag from a common one.
_TAGGED_COUNTED: Final = 200
_NUMBER_OF: Final = "(SELECT number FROM runs WHERE id = :cursor)"
_OPEN: Final = "FROM requests JOIN runs ON runs.id = requests.run_id WHERE requests.state = 'open'"
# A batch's pass makes no requests itself, so those of the batch's rows are listed for it.
_OF_RUN: Final = " AND (runs.id = :run OR runs.batch = (SELECT pass_of FROM runs WHERE id = :run))"


class Filter(Struct, frozen=True):
    """`text` is searched for in ids, names, workflows and errors. `batch`, a pass's id, selects that batch's rows."""

    text: str = ""
    state: State | None = None
    batch: str = ""
    with_rows: bool = True
    workflow: str = ""
    # A run must have all of these.
    tags: dict[str, str] = {}
    with_ended: bool = True


def _conditions(wanted: Filter) -> tuple[list[str], dict[str, Any]]:
    # A schedule is stored as a run, but is listed separately.
    conditions, values = ["workflow <> :schedule"], dict[str, Any](schedule=SCHEDULE)
    if wanted.text:
        conditions.append(" OR ".join(f"lower({column}) LIKE lower(:text) ESCAPE '!'" for column in _SEARCHED))
        values["text"] = "%" + wanted.text.translate({ord(sign): f"!{sign}" for sign in "!%_"}) + "%"
    if wanted.batch:
        conditions.append("batch = (SELECT pass_of FROM runs WHERE id = :batch)")
        values["batch"] = wanted.batch
    elif not wanted.with_rows:
        conditions.append("batch IS NULL")
    if wanted.workflow:
        # Naming every state lets it use the index that starts with the state.
        conditions.append(f"workflow = :workflow AND state IN {get_args(State)}")
        values["workflow"] = wanted.workflow
    if not wanted.with_ended:
        conditions.append(UNENDED)
    for place, (name, value) in enumerate(wanted.tags.items()):
        tag = f"tags.name = :name{place} AND value = :value{place}"
        conditions.append(f"EXISTS (SELECT 1 FROM tags WHERE run_id = runs.id AND {tag})")
        values |= {f"name{place}": name, f"value{place}": value}
    return conditions, values


def _source(reader: Reader, wanted: Filter, conditions: list[str]) -> tuple[str, str]:
    """Return what to select runs from, and its column that orders them. With tags, the rarest one leads."""
    if not wanted.tags:
        return "runs", "number"
    count = f"SELECT count(*) FROM (SELECT 1 FROM tags WHERE name = ? AND value = ? LIMIT {_TAGGED_COUNTED}) AS few"
    tags = list(wanted.tags.items())
    place = tags.index(min(tags, key=lambda tag: reader.db.execute(count, tag).fetchone())) if tags[1:] else 0
    conditions.append("number = tagged")
    tagged = f"SELECT number AS tagged FROM tags WHERE name = :name{place} AND value = :value{place}"
    return f"({tagged}) AS found CROSS JOIN runs", "tagged"


def _where(conditions: list[str]) -> str:
    return "WHERE " + " AND ".join(f"({condition})" for condition in conditions)


def runs(reader: Reader, wanted: Filter, *, cursor: str | None, newer: bool, limit: int) -> list[RunRow]:
    """List the matching runs on one side of the run `cursor`, nearest first.

    A run that is indexed as running may be shown in another state, so it is returned whatever state is wanted.
    """
    conditions, values = _conditions(wanted)
    source, number = _source(reader, wanted, conditions)
    if wanted.state:
        conditions.append("state IN (:state, 'running')")
        values["state"] = wanted.state
    if cursor is not None:
        conditions.append(f"{number} {'>' if newer else '<'} {_NUMBER_OF}")
        values["cursor"] = cursor
    order = "ASC" if newer else "DESC"
    # Only the numbers are sorted, or the sort would build the whole row of every run that matches.
    chosen = f"SELECT number FROM {source} {_where(conditions)} ORDER BY {number} {order} LIMIT :limit"
    return reader.select_runs(f"WHERE number IN ({chosen}) ORDER BY number {order}", values | {"limit": limit})


def count_runs(reader: Reader, wanted: Filter) -> tuple[dict[State, int], list[RunRow]]:
    """Count the matching runs in each state except `running`, and list the running ones."""
    conditions, values = _conditions(wanted)
    query = f"SELECT state, count(*) FROM runs {_where(conditions)} GROUP BY state"
    counts = dict(reader.db.execute(query, values).fetchall())
    running = _where([*conditions, "state = 'running'"])
    return counts, reader.select_runs(running, values) if counts.pop("running", 0) else []


def count_by_workflow(reader: Reader) -> tuple[list[tuple[str, State, int]], list[RunRow]]:
    """Count each workflow's runs in each state except `running`, and list the running ones."""
    query = "SELECT workflow, state, count(*) FROM runs WHERE workflow <> ? AND state <> 'running'"
    counts = reader.db.execute(f"{query} GROUP BY state, workflow", (SCHEDULE,)).fetchall()
    return counts, reader.select_runs("WHERE workflow <> ? AND state = 'running'", (SCHEDULE,))


def count_open_requests(reader: Reader, run_id: str | None = None) -> int:
    query = f"SELECT count(*) {_OPEN}{_OF_RUN}" if run_id else "SELECT count(*) FROM requests WHERE state = 'open'"
    return int(reader.db.execute(query, {"run": run_id} if run_id else {}).fetchone()[0])


def open_requests(reader: Reader, run_id: str | None, *, offset: int, limit: int) -> list[RequestRow]:
    """List a page of open requests, starting with those of the oldest runs."""
    query = f"SELECT run_id, requests.id {_OPEN}{_OF_RUN if run_id else ''} ORDER BY runs.number, requests.seq"
    values = {"limit": limit, "offset": offset} | ({"run": run_id} if run_id else {})
    found = reader.db.execute(f"{query} LIMIT :limit OFFSET :offset", values).fetchall()
    return [row for key in found if (row := reader.request(*key))]


def last_id(reader: Reader, prefix: str) -> str | None:
    """Return the highest of the ids that consist of `prefix` followed by digits."""
    query = "SELECT id FROM runs WHERE id > ? AND id < ? ORDER BY id DESC LIMIT 1"
    found = reader.db.execute(query, (f"{prefix}0", f"{prefix}a")).fetchone()
    return str(found[0]) if found else None
