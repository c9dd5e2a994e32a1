"""A `.claude` folder is never read more permissively than Claude Code's docs say."""

import json

import pytest
from support.shell_rules import OPEN, WHERE, bash

from jalon.specs.agent import read_agent
from jalon.specs.permissions import Rules, decide
from jalon.specs.permissions.narrow import narrow_rule
from jalon.specs.project import load_agent, rules_for
from jalon.specs.skill import read_skill
from jalon.specs.text import InvalidFile

HIDING = Rules(allow=("Bash", "Edit", "Read"), deny=("Read(.env)", "Read(secrets/**)", "Edit(/locked/**)"))


@pytest.fixture
def load(write):
    def load(settings=None, header="", folder=".claude"):
        write(f"proj/{folder}/settings.json", json.dumps(settings or {}))
        return load_agent(write(f"proj/{folder}/agents/a.md", f"---\nname: a\ndescription: A.\n{header}\n---\nGo."))

    return load


def decision(loaded, tool, **arguments):
    agent, project = loaded
    return decide(rules_for(project.read_settings(), agent), tool, arguments, project.where()).decision


@pytest.mark.parametrize("tool", ["Write", "Edit"])
def test_a_read_deny_stops_writes_too(tool):
    assert decide(HIDING, tool, {"file_path": "secrets/new"}, WHERE).decision == "deny"
    assert decide(HIDING, tool, {"file_path": "src/new"}, WHERE).decision == "allow"


@pytest.mark.parametrize(
    "command",
    [
        *("cat .env", "head -n 3 .env", "sed -n 1p .env", "grep KEY .env", "grep -e KEY .env", "cd secrets; tail a"),
        *("sudo cat -- ./.env", "bash -c 'cat .env'", "echo $(cat .env)", "cp .env /tmp/x", "source .env"),
        *("echo x > .env", "echo x | tee .env", "dd if=.env", "sed -i s/a/b/ locked/a", "mv a locked/", "rm locked/a"),
        *("cp -t locked a", "sort -o locked/a b", "grep -A 3 KEY .env"),
    ],
)
def test_a_deny_stops_the_programs_that_plainly_read_or_write_the_file(command):
    assert bash(HIDING, command).decision == "deny"


@pytest.mark.parametrize("command", ["grep -A 3 .env README", "cat .env.example", "echo .env", "cat locked/a", "ls -a"])
def test_it_stops_no_others(command):
    assert bash(HIDING, command).decision == "allow"


def test_it_sees_through_a_wildcard(load, write):
    write("proj/.env")
    assert (
        decision(load({"permissions": {"allow": ["Bash"], "deny": ["Read(.env)"]}}), "Bash", command="cat .e*")
        == "deny"
    )


@pytest.mark.parametrize(
    "path", [".git/hooks/pre-commit", "sub/.git/config", ".vscode/tasks.json", "~/.zshrc", "~/.config/git/x", ".npmrc"]
)
def test_a_write_to_what_other_programs_run_waits_for_a_person(path):
    calls = [
        decide(OPEN, "Write", {"file_path": path}, WHERE),
        bash(OPEN, f"echo x >> {path}"),
        bash(OPEN, f"cp a {path}"),
    ]
    assert [(each.decision, each.needs_person) for each in calls] == [("ask", True)] * 3


@pytest.mark.parametrize("command", ["git commit -m x", "cat .git/HEAD", "tree -I .git", "echo x >> .gitignore"])
def test_ordinary_work_beside_those_does_not(command):
    assert bash(OPEN, command).decision == "allow"


@pytest.mark.parametrize(("command", "expected"), [("tee log", "allow"), ("tee /etc/x", "ask"), ("wc < /etc/x", "ask")])
def test_a_commands_rule_does_not_cover_its_files_outside_the_project(command, expected):
    assert bash(Rules(allow=("Bash(tee *)", "Bash(wc *)")), command).decision == expected


@pytest.mark.parametrize("rule", ["*", "B*", "mcp__*", "Write(src/**)"])
def test_an_allow_that_claude_code_skips_is_skipped_with_a_warning(load, rule):
    _, project = load({"permissions": {"allow": [rule, "mcp__docs__get_*"]}})
    settings = project.read_settings()
    assert settings.permissions.allow == ("mcp__docs__get_*",) and repr(rule) in settings.warnings[0]


def test_the_users_own_denies_hold_and_their_allows_are_not_taken(load, write):
    write("claude-home/settings.json", '{"permissions": {"allow": ["Edit"], "deny": ["Bash(curl *)"]}, "theme": 1}')
    loaded = load({"permissions": {"allow": ["Bash"]}})
    assert (decision(loaded, "Bash", command="curl x"), decision(loaded, "Write", file_path="a")) == ("deny", "ask")
    assert loaded[1].read_settings().warnings == ()


def test_writes_can_be_kept_inside_the_project(load):
    loaded = load({"permissions": {"allow": ["Edit"], "blockWritesOutsideWorkingDirectories": True}})
    assert [decision(loaded, "Write", file_path=path) for path in ("a", "../a")] == ["allow", "deny"]


def test_a_rule_spelt_as_the_servers_name_is_denies_its_tool():
    rules = Rules(allow=("mcp__my_db",), deny=("mcp__my__db__drop",))
    assert decide(rules, "mcp__my_db__drop", {}, WHERE).decision == "deny"


def test_settings_and_tools_that_are_ignored_are_named(load, write):
    write("proj/.claude/tools/lint.js")
    _, project = load({"env": {}, "$schema": "x", "permissions": {"defaultMode": "acceptEdits"}})
    assert "lint.js is skipped" in project.warnings[0]
    mode, unknown = project.read_settings().warnings
    assert "defaultMode" in mode and unknown.endswith("ignored: `env`.")


def test_context_files_bring_their_imports_once_and_nothing_from_code(load, write):
    write("proj/CLAUDE.md", "See @docs/a.md, ask @ann. `@docs/no.md`\n```\n@docs/no.md\n```\n")
    write("proj/.claude/CLAUDE.md", "Inner @../docs/my\\ file.md")
    write("proj/docs/a.md", "Alpha @b.md @../CLAUDE.md")
    write("proj/docs/b.md", "Beta")
    write("proj/docs/my file.md", "Spaced")
    write("proj/docs/no.md", "Never")
    _, project = load()
    counts = [project.context.text.count(word) for word in ("See", "Alpha", "Beta", "Inner", "Spaced", "Never")]
    assert (counts, project.warnings) == ([1, 1, 1, 1, 1, 0], ())


def test_an_import_that_is_denied_outside_missing_or_too_deep_is_a_warning(load, write):
    write("proj/CLAUDE.md", "@.env @~/notes.md @gone.md @1.md")
    for name in ("proj/.env", "home/notes.md", "proj/5.md"):
        write(name, "Secret")
    for hop in range(1, 5):
        write(f"proj/{hop}.md", f"@{hop + 1}.md")
    _, project = load({"permissions": {"allow": ["Read"], "deny": ["Read(.env)"]}})
    assert "Secret" not in project.context.text and len(project.warnings) == 4
    write("home/.jalon/settings.json", '{"permissions": {"allow": ["Read(~/notes.md)"]}}')
    assert load({"permissions": {"deny": ["Read(.env)"]}})[1].context.text.count("Secret") == 1


@pytest.mark.parametrize(("folder", "loadable"), [(".claude", ["one", "two"]), (".jalon", ["one"])])
def test_listed_skills_are_preloaded_and_only_jalons_own_folders_keep_an_agent_to_them(load, write, folder, loadable):
    for name in ("one", "two"):
        write(f"proj/{folder}/skills/{name}/SKILL.md", "---\ndescription: D.\n---\nDo.")
    agent, project = load(header="skills: [one]", folder=folder)
    assert (agent.preloaded, [skill.name for skill in project.skills_of(agent)]) == (("one",), loadable)


@pytest.mark.parametrize(
    ("body", "given", "filled"),
    [
        ("$0|$ARGUMENTS[1]|$2|$ARGUMENTS", 'a "b c"', 'a|b c|$2|a "b c"'),
        ("$issue on $branch, $issues", "7", "7 on , $issues"),
        ("$0 $1", "$1 it's", "$1 it's"),
        ("Costs \\$0.", "x", "Costs $0.\n\nApply it to: x"),
        ("${CLAUDE_PROJECT_DIR}/run", "", "/proj/run"),
    ],
)
def test_a_skills_arguments_are_filled_in(write, body, given, filled):
    skill = read_skill(write("s/SKILL.md", f"---\narguments: [issue, branch]\n---\n{body}"))
    assert skill.filled(given, "/proj") == filled


def test_model_options_in_a_header_have_jsons_types(write):
    header = "---\nname: a\ndescription: A.\nmodelOptions:\n  {}\n---\nGo."
    written = 'top_p: 0.5\n  seed: "7"\n  stop: [no, 1]\n  thinking: {on: True}\n  user: null'
    options = {"top_p": 0.5, "seed": "7", "stop": ["no", 1], "thinking": {"on": True}, "user": None}
    assert read_agent(write("a.md", header.format(written))).model_options == options
    with pytest.raises(InvalidFile, match="sets `messages` itself"):
        read_agent(write("a.md", header.format("messages: []")))


@pytest.mark.parametrize(
    ("tool", "arguments", "rule"),
    [
        ("Bash", {"command": "npm test && git status"}, "Bash(npm test && git status)"),
        ("Bash", {"command": "rm *.pyc"}, None),
        ("Bash", {"command": "echo x > file"}, None),
        ("Write", {"file_path": "app/[id].ts"}, r"Edit(/app/\[id\].ts)"),
        ("Read", {"file_path": "/etc/hosts"}, "Read(//etc/hosts)"),
        ("Edit", {"file_path": ".git/config"}, None),
        ("Grep", {"pattern": "x", "path": "src"}, "Read(/src/**)"),
        ("mcp__docs__search", {}, "mcp__docs__search"),
    ],
)
def test_always_is_a_rule_for_that_call_and_little_else_or_is_not_offered(tool, arguments, rule):
    assert narrow_rule(Rules(), tool, arguments, WHERE) == rule
