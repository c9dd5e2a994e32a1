"""One connection to an MCP server. This is the only module that imports the SDK, which is slow to load."""

import asyncio
import json
import os
import re
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import anyio
import httpx2
from anyio.abc import ObjectSendStream
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from jalon.providers.processes import outlast_cancellation, supervised
from jalon.providers.tools.workspace import Workspace
from jalon.specs.mcp import McpServer

Verdict = Literal["answered", "unreadable", "session_lost", "not_sent", "unknown"]

STDERR_BYTES = 1000
# Well within a call's deadline, so that a host that accepts no connection is known not to have had the call.
TCP_CONNECT_SECONDS = 30.0

# Statuses that refuse a request before it runs. Not 408, which some servers send when a handler is slow.
_REFUSED_STATUSES = (400, 402, 404, 405, 406, 407, 410, 411, 413, 414, 415, 421, 422, 426, 428, 431)
_DENIED_STATUSES = (401, 403, 429)
# The protocol asks for 404 when a session has expired, but many servers send 400.
_EXPIRED_STATUSES = (400, 404, 410)
_GATEWAY_STATUSES = (502, 504)

# Escaped backslashes and whole pairs are matched too, so that only a lone surrogate reaches the group.
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)


class _HttpFailure(httpx2.RequestError):
    """A POST that failed, with what that proves. The SDK alone would lose the status and the stage it failed at."""

    def __init__(self, words: str, verdict: Verdict) -> None:
        super().__init__(words)
        self.verdict: Verdict = verdict


class _RepairedBody(httpx2.AsyncByteStream):
    """Replaces broken characters, such as half an emoji, for which the SDK would drop a whole answer."""

    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async for chunk in self._body:
            # Only whole lines, since a chunk may end inside a character.
            if end := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
                yield self._repair(pending + chunk[:end])
                pending.clear()
            pending += chunk[end:]
        yield self._repair(pending)

    async def aclose(self) -> None:
        await self._body.aclose()

    @staticmethod
    def _repair(lines: bytearray) -> bytes:
        text = lines.decode(errors="replace")
        return _SURROGATE_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text).encode()


class _HttpClient(httpx2.AsyncClient):
    """Raises _HttpFailure for a POST whose response cannot hold the answer."""

    def __init__(self, server: McpServer) -> None:
        super().__init__(
            headers={name: value.strip() for name, value in server.headers.items()},
            # The caller's deadline covers the rest of the exchange.
            timeout=httpx2.Timeout(None, connect=TCP_CONNECT_SECONDS),
            # A kept connection that the server closes just as a call goes out would open a needless doubt.
            limits=httpx2.Limits(max_keepalive_connections=0),
        )

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method == "POST":
            response = await self._post(request, json.loads(await request.aread()), options)
        else:
            response = await super().send(request, **options)
        if "content-encoding" not in response.headers and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _RepairedBody(response.stream)
        return response

    async def _post(self, request: httpx2.Request, message: dict[str, Any], options: dict[str, Any]) -> httpx2.Response:
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            failure = _HttpFailure(str(error) or type(error).__name__, "not_sent")
        else:
            if response.status_code not in _DENIED_STATUSES and self._is_left_to_sdk(message, response):
                return response
            error_answer = await _read_error(response)
            # The SDK corrects the headers and calls again.
            is_mismatch = error_answer and error_answer.error.code == types.HEADER_MISMATCH
            if is_mismatch and response.status_code == 400 and not self._has_session(request):
                return response
            verdict = await self._judge(response, message, error_answer)
            status = f"HTTP {response.status_code} {response.reason_phrase}".strip()
            failure = _HttpFailure(f"{error_answer.error.message} ({status})" if error_answer else status, verdict)
        # A call may take several rounds, and a refusal says nothing of the earlier ones.
        if failure.verdict != "answered" and message.get("params", {}).keys() & {"requestState", "inputResponses"}:
            failure.verdict = "unknown"
        raise failure

    def _is_left_to_sdk(self, message: dict[str, Any], response: httpx2.Response) -> bool:
        # The SDK reads the handshake's failures itself, to choose a version of the protocol.
        if message.get("method") not in ("tools/call", "tools/list") or response.status_code in (307, 308):
            return True
        media_type = response.headers.get("content-type", "").lower()
        has_body = response.is_success and response.status_code not in (202, 204)
        return has_body and media_type.startswith(("application/json", "text/event-stream"))

    def _has_session(self, request: httpx2.Request) -> bool:
        return "mcp-session-id" in request.headers

    async def _judge(
        self, response: httpx2.Response, message: dict[str, Any], answer: types.JSONRPCError | None
    ) -> Verdict:
        status = response.status_code
        if status in _DENIED_STATUSES:
            return "not_sent"
        may_have_expired = status in _EXPIRED_STATUSES and self._has_session(response.request)
        if answer and answer.id == message.get("id") and status not in _GATEWAY_STATUSES:
            # With the call's id, this may be the tool's own error about some other kind of session.
            blames_session = status != 400 or re.search("session|initiali", answer.error.message, re.IGNORECASE)
            if may_have_expired and blames_session and await self._refuses_ping(response.request):
                return "session_lost"
            return _judge_error(answer.error)
        if may_have_expired:
            return "session_lost"
        return "not_sent" if status in _REFUSED_STATUSES else "unknown"

    async def _refuses_ping(self, refused: httpx2.Request) -> bool:
        headers = {name: value for name, value in refused.headers.items() if name != "content-length"}
        ping = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "ping"}
        try:
            response = await super().send(httpx2.Request("POST", refused.url, headers=headers, json=ping), stream=True)
        except httpx2.RequestError:
            return False
        await response.aclose()
        return response.status_code in _EXPIRED_STATUSES


class _SseHttpClient(_HttpClient):
    """Hands a failed POST to its caller. The SDK would stop sending, and leave the caller waiting for an answer."""

    def __init__(self, server: McpServer, answers: ObjectSendStream[Any]) -> None:
        super().__init__(server)
        self._answers = answers

    async def _post(self, request: httpx2.Request, message: dict[str, Any], options: dict[str, Any]) -> httpx2.Response:
        try:
            return await super()._post(request, message, options)
        except httpx2.RequestError as failure:
            if "method" in message and "id" in message:
                error = types.ErrorData(code=types.CONNECTION_CLOSED, message="POST failed", data=failure)
                answer = types.JSONRPCError(jsonrpc="2.0", id=message["id"], error=error)
                with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    await self._answers.send(SessionMessage(answer))
            return httpx2.Response(202, request=request)

    def _is_left_to_sdk(self, message: dict[str, Any], response: httpx2.Response) -> bool:
        return response.is_success or response.status_code in (307, 308)

    def _has_session(self, request: httpx2.Request) -> bool:
        return True


async def _read_error(response: httpx2.Response) -> types.JSONRPCError | None:
    try:
        return types.JSONRPCError.model_validate_json(await response.aread())
    except (ValidationError, httpx2.RequestError):
        return None
    finally:
        await response.aclose()


class _FilteredStream(ObjectSendStream[SessionMessage]):
    def __init__(self, stream: Any, may_send: Callable[[SessionMessage], bool]) -> None:
        self._stream = stream
        self._may_send = may_send

    async def send(self, item: SessionMessage) -> None:
        if self._may_send(item):
            await self._stream.send(item)

    async def aclose(self) -> None:
        await self._stream.aclose()


class Connection:
    """A task of its own enters and leaves the SDK's client, as the SDK requires; any task may call."""

    def __init__(self, server: McpServer, workspace: Workspace, env: dict[str, str], lock_path: Path | None) -> None:
        self.id = uuid.uuid4().hex
        self.secrets = workspace.secrets
        self.is_usable = True
        self._server = server
        self._cwd = workspace.directory / os.path.expanduser(server.cwd)
        self._env = env | server.env
        self._lock_path = lock_path
        self._stderr = ""
        self._client: Client | None = None
        self._failure: BaseException = ConnectionError("the connection was closed")
        self._settled = asyncio.Event()
        self._calls = 0
        self._lifetime = anyio.CancelScope()
        self.task = asyncio.create_task(self._live(), name=f"mcp-{server.name}")

    async def client(self) -> Client:
        """Waits for the handshake, and raises what made it fail."""
        await self._settled.wait()
        if self._client is None:
            raise self._failure
        return self._client

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self.is_usable:
                self._retire()

    async def close(self, *, interrupt: bool = False) -> None:
        """Return once the server's processes are gone. Calls under way finish first, unless interrupted."""
        self._retire()
        if interrupt:
            self._lifetime.cancel()
        await outlast_cancellation(self.task)

    def _retire(self) -> None:
        self.is_usable = False
        if not self._calls:
            self._lifetime.cancel()

    def describe(self, error: BaseException) -> str:
        """The root cause, and the last that a closed stdio server wrote to its standard error."""
        cause = _root(error)
        if isinstance(cause, httpx2.HTTPStatusError):
            # Its own text quotes the address, which may hold a token.
            words = f"HTTP {cause.response.status_code}"
        elif isinstance(cause, ValidationError):
            # Its own text quotes values in part, and a part of a secret is not redacted.
            first = cause.errors()[0]
            words = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        else:
            words = str(cause).rstrip(".") or type(cause).__name__
        return self.secrets.redact(words + (f". It wrote: {self._stderr}" if self._stderr else ""))

    async def _live(self) -> None:
        try:
            with self._lifetime:
                if self._server.transport != "http":
                    # `initialize` comes first, as an unknown request such as `server/discover` ends an old server.
                    try:
                        await self._serve("legacy")
                    except Exception as error:
                        if self._settled.is_set() or classify_failure(error) != "answered":
                            raise
                await self._serve("auto")
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self.is_usable = False
            self._settled.set()

    async def _serve(self, mode: Literal["legacy", "auto"]) -> None:
        # A result that breaks its schema still tells the model more than an error would.
        async with Client(self._transport(), mode=mode, cache=None, validate_tool_results=False) as self._client:
            self._stderr = ""
            self._settled.set()
            await anyio.sleep_forever()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """The SDK's transport, watched for its end, so that no call goes to a server already dead."""
        async with AsyncExitStack() as stack:
            sender, receiver = anyio.create_memory_object_stream[Any]()
            stack.enter_context(sender)
            stack.enter_context(receiver)
            incoming, outgoing = await self._open(stack, sender)

            async def relay() -> None:
                with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await sender.send(message)
                self._retire()

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(relay)
                yield receiver, outgoing
                tasks.cancel_scope.cancel()

    async def _open(self, stack: AsyncExitStack, answers: ObjectSendStream[Any]) -> Any:
        server = self._server
        if server.transport == "stdio":
            return await stack.enter_async_context(self._start_process())
        # Events have no size limit, because an answer refused for its size would leave its call in doubt.
        if server.transport == "sse":

            def make_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
                return _SseHttpClient(server, answers)

            return await stack.enter_async_context(
                sse_client(server.url, httpx_client_factory=make_client, max_sse_event_size=None)
            )
        http = await stack.enter_async_context(_HttpClient(server))
        return await stack.enter_async_context(
            streamable_http_client(
                server.url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
            )
        )

    @asynccontextmanager
    async def _start_process(self) -> AsyncIterator[Any]:
        argv = [os.path.expanduser(self._server.command), *self._server.args]
        program, *args = supervised(argv, cwd=self._cwd, env=self._env, lock_path=self._lock_path)
        parameters = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
        # Not our own standard error, where a secret or a terminal escape would pass unchecked.
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with stdio_client(parameters, log) as (incoming, outgoing):
                    yield incoming, _FilteredStream(outgoing, self._may_send_to_process)
            finally:
                start = max(os.fstat(log.fileno()).st_size - STDERR_BYTES, 0)
                text = os.pread(log.fileno(), STDERR_BYTES, start).decode(errors="replace")
                self._stderr = (self.secrets.redact_around_gap("", text)[1] if start else text).strip()

    def _may_send_to_process(self, item: SessionMessage) -> bool:
        # A cancellation breaks a server on mcp 1.6, which then takes one more call and exits without answering.
        is_old = self._client is not None and self._client.protocol_version == "2024-11-05"
        return not (is_old and getattr(item.message, "method", None) == "notifications/cancelled")


def classify_failure(error: BaseException) -> Verdict:
    """What an error raised by a call proves about that call."""
    cause = _root(error)
    if isinstance(cause, _HttpFailure):
        return cause.verdict
    if isinstance(cause, ValidationError):
        return "unreadable"
    # The SDK raises subclasses for a connection that closed or timed out.
    return _judge_error(cause.error) if type(cause) is MCPError else "unknown"


def _judge_error(error: types.ErrorData) -> Verdict:
    """An error is the server's answer whatever its code, unless an SDK wrote it in place of one."""
    match error.code, error.message:
        case types.CONNECTION_CLOSED, "Connection closed":
            # A server's SDK sends this for a tool that it interrupts as it shuts down.
            return "unknown"
        case types.PARSE_ERROR, "Server response contains undecodable text":
            return "unreadable"
        case types.PARSE_ERROR, words if words.startswith(("Failed to parse SSE", "Failed to parse JSON response")):
            # What could not be parsed need not have been the answer.
            return "unknown"
    return "answered"


def _root(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return _root(error.exceptions[0])
    if isinstance(error, MCPError) and isinstance(error.data, BaseException):
        return error.data
    if isinstance(error, MCPError) and error.__cause__:
        return _root(error.__cause__)
    return error
