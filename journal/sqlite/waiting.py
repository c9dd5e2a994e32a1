"""Waiting for another writer, which may be suspended in the middle of its commit."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from jalon.journal.backend import STALL_SECONDS, Database
from jalon.journal.errors import JournalError

_FIRST_PAUSE_SECONDS: Final = 0.00005
# This is shorter than the pause that maintenance makes between its transactions, so that a writer gets its turn.
_LONGEST_PAUSE_SECONDS: Final = 0.001
_STALLED_PAUSE_SECONDS: Final = 0.02


def wait_to_write(journal: Path, take: Callable[[], bool], db: Database | None = None) -> None:
    """Poll `take` until it succeeds. A blocking lock could neither report what it waits for nor be given up."""
    pause, report_at = _FIRST_PAUSE_SECONDS, None
    while not take():
        report_at = report_at or time.monotonic() + STALL_SECONDS
        if db and db.is_stalled and db.fails_fast:
            raise JournalError(f"Gave up waiting to write to the journal {journal}. {_describe_holder(journal)}")
        if pause < _STALLED_PAUSE_SECONDS and time.monotonic() > report_at:
            logging.getLogger("jalon").warning("Waiting to write to %s. %s", journal, _describe_holder(journal))
            pause = _STALLED_PAUSE_SECONDS
            if db:
                db.is_stalled = True
        time.sleep(pause)
        pause = max(pause, min(pause * 2, _LONGEST_PAUSE_SECONDS))
    if db:
        db.is_stalled = False


def _describe_holder(journal: Path) -> str:
    # Look at SQLite's own lock first, since whoever holds ours may only be waiting for that one.
    for file in (f"{journal}-shm", f"{journal}.locks/write"):
        with suppress(OSError):
            for pid in _writers_of(file):
                name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(") ")
                if rest.startswith(("T", "t")):
                    return f"Process {pid} ({name}) holds its lock, and is suspended. Resume it with: kill -CONT {pid}"
                return f"Process {pid} ({name}) holds its lock. Let it finish its transaction, or end it."
    return "Another process holds its lock. Look for one that is suspended, or in a long transaction."


def _writers_of(file: str) -> list[str]:
    """List the ids of the processes that have an exclusive lock on a file. This works only on Linux."""
    inode = f":{os.stat(file).st_ino}"
    locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
    return [pid for _, _, _, mode, pid, place, *_ in locks if mode == "WRITE" and place.endswith(inode)]
