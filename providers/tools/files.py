"""Opening and replacing files without hanging on one or leaving half of one."""

import hashlib
import os
import stat
import threading
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from jalon.common.files import PRIVATE, open_draft, put_in_place
from jalon.providers.tools.workspace import ToolFailure

SAMPLE_BYTES = 8192

# Agents run side by side in threads: without this, one's write could land inside another's edit.
WRITING = threading.Lock()


def open_regular(path: Path) -> BufferedReader:
    """Open for reading. A pipe or a device is refused unopened, since opening one can block or act."""
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolFailure(f"{path} is a folder. List it with Glob, and name a file.")
    if not stat.S_ISREG(mode):
        raise ToolFailure(f"{path} is a pipe, a socket or a device. Name a regular file.")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def open_text(path: Path) -> BinaryIO:
    file = open_regular(path)
    if b"\0" in (file.read(SAMPLE_BYTES) or b""):
        file.close()
        raise ToolFailure(f"{path} is binary, or text in UTF-16. Inspect or convert it with a command.")
    file.seek(0)
    return file


def uses_crlf(data: bytes) -> bool:
    return 2 * data.count(b"\r\n") > data.count(b"\n")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: Path) -> str:
    """Empty if there is none."""
    try:
        with open_regular(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return ""


def replace_file(path: Path, data: bytes) -> None:
    """Give a file, or a link's target, this content at once and durably. Its mode and owner stay."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        previous = target.stat()
    except FileNotFoundError:
        previous = None
    # Renaming over a file takes no permission on it.
    if previous and not os.access(target, os.W_OK):
        raise ToolFailure(f"{path} is read-only. Make it writable first, if it is meant to change.")
    # Named by what it holds, so that the attempt after a crash clears away the one before.
    label = digest(os.fsencode(target.name) + data)[:16]
    with open_draft(target, PRIVATE if previous else 0o666, label) as draft:
        draft.write(data)
        # Before the mode is set, since a later write would clear its set-user-ID bit.
        draft.flush()
        if previous:
            with suppress(PermissionError):
                os.fchown(draft.fileno(), previous.st_uid, previous.st_gid)
            os.fchmod(draft.fileno(), stat.S_IMODE(previous.st_mode))
        put_in_place(draft, target)
