"""The hash chain: each link is SHA-256, or its HMAC, over the link before it and the entry's stored JSON."""

import functools
import hmac
import os
from collections.abc import Iterable
from hashlib import sha256
from typing import Final

from jalon.journal.errors import KeyNeeded

KEY_VARIABLE: Final = "JALON_AUDIT_KEY"


class Chain:
    """Computes the hashes. `key_id` identifies the key without revealing it, so a wrong key isn't taken for damage."""

    def __init__(self, key: bytes = b"") -> None:
        self._key = key
        self.key_id = hmac.digest(key, b"jalon key id", "sha256")[:8].hex() if key else ""

    def first_link(self, run_id: str) -> bytes:
        """Start the chain from the run's id, so that one run's entries can't be passed off as another's."""
        return self.next_link(b"", run_id.encode())

    def next_link(self, head: bytes, body: bytes) -> bytes:
        return hmac.digest(self._key, head + body, "sha256") if self._key else sha256(head + body).digest()

    def seal(self, purpose: str, data: bytes) -> bytes:
        """Hash something other than an entry. No id contains a NUL, so the result can't be mistaken for a link."""
        return self.next_link(self.first_link(f"\0{purpose}"), data)

    def first_break(self, link: bytes, rows: Iterable[tuple[bytes, bytes]], head: bytes) -> int | None:
        """Check the (body, hash) rows that follow `link`. Return the place, from 1, of the first bad or missing one."""
        count = 0
        for count, (body, stored) in enumerate(rows, 1):
            link = self.next_link(link, body)
            if link != stored:
                return count
        return None if link == head else count + 1


_chain_with: Final = functools.lru_cache(maxsize=4)(Chain)


def chain_for_new_runs() -> Chain:
    return _chain_with(os.fsencode(os.environ.get(KEY_VARIABLE, "")))


def chain_of(run_id: str, key_id: str) -> Chain:
    """Return the chain, keyed or plain, that a run began with. Raises KeyNeeded if this process lacks its key."""
    chain = chain_for_new_runs() if key_id else _chain_with(b"")
    if chain.key_id != key_id:
        raise KeyNeeded(ask_for_key(f"Run {run_id}", key_id))
    return chain


def ask_for_key(what: str, key_id: str) -> str:
    present = chain_for_new_runs().key_id
    problem = f"holds another key (id {present})" if present else "is not set"
    return f"{what} is keyed, and {KEY_VARIABLE} {problem}. Set it to the key whose id is {key_id}."
