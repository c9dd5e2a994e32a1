"""A client for servers that speak the OpenAI chat-completions protocol."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from jalon.providers.models import failures, wire
from jalon.providers.models.errors import InvalidEndpoint, ModelError, UnknownModel
from jalon.providers.models.http import REPLY_SECONDS, checked_key, open_client
from jalon.providers.models.messages import Message, Reply, ToolDefinition
from jalon.providers.models.prices import priced
from jalon.providers.redaction import Secrets

if TYPE_CHECKING:
    import httpx2

LISTING_SECONDS = 30.0
NAMES_SHOWN = 20

# 403 is a key that may call models but not list them.
_NO_LISTING = (400, 403, 404, 405, 410, 422, 501)
_WANTS_NO_REASONING = re.compile(r"tools with reasoning_effort are not supported.*'none'", re.DOTALL)
# As the owner of their models: llama.cpp, vLLM, SGLang and LM Studio.
_SELF_HOSTED = ("llamacpp", "vllm", "sglang", "organization_owner")
# These are whole names, though those of other models, at other prices, begin with them.
_WHOLE_NAME = re.compile(r"(.*/)?(gpt-\d.*|o\d.*|gemini-\d.*-flash)")
_SIBLING = r"(-(pro|mini|nano|lite|codex|turbo)\b|\.\d)"
# An agent's instructions and tools take a good part of a smaller one.
_SMALL_WINDOW = 16_000
_ENLARGE_OLLAMA = "Start it with OLLAMA_CONTEXT_LENGTH=32768 or more"


class _Listed(msgspec.Struct):
    """Each server has a name of its own for the context window."""

    id: str
    max_model_len: Any = None
    context_length: Any = None
    context_window: Any = None
    max_input_tokens: Any = None
    meta: Any = None
    owned_by: Any = None

    @property
    def window(self) -> int | None:
        served = self.meta.get("n_ctx") if isinstance(self.meta, dict) else None
        told = (served, self.max_model_len, self.max_input_tokens, self.context_length, self.context_window)
        return next((tokens for tokens in told if type(tokens) is int and 0 < tokens < 2**53), None)


class _Listing(msgspec.Struct):
    data: list[_Listed]


class ChatModel:
    """Makes one attempt per call, on one event loop. Nothing that it returns or raises holds the key."""

    def __init__(self, url: str, api_key: str | None = None, *, timeout_seconds: float = REPLY_SECONDS) -> None:
        self._key = checked_key(api_key)
        self._secrets = Secrets([self._key])
        self.address = api_root(url)
        self._timeout_seconds = timeout_seconds
        self._listed: dict[str, int | None] | None = None
        # For Ollama's models, and None for those of any other server: what to warn of.
        self._ollama: dict[str, str | None] = {}
        self._is_self_hosted = False
        self._without_reasoning: set[str] = set()
        self._http = open_client(headers={"Authorization": f"Bearer {self._key}"} if self._key else {})

    def __repr__(self) -> str:
        return f"ChatModel({self.address!r})"

    async def choose(self, name: str | None) -> str:
        if self._listed is None:
            response = await self._get_listing()
            # A word such as `haiku` can only be a piece of a name, so it has to wait for the list.
            if response.status_code in (401, 500) and re.search(r"[\d/-]", name or ""):
                return choose_model(name, [])
            self._listed = self._read_listing(response)
        chosen = choose_model(name, list(self._listed))
        await self._ask_ollama(chosen)
        return chosen

    def context_window(self, model: str) -> int | None:
        return (self._listed or {}).get(model)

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
        given = dict(options or {})
        may_go_without = bool(tools) and "reasoning_effort" not in given

        async def send() -> "httpx2.Response":
            off = {"reasoning_effort": "none"} if may_go_without and model in self._without_reasoning else {}
            request = wire.write_request(model, messages, tools, given | off)
            return await self._send(f"{self.address}/chat/completions", request, self._timeout_seconds)

        response = await send()
        if may_go_without and response.status_code == 400 and _WANTS_NO_REASONING.search(response.text):
            self._without_reasoning.add(model)
            response = await send()
        completion = wire.read_completion(response.text, self._secrets) if response.is_success else None
        if completion is None:
            error = self._explain(response)
            if isinstance(error, UnknownModel) and self._listed:
                raise UnknownModel(f"{str(error).removesuffix('.')}: {_shown(list(self._listed))}.")
            raise error
        usage = wire.read_usage(completion, response.headers)
        # A model of one's own costs nothing like a service's of the same name.
        usage = usage if self._is_self_hosted else priced(usage, model, self.address)
        warning = self._ollama.get(model) or ""
        if may_go_without and model in self._without_reasoning:
            warning = f"{model} takes tools here only with its reasoning off. Use --model openai-responses:{model}."
        return msgspec.structs.replace(wire.read_reply(completion, model, usage, messages), warning=warning)

    async def is_reachable(self) -> bool:
        try:
            self._read_listing(await self._get_listing())
        except ModelError:
            return False
        return True

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _get_listing(self) -> "httpx2.Response":
        return await self._send(f"{self.address}/models", None, min(self._timeout_seconds, LISTING_SECONDS))

    def _read_listing(self, response: "httpx2.Response") -> dict[str, int | None]:
        if response.status_code in _NO_LISTING:
            return {}
        if not response.is_success:
            raise self._explain(response)
        try:
            listing = msgspec.json.decode(response.text, type=_Listing)
        except msgspec.DecodeError:
            return {}
        self._is_self_hosted |= any(model.owned_by in _SELF_HOSTED for model in listing.data)
        return {self._secrets.redact(model.id): model.window for model in listing.data}

    async def _ask_ollama(self, model: str) -> None:
        """Ollama cuts a conversation to its window and says nothing. It tells the window only of a loaded model."""
        listed, root = self._listed, self.address.removesuffix("/v1")
        # Each of its names has a tag, as in `qwen3:8b`.
        if model in self._ollama or not listed or not all(":" in name for name in listed):
            return
        version = await self._send(f"{root}/api/version", None, LISTING_SECONDS)
        if not (version.is_success and '"version"' in version.text):
            self._ollama[model] = None
            return
        self._is_self_hosted = True
        await self._send(f"{root}/api/generate", json.dumps({"model": model}).encode(), self._timeout_seconds)
        loaded = await self._send(f"{root}/api/ps", None, LISTING_SECONDS)
        with suppress(ValueError, LookupError, TypeError):
            windows = {each["name"]: int(each["context_length"]) for each in loaded.json()["models"]}
            listed[model] = windows[model]
        if not (window := listed.get(model)):
            self._ollama[model] = (
                f"Ollama doesn't say how many tokens it gives {model}, and silently cuts what doesn't fit. "
                f"{_ENLARGE_OLLAMA}, and put that number in the setting contextWindow."
            )
        else:
            small = f"Ollama gives {model} only {window:,} tokens, so its conversations are cut short often."
            self._ollama[model] = f"{small} {_ENLARGE_OLLAMA}." if window < _SMALL_WINDOW else ""

    async def _send(self, url: str, body: bytes | None, seconds: float) -> "httpx2.Response":
        import httpx2

        try:
            # One deadline for the whole exchange: a time-out per read never ends a trickle.
            async with asyncio.timeout(seconds):
                if body is None:
                    return await self._http.get(url)
                return await self._http.post(url, content=body, headers={"Content-Type": "application/json"})
        except TimeoutError:
            failure = failures.no_reply_in(seconds, self.address)
        except httpx2.RequestError as error:
            failure = failures.no_response(error, address=self.address, key=self._key)
        # Raised out here so that it doesn't drag along the first error, whose request holds the key.
        raise failure

    def _explain(self, response: "httpx2.Response") -> ModelError:
        return failures.explain(
            response.status_code, response.headers, response.text, address=self.address, key=self._key
        )


def api_root(url: str) -> str:
    """The address that `/models` and `/chat/completions` hang from."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    # The address appears in errors and logs, so it may not carry credentials, and a bad one isn't quoted.
    if not usable or parts.username or parts.password or parts.query:
        raise InvalidEndpoint(
            "The model server's address is not usable. "
            "Write it like http://localhost:4000, with no password or query, and give the key apart."
        )
    path = parts.path.rstrip("/")
    root = path.removesuffix("/chat/completions")
    is_complete = root != path or re.search(r"/v\d", path)
    return f"{parts.scheme}://{parts.netloc}{root}{'' if is_complete else '/v1'}"


def choose_model(name: str | None, listed: Sequence[str]) -> str:
    """The exact name, else the first that contains it, and with no name the first model.

    A name that the list lacks is taken as it is, since lists lag behind what a server offers.
    """
    wanted = (name or "").strip().removeprefix("litellm:")
    # LiteLLM lists a route such as `openai/*` for models that it can't enumerate.
    models = [model for model in listed if "*" not in model]
    if not wanted:
        if not models:
            raise UnknownModel("The server lists no model. Name one with --model or DefaultModel.")
        return models[0]
    if not listed or wanted in models:
        return wanted
    folded = wanted.casefold()
    # To Ollama, `llama3` is exactly `llama3:latest`, and not the `llama3.1` that may be listed first.
    same = [model for model in models if model.casefold() in (folded, f"{folded}:latest")]
    same += [model for model in models if model.casefold().rpartition("/")[2] == folded]
    same += [model for model in models if re.fullmatch(rf"(.*/)?{re.escape(folded)}-[\d-]{{8,10}}", model.casefold())]
    piece = re.escape(folded) + (f"(?!{_SIBLING})" if _WHOLE_NAME.fullmatch(folded) else "")
    return next(iter(same + [model for model in models if re.search(piece, model.casefold())]), wanted)


def _shown(listed: Sequence[str]) -> str:
    return ", ".join(listed[:NAMES_SHOWN]) + (", …" if len(listed) > NAMES_SHOWN else "")
