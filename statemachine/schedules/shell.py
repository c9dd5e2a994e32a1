"""The run of a scheduled command. Stored schedules rely on its name, its argument and its step."""

import math
from pathlib import Path

from jalon.journal.errors import JalonError
from jalon.journal.format.entries import Target
from jalon.providers.tools.bash import output_text, run_bash
from jalon.providers.tools.workspace import Workspace
from jalon.statemachine import connections
from jalon.statemachine.core.frontend import InvalidInput, WorkflowCall, run_folder, step, workflow


class CommandFailed(JalonError):
    pass


@step(name="command")
async def _run_command(command: str) -> str:
    secrets, folder = connections.secrets(), Path(run_folder())
    with connections.command_lock() as lock:
        finished = await run_bash(command, Workspace(folder, secrets=secrets), math.inf, lock)
    output = secrets.redact(output_text(finished.stdout, secrets)).rstrip("\n")
    if finished.exit_code:
        raise CommandFailed(f"exit code {finished.exit_code}\n{output[-3000:]}".rstrip())
    return output


_run_command.reconciler = connections.outlast_command


@workflow
async def shell(command: str) -> str:
    return await _run_command(command)


def shell_call(command: str) -> WorkflowCall[str]:
    if not command.strip() or "\0" in command:
        raise InvalidInput("A scheduled command is a line for bash, as in --shell 'make backup'.")
    if connections.secrets().redact(command) != command:
        raise InvalidInput("That command holds a key, which would be recorded. Have it read the key from a file.")
    call = shell(command)
    call.target = Target("shell", "shell", module=__name__)
    return call
