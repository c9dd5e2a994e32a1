import re

import msgspec
import pytest

from jalon.specs.agent import Agent, read_agent
from jalon.specs.permissions import Rules
from jalon.specs.template import agent_template
from jalon.specs.text import InvalidFile

BODY = "# Instructions system\nBe brief.\n# Missions\nCount.\n# Constraints (optional)\n# Output\nA number."
FULL = f"""---
name: counter
description: Compte les étapes.
model: haiku   # cheap
effort: high
timeout: 12:30
tools: Read, Task, mcp__docs__search
disallowedTools: [Write]
skills:
  - tally
omitMd: yes
trace: true
permissionMode: deny
permissions:
  allow: [Agent, "Bash(git diff *)"]
  deny: Bash(rm *), Read(.env)
---
{BODY}
"""


@pytest.fixture
def flat(write):
    return lambda header, body="Work.": read_agent(write("a.md", f"---\nname: a\n{header}\n---\n{body}"))


@pytest.mark.parametrize(
    "saved",
    [FULL, "\ufeff" + FULL.replace("\n", "\r\n"), "\n" + FULL.replace("---\n", "-----  \n")],
    ids=["clean", "windows", "loose fences"],
)
def test_every_field_is_read_however_the_file_was_saved(write, saved):
    path = write("counter/AGENT.md", saved)
    agent = read_agent(path.parent)
    assert agent == Agent(
        name="counter",
        description="Compte les étapes.",
        path=str(path),
        prompt=BODY,
        model="haiku",
        max_steps=50,
        timeout="12:30",
        tools=("Read", "Agent", "mcp__docs__search"),
        disallowed_tools=("Write",),
        skills=("tally",),
        preloaded=("tally",),
        permission_mode="deny",
        permissions=Rules(allow=("Agent", "Bash(git diff *)"), deny=("Bash(rm *)", "Read(.env)")),
        omit_context=True,
    )
    assert msgspec.json.decode(msgspec.json.encode(agent), type=Agent) == agent


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("name: counter", "name: other", "its folder is 'counter'"),
        ("# Missions\n", "```sh\n# Missions\n```\n", "`# Missions` is missing"),
        ("# Output", "## Output", "`# Output` is missing"),
        ("A number.", "", "`# Output` is empty"),
        ("effort: high", "effort: huge", "low, medium or high"),
        ("description: Compte les étapes.\n", "", "no `description`"),
    ],
)
def test_the_strict_form_says_what_is_missing(write, old, new, cause):
    with pytest.raises(InvalidFile, match=rf"AGENT\.md.*{cause}"):
        read_agent(write("counter/AGENT.md", FULL.replace(old, new)))


def test_a_flat_file_keeps_its_whole_body_and_any_name(write):
    body = "Intro\n\n---\n\ntools: Bash\n\n---\n```\n# comment\n```"
    agent = read_agent(write("x.md", f"---\nname: C# / .NET pro\ndescription: no\ntools: Read\n---\n{body}\n"))
    assert (agent.name, agent.description, agent.tools, agent.prompt) == (
        "C# / .NET pro",
        "no",
        ("Read",),
        body,
    )


@pytest.mark.parametrize(
    "description",
    [
        "Use when: tests fail",
        'Examples:\n<example>\nContext: a bug\nuser: "fix it"\nuser: "now"\n</example>',
        "[Beta] finds bugs",
        '"Quoted" at first',
    ],
)
def test_a_description_that_is_not_yaml_costs_no_other_field(flat, description):
    agent = flat(f"description: {description}\ncolor: red\ntools:\n  - Read\npermissions:\n  deny: [Bash]")
    assert (agent.description, agent.tools, agent.permissions.deny) == (description, ("Read",), ("Bash",))
    assert ["`color` is ignored" in warning for warning in agent.warnings] == [True]


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("description: d\ntools: [Read", r"a\.md:4: the header can't be read"),
        ("description: d\ntools:Read", r"a\.md:4: the header can't be read"),
        ("description: d\ntools: Read\ntools: Bash", r"a\.md:5: `tools` is given twice"),
        ("description: a: b\ntools: Read\ntools: Bash", r"a\.md:5: `tools` is given twice"),
        ("description: a: b\n  tools: Read", r"a\.md:4: `tools:` could be a field"),
        ("description: d\npermissions:\n  deny: [Bash]\n  deny: [Read]", "`deny` is given twice"),
        ("description: d\npermissions:\n\tdeny: [Bash]", "indent with spaces"),
        ("description: d\npermissions:\ndeny: [Bash]", "belongs to `permissions:`"),
        ("description: d\npermissions: [Bash]", "must hold the lists"),
        ("description: d\npermissions:\n  deny:\n    - Bash(a: b)", "put it in quotes"),
        ("description: d\ndisallowedTools: Bash(rm *", "can't be read"),
        ("description: d\ntools: {bash: false}", "a list of names"),
        ("description: d\n<<: {tools: Read}", "merges are not read"),
        ("description: d\nmaxTurns: 0", "above 0"),
        ("description: d\nomitMd: maybe", "true or false"),
        ("description: " + "d" * 64_000, "64,000"),
        ("description: d\nx: &x [*x]", "aliases"),
        (
            "description: d\nx0: &x0 a\n" + "\n".join(f"x{n + 1}: &x{n + 1} [{f'*x{n},' * 9}]" for n in range(12)),
            "10,000",
        ),
    ],
    ids=lambda value: value[:60],
)
def test_a_header_that_cannot_be_trusted_is_an_error(flat, header, cause):
    with pytest.raises(InvalidFile, match=cause):
        flat(header)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Just prose.", "no header"),
        (b"---\nname: a\n", "never ends"),
        ("---\nname: é\n---".encode("cp1252"), "Save it as UTF-8"),
        (b"a" * 1_000_001, "1,000,000"),
    ],
    ids=len,
)
def test_a_file_that_is_no_agent_says_why(write, content, cause):
    with pytest.raises(InvalidFile, match=cause):
        read_agent(write("a.md", content))


@pytest.mark.parametrize(
    ("line", "field", "value", "warning"),
    [
        ("tools: []", "tools", (), None),
        ("tools: *", "tools", None, None),
        ("tools: '*'", "tools", None, None),
        ("tools:", "tools", None, "limits nothing"),
        ("Tools: Read Grep", "tools", ("Read", "Grep"), None),
        ("tools: [Task(a, b), Read]", "tools", ("Agent(a,b)", "Read"), None),
        ("tools: Read, WebFetch,", "tools", ("Read", "WebFetch"), "doesn't have: WebFetch"),
        ("allowedTools: Read", "tools", None, "Use `tools`"),
        ("model: inherit", "model", None, None),
        ("effort: low", "max_steps", 10, None),
        ("effort: medium", "max_steps", 25, None),
        ("effort: max", "max_steps", None, "low, medium or high"),
        ("maxTurns: 3\neffort: high", "max_steps", 3, None),
        ("permissionMode: bypassPermissions", "permission_mode", "wait", "taken as `wait`"),
        ("skills: []", "skills", (), None),
        ('model: "\\ud83d\\ude00"', "model", "😀", None),
    ],
)
def test_fields_are_read_as_other_tools_write_them(flat, line, field, value, warning):
    agent = flat(f"description: d\n{line}")
    assert getattr(agent, field) == value
    assert [warning in text for text in agent.warnings] == ([True] if warning else [])


@pytest.mark.parametrize("name", ["reviewer", "null", "2024", "rédacteur_v1.2"])
def test_the_template_passes_the_check(write, name):
    agent = read_agent(write(f"{name}/AGENT.md", agent_template(name)))
    assert (agent.name, agent.warnings) == (name, ())


def test_the_fields_in_the_template_work_once_uncommented(write):
    text = re.sub(r"^# (?=[a-z]\w+:|  )", "", agent_template("a"), flags=re.MULTILINE)
    agent = read_agent(write("a/AGENT.md", text))
    assert (agent.warnings, agent.max_steps, agent.permissions.deny[-1]) == ((), 25, "Read(.env)")


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "-a", "a\n", 'a"', "a" * 65])
def test_a_name_that_cannot_be_a_folder_is_refused(name):
    with pytest.raises(ValueError, match="can't name an agent"):
        agent_template(name)
