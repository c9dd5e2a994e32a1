"""Replacing a file atomically, so that a crash or a power cut leaves either the old content or the new."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, Final

PRIVATE: Final = 0o600


@contextmanager
def open_draft(target: Path, mode: int = 0o666, label: str = "") -> Iterator[BinaryIO]:
    """Create a temporary file beside `target`, which is deleted afterwards unless it was `put_in_place`.

    A draft that a crash left behind is removed by the next one with the same `label`.
    """
    path = target.with_name(f".jalon-{label or secrets.token_hex(6)}.tmp")
    path.unlink(missing_ok=True)
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as draft:
            yield draft
    finally:
        with suppress(OSError):
            path.unlink()


def put_in_place(draft: IO[Any], target: Path) -> None:
    draft.flush()
    os.fsync(draft.fileno())
    os.replace(draft.name, target)
    # Some file systems refuse to sync a folder. The file has changed by now, so that must not look like a failure.
    with suppress(OSError):
        sync(target.parent)


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file, or the target of a link, with one that only this user may read."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "It is not a regular file")
    with open_draft(target, PRIVATE) as draft:
        draft.write(content)
        put_in_place(draft, target)


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
