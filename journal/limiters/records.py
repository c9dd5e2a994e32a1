"""The rows of the limiters' tables. They are not entries, and no run's history depends on them.

A *bucket* is one key of one limiter, and counts its permits. A *ticket* is the wish of one attempt or one workflow for
a permit from each of some buckets. A *lane* is the queue of the tickets that need the same buckets. An *expiry* is the
time at which a start leaves its bucket's rate window, or a pause ends.
"""

from collections.abc import Iterable
from typing import Final, Literal

from msgspec import Struct

from jalon.common.rates import describe_rate
from jalon.common.times import SECOND

# How long a permit is kept for a parked run, before others may have it.
GRANT_US: Final = 5 * SECOND
# Starts the names of the limiters that keep a batch's `--concurrency` and `--rate`.
BATCH_PREFIX: Final = "batch:"

# What a ticket is for: an attempt of a step, a child workflow, or a run's own workflow.
Kind = Literal["step", "child", "run"]
# `held`: it has its permits. `granted`: they are kept for it while its parked run is resumed. `missed`: its run is
# ready, and no process has resumed it. `aside`: it is passed over, since a run of the same origin was missed.
TicketState = Literal["waiting", "held", "granted", "missed", "aside"]


class Settings(Struct, frozen=True):
    """At most `concurrency` at once, and `rate` begun in any `period_us`, for each key. 0 means no bound."""

    name: str
    concurrency: int = 0
    rate: int = 0
    period_us: int = 0
    keyed_by: str = ""

    def describe(self) -> str:
        rate = describe_rate(self.rate, self.period_us) if self.rate else ""
        bounds = " and ".join(filter(None, (rate, f"{self.concurrency:,} at once" if self.concurrency else "")))
        return f"{bounds} by {self.keyed_by}" if self.keyed_by else bounds


class Bucket(Struct, gc=False):
    """`started` counts the starts in the rate's window, and the permits whose start has yet to be reported."""

    id: str
    held: int = 0
    started: int = 0
    pauses: int = 0

    def has_room(self, settings: Settings) -> bool:
        return not (self.pauses or 0 < settings.concurrency <= self.held or 0 < settings.rate <= self.started)


class Ticket(Struct, gc=False):
    """`place` is a machine's path, followed for a step by its position. Tickets of one priority go by `number`."""

    run_id: str
    place: str
    lane: str
    priority: int
    number: int = 0
    state: TicketState = "waiting"
    # The process that has it in memory, and that process's own number for it.
    owner: str | None = None
    serial: int = 0
    # For a parked one that may be passed over: the batch or the code that its run needs.
    origin: str | None = None
    # When to see whether its parked run has been resumed.
    check_at: int | None = None
    has_begun: int = 0

    @property
    def has_permits(self) -> bool:
        return self.state in ("held", "granted")


def bucket_id(name: str, key: str = "") -> str:
    return f"{name}\t{key}"


def name_of(bucket: str) -> str:
    return bucket.partition("\t")[0]


def key_of(bucket: str) -> str:
    return bucket.partition("\t")[2]


def lane_id(kind: Kind, buckets: Iterable[str]) -> str:
    return "\n".join([kind, *sorted(buckets)])


def buckets_of(lane: str) -> list[str]:
    return lane.split("\n")[1:]


def is_of_step(lane: str) -> bool:
    return lane.startswith("step\n")
