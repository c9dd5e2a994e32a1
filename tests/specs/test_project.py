import subprocess
import sys

import msgspec
import pytest

from jalon.specs.agent import read_agent
from jalon.specs.permissions import decide
from jalon.specs.project import Project, find_project, load_agent, rules_for

SECTIONS = "# Instructions system\nA\n# Missions\nB\n# Output\nC"


@pytest.fixture
def agent(write):
    def agent(path, name, header="", body=SECTIONS):
        return write(path, f"---\nname: {name}\ndescription: from {path}\n{header}\n---\n{body}")

    return agent


def names(items):
    return [item.name for item in items]


@pytest.mark.parametrize("folder", [".jalon", ".maia", ".claude"])
def test_an_agent_runs_in_its_project_wherever_it_is_launched(agent, write, tmp_path, folder):
    main = agent(f"proj/{folder}/agents/Main/AGENT.md", "Main", "tools: pay")
    agent(f"proj/{folder}/agents/quality/deep/file.md", "reviewer")
    agent(f"proj/{folder}/agents/Main/notes.md", "notes")
    agent("home/.jalon/agents/reviewer/AGENT.md", "reviewer")
    agent("home/.jalon/agents/Main.md", "Main")
    agent("home/.jalon/agents/docs.md", "docs")
    agent("other/.jalon/agents/stranger.md", "stranger")
    write("proj/CLAUDE.md", "last")
    write("proj/MAIA.md", "first")
    tools = [write("home/.jalon/tools/a.py"), write(f"proj/{folder}/tools/b.py", "def pay(): ...\n1 / 0")]
    servers = [write("home/.jalon/mcp.json"), write("proj/.mcp.json"), write(f"proj/{folder}/mcp.json")]

    parent, project = load_agent(main, launched_from=tmp_path / "other")

    assert project.root == project.working_directory == str(tmp_path / "proj")
    assert names(project.agents) == ["docs", "reviewer"]
    assert project.agents[1].path.endswith("file.md")
    assert project.context.text == "first" + "\n\n# From CLAUDE.md\n\nlast" * (folder == ".claude")
    assert (project.tool_files, project.mcp_files) == (tuple(map(str, tools)), tuple(map(str, servers)))
    assert parent.warnings == project.warnings == ()
    assert msgspec.json.decode(msgspec.json.encode(project), type=Project) == project


@pytest.mark.parametrize("folder", ["home/.jalon/agents", "home/.claude/agents", "loose"])
def test_an_agent_from_elsewhere_works_where_it_is_launched_under_the_rules_there(agent, write, tmp_path, folder):
    main = agent(f"{folder}/Main/AGENT.md", "Main")
    agent(f"{folder}/helper/AGENT.md", "helper")
    write("proj/.claude/settings.json", '{"permissions": {"deny": ["Bash"]}}')
    launch = write("proj/src/a.py").parent
    _, project = load_agent(main, launched_from=launch)
    assert (project.root, project.working_directory) == (str(tmp_path / "proj"), str(launch))
    assert names(project.agents) == ["helper"]
    assert project.read_settings().permissions.deny == ("Bash",)


def test_a_broken_file_is_a_warning_and_is_not_replaced_by_a_global_one(agent, write, tmp_path):
    agent("proj/.jalon/agents/bad.md", "bad", "tools: [Read")
    agent("proj/.jalon/agents/good.md", "good")
    agent("proj/.jalon/agents/twin.md", "good")
    write("proj/.jalon/agents/README.md", "About these agents.")
    (tmp_path / "proj/.jalon/agents/loop").symlink_to(tmp_path / "proj/.jalon/agents")
    agent("home/.jalon/agents/bad.md", "bad")
    project = find_project(tmp_path / "proj")
    assert names(project.agents) == ["good"]
    broken, twin = project.warnings
    assert "bad.md:4" in broken
    assert "already named 'good'" in twin


def test_a_directory_alone_finds_every_folder_but_not_beyond_its_repository(agent, write, tmp_path, monkeypatch):
    monkeypatch.setenv("JALON_HOME", str(tmp_path / "shared"))
    agent("shared/agents/c.md", "c")
    agent("proj/.jalon/agents/a.md", "a")
    agent("proj/.claude/agents/b.md", "b")
    assert names(find_project(write("proj/src/x").parent).agents) == ["a", "b", "c"]
    assert names(find_project(write("proj/vendor/.git").parent).agents) == ["c"]


def test_settings_of_a_sibling_folder_are_said_not_to_apply(agent, write):
    write("proj/.claude/settings.json", "{}")
    _, project = load_agent(agent("proj/.jalon/agents/a.md", "a"))
    assert "doesn't apply" in project.warnings[0]


def test_only_sub_agents_named_as_whole_words_are_announced(agent):
    for index, name in enumerate(["test", "test_runner", "doc", "c++", "reviewer", "code reviewer"]):
        agent(f"proj/.jalon/agents/{index}.md", name)
    body = "Start `test_runner`, then c++ and code reviewer. Read the doc-strings."
    parent, project = load_agent(agent("proj/.jalon/agents/main.md", "main", body=body))
    assert project.named_by(parent) == ("test_runner", "c++", "code reviewer")


def test_an_agent_gets_the_skills_that_it_lists(agent, write):
    write("home/.jalon/skills/pdf/SKILL.md", "---\nname: pdf\ndescription: global\n---\nOld.")
    write(
        "proj/.jalon/skills/pdf/SKILL.md",
        "---\ndescription: Use for: PDFs\ntools: Read\nargument-hint: [a] [b]\n---\nNew.",
    )
    write("proj/.jalon/skills/ship/SKILL.md", "---\ndisable-model-invocation: true\n---\n# Ship it")
    agent("proj/.jalon/agents/free.md", "free")
    parent, project = load_agent(agent("proj/.jalon/agents/a.md", "a", "skills: ship, gone"))
    assert [(s.name, s.description) for s in project.skills_of(parent)] == [("ship", "Ship it")]
    assert [(s.description, s.body) for s in project.skills_of(project.agents[0])] == [("Use for: PDFs", "New.")]
    assert "aren't there: gone" in project.warnings[0]


@pytest.fixture
def decision(agent, write):
    write("proj/.jalon/settings.json", '{"permissions": {"allow": ["Bash", "Edit", "Agent"]}}')

    def decision(parent_header, child_header, tool, **arguments):
        parent, project = load_agent(agent("proj/.jalon/agents/parent.md", "parent", parent_header))
        line = [parent]
        if child_header is not None:
            line.append(read_agent(agent("proj/.jalon/agents/child.md", "child", child_header)))
        rules = rules_for(project.read_settings(), line[-1], line[:-1])
        return decide(rules, tool, arguments, project.where()).decision

    return decision


def test_a_sub_agent_inherits_denies_but_not_allows(decision):
    parent = "tools: Read\npermissions: {allow: [Read], deny: ['Bash(rm *)']}"
    assert decision(parent, "permissions: {allow: ['Bash(rm *)']}", "Bash", command="rm x") == "deny"
    assert decision(parent, "", "Bash", command="ls") == "allow"
    assert decision(parent, "", "Read", file_path="a") == "ask"


@pytest.mark.parametrize("tool", ["Agent", "RequestIntervention"])
def test_a_parent_always_delegates_and_asks_and_a_sub_agent_only_when_it_says_so(decision, tool):
    assert decision("tools: []", None, tool, subagent_type="x") == "allow"
    assert decision("", "", tool, subagent_type="x") == "deny"
    assert decision("", f"tools: {tool}", tool, subagent_type="x") == "allow"


def test_the_tool_lists_hold_whatever_the_rules_allow(decision):
    assert decision("tools: Read", None, "Bash", command="ls") == "deny"
    assert decision("tools: Bash(git:*)", None, "Bash", command="git log > a") == "allow"
    assert decision("tools: Bash(git:*)", None, "Bash", command="git log; ls") == "deny"
    assert decision("tools: Task(a, b)", None, "Agent", subagent_type="c") == "deny"
    assert decision("disallowedTools: Edit", None, "Edit", file_path="a") == "deny"
    assert decision("disallowedTools: Edit", None, "Write", file_path="a") == "allow"
    assert decision("disallowedTools: Bash(rm *)", None, "Bash", command="rm a") == "deny"


def test_a_loose_agent_cannot_rewrite_itself_or_add_a_server(agent, tmp_path):
    parent, project = load_agent(agent("a.md", "a", "permissions: {allow: [Edit]}"), launched_from=tmp_path)
    rules, where = rules_for(project.read_settings(), parent), project.where(agent=parent)
    found = [decide(rules, "Write", {"file_path": path}, where).needs_person for path in ("a.md", ".mcp.json", "b")]
    assert found == [True, True, False]


def test_the_parsers_are_not_loaded_until_they_are_needed():
    heavy = {"yaml", "pathspec", "tree_sitter", "markdown_it"}
    code = f"import sys, jalon.specs.project; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
