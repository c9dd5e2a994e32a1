"""The tokens that people and programs have for the dashboard. Only their hashes are stored."""

import msgspec
from msgspec import Struct

from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store


class Token(Struct, frozen=True):
    """Its fields are a stored format. `by` is the system account that made it."""

    name: str
    roles: tuple[str, ...]
    is_read_only: bool
    at: int
    by: str


_decode = msgspec.json.Decoder(Token).decode


def add(store: Store, key: str, hash: str, token: Token) -> bool:
    """False if there is one with this `key`, which stands for its name."""
    values = (key, hash, msgspec.json.encode(token).decode())
    return bool(store.db.execute("INSERT INTO tokens VALUES (?, ?, ?) ON CONFLICT DO NOTHING", values).rowcount)


def remove(store: Store, key: str) -> bool:
    return bool(store.db.execute("DELETE FROM tokens WHERE key = ?", (key,)).rowcount)


def find(reader: Reader, hash: str) -> Token | None:
    found = reader.db.execute("SELECT body FROM tokens WHERE hash = ?", (hash,)).fetchone()
    return _decode(found[0]) if found else None


def every(reader: Reader) -> list[Token]:
    return [_decode(body) for (body,) in reader.db.execute("SELECT body FROM tokens ORDER BY key")]
