"""A conversation with a model, as values that the journal can store."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import msgspec

from jalon.common.messages import Message as Message
from jalon.common.messages import ToolCall as ToolCall


class ToolDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model is told of a tool. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """A whole answer: it has text, tool calls or both."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = msgspec.field(default=Usage())

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, self.tool_calls)


class Model(Protocol):
    async def choose(self, name: str | None) -> str:
        """The exact name of the model that `name` means, or of the first model when it is None."""

    async def reply(
        self,
        *,
        agent: str,
        model: str,
        messages: Sequence[Message],
        tools: Sequence[ToolDefinition] = (),
        turn: int | None = None,
    ) -> Reply:
        """One attempt at the next assistant message. Anything short of a whole one raises ModelError.

        `turn` counts the agent's earlier replies, when `messages` may not hold them all.
        """

    def context_window(self, model: str) -> int | None:
        """In tokens, if the server told `choose`."""

    async def is_reachable(self) -> bool:
        """Whether the server answers, and takes the key. It costs no tokens."""

    async def aclose(self) -> None: ...


def with_unique_ids(calls: Iterable[ToolCall], messages: Sequence[Message]) -> tuple[ToolCall, ...]:
    """The calls, where an id that is missing or already used is replaced, the same way each time."""
    taken = {"", *(call.id for message in messages for call in message.tool_calls)}
    unique = []
    for call in calls:
        number = len(taken)
        while call.id in taken:
            # Nine letters and digits, the one form that every server accepts.
            call = msgspec.structs.replace(call, id=f"call{number:05}")
            number += 1
        taken.add(call.id)
        unique.append(call)
    return tuple(unique)
