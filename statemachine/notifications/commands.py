"""The commands that the settings name, `onRequest` and `onEnd`, and the helper process that runs them."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, Final, Literal

from jalon.journal.errors import NoThread
from jalon.journal.threads import ThreadPool
from jalon.specs.folders import SETTINGS_FILES, global_folder

LOG_FILE: Final = "on-request.log"
COMMAND_SECONDS: Final = 60
# Where this process's end is its container's too, a quick command still gets to finish.
_EXIT_SECONDS: Final = 2


def chosen_command(setting: Literal["on_request", "on_end"]) -> Sequence[str] | None:
    # Importing the reader of settings would add a tenth to a short run.
    if not any(os.path.lexists(global_folder() / name) for name in SETTINGS_FILES):
        return None
    from jalon.specs.settings import read_settings
    from jalon.specs.text import InvalidFile

    try:
        command: Sequence[str] | None = getattr(read_settings(), setting)
    except InvalidFile as error:
        _complain(str(error))
        return None
    return command


def _open_log() -> IO[bytes]:
    return open(global_folder() / LOG_FILE, "ab", opener=lambda path, flags: os.open(path, flags, 0o600))


def _complain(text: str) -> None:
    from jalon.statemachine.notifications.command_runner import stamped

    with suppress(OSError), _open_log() as log:
        log.write(stamped(text))


class RunnerProcess:
    """One for an engine, so that a batch's thousands of requests wait their turn."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPool(1, "jalon-notices")

    async def take(self, label: str, command: Sequence[str], notice: dict[str, Any]) -> bool:
        """Hand over a command and what it is to read. False if that failed, which is logged."""
        line = json.dumps([label, command, json.dumps(notice)]).encode() + b"\n"
        try:
            await asyncio.wrap_future(self._thread.submit(self._write, line))
        except (OSError, NoThread) as error:
            _complain(f"{label}: it could not be handed over: {error}")
            return False
        return True

    def _write(self, line: bytes) -> None:
        from jalon.statemachine.notifications import command_runner

        if self._process is None or self._process.poll() is not None:
            with _open_log() as log:
                # Not in the run's folder, where an agent could put a file that the command would take for its own.
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", command_runner.__file__, str(COMMAND_SECONDS)],
                    cwd=global_folder(),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        assert self._process.stdin
        self._process.stdin.write(line)
        self._process.stdin.flush()

    def _stop(self) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._process.stdin.close()
                self._process.wait(_EXIT_SECONDS)

    async def aclose(self) -> None:
        stopping = self._thread.submit(self._stop)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(stopping)
