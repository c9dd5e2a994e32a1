"""A file's rows as a pass found them, kept beside the journal so that no later edit reaches that pass."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Final, Self

import msgspec

from jalon.statemachine.core.errors import Refused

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


def _place(journal: Path, batch: str) -> Path:
    return Path(f"{journal}.batches") / f"{batch}.jsonl"


class Draft:
    """A plan being written. It becomes its batch's only when its pass is recorded."""

    def __init__(self, journal: Path, batch: str) -> None:
        self._place = _place(journal, batch)
        self._place.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor, self._path = tempfile.mkstemp(dir=self._place.parent, prefix=".draft-")
        self._file = os.fdopen(descriptor, "wb")

    def add(self, line: Heading | Item) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def adopt(self) -> None:
        os.replace(self._path, self._place)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        Path(self._path).unlink(missing_ok=True)


class Plan:
    """Read from its file each time, so that memory doesn't grow with the rows' size."""

    def __init__(self, journal: Path, batch: str, pass_id: str) -> None:
        self._place = _place(journal, batch)
        try:
            self._file: IO[bytes] = self._place.open("rb")
        except FileNotFoundError:
            raise Refused(f"This pass's rows were in {self._place}, which is gone. Run `jalon batch` again.") from None
        self.heading = msgspec.json.decode(self._file.readline(), type=Heading)
        self._start = self._file.tell()
        if self.heading.pass_id != pass_id:
            self.close()
            raise Refused(f"A later pass has taken over. Resume that one: {self.heading.pass_id}")

    def __iter__(self) -> Iterator[Item]:
        """One reader at a time."""
        self._file.seek(self._start)
        return map(_decode_item, self._file)

    def close(self) -> None:
        self._file.close()


def discard(journal: Path, batch: str) -> None:
    _place(journal, batch).unlink(missing_ok=True)
