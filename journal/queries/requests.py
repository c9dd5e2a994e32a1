"""Queries for browsing requests, a page at a time."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from jalon.journal import search
from jalon.journal.backend import id_list
from jalon.journal.rows import RequestRow
from jalon.journal.store.reader import Reader, decode_request

_JOINED: Final = "requests JOIN runs ON runs.id = requests.run_id"
_PLACE: Final = "runs.number, CAST(substr(requests.id, 2) AS BIGINT)"
# A batch's pass makes no requests itself, so those of the batch's rows are listed for it.
_OF_RUN: Final = "SELECT :run UNION ALL SELECT id FROM runs WHERE batch = (SELECT pass_of FROM runs WHERE id = :run)"
_NAMED: Final = "SELECT id FROM run_texts CROSS JOIN runs WHERE runs.number = run_texts.number"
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


def _conditions(wanted: Wanted) -> tuple[str, dict[str, Any]]:
    conditions, values = ["requests.state = 'open'"], dict[str, Any]()
    if wanted.run:
        conditions.append(f"run_id IN ({_OF_RUN})")
        values["run"] = wanted.run
    for place, term in enumerate(search.terms_of(wanted.text)):
        values[name := f"term{place}"] = term
        conditions.append(f"(instr(subject, :{name}) > 0 OR run_id IN ({_NAMED} AND instr(names, :{name}) > 0))")
    return " AND ".join(conditions), values


def count_open(reader: Reader, wanted: Wanted) -> int:
    where, values = _conditions(wanted)
    return int(reader.db.execute(f"SELECT count(*) FROM requests WHERE {where}", values).fetchone()[0])


def open_places(
    reader: Reader, wanted: Wanted, *, limit: int, offset: int = 0, cursor: Place | None = None, earlier: bool = False
) -> list[Place]:
    """List open requests, those of the oldest runs first: the ones after `cursor`, or `earlier` ones, nearest first."""
    where, values = _conditions(wanted)
    if cursor:
        where += f" AND ({_PLACE}) {'<' if earlier else '>'} (:number, :request)"
        values |= {"number": cursor.run, "request": cursor.request}
    order = "runs.number DESC, requests.seq DESC" if earlier else "runs.number, requests.seq"
    query = f"SELECT {_PLACE} FROM {_JOINED} WHERE {where} ORDER BY {order}"
    values |= {"limit": limit, "offset": offset}
    return [Place(*row) for row in reader.db.execute(f"{query} LIMIT :limit OFFSET :offset", values)]


def places_in(reader: Reader, run_id: str, request_ids: Sequence[str]) -> list[Place]:
    where = "run_id = ? AND requests.id IN (SELECT value FROM json_each(?))"
    query = f"SELECT {_PLACE} FROM {_JOINED} WHERE {where} ORDER BY requests.seq"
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
