"""Queries for people who look through a journal, a page at a time. Every store takes their SQL as it is."""

from typing import TYPE_CHECKING, Any, Final

from msgspec import Struct

from jalon.journal.format.entries import State
from jalon.journal.queries.scheduled import SCHEDULE
from jalon.journal.rows import RequestRow, RunRow

if TYPE_CHECKING:
    from jalon.journal.store.reader import Reader

_SEARCHED: Final = ("id", "name", "workflow", "error")
_NUMBER_OF: Final = "(SELECT number FROM runs WHERE id = :cursor)"
_OPEN: Final = "FROM requests JOIN runs ON runs.id = requests.run_id WHERE requests.state = 'open'"
# A pass asks nothing itself, and stands for its batch's rows.
_OF_RUN: Final = " AND (runs.id = :run OR runs.batch = (SELECT pass_of FROM runs WHERE id = :run))"


class Filter(Struct, frozen=True):
    """`text` is looked for in ids, names, workflows and errors. `batch` is the id of a pass, for its batch's rows."""

    text: str = ""
    state: State | None = None
    batch: str = ""
    with_rows: bool = True


def _conditions(wanted: Filter) -> tuple[list[str], dict[str, Any]]:
    # A schedule is kept as a run, but listed apart.
    conditions, values = ["workflow <> :schedule"], dict[str, Any](schedule=SCHEDULE)
    if wanted.text:
        conditions.append(" OR ".join(f"lower({column}) LIKE lower(:text) ESCAPE '!'" for column in _SEARCHED))
        values["text"] = "%" + wanted.text.translate({ord(sign): f"!{sign}" for sign in "!%_"}) + "%"
    if wanted.batch:
        conditions.append("batch = (SELECT pass_of FROM runs WHERE id = :batch)")
        values["batch"] = wanted.batch
    elif not wanted.with_rows:
        conditions.append("batch IS NULL")
    return conditions, values


def _where(conditions: list[str]) -> str:
    return "WHERE " + " AND ".join(f"({condition})" for condition in conditions)


def runs(reader: "Reader", wanted: Filter, *, cursor: str | None, newer: bool, limit: int) -> list[RunRow]:
    """Those nearest to the run `cursor`, nearest first.

    A run indexed as running may be shown in another state, so it comes whatever state is wanted.
    """
    conditions, values = _conditions(wanted)
    if wanted.state:
        conditions.append("state IN (:state, 'running')")
        values["state"] = wanted.state
    if cursor is not None:
        conditions.append(f"number {'>' if newer else '<'} {_NUMBER_OF}")
        values["cursor"] = cursor
    order = f"ORDER BY number {'ASC' if newer else 'DESC'}"
    # Numbers first, or a sort would build the whole row of every run that matches.
    chosen = f"SELECT number FROM runs {_where(conditions)} {order} LIMIT :limit"
    return reader.select_runs(f"WHERE number IN ({chosen}) {order}", values | {"limit": limit})


def count_runs(reader: "Reader", wanted: Filter) -> tuple[dict[State, int], list[RunRow]]:
    """How many match in each state but `running`, and the running ones themselves."""
    conditions, values = _conditions(wanted)
    query = f"SELECT state, count(*) FROM runs {_where(conditions)} GROUP BY state"
    counts = dict(reader.db.execute(query, values).fetchall())
    running = _where([*conditions, "state = 'running'"])
    return counts, reader.select_runs(running, values) if counts.pop("running", 0) else []


def count_open_requests(reader: "Reader", run_id: str | None = None) -> int:
    query = f"SELECT count(*) {_OPEN}{_OF_RUN}" if run_id else "SELECT count(*) FROM requests WHERE state = 'open'"
    return int(reader.db.execute(query, {"run": run_id} if run_id else {}).fetchone()[0])


def open_requests(reader: "Reader", run_id: str | None, *, offset: int, limit: int) -> list[RequestRow]:
    """Those of the oldest runs first."""
    query = f"SELECT run_id, requests.id {_OPEN}{_OF_RUN if run_id else ''} ORDER BY runs.number, requests.seq"
    values = {"limit": limit, "offset": offset} | ({"run": run_id} if run_id else {})
    found = reader.db.execute(f"{query} LIMIT :limit OFFSET :offset", values).fetchall()
    return [row for key in found if (row := reader.request(*key))]


def last_id(reader: "Reader", prefix: str) -> str | None:
    """The highest of the ids that are `prefix` and then digits."""
    query = "SELECT id FROM runs WHERE id > ? AND id < ? ORDER BY id DESC LIMIT 1"
    found = reader.db.execute(query, (f"{prefix}0", f"{prefix}a")).fetchone()
    return str(found[0]) if found else None
