"""Reading how the limiters stand. It changes nothing."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

from jalon.common.times import earliest
from jalon.journal.limiters.records import BATCH_PREFIX, Settings, buckets_of, is_of_step, name_of
from jalon.journal.limiters.tables import TABLES, Tables
from jalon.journal.store.reader import Reader

_NEXT: Final = """
    SELECT EXISTS (SELECT 1 FROM lanes), (SELECT min(until) FROM expiries),
        (SELECT min(check_at) FROM tickets WHERE check_at IS NOT NULL)
"""
# A workflow is not at work if its run may be in memory only to wait for a permit, such as the one that it holds itself.
_HELD: Final = """
    SELECT owner, serial, lane, CASE WHEN lane LIKE 'step%' THEN 1
        WHEN (SELECT state FROM runs WHERE id = held.run_id) <> 'waiting' THEN 1
        WHEN EXISTS (SELECT 1 FROM tickets WHERE run_id = held.run_id AND state = 'waiting') THEN 0 ELSE 1 END
    FROM tickets AS held WHERE state = 'held' AND owner IS NOT NULL
"""
_UNQUEUED: Final = """
    SELECT id, number FROM runs WHERE number IN (SELECT number FROM runs INDEXED BY runs_by_workflow
        WHERE state IN ('pending', 'running') AND workflow = :workflow AND wake_at IS NULL AND number < :number
        UNION ALL SELECT number FROM runs INDEXED BY runs_by_workflow
        WHERE state = 'pending' AND workflow = :workflow AND wake_at <= :now AND number < :number)
    AND priority >= :priority AND coalesce(starts_at, 0) <= :now
    AND NOT EXISTS (SELECT 1 FROM tickets WHERE run_id = runs.id AND place = '/')
"""


class Outlook(NamedTuple):
    """What a process needs to know while there are waiters."""

    has_waiters: bool = False
    # How long until time alone may serve one. It is 0 or less if that is due.
    next_in_us: int | None = None
    # This process's own numbers for its tickets that hold permits.
    held: Sequence[int] = ()
    dead_holders: frozenset[str] = frozenset()
    # The buckets whose permits are at work, and those that keep one for a run which is about to be resumed.
    at_work: frozenset[str] = frozenset()
    kept: frozenset[str] = frozenset()

    def is_moving(self, near_us: int, lane: str | None = None, *, has_rate: bool = True) -> bool:
        """Whether a permit may come back soon with no help from a person, for this lane or else for any."""
        for active in (self.at_work, self.kept) if near_us else (self.at_work,):
            if active and (lane is None or not active.isdisjoint(buckets_of(lane))):
                return True
        return has_rate and self.next_in_us is not None and self.next_in_us <= near_us


def outlook(reader: Reader, owner: str | None) -> Outlook:
    """Give the `owner` if it has waiters. Otherwise one query is enough to see that nobody waits."""
    db = reader.db
    has_lanes, expiry, check_at = db.execute(_NEXT).fetchone()
    if not (has_lanes or check_at or owner):
        return Outlook()
    tables, next_at = Tables(db), earliest(expiry if has_lanes else None, check_at)
    next_in_us = None if next_at is None else 0 if tables.is_clock_behind else next_at - tables.now
    held = db.execute(_HELD).fetchall()
    holders = {holder for holder, *_ in held}
    ours = [serial for holder, serial, *_ in held if holder == owner]
    busy = {bucket for *_, lane, is_at_work in held if is_at_work for bucket in buckets_of(lane)}
    # No parked run waits for a batch's slot.
    at_work = frozenset(bucket for bucket in busy if not bucket.startswith(BATCH_PREFIX))
    granted = db.execute("SELECT lane FROM tickets WHERE check_at IS NOT NULL").fetchall() if check_at else ()
    kept = frozenset(bucket for (lane,) in granted for bucket in buckets_of(lane))
    return Outlook(True, next_in_us, ours, frozenset(holders - db.living(holders)), at_work, kept)


def parked_rows(reader: Reader, batch: str) -> list[str]:
    """List the rows of a batch that are parked at a limiter. Their ids start with the batch's."""
    query = "SELECT DISTINCT run_id FROM tickets WHERE run_id > ? AND run_id < ? AND owner IS NULL AND state <> 'held'"
    return [run_id for (run_id,) in reader.db.execute(query, (batch, f"{batch}~"))]


def runs_with_tickets(reader: Reader) -> set[str]:
    query = "SELECT id FROM runs WHERE id IN (SELECT run_id FROM tickets)"
    return {run_id for (run_id,) in reader.db.execute(query)}


def serials_of(reader: Reader, owner: str | None) -> set[int]:
    query = "SELECT serial FROM tickets WHERE state IN ('waiting', 'held') AND owner = ?"
    return {serial for (serial,) in reader.db.execute(query, (owner,))}


def unqueued_before(reader: Reader, run_id: str, workflows: Sequence[str], now: int) -> tuple[int, dict[str, int]]:
    """Return a run's number, and those of the runs of these workflows that should go first but have no ticket."""
    number, priority = reader.db.execute("SELECT number, priority FROM runs WHERE id = ?", (run_id,)).fetchone()
    values = {"number": number, "priority": priority, "now": now}
    found = (reader.db.execute(_UNQUEUED, values | {"workflow": workflow}).fetchall() for workflow in workflows)
    return number, dict(itertools.chain.from_iterable(found))


class Usage(NamedTuple):
    """One limiter, with its permits in use and its waiters by bucket, and how long each paused bucket still is."""

    settings: Settings
    in_use: Counter[str]
    waiting: Counter[str]
    paused_us: dict[str, int]
    # The runs whose workflows hold a permit, by bucket.
    holders: defaultdict[str, list[str]]


def usage(reader: Reader) -> list[Usage]:
    """A dead process's permits and waiters are left out, though nobody may have taken them back yet.

    A batch's limiters are listed only while it runs.
    """
    db, now = reader.db, Tables(reader.db).now
    rows = db.execute(f"SELECT {TABLES['limiters']} FROM limiters ORDER BY name")
    found = {row[0]: Usage(Settings(*row[:-1]), Counter(), Counter(), {}, defaultdict(list)) for row in rows}
    counts = db.execute("SELECT lane, state, owner, count(*) FROM tickets GROUP BY lane, state, owner").fetchall()
    living = db.living({owner for _, _, owner, _ in counts if owner})
    for lane, state, owner, count in counts:
        # A parked step uses nothing until it runs, and a workflow keeps its permit whoever has died.
        is_using = (state == "held" and owner in living) if is_of_step(lane) else state in ("held", "granted")
        for bucket in buckets_of(lane) if is_using or state != "held" else ():
            limiter = found[name_of(bucket)]
            (limiter.in_use if is_using else limiter.waiting)[bucket] += count
    query = (
        "SELECT lane, run_id FROM tickets WHERE state IN ('held', 'granted') AND lane NOT LIKE 'step%' ORDER BY number"
    )
    for lane, run_id in db.execute(query):
        for bucket in buckets_of(lane):
            found[name_of(bucket)].holders[bucket].append(run_id)
    query = "SELECT bucket, max(until) FROM expiries WHERE is_pause = 1 AND until > ? GROUP BY bucket"
    for bucket, until in db.execute(query, (now,)):
        found[name_of(bucket)].paused_us[bucket] = until - now
    return [it for name, it in found.items() if it.in_use or it.waiting or not name.startswith(BATCH_PREFIX)]
