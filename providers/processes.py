"""Running a program so that none of its processes outlives the call, or the engine."""

import asyncio
import fcntl
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jalon.common.futures import shield
from jalon.providers import supervisor

KEPT_BYTES = 1 << 20
POLL_SECONDS = 0.02


class NotStarted(Exception):
    """The program never ran, so it had no effect."""


@dataclass
class Output:
    """A stream's first and last bytes. `head + tail` is all of it unless some were dropped between them."""

    kept_bytes: int
    head: bytearray = field(default_factory=bytearray)
    tail: bytearray = field(default_factory=bytearray)
    dropped_bytes: int = 0

    def add(self, chunk: bytes) -> None:
        half = self.kept_bytes // 2
        room = half - len(self.head)
        self.head += chunk[:room]
        self.tail += chunk[room:]
        excess = max(len(self.tail) - half, 0)
        del self.tail[:excess]
        self.dropped_bytes += excess


@dataclass(frozen=True)
class Finished:
    """`exit_code` is 128 plus the signal's number for a program that a signal ended."""

    exit_code: int
    timed_out: bool
    stdout: Output
    stderr: Output


def supervised(argv: Sequence[str], *, cwd: Path, env: Mapping[str, str], lock_path: Path | None) -> list[str]:
    """The command line that runs `argv` under a supervisor. Start it from this process, in a new session."""
    if not cwd.is_dir():
        raise NotStarted(f"The working directory {cwd} doesn't exist. Create it, or choose another.")
    name = str(cwd.absolute() / argv[0]) if "/" in argv[0] else argv[0]
    program = shutil.which(name, path=env.get("PATH"))
    if program is None:
        raise NotStarted(f"The program {argv[0]} is missing or not executable. Install it, or fix its path.")
    lock = str(lock_path.absolute()) if lock_path else ""
    settings = [str(os.getpid()), lock, env.get("LC_CTYPE", "")]
    return [sys.executable, "-I", "-S", supervisor.__file__, *settings, os.path.abspath(program), *argv[1:]]


async def run_process(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    timeout_seconds: float,
    stdin: bytes = b"",
    merge_stderr: bool = False,
    kept_bytes: int = KEPT_BYTES,
    lock_path: Path | None = None,
    stdout: Output | None = None,
) -> Finished:
    """Run a program with exactly `env`. Once this returns or is cancelled, all of its processes are gone.

    They hold a lock at `lock_path` while they live, for `wait_until_gone`. Calls may share a path.
    A caller that reads the output meanwhile gives `stdout`.
    """
    command = supervised(argv, cwd=cwd, env=env, lock_path=lock_path)
    # A thread of its own: it can't be cancelled half-way, and waits for no place in a shared pool.
    thread = ThreadPoolExecutor(1, "jalon-process")
    try:
        # Started first, or the program could be left running with nobody to watch it.
        thread.submit(int)
        # A file, so that a program which never reads its input can't block us.
        with tempfile.TemporaryFile() if stdin else open(os.devnull, "r+b") as source:
            source.write(stdin)
            source.seek(0)
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=env,
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merge_stderr else subprocess.PIPE,
                start_new_session=True,
            )
    except (OSError, ValueError, RuntimeError) as error:
        thread.shutdown(wait=False)
        is_full = isinstance(error, RuntimeError | BlockingIOError)
        advice = "Raise the limit on processes, or run less at once" if is_full else "Shorten or fix its arguments"
        raise NotStarted(f"{argv[0]} could not be started: {error}. {advice}.") from None
    outputs = stdout or Output(kept_bytes), Output(kept_bytes)
    watching = asyncio.get_running_loop().run_in_executor(thread, _watch, process, timeout_seconds, *outputs)
    thread.shutdown(wait=False)
    try:
        return await shield(watching)
    except asyncio.CancelledError:
        process.terminate()
        await outlast_cancellation(watching)
        raise


async def outlast_cancellation(future: asyncio.Future[Any]) -> None:
    """Wait until the future is done, and only then pass on a cancellation that came meanwhile."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation


def _watch(process: subprocess.Popen[bytes], timeout_seconds: float, stdout: Output, stderr: Output) -> Finished:
    deadline = time.monotonic() + timeout_seconds
    timed_out = False
    with process, selectors.DefaultSelector() as pipes:
        for pipe, output in ((process.stdout, stdout), (process.stderr, stderr)):
            if pipe:
                pipes.register(pipe, selectors.EVENT_READ, output)
        # The supervisor holds the pipes open to its end, so their closing is the quickest sign of it.
        while pipes.get_map() and process.poll() is None:
            if not timed_out and time.monotonic() > deadline:
                timed_out = True
                process.terminate()
            _read_ready(pipes, POLL_SECONDS)
        code = process.wait()
        if code < 0:
            _kill_unsupervised(process.pid)
        _read_ready(pipes, 0)
    return Finished(code if code >= 0 else 128 - code, timed_out, stdout, stderr)


def _read_ready(pipes: selectors.BaseSelector, wait_seconds: float) -> None:
    for pipe, _ in pipes.select(wait_seconds):
        # As much as a pipe can hold, so that one read empties it.
        if chunk := os.read(pipe.fd, 1 << 20):
            pipe.data.add(chunk)
        else:
            pipes.unregister(pipe.fileobj)


def _kill_unsupervised(session: int) -> None:
    """Do the work of a supervisor that was itself killed."""
    deadline = time.monotonic() + supervisor.GIVE_UP_SECONDS
    while supervisor.signal_session(session, signal.SIGKILL) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


async def wait_until_gone(lock_path: Path) -> None:
    """Return once no process started with this `lock_path`, by any engine, is alive."""
    while not _is_free(lock_path):
        await asyncio.sleep(POLL_SECONDS)


def _is_free(lock_path: Path) -> bool:
    try:
        with lock_path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True
