"""Named tokens for the dashboard and the HTTP API."""

import hmac
import secrets
from collections.abc import Sequence
from hashlib import sha256
from typing import Final

from jalon.common.accounts import system_user
from jalon.journal.queries import tokens
from jalon.journal.queries.tokens import Token
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput, Refused

_MOST_CHARACTERS: Final = 200
# So that a scanner for leaked secrets can know one.
_PREFIX: Final = "jalon_"


def session_of(secret: str) -> str:
    """What a cookie holds, so that a browser's files never have the token itself."""
    return hmac.new(secret.encode(errors="replace"), b"session", "sha256").hexdigest()


def _hash_of(session: str) -> str:
    """A token is random and long, so its hash needs no salt. The hash gives neither the token nor its cookie."""
    return sha256(session.encode(errors="replace")).hexdigest()


def _read(what: str, given: str) -> str:
    text = given.strip()
    if not (text.isprintable() and 0 < len(text) <= _MOST_CHARACTERS):
        raise InvalidInput(f"A {what} is 1 to {_MOST_CHARACTERS} printable characters, not {given!r:.80}.")
    return text


class Tokens:
    """Names that differ only in case are one name, as they are for `distinct_from`."""

    def __init__(self, host: Host) -> None:
        self._host = host

    async def add(self, name: str, roles: Sequence[str], *, is_read_only: bool) -> str:
        """Return the new token, which is not kept."""
        name, roles = _read("name", name), tuple(dict.fromkeys(_read("role", role) for role in roles))
        if any("," in role for role in roles):
            raise InvalidInput("A role has no comma in it. For several, give --role once for each.")
        if is_read_only and roles:
            raise InvalidInput("A read-only token answers nothing, so it has no use for a role. Give one or the other.")
        secret = _PREFIX + secrets.token_urlsafe(32)
        token, hash = Token(name, roles, is_read_only, self._host.now(), system_user()), _hash_of(session_of(secret))
        if not await self._host.transact(lambda store: tokens.add(store, name.casefold(), hash, token)):
            raise Refused(f"{name} has a token already. To replace it, remove it first with `jalon token remove`.")
        return secret

    async def remove(self, name: str) -> None:
        key = _read("name", name).casefold()
        if not await self._host.transact(lambda store: tokens.remove(store, key)):
            raise Refused(f"There is no token for {name}. List them with: jalon token list")

    async def list(self) -> list[Token]:
        return await self._host.read(tokens.every)

    async def find(self, session: str) -> Token | None:
        """Read from the journal each time, so that a removal holds at once in every server."""
        return await self._host.read(lambda reader: tokens.find(reader, _hash_of(session)))
