"""What an agent must be told between two turns: that time has passed, or that something which it relied on is gone."""

from collections.abc import Mapping, Sequence
from typing import Final

from jalon.common.times import SECOND
from jalon.journal.format.entries import ValueRecorded
from jalon.providers.mcp import McpTool
from jalon.providers.models.messages import Message, ToolCall
from jalon.providers.tools.background import STARTED
from jalon.statemachine import connections
from jalon.statemachine.agents import prompts
from jalon.statemachine.agents.occasions import occasion
from jalon.statemachine.agents.role import Role
from jalon.statemachine.core import frontend

_LONG_WHILE_US: Final = 12 * 3600 * SECOND


def left_running(messages: Sequence[Message]) -> dict[str, str]:
    """The background commands, by id, of whose end a conversation was never told."""
    commands = {call.id: call.arguments.get("command") for message in messages for call in message.tool_calls}
    told = "\n".join(message.text for message in messages if message.role == "user")
    started = ((STARTED.match(it.text), commands.get(it.tool_call_id)) for it in messages if it.role == "tool")
    return {found[1]: command for found, command in started if found and command and found[1] not in told}


class Notices:
    """`background` has the commands, by id, that the agent takes to be running. Only recorded values change it."""

    def __init__(self, role: Role, background: Mapping[str, str]) -> None:
        self._role = role
        self.background = dict(background)
        # The sessions that its calls to each MCP server have used. None is one from before the run was resumed.
        self._sessions: dict[str, set[str | None]] = {}
        self._told_time_at = frontend.machine_record().started_at

    def note_result(self, call: ToolCall, text: str) -> None:
        if call.name == "Bash" and call.arguments.get("run_in_background") and (started := STARTED.match(text)):
            self.background[started[1]] = call.arguments["command"]
        elif isinstance(tool := self._role.added.get(call.name), McpTool):
            self._sessions.setdefault(tool.server, set()).add(self._session(tool.server))

    async def take(self) -> str | None:
        if text := await occasion("notice", self._due):
            self.background = {id: command for id, command in self.background.items() if id not in text}
            if not frontend.next_recorded():
                self._sessions = {name: used & {self._session(name)} - {None} for name, used in self._sessions.items()}
            if prompts.NOW.partition("{")[0] in text and isinstance(
                recorded := frontend.last_recorded(), ValueRecorded
            ):
                self._told_time_at = recorded.at
        return text

    def _session(self, server: str) -> str | None:
        return connections.mcp_session(self._role.setup.project, server)

    def _due(self) -> str | None:
        endings = ((connections.background_ending(id), command) for id, command in self.background.items())
        said = [f"{ending} It was: {command[:200]}" for ending, command in endings if ending]
        for server, used in self._sessions.items():
            if None in used or used - {self._session(server)}:
                said.append(prompts.SERVER_RESTARTED.format(server=server))
        if frontend.clock_us() - self._told_time_at > _LONG_WHILE_US:
            said.append(prompts.now())
        return "\n".join(said) or None
