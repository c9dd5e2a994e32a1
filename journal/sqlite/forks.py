"""Making `fork` wait until no thread is using a journal's connection.

SQLite remembers which locks its process holds. A child that was forked during a transaction believes for ever that the
lock is taken, so its own connections to that file would wait for a writer that doesn't exist. A child that was forked
during any other call into SQLite may inherit a mutex that nobody will release.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from jalon.journal.errors import JournalError

_PATIENCE_SECONDS: Final = 1.0
_PAUSE_SECONDS: Final = 0.0002

# The connections that are in use. No lock guards these, since an interrupt could leave one held.
_busy: dict[object, Path] = {}
# The threads that are about to fork, each with the journals whose transactions didn't end in time.
_forking: dict[int, set[Path]] = {}
_unusable: set[Path] = set()


def begin(connection: object, journal: Path) -> None:
    _busy[connection] = journal
    while _forking:
        end(connection)
        time.sleep(_PAUSE_SECONDS)
        _busy[connection] = journal


def end(connection: object) -> None:
    _busy.pop(connection, None)


@contextmanager
def held_off(connection: object, journal: Path) -> Iterator[None]:
    try:
        begin(connection, journal)
        yield
    finally:
        end(connection)


@contextmanager
def allowed(connection: object) -> Iterator[None]:
    """Around a wait for another process, during which SQLite isn't called."""
    journal = _busy.pop(connection, None)
    yield
    if journal:
        begin(connection, journal)


def require_usable(journal: Path) -> None:
    if journal in _unusable:
        raise JournalError(
            f"This process was forked during a long transaction on {journal}, so it can't open that journal. "
            'Start it with multiprocessing.get_context("spawn") instead.'
        )


def _before_fork() -> None:
    still_busy = _forking[threading.get_ident()] = set()
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while _busy:
        if time.monotonic() > give_up_at:
            return still_busy.update(_busy.copy().values())
        time.sleep(_PAUSE_SECONDS)
    return None


def _after_in_parent() -> None:
    _forking.pop(threading.get_ident(), None)


def _after_in_child() -> None:
    _unusable.update(_forking.get(threading.get_ident(), ()))
    _busy.clear()
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_in_parent, after_in_child=_after_in_child)
