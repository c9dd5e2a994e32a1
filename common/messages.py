"""The messages of a conversation with a model, as runs record them."""

from typing import Any, Literal

import msgspec


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its id is unique in its conversation."""

    id: str
    name: str
    arguments: dict[str, Any] = {}


class Reasoning(msgspec.Struct, frozen=True):
    """The thoughts and signatures that came with a reply. Only the `model` that gave them gets them back."""

    model: str
    data: dict[str, Any]


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    reasoning: Reasoning | None = None
