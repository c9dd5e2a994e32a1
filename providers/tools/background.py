"""Commands that go on after their Bash call has returned, and the BashOutput tool that follows them."""

import asyncio
import math
import re
from pathlib import Path
from typing import Annotated, Final, NamedTuple

from msgspec import Meta

from jalon.providers.processes import Finished, Output, outlast_cancellation
from jalon.providers.tools.bash import KEPT_BYTES, MAX_TIMEOUT_MS, output_text, run_bash
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Arguments, Workspace

MOST_AT_ONCE: Final = 16
STARTED: Final = re.compile(r"Started in the background, with the id (\w+)\.")
GONE: Final = (
    "The background command {id} is gone, since the run was paused, restarted or finished. Whether it had ended by "
    "then is not known, so check what it did before you start it again."
)


class BashOutput(Arguments, frozen=True):
    """Get the output so far of a command that Bash started in the background, wait for its end, or stop it."""

    id: Annotated[str, Meta(description="The id that Bash gave.")]
    wait: Annotated[int, Meta(ge=0, description=f"Milliseconds to wait for its end, {MAX_TIMEOUT_MS} at most.")] = 0
    stop: Annotated[bool, Meta(description="End the command.")] = False


class _Command(NamedTuple):
    task: "asyncio.Task[Finished]"
    output: Output


class BackgroundCommands:
    """They last until `aclose`, and hold `lock_path` as in `run_process`."""

    def __init__(self, lock_path: Path) -> None:
        self.lock_path = lock_path
        self._commands: dict[str, _Command] = {}

    def start(self, id: str, command: str, workspace: Workspace) -> ToolResult:
        if sum(not each.task.done() for each in self._commands.values()) >= MOST_AT_ONCE:
            return workspace.failure(f"{MOST_AT_ONCE} commands are in the background already. Stop one first.")
        output = Output(KEPT_BYTES)
        task = asyncio.create_task(run_bash(command, workspace, math.inf, self.lock_path, output))
        self._commands[id] = _Command(task, output)
        return workspace.result(f"Started in the background, with the id {id}. It lasts until the run pauses or ends.")

    def ending(self, id: str) -> str | None:
        """What became of it, in words. None while it runs."""
        if id not in self._commands:
            return GONE.format(id=id)
        if not (task := self._commands[id].task).done():
            return None
        if task.cancelled():
            return f"The background command {id} was stopped."
        if error := task.exception():
            return f"The background command {id} did not start: {error}"
        return f"The background command {id} has ended, with the exit code {task.result().exit_code}."

    async def follow(self, asked: BashOutput, workspace: Workspace) -> ToolResult:
        if (command := self._commands.get(asked.id)) is None:
            return workspace.failure(f"No background command has the id {asked.id}. None outlasts a pause of the run.")
        if asked.stop:
            command.task.cancel()
        await asyncio.wait([command.task], timeout=None if asked.stop else min(asked.wait, MAX_TIMEOUT_MS) / 1000)
        text = output_text(command.output, workspace.secrets).rstrip("\n") or "[No output.]"
        return workspace.result(f"{text}\n[{self.ending(asked.id) or 'It is still running.'}]")

    async def aclose(self) -> None:
        for command in self._commands.values():
            command.task.cancel()
        await outlast_cancellation(asyncio.gather(*(it.task for it in self._commands.values()), return_exceptions=True))
        self.lock_path.unlink(missing_ok=True)
