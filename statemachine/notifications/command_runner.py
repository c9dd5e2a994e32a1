"""Runs `onRequest` and `onEnd` commands. It outlives whoever started it, until it has done all that it was given.

Each line of its input is a JSON list: a label for the log, the command's words, and what the command is to read.
It is run as a file, and needs only the standard library.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

COMMANDS_AT_ONCE = 4


def deliver(label: str, command: list[str], notice: str, timeout_seconds: float) -> str | None:
    """Run one command with the notice as its input. Gives what went wrong, if anything did."""
    try:
        # A file, so that a command which never reads its input is no problem.
        with tempfile.TemporaryFile() as source:
            source.write(f"{notice}\n".encode())
            source.seek(0)
            process = subprocess.Popen(command, stdin=source, stdout=subprocess.DEVNULL, start_new_session=True)
    except (OSError, ValueError) as error:
        return f"{label}: the command could not be started: {error}"
    try:
        code = process.wait(timeout_seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"{label}: the command was killed after {timeout_seconds:g} s"
    return f"{label}: the command ended with status {code}" if code else None


def stamped(text: str) -> bytes:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n".encode(errors="backslashreplace")


def _serve(timeout_seconds: float) -> None:
    def run_and_log(label: str, command: list[str], notice: str) -> None:
        if problem := deliver(label, command, notice, timeout_seconds):
            os.write(2, stamped(problem))

    with ThreadPoolExecutor(COMMANDS_AT_ONCE) as threads:
        for line in sys.stdin.buffer:
            # A line that a kill cut short was never recorded as given, so the run's next owner gives it again.
            if line.endswith(b"\n"):
                threads.submit(run_and_log, *json.loads(line))


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
