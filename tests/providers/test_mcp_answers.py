"""What counts as an answer, a refusal or a doubt, against scripted servers that start at once."""

import asyncio
import json
import sys
from contextlib import aclosing, suppress

import pytest

from jalon.providers.mcp import INSTRUCTIONS_CHARS, McpNotSent, McpOutcomeUnknown, McpServers, McpTool
from jalon.providers.models.messages import ToolDefinition
from jalon.providers.redaction import Secrets
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Workspace
from jalon.specs.mcp import McpServer

SECRET = 'sk-"0123456789'
PAY = McpTool("shop", "pay", ToolDefinition("mcp__shop__pay", "", {}), "once")
LOOK = McpTool("shop", "look", ToolDefinition("mcp__shop__look", "", {}), "none")
JSON, EVENTS = "application/json", "text/event-stream"
NO_SESSION = "Bad Request: No valid session ID provided"

both_transports = pytest.mark.parametrize("transport", ["http", "sse"])

# On mcp 1.6, an unknown request or a cancellation leaves a server silent, and the next line makes it exit.
MCP_1_6 = """
import json, sys
for message in map(json.loads, sys.stdin):
    method = message["method"]
    if method == "initialize":
        result = {"protocolVersion": "2024-11-05", "capabilities": {}, "serverInfo": {"name": "a", "version": "1.6.0"}}
    elif method == "tools/call" and message["params"]["name"] == "pay":
        result = {"content": [{"type": "text", "text": "paid"}], "isError": False}
    elif method in ("tools/call", "notifications/initialized"):
        continue
    else:
        sys.stdin.readline()
        sys.exit(1)
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}), flush=True)
"""

WITHOUT_INITIALIZE = """
import json, sys
DISCOVERED = {"supportedVersions": ["2026-07-28"], "capabilities": {}, "ttlMs": 0, "cacheScope": "private"}
for message in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "Method not found"}}
    if message["method"] == "server/discover":
        answer = {"result": {"resultType": "complete", "instructions": "New.", **DISCOVERED}}
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""


@pytest.fixture(autouse=True)
def no_certificates(tmp_path, monkeypatch):
    """Loading the system's certificates would take most of each connection's time."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


def result(id, **fields):
    return json.dumps({"jsonrpc": "2.0", "id": id, "result": fields})


def error(id, words, code=-32000):
    return json.dumps({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": words}})


def text(*parts):
    return [{"type": "text", "text": part} for part in parts]


class Shop:
    """An HTTP server with sessions. `answer(id)` gives the status, media type and body for each call that runs."""

    def __init__(self, transport="http"):
        self.transport = transport
        self.answer = lambda id: (200, JSON, result(id, content=text("paid")))
        self.refusal = lambda id: (400, JSON, error(None, NO_SESSION))
        self.instructions = None
        self.has_session = False
        self.keeps_sessions = True
        self.runs = 0
        self._writers = []

    def run(self, scenario, directory):
        async def main():
            self.listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
            url = f"http://127.0.0.1:{self.listener.sockets[0].getsockname()[1]}/"
            try:
                return await using(McpServer("shop", "mcp.json", self.transport, url=url), scenario, directory)
            finally:
                self.listener.close()
                for writer in self._writers:
                    writer.close()

        return asyncio.run(main())

    async def _serve(self, reader, writer):
        self._writers.append(writer)
        with suppress(asyncio.IncompleteReadError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
            if head.startswith("post"):
                length = int(head.split("content-length:")[1].split()[0])
                status, media_type, body = self._respond(json.loads(await reader.readexactly(length)))
                if self.transport == "sse" and status == 200:
                    self._events.write(f"data: {body}\n\n".encode())
                    status, body = 202, ""
                if status:
                    self._write(writer, status, media_type, body)
            elif self.transport == "sse":
                self._events = writer
                self._write(writer, 200, EVENTS, "event: endpoint\ndata: /messages\n\n")
                return
            else:
                self._write(writer, 405, JSON, "")
        writer.close()

    def _write(self, writer, status, media_type, body):
        head = f"HTTP/1.1 {status} \r\ncontent-type: {media_type}\r\nmcp-session-id: s\r\nconnection: close"
        writer.write(f"{head}\r\n\r\n{body}".encode())

    def _respond(self, message):
        id, method = message.get("id"), message["method"]
        if method == "initialize":
            self.has_session = self.keeps_sessions
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
            return 200, JSON, result(id, protocolVersion="2025-06-18", instructions=self.instructions, **about)
        if id is None:
            return 202, JSON, ""
        if method == "server/discover" or not self.has_session:
            return self.refusal(id)
        if method != "tools/call":
            return 200, JSON, result(id, tools=[])
        self.runs += 1
        return self.answer(id)


async def using(server, scenario, directory):
    workspace = Workspace(directory, secrets=Secrets([SECRET]))
    async with aclosing(McpServers({"shop": server}, workspace, connect_seconds=8, call_seconds=8)) as servers:
        return await scenario(servers)


def run_script(script, scenario, directory):
    server = McpServer("shop", "mcp.json", "stdio", sys.executable, ("-S", "-c", script))
    return asyncio.run(using(server, scenario, directory))


@both_transports
def test_an_expired_session_is_renewed_under_a_new_id_and_the_call_runs_once(tmp_path, transport):
    shop = Shop(transport)
    refusals = (
        lambda id: (400, JSON, error(None, NO_SESSION)),
        lambda id: (400, JSON, error(id, NO_SESSION)),
        lambda id: (404, "text/plain", "Could not find session"),
    )

    async def scenario(servers):
        await servers.list_tools("shop")
        assert servers.session_of("shop") is None
        await servers.call(PAY, {})
        sessions = {servers.session_of("shop")}
        for refusal in refusals:
            shop.refusal, shop.has_session = refusal, False
            assert await servers.call(PAY, {}) == ToolResult("paid")
            sessions.add(servers.session_of("shop"))
        assert shop.runs == len(sessions) == 4

        shop.has_session = False
        assert await servers.list_tools("shop") == ()
        shop.has_session = shop.keeps_sessions = False
        with pytest.raises(McpNotSent, match="HTTP 404"):
            await servers.call(PAY, {})

    shop.run(scenario, tmp_path)


@both_transports
def test_an_error_or_a_flawed_result_is_an_answer_and_is_not_resent(tmp_path, transport):
    shop = Shop(transport)
    answers = {
        "invalid session id": lambda id: (400, JSON, error(id, "invalid session id")),
        "card declined": lambda id: (500, JSON, error(id, "card declined")),
        "may have acted": lambda id: (200, JSON, result(id, content=[{"type": "hologram"}])),
        "😀 \\ud83d \ufffd": lambda id: (200, JSON, result(id, content=text("😀 \\ud83d \ud83d"), isError=True)),
    }

    async def scenario(servers):
        sessions = set()
        for words, shop.answer in answers.items():
            outcome = await servers.call(PAY, {})
            assert outcome.is_error and words in outcome.text
            sessions.add(servers.session_of("shop"))
        assert shop.runs == len(answers) and len(sessions) == 1

    shop.run(scenario, tmp_path)


@both_transports
def test_a_call_that_was_refused_or_could_not_connect_is_not_sent(tmp_path, transport):
    shop = Shop(transport)

    async def scenario(servers):
        for status in (401, 413):
            shop.answer = lambda id, status=status: (status, "text/html", "No")
            with pytest.raises(McpNotSent, match=f"HTTP {status}"):
                await servers.call(PAY, {})
        await servers.list_tools("shop")
        shop.listener.close()
        with pytest.raises(McpNotSent, match="was not run"):
            await servers.call(PAY, {})

    shop.run(scenario, tmp_path)


LOST_ANSWERS = {
    "dropped": ("http", lambda id: (None, "", "")),
    "dropped on sse": ("sse", lambda id: (None, "", "")),
    "gateway": ("http", lambda id: (504, JSON, error(id, "upstream timed out"))),
    "gateway on sse": ("sse", lambda id: (502, "text/html", "Bad gateway")),
    "slow handler": ("http", lambda id: (408, "text/plain", "")),
    "session ended": ("http", lambda id: (500, JSON, error(None, "Session terminated", -32603))),
    "shut down": ("http", lambda id: (200, JSON, error(id, "Connection closed"))),
    "only accepted": ("http", lambda id: (202, JSON, "")),
    "web page": ("http", lambda id: (200, "text/html", "<p>")),
    "cut body": ("http", lambda id: (200, JSON, '{"jsonrpc"')),
    "broken event": ("http", lambda id: (200, EVENTS, "data: {\n\n")),
    "ended stream": ("http", lambda id: (200, EVENTS, "")),
}


@pytest.mark.parametrize("case", LOST_ANSWERS)
def test_a_call_that_ran_and_gave_no_answer_is_a_doubt_and_is_not_resent(tmp_path, case):
    transport, answer = LOST_ANSWERS[case]
    shop = Shop(transport)
    shop.answer = answer
    with pytest.raises(McpOutcomeUnknown) as raised:
        shop.run(lambda servers: servers.call(PAY, {}), tmp_path)
    assert shop.runs == 1 and "no answer in" not in str(raised.value)


def test_failing_to_connect_again_for_the_rest_of_an_answer_is_a_doubt(tmp_path):
    def start_answer_and_die(id):
        shop.listener.close()
        return 200, EVENTS, "id: 1\nretry: 0\ndata:\n\n"

    shop = Shop()
    shop.answer = start_answer_and_die
    with pytest.raises(McpOutcomeUnknown):
        shop.run(lambda servers: servers.call(PAY, {}), tmp_path)


def test_structured_content_is_kept_unless_the_text_repeats_it(tmp_path):
    shop = Shop()
    cases = (
        (["Paid."], {"order": 7}, 'Paid.\n{"order": 7}'),
        (["7"], {"order": 7}, '7\n{"order": 7}'),
        ([], {"keys": [SECRET]}, '{"keys": ["[redacted]"]}'),
        (['{ "order": 7 }'], {"order": 7}, '{ "order": 7 }'),
        (["7"], {"result": "7"}, "7"),
        (["1", "2"], {"result": [1, 2]}, "1\n2"),
        ([], {"result": []}, '{"result": []}'),
    )

    async def scenario(servers):
        for parts, structured, expected in cases:
            fields = {"content": text(*parts), "structuredContent": structured}
            shop.answer = lambda id, fields=fields: (200, JSON, result(id, **fields))
            assert await servers.call(PAY, {}) == ToolResult(expected)

    shop.run(scenario, tmp_path)


def test_instructions_are_redacted_storable_and_capped(tmp_path):
    shop = Shop()
    assert shop.run(lambda servers: servers.instructions("shop"), tmp_path) == ""
    shop.instructions = f"Use {SECRET} \ud83d" + "x" * 100_000
    instructions = shop.run(lambda servers: servers.instructions("shop"), tmp_path)
    assert instructions.startswith("Use [redacted] \ufffdx") and instructions.endswith("characters left out.]")
    assert len(instructions) < INSTRUCTIONS_CHARS + 100
    with pytest.raises(McpNotSent):
        shop.run(lambda servers: servers.instructions("other"), tmp_path)


def test_a_server_on_mcp_1_6_connects_and_survives_a_cancelled_call(tmp_path):
    async def scenario(servers):
        await servers.call(PAY, {})
        looking = asyncio.create_task(servers.call(LOOK, {}))
        await asyncio.create_task(servers.call(PAY, {}))
        looking.cancel()
        await asyncio.wait([looking])
        return await servers.call(PAY, {})

    assert run_script(MCP_1_6, scenario, tmp_path) == ToolResult("paid")


def test_a_stdio_server_that_refuses_initialize_is_asked_in_the_newer_way(tmp_path):
    assert run_script(WITHOUT_INITIALIZE, lambda servers: servers.instructions("shop"), tmp_path) == "New."
