"""A server takes over a second to start, so each test follows one through several promises."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import aclosing, contextmanager
from pathlib import Path

import pytest
from support.liveness import is_alive, read_pid

from jalon.providers.mcp import McpNotSent, McpOutcomeUnknown, McpServers, McpTool, full_name
from jalon.providers.models.messages import ToolDefinition
from jalon.providers.processes import wait_until_gone
from jalon.providers.redaction import Secrets
from jalon.providers.tools.results import ToolResult
from jalon.providers.tools.workspace import Workspace
from jalon.specs.mcp import McpServer
from jalon.specs.text import InvalidFile

PROGRAM = str(Path(__file__).parents[1] / "support/mcp_server.py")
KEY = "sk-0123456789"

ENGINE = """
import asyncio, pathlib, sys
from jalon.providers.mcp import McpServer, McpServers, McpTool, Workspace
server = McpServer("s", "mcp.json", "stdio", sys.executable, (sys.argv[1],))
servers = McpServers({"s": server}, Workspace(pathlib.Path.cwd()), lock_path=pathlib.Path("lock"))
asyncio.run(servers.call(McpTool("s", "hang", None, "once"), {}))
"""


def stdio(command=sys.executable, args=(PROGRAM,), **fields):
    return McpServer("shop", "mcp.json", "stdio", command, args, **fields)


def tool(name):
    return McpTool("shop", name, ToolDefinition(f"mcp__shop__{name}", "", {}), "once")


def run(scenario, server, directory, **options):
    async def main():
        workspace = Workspace(directory, secrets=Secrets([KEY]))
        async with aclosing(McpServers({"shop": server}, workspace, **options)) as servers:
            return await scenario(servers)

    return asyncio.run(main())


@contextmanager
def serving(transport, directory, token=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/{'sse' if transport == 'sse' else 'mcp'}"
        command = [sys.executable, PROGRAM, transport, str(listener.fileno()), token]
        process = subprocess.Popen(command, cwd=directory, pass_fds=[listener.fileno()])
    try:
        yield url, process
    finally:
        process.kill()
        process.wait()


async def check_tools_and_results(servers):
    tools = {t.name: t for t in await servers.list_tools("shop")}
    names = {t.definition.name for t in tools.values()}
    assert len(names) == 14 and all(re.fullmatch(r"mcp__shop__[\w-]{1,53}", name) for name in names)
    assert tools["files_list"].definition.name == "mcp__shop__files_list"
    assert [tools[name].effect for name in ("add", "picture", "append")] == ["none", "idempotent", "once"]
    assert full_name(tools["long" * 20]) == "mcp__shop__" + "long" * 20
    assert full_name(tools["files.list"]) == "mcp__shop__files_list"
    assert await servers.instructions("shop") == "Count before you add."
    assert tools["add"].definition.description == "Add two numbers."
    assert tools["add"].definition.parameters["required"] == ["a", "b"]

    sums = await asyncio.gather(*(servers.call(tools["add"], {"a": n, "b": 1}) for n in range(5)))
    assert sums == [ToolResult(str(n + 1)) for n in range(5)]
    assert (await servers.call(tools["files.list"], {})).text == "files.list"
    assert "image/png" in (await servers.call(tools["picture"], {})).text
    for in_protocol, cause in ((False, "out of stock"), (True, "no such order")):
        failure = await servers.call(tools["fail"], {"in_protocol": in_protocol})
        assert failure.is_error and cause in failure.text

    session = servers.session_of("shop")
    for code in (-32000, -32001, -32600, -32700):
        failure = await servers.call(tools["fail"], {"in_protocol": True, "code": code})
        assert failure == ToolResult("no such order", is_error=True)
    large = await servers.call(tools["repeat"], {"times": 600_000})
    assert not large.is_error and "570000 characters left out" in large.text
    assert servers.session_of("shop") == session


def test_a_stdio_server_is_shared_by_all_tasks_gets_no_model_key_and_ends_on_close(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)
    monkeypatch.setenv("SHOP", "shop-secret")

    async def scenario(servers):
        (pid,) = set(await asyncio.gather(*(servers.call(tool("pid"), {}) for _ in range(3))))
        await check_tools_and_results(servers)
        values = [await servers.call(tool("variable"), {"name": n}) for n in ("MODEL_KEY", "TOKEN", "MODE")]
        assert [value.text for value in values] == ["unset", "[redacted]", "fast"]
        return int(pid.text)

    assert not is_alive(run(scenario, stdio(env={"TOKEN": "${SHOP}", "MODE": "${MODE:-fast}"}), tmp_path))


@pytest.mark.chaos
def test_a_death_during_a_call_is_a_doubt_and_one_between_calls_is_not(tmp_path):
    async def scenario(servers):
        with pytest.raises(McpOutcomeUnknown, match="about to crash"):
            await servers.call(tool("crash"), {})
        os.kill(int((await servers.call(tool("pid"), {})).text), signal.SIGKILL)
        await wait_until_gone(tmp_path / "lock")
        await asyncio.sleep(0.1)  # Turns of the loop, in which the end of the pipe is read.
        assert await servers.call(tool("append"), {"line": "once"}) == ToolResult("appended")

    run(scenario, stdio(), tmp_path, lock_path=tmp_path / "lock")
    assert (tmp_path / "appended").read_text() == "once\n"


def test_a_timeout_is_a_doubt_raised_once_the_server_is_gone(tmp_path):
    async def scenario(servers):
        with pytest.raises(McpOutcomeUnknown, match=r"no answer in 0\.5 s"):
            await servers.call(tool("hang"), {})
        assert not is_alive(read_pid(tmp_path / "hanging"))

    run(scenario, stdio(), tmp_path, call_seconds=0.5)


@pytest.mark.chaos
def test_a_cancelled_call_lets_its_neighbour_finish_before_the_server_ends(tmp_path):
    async def scenario(servers):
        pid = int((await servers.call(tool("pid"), {})).text)
        kept, dropped = (asyncio.create_task(servers.call(tool("wait_for_file"), {"name": n})) for n in "ab")
        await servers.call(tool("pid"), {})
        dropped.cancel()
        (tmp_path / "a").touch()
        assert await kept == ToolResult("seen")
        await asyncio.wait([dropped])
        assert dropped.cancelled() and not is_alive(pid)

    run(scenario, stdio(), tmp_path)


@pytest.mark.chaos
def test_a_stdio_server_does_not_outlive_a_killed_engine(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ENGINE, PROGRAM], cwd=tmp_path) as engine:
        pid = read_pid(tmp_path / "hanging")
        engine.kill()
    asyncio.run(asyncio.wait_for(wait_until_gone(tmp_path / "lock"), 20))
    assert not is_alive(pid)


@pytest.mark.chaos
def test_over_http_only_a_call_that_may_have_arrived_is_a_doubt(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", "shop-secret")

    async def scenario(servers):
        await check_tools_and_results(servers)
        for status, expected in (("401", McpNotSent), ("504", McpOutcomeUnknown)):
            (tmp_path / "status").write_text(status)
            with pytest.raises(expected):
                await servers.call(tool("append"), {"line": status})
            assert (await servers.call(tool("add"), {"a": 1, "b": 1})).text == "2"
        with pytest.raises(McpOutcomeUnknown, match="HTTP 429"):
            await servers.call(tool("two_rounds"), {})
        with pytest.raises(McpOutcomeUnknown):
            await servers.call(tool("crash"), {})
        process.wait()
        with pytest.raises(McpNotSent, match="could not be reached"):
            await servers.call(tool("append"), {"line": "late"})

    with serving("http", tmp_path, "shop-secret") as (url, process):
        headers = {"Authorization": "Bearer ${SHOP}"}
        run(scenario, McpServer("shop", "mcp.json", "http", url=url, headers=headers), tmp_path)


def test_a_session_that_the_server_forgot_is_renewed_and_the_call_runs_once(tmp_path):
    async def scenario(servers):
        await check_tools_and_results(servers)
        for status in ("404", "400"):
            (tmp_path / "status").write_text(status)
            assert await servers.call(tool("append"), {"line": status}) == ToolResult("appended")
        process.kill()
        await asyncio.to_thread(process.wait)
        with pytest.raises(McpNotSent):
            await servers.call(tool("append"), {"line": "late"})

    (tmp_path / "legacy").touch()
    with serving("http", tmp_path) as (url, process):
        run(scenario, McpServer("shop", "mcp.json", "http", url=url), tmp_path)
    assert (tmp_path / "appended").read_text() == "404\n400\n"


def test_the_older_sse_transport_works(tmp_path):
    with serving("sse", tmp_path) as (url, _):
        run(check_tools_and_results, McpServer("shop", "mcp.json", "sse", url=url), tmp_path)


@pytest.mark.chaos
@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_result_of_many_megabytes_is_an_answer(tmp_path, transport):
    (tmp_path / "legacy").touch()
    with serving(transport, tmp_path) as (url, _):
        server = McpServer("shop", "mcp.json", transport, url=url)
        result = run(lambda servers: servers.call(tool("repeat"), {"times": 20_000_000}), server, tmp_path)
    assert "19970000 characters left out" in result.text


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (stdio("no-such-program"), "no-such-program is missing"),
        (stdio("sh", ("-c", f"echo bad setting {KEY} >&2")), r"bad setting \[redacted\]"),
        (stdio("sh", ("-c", "cat >/dev/null")), "no answer in 1 s"),
        (stdio(env={"A": "${NOT_SET}"}), "needs the variable NOT_SET"),
        (stdio(env={"A": "${MODEL_KEY}"}), "MODEL_KEY, which holds one of Jalon's own secrets"),
    ],
)
def test_a_server_that_cannot_start_says_why_and_leaves_no_doubt(tmp_path, monkeypatch, server, cause):
    monkeypatch.setenv("MODEL_KEY", KEY)
    with pytest.raises(McpNotSent, match=cause):
        run(lambda servers: servers.call(tool("append"), {}), server, tmp_path, connect_seconds=1)


def test_without_the_sdk_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "jalon.providers.mcp_connection", raising=False)
    with pytest.raises(McpNotSent, match=r"pip install '\.\[mcp\]'"):
        run(lambda servers: servers.list_tools("shop"), stdio(), tmp_path)


def test_servers_whose_tools_could_be_confused_are_refused(tmp_path):
    with pytest.raises(InvalidFile, match="mcp__a_b__"):
        McpServers({"a.b": stdio(), "a__b": stdio()}, Workspace(tmp_path))
