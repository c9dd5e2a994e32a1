"""How processes share a journal's work. This is the way of one machine: they poll, and race for what is ready."""

from collections.abc import Callable, Sequence
from typing import Final, Literal, NamedTuple

from jalon.journal.rows import RunRow

# `work`: a run may have become ready. `letters`: this process has mail.
Topic = Literal["work", "letters"]

# Long enough for a worker to start a process for the project.
OFFER_SECONDS: Final = 3.0


class Offer(NamedTuple):
    """Leave for any worker to run one of a batch's rows, at least `gap_us` after the row before it started."""

    batch: str
    purpose: str
    gap_us: int


class Coordinator:
    """Methods that write are called inside `writing`."""

    # Whether processes may be on other machines, where one that is silent can't be told from one that is dead.
    is_distributed = False
    # How long a listener may go without looking for itself.
    poll_seconds = 0.0

    def listen(self, topic: Topic, hear: Callable[[], None]) -> None:
        """`hear` is called on another thread. News is a hint, and may be lost."""

    def announce_work(self) -> None: ...

    def announce_message(self, owner: str) -> None: ...

    def set_inbox_watermark(self, run_id: str, now: int) -> None:
        """The owner has read its inbox up to `now`: no answer may be given an earlier time by a slower clock."""

    def inbox_watermark(self, run_ids: Sequence[str]) -> int:
        """Lock these runs, and give the earliest time that an answer to them may have."""
        return 0

    def pick(self, rows: Sequence[RunRow], most: int) -> list[RunRow]:
        """The first few of these that no other worker is about to claim. The others then leave them alone."""
        return list(rows[:most])

    def count_workers(self) -> int:
        """Those that take offers."""
        return 0

    def offer(self, run_id: str, offer: Offer) -> None: ...

    def offered_ids(self) -> list[str]:
        return []

    def take_offer(self, run_id: str) -> Offer | None:
        """Only one caller gets it."""
        return None

    def withdraw_offers(self, batch: str) -> None: ...

    def book_start(self, offer: Offer) -> int:
        """Take the batch's next turn to start a row. Gives the microseconds until then."""
        return 0
