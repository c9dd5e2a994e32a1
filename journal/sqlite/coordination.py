"""Waking other processes on this machine, by touching a file that they watch with inotify.

A plain file works across containers that share the folder, and doesn't trip a program that copies the folder, as a
socket or a pipe would. Only Linux has inotify. Elsewhere, and when none is to be had, listeners poll.
"""

import os
import select
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from jalon.journal.backend import HEARD_AS, Coordinator, Topic
from jalon.journal.threads import start_thread

_IN_ATTRIB: Final = 4
# The watch's number, and three more fields. An event on a file has no name after them.
_EVENT: Final = struct.Struct("iIII")
_POLL_SECONDS: Final = 0.2
_QUIET_MS: Final = 1000


class SqliteCoordinator(Coordinator):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._announced: set[str] = set()
        self._listeners: dict[Topic, Callable[[], None]] = {}
        self._is_watching = self._is_closed = False

    def announce(self, topic: Topic) -> None:
        self._announced.add(topic)

    def announce_message(self, owner: str) -> None:
        self._announced.add("letters")

    def notify(self) -> None:
        """Call it after each commit."""
        while self._announced:
            name = self._announced.pop()
            # The file is missing if nobody has ever listened.
            with suppress(OSError):
                os.utime(f"{self._folder}/{name}")
            # With no inotify, this process can still wake its own listeners.
            if not self.poll_seconds:
                self._tell({name})

    def listen(self, topic: Topic, callback: Callable[[], None]) -> None:
        self._listeners[topic] = callback
        # Setting inotify up would add a tenth to a short run, so only a process that waits for work does it.
        if topic != "letters" and not self._is_watching:
            self._is_watching = start_thread("jalon-listener", self._watch)

    def close(self) -> None:
        self._is_closed = True

    def _watch(self) -> None:
        import ctypes

        libc = ctypes.CDLL(None)
        if not hasattr(libc, "inotify_init1") or (descriptor := libc.inotify_init1(os.O_CLOEXEC)) < 0:
            return
        events, files = select.poll(), dict[int, str]()
        events.register(descriptor, select.POLLIN)
        try:
            while not self._is_closed:
                if not (files and events.poll(_QUIET_MS)) and not self._is_closed:
                    # Each quiet spell renews the watches, since someone may have deleted their files.
                    before, files = (
                        files,
                        {self._add_watch(libc, descriptor, name): name for name in {*HEARD_AS.values()}},
                    )
                    self.poll_seconds = 0 if -1 in files else _POLL_SECONDS
                    self._tell({files[watch] for watch in files.keys() - before.keys()})
                elif not self._is_closed:
                    self._tell({files.get(watch, "") for watch, *_ in _EVENT.iter_unpack(os.read(descriptor, 4096))})
        finally:
            os.close(descriptor)

    def _add_watch(self, libc: Any, descriptor: int, name: str) -> int:
        file = self._folder / name
        with suppress(OSError):
            os.close(os.open(file, os.O_RDONLY | os.O_CREAT, 0o600))
        return int(libc.inotify_add_watch(descriptor, bytes(file), _IN_ATTRIB))

    def _tell(self, names: set[str]) -> None:
        for topic, callback in self._listeners.copy().items():
            if HEARD_AS[topic] in names:
                callback()
