"""Queries for browsing requests, a page at a time."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from jalon.journal import search
from jalon.journal.backend import NO_LIMIT, id_list
from jalon.journal.rows import RequestRow
from jalon.journal.store.reader import Reader, decode_request

_MANY: Final = 10_000
_PLACE: Final = "runs.number, CAST(substr(requests.id, 2) AS BIGINT)"
_PLACES_AT_ONCE: Final = 250


class Place(NamedTuple):
    """A request's place in the list: its run's number, and the number in its own id."""

    run: int
    request: int

    def __str__(self) -> str:
        return f"{self.run}.{self.request}"


class Wanted(NamedTuple):
    """The open requests of `run`, or of all runs, that have each term of `text`."""

    run: str | None = None
    text: str = ""


def _conditions(reader: Reader, wanted: Wanted) -> tuple[str, dict[str, Any]]:
    terms, values = search.terms_of(wanted.text), dict[str, Any]()
    # Only an open request has its subject stored, and reading the table in order is quicker than through its index.
    conditions = [] if terms else ["requests.state = 'open'"]
    if wanted.run:
        # A batch's pass makes no requests itself, so those of the batch's rows are listed for it. Their ids start with
        # the batch's.
        found = reader.db.execute("SELECT pass_of FROM runs WHERE id = ?", (wanted.run,)).fetchone()
        batch = found and found[0]
        conditions.append("run_id > :run || '_' AND run_id < :run || '_~'" if batch else "run_id = :run")
        values["run"] = batch or wanted.run
    for place, term in enumerate(terms):
        conditions.append(f"instr(subject, :term{place}) > 0")
        values[f"term{place}"] = term
    return " AND ".join(conditions), values


def count_open(reader: Reader, wanted: Wanted, limit: int = NO_LIMIT) -> int:
    where, values = _conditions(reader, wanted)
    query = f"SELECT count(*) FROM (SELECT 1 FROM requests WHERE {where} LIMIT :limit) AS found"
    return int(reader.db.execute(query, values | {"limit": limit}).fetchone()[0])


def open_places(
    reader: Reader, wanted: Wanted, *, limit: int, offset: int = 0, cursor: Place | None = None, earlier: bool = False
) -> list[Place]:
    """List open requests, those of the oldest runs first: the ones after `cursor`, or `earlier` ones, nearest first."""
    where, values = _conditions(reader, wanted)
    tables = f"runs CROSS JOIN requests WHERE runs.id = run_id AND {where}"
    # Among many, going through the runs in order soon fills a page. A few are best found first, and then sorted.
    if count_open(reader, wanted, _MANY) < _MANY:
        few = f"SELECT run_id, id, seq FROM requests WHERE {where} LIMIT {_MANY}"
        tables = f"({few}) AS requests CROSS JOIN runs WHERE runs.id = run_id"
    if cursor:
        side = "<" if earlier else ">"
        tables += f" AND runs.number {side}= :number AND ({_PLACE}) {side} (:number, :request)"
        values |= {"number": cursor.run, "request": cursor.request}
    order = "runs.number DESC, requests.seq DESC" if earlier else "runs.number, requests.seq"
    query = f"SELECT {_PLACE} FROM {tables} ORDER BY {order}"
    values |= {"limit": limit, "offset": offset}
    return [Place(*row) for row in reader.db.execute(f"{query} LIMIT :limit OFFSET :offset", values)]


def places_in(reader: Reader, run_id: str, request_ids: Sequence[str]) -> list[Place]:
    where = "run_id = ? AND requests.id IN (SELECT value FROM json_each(?))"
    query = f"SELECT {_PLACE} FROM requests JOIN runs ON runs.id = run_id WHERE {where} ORDER BY requests.seq"
    return [Place(*row) for row in reader.db.execute(query, (run_id, id_list(request_ids)))]


def at_places(reader: Reader, places: Sequence[Place]) -> dict[Place, RequestRow]:
    """Return the requests at these places in any state, in the order given. One whose run is gone is left out."""
    found = {}
    for start in range(0, len(places), _PLACES_AT_ONCE):
        some = places[start : start + _PLACES_AT_ONCE]
        query = (
            f"WITH places (number, n) AS (VALUES {', '.join(['(CAST(? AS BIGINT), CAST(? AS BIGINT))'] * len(some))})"
            " SELECT places.number, n, runs.id, requests.state, answer, body"
            " FROM places CROSS JOIN runs CROSS JOIN requests CROSS JOIN entries"
            " WHERE runs.number = places.number AND requests.run_id = runs.id AND requests.id = 'r' || n"
            " AND entries.run_id = runs.id AND entries.seq = requests.seq"
        )
        for number, request, *row in reader.db.execute(query, [part for place in some for part in place]):
            found[Place(number, request)] = decode_request(*row)
    return {place: found[place] for place in places if place in found}
