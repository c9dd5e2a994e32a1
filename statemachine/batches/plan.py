"""A file's rows as a pass found them, kept in the journal so that no later edit reaches that pass."""

import tempfile
from collections.abc import Iterator
from typing import Final

import msgspec

from jalon.journal.queries import plans
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.frontend import Refused

MOST_LISTED: Final = 20


class Item(msgspec.Struct, array_like=True, gc=False):
    """A row. `key` and `content` are digests; one that is invalid has none, and a `problem` instead."""

    line: int
    key: str
    content: str
    arguments: msgspec.Raw
    cells: msgspec.Raw
    problem: str = ""


class Heading(msgspec.Struct):
    """The first line of a plan. A stored format, like Item: a parked pass reads both again."""

    pass_id: str
    columns: tuple[str, ...]
    warnings: list[str]


_decode_item = msgspec.json.Decoder(Item).decode


class Plan:
    """Read from a temporary file each time, so that memory doesn't grow with the rows' size."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def load(self, reader: Reader, batch: str, pass_id: str) -> None:
        plans.load(reader, batch, self._file)
        if not (first := self._file.readline()):
            raise Refused("This pass's rows are gone, since a later pass has finished. Run `jalon batch` again.")
        self.heading = msgspec.json.decode(first, type=Heading)
        self._start = self._file.tell()
        if self.heading.pass_id != pass_id:
            raise Refused(f"A later pass has taken over. Resume that one: {self.heading.pass_id}")

    def __iter__(self) -> Iterator[Item]:
        """One reader at a time."""
        self._file.seek(self._start)
        return map(_decode_item, self._file)

    def close(self) -> None:
        self._file.close()
