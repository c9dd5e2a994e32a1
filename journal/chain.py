"""The hash chain: each link is SHA-256 over the link before it and the entry's stored JSON."""

from collections.abc import Iterable
from hashlib import sha256


def first_link(run_id: str) -> bytes:
    """The chain starts from the id, so that one run's entries can't pass for another's."""
    return sha256(run_id.encode()).digest()


def next_link(head: bytes, body: bytes) -> bytes:
    return sha256(head + body).digest()


def first_break(run_id: str, rows: Iterable[tuple[bytes, bytes]], head: bytes) -> int | None:
    """The number of the first entry that is wrong or missing, given each entry's body and hash."""
    link, seq = first_link(run_id), 0
    for seq, (body, stored) in enumerate(rows, 1):
        link = next_link(link, body)
        if link != stored:
            return seq
    return None if link == head else seq + 1
