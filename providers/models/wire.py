"""The chat-completions format: writing a request and reading a successful response."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec

from jalon.providers.models.endings import whole_reply
from jalon.providers.models.messages import Message, Reasoning, Reply, ToolDefinition, Usage, with_items
from jalon.providers.redaction import Secrets
from jalon.providers.text import storable, storable_json

# Google documents this signature for a call that its model did not make.
_NOT_GEMINIS_OWN: Final = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_LITELLM_COST: Final = "x-litellm-response-cost"


class _Signed(msgspec.Struct, kw_only=True):
    """Where servers put the reasoning and the signatures that they want back, on a message or on a tool call."""

    reasoning: Any = None
    reasoning_content: Any = None
    reasoning_details: Any = None
    reasoning_items: Any = None
    thinking_blocks: Any = None
    thought_signature: Any = None
    extra_content: Any = None
    provider_specific_fields: Any = None

    def to_send_back(self) -> dict[str, Any]:
        given = {name: it for name in _Signed.__struct_fields__ if (it := getattr(self, name)) not in (None, [], {})}
        # LiteLLM keeps much else there, which its providers refuse.
        own = given.pop("provider_specific_fields", None)
        signatures = {name: it for name, it in own.items() if "signature" in name} if isinstance(own, dict) else {}
        return given | ({"provider_specific_fields": signatures} if signatures else {})


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(_Signed):
    function: _Function
    id: str | int | None = None


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""


class _Message(_Signed):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    refusal: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    error: Any = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cost: Any = None


class Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def write_request(
    model: str, messages: Sequence[Message], tools: Sequence[ToolDefinition], options: Mapping[str, Any]
) -> bytes:
    request: dict[str, Any] = {**options, "model": model, "messages": [_write_message(it, model) for it in messages]}
    if tools:
        functions = (msgspec.structs.asdict(tool) | {"parameters": with_items(tool.parameters)} for tool in tools)
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    else:
        # Servers refuse these with no tools, as in a critic's call.
        request = {name: it for name, it in request.items() if name not in ("tool_choice", "parallel_tool_calls")}
    return storable(json.dumps(request, ensure_ascii=False)).encode()


def _write_message(message: Message, model: str) -> dict[str, Any]:
    is_own = message.reasoning is not None and message.reasoning.model == model
    kept = dict(message.reasoning.data if message.reasoning and is_own else _in_place_of_reasoning(message, model))
    of_calls = dict(enumerate(kept.pop("tool_calls", ())))
    written: dict[str, Any] = {"role": message.role, "content": message.text} | kept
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
                **of_calls.get(index, {}),
            }
            for index, call in enumerate(message.tool_calls)
        ]
    return written


def _in_place_of_reasoning(message: Message, model: str) -> dict[str, Any]:
    """These models refuse a reply that comes without it, such as one from before a change of model."""
    if message.role == "assistant" and re.search(r"deepseek-(v[4-9]|reasoner)", model):
        return {"reasoning_content": ""}
    is_gemini = message.tool_calls and re.search(r"gemini-[3-9]", model)
    return {"tool_calls": [{"extra_content": _NOT_GEMINIS_OWN}]} if is_gemini else {}


def read_completion(body: str, secrets: Secrets) -> Completion | None:
    """None unless the body is a completion with a choice in it, and no error."""
    try:
        # Written again first, since an escape such as `\/` would hide the key from redaction.
        plain = storable(json.dumps(json.loads(body), ensure_ascii=False))
        completion = msgspec.convert(json.loads(secrets.redact(plain)), Completion, strict=False)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return None
    return completion if completion.choices and not completion.choices[0].error else None


def read_usage(completion: Completion, headers: Mapping[str, str]) -> Usage:
    """With its cost, if OpenRouter or LiteLLM has given one."""
    counted = completion.usage or _Usage()
    details, cost = counted.prompt_tokens_details or _PromptDetails(), None
    with suppress(TypeError, ValueError):
        # LiteLLM gives 0 for a model whose price it doesn't know.
        cost = float(counted.cost) if counted.cost is not None else float(headers.get(_LITELLM_COST, "")) or None
    return Usage(
        counted.prompt_tokens or 0,
        # Gemini and Grok count their reasoning only in the total.
        max(counted.completion_tokens or 0, (counted.total_tokens or 0) - (counted.prompt_tokens or 0)),
        details.cached_tokens or counted.prompt_cache_hit_tokens or 0,
        details.cache_write_tokens or counted.cache_creation_input_tokens or 0,
        cost if cost is not None and math.isfinite(cost) and 0 <= cost < 10**6 else None,
    )


def read_reply(completion: Completion, model: str, usage: Usage, messages: Sequence[Message]) -> Reply:
    """The reply that follows `messages`, or a ModelError when it is not a whole one."""
    choice = completion.choices[0]
    message, calls = choice.message, choice.message.tool_calls or []
    text = message.content or ""
    if isinstance(text, list):
        text = "".join(part.text for part in text if part.type == "text")
    of_calls, reasoning = [call.to_send_back() for call in calls], None
    if data := message.to_send_back() | ({"tool_calls": of_calls} if any(of_calls) else {}):
        with suppress(ValueError):
            reasoning = Reasoning(model, storable_json(data))
    called = [(call.id, call.function.name, call.function.arguments) for call in calls]
    return whole_reply(choice.finish_reason, text, called, usage, reasoning, messages, message.refusal)
