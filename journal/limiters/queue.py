"""The rules by which permits are given, taken back and waited for. All of it happens under one lock.

A lane with waiters stands in the queue of one of its buckets that has no room. When that bucket gets room, the lane
is served if all its other buckets have room too, and otherwise moves to one that hasn't. So serving one ticket takes
the same time however many wait.
"""

import functools
import heapq
import math
from collections.abc import Collection
from typing import Final, Literal, Protocol, Self

from jalon.common.times import SECOND
from jalon.journal.backend import Database
from jalon.journal.format.entries import ROOT
from jalon.journal.limiters.records import GRANT_US, Settings, Ticket, buckets_of, is_of_step, key_of
from jalon.journal.limiters.tables import Lane, Tables

# A request reaches its server a little after its attempt begins, so a start is counted up to this much later.
_MARGIN_SHARE: Final = 0.05
_LONGEST_MARGIN_US: Final = SECOND
_MOST_COUNTED: Final = 10_000
# A key with this many waiters has enough of them to use its next permits.
_BACKLOG: Final = 3

# What came of waking a run. `busy` means that it couldn't be done now.
Waking = Literal["ready", "owned", "ended", "busy"]


class Runs(Protocol):
    db: Database
    # Set when a transaction has done something that waiters should hear of.
    has_limiter_news: bool

    def wake(self, run_id: str) -> Waking: ...


class Queue:
    """Use it in `with`, inside a write transaction. Leaving the block serves the waiters and writes the changes."""

    def __init__(self, runs: Runs) -> None:
        # This is read before the shared clock, so that a time which is converted with it errs on the late side.
        self._local_now = runs.db.now()
        runs.db.lock_name("limiters")
        self._runs = runs
        self._tables = tables = Tables(runs.db)
        self._is_alive = functools.cache(lambda owner: bool(runs.db.living({owner})))
        # The buckets that may have gained room, and the lanes whose waiters have changed.
        self._opened: set[str] = set()
        self._changed: set[str] = set()
        # The priority of each lane that this transaction has left standing in a queue.
        self._heads: dict[str, int] = {}
        self._ahead: dict[tuple[str, int], int] = {}
        self._to_resume: set[str] = set()
        # The tickets that had waited, and were given their permits in this transaction.
        self.served: list[Ticket] = []
        for id, is_pause, count in tables.take_expired():
            bucket = tables.bucket(id)
            bucket.pauses -= count if is_pause else 0
            bucket.started -= 0 if is_pause else count
            self._opened.add(id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.serve()
            self._resume_next()
            self._tables.save()

    def declare(self, settings: Settings, age_us: int) -> tuple[Settings, Settings]:
        """Keep these unless a process that started later has given others. Return the old and the present ones."""
        tables = self._tables
        started_at = tables.now - age_us
        old, declared_at = tables.declaration(settings.name) or (settings, started_at)
        if started_at < declared_at:
            return old, old
        tables.declare(settings, started_at)
        if old != settings:
            tables.shorten_window(settings.name, tables.now + settings.period_us)
            self._opened.update(tables.buckets_with_lanes(settings.name))
        return old, settings

    def find(self, run_id: str, place: str) -> Ticket | None:
        return self._tables.ticket(run_id, place)

    def tickets_of(self, run_id: str) -> list[Ticket]:
        return self._tables.tickets("run_id = ?", (run_id,))

    def drop_all(self, run_id: str) -> None:
        for ticket in self.tickets_of(run_id):
            self.drop(ticket)

    def request(self, ticket: Ticket) -> None:
        """Give a ticket its permits, or queue it. It takes the place of any earlier one for the same thing."""
        if old := self.find(ticket.run_id, ticket.place):
            if old.lane == ticket.lane and self._may_keep(old):
                ticket.number, ticket.state, ticket.has_begun = old.number, "held", old.has_begun
                self._tables.save_ticket(ticket)
                self._restore(old.origin)
                return
            ticket.number = ticket.number or old.number
            # Nobody is served until it is back in its place.
            self._remove(old)
        else:
            self.serve()
        ticket.number = ticket.number or self._tables.next_number()
        if old or self._first_full(ticket.lane):
            self._enqueue(ticket)
        else:
            self._give(ticket)

    def _may_keep(self, old: Ticket) -> bool:
        """A workflow keeps its permits from one execution to the next, and a step's were for one attempt."""
        if old.state == "granted" and is_of_step(old.lane):
            return not any(self._tables.bucket(id).pauses for id in buckets_of(old.lane))
        return old.has_permits and not is_of_step(old.lane)

    def _enqueue(self, ticket: Ticket) -> None:
        ticket.state = "waiting"
        self._tables.save_ticket(ticket)
        is_behind = self._heads.get(ticket.lane, -math.inf) >= ticket.priority
        if not is_behind or self._changed or self._opened:
            earlier = len(self.served)
            self._changed.add(ticket.lane)
            self.serve()
            if any((it.run_id, it.place) == (ticket.run_id, ticket.place) for it in self.served[earlier:]):
                ticket.state = "held"

    def estimate_wait(self, ticket: Ticket, near_us: int) -> tuple[int, bool]:
        """For a ticket that has just been queued, return the least it must wait, and whether its key has a backlog.

        The tickets that were queued together are given in their order.
        """
        tables, ids, place = self._tables, buckets_of(ticket.lane), (ticket.lane, ticket.priority)
        rated = [(id, settings) for id in ids if (settings := tables.settings(id)).rate]
        if place not in self._ahead:
            enough = min((it.rate * (near_us // it.period_us + 1) for _, it in rated), default=0)
            self._ahead[place] = tables.count_ahead(ticket, min(max(enough, _BACKLOG), _MOST_COUNTED))
        ahead, waits = self._ahead[place], [0]
        self._ahead[place] += 1
        for id, settings in rated:
            bucket, opens_at = tables.bucket(id), tables.now
            if bucket.started >= settings.rate:
                opens_at = tables.expiry(id, is_last=False) or tables.now + settings.period_us
            if bucket.pauses:
                opens_at = max(opens_at, tables.expiry(id, is_last=True, is_pause=True) or 0)
            waits.append(opens_at - tables.now + ahead // settings.rate * settings.period_us)
        return max(waits), ahead >= _BACKLOG and any(map(key_of, ids))

    def begin(self, ticket: Ticket, begun_at: int | None, lasted_us: int | None = None) -> None:
        """Count a start in the rates' windows. `begun_at` is by this process's clock, or None if it went unused."""
        if ticket.has_begun or not ticket.has_permits:
            return
        ticket.has_begun, tables = 1, self._tables
        for id in buckets_of(ticket.lane):
            if begun_at is not None and (period_us := tables.settings(id).period_us):
                margin_us = min(round(period_us * _MARGIN_SHARE), _LONGEST_MARGIN_US)
                margin_us = margin_us if lasted_us is None else min(margin_us, lasted_us)
                tables.add_expiry(id, tables.now - max(self._local_now - begun_at, 0) + margin_us + period_us)
            else:
                tables.bucket(id).started -= 1
            self._opened.add(id)

    def save(self, ticket: Ticket) -> None:
        self._tables.save_ticket(ticket)

    def pause(self, lane: str, duration_us: int) -> None:
        for id in buckets_of(lane):
            if self._tables.settings(id).rate:
                self._tables.bucket(id).pauses += 1
                self._tables.add_expiry(id, self._tables.now + duration_us, is_pause=True)
                self._opened.add(id)

    def book(self, bucket: str, gap_us: int) -> int:
        """Reserve the next of a bucket's starts, which are `gap_us` apart. Return the time until it."""
        tables = self._tables
        at = max(tables.expiry(bucket, is_last=True) or 0, tables.now)
        tables.bucket(bucket).started += 1
        tables.add_expiry(bucket, at + gap_us)
        return at - tables.now

    def drop(self, ticket: Ticket) -> None:
        """Take back a ticket's permits, or take it out of its lane."""
        self._remove(ticket)
        self._tables.delete_ticket(ticket)

    def _remove(self, ticket: Ticket) -> None:
        if ticket.has_permits:
            # If its owner never said when it began, that may have been only now.
            self.begin(ticket, self._local_now if ticket.state == "held" else None)
            for id in buckets_of(ticket.lane):
                self._tables.bucket(id).held -= 1
                self._opened.add(id)
        elif ticket.state == "waiting":
            self._changed.add(ticket.lane)
        self._restore(ticket.origin)

    def park(self, ticket: Ticket, origin: str) -> None:
        """Keep the place of a ticket that was waiting, while its run is out of memory."""
        ticket.owner, ticket.origin = None, None if self._keeps_order(ticket) else origin
        if ticket.state == "held":
            ticket.state = "granted"
            self._call(ticket)
            return
        self.save(ticket)
        # Dispatchers stop watching the limiters while nobody waits.
        self._runs.has_limiter_news |= not self._tables.count_ahead(ticket, 1)

    def _keeps_order(self, ticket: Ticket) -> bool:
        """Workflows that go a few at a time are never passed over, since their order may matter."""
        settings = map(self._tables.settings, buckets_of(ticket.lane))
        return not is_of_step(ticket.lane) and any(each.concurrency for each in settings)

    def forget_owner(self, owner: str) -> None:
        """Take back what a dead process had. Its runs will be recovered, and ask again."""
        for ticket in self._tables.tickets("state IN ('held', 'waiting') AND owner = ?", (owner,)):
            self._take_from_dead(ticket)

    def _take_from_dead(self, ticket: Ticket) -> None:
        self._disown(ticket)
        # The process may have parked the run and died before it parked the ticket. Nothing else would resume that run.
        if ticket.state == "missed":
            self._call(ticket)
        elif ticket.state == "held":
            self._runs.wake(ticket.run_id)

    def _disown(self, ticket: Ticket) -> None:
        ticket.owner = None
        if ticket.state == "held" and is_of_step(ticket.lane):
            self.drop(ticket)
            return
        if ticket.state == "held":
            self.begin(ticket, self._local_now)
        elif not self._keeps_order(ticket):
            ticket.state = "missed"
            self._changed.add(ticket.lane)
        self.save(ticket)

    def end_machines(self, run_id: str, paths: Collection[str]) -> None:
        tickets = self.tickets_of(run_id) if ROOT in paths else (self.find(run_id, path) for path in sorted(paths))
        for ticket in filter(None, tickets):
            # A step's thread may outlive its run's end, and keeps its permit until it is over.
            if not (ticket.state == "held" and is_of_step(ticket.lane)):
                self.drop(ticket)

    def after_release(self, run_id: str, awaited: Collection[str] | None) -> None:
        """A run has lost its owner. `awaited` has all the places that it waits at, if it got far enough to know."""
        for ticket in self.tickets_of(run_id):
            if ticket.state == "held":
                if ticket.has_begun or is_of_step(ticket.lane):
                    self._disown(ticket)
            elif awaited is not None and ticket.place not in awaited:
                self.drop(ticket)
            elif ticket.state in ("granted", "missed"):
                self._call(ticket)

    def check_grants(self) -> None:
        """Take back the permits that were kept for runs which nobody has resumed, and pass over all such runs."""
        tables = self._tables
        for ticket in tables.tickets("check_at <= ?", (tables.now,)):
            waking, origin = self._runs.wake(ticket.run_id), ticket.origin
            if waking == "ended":
                self.drop(ticket)
                continue
            if ticket.state == "granted" and origin:
                ticket.origin = None
                self._remove(ticket)
                ticket.state, ticket.origin, ticket.has_begun = "missed", origin, 0
                if waking == "ready":
                    self._changed.update(tables.move_origin(origin, "waiting", "aside"))
            ticket.check_at = tables.now + GRANT_US if waking == "busy" else None
            self.save(ticket)

    def _restore(self, origin: str | None) -> None:
        """One of the origin's runs has been attended to, so the others may be too."""
        if origin:
            self._changed.update(self._tables.move_origin(origin, "aside", "waiting"))

    def serve(self) -> None:
        """Give permits to all who can have them: by priority, then to each lane in turn, then by age."""
        while self._changed or self._opened:
            changed, self._changed = self._changed, set()
            for id in sorted(changed):
                self._place(id)
            opened, self._opened = self._opened, set()
            heads = sorted(filter(None, map(self._tables.first_lane, opened)))
            self._runs.has_limiter_news |= bool(heads)
            while heads and not (self._changed or self._opened):
                bucket = (lane := heapq.heappop(heads)).bucket
                if self._tables.has_room(bucket):
                    self._serve_lane(lane)
                    if following := self._tables.first_lane(bucket):
                        heapq.heappush(heads, following)
            self._opened.update(lane.bucket for lane in heads)

    def _resume_next(self) -> None:
        """Wake the runs that are next in the lanes that moved, so that no permit is idle while a run is resumed."""
        for lane in sorted(self._to_resume):
            for ticket in self._tables.first_in(lane, _BACKLOG):
                if not ticket.owner:
                    self._runs.wake(ticket.run_id)

    def _serve_lane(self, lane: Lane) -> None:
        full = self._first_full(lane.id)
        if not full and (ticket := next(iter(self._tables.first_in(lane.id, 1)), None)):
            if ticket.owner and not self._is_alive(ticket.owner):
                self._take_from_dead(ticket)
                return
            self._give(ticket)
            self.served.append(ticket)
            is_quick = all(self._tables.settings(id).period_us <= GRANT_US for id in buckets_of(lane.id))
            if is_quick and is_of_step(lane.id):
                self._to_resume.add(lane.id)
        self._stand(lane.id, full or lane.bucket, goes_last=not full)

    def _place(self, lane: str) -> None:
        full = self._first_full(lane)
        self._stand(lane, bucket := full or buckets_of(lane)[0])
        if not full:
            self._opened.add(bucket)

    def _stand(self, lane: str, bucket: str, *, goes_last: bool = False) -> None:
        if first := next(iter(self._tables.first_in(lane, 1)), None):
            self._tables.save_lane(lane, bucket, first.priority, goes_last=goes_last)
            self._heads[lane] = first.priority
        else:
            self._tables.delete_lane(lane)
            self._heads.pop(lane, None)

    def _first_full(self, lane: str) -> str | None:
        return next((id for id in buckets_of(lane) if not self._tables.has_room(id)), None)

    def _give(self, ticket: Ticket) -> None:
        for bucket in map(self._tables.bucket, buckets_of(ticket.lane)):
            bucket.held += 1
            bucket.started += 1
        ticket.state = "held" if ticket.owner else "granted"
        self.save(ticket) if ticket.owner else self._call(ticket)

    def _call(self, ticket: Ticket) -> None:
        """Have a parked ticket's run resumed."""
        self._runs.has_limiter_news = True
        ticket.check_at = self._tables.now + GRANT_US
        self.drop(ticket) if self._runs.wake(ticket.run_id) == "ended" else self.save(ticket)
