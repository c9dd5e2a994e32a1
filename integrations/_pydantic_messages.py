"""Pydantic AI's messages, in the form in which Jalon records a conversation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic_ai import messages as parts

from jalon.integrations import _turns


class Prompts:
    """Converts the prompts of one run, each of which is likely to start with the one before."""

    def __init__(self) -> None:
        self._given: list[parts.ModelMessage] = []
        self._converted: list[_turns.Message] = []

    def convert(self, messages: Sequence[parts.ModelMessage]) -> list[_turns.Message]:
        if list(messages[: len(self._given)]) != self._given:
            self._given, self._converted = [], []
        for each in messages[len(self._given) :]:
            self._given.append(each)
            self._converted += _messages(each)
        requests = (each for each in reversed(messages) if isinstance(each, parts.ModelRequest))
        instructions = next((each.instructions for each in requests if each.instructions), None)
        return ([_turns.message("system", instructions)] if instructions else []) + self._converted


def _messages(given: parts.ModelMessage) -> Iterator[_turns.Message]:
    if isinstance(given, parts.ModelResponse):
        calls = [_turns.tool_call(call.tool_call_id, call.tool_name, call.args) for call in given.tool_calls]
        yield _turns.message("assistant", given.text or "", calls)
        return
    for part in given.parts:
        match part:
            case parts.SystemPromptPart():
                yield _turns.message("system", part.content)
            case parts.UserPromptPart():
                items = [part.content] if isinstance(part.content, str) else part.content
                yield _turns.message("user", "\n".join(map(_text, items)))
            case parts.ToolReturnPart():
                yield _turns.message("tool", part.model_response_str(), answers=part.tool_call_id)
            case parts.RetryPromptPart(tool_name=None):
                yield _turns.message("user", part.model_response())
            case parts.RetryPromptPart():
                yield _turns.message("tool", part.model_response(), answers=part.tool_call_id)


def _text(item: Any) -> str:
    if isinstance(text := getattr(item, "content", item), str):
        return text
    return _turns.attachment(item.kind, getattr(item, "data", None) or getattr(item, "url", None))


def reply_of(response: parts.ModelResponse) -> _turns.Reply:
    usage = response.usage
    # Pydantic AI prices a response that has no cost, and would do so again at each replay.
    if usage.cost is None:
        with suppress(LookupError, ValueError):
            usage.cost = response.cost().total_price
    tokens = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    return _turns.Reply(list(_messages(response)), response.model_name, *tokens, usage.cost, response.provider_name)
