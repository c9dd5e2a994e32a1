"""A model that plays replies from a file, for tests and examples."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from jalon.providers.models.errors import ScriptExhausted
from jalon.providers.models.messages import Message, Reply, ToolCall, ToolDefinition, Usage, with_unique_ids
from jalon.providers.text import storable_json
from jalon.specs.text import InvalidFile, read_json_object

_EXAMPLE = '{"Main": [{"tool_calls": [{"name": "Read", "arguments": {"file_path": "a.txt"}}]}, "Done."]}'


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] = {}


class _Usage(Usage, frozen=True, forbid_unknown_fields=True):
    pass


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    text: str | dict[str, Any] | None = None
    tool_calls: list[_Call] = []
    usage: _Usage = msgspec.field(default=_Usage())

    @property
    def written(self) -> str:
        return msgspec.json.encode(self.text).decode() if isinstance(self.text, dict) else self.text or ""

    def __post_init__(self) -> None:
        if not self.tool_calls and not self.written.strip():
            raise ValueError("A reply needs `text` or `tool_calls`")


class ScriptedModel:
    """A reply depends on the agent's name and its turn alone, so a restart changes nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._script = {agent: self._check(agent, lines) for agent, lines in read_json_object(path).items()}

    def _check(self, agent: str, lines: object) -> list[_Line]:
        try:
            listed = msgspec.convert(storable_json(lines), list[Any])
            objects = [{"text": line} if isinstance(line, str) else line for line in listed]
            return msgspec.convert(objects, list[_Line], strict=False)
        except (ValueError, msgspec.ValidationError) as error:
            raise InvalidFile(f"{self._path}: replies of {agent!r}: {error}. Write it like {_EXAMPLE}") from None

    async def choose(self, name: str | None) -> str:
        return "scripted"

    async def reply(
        self,
        *,
        agent: str,
        model: str,
        messages: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        turn: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        if agent not in self._script:
            known = ", ".join(map(repr, self._script)) or "no agent"
            raise ScriptExhausted(f"{self._path} has replies for {known} but none for {agent!r}. Add them.")
        played = sum(message.role == "assistant" for message in messages) if turn is None else turn
        if played >= len(self._script[agent]):
            raise ScriptExhausted(
                f"{agent!r} needs reply {played + 1}, but {self._path} has only {len(self._script[agent])}. "
                "Add one; a reply without tool calls ends the agent."
            )
        line = self._script[agent][played]
        calls = (ToolCall("", call.name, storable_json(call.arguments)) for call in line.tool_calls)
        usage = Usage(**msgspec.structs.asdict(line.usage))
        return Reply(line.written, with_unique_ids(calls, messages), usage)

    def context_window(self, model: str) -> int | None:
        return None

    async def is_reachable(self) -> bool:
        return True

    async def aclose(self) -> None:
        """Nothing is held open."""
