"""The right to append to one run, and the entries that are queued under it."""

import math
import time
from typing import Final

from msgspec import Struct

from jalon.journal.format.chain import Chain
from jalon.journal.format.entries import Entry, HistorySummed, encode_entry

# Linux's monotonic clock stands still while the machine is suspended, and a lease runs on meanwhile.
_UPTIME: Final = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    return time.clock_gettime(_UPTIME)


class ChainedEntry(Struct, gc=False):
    seq: int
    body: bytes
    hash: bytes
    entry: Entry
    # The inbox message that it came from, which the same commit removes.
    message_number: int | None = None


class Lease:
    """The right to append to one run for as long as it has this epoch, and the entries not yet committed."""

    def __init__(self, run_id: str, epoch: int, seq: int, head: bytes, chain: Chain) -> None:
        self._chain = chain
        self.run_id = run_id
        self.epoch = epoch
        self.seq = seq
        self.head = head
        self.owner: str | None = None
        # The `uptime` before which no other process can have taken the run.
        self.valid_until = math.inf
        # The size of the entries since the run's last summary.
        self.bytes_since_summary = 0
        # Whether a child workflow has asked a limiter for a permit under this lease.
        self.has_limited_child = False
        self._links: list[ChainedEntry] = []

    @property
    def may_have_lapsed(self) -> bool:
        return self.valid_until <= uptime()

    def add(self, entry: Entry, message_number: int | None = None) -> None:
        body = encode_entry(entry)
        self.seq += 1
        self.bytes_since_summary = 0 if type(entry) is HistorySummed else self.bytes_since_summary + len(body)
        self.head = self._chain.next_link(self.head, body)
        self._links.append(ChainedEntry(self.seq, body, self.head, entry, message_number))

    def take(self) -> "Append":
        append, self._links = Append(self, self._links), []
        return append


class Append(Struct, gc=False):
    """The entries that one commit adds to one run."""

    lease: Lease
    links: list[ChainedEntry]

    def head_move(self) -> tuple[int, bytearray, int, str, int, int]:
        """The parameters of `MOVE_HEAD`. SQLite's driver binds a bytearray faster than it does bytes."""
        lease, last = self.lease, self.links[-1]
        return last.seq, bytearray(last.hash), last.entry.at, lease.run_id, lease.epoch, self.links[0].seq - 1
