"""A batch's counts and causes, from its rows as they are now.

A pass's own report ages: its process may be killed, and its rows may be answered, retried or cancelled without it.
"""

from collections import Counter
from contextlib import closing
from typing import Any, Final, get_args

import msgspec
from msgspec.structs import replace

from jalon.journal.format.entries import BY_BATCH, State, StopRequested
from jalon.journal.queries import batches, limiters
from jalon.journal.queries.batches import RowGroup
from jalon.journal.search import cause_of
from jalon.journal.store.reader import Reader
from jalon.statemachine.batches.plan import Plan
from jalon.statemachine.batches.roster import MOST_CAUSES, Cause, Roster, Tally
from jalon.statemachine.core.frontend import Refused, from_nanos, to_nanos
from jalon.statemachine.core.runs import INTERRUPTED, Host, Run, history_of, stopped

# A row that its pass stopped has not failed: the next pass goes on with it.
_PUT_OFF: Final = cause_of(stopped(StopRequested(BY_BATCH)).describe())
_INTERRUPTED: Final = cause_of(INTERRUPTED.message)
_WEIGHTS_KEPT: Final = 20


class _Weights(dict[tuple[str, str], dict[str, int]]):
    """By a pass's id and head: the runs that stand for no row of its file, or for several.

    Finding them takes the whole file, and only the pass's own work changes them.
    """

    def of(self, reader: Reader, run: Run[Any], batch: str) -> dict[str, int]:
        if (key := (run.id, run.head)) not in self:
            with closing(Plan()) as plan:
                plan.load(reader, batch, run.id)
                roster = Roster(batch, batches.rows_of(reader, batch), plan, ())
            # A row that has no run yet may be offered to a worker, which makes one.
            ids = {*(row.id for row in batches.rows_of(reader, batch)), *map(roster.run_id, roster.entrants.values())}
            self[key] = {id: rows for id in ids if (rows := roster.rows_for(id)) != 1}
            if len(self) > _WEIGHTS_KEPT:
                del self[next(iter(self))]
        return self[key]

    async def aclose(self) -> None: ...


async def recount(host: Host, run: Run[Any], causes: slice = slice(MOST_CAUSES)) -> None:
    """Put the present counts in place of the last report of a pass, with a part of its causes, the commonest first."""
    history = history_of(run)
    reported, batch = msgspec.json.decode(history.progress, type=Tally | None), history.created.pass_of
    # Once every row is done, nothing can change.
    if reported and batch and run.state != "done":
        weights = host.cache.get(_Weights, _Weights)
        tally = await host.read(lambda reader: _count(reader, run, batch, reported, weights, causes))
        history.progress = msgspec.Raw(msgspec.json.encode(tally))


def _count(reader: Reader, run: Run[Any], batch: str, reported: Tally, cache: _Weights, causes: slice) -> Tally:
    latest = batches.latest_pass(reader, batch)
    if latest and latest.id != run.id:
        return _superseded(reported, latest.id)
    try:
        # A live pass counts its rows itself, and may be replacing some.
        weights = {} if reported.is_one_to_one or run.is_owned else cache.of(reader, run, batch)
    except Refused:
        return _superseded(reported, "")
    groups = list(map(_as_shown, batches.group_rows(reader, batch, weights)))
    tally = replace(reported, causes=_causes(reader, groups, reported, causes))
    if reported.is_one_to_one or not run.is_owned:
        counts: Counter[str] = Counter(error=reported.runless)
        for group in groups:
            counts[group.state] += group.size
        counts["pending"] += max(sum(reported.counts.values()) - counts.total(), 0)
        tally.counts = {state: counts[state] for state in get_args(State)}
        tally.has_moved_on = run.reason == "failed" and counts["error"] != reported.counts["error"]
        tally.queued = min(len(limiters.parked_rows(reader, batch)), counts["waiting"])
        tally.cost = from_nanos(sum(to_nanos(group.cost) for group in groups))
    return tally


def _superseded(reported: Tally, by: str) -> Tally:
    """Its file's rows are gone, so all that is known is what it last said, and that none is running for it."""
    counts = reported.counts
    return replace(
        reported, counts=counts | {"running": 0, "pending": counts["pending"] + counts["running"]}, later_pass=by
    )


def _as_shown(group: RowGroup) -> RowGroup:
    if group.state == "running" and not group.is_owned:
        return group._replace(state="error", cause=_INTERRUPTED)
    if group.is_asking:
        return group._replace(state="waiting")
    return group._replace(state="pending") if group.cause == _PUT_OFF else group


def _causes(reader: Reader, groups: list[RowGroup], reported: Tally, wanted: slice) -> list[Cause]:
    sizes: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    for group in groups:
        if group.state == "error" and group.size and group.first:
            sizes[group.cause] += group.size
            firsts[group.cause] = min(group.first, firsts.get(group.cause, group.first))
    chosen = sorted(sizes, key=lambda cause: (-sizes[cause], firsts[cause]))[wanted]
    examples = batches.errors_of(reader, [firsts[cause] for cause in chosen])
    # The file may have been edited since a row began, and the report has the line that it is on now.
    lines = {
        id: made.row.line for id, made in reader.creations([id for id, _ in examples.values()]).items() if made.row
    }
    lines |= {cause.run: cause.line for cause in reported.causes}
    found = [] if wanted.start else [cause for cause in reported.causes if not cause.run]
    for cause in chosen:
        id, error = examples[firsts[cause]]
        found.append(Cause(sizes[cause], error or INTERRUPTED.message, lines.get(id, 0), id))
    return found
