"""A private copy of a file. A batch reads its input several times, hours apart, and must see the same rows."""

import io
import json
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from jalon.specs.text import InvalidFile


class Snapshot:
    """Kept in a temporary file without a name, so a killed process leaves nothing behind."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as file:
            file.writelines(chunks)
            self.size_bytes = file.tell()
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def read_at(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Cursor(self), 1 << 16)


def spool(values: Iterable[Any]) -> Callable[[], Iterator[Any]]:
    """Go through JSON values once, and give a function that reads them again from the disk."""
    snapshot = Snapshot(msgspec.json.encode(value) + b"\n" for value in values)

    def read_again() -> Iterator[Any]:
        with snapshot.open() as stream:
            yield from map(msgspec.json.decode, stream)

    return read_again


class _Cursor(io.RawIOBase):
    """A position of its own, so that passes over one snapshot can overlap."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._snapshot.size_bytes)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._snapshot.read_at(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


class TextFile:
    def __init__(self, path: Path, snapshot: Snapshot, encoding: str | None) -> None:
        self.path = path
        self.snapshot = snapshot
        self._encoding = encoding or json.detect_encoding(snapshot.read_at(0, 4)).upper().removesuffix("-SIG")

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        """Its text, with any byte-order mark dropped and `\\n` for every line end."""
        try:
            stream = io.TextIOWrapper(self.snapshot.open(), self._encoding)
        except LookupError:
            raise InvalidFile(
                f"{self.path} can't be read as {self._encoding!r}, which is not a text encoding. "
                "Give --encoding one such as utf-8, cp1252 or utf-16."
            ) from None
        try:
            with stream:
                start = stream.read(1000)
                if "\0" in start.partition("\n")[0]:
                    raise UnicodeError
                stream.seek(0)
                if start.startswith("\ufeff"):
                    stream.read(1)
                yield stream
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f" near {error.object[max(error.start - 15, 0) : error.end + 15]!r}"
            raise InvalidFile(
                f"{self.path} is not {self._encoding} text{near}. Save it as UTF-8, "
                "or name its encoding, as in --encoding cp1252 or --encoding utf-16."
            ) from None
