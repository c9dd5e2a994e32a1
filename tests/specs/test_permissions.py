"""The cases in permission_cases.jsonl are model-labelled."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from jalon.specs.permissions import Decision, Rules, Where, decide, hider

CASES = [json.loads(line) for line in Path(__file__).with_name("permission_cases.jsonl").read_text().splitlines()]
WHERE = Where(project_root="/srv/proj", working_directory="/srv/proj", home="/home/dev")


def on_file(rules: Rules, tool: str, path: str, where: Where = WHERE) -> Decision:
    return decide(rules, tool, {"file_path": path, "path": path, "pattern": "*"}, where)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["why"])
def test_each_labelled_case_gets_its_decision(case):
    rules = Rules(tuple(case["allow"]), tuple(case["ask"]), tuple(case["deny"]))
    assert decide(rules, case["tool"], case["input"], WHERE).decision == case["expect"]


@pytest.mark.parametrize(
    ("pattern", "path", "allows", "denies"),
    [
        ("src/**", "src/a/b.py", True, True),
        ("src/**", "src/../a.py", False, False),
        ("src/**", "docs/../src/a.py", True, True),
        ("src/**", "vendor/src/a.py", False, True),
        ("src", "src/a.py", True, True),
        ("src/", "src/a.py", True, True),
        ("src/*", "src/a.py", True, True),
        ("src/*", "src/a/b.py", False, True),
        ("*.md", "docs/a.md", True, True),
        ("*.md", "a.md/run.py", False, True),
        ("*.md", "/etc/a.md", False, True),
        ("**", "/etc/passwd", False, True),
        ("**/*", "a/b", True, True),
        ("**/.env*", "a\nb/.env.local", True, True),
        ("./.env", "api/.env", False, False),
        ("./.env", "//srv//proj/./.env", True, True),
        (".env", ".ENV", False, True),
        ("/etc/**", "/etc/passwd", False, False),
        ("//etc/**", "../../etc/passwd", True, True),
        ("/**", "/srv/project2/a", False, False),
        ("~/.ssh/**", "~/.ssh/id", True, True),
        ("~/*.txt", "/home/dev/a.txt", True, True),
        ("../shared/**", "/srv/shared/a", True, True),
        ("#notes", "#notes", True, True),
        ("my files/**", "my files/é.txt", True, True),
        ("srv/**", "a.py", False, False),
    ],
)
def test_paths_match_as_gitignore_patterns_after_resolving(pattern, path, allows, denies):
    rule = (f"Read({pattern})",)
    assert (on_file(Rules(allow=rule), "Read", path).decision == "allow") is allows
    assert (on_file(Rules(deny=rule), "Read", path).decision == "deny") is denies
    assert hider(Rules(deny=rule), WHERE)(WHERE.absolute(path)) is denies


def test_a_slash_is_the_project_and_a_dot_the_working_directory():
    where = replace(WHERE, working_directory="/srv/proj/api")
    assert on_file(Rules(allow=("Read(./a)",)), "Read", "/srv/proj/api/a", where).decision == "allow"
    assert on_file(Rules(allow=("Read(/a)",)), "Read", "/srv/proj/api/a", where).decision == "ask"
    assert on_file(Rules(allow=("Read(/a)",)), "Read", "../a", where).decision == "allow"


@pytest.fixture
def linked(tmp_path, write):
    for name in ("proj/src/a.py", "proj/.jalon/settings.json", "vault/key", "vault/inner/x", "shared/a.md"):
        write(name)
    root = tmp_path / "proj"
    (root / "src/out").symlink_to(tmp_path / "vault/inner")
    (root / "src/rules").symlink_to(root / ".jalon/settings.json")
    (root / "secrets").symlink_to(tmp_path / "vault")
    (root / "alias").symlink_to(root / "src/a.py")
    (root / ".jalon/agents").symlink_to(tmp_path / "shared")
    (tmp_path / "door").symlink_to(root)
    door = str(tmp_path / "door")
    return replace(WHERE, project_root=door, working_directory=door, config_folders=(f"{door}/.jalon",))


def test_allow_needs_a_link_and_its_target(linked):
    rules = Rules(allow=("Edit(/src/**)",))
    assert on_file(rules, "Write", "src/a.py", linked).decision == "allow"
    for path in ("src/out/new", "src/out/../key", "alias"):
        assert on_file(rules, "Write", path, linked).decision == "ask"
    assert decide(Rules(), "Bash", {"command": "cd src"}, linked).decision == "allow"
    assert decide(Rules(), "Bash", {"command": "cd src/out"}, linked).decision == "ask"


def test_deny_needs_a_link_or_its_target(linked, tmp_path):
    rules = Rules(allow=("Read",), deny=("Read(./secrets/**)",))
    for path in ("secrets/key", str(tmp_path / "vault/key"), "src/out/../key"):
        assert on_file(rules, "Read", path, linked).decision == "deny"
    assert hider(Rules(deny=("Read(/src/*.py)",)), linked)("alias")


def test_configuration_is_protected_through_links(linked, tmp_path):
    for path in ("src/rules", str(tmp_path / "shared/a.md")):
        assert on_file(Rules(allow=("Edit",)), "Write", path, linked).needs_person


@pytest.mark.parametrize(
    ("path", "is_protected"),
    [
        (".jalon/settings.json", True),
        ("api/.claude/agents/a.md", True),
        (".MAIA/settings.json", True),
        ("/opt/global/tools/a.py", True),
        ("runs.db", True),
        ("runs.db-wal", True),
        ("runs.db.locks/write", True),
        ("runs.db.txt", False),
        (".jalon.md", False),
    ],
)
def test_only_a_person_lets_an_agent_write_its_configuration_or_journal(path, is_protected):
    where = replace(WHERE, config_folders=("/opt/global",), journal="/srv/proj/runs.db")
    rules = Rules(allow=("Edit", "Read"))
    expected = ("ask", True) if is_protected else ("allow", False)
    for tool in ("Edit", "Write"):
        decision = on_file(rules, tool, path, where)
        assert (decision.decision, decision.needs_person) == expected
    assert on_file(rules, "Read", path, where).decision == "allow"


def test_a_project_kept_under_a_configuration_folder_of_another_can_be_edited():
    root = "/srv/proj/.claude/worktrees/fix"
    where = replace(WHERE, project_root=root, working_directory=root)
    assert on_file(Rules(allow=("Edit",)), "Edit", "a.py", where).decision == "allow"


def test_edit_rules_cover_write_but_not_the_reverse():
    assert on_file(Rules(deny=("Edit",)), "Write", "a").decision == "deny"
    assert on_file(Rules(allow=("Write",)), "Edit", "a").decision == "ask"


def test_a_search_is_judged_by_where_it_starts():
    rules = Rules(allow=("Grep(/src/**)", "Glob(/src/**)", "Grep(/docs/*.md)"), deny=("Read(/private/**)",))
    assert on_file(rules, "Grep", "src").decision == "allow"
    assert on_file(rules, "Grep", "docs/a.md").decision == "allow"
    assert on_file(rules, "Grep", "docs").decision == "ask"
    assert on_file(rules, "Glob", "private").decision == "deny"
    for pattern, expected in {
        "**/*.py": "allow",
        "../private/*": "deny",
        "/etc/*": "ask",
        "*/../../*": "ask",
    }.items():
        assert decide(rules, "Glob", {"pattern": pattern, "path": "src"}, WHERE).decision == expected


def test_only_read_denies_hide_files():
    assert hider(Rules(deny=("Read",)), WHERE)("a")
    assert not hider(Rules(ask=("Read(a)",), deny=("Edit(a)",)), WHERE)("a")


@pytest.mark.parametrize(
    ("rule", "tool", "arguments", "allows", "denies"),
    [
        ("Task(reviewer)", "Agent", {"subagent_type": "reviewer"}, True, True),
        ("Agent(review)", "Agent", {"subagent_type": "reviewer"}, False, False),
        ("Agent(a, b)", "Agent", {"subagent_type": "b"}, True, True),
        ("Skill(deploy)", "Skill", {"skill": "deploy", "args": "now"}, True, True),
        ("Skill(deploy *)", "Skill", {"skill": "deployer"}, False, False),
        ("Skill(deploy staging)", "Skill", {"skill": "deploy", "args": "live"}, False, False),
        ("mcp__docs", "mcp__docs__search", {}, True, True),
        ("mcp__docs__get", "mcp__docs__get_all", {}, False, False),
        ("mcp__*", "mcp__docs__search", {}, True, True),
        ("pay(small)", "pay", {}, False, True),
    ],
)
def test_agents_skills_and_other_tools_are_matched_by_name(rule, tool, arguments, allows, denies):
    assert (decide(Rules(allow=(rule,)), tool, arguments, WHERE).decision == "allow") is allows
    assert (decide(Rules(deny=(rule,)), tool, arguments, WHERE).decision == "deny") is denies


def test_asking_a_person_needs_no_rule_but_can_be_denied():
    assert decide(Rules(), "RequestIntervention", {}, WHERE) == Decision("allow")
    assert decide(Rules(deny=("RequestIntervention",)), "RequestIntervention", {}, WHERE).decision == "deny"


def test_a_call_without_its_subject_is_refused_by_the_parameter_name():
    decision = decide(Rules(allow=("Bash",)), "Bash", {"command": ["ls"]}, WHERE)
    assert decision.decision == "deny"
    assert "`command`" in decision.reason
