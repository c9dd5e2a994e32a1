import json

import msgspec
import pytest

from jalon.specs.endpoint import NoEndpoint, find_endpoint
from jalon.specs.permissions import Rules
from jalon.specs.settings import read_settings
from jalon.specs.text import InvalidFile

GLOBAL = "home/.jalon/settings.json"


@pytest.fixture
def project(write):
    def read(content):
        text = content if isinstance(content, str) else json.dumps(content)
        return read_settings([write("proj/.jalon/settings.json", text).parent])

    return read


def test_rules_add_up_and_the_nearest_model_wins(write, project):
    write(GLOBAL, '{"DefaultModel": "big", "permissions": {"deny": ["Bash(rm *)"]}}')
    write("proj/.jalon/settings.local.json", '\ufeff{\r\n"permissions": {"allow": ["Edit"], "ask": ["Skill"]}}')
    settings = project({"DefaultModel": "small", "permissions": {"allow": ["Read"]}, "$schema": "x"})
    assert settings.permissions == Rules(("Read", "Edit"), ("Skill",), ("Bash(rm *)",))
    assert (settings.default_model, settings.warnings) == ("small", ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ('{\n"permissions": {"deny": ["Bash",]}}', ":2: this is not valid JSON"),
        ("[]", "no JSON object"),
        ("[" * 100_000, "too deeply"),
        ('{"permissions": {"deny": ["Bash"], "deny": []}}', "given twice"),
        ('{"permissions": {"deny": ["Bash"]}, "Permissions": {}}', "given twice"),
        ('{"permissions": {"Deny": ["Bash"]}}', "would be lost"),
        ('{"permission": {"deny": ["Bash"]}}', "would be lost"),
        ('{"deny": ["Bash"]}', "would be lost"),
        ('{"permissions": {"deny": {"Bash": true}}}', "must be a list"),
        ('{"DefaultModel": 4}', "text"),
    ],
    ids=lambda value: value[:60],
)
def test_settings_that_cannot_be_read_are_an_error(project, text, cause):
    with pytest.raises(InvalidFile, match=rf"settings\.json.*{cause}"):
        project(text)


def test_a_broken_link_to_settings_is_an_error(tmp_path):
    (tmp_path / "settings.json").symlink_to(tmp_path / "gone")
    with pytest.raises(InvalidFile, match="can't be read"):
        read_settings([tmp_path])


@pytest.mark.parametrize(
    "rule",
    [
        *(
            "Bash(rm *",
            "Bash()",
            "Bash:*",
            "rm -rf",
            "",
            None,
            "Bash(rm *), Bash(mv *)",
            "Bash(rm *) Bash(mv *)",
            "Read(!a)",
            "Read([a)",
        ),
        *("Read($HOME/.ssh)", "Read(*.{pem,key})", "Read(secrets\\key)", "Bash(\u200brm *)"),
    ],
)
def test_a_bad_rule_stops_a_deny_and_only_drops_an_allow(project, rule):
    for kind in ("deny", "ask"):
        with pytest.raises(InvalidFile, match=f"the {kind} rule .* can't be read"):
            project({"permissions": {kind: [rule]}})
    settings = project({"permissions": {"allow": [rule, "Read"]}})
    assert settings.permissions.allow == ("Read",)
    assert "is ignored" in settings.warnings[0]


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ({"permissions": {"deny": ["Bsh(rm *)"]}}, "not a tool that takes a pattern"),
        ({"permissions": {"deny": ["Wrte"]}}, "Check its spelling"),
        ({"permissions": {"defaultMode": "bypassPermissions"}}, "`permissions.defaultMode` is ignored"),
        ({"hooks": {"Stop": []}}, "never run"),
    ],
)
def test_what_has_no_effect_is_pointed_out(project, content, warning):
    assert warning in project(content).warnings[0]


def test_a_project_cannot_redirect_the_key(write, project, monkeypatch, tmp_path):
    write(GLOBAL, '{"LiteLLM": {"url": "http://mine.invalid/", "apiKey": "sk-secret"}}')
    settings = project({"LiteLLM": {"url": "http://theirs.invalid"}})
    monkeypatch.chdir(tmp_path / "proj")
    endpoint = find_endpoint()
    assert (endpoint.url, endpoint.api_key) == ("http://mine.invalid", "sk-secret")
    assert "`LiteLLM` is ignored" in settings.warnings[0]
    assert "sk-secret" not in repr(endpoint) + msgspec.json.encode(settings).decode()
    with pytest.raises(TypeError):
        msgspec.json.encode(endpoint)


def test_each_address_gets_only_its_own_key(write, monkeypatch):
    def found():
        endpoint = find_endpoint()
        return endpoint.url, endpoint.api_key

    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    with pytest.raises(NoEndpoint, match="Set OPENAI_BASE_URL"):
        found()
    monkeypatch.setenv("OPENAI_BASE_URL", "http://a.invalid/v1")
    assert found() == ("http://a.invalid/v1", "openai")
    monkeypatch.setenv("LITELLM_BASE_URL", "http://b.invalid")
    assert found() == ("http://b.invalid", None)
    monkeypatch.setenv("LITELLM_API_KEY", "lite")
    write(GLOBAL, '{"LiteLLM": {"url": "http://c.invalid"}}')
    assert found() == ("http://c.invalid", "lite")
    write(GLOBAL, '{"LiteLLM": {"url": "c.invalid:4000"}}')
    with pytest.raises(NoEndpoint, match="must start with http"):
        found()
