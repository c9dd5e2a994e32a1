"""An agent's conversation as a page shows it, with each tool's result under its call."""

import re
from collections.abc import Sequence
from typing import Final, NamedTuple

from jalon.common.messages import Message

# A model is told of a failure in words alone. These are ours, and those of the frameworks that we adapt.
_FAILURE: Final = re.compile(r"Error\b|Permission denied|An error occurred while")
_RETRY: Final = "Fix the errors and try again."


class Exchange(NamedTuple):
    """`results` are by the place of their call in the message."""

    message: Message
    results: dict[int, Message]


def is_failure(result: Message) -> bool:
    return bool(_FAILURE.match(result.text)) or result.text.endswith(_RETRY)


def exchanges(messages: Sequence[Message]) -> list[Exchange]:
    """Another framework's model may use an id again, so a result goes to the latest call with its id that lacks one."""
    found: list[Exchange] = []
    waiting: dict[str | None, list[tuple[Exchange, int]]] = {}
    for message in messages:
        if message.role == "tool" and (calls := waiting.get(message.tool_call_id)):
            exchange, place = calls.pop()
            exchange.results[place] = message
            continue
        found.append(exchange := Exchange(message, {}))
        for place, call in reversed(list(enumerate(message.tool_calls))):
            waiting.setdefault(call.id, []).append((exchange, place))
    return found
