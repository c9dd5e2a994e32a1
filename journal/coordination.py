"""How processes share a journal's work. On one machine they simply poll, and race to claim what is ready."""

from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple

from jalon.journal.rows import RunRow

# `work` means that a run may be ready, and `letters` that an inbox has a message. Both name NOTIFY channels,
# which workers of earlier releases use too.
Topic = Literal["work", "letters"]

# An offer stays open long enough for a worker to start a process for the project.
OFFER_SECONDS: Final = 3.0


class Offer(NamedTuple):
    """Permission for any worker to run one row of a batch, at least `gap_us` after the previous row started."""

    batch: str
    purpose: str
    gap_us: int


class Coordinator:
    """The defaults suit a single machine. Methods that write must be called while `writing`."""

    # Whether processes may be on other machines, where an unresponsive one can't be told from a dead one.
    is_distributed = False
    # How long a listener may rely on notifications before it polls anyway.
    poll_seconds = 0.0

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        """Call `callback` on another thread at each notification. Notifications are hints, and may be lost."""

    def announce_work(self) -> None: ...

    def announce_message(self, owner: str) -> None: ...

    def set_inbox_watermark(self, run_id: str, now: int) -> None:
        """Record that the inbox was read up to `now`, so that a slower clock can't date a later answer before that."""

    def inbox_watermark(self, run_ids: Sequence[str]) -> int:
        """Lock these runs, and return the earliest timestamp that an answer to them may have."""
        return 0

    def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        """Reserve up to `most` of these runs, skipping those that another worker is about to claim."""
        return list(rows[:most])

    def count_workers(self) -> int:
        """Count the workers that accept offers."""
        return 0

    def offer(self, run_id: str, offer: Offer) -> None: ...

    def offered_ids(self) -> list[str]:
        return []

    def take_offer(self, run_id: str) -> Offer | None:
        """Remove and return a run's offer. If several workers try, only one gets it."""
        return None

    def withdraw_offers(self, batch: str) -> None: ...

    def book_start(self, offer: Offer) -> int:
        """Reserve the batch's next start time under its rate limit, and return the microseconds until then."""
        return 0
