"""A conversation's size, and its work as text of a bounded length for another reader."""

import json
from collections.abc import Sequence
from typing import Final

from jalon.providers.models.messages import Message

_CHARACTERS_PER_TOKEN: Final = 4
_SHORTEST_ITEM: Final = 200
_LABELS: Final = {"user": "Told", "assistant": "Agent", "tool": "Result"}


def estimate_tokens(messages: Sequence[Message]) -> int:
    return sum(len(_as_text(message)) for message in messages) // _CHARACTERS_PER_TOKEN


def shortened(text: str, room: int) -> str:
    """Its start and its end, where errors and conclusions are."""
    return text if len(text) <= room else f"{text[: room // 2]} […] {text[len(text) - room // 2 :]}"


def digest(messages: Sequence[Message], room: int) -> str:
    """The longest messages are shortened first. If that is not enough, the earliest are left out."""
    items = [f"{_LABELS[message.role]}: {_as_text(message)}" for message in messages if message.role != "system"]
    kept = items[-max(room // _SHORTEST_ITEM, 1) :]
    share = room
    for done, length in enumerate(sorted(map(len, kept))):
        share = room // (len(kept) - done)
        if length > share:
            break
        room -= length
    omitted = [f"[{len(items) - len(kept)} earlier messages are left out.]"] * (len(items) > len(kept))
    return "\n\n".join([*omitted, *(shortened(item, share) for item in kept)])


def _as_text(message: Message) -> str:
    calls = (f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in message.tool_calls)
    return "\n".join(filter(None, (message.text, *calls)))
