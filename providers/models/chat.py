"""A client for servers that speak the OpenAI chat-completions protocol."""

import asyncio
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from jalon.providers.models import failures, wire
from jalon.providers.models.errors import InvalidEndpoint, ModelError, Retryable, UnknownModel
from jalon.providers.models.messages import Message, Reply, ToolDefinition
from jalon.providers.redaction import Secrets

if TYPE_CHECKING:
    import httpx2

# An unstreamed reply is silent until it is whole, which takes minutes with a reasoning or local model.
REPLY_SECONDS = 600.0
CONNECT_SECONDS = 10.0
LISTING_SECONDS = 30.0

# 403 is a key that may call models but not list them.
_NO_LISTING = (403, 404, 405, 501)
NAMES_SHOWN = 20


class _Listed(msgspec.Struct):
    """Each server has a name of its own for the context window."""

    id: str
    max_model_len: Any = None
    context_length: Any = None
    context_window: Any = None
    max_input_tokens: Any = None
    meta: Any = None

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
        import httpx2

        self._key = (api_key or "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InvalidEndpoint("The API key holds a line break or a non-ASCII character. Copy it again.")
        self._secrets = Secrets([self._key])
        self.address = api_root(url)
        self._timeout_seconds = timeout_seconds
        self._listed: dict[str, int | None] | None = None
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            follow_redirects=False,
        )

    def __repr__(self) -> str:
        return f"ChatModel({self.address!r})"

    async def choose(self, name: str | None) -> str:
        if self._listed is None:
            self._listed = await self._list_models()
        return choose_model(name, list(self._listed))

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
    ) -> Reply:
        request = wire.write_request(model, messages, tools)
        response = await self._send("chat/completions", request, self._timeout_seconds)
        completion = wire.read_completion(response.text, self._secrets) if response.is_success else None
        if completion is None:
            raise self._explain(response)
        return wire.read_reply(completion, messages)

    async def is_reachable(self) -> bool:
        try:
            await self._list_models()
        except ModelError:
            return False
        return True

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _list_models(self) -> dict[str, int | None]:
        response = await self._send("models", None, min(self._timeout_seconds, LISTING_SECONDS))
        if response.status_code in _NO_LISTING:
            return {}
        if not response.is_success:
            raise self._explain(response)
        try:
            listing = msgspec.json.decode(response.text, type=_Listing)
        except msgspec.DecodeError:
            return {}
        return {self._secrets.redact(model.id): model.window for model in listing.data}

    async def _send(self, path: str, body: bytes | None, seconds: float) -> "httpx2.Response":
        import httpx2

        url = f"{self.address}/{path}"
        try:
            # One deadline for the whole exchange: a time-out per read never ends a trickle.
            async with asyncio.timeout(seconds):
                if body is None:
                    return await self._http.get(url)
                return await self._http.post(url, content=body, headers={"Content-Type": "application/json"})
        except TimeoutError:
            cause = f"no reply within {seconds:g} s."
        except httpx2.RequestError as error:
            cause = f"{type(error).__name__} {failures.excerpt(str(error), self._key)}"
        # Raised out here so that it doesn't drag along the first error, whose request holds the key.
        raise Retryable(f"The call to {self.address} failed: {cause} Check that the server is up at that address.")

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

    `listed` is empty for a server that keeps no list: a name is then taken as it is.
    """
    wanted = (name or "").strip().removeprefix("litellm:")
    # LiteLLM lists a route such as `openai/*` for models that it can't enumerate.
    routes = [model for model in listed if "*" in model]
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
    routed = [wanted for route in routes if fnmatchcase(wanted, route)]
    containing = [model for model in models if folded in model.casefold()]
    if found := same + containing + routed:
        return found[0]
    shown = ", ".join(listed[:NAMES_SHOWN]) + (", …" if len(listed) > NAMES_SHOWN else "")
    raise UnknownModel(f"No model's name contains {wanted!r}. Name one that the server lists: {shown}.")
