"""Tracking how long a connection has been waiting for its server, and whether it should keep waiting."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from jalon.journal.backend import STALL_SECONDS
from jalon.journal.location import Location
from jalon.journal.postgres.errors import Dropped

TICK_SECONDS: Final = 0.1


class Warnings:
    """Logs one warning for an outage, however many of a journal's connections are affected."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._affected: set[Outage] = set()
        self._lock = threading.Lock()

    def add(self, outage: "Outage", why: str) -> None:
        with self._lock:
            is_first = not self._affected
            self._affected.add(outage)
        if is_first:
            logging.getLogger("jalon").warning("Waiting for the journal %s: %s.", self._location, why)

    def discard(self, outage: "Outage") -> None:
        with self._lock:
            self._affected.discard(outage)


class Outage:
    """Counts the time that one piece of work has lost to an outage. Time that the server spends on it doesn't count."""

    def __init__(self, fails_fast: Callable[[], bool], warnings: Warnings | None = None) -> None:
        self.lost_seconds = 0.0
        self._fails_fast = fails_fast
        self._warnings = warnings
        self.is_stalled = False

    def check(self, why: str, more_seconds: float = 0.0) -> None:
        """Call this regularly during a wait, with its length so far. Raises Dropped if the wait must end."""
        if self.lost_seconds + more_seconds < STALL_SECONDS and not self.is_stalled:
            return
        if self._fails_fast():
            raise Dropped(f"{why}, and the wait was cut short")
        if not self.is_stalled:
            self.is_stalled = True
            if self._warnings:
                self._warnings.add(self, why)

    @contextmanager
    def waiting(self, why: str) -> Iterator[Callable[[], None]]:
        """Yield a function to call regularly during a wait. The time counts as lost if the wait ends in an error."""
        began = time.monotonic()
        try:
            yield lambda: self.check(why, time.monotonic() - began)
        except Exception:
            self.lost_seconds += time.monotonic() - began
            raise

    def pause(self, why: str, seconds: float) -> None:
        self.check(why)
        while seconds > 0:
            time.sleep(delay := min(seconds, TICK_SECONDS))
            seconds -= delay
            self.lost_seconds += delay
            self.check(why)

    def note_progress(self) -> None:
        self.is_stalled = False

    def end(self, *, is_over: bool) -> None:
        """Reset the count. If the outage isn't over, the work gave up, and the next work won't warn of it again."""
        self.note_progress()
        self.lost_seconds = 0.0
        if is_over and self._warnings:
            self._warnings.discard(self)
