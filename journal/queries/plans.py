"""The input rows of a batch's latest pass. They are kept in the journal so that any machine can continue the pass."""

import functools
from typing import IO, Final

from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store

_PIECE_BYTES: Final = 2**20


def save(store: Store, batch: str, pass_id: str, file: IO[bytes]) -> None:
    """Store a pass's rows, replacing those of any earlier pass over the batch."""
    store.db.execute("DELETE FROM plans WHERE batch = ?", (batch,))
    file.seek(0)
    for number, piece in enumerate(iter(functools.partial(file.read, _PIECE_BYTES), b"")):
        store.db.execute("INSERT INTO plans VALUES (?, ?, ?, ?)", (batch, number, pass_id, piece))


def load(reader: Reader, batch: str, file: IO[bytes]) -> None:
    """Write the batch's stored rows to `file`, which is left empty if there are none."""
    file.seek(0)
    file.truncate()
    query, number = "SELECT data FROM plans WHERE batch = ? AND number = ?", 0
    while piece := reader.db.execute(query, (batch, number)).fetchone():
        file.write(piece[0])
        number += 1
    file.seek(0)


def discard(store: Store, pass_id: str) -> None:
    store.db.execute("DELETE FROM plans WHERE pass_id = ?", (pass_id,))
