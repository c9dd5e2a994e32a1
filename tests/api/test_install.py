"""What a user gets from a wheel or a git URL, outside this checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.mark.chaos
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_example_beside_a_users_own_modules(tmp_path, source):
    copy, env, work = tmp_path / "copy", tmp_path / "env", tmp_path / "work"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        [package] = tmp_path.glob("*.whl")
    elif shutil.which("git"):
        for git in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", "t"]):
            run("git", *git, cwd=copy)
        package = f"git+{copy.as_uri()}"
    else:
        pytest.skip("git is not installed")
    run(sys.executable, "-m", "venv", "--without-pip", env)
    run(*PIP, "--python", env / "bin/python", "install", "--no-deps", "--no-compile", package)
    shutil.rmtree(copy)
    [packages] = env.glob("lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["jalon"]
    for folder in ("cli", "journal", "providers", "specs", "statemachine"):
        files = (file for file in (ROOT / folder).rglob("*.*") if file.suffix != ".pyc" and file.name[0] != ".")
        assert [file for file in files if not (packages / "jalon" / file.relative_to(ROOT)).exists()] == []
    # The dependencies are borrowed, to spare a download. Their folder's own .pth files are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    shutil.copytree(ROOT / "examples/incidents", work)
    for name in ("cli.py", "journal.py", "providers/__init__.py", "api/__init__.py"):
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).write_text("raise SystemExit('the user\\'s module was imported')")
    options = {"cwd": work, "env": os.environ | {"JALON_DB": "runs.db"}}
    assert run(env / "bin/python", "-c", "import jalon; print(jalon.__file__)", **options).startswith(str(packages))
    jalon = env / "bin/jalon"
    run(jalon, "run", "flow.py:sweep", "--input", '{"file": "incidents.json"}', "--no-wait", code=3, **options)
    assert len(json.loads(run(jalon, "approve", "last", "r1-r6", "--resume", **options))["recorded"]) == 6


@pytest.mark.chaos
def test_the_demo_ends_with_one_ledger_line_for_each_approved_plan():
    output = run(sys.executable, ROOT / "examples/incidents/demo.py", stdin=subprocess.DEVNULL)
    assert output.count("$ kill -9") == 2
    assert "5 plans approved, 5 lines in the ledger" in output


def test_importing_jalon_loads_nothing_heavy():
    loaded = run(sys.executable, "-P", "-c", "import jalon, sys; print(*sys.modules)").split()
    assert not {"typer", "rich", "tenacity", "transitions", "jsonschema", "pydantic"} & set(loaded)


ALONE = """
import importlib, sys
from jalon.cli.app import MODULES
for module in MODULES:
    for name in [name for name in sys.modules if name.startswith("jalon")]:
        del sys.modules[name]
    importlib.import_module("jalon.cli.app").build(MODULES[module][0])
"""


def test_each_module_of_commands_loads_without_the_others():
    """The forked commands find them all loaded, which would hide a circle of imports."""
    run(sys.executable, "-P", "-c", ALONE)
