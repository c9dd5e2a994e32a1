"""Queries for browsing a journal, a page at a time. Their SQL runs unchanged on both backends."""

import re
from collections.abc import Iterator
from typing import Any, Final, NamedTuple, get_args

from msgspec import Struct

from jalon.journal import search
from jalon.journal.backend import id_list
from jalon.journal.format.entries import Reason, State
from jalon.journal.queries.scheduled import SCHEDULE
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import UNENDED, Reader

_SEARCHED: Final = ("names", "input", "status", "error")
_WITH_TEXT: Final = "number IN (SELECT number FROM run_texts AS texts WHERE {})"
# What may be a piece of the id of a batch's row. That is made of digests, which hold any few digits by chance.
_IN_ROW_ID: Final = re.compile(r"(?![0-9a-f]{1,5}$)[0-9a-frow_]+")
# Enough to tell a rare tag from a common one.
_TAGGED_COUNTED: Final = 200
_NUMBER_OF: Final = "(SELECT number FROM runs WHERE id = :cursor)"
# The flags of a `Standing`, in their order.
_FLAGS: Final = (
    "owner IN (SELECT value FROM json_each(:living))",
    "EXISTS (SELECT 1 FROM requests INDEXED BY requests_by_state WHERE state = 'open' AND run_id = runs.id)",
    "CASE state WHEN 'pending' THEN coalesce(starts_at, 0) ELSE wake_at END <= :now",
    "served IS NOT NULL",
    "has_cancel = 1",
)
_STANDING: Final = " || ".join(
    ["state", "coalesce(reason, '')", *(f"CASE WHEN {flag} THEN '1' ELSE '0' END" for flag in _FLAGS)]
)


class Standing(NamedTuple):
    """All that a run's label depends on."""

    state: State
    reason: Reason | None
    is_owned: bool
    has_requests: bool
    is_due: bool
    is_served: bool
    has_cancel: bool

    @property
    def code(self) -> str:
        return "".join([self.state, self.reason or "", *("1" if flag else "0" for flag in self[2:])])


class Filter(Struct, frozen=True):
    """`text` is searched for. `batch`, a pass's id, selects that batch's rows, and `cause` those that failed of it."""

    text: str = ""
    state: State | None = None
    batch: str = ""
    with_rows: bool = True
    workflow: str = ""
    # A run must have all of these.
    tags: dict[str, str] = {}
    with_ended: bool = True
    cause: str = ""
    # No entry says so until the run is taken up. Give it with the state `error`, which leaves the live runs out.
    is_cause_interruption: bool = False
    # For each term of `text` that is part of a label: the standings that have such a label at the time `now`.
    labelled: dict[str, list[Standing]] = {}
    now: int = 0


def _having_terms(wanted: Filter, values: dict[str, Any]) -> Iterator[str]:
    """The terms that can only be in a run's text are looked for together, in one pass over the texts."""
    only_in_text = []
    for place, term in enumerate(search.terms_of(wanted.text)):
        values[name := f"term{place}"] = term
        in_text = " OR ".join(f"instr(texts.{column}, :{name}) > 0" for column in _SEARCHED)
        elsewhere = []
        if _IN_ROW_ID.fullmatch(term.strip()):
            elsewhere.append(f"batch IS NOT NULL AND instr(id, trim(:{name})) > 0")
        if standings := wanted.labelled.get(term):
            # The state comes first, since it is much quicker to test. In a CASE, it leads SQLite to no index and sort.
            states, codes = (f"IN (SELECT value FROM json_each(:{what}{place}))" for what in ("states", "codes"))
            elsewhere.append(f"CASE WHEN state {states} THEN {_STANDING} {codes} END")
            values[f"states{place}"] = id_list(list({standing.state for standing in standings}))
            values[f"codes{place}"] = id_list([standing.code for standing in standings])
        if elsewhere:
            yield " OR ".join([_WITH_TEXT.format(in_text), *elsewhere])
        else:
            only_in_text.append(f"({in_text})")
    if only_in_text:
        yield _WITH_TEXT.format(" AND ".join(only_in_text))


def _conditions(reader: Reader, wanted: Filter) -> tuple[list[str], dict[str, Any]]:
    # A schedule is stored as a run, but is listed separately.
    conditions, values = ["workflow <> :schedule"], dict[str, Any](schedule=SCHEDULE)
    conditions += _having_terms(wanted, values)
    if wanted.labelled:
        values |= {"now": wanted.now, "living": id_list(list({row.owner or "" for row in reader.owned_runs()}))}
    if wanted.batch:
        conditions.append("batch = (SELECT pass_of FROM runs WHERE id = :batch)")
        values["batch"] = wanted.batch
    elif not wanted.with_rows:
        conditions.append("batch IS NULL")
    if wanted.cause:
        stored = "number IN (SELECT number FROM run_texts WHERE cause = :cause)"
        conditions.append(f"{stored} OR state = 'running'" if wanted.is_cause_interruption else stored)
        values["cause"] = wanted.cause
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
    conditions, values = _conditions(reader, wanted)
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
    conditions, values = _conditions(reader, wanted)
    query = f"SELECT state, count(*) FROM runs {_where(conditions)} GROUP BY state"
    counts = dict(reader.db.execute(query, values).fetchall())
    running = _where([*conditions, "state = 'running'"])
    return counts, reader.select_runs(running, values) if counts.pop("running", 0) else []


def count_by_workflow(reader: Reader) -> tuple[list[tuple[str, State, int]], list[RunRow]]:
    """Count each workflow's runs in each state except `running`, and list the running ones."""
    query = "SELECT workflow, state, count(*) FROM runs WHERE workflow <> ? AND state <> 'running'"
    counts = reader.db.execute(f"{query} GROUP BY state, workflow", (SCHEDULE,)).fetchall()
    return counts, reader.select_runs("WHERE workflow <> ? AND state = 'running'", (SCHEDULE,))


def interrupted(reader: Reader) -> list[RunRow]:
    """List the runs whose process died while it ran them, and that nobody has taken up, newest first."""
    owned = "SELECT number FROM runs INDEXED BY runs_owned WHERE owner IS NOT NULL"
    clause = f"WHERE number IN ({owned}) AND (state = 'running' OR reason = 'interrupted') AND workflow <> ?"
    return [row for row in reader.select_runs(f"{clause} ORDER BY number DESC", (SCHEDULE,)) if not row.is_owned]


def last_id(reader: Reader, prefix: str) -> str | None:
    """Return the highest of the ids that consist of `prefix` followed by digits."""
    query = "SELECT id FROM runs WHERE id > ? AND id < ? ORDER BY id DESC LIMIT 1"
    found = reader.db.execute(query, (f"{prefix}0", f"{prefix}a")).fetchone()
    return str(found[0]) if found else None
