"""Finding where a hash chain breaks, and working out from the nearby hashes what was done to it."""

from collections.abc import Sequence
from typing import Any, Final, Literal

from msgspec import Struct

from jalon.journal.format.chain import Chain

Kind = Literal[
    "edited", "missing", "reordered", "inserted", "cut", "illegal", "index", "schema", "head", "plain", "key"
]

_WORDS: Final[dict[Kind, str]] = {
    "edited": "was edited: it doesn't match its hash",
    "missing": "is missing",
    "reordered": "is out of order: it has changed places with a later one",
    "inserted": "was inserted: it is no part of the chain",
}


class Finding(Struct, frozen=True):
    """A reason why verification failed. Every kind means damage, except `key`, which means it couldn't be checked."""

    kind: Kind
    message: str
    run: str | None = None
    seq: int | None = None
    file: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.__struct_fields__}


class StoredEntry(Struct, gc=False):
    """An entry as it was found in storage, before anything in it has been verified."""

    seq: int
    body: bytes
    hash: bytes


class ChainEnd(Struct, frozen=True):
    """Where a chain should end, according to something outside it: the index, or a bundle's manifest."""

    seq: int
    head: bytes
    key_id: str


def find_break(chain: Chain, run_id: str, entries: Sequence[StoredEntry], end: ChainEnd | None) -> Finding | None:
    links = [chain.first_link(run_id)]
    for seq, entry in enumerate(entries, 1):
        if chain.next_link(links[-1], entry.body) != entry.hash:
            kind, place = _diagnose(chain, links, entries, end)
            return Finding(kind, f"Entry {place} of run {run_id} {_WORDS[kind]}.", run_id, place)
        if entry.seq != seq:
            return Finding("edited", f"Entry {seq} of run {run_id} was renumbered as {entry.seq!r}.", run_id, seq)
        links.append(entry.hash)
    if end and end.seq > len(entries) and end.head != links[-1]:
        message = f"Run {run_id} is cut off: it had {end.seq} entries, and those after {len(entries)} are missing."
        return Finding("cut", message, run_id, len(entries) + 1)
    return None


def _diagnose(
    chain: Chain, links: list[bytes], entries: Sequence[StoredEntry], end: ChainEnd | None
) -> tuple[Kind, int]:
    """Classify a break. `links` are the valid hashes, from the start of the chain up to the first bad entry."""
    seq = len(links)
    odd, later = entries[seq - 1], entries[seq:]
    if seq > 1 and chain.next_link(links[-2], odd.body) == odd.hash != links[-1]:
        # The previous entry was forged with a valid hash, and this one still follows its true predecessor.
        return "inserted", seq - 1
    for other in later:
        link = chain.next_link(links[-1], other.body)
        if link == other.hash:
            is_copy = sum(entry.hash == odd.hash for entry in entries) > 1
            belongs = not is_copy and any(chain.next_link(entry.hash, odd.body) == odd.hash for entry in later)
            return "reordered" if belongs else "inserted", seq
        if link == odd.hash:
            return "reordered", seq
    if end and end.head == links[-1]:
        return "inserted", seq
    if odd.seq != seq or (end and end.seq > len(entries) and end.head == entries[-1].hash):
        return "missing", seq
    return "edited", seq
