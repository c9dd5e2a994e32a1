"""The manual's code runs, and says what the product does."""

import re
import shlex
from pathlib import Path

import typer.main

from jalon.cli.main import app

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


def test_every_command_is_in_the_manual_and_has_an_example():
    page = (ROOT / "docs/cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`jalon {name}" in page
        assert f"Example: jalon {name}" in command.help
