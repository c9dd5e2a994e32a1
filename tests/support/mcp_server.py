"""A real MCP server. Usage: mcp_server.py (stdio), or mcp_server.py http|sse LISTENING_FD [TOKEN].

It lists its tools two to a page, and works in its working directory.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import PlainTextResponse


class PagedServer(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools = (await super()._handle_list_tools(ctx, params)).tools
        start = int(params.cursor) if params and params.cursor else 0
        following = str(start + 2) if start + 2 < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + 2], next_cursor=following)


server = PagedServer("test", instructions="Count before you add.", log_level="ERROR")
READ_ONLY = types.ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=READ_ONLY)
def pid() -> int:
    return os.getpid()


@server.tool(annotations=READ_ONLY)
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool(annotations=types.ToolAnnotations(idempotent_hint=True))
def picture() -> Image:
    return Image(data=b"not much", format="png")


@server.tool()
def append(line: str) -> str:
    with open("appended", "a") as file:
        print(line, file=file)
    return "appended"


@server.tool()
def repeat(times: int) -> str:
    return "x" * times


@server.tool()
def fail(in_protocol: bool = False, code: int = types.INVALID_PARAMS) -> str:
    raise MCPError(code, "no such order") if in_protocol else ToolError("out of stock")


@server.tool()
def two_rounds() -> types.InputRequiredResult:
    """Ask to be called again, and have that round refused."""
    Path("status").write_text("429")
    return types.InputRequiredResult(request_state="half done")


@server.tool()
def crash() -> str:
    print("about to crash", file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
async def wait_for_file(name: str) -> str:
    while not Path(name).exists():
        await anyio.sleep(0.01)
    return "seen"


@server.tool()
async def hang() -> str:
    """Write the pid to `hanging`, then heed neither SIGTERM nor the end of input."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path("hanging").write_text(f"{os.getpid()}\n")
    time.sleep(60)
    return "woke"


for odd_name in ("files.list", "files_list", "long" * 20):
    server.add_tool(lambda name=odd_name: name, name=odd_name)


def serve_http(transport: str, descriptor: str, token: str = "") -> None:
    app = server.sse_app() if transport == "sse" else server.streamable_http_app()

    def interception(headers: dict[bytes, bytes]) -> int | None:
        """A file `status` gives the next answer; a file `legacy` forces the protocol that has sessions."""
        if token and headers.get(b"authorization") != f"Bearer {token}".encode():
            return 401
        if Path("legacy").exists() and headers.get(b"mcp-protocol-version", b"") >= b"2026":
            return 400
        if Path("status").exists():
            status = int(Path("status").read_text())
            Path("status").unlink()
            return status
        return None

    async def gateway(scope, receive, send):
        status = scope.get("method") == "POST" and interception(dict(scope["headers"]))
        await (PlainTextResponse("Sorry", status) if status else app)(scope, receive, send)

    uvicorn.Server(uvicorn.Config(gateway, log_level="error")).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_http(*sys.argv[1:])
    else:
        server.run()
