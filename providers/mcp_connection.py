"""One connection to an MCP server. This is the only module that imports the SDK, which is slow to load."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import SessionNotFoundError

from jalon.providers.processes import outlast_cancellation, supervised
from jalon.providers.tools.workspace import Workspace
from jalon.specs.mcp import McpServer

STDERR_BYTES = 1000

# The SDK gives these codes and this message to failures of its own, where the server's answer was lost.
_LOST_CODES = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST)
_LOST_MESSAGE = "Server returned an error response"


class _Rejected(httpx2.RequestError):
    """An HTTP status which proves that nothing ran. The SDK would report it like any other."""


async def _raise_if_rejected(response: httpx2.Response) -> None:
    if response.request.method == "POST" and response.status_code in (401, 403, 429):
        raise _Rejected(f"HTTP {response.status_code} {response.reason_phrase}")


class Connection:
    """A task of its own enters and leaves the SDK's client, as the SDK requires; any task may call."""

    def __init__(self, server: McpServer, workspace: Workspace, env: dict[str, str], lock_path: Path | None) -> None:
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
        else:
            words = str(cause).rstrip(".") or type(cause).__name__
        return self.secrets.redact(words + (f". It wrote: {self._stderr}" if self._stderr else ""))

    async def _live(self) -> None:
        try:
            with self._lifetime:
                # A result that breaks its schema still tells the model more than an error would.
                async with Client(self._transport(), cache=None, validate_tool_results=False) as self._client:
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self.is_usable = False
            self._settled.set()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """The SDK's transport, watched for its end, so that no call goes to a server already dead."""
        async with AsyncExitStack() as stack:
            incoming, outgoing = await self._open(stack)
            sender, receiver = anyio.create_memory_object_stream[Any]()

            async def relay() -> None:
                with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await sender.send(message)
                self._retire()

            async with receiver, anyio.create_task_group() as tasks:
                tasks.start_soon(relay)
                yield receiver, outgoing
                tasks.cancel_scope.cancel()

    async def _open(self, stack: AsyncExitStack) -> Any:
        server = self._server
        if server.transport == "stdio":
            return await stack.enter_async_context(self._start_process())
        headers = {name: value.strip() for name, value in server.headers.items()}
        if server.transport == "sse":
            return await stack.enter_async_context(sse_client(server.url, headers))
        http = httpx2.AsyncClient(
            headers=headers,
            # The caller's deadline covers the whole exchange.
            timeout=None,
            # A kept connection that the server closes just as a call goes out would open a needless doubt.
            limits=httpx2.Limits(max_keepalive_connections=0),
            event_hooks={"response": [_raise_if_rejected]},
        )
        await stack.enter_async_context(http)
        return await stack.enter_async_context(
            streamable_http_client(server.url, http_client=http, keep_open_on_network_error=True)
        )

    @asynccontextmanager
    async def _start_process(self) -> AsyncIterator[Any]:
        argv = [os.path.expanduser(self._server.command), *self._server.args]
        program, *args = supervised(argv, cwd=self._cwd, env=self._env, lock_path=self._lock_path)
        parameters = StdioServerParameters(command=program, args=args, env=self._env, cwd=self._cwd)
        # Not our own standard error, where a secret or a terminal escape would pass unchecked.
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with stdio_client(parameters, log) as streams:
                    yield streams
            finally:
                start = max(os.fstat(log.fileno()).st_size - STDERR_BYTES, 0)
                text = os.pread(log.fileno(), STDERR_BYTES, start).decode(errors="replace")
                self._stderr = (self.secrets.redact_around_gap("", text)[1] if start else text).strip()


def classify_failure(error: BaseException) -> Literal["answered", "session_lost", "not_sent", "unknown"]:
    """What an error raised by a call proves about that call."""
    cause = _root(error)
    if isinstance(cause, SessionNotFoundError):
        return "session_lost"
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | _Rejected):
        return "not_sent"
    if isinstance(cause, MCPError) and cause.code not in _LOST_CODES and cause.message != _LOST_MESSAGE:
        return "answered"
    return "unknown"


def _root(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return _root(error.exceptions[0])
    if isinstance(error, MCPError) and error.__cause__:
        return _root(error.__cause__)
    return error
