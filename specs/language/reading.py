"""The bytes of a source or of a compiled program, and what a file that is to be replaced holds."""

import codecs
import os
import stat
from pathlib import Path
from typing import Final

import msgspec

from jalon.specs.text import InvalidFile

MAX_COMPILED_BYTES: Final = 128 * 2**20


class _Versioned(msgspec.Struct):
    version: str


class Unreadable(InvalidFile):
    pass


def read_bytes(path: Path, most: int) -> bytes:
    """No more than the first `most`. A pipe is refused, since opening it could wait for ever."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Unreadable(f"{path} is not a file. Give the path of a .tb source or of its compiled form.")
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise Unreadable(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None


def may_replace(path: Path, format: str) -> bool:
    """Whether it is missing, empty, or JSON that we wrote in some version of this format."""
    if not os.path.isfile(path) or not (data := read_bytes(path, MAX_COMPILED_BYTES)):
        return True
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Versioned).version.startswith(f"{format}-")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
