"""Two projects with modules of the same name, and one program that is asked to resume the runs of both."""

import json

import pytest

FLOW = """
import os, jalon
{top}

@jalon.step
def act() -> str:
    {lazy}
    return f"helper of {{helper.NAME}} in {{os.path.basename(os.getcwd())}}"

@jalon.workflow
async def main() -> str:
    return await act()
"""
SERVICE = """
    import json, sys

    async def serve():
        async with jalon.Engine() as engine:
            outcomes = await engine.resume_all()
        print(json.dumps({id: str(getattr(run, "result", run)) for id, run in outcomes.items()}))

    asyncio.run(serve())
"""


def make(project, name, file="flow.py", top="import helper", lazy="pass"):
    (project.folder / name / file).parent.mkdir(parents=True, exist_ok=True)
    (project.folder / name / "helper.py").write_text(f"NAME = {name!r}")
    (project.folder / name / "lib").mkdir()
    (project.folder / name / "lib/conf.py").write_text(f"NAME = {name!r}")
    (project.folder / name / file).write_text(FLOW.format(top=top, lazy=lazy))
    if "/" in file:
        (project.folder / name / file).with_name("__init__.py").touch()


def resume_all(project, cwd=None):
    project.write(SERVICE, "service.py")
    return json.loads(project.python(project.folder / "service.py", cwd=cwd, fresh=False).stdout)


def test_a_run_that_works_in_another_folder_is_left_to_a_process_of_its_own(project):
    for name in "ba":
        make(project, name)
        project.jalon("run", "flow.py", "--id", name, "--queue", cwd=project.folder / name)
    outcomes = resume_all(project, project.folder / "a")
    assert outcomes["a"] == "helper of a in a"
    assert "another project's" in outcomes["b"] and "jalon resume" in outcomes["b"]
    assert project.json("resume", "b")["result"] == "helper of b in b"


@pytest.mark.parametrize(
    ("shape", "clash"),
    [
        ({}, "helper"),
        ({"top": "", "lazy": "import helper"}, "helper"),
        ({"file": "app/flow.py"}, "app"),
        ({"top": "from lib import conf as helper"}, "lib"),
        ({"top": "", "lazy": "from lib import conf as helper"}, "lib"),
    ],
)
def test_a_run_is_never_given_the_module_of_another_project_in_the_same_folder(project, shape, clash):
    for name in "ab":
        make(project, name, **shape)
        project.jalon("run", f"{name}/{shape.get('file', 'flow.py')}", "--id", name, "--queue")
    outcomes = resume_all(project)
    assert outcomes["a"] == "helper of a in project"
    assert f"has a module `{clash}`" in outcomes["b"]
    assert project.json("resume", "b")["result"] == "helper of b in project"


def test_projects_whose_modules_share_a_name_but_are_not_imported_can_share_a_process(project):
    for name in "ab":
        make(project, name, top=f"class helper: NAME = {name!r}")
        project.jalon("run", f"{name}/flow.py", "--id", name, "--queue")
    assert resume_all(project) == {"a": "helper of a in project", "b": "helper of b in project"}


def test_a_program_resumes_its_own_code_from_any_folder(project):
    make(project, ".")
    project.jalon("run", "flow.py", "--id", "own", "--queue")
    assert resume_all(project, project.folder.parent)["own"].startswith("helper of . in")
