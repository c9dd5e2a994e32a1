"""The tools of MCP servers, named and described like the built-in ones."""

import asyncio
import hashlib
import json
import os
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from jalon.common.wording import missing_extra
from jalon.providers.models.messages import ToolDefinition
from jalon.providers.redaction import Secrets
from jalon.providers.text import storable
from jalon.providers.tools.results import Effect, ToolResult, present
from jalon.providers.tools.workspace import Workspace
from jalon.specs.mcp import McpServer, variables_in
from jalon.specs.text import InvalidFile

if TYPE_CHECKING:
    from mcp import Client, types

    from jalon.providers.mcp_connection import Connection

# A first start often downloads the server.
CONNECT_SECONDS = 60.0
CALL_SECONDS = 600.0
NAME_CHARS = 64
# Instructions are sent with every request to the model, so they get less room than a result.
INSTRUCTIONS_CHARS = 8_000

_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSW|AUTH|CREDENTIAL|COOKIE|_PAT$", re.IGNORECASE)


class McpError(Exception):
    """Its message names the server, the cause and the next step."""


class McpNotSent(McpError):
    """No tool ran, so trying again is safe."""


class McpOutcomeUnknown(McpError):
    """The call may have reached the server, and no answer came back."""


class McpTool(msgspec.Struct, frozen=True):
    """All that a call needs, and no secret. `name` is the server's own name for the tool."""

    server: str
    name: str
    definition: ToolDefinition
    effect: Effect


@dataclass(eq=False, repr=False)
class McpServers:
    """Connects to each server when it is first needed, and again after a connection is lost.

    Any task of one event loop may use it. Stdio servers hold `lock_path` as commands do in `run_process`.
    """

    servers: Mapping[str, McpServer]
    workspace: Workspace
    lock_path: Path | None = None
    connect_seconds: float = CONNECT_SECONDS
    call_seconds: float = CALL_SECONDS

    def __post_init__(self) -> None:
        check_prefixes(self.servers)
        self._current: dict[str, Connection] = {}
        self._open: set[Connection] = set()
        self._sessions: dict[str, str] = {}

    def session_of(self, server: str) -> str | None:
        """A random id of the connection that the server's latest call used. A renewed session has a new one."""
        return self._sessions.get(server)

    async def instructions(self, server: str) -> str:
        """What the server's handshake says about using it, redacted, storable and capped; or McpNotSent."""
        connection, client = await self._connect(server)
        text = storable(connection.secrets.redact(client.instructions or "")).strip()
        if (excess := len(text) - INSTRUCTIONS_CHARS) > 0:
            return f"{text[:INSTRUCTIONS_CHARS]}\n[Instructions cut: {excess} characters left out.]"
        return text

    async def list_tools(self, server: str, *, may_resend: bool = True) -> tuple[McpTool, ...]:
        """Every tool of a server, or McpNotSent."""
        connection, client = await self._connect(server)
        from jalon.providers.mcp_connection import classify_failure

        try:
            with connection.in_use():
                async with asyncio.timeout(self.connect_seconds):
                    listed = await _list_pages(client)
        except Exception as error:
            await connection.close()
            if may_resend and classify_failure(error) == "session_lost":
                return await self.list_tools(server, may_resend=False)
            cause = _explain(connection, error, self.connect_seconds)
            raise McpNotSent(f"MCP server {server!r} did not list its tools: {cause}. Try again.") from None
        tools: dict[str, McpTool] = {}
        # Names that are valid as they stand come first, so that they keep theirs in a clash.
        for tool in sorted(listed, key=lambda tool: _plain(tool.name) != tool.name):
            name = _function_name(server, tool.name, tools)
            schema = {"type": "object", "properties": {}, **tool.input_schema}
            definition = ToolDefinition(name, connection.secrets.redact(tool.description or ""), schema)
            tools[name] = McpTool(server, tool.name, definition, _effect(tool))
        return tuple(tools.values())

    async def call(self, tool: McpTool, arguments: Mapping[str, Any], *, may_resend: bool = True) -> ToolResult:
        """The tool's result, its own failures included; else McpNotSent or McpOutcomeUnknown.

        A stdio server that may still be acting on an abandoned call is gone before this raises.
        """
        connection, client = await self._connect(tool.server)
        from jalon.providers.mcp_connection import classify_failure

        self._sessions[tool.server] = connection.id
        try:
            with connection.in_use():
                async with asyncio.timeout(self.call_seconds):
                    result = await client.call_tool(tool.name, dict(arguments))
        except asyncio.CancelledError:
            if tool.effect != "none":
                await connection.close()
            raise
        except Exception as error:
            failure = error
        else:
            return present(_as_text(result, connection.secrets), connection.secrets, is_error=result.is_error)
        verdict = classify_failure(failure)
        if verdict == "answered":
            return present(connection.describe(failure), connection.secrets, is_error=True)
        if verdict == "unreadable":
            text = f"The tool may have acted, but its answer could not be read: {connection.describe(failure)}."
            return present(text, connection.secrets, is_error=True)
        await connection.close()
        if verdict == "session_lost" and may_resend:
            return await self.call(tool, arguments, may_resend=False)
        what = f"{tool.name} on MCP server {tool.server!r}"
        cause = _explain(connection, failure, self.call_seconds)
        if verdict == "unknown":
            raise McpOutcomeUnknown(f"{what} gave no result: {cause}. Check whether it acted before repeating it.")
        raise McpNotSent(f"{what} was not run: {cause}. Check the server and its headers, then try again.")

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.close(interrupt=True) for connection in self._open))

    async def _connect(self, name: str) -> tuple["Connection", "Client"]:
        if name not in self.servers:
            raise McpNotSent(f"No mcp.json has a server {name!r}. Add it again.")
        connection = self._current.get(name)
        if connection is None or not connection.is_usable:
            connection = self._current[name] = self._start(self.servers[name])
            self._open.add(connection)
            connection.task.add_done_callback(lambda _: self._open.discard(connection))
        try:
            async with asyncio.timeout(self.connect_seconds):
                return connection, await connection.client()
        except Exception as error:
            await connection.close()
            cause = _explain(connection, error, self.connect_seconds)
        file = self.servers[name].file
        raise McpNotSent(f"MCP server {name!r} could not be reached: {cause}. Check its entry in {file}.")

    def _start(self, written: McpServer) -> "Connection":
        try:
            from jalon.providers.mcp_connection import Connection
        except ImportError as error:
            raise McpNotSent(missing_extra(f"MCP server {written.name!r}", "mcp", error)) from None
        secrets = self.workspace.secrets
        environment = secrets.environment()
        if withheld := sorted(written.variables() & (os.environ.keys() - environment.keys())):
            raise McpNotSent(
                f"{written.file}: server {written.name!r} asks for {withheld[0]}, which holds one of Jalon's "
                "own secrets. Give the server a key of its own, in another variable."
            )
        try:
            server = written.expand(environment)
        except InvalidFile as error:
            raise McpNotSent(str(error)) from None
        secrets = secrets.adding(_credentials(written, server, environment))
        return Connection(server, replace(self.workspace, secrets=secrets), environment, self.lock_path)


def _explain(connection: "Connection", error: Exception, seconds: float) -> str:
    cause = TimeoutError(f"no answer in {seconds:g} s") if isinstance(error, TimeoutError) else error
    return present(connection.describe(cause), connection.secrets).text


def _credentials(written: McpServer, expanded: McpServer, environment: Mapping[str, str]) -> list[str]:
    """The values that are named like credentials. Others, such as ${HOME}, may rightly appear in results."""
    names = {name for name in written.variables() if _SECRET_NAME.search(name)}
    values = []
    for settings, filled in ((written.env, expanded.env), (written.headers, expanded.headers)):
        for key in filter(_SECRET_NAME.search, settings):
            names.update(variables_in(settings[key]))
            values.append(filled[key].removeprefix("Bearer "))
    return values + [environment.get(name, "") for name in names]


async def _list_pages(client: "Client") -> list["types.Tool"]:
    if client.server_capabilities.tools is None:
        return []
    tools: dict[str, types.Tool] = {}
    cursor, seen = None, {None, ""}
    while True:
        page = await client.list_tools(cursor=cursor)
        tools.update((tool.name, tool) for tool in page.tools)
        cursor = page.next_cursor
        if cursor in seen:
            return list(tools.values())
        seen.add(cursor)


def _effect(tool: "types.Tool") -> Effect:
    if tool.annotations and tool.annotations.read_only_hint:
        return "none"
    return "idempotent" if tool.annotations and tool.annotations.idempotent_hint else "once"


def _as_text(result: "types.CallToolResult", secrets: Secrets) -> str:
    parts = []
    for block in result.content:
        if block.type == "text":
            parts.append(block.text)
        elif block.type == "resource_link":
            parts.append(f"[Resource: {block.uri}]")
        elif block.type == "resource":
            parts.append(getattr(block.resource, "text", f"[Binary resource left out: {block.resource.uri}]"))
        else:
            parts.append(f"[Left out: {block.type} of type {block.mime_type}]")
    structured = result.structured_content
    if structured is not None and not _repeats(structured, parts):
        # Once written as JSON, a secret with a quote or a backslash would no longer be recognised.
        parts.append(json.dumps(secrets.redact_json(structured), ensure_ascii=False))
    return "\n".join(parts) or "[No output.]"


def _repeats(structured: Any, parts: list[str]) -> bool:
    """Whether the text already holds the structured content, as it does when an SDK made both from one value."""
    values = [structured]
    if isinstance(structured, dict) and list(structured) in (["result"], ["content"]):
        values += structured.values()
    parsed = [_parse_json(part) for part in parts]
    # A list comes as one block for each item.
    return bool(parts) and any(value in (*parts, *parsed, parts, parsed) for value in values)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _prefix(server: str) -> str:
    # With `__` inside it, one server's name could pass for another's followed by a tool.
    return f"mcp__{re.sub('_+', '_', _plain(server)).strip('_')}__"


def check_prefixes(servers: Mapping[str, McpServer]) -> None:
    owners: dict[str, str] = {}
    for name, server in servers.items():
        if (owner := owners.setdefault(_prefix(name), name)) != name:
            raise InvalidFile(
                f"{server.file}: the tools of {owner!r} and {name!r} would both start with {_prefix(name)}. "
                "Rename one of the servers."
            )


def full_name(tool: McpTool) -> str:
    """`mcp__server__tool` before any shortening or digest. Tools whose names clash share it."""
    return _prefix(tool.server) + _plain(tool.name)


def _function_name(server: str, tool: str, taken: Container[str]) -> str:
    """`mcp__server__tool` as model servers accept it, ending in a digest when it is too long or taken."""
    name = _prefix(server) + _plain(tool)
    if len(name) <= NAME_CHARS and name not in taken:
        return name
    suffix = hashlib.sha256(f"{server}/{tool}".encode()).hexdigest()[:8]
    return f"{name[: NAME_CHARS - 9]}_{suffix}"
