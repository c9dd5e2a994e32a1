import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_a_new_agent_passes_its_check_is_listed_and_is_never_overwritten(project):
    file = project.jalon("agent", "new", "reviewer").stdout.strip()
    project.jalon("agent", "new", "shared", "--global")
    assert project.json("check", file) == {"ok": True, "name": "reviewer", "tools": None, "errors": [], "warnings": []}
    assert [agent["name"] for agent in project.json("agent", "list")] == ["reviewer", "shared"]
    assert "File exists" in project.jalon("agent", "new", "reviewer", code=2).stderr
    assert "can't name an agent" in project.jalon("agent", "new", "../out", code=2).stderr


def test_a_broken_agent_is_an_error_for_itself_and_a_warning_for_its_neighbours(project, team):
    team.agent("Main", tools="Read, Task, WebFetch")
    team.agent("late", timeout="soon")
    broken = team.write(".jalon/agents/broken/AGENT.md", "---\nname: other\ndescription: x\n---\n# Missions\nx")
    found = project.json("check", team.main)
    assert (found["ok"], found["tools"]) == (True, ["Read", "Agent", "WebFetch"])
    assert all(any(word in warning for warning in found["warnings"]) for word in ("WebFetch", "broken", "soon"))
    found = project.json("check", broken, code=2)
    assert not found["ok"] and len(found["errors"]) == 3


def test_a_rule_may_spell_an_mcp_server_as_its_file_does(project, team):
    team.permissions(allow=["mcp__*"], deny=["mcp__my.shop"])
    assert project.json("permit", "mcp__my_shop__order", "{}")["decision"] == "deny"


def test_permit_gives_the_decision_and_its_rule(project, team):
    team.permissions(allow=["Bash(git *)"], deny=["Bash(git push *)"])
    team.agent("Main", permissions={"allow": ["Bash(ls)"]})
    for command, options, decision, rule in [
        ("git status && git push", [], "deny", "Bash(git push *)"),
        ("ls", [], "ask", None),
        ("ls", ["--agent", team.main], "allow", "Bash(ls)"),
        ("jalon run a.md --permission-mode allow", [], "ask", None),
    ]:
        found = project.json("permit", "Bash", f'{{"command": "{command}"}}', *options)
        assert found == {"decision": decision, "rule": rule}


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.md"], "missing.md"),
        ([".jalon/agents/Main.md"], "OPENAI_BASE_URL"),
        ([".jalon/agents/Main.md", "--model", "scripted:none.json"], "none.json"),
        ([".jalon/agents/Main.md", "--permission-mode", "yolo"], "wait, deny or allow"),
        ([".jalon/agents/Main.md", "one", "--task", "two"], "task once"),
        (["flow.py:main", "--task", "x"], "A workflow takes --input"),
    ],
)
def test_an_agent_that_cannot_start_says_why_and_records_nothing(project, team, arguments, says):
    assert says in project.jalon("run", *arguments, code=2, env={"OPENAI_BASE_URL": ""}).stderr
    assert not project.db.exists()


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.chaos
def test_the_release_check_example_runs_with_no_key(project):
    output = project.jalon(ROOT / "examples/release_check/demo.py", program=(sys.executable,)).stdout
    assert "Ran 1 test" in output and "\nNO-GO\n" in output
