"""Each tool as a step with its effect. A step takes the model's arguments, and gives the text for the model."""

import asyncio
import functools
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final

import msgspec

from jalon.journal.format.entries import Effect
from jalon.journal.values.canonical import plain
from jalon.journal.values.codec import Codec
from jalon.providers.mcp import McpNotSent, McpOutcomeUnknown, McpTool
from jalon.providers.tools import bash, catalog, edit, read, search, write
from jalon.providers.tools.changes import Change
from jalon.providers.tools.results import ToolResult, present
from jalon.statemachine import connections
from jalon.statemachine.agents import custom, prompts
from jalon.statemachine.agents.authority import Authority
from jalon.statemachine.agents.role import ARGUMENTS, Role
from jalon.statemachine.agents.setup import CustomTool
from jalon.statemachine.core.frontend import (
    InvalidInput,
    NotApplied,
    OutcomeUnknown,
    Retry,
    Step,
    current,
    is_halted_alone,
    log,
)

TOOL_CALLS: Final = "max_tool_calls"
Given = dict[str, Any]
# Any, so that whoever resolves a doubt may give any JSON as its result.
ToolStep = Step[[Given], Any]

_FILE_TOOLS: Final[dict[str, Callable[..., ToolResult]]] = {
    "Read": read.read,
    "Glob": search.glob,
    "Grep": search.grep,
}
_MCP_RETRY: Final = Retry(2, on=OutcomeUnknown)


def as_text(result: object) -> str:
    if isinstance(result, ToolResult):
        return f"Error: {result.text}" if result.is_error else result.text
    if result is None:
        return "Done."
    return result if isinstance(result, str) else json.dumps(plain(result), ensure_ascii=False)


def is_failure(text: str) -> bool:
    return text.startswith("Error: ")


def checked(tool: str, arguments: Given) -> Any:
    """A built-in tool's arguments as their Struct. They were found to fit before the call was allowed."""
    return catalog.check_arguments(ARGUMENTS[tool], arguments)


def _step(name: str, fn: Callable[[Given], Any], effect: Effect, **options: Any) -> ToolStep:
    return Step(fn, name=name, effect=effect, counts_toward=TOOL_CALLS, **options)


class Tools:
    def __init__(self, role: Role, authority: Authority) -> None:
        self._role = role
        self._workspace = authority.workspace
        self._project = role.setup.project
        self.step = functools.cache(self._make_step)

    def _make_step(self, name: str) -> ToolStep:
        match self._role.added.get(name):
            case McpTool() as tool:
                return self._mcp_step(tool)
            case CustomTool() as tool:
                return self._custom_step(tool)
        return self._bash_step() if name == "Bash" else _step(name, self._plain_tool(name), self._role.effect_of(name))

    def _plain_tool(self, name: str) -> Callable[[Given], Any]:
        def use(arguments: Given) -> Any:
            return as_text(_FILE_TOOLS[name](checked(name, arguments), self._workspace()))

        def load_skill(arguments: Given) -> Any:
            skill, args = self._role.skills[arguments["skill"]], arguments.get("args") or ""
            return self._workspace().result(prompts.skill_text(skill, args, self._role)).text

        async def schedule(arguments: Given) -> Any:
            from jalon.statemachine.agents.scheduling import use_schedule_tool

            return await use_schedule_tool(self._role, checked(name, arguments))

        async def memory(arguments: Given) -> Any:
            from jalon.statemachine.agents.scheduling import use_memory_tool

            return await use_memory_tool(self._role, checked(name, arguments))

        async def follow(arguments: Given) -> Any:
            commands = await connections.background_commands()
            return as_text(await commands.follow(checked(name, arguments), self._workspace()))

        return {"Skill": load_skill, "Schedule": schedule, "Memory": memory, "BashOutput": follow}.get(name, use)

    def _bash_step(self) -> ToolStep:
        async def run_command(arguments: Given) -> Any:
            given, background = checked("Bash", arguments), await connections.background_commands()
            if given.run_in_background:
                return as_text(background.start(current().key[:8], given.command, self._workspace()))
            try:
                with connections.command_lock() as lock:
                    return as_text(await bash.bash(given, self._workspace(), lock_path=lock))
            except asyncio.CancelledError:
                if not is_halted_alone():
                    raise
                # Only this agent's time is up. As with a command's own time-out, we saw how it ended.
                return "Error: killed at the agent's time-out. It may have done part of its work."

        async def outlast_command(arguments: Given) -> Any:
            try:
                await connections.outlast_command()
            finally:
                if sandbox := self._workspace().sandbox:
                    sandbox.tidy()

        made = _step("Bash", run_command, "once")
        made.reconciler = outlast_command
        return made

    def change_step(self, name: str, change: Change | None) -> ToolStep:
        """A Write of format 1 has no `change`."""

        def apply(arguments: Given) -> Any:
            given, workspace = checked(name, arguments), self._workspace()
            if name == "Edit" and change:
                result = edit.apply_edit(given, change, workspace)
            else:
                result = write.write(given, workspace, change, is_repeat=current().attempt > 1)
            if result.is_error:
                log(f"{name} was not carried out: {result.text}")
            return as_text(result)

        def check(arguments: Given) -> Any:
            assert change
            state = edit.check_edit(checked("Edit", arguments), change, self._workspace())
            if state == "unknown":
                raise OutcomeUnknown("The file is neither as it was before the edit nor as the edit would leave it.")
            if state == "not_applied":
                raise NotApplied
            return as_text(change.result)

        made = _step(name, apply, self._role.effect_of(name))
        if name == "Edit":
            made.reconcile(check)
        return made

    def _mcp_step(self, tool: McpTool) -> ToolStep:
        async def call(arguments: Given) -> Any:
            servers = await connections.mcp_servers(self._project)
            try:
                return as_text(await servers.call(tool, arguments))
            except McpNotSent as error:
                return f"Error: {error}"
            except McpOutcomeUnknown as error:
                raise OutcomeUnknown(str(error)) from None

        async def outlast_server(arguments: Given) -> Any:
            await connections.mcp_servers(self._project)
            raise OutcomeUnknown("The call may have reached the server.")

        made = _step(tool.definition.name, call, tool.effect, retries=0 if tool.effect == "once" else _MCP_RETRY)
        made.reconcile(outlast_server)
        return made

    def _custom_step(self, tool: CustomTool) -> ToolStep:
        name = tool.definition.name
        own = custom.custom_tools(self._project.tool_files, []).get(name)
        if own is None:

            def gone(arguments: Given) -> Any:
                return f"Error: the tool {name} no longer exists, or can't be loaded."

            return _step(name, gone, tool.effect)
        made = _step(name, _adapted(own, own.fn), own.effect, retries=own.retry, lock=own.lock)
        made.timeout_us = own.timeout_us
        if own.reconciler:
            made.reconcile(_adapted(own, own.reconciler))
        return made


def _adapted(own: custom.AnyStep, fn: Callable[..., Any]) -> Callable[[Given], Any]:
    """A user's function, between the model's arguments and text that is capped and holds no key."""

    def load(arguments: Given) -> Given | str:
        try:
            return own.signature.load(msgspec.json.encode(arguments), Codec.parse)
        except InvalidInput as error:
            return f"Error: {own.name} was not run. {error}"

    def finish(result: object) -> str:
        return present(as_text(result), connections.secrets()).text

    def in_thread(arguments: Given) -> Any:
        if isinstance(values := load(arguments), str):
            return values
        with _redacting_errors():
            result = own.signature.invoke(fn, values)
        return finish(result)

    async def on_loop(arguments: Given) -> Any:
        if isinstance(values := load(arguments), str):
            return values
        with _redacting_errors():
            result = await own.signature.invoke(fn, values)
        return finish(result)

    return on_loop if inspect.iscoroutinefunction(inspect.unwrap(fn)) else in_thread


@contextmanager
def _redacting_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (safe := connections.secrets().redact(str(error))) == str(error):
            raise
        kind = type(error) if type(error) in (NotApplied, OutcomeUnknown) else RuntimeError
        raise kind(safe) from None
