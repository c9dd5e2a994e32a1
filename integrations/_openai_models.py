"""The OpenAI Agents SDK's models, with each call as a step."""

import dataclasses
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Final

import agents
import pydantic
from openai.types.responses import Response, ResponseCompletedEvent, ResponseUsage

from jalon.integrations import _agents, _turns

_USAGE: Final = pydantic.TypeAdapter(agents.Usage)
_OPENAI_MODELS: Final = (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel)
_KEPT: Final = ("response_id", "request_id", "raw_usage", "checkpoint_reason", "end_turn")


@dataclasses.dataclass
class Speaker:
    """The agent whose turn it is in one run. There is no `session` if nothing is recorded."""

    session: _agents.Session | None
    agent: str
    conversation: str = dataclasses.field(default_factory=secrets.token_hex)


class RecordedProvider(agents.ModelProvider):
    def __init__(self, inner: agents.ModelProvider, speaker: Speaker) -> None:
        self._inner: agents.ModelProvider = inner._inner if isinstance(inner, RecordedProvider) else inner
        self._speaker = speaker

    def get_model(self, model_name: str | None) -> agents.Model:
        return RecordedModel(self._inner.get_model(model_name), self._speaker)

    async def aclose(self) -> None:
        await self._inner.aclose()


class RecordedModel(agents.Model):
    def __init__(self, inner: agents.Model, speaker: Speaker) -> None:
        self._inner: agents.Model = inner._inner if isinstance(inner, RecordedModel) else inner
        self._speaker = speaker
        asked = ("get_default_model_settings", "get_retry_advice", "close", "_get_request_settings")
        vars(self).update({name: getattr(self._inner, name) for name in (*asked, "_cleanup_on_run_end")})

    async def get_response(self, *args: Any, **given: Any) -> agents.ModelResponse:
        session = self._speaker.session
        recorded = await self._call(args, given, streams=bool(session and session.streams))
        output = Response.model_construct(output=recorded["output"]).output
        usage = _USAGE.validate_python(recorded["usage"])
        return agents.ModelResponse(output, usage, **{name: recorded.get(name) for name in _KEPT})

    async def stream_response(self, *args: Any, **given: Any) -> AsyncIterator[Any]:
        """The deltas go to the run's stream. The SDK gets the whole reply alone, as it will in a replay."""
        recorded = await self._call(args, given, streams=True)
        usage = ResponseUsage.model_construct(**recorded["usage"])
        response = Response.model_construct(id=recorded["response_id"], output=recorded["output"], usage=usage)
        yield ResponseCompletedEvent.model_construct(type="response.completed", response=response, sequence_number=0)

    async def _call(self, args: tuple[Any, ...], given: dict[str, Any], *, streams: bool) -> dict[str, Any]:
        named = dict(zip(("system_instructions", "input"), args, strict=False)) | given
        instructions, items, speaker = named["system_instructions"], named["input"], self._speaker
        prompt = [_turns.message("system", instructions)] if instructions else []
        prompt += [_turns.message("user", items)] if isinstance(items, str) else _messages(items)

        async def ask() -> tuple[dict[str, Any], _turns.Reply]:
            response = await (self._read_stream if streams else self._inner.get_response)(*args, **given)
            output = [item.model_dump(mode="json", exclude_unset=True, warnings=False) for item in response.output]
            usage = response.usage
            recorded = {"output": output, "usage": _USAGE.dump_python(usage, mode="json")}
            recorded |= {name: getattr(response, name) for name in _KEPT}
            tokens = usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens or 0
            model, is_openai = str(getattr(self._inner, "model", "")), isinstance(self._inner, _OPENAI_MODELS)
            return recorded, _turns.Reply(_messages(output), model, *tokens, provider="openai" if is_openai else None)

        if speaker.session:
            return dict(await speaker.session.call_model(speaker.agent, prompt, ask))
        recorded, reply = await ask()
        if _agents.where() == "step":
            _turns.record(speaker.agent, speaker.conversation, _turns.added_by(prompt, is_first=False), reply)
        return recorded

    async def _read_stream(self, *args: Any, **given: Any) -> agents.ModelResponse:
        whole = None
        async for event in self._inner.stream_response(*args, **given):
            if event.type == "response.output_text.delta":
                _agents.emit(event.delta)
            elif event.type == "response.completed":
                whole = event.response
        if whole is None:
            raise agents.ModelBehaviorError("The model's stream ended with no complete response.")
        usage = _USAGE.validate_python({"requests": 1, **(whole.usage.model_dump() if whole.usage else {})})
        return agents.ModelResponse(whole.output, usage, whole.id)


def _messages(items: Sequence[Any]) -> list[_turns.Message]:
    found: list[_turns.Message] = []
    for message in (it for item in items for it in _read(item if isinstance(item, dict) else item.model_dump())):
        # One reply is an item for its text, and another for each of its calls.
        if message["tool_calls"] and found and found[-1]["role"] == "assistant":
            found[-1]["tool_calls"] += message["tool_calls"]
        else:
            found.append(message)
    return found


def _read(item: dict[str, Any]) -> Iterator[_turns.Message]:
    match item:
        case {"type": "function_call"}:
            call = _turns.tool_call(item["call_id"], item["name"], item["arguments"])
            yield _turns.message("assistant", calls=[call])
        case {"type": "function_call_output"}:
            yield _turns.message("tool", _text(item["output"]), answers=item["call_id"])
        case {"role": role, "content": content}:
            yield _turns.message(role if role in ("user", "assistant") else "system", _text(content))


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(
        part.get("text") or part.get("refusal") or ("" if "text" in part else _turns.attachment(part.get("type"), part))
        for part in content or ()
    )
