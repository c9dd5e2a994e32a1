"""A conversation with a model, as values that the journal can store."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from jalon.common.messages import Message as Message
from jalon.common.messages import Reasoning as Reasoning
from jalon.common.messages import ToolCall as ToolCall

_HOLD_VALUES = ("const", "default", "enum", "examples", "properties")


class ToolDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a model is told of a tool. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """`input_tokens` includes the cached ones. `cost` is in dollars, and None if no price is known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        costs = [it.cost for it in (self, other) if it.cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            round(sum(costs), 9) if costs else None,
        )


class Reply(msgspec.Struct, frozen=True, omit_defaults=True):
    """A whole answer: it has text, tool calls or both. `warning` says what the call had to do without."""

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = msgspec.field(default=Usage())
    reasoning: Reasoning | None = None
    model: str = ""
    warning: str = ""

    @property
    def message(self) -> Message:
        return Message("assistant", self.text, self.tool_calls, reasoning=self.reasoning)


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
        options: Mapping[str, Any] | None = None,
    ) -> Reply:
        """One attempt at the next assistant message. Anything short of a whole one raises ModelError.

        `turn` counts the agent's earlier replies, when `messages` may not hold them all. `options` are more fields
        for the request.
        """

    def context_window(self, model: str) -> int | None:
        """In tokens, if the server told `choose`."""

    async def is_reachable(self) -> bool:
        """Whether the server answers, and takes the key. It costs no tokens."""

    async def aclose(self) -> None: ...


def with_items(schema: Any) -> Any:
    """A tool's schema in which each array says what its items are, since some servers refuse one that doesn't."""
    if isinstance(schema, list):
        return [with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    filled = {key: it if key in _HOLD_VALUES else with_items(it) for key, it in schema.items()}
    if isinstance(named := schema.get("properties"), dict):
        filled["properties"] = {name: with_items(it) for name, it in named.items()}
    kinds = schema.get("type")
    if "array" in (kinds if isinstance(kinds, list) else [kinds]) and not isinstance(schema.get("items"), dict):
        # Drafts of JSON Schema give a tuple's items under either name.
        each = filled.get("prefixItems") or filled.get("items")
        filled["items"] = {"anyOf": each} if isinstance(each, list) and each else {}
    return filled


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
