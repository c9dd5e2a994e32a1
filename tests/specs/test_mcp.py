import json

import msgspec
import pytest

from jalon.specs.mcp import read_mcp_servers
from jalon.specs.text import InvalidFile

SERVERS = {
    "files": {"command": "${BIN:-npx}", "args": ["café", 8080], "env": {"KEY": "${TOKEN}", "DEBUG": True}},
    "web": {
        "type": "streamable-http",
        "url": "${BASE:-http://a:1}/mcp",
        "headers": {"Auth": "literal-token"},
    },
    "off": {"command": "old", "disabled": True, "alwaysAllow": []},
}


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, indent=1)
        (tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
        return read_mcp_servers(tmp_path / "mcp.json")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_wrapper_and_the_way_it_was_saved_change_nothing(read, encoding):
    servers = read({"mcpServers": SERVERS, "other": 1}, encoding)
    assert servers == read(SERVERS) == read({"servers": SERVERS, "inputs": []})
    assert {name: server.transport for name, server in servers.items()} == {"files": "stdio", "web": "http"}
    assert servers["files"].args == ("café", "8080")


def test_variables_stay_unexpanded_until_asked(read, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    servers = read(SERVERS)
    assert b"hunter2" not in msgspec.json.encode(servers)
    files = servers["files"].expand({"TOKEN": "${BIN}", "BIN": ""})
    assert (files.command, files.env) == ("npx", {"KEY": "${BIN}", "DEBUG": "true"})
    assert servers["web"].expand({}).url == "http://a:1/mcp"
    assert servers["web"].expand({"BASE": "http://b"}).url == "http://b/mcp"
    assert "literal-token" not in repr(servers)


def test_a_variable_that_is_not_set_is_named(read):
    with pytest.raises(InvalidFile, match=r"mcp\.json: server 'files' needs the variable TOKEN"):
        read(SERVERS)["files"].expand({})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n"a": {"command": "x"} // mine\n}', r"mcp\.json:2: .*no comments"),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', "'a' is given twice"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(f'{{"a": {"9" * 5000}}}', "too long a number", id="long number"),
        ("", "it is empty"),
        ({"a": {}}, "'a': it needs either"),
        ({"a": {"command": "x", "url": "y"}}, "'a': it needs either"),
        ({"a": {"type": "ws", "url": "y"}}, "'ws' is none of"),
        ({"a": {"type": "http", "command": "x"}}, "doesn't go with `command`"),
        ({"a": {"command": "x", "args": "-y"}}, r"\$\.args"),
        ({"mcpServers": []}, "not an object"),
        ({"mcpServers": {}, "servers": {}}, "both"),
    ],
)
def test_a_mistake_is_named(read, content, cause):
    with pytest.raises(InvalidFile, match=cause):
        read(content)
