"""A client for Anthropic's, Gemini's and OpenAI's Responses protocols. Pydantic AI writes and reads them."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final, cast

import httpx2
from pydantic_ai import direct, exceptions
from pydantic_ai import messages as parts
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import ToolDefinition as TheirTool

from jalon.providers.models import errors, failures
from jalon.providers.models.endings import whole_reply
from jalon.providers.models.http import REPLY_SECONDS, checked_key, open_client
from jalon.providers.models.messages import Message, Reasoning, Reply, ToolDefinition, Usage, with_items
from jalon.providers.models.prices import priced
from jalon.providers.redaction import Secrets
from jalon.providers.text import storable

_OPTIONS: Final[ContextVar[Mapping[str, Any]]] = ContextVar("jalon model options")


class NativeModel:
    """Makes one attempt per call, on one event loop. Models are named with their protocol, as in `google:NAME`."""

    def __init__(self, protocol: str, url: str, api_key: str | None) -> None:
        self._protocol, self.address, self._key = protocol, url, checked_key(api_key)
        self._secrets = Secrets([self._key])
        self._http = open_client(event_hooks={"request": [_add_options], "response": [_raise_status_of_error]})
        self._make = _MAKERS[protocol](url, self._key, self._http)
        self._models: dict[str, Model] = {}

    def __repr__(self) -> str:
        return f"NativeModel({self._protocol!r}, {self.address!r})"

    def _model(self, name: str) -> Model:
        if name not in self._models:
            self._models[name] = self._make(name.partition(":")[2])
        return self._models[name]

    async def choose(self, name: str | None) -> str:
        assert name
        return name

    def context_window(self, model: str) -> int | None:
        return self._model(model).context_window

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
        _OPTIONS.set({name: it for name, it in (options or {}).items() if tools or name not in _FOR_TOOLS})
        offered = [
            TheirTool(name=it.name, description=it.description, parameters_json_schema=with_items(it.parameters))
            for it in tools
        ]
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                response = await direct.model_request(
                    self._model(model),
                    list(_write(messages, model)),
                    model_settings={"cache": True, "timeout": REPLY_SECONDS},
                    model_request_parameters=ModelRequestParameters(function_tools=offered),
                    instrument=False,
                )
        except Exception as error:
            failure = self._explain(error)
        else:
            return self._read(response, model, messages)
        # Raised out here so that it doesn't drag along the first error, whose request holds the key.
        raise failure

    def _explain(self, error: Exception) -> errors.ModelError:
        where = {"address": self.address, "key": self._key}
        if isinstance(error, exceptions.ModelHTTPError):
            body = error.body if isinstance(error.body, str) else json.dumps(error.body, default=str)
            return failures.explain(error.status_code, error.headers or {}, body, **where)
        if isinstance(error, TimeoutError):
            return failures.no_reply_in(REPLY_SECONDS, self.address)
        if isinstance(error, exceptions.ModelConnectionError | httpx2.RequestError):
            return failures.no_response(error, **where)
        said = failures.excerpt(str(error), self._key)
        if isinstance(error, exceptions.UserError | exceptions.ContentFilterError):
            return errors.RequestRefused(f"The request was turned down: {said} Check the model and its options.")
        return errors.Retryable(f"The response of {self.address} holds no reply: {said} Try again.")

    def _read(self, response: parts.ModelResponse, model: str, messages: Sequence[Message]) -> Reply:
        counted = response.usage
        tokens = counted.input_tokens, counted.output_tokens, counted.cache_read_tokens, counted.cache_write_tokens
        usage = priced(Usage(*tokens), model.partition(":")[2], self.address)
        (dumped,) = json.loads(storable(self._secrets.redact(_dump(response))))
        calls = [(it["tool_call_id"], it["tool_name"], it.pop("args", None)) for it in dumped["parts"] if _is_call(it)]
        text = "".join(it["content"] for it in dumped["parts"] if it["part_kind"] == "text")
        reasoning = None
        if any(isinstance(it, parts.ThinkingPart) or getattr(it, "provider_details", None) for it in response.parts):
            reasoning = Reasoning(model, {name: dumped[name] for name in ("parts", "provider_name", "model_name")})
        details = response.provider_details or {}
        # The library's own word for the ending is None both for one that it doesn't know and for none at all.
        ending = details.get("finish_reason") or response.finish_reason or "none was given"
        if response.finish_reason == "content_filter":
            ending = "content_filter"
        return whole_reply(ending, text, calls, usage, reasoning, messages, details.get("refusal"))

    async def is_reachable(self) -> bool:
        """These services are asked for nothing but replies, so it can't be told."""
        return False

    async def aclose(self) -> None:
        await self._http.aclose()


_FOR_TOOLS: Final = ("tool_choice", "parallel_tool_calls", "toolConfig")


async def _add_options(request: httpx2.Request) -> None:
    """Options are the protocol's own fields, which the library has no one way to pass on."""
    if options := _OPTIONS.get({}):
        content = json.dumps(_merged(json.loads(await request.aread()), options)).encode()
        request.stream = httpx2.ByteStream(content)
        request.headers["Content-Length"] = str(len(content))


async def _raise_status_of_error(response: httpx2.Response) -> None:
    """The SDKs take any 200 for a reply, even one that holds only an error."""
    if response.is_success and "json" in response.headers.get("content-type", ""):
        await response.aread()
        with suppress(ValueError, AttributeError):
            if response.json().get("error"):
                response.status_code = failures.status_within(response.text) or 400


def _merged(body: Any, options: Any) -> Any:
    if not (isinstance(body, dict) and isinstance(options, Mapping)):
        return options
    return body | {name: _merged(body.get(name), it) for name, it in options.items()}


def _dump(response: parts.ModelResponse) -> str:
    return json.dumps(parts.ModelMessagesTypeAdapter.dump_python([response], mode="json"), ensure_ascii=False)


def _is_call(part: Mapping[str, Any]) -> bool:
    return bool(part["part_kind"] == "tool-call")


def _write(messages: Sequence[Message], model: str) -> Iterator[parts.ModelMessage]:
    names = {call.id: call.name for message in messages for call in message.tool_calls}
    instructions = "\n\n".join(message.text for message in messages if message.role == "system") or None
    said: list[parts.ModelRequestPart] = []
    for message in messages:
        if message.role == "user":
            said.append(parts.UserPromptPart(message.text))
        elif message.role == "tool":
            said.append(parts.ToolReturnPart(names[message.tool_call_id], message.text, message.tool_call_id))
        elif message.role == "assistant":
            yield parts.ModelRequest(said, instructions=instructions)
            yield _write_reply(message, model)
            said = []
    yield parts.ModelRequest(said, instructions=instructions)


def _write_reply(message: Message, model: str) -> parts.ModelResponse:
    if message.reasoning is None or message.reasoning.model != model:
        calls = [parts.ToolCallPart(call.name, call.arguments, call.id) for call in message.tool_calls]
        return parts.ModelResponse([parts.TextPart(message.text)] * bool(message.text.strip()) + list(calls))
    (recorded,) = parts.ModelMessagesTypeAdapter.validate_python([{**message.reasoning.data, "kind": "response"}])
    remaining, kept = iter(message.tool_calls), list[Any]()
    for part in recorded.parts:
        if not isinstance(part, parts.ToolCallPart):
            kept.append(part)
        elif call := next(remaining, None):
            kept.append(dataclasses.replace(cast(Any, part), args=call.arguments, tool_call_id=call.id))
    return dataclasses.replace(cast(parts.ModelResponse, recorded), parts=kept)


# Each gives a function from a name to a model. The SDKs' own retries are off, since the step has its own.


def _anthropic(url: str, key: str, http: httpx2.AsyncClient) -> Any:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    client = AsyncAnthropic(base_url=url, api_key=key, http_client=http, max_retries=0)
    return lambda name: AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))


def _google(url: str, key: str, http: httpx2.AsyncClient) -> Any:
    from google.genai.types import HttpRetryOptions
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    provider = GoogleProvider(base_url=url, api_key=key, http_client=http, retry_options=HttpRetryOptions(attempts=1))
    return lambda name: GoogleModel(name, provider=provider)


def _responses(url: str, key: str, http: httpx2.AsyncClient) -> Any:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=url, api_key=key, http_client=http, max_retries=0)
    return lambda name: OpenAIResponsesModel(name, provider=OpenAIProvider(openai_client=client))


_MAKERS: Final = {"anthropic": _anthropic, "google": _google, "openai-responses": _responses}
