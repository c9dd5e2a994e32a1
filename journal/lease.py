"""The right to append to one run, and the entries that are queued under it."""

import math
import time
from typing import Final

from msgspec import Struct

from jalon.journal.format.chain import Chain
from jalon.journal.format.entries import (
    Entry,
    HistorySummed,
    encode_entry,
)

# Linux's monotonic clock stands still while the machine is suspended, and a lease runs on meanwhile.
_UPTIME: Final = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    return time.clock_gettime(_UPTIME)


class ChainedEntry(Struct, gc=False):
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
        self.valid_until = math.inf
        # The size of the entries since the run's history was last summed up.
        self.bytes_since_summary = 0
        self._links: list[ChainedEntry] = []
        self._inbox: list[int] = []

    @property
    def may_have_lapsed(self) -> bool:
        return self.valid_until <= uptime()

    def add(self, entry: Entry, item: int | None = None) -> None:
        """Chain an entry. The inbox `letter` that it came from is removed by the same commit."""
        body = encode_entry(entry)
        self.seq += 1
        self.bytes_since_summary = 0 if type(entry) is HistorySummed else self.bytes_since_summary + len(body)
        self.head = self._chain.next_link(self.head, body)
        self._links.append(ChainedEntry(self.seq, body, self.head, entry))
        if item is not None:
            self._inbox.append(item)

    def take(self) -> "Append":
        append = Append(self, self._links, self._inbox)
        self._links, self._inbox = [], []
        return append


class Append(Struct):
    lease: Lease
    links: list[ChainedEntry]
    inbox: list[int]
