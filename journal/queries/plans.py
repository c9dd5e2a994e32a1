"""The rows that a batch's latest pass works from, kept in the journal so that any machine can go on with it."""

import functools
from typing import IO, TYPE_CHECKING, Final

if TYPE_CHECKING:
    from jalon.journal.store.reader import Reader
    from jalon.journal.store.store import Store

_PIECE_BYTES: Final = 2**20


def save(store: "Store", batch: str, pass_id: str, file: IO[bytes]) -> None:
    """In place of any earlier pass's."""
    store.db.execute("DELETE FROM plans WHERE batch = ?", (batch,))
    file.seek(0)
    for number, piece in enumerate(iter(functools.partial(file.read, _PIECE_BYTES), b"")):
        store.db.execute("INSERT INTO plans VALUES (?, ?, ?, ?)", (batch, number, pass_id, piece))


def load(reader: "Reader", batch: str, file: IO[bytes]) -> None:
    """The file is left empty if the batch has none."""
    file.seek(0)
    file.truncate()
    query, number = "SELECT data FROM plans WHERE batch = ? AND number = ?", 0
    while piece := reader.db.execute(query, (batch, number)).fetchone():
        file.write(piece[0])
        number += 1
    file.seek(0)


def discard(store: "Store", pass_id: str) -> None:
    store.db.execute("DELETE FROM plans WHERE pass_id = ?", (pass_id,))
