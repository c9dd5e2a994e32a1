"""What a store takes and gives, whatever database is behind it."""

import math
import time
from typing import Final

from msgspec import Struct

from jalon.journal.chain import Chain, chain_of
from jalon.journal.entries import (
    Entry,
    HistorySummed,
    Message,
    Reason,
    RequestAnswered,
    RequestOpened,
    State,
    encode_entry,
)

# Linux's monotonic clock stands still while the machine is suspended, and a lease runs on meanwhile.
_UPTIME: Final = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    return time.clock_gettime(_UPTIME)


class RunRow(Struct, gc=False):
    """A run as the index has it. `state` is that of its root machine."""

    id: str
    name: str | None
    workflow: str
    state: State
    reason: Reason | None
    error: str | None
    final: bool
    created_at: int
    updated_at: int
    wake_at: int | None
    seq: int
    head: bytes
    owner: str | None
    epoch: int
    key_id: str
    open_requests: int
    is_owned: bool = False

    def lease(self, epoch: int) -> "Lease":
        return Lease(self.id, epoch, self.seq, self.head, chain_of(self.id, self.key_id))


class RequestRow(Struct):
    run_id: str
    opened: RequestOpened
    state: str
    answer: RequestAnswered | None


class Letter(Struct):
    """A message in the inbox, with the epoch of its run when it was read."""

    number: int
    run_id: str
    epoch: int
    message: Message


class Snapshot(Struct):
    """A run at one instant. Unless it `is_whole`, the entries between its first and its last summary are left out."""

    row: RunRow
    entries: list[Entry]
    letters: list[Letter]
    is_whole: bool = True
    unsummed_bytes: int = 0
    # False if the key to its chain was missing.
    is_checked: bool = True


class Link(Struct, gc=False):
    seq: int
    body: bytes
    hash: bytes
    entry: Entry


class Lease:
    """The right to append to one run while its epoch stands, and the entries not yet committed."""

    def __init__(self, run_id: str, epoch: int, seq: int, head: bytes, chain: Chain) -> None:
        self._chain = chain
        self.run_id = run_id
        self.epoch = epoch
        self.seq = seq
        self.head = head
        self.owner: str | None = None
        # The `uptime` before which no other process can have taken the run.
        self.sure_until = math.inf
        # The size of the entries since the run's history was last summed up.
        self.unsummed_bytes = 0
        self._links: list[Link] = []
        self._letters: list[int] = []

    @property
    def may_have_lapsed(self) -> bool:
        return self.sure_until <= uptime()

    def add(self, entry: Entry, letter: int | None = None) -> None:
        """Chain an entry. The inbox `letter` that it came from is removed by the same commit."""
        body = encode_entry(entry)
        self.seq += 1
        self.unsummed_bytes = 0 if type(entry) is HistorySummed else self.unsummed_bytes + len(body)
        self.head = self._chain.next_link(self.head, body)
        self._links.append(Link(self.seq, body, self.head, entry))
        if letter is not None:
            self._letters.append(letter)

    def take(self) -> "Append":
        append = Append(self, self._links, self._letters)
        self._links, self._letters = [], []
        return append


class Append(Struct):
    lease: Lease
    links: list[Link]
    letters: list[int]
