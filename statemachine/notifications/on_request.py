"""`onRequest`: telling people that a run is waiting for them.

A run's owner hands each request to a helper process, and then records that it has. A kill between the two leaves the
request to the next owner, who hands it over marked as a possible repeat.
"""

import asyncio
import shlex
from collections.abc import Sequence
from typing import Final

from jalon.journal.format.entries import RequestAnnounced
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.state.records import RequestRecord
from jalon.statemachine.core.views.run import Request, is_answerable
from jalon.statemachine.notifications.commands import RunnerProcess, chosen_command
from jalon.statemachine.notifications.requests import request_json

_HANDOVER_SECONDS: Final = 5


def announce(execution: Execution, request: RequestRecord, *, may_repeat: bool) -> None:
    """A host's `on_request`."""
    if command := chosen_command("on_request"):
        runner = execution.services.cache.get(RunnerProcess, RunnerProcess)
        task = asyncio.create_task(_announce(execution, request, runner, command, may_repeat))
        execution.cache.get(_Announcements, _Announcements).tasks.append(task)


async def _announce(
    run: Execution, request: RequestRecord, runner: RunnerProcess, command: Sequence[str], may_repeat: bool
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
    if await runner.take(label, command, notice) and not run.history.is_final:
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
