"""A program that runs one command and leaves none of its processes behind.

Usage: supervisor.py ENGINE_PID LOCK_PATH LC_CTYPE PROGRAM [ARGUMENT...], as the leader of a new session.
It ends them all when the command exits, on SIGTERM, or when the engine dies, and exits as a shell would.
It starts before every command, so it imports little, and nothing from outside the standard library.
"""

import fcntl
import os
import select
import signal
import sys
import time

ENGINE_CHECK_SECONDS = 0.1
GRACE_SECONDS = 0.5
# Only another user's process, or one stuck in the kernel, outlasts SIGKILL.
GIVE_UP_SECONDS = 10.0
NOT_STARTED = 127
_PR_SET_CHILD_SUBREAPER = 36


def signal_session(session: int, number: int) -> bool:
    """Signal a session's live processes and their descendants, but not its leader. False if there are none.

    Only Linux lists them; elsewhere there seem to be none.
    """
    children: dict[int, list[int]] = {}
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
            state, parent, _, its_session = fields[:4]
        except (OSError, ValueError):
            continue
        # A process whose first thread has ended shows as a zombie while its other threads run on.
        if state == b"Z" and fields[17] == b"1":
            continue
        children.setdefault(int(parent), []).append(int(name))
        if int(its_session) == session:
            found.append(int(name))
    for pid in found:
        found.extend(children.pop(pid, ()))
    targets = set(found) - {session}
    for pid in targets:
        _send(pid, number)
    return bool(targets)


def _send(target: int, number: int) -> bool:
    try:
        os.kill(target, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


class _Command:
    def __init__(self, argv: list[str]) -> None:
        self.exit_code: int | None = None
        # Python ignores these two, and a command would inherit that.
        ignored = (signal.SIGPIPE, signal.SIGXFSZ)
        self._pid = os.posix_spawn(argv[0], argv, os.environ, setpgroup=0, setsigdef=ignored)

    def reap(self) -> bool:
        """Collect the children that have ended, and say whether any process is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return _send(-self._pid, 0)
        return True

    def end(self) -> None:
        """Ask once, so that programs can remove their lock files, then kill until nothing is left."""
        began = time.monotonic()
        if self.reap():
            self._signal(signal.SIGTERM)
        while self.reap():
            waited = time.monotonic() - began
            if waited > GIVE_UP_SECONDS:
                print("Some of the command's processes could not be killed. End them by hand.", file=sys.stderr)
                return
            if waited > GRACE_SECONDS:
                _send(-self._pid, signal.SIGKILL)
                self._signal(signal.SIGKILL)
            time.sleep(0.005)

    def _signal(self, number: int) -> None:
        if not signal_session(os.getpid(), number):
            _send(-self._pid, number)


def _adopt_orphans() -> None:
    """Make a process that leaves the session and loses its parent our child, rather than init's."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _hold(lock_path: str) -> None:
    os.makedirs(os.path.dirname(lock_path), mode=0o700, exist_ok=True)
    opened = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(opened, fcntl.LOCK_SH)
    # The command inherits this copy, so the lock holds even if we are killed. Scripts reuse low numbers.
    fcntl.fcntl(opened, fcntl.F_DUPFD, 100)


def main(engine_pid: str, lock_path: str, lc_ctype: str, *argv: str) -> int:
    # Python sets this variable for itself when it starts in the C locale.
    os.environ.pop("LC_CTYPE", None)
    if lc_ctype:
        os.environ["LC_CTYPE"] = lc_ctype
    stops: list[int] = []
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(stop, lambda number, _: stops.append(number))

    # The parent's pid, not a pipe from it: a fork of the engine would keep a pipe open past its death.
    def is_wanted() -> bool:
        return not stops and os.getppid() == int(engine_pid)

    _adopt_orphans()
    try:
        if lock_path:
            _hold(lock_path)
        # After the lock: either the engine's successor sees it, or we see that the engine is gone.
        if not is_wanted():
            return NOT_STARTED
        command = _Command(list(argv))
    except OSError as error:
        print(f"{argv[0]} was not started: {error}", file=sys.stderr)
        return NOT_STARTED
    while command.reap() and command.exit_code is None and is_wanted():
        if select.select([woken], [], [], ENGINE_CHECK_SECONDS)[0]:
            os.read(woken, 4096)
    command.end()
    return 128 + signal.SIGKILL if command.exit_code is None else command.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
