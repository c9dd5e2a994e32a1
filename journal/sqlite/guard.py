"""Keeping a journal's files locked while other code in the process opens them, and noticing when they change.

SQLite uses POSIX locks, which a process loses when it closes any descriptor of the file, as a step that archives or
searches the folder does. Another process then thinks that it is alone, and deletes the live write-ahead log. So the
guard takes the same locks again as open file description locks, which belong to one descriptor. Only Linux has those.
"""

import fcntl
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Final

from jalon.journal.errors import JournalError

# A range of bytes to lock, as its start and length. Nothing is stored there.
Range = tuple[int, int]

# The ranges that every open SQLite connection holds a shared lock on, in the file and in the log's index (-shm).
_CONNECTED: Final[Range] = (0x40000002, 510)
_INDEX_IN_USE: Final[Range] = (128, 1)
# Jalon's own ranges: one byte identifies the three files that a process has open, and one marks each live owner.
_FILE_SETS: Final[Range] = (1 << 48, 1 << 48)
_OWNERS: Final[Range] = (1 << 56, 1 << 56)
_ALL: Final[Range] = (0, 0)
_FLOCK: Final = struct.Struct("hhqqi4x")
_SET_LOCK: Final[int | None] = getattr(fcntl, "F_OFD_SETLK", None)
_GET_LOCK: Final[int | None] = getattr(fcntl, "F_OFD_GETLK", None)

# This byte of the file's header is 2 if the database uses a write-ahead log.
_WRITE_VERSION_AT: Final = 18
# Three fields of the log's index: the log's salt, how many pages were checkpointed, and how many were to be.
_CHECKPOINTS: Final = struct.Struct("32x8s56xI28xI")

_guards: dict[tuple[int, int] | None, "Guard"] = {}
_guards_lock = threading.Lock()
# The log's index of each journal that was open when this process was forked. SQLite goes on using that one here.
_inherited_indexes: dict[tuple[int, int] | None, tuple[int, int] | None] = {}


class Guard:
    """There is one for each journal that the process has open, shared by all the connections to it."""

    def __init__(self, path: str) -> None:
        self.problem: str | None = None
        # Set when the file's content may now be in another file, such as a copy put in its place, which needs the log.
        self.must_leave_log = False
        self._paths = [path, f"{path}-wal", f"{path}-shm"]
        self._descriptors = [os.open(path, os.O_RDONLY)]
        self._identities = [_identify(self._descriptors[0])]
        self._file_set: int | None = None
        self._connections = 0
        self._owners: set[str] = set()
        self._seen: tuple[object, object] = (None, None)

    @classmethod
    def acquire(cls, file: Path) -> "Guard":
        """Return the journal's guard. Call this before connecting, and `release` to disconnect."""
        path = str(file)
        with _guards_lock:
            _close_unused()
            key = _identify(path)
            guard = _guards[key] = _guards.get(key) or cls(path)
            if not guard._connections:
                guard._reset(path)
            # Look three times, since a process that is opening or closing the journal briefly looks mixed too.
            if guard._paths[0] != path or guard.check() or all(guard._is_mixed() for _ in range(3)):
                raise JournalError(
                    f"The journal {path}, or a -wal or -shm file beside it, was deleted, moved or replaced while in "
                    "use, and is still open as it was. Stop every process that uses it, then try again."
                )
            guard._refuse_if_index_is_stale()
            guard._connections += 1
            return guard

    def _refuse_if_index_is_stale(self) -> None:
        """A child holds no lock until it connects, so the log may have been deleted. Its commits would then be lost."""
        if (inherited := _inherited_indexes.get(self._identities[0])) and inherited != _identify(self._paths[2]):
            raise JournalError(
                f"This process was forked from one that had the journal {self._paths[0]} open, and has closed it "
                "since, so this one can't use it. Open the engine after the fork, or keep the parent's open."
            )

    def _reset(self, path: str) -> None:
        self.problem, self.must_leave_log, self._seen, self._file_set = None, False, (None, None), None
        self._paths = [path, f"{path}-wal", f"{path}-shm"]
        if self._identities[1:] != list(map(_identify, self._paths[1:])):
            while self.has_log:
                os.close(self._descriptors.pop())
                self._identities.pop()

    def _is_mixed(self) -> bool:
        """Whether another process has one of these three files open, but with others than are now on disk beside it."""
        locked = {_find_lock(self._descriptors[0], _FILE_SETS), self._file_set_of_log()}
        return bool(locked - {None, _byte_for(list(map(_identify, self._paths)), _FILE_SETS)[0]})

    def _file_set_of_log(self) -> int | None:
        """The byte that is locked in the log which is now on disk. It says which three files that log is open with."""
        try:
            log = os.open(self._paths[1], os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None
        try:
            return _find_lock(log, _FILE_SETS)
        finally:
            os.close(log)

    @property
    def has_log(self) -> bool:
        return len(self._descriptors) > 1

    def hold_log(self) -> None:
        """Lock the log and its index, if there are any. Call it after a first read, when SQLite has opened them."""
        with _guards_lock:
            if os.pread(self._descriptors[0], 1, _WRITE_VERSION_AT) != b"\2":
                return
            self._refuse_if_index_is_stale()
            for path in self._paths[len(self._descriptors) :]:
                descriptor = os.open(path, os.O_RDONLY)
                self._identities = [*self._identities, _identify(descriptor)]
                self._descriptors.append(descriptor)
            file, log, index = self._descriptors
            ours = _byte_for(self._identities, _FILE_SETS)
            for descriptor, where in ((file, _CONNECTED), (index, _INDEX_IN_USE), (file, ours), (log, ours)):
                _set_lock(descriptor, where, fcntl.F_RDLCK)
            self._file_set = ours[0]
            # Only now can nobody delete it.
            self._refuse_if_index_is_stale()
            self.check()

    def check(self) -> str | None:
        """Say what happened to the open files if they are no longer the journal. Such a problem is permanent."""
        if self.problem:
            return self.problem
        # The checkpoints are read first, so that one which changes the file is never taken for one already seen.
        (was, checkpoints_then), checkpoints = self._seen, self._read_checkpoints()
        file = _stat(self._paths[0])
        for place, identity in enumerate(self._identities):
            # Since Linux 6.13, a write that follows a `stat` must log a finer timestamp, which adds a tenth to a step.
            if place == 1 and self._file_set is not None and self._file_set == self._file_set_of_log():
                continue
            status = _stat(self._paths[place]) if place else file
            if not status or (status.st_dev, status.st_ino) != identity:
                self.must_leave_log = not os.fstat(self._descriptors[0]).st_nlink
                self.problem = f"{self._paths[place]} was {'replaced' if status else 'deleted or moved'}"
                return self.problem
        assert file
        self._seen = (content := (file.st_size, file.st_mtime_ns)), checkpoints
        # Only a checkpoint should write to the file, and it updates the log's index before and after it does.
        if content != was and (checkpoints := self._read_checkpoints()):
            _, copied, attempted = checkpoints
            if not file.st_size or (checkpoints == checkpoints_then and copied == attempted):
                self.problem, self.must_leave_log = f"{self._paths[0]} was written over or touched", True
        return self.problem

    def _read_checkpoints(self) -> tuple[bytes, int, int] | None:
        if len(self._descriptors) < len(self._paths):
            return None
        data = os.pread(self._descriptors[2], _CHECKPOINTS.size, 0)
        return _CHECKPOINTS.unpack(data.ljust(_CHECKPOINTS.size))

    def hold_owner(self, owner: str) -> bool:
        """Mark an owner as alive, with a lock that survives deleting the lock folder. False if unsupported."""
        self._owners.add(owner)
        return _set_lock(self._descriptors[0], _byte_for(owner, _OWNERS), fcntl.F_RDLCK)

    def drop_owner(self, owner: str) -> None:
        if owner in self._owners:
            self._owners.discard(owner)
            _set_lock(self._descriptors[0], _byte_for(owner, _OWNERS), fcntl.F_UNLCK)

    def has_owner(self, owner: str) -> bool:
        return owner in self._owners or _find_lock(self._descriptors[0], _byte_for(owner, _OWNERS)) is not None

    def release(self, close_connection: Callable[[], None]) -> None:
        with _guards_lock:
            self._connections -= 1
            # Unlock before closing, so that the very last connection can checkpoint the log into the file.
            if not self._connections and not self.must_leave_log:
                self._unlock()
            close_connection()
            if not self._connections:
                self._unlock()
            _close_unused()

    def _unlock(self) -> None:
        for descriptor in self._descriptors:
            _set_lock(descriptor, _ALL, fcntl.F_UNLCK)

    def _close(self) -> None:
        self._identities, self._owners = [], set()
        while self._descriptors:
            os.close(self._descriptors.pop())


def _close_unused() -> None:
    """Close idle guards, but not while the -shm exists: that would drop the locks of the program's own connection."""
    for key, guard in list(_guards.items()):
        if not guard._connections and (guard.problem or not os.path.exists(guard._paths[2])):
            _guards.pop(key)._close()


def _disown_in_child() -> None:
    """Close the guards in a forked child, which shares their locks and would make a dead parent look alive."""
    global _guards_lock
    _guards_lock = threading.Lock()
    while _guards:
        guard = _guards.popitem()[1]
        if guard._connections and guard.has_log:
            _inherited_indexes[guard._identities[0]] = guard._identities[2]
        guard.problem = "this process was forked from the one that opened it"
        guard._close()


os.register_at_fork(after_in_child=_disown_in_child)


def _stat(file: str | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _identify(file: str | int) -> tuple[int, int] | None:
    return (status.st_dev, status.st_ino) if (status := _stat(file)) else None


def _byte_for(what: str | list[tuple[int, int] | None], among: Range) -> Range:
    # Device numbers are left out, since they may differ between two containers that share a folder.
    text = what if isinstance(what, str) else " ".join(str(identity and identity[1]) for identity in what)
    return among[0] + int.from_bytes(sha256(text.encode()).digest()) % among[1], 1


def _set_lock(descriptor: int, where: Range, kind: int) -> bool:
    """Lock or unlock a range. Return False if the system or the file system has no such locks."""
    with suppress(OSError):
        return bool(_SET_LOCK and fcntl.fcntl(descriptor, _SET_LOCK, _FLOCK.pack(kind, os.SEEK_SET, *where, 0)))
    return False


def _find_lock(descriptor: int, where: Range) -> int | None:
    """Return the start of a lock in this range that is held through another descriptor, if there is one."""
    if not _GET_LOCK:
        return None
    try:
        found = fcntl.fcntl(descriptor, _GET_LOCK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *where, 0))
    except OSError:
        return None
    kind, _, start, _, _ = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else int(start)
