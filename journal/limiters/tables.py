"""One transaction's reads and writes of the limiters' tables. The rules are in `queue.py`."""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from msgspec.structs import astuple

from jalon.journal.backend import Database, Values
from jalon.journal.limiters.records import Bucket, Settings, Ticket, bucket_id, name_of

# Every one of them, with its columns and their order.
TABLES: Final = {
    "limiter_clock": "id, now, skew, counter",
    "limiters": "name, concurrency, rate, period_us, keyed_by, declared_at",
    "buckets": "id, held, started, pauses",
    "expiries": "bucket, until, is_pause",
    "lanes": "id, bucket, priority, turn",
    "tickets": ", ".join(Ticket.__struct_fields__),
}
_SAVE_TICKET: Final = "INSERT INTO tickets VALUES ({}) ON CONFLICT (run_id, place) DO UPDATE SET {}".format(
    ", ".join("?" for _ in Ticket.__struct_fields__),
    ", ".join(f"{column} = excluded.{column}" for column in Ticket.__struct_fields__[2:]),
)
_SAVE_BUCKET: Final = """
    INSERT INTO buckets VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET held = excluded.held, started = excluded.started, pauses = excluded.pauses
"""
_SAVE_CLOCK: Final = """
    INSERT INTO limiter_clock VALUES (1, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET now = excluded.now, skew = excluded.skew, counter = excluded.counter
"""
_SAVE_SETTINGS: Final = """
    INSERT INTO limiters VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET concurrency = excluded.concurrency,
    rate = excluded.rate, period_us = excluded.period_us, keyed_by = excluded.keyed_by,
    declared_at = excluded.declared_at
"""
_COUNT_AHEAD: Final = """
    SELECT count(*) FROM (
        SELECT 1 FROM tickets WHERE lane = :lane AND state = 'waiting' AND priority > :priority
        UNION ALL SELECT 1 FROM tickets
            WHERE lane = :lane AND state = 'waiting' AND priority = :priority AND number < :number
        LIMIT :most) AS ahead
"""


class Lane(NamedTuple):
    """A lane that has waiters, as it stands in the queue of one bucket. They sort in the order of service."""

    negated_priority: int
    turn: int
    id: str
    bucket: str


class Tables:
    """Buckets are changed in memory, and written by `save`.

    `now` never goes back: when the clock is set back, `skew` grows by as much.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        row = db.execute("SELECT now, skew, counter FROM limiter_clock").fetchone()
        last, skew, counter = row or (0, 0, 0)
        self._counter: int = counter
        clock = db.shared_now()
        self.is_clock_behind = clock + skew < last
        self.now: int = max(last, clock + skew)
        self._skew = self.now - clock
        self._settings: dict[str, Settings] = {}
        self._buckets: dict[str, tuple[Bucket, tuple[Any, ...]]] = {}

    def save(self) -> None:
        for bucket, as_read in self._buckets.values():
            if (row := astuple(bucket)) == as_read:
                continue
            if any(row[1:]):
                self._db.execute(_SAVE_BUCKET, row)
            else:
                self._db.execute("DELETE FROM buckets WHERE id = ?", (bucket.id,))
        self._db.execute(_SAVE_CLOCK, (self.now, self._skew, self._counter))

    def next_number(self) -> int:
        self._counter += 1
        return self._counter

    def declaration(self, name: str) -> tuple[Settings, int] | None:
        """Return a limiter's settings, and the time at which the process that declared them started."""
        row = self._db.execute(f"SELECT {TABLES['limiters']} FROM limiters WHERE name = ?", (name,)).fetchone()
        return (Settings(*row[:-1]), row[-1]) if row else None

    def declare(self, settings: Settings, at: int) -> None:
        self._db.execute(_SAVE_SETTINGS, (*astuple(settings), at))
        self._settings[settings.name] = settings

    def settings(self, bucket: str) -> Settings:
        if (name := name_of(bucket)) not in self._settings:
            found = self.declaration(name)
            self._settings[name] = found[0] if found else Settings(name)
        return self._settings[name]

    def bucket(self, id: str) -> Bucket:
        if id not in self._buckets:
            row = self._db.execute(f"SELECT {TABLES['buckets']} FROM buckets WHERE id = ?", (id,)).fetchone()
            bucket = Bucket(*row) if row else Bucket(id)
            self._buckets[id] = bucket, astuple(bucket)
        return self._buckets[id][0]

    def has_room(self, bucket: str) -> bool:
        return self.bucket(bucket).has_room(self.settings(bucket))

    def add_expiry(self, bucket: str, until: int, *, is_pause: bool = False) -> None:
        self._db.execute("INSERT INTO expiries VALUES (?, ?, ?)", (bucket, until, int(is_pause)))

    def expiry(self, bucket: str, *, is_last: bool, is_pause: bool = False) -> int | None:
        query = f"SELECT {'max' if is_last else 'min'}(until) FROM expiries WHERE bucket = ? AND is_pause = ?"
        (until,) = self._db.execute(query, (bucket, int(is_pause))).fetchone()
        return None if until is None else int(until)

    def take_expired(self) -> list[tuple[str, int, int]]:
        """Delete the expiries that have passed, and return how many there were by bucket and by `is_pause`."""
        query = "SELECT bucket, is_pause, count(*) FROM expiries WHERE until <= ? GROUP BY bucket, is_pause"
        if found := self._db.execute(query, (self.now,)).fetchall():
            self._db.execute("DELETE FROM expiries WHERE until <= ?", (self.now,))
        return found

    def shorten_window(self, name: str, until: int) -> None:
        query = "UPDATE expiries SET until = ? WHERE until > ? AND is_pause = 0 AND bucket >= ? AND bucket < ?"
        self._db.execute(query, (until, until, *_buckets_named(name)))

    def tickets(self, where: str, values: Values) -> list[Ticket]:
        query = f"SELECT {TABLES['tickets']} FROM tickets WHERE {where}"
        return [Ticket(*row) for row in self._db.execute(query, values)]

    def ticket(self, run_id: str, place: str) -> Ticket | None:
        return next(iter(self.tickets("run_id = ? AND place = ?", (run_id, place))), None)

    def first_in(self, lane: str, most: int) -> list[Ticket]:
        return self.tickets("lane = ? AND state = 'waiting' ORDER BY priority DESC, number LIMIT ?", (lane, most))

    def count_ahead(self, ticket: Ticket, most: int) -> int:
        values = {"lane": ticket.lane, "priority": ticket.priority, "number": ticket.number, "most": most}
        return int(self._db.execute(_COUNT_AHEAD, values).fetchone()[0])

    def save_ticket(self, ticket: Ticket) -> None:
        self._db.execute(_SAVE_TICKET, astuple(ticket))

    def delete_ticket(self, ticket: Ticket) -> None:
        self._db.execute("DELETE FROM tickets WHERE run_id = ? AND place = ?", (ticket.run_id, ticket.place))

    def move_origin(self, origin: str, state: str, new_state: str) -> list[str]:
        """Change the state of all an origin's tickets that have it, and return their lanes."""
        where = "WHERE origin = ? AND state = ?"
        if lanes := self._db.execute(f"SELECT DISTINCT lane FROM tickets {where}", (origin, state)).fetchall():
            self._db.execute(f"UPDATE tickets SET state = ? {where}", (new_state, origin, state))
        return [lane for (lane,) in lanes]

    def first_lane(self, bucket: str) -> Lane | None:
        query = "SELECT -priority, turn, id, bucket FROM lanes WHERE bucket = ? ORDER BY priority DESC, turn LIMIT 1"
        row = self._db.execute(query, (bucket,)).fetchone()
        return Lane(*row) if row else None

    def buckets_with_lanes(self, name: str) -> Sequence[str]:
        query = "SELECT DISTINCT bucket FROM lanes WHERE bucket >= ? AND bucket < ?"
        return [bucket for (bucket,) in self._db.execute(query, _buckets_named(name))]

    def save_lane(self, id: str, bucket: str, priority: int, *, goes_last: bool = False) -> None:
        """Put a lane in a bucket's queue. It keeps its turn, unless it is new or `goes_last`."""
        changes = "bucket = excluded.bucket, priority = excluded.priority" + ", turn = excluded.turn" * goes_last
        query = f"INSERT INTO lanes VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET {changes}"
        self._db.execute(query, (id, bucket, priority, self.next_number()))

    def delete_lane(self, id: str) -> None:
        self._db.execute("DELETE FROM lanes WHERE id = ?", (id,))


def _buckets_named(name: str) -> tuple[str, str]:
    return bucket_id(name), f"{name}\n"
