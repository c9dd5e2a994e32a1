"""Naming and syncing the files that are made from a journal or kept beside it."""

import errno
import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final
from urllib.parse import quote

_MAX_STEM_CHARACTERS: Final = 200


def file_name(text: str, suffix: str) -> str:
    """A name for one file in one folder, whatever `text` holds. Different texts give different names."""
    stem = quote(text, safe="", errors="backslashreplace")
    if len(stem) > _MAX_STEM_CHARACTERS:
        stem = f"{stem[:_MAX_STEM_CHARACTERS]}+{sha256(stem.encode()).hexdigest()[:16]}"
    return stem + suffix


def log_file(journal: Path, run_id: str) -> Path:
    """Where a detached run's output goes."""
    return Path(f"{journal}.logs") / file_name(run_id, ".log")


def sync(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_ancestors(path: Path) -> None:
    """Put on disk the name of each folder above `path`, any of which may be new."""
    for folder in path.parents[1:]:
        # One that we may not read, or on a read-only file system, is not one that we made.
        with suppress(OSError):
            sync(folder)


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file with one that is private to its user, wholly or not at all."""
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "It is not a regular file")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as folder:
        os.replace(write_draft(folder, content), target)
    sync(target.parent)


def write_draft(folder: str, content: bytes) -> str:
    descriptor, name = tempfile.mkstemp(dir=folder)
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(descriptor)
    return name
