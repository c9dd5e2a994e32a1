"""The chat-completions format: writing a request and reading a successful response."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from jalon.providers.models.errors import EmptyReply, ModelError, ReplyTooLong, RequestRefused, Retryable
from jalon.providers.models.messages import Message, Reply, ToolCall, ToolDefinition, Usage, with_unique_ids
from jalon.providers.redaction import Secrets
from jalon.providers.text import storable, storable_json


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | int | None = None


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def write_request(model: str, messages: Sequence[Message], tools: Sequence[ToolDefinition]) -> bytes:
    request: dict[str, Any] = {"model": model, "messages": [_write_message(m) for m in messages]}
    if tools:
        request["tools"] = [{"type": "function", "function": msgspec.structs.asdict(t)} for t in tools]
    return storable(json.dumps(request, ensure_ascii=False)).encode()


def _write_message(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.tool_call_id:
        written["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        # Some servers refuse blank text beside tool calls.
        written["content"] = message.text if message.text.strip() else None
        written["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    return written


def read_completion(body: str, secrets: Secrets) -> Completion | None:
    """None unless the body is a completion with a choice in it."""
    try:
        # Written again first, since an escape such as `\/` would hide the key from redaction.
        plain = storable(json.dumps(json.loads(body), ensure_ascii=False))
        completion = msgspec.convert(json.loads(secrets.redact(plain)), Completion, strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return None
    return completion if completion.choices else None


def read_reply(completion: Completion, messages: Sequence[Message]) -> Reply:
    """The reply that follows `messages`, or a ModelError when it is not a whole one."""
    counted = completion.usage or _Usage()
    usage = Usage(counted.prompt_tokens or 0, counted.completion_tokens or 0)
    choice = completion.choices[0]
    try:
        _check_ending(choice)
        calls = with_unique_ids(map(_read_call, choice.message.tool_calls or ()), messages)
        text = _read_text(choice.message)
        if not calls and not text.strip():
            raise EmptyReply("The model replied with neither text nor a tool call. Try again.")
    except ModelError as error:
        error.usage = usage
        raise
    return Reply(text, calls, usage)


def _check_ending(choice: _Choice) -> None:
    ending = choice.finish_reason
    if ending == "content_filter" or choice.message.refusal:
        reason = choice.message.refusal or "the server's content filter stopped it"
        raise RequestRefused(f"The model did not answer: {reason}. Reword the task, or use another model.")
    if ending in ("error", "abort"):
        raise Retryable("The server failed part-way through the model's reply. Try again.")
    # Arguments that parse prove nothing here: a server may have closed the braces, or lost a later call.
    if ending == "length" and choice.message.tool_calls:
        raise Retryable("The model's tool call was cut off at the output limit. Try again, or raise the limit.")
    if ending == "length":
        raise ReplyTooLong(
            "The model's answer was cut off at the output limit. "
            "Ask for a shorter answer, or raise the model's max_tokens or context size on the server."
        )


def _read_text(message: _Message) -> str:
    if isinstance(message.content, list):
        return "".join(part.text for part in message.content if part.type == "text")
    return message.content or ""


def _read_call(call: _Call) -> ToolCall:
    name, arguments = call.function.name, call.function.arguments
    if not name:
        raise Retryable("The model made a tool call with no name. Try again.")
    try:
        if isinstance(arguments, str):
            # Not strict: small models put bare line breaks inside strings.
            arguments = json.loads(arguments.strip() or "{}", strict=False)
        checked = msgspec.convert(storable_json({} if arguments is None else arguments), dict[str, Any])
    except (ValueError, msgspec.ValidationError, RecursionError):
        raise Retryable(f"The model's arguments for {name} are cut off or are not a JSON object. Try again.") from None
    return ToolCall(str(call.id or ""), name, checked)
