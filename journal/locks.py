"""File locks beside a journal: one that serialises writers, and one for each live owner.

The kernel releases a lock when its process dies, so a dead owner is noticed at once and a slow one never looks dead.
"""

import fcntl
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

_HOLDERS: "WeakSet[Locks | WriteLock]" = WeakSet()


def _disown_in_child() -> None:
    """Close the locks in a forked child, or a pool's orphaned workers would hold a dead process's locks for ever."""
    for holder in _HOLDERS:
        holder.disown()


os.register_at_fork(after_in_child=_disown_in_child)


def _create(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except FileNotFoundError:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


class WriteLock:
    """Held during each commit, since SQLite before 3.51.3 can corrupt a WAL that is reset during another's write.

    Each connection has its own, since threads that shared a descriptor would share the lock.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "write"
        self._descriptor: int | None = None

    def take(self) -> bool:
        """Try to take the lock, and return False if another connection holds it."""
        # If the lock file was deleted, others now lock a new one, so we must too.
        if self._descriptor is None or not os.fstat(self._descriptor).st_nlink:
            self.disown()
            self._descriptor = _create(self._path)
            _HOLDERS.add(self)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def disown(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class Locks:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: dict[str, int] = {}

    def write_lock(self) -> WriteLock:
        return WriteLock(self.folder)

    def hold(self, owner: str) -> None:
        """Keep an owner's name alive until `close`."""
        # The file is locked before it gets its final name, so that nobody mistakes it for a dead owner's.
        draft = self.folder / f"new-{owner}"
        descriptor = _create(draft)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        draft.rename(self.folder / owner)
        self._held[owner] = descriptor
        _HOLDERS.add(self)

    def owners(self) -> list[str]:
        """List the owners that have a lock file, whether they are alive or dead."""
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        return [name for name in names if name.startswith("owner-")]

    def forget(self, owners: Iterable[str]) -> None:
        for owner in owners:
            with suppress(OSError):
                (self.folder / owner).unlink()

    def is_alive(self, owner: str) -> bool:
        try:
            return owner in self._held or self._is_locked(owner)
        except FileNotFoundError:
            return False

    def has_died(self, owner: str) -> bool:
        """Whether the owner is certainly dead: its file is on this machine, and nobody has it locked."""
        try:
            return owner not in self._held and not self._is_locked(owner)
        except OSError:
            return False

    def _is_locked(self, owner: str) -> bool:
        descriptor = os.open(self.folder / owner, os.O_RDONLY)
        try:
            # The lock is shared, or two readers probing at once would each mistake the other for the owner.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(descriptor)
        return False

    def close(self) -> None:
        self.forget(self._held)
        self.disown()

    def disown(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])


def new_owner_name(host: str = "") -> str:
    return f"owner-{os.getpid()}-{secrets.token_hex(8)}" + (f"@{host}" if host else "")


def describe_owner(owner: str) -> str:
    host = owner.partition("@")[2]
    return f"process {owner.split('-')[1]}" + (f" on {host}" if host else "")
