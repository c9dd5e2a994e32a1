"""`mcp.json`: the MCP servers that agents may use."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec

from jalon.specs.text import InvalidFile, read_json_object

Transport = Literal["stdio", "http", "sse"]

_TRANSPORTS: dict[str, Transport] = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_WRAPPERS = ("mcpServers", "servers")
_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_EXAMPLE = '{"command": "program", "args": ["--flag"]} or {"url": "https://host/mcp"}'

_Scalar = str | int | float | bool


class McpServer(msgspec.Struct, frozen=True, omit_defaults=True):
    """A server as written, with `${VAR}` left in place until `expand`."""

    name: str
    file: str
    transport: Transport
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}

    def __repr__(self) -> str:
        # Any of the other fields may hold a token.
        return f"McpServer({self.name!r}, {self.file!r}, {self.transport!r})"

    def variables(self) -> set[str]:
        """The names of the environment variables that it refers to."""
        texts = (self.command, *self.args, *self.env.values(), self.cwd, self.url, *self.headers.values())
        return {name for text in texts for name in variables_in(text)}

    def expand(self, environment: Mapping[str, str]) -> "McpServer":
        """The server with its variables filled in. It holds secrets: connect with it, and never store it."""

        def value_of(reference: re.Match[str]) -> str:
            name, default = reference.groups()
            if default is not None:
                return environment.get(name) or default
            if name not in environment:
                raise InvalidFile(
                    f"{self.file}: server {self.name!r} needs the variable {name}, which is not set. "
                    f"Set it, or give a default with ${{{name}:-value}}."
                )
            return environment[name]

        def fill(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        return msgspec.structs.replace(
            self,
            command=fill(self.command),
            args=tuple(map(fill, self.args)),
            env={name: fill(value) for name, value in self.env.items()},
            cwd=fill(self.cwd),
            url=fill(self.url),
            headers={name: fill(value) for name, value in self.headers.items()},
        )


class _Entry(msgspec.Struct):
    """Other programs add fields of their own to this file, so unknown ones pass."""

    type: str | None = None
    command: str | None = None
    args: list[_Scalar] | None = None
    env: dict[str, _Scalar] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, _Scalar] | None = None
    disabled: bool = False


def variables_in(text: str) -> list[str]:
    return [reference[1] for reference in _VARIABLE.finditer(text)]


def read_mcp_servers(path: Path) -> dict[str, McpServer]:
    """The file's servers by name, without the disabled ones."""
    entries = read_json_object(path)
    wrappers = [name for name in _WRAPPERS if name in entries]
    if len(wrappers) > 1:
        raise InvalidFile(f"{path}: it has both `mcpServers` and `servers`. Put all servers in `mcpServers`.")
    if wrappers:
        entries = entries[wrappers[0]]
    if not isinstance(entries, dict):
        raise InvalidFile(f'{path}: `{wrappers[0]}` is not an object. Write it like {{"name": {{…}}}}.')
    servers = (_read_server(path, name, entry) for name, entry in entries.items() if name != "$schema")
    return {server.name: server for server in servers if server}


def _read_server(path: Path, name: str, written: object) -> McpServer | None:
    def invalid(cause: str) -> InvalidFile:
        return InvalidFile(f"{path}: server {name!r}: {cause}. Write it like {_EXAMPLE}.")

    try:
        entry = msgspec.convert(written, _Entry)
    except msgspec.ValidationError as error:
        raise invalid(str(error)) from None
    if entry.disabled:
        return None
    if bool(entry.command) == bool(entry.url):
        raise invalid("it needs either `command` or `url`")
    kind = entry.type or ("stdio" if entry.command else "http")
    transport = _TRANSPORTS.get(re.sub("[-_]", "", kind).lower())
    if transport is None:
        raise invalid(f"type {kind!r} is none of stdio, http and sse")
    if (transport == "stdio") != bool(entry.command):
        raise invalid(f"type {kind!r} doesn't go with `{'command' if entry.command else 'url'}`")
    return McpServer(
        name,
        str(path),
        transport,
        command=entry.command or "",
        args=tuple(map(_as_text, entry.args or ())),
        env={key: _as_text(value) for key, value in (entry.env or {}).items()},
        cwd=entry.cwd or "",
        url=entry.url or "",
        headers={key: _as_text(value) for key, value in (entry.headers or {}).items()},
    )


def _as_text(value: _Scalar) -> str:
    return value if isinstance(value, str) else json.dumps(value)
