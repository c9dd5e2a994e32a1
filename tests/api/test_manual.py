"""The manual's code runs, and says what the product does."""

import json
import re
import runpy
import shlex
from pathlib import Path

import typer.main

from jalon.cli.app import MODULES, build

ROOT = Path(__file__).resolve().parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_first_workflow_runs_as_it_says(project):
    (project.folder / "flow.py").write_text(blocks("README.md", "python")[0])
    commands = next(block for block in blocks("README.md", "sh") if "flow.py" in block)
    for line in commands.splitlines():
        output = project.jalon(*shlex.split(line, comments=True)[1:], code=3 if "exits 3" in line else 0).stdout
    assert output == "paid 120\n"


def test_the_code_of_the_workflows_page_runs(project):
    (project.folder / "page.py").write_text("\n".join(blocks("docs/workflows.md", "python")))
    project.python("page.py")
    assert project.json("result", "sweep-1") == ["restart search"]


def test_the_code_of_the_machines_page_runs(project):
    (project.folder / "flow.py").write_text(blocks("docs/machines.md", "python")[0])
    for line in blocks("docs/machines.md", "sh")[0].splitlines():
        output = project.jalon(*shlex.split(line, comments=True)[1:], code=3 if "exits 3" in line else 0).stdout
    assert json.loads(output) == {"item": "tea", "drafts": ["1 tea"]}


def test_the_code_of_the_agents_page_runs(project):
    tool, flow = blocks("docs/agents.md", "python")
    project.jalon("agent", "new", "Main")
    (project.folder / ".jalon/tools").mkdir()
    (project.folder / ".jalon/tools/shop.py").write_text(tool)
    (project.folder / "flow.py").write_text(flow)
    settings = {"DefaultModel": "scripted:replies.json", "permissions": {"allow": ["stock"]}}
    replies = [{"tool_calls": [{"name": "stock", "arguments": {"item": "tea"}}]}, '{"go": true, "risks": []}']
    (project.folder / ".jalon/settings.json").write_text(json.dumps(settings))
    (project.folder / "replies.json").write_text(json.dumps({"Main": replies}))
    assert project.json("run", "flow.py", "--input", '{"branches": ["a", "b"]}')["result"] == ["a", "b"]
    assert project.jalon("logs", "last").stdout.count("stock done") == 2


def test_every_command_has_an_example_and_is_found_by_its_name():
    commands = typer.main.get_command(build()).commands
    assert list(commands) == [name for names in MODULES.values() for name in names]
    for name, command in commands.items():
        assert name in typer.main.get_command(build(name)).commands
        assert f"Example: jalon {name}" in command.help


def test_the_reference_of_commands_is_up_to_date():
    maker = runpy.run_path(str(ROOT / "docs/make_commands.py"))
    assert maker["PAGE"].read_text() == maker["render"](), "Run `make docs`"


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for page in pages:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"
        assert page == pages[0] or f"(docs/{page.name}" in pages[0].read_text()
