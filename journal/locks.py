"""File locks beside a journal: one that serialises writers, and one per live owner.

The kernel drops a lock with its process, so a dead owner is seen at once and a slow one never looks dead.
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

_OWNERS: "WeakSet[Locks]" = WeakSet()


def _disown_in_child() -> None:
    """Or a pool's orphaned workers would keep a dead owner's runs for ever."""
    for locks in _OWNERS:
        locks.disown()


os.register_at_fork(after_in_child=_disown_in_child)


class Locks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._write_path = str(folder / "write")
        self._held: dict[str, int] = {}

    def _create(self, path: str) -> int:
        try:
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    @contextmanager
    def writing(self, *, wait: bool = True) -> Iterator[None]:
        """Held through each commit: SQLite before 3.51.3 can corrupt a WAL reset during another's write.

        Opened anew each time, so that a process forked by a step doesn't inherit it.
        """
        descriptor = self._create(self._write_path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def take_owner(self) -> str:
        """A new owner's name, alive until `close`. Call it while `writing`, since it sweeps the dead."""
        for path in self._folder.glob("owner-*"):
            if not self.is_alive(path.name):
                path.unlink(missing_ok=True)
        owner = f"owner-{os.getpid()}-{secrets.token_hex(8)}"
        self._held[owner] = self._create(str(self._folder / owner))
        fcntl.flock(self._held[owner], fcntl.LOCK_EX)
        _OWNERS.add(self)
        return owner

    def is_alive(self, owner: str | None) -> bool:
        if not owner:
            return False
        if owner in self._held:
            return True
        try:
            descriptor = os.open(self._folder / owner, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            # Shared, or two readers probing at once would each take the other for the owner.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def close(self) -> None:
        for owner in self._held:
            with suppress(OSError):
                (self._folder / owner).unlink()
        self.disown()

    def disown(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])


def pid_of(owner: str) -> int:
    return int(owner.split("-")[1])
