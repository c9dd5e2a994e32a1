"""`onRequest`: telling people that a run is waiting for them.

A run's owner hands each request to a helper process, and then records that it has. A kill between the two leaves the
request to the next owner, who hands it over marked as a possible repeat.
"""

import asyncio
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Final

from jalon.journal.errors import NoThread
from jalon.journal.format.entries import RequestAnnounced
from jalon.journal.threads import ThreadPool
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.state.records import RequestRecord
from jalon.statemachine.core.views.run import Request, is_answerable
from jalon.statemachine.notifications.requests import request_json

LOG_FILE: Final = "on-request.log"
COMMAND_SECONDS: Final = 60
# Where this process's end is its container's too, a quick command still gets to finish.
_EXIT_SECONDS: Final = 2
_HANDOVER_SECONDS: Final = 5


def announce(execution: Execution, request: RequestRecord, *, may_repeat: bool) -> None:
    """A host's `on_request`."""
    if command := _chosen_command():
        runner = execution.services.cache.get(_RunnerProcess, _RunnerProcess)
        task = asyncio.create_task(_announce(execution, request, runner, command, may_repeat))
        execution.cache.get(_Announcements, _Announcements).tasks.append(task)


def _chosen_command() -> Sequence[str] | None:
    from jalon.specs.settings import read_settings
    from jalon.specs.text import InvalidFile

    try:
        return read_settings().on_request
    except InvalidFile as error:
        _complain(str(error))
        return None


def _open_log() -> IO[bytes]:
    from jalon.specs.folders import global_folder

    return open(global_folder() / LOG_FILE, "ab", opener=lambda path, flags: os.open(path, flags, 0o600))


def _complain(text: str) -> None:
    from jalon.statemachine.notifications.command_runner import stamped

    with suppress(OSError), _open_log() as log:
        log.write(stamped(text))


async def _announce(
    run: Execution, request: RequestRecord, runner: "_RunnerProcess", command: Sequence[str], may_repeat: bool
) -> None:
    # On disk first, so that whoever is told can answer at once.
    await run.flush()
    if run.crash or not request.is_open or not is_answerable(request.opened, run.now()):
        return
    created, label = run.history.created, f"{run.id} {request.opened.id}"

    def command_line(verb: str, run_id: str, rest: str) -> str:
        return f"jalon {verb} {shlex.quote(run_id)} {rest} --db {shlex.quote(str(run.services.journal.location))}"

    notice = request_json(Request.of(run.id, request.opened), command_line)
    notice |= {"workflow": created.workflow, "name": created.name, "mayRepeat": may_repeat}
    try:
        await runner.take(json.dumps([label, command, json.dumps(notice)]).encode() + b"\n")
    except (OSError, NoThread) as error:
        _complain(f"{label}: it could not be handed over: {error}")
    else:
        if not run.history.is_final:
            run.append(RequestAnnounced(request.opened.id))


class _Announcements:
    """Those of one pass through a run's code. They end before its owner lets go, since they append."""

    def __init__(self) -> None:
        self.tasks: list[asyncio.Task[None]] = []

    async def aclose(self) -> None:
        try:
            await asyncio.wait(self.tasks, timeout=_HANDOVER_SECONDS)
        finally:
            for task in self.tasks:
                task.cancel()


class _RunnerProcess:
    """One for an engine, so that a batch's thousands of requests wait their turn."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = ThreadPool(1, "jalon-notices")

    async def take(self, line: bytes) -> None:
        await asyncio.wrap_future(self._thread.submit(self._write, line))

    def _write(self, line: bytes) -> None:
        from jalon.specs.folders import global_folder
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
