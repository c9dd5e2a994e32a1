import asyncio
import inspect

import pytest
from support.programs import Workshop
from support.project import Project
from support.team import KEY, Team
from support.world import World

from jalon.specs.endpoint import KEY_VARIABLES


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


@pytest.fixture(autouse=True)
def _keep_out_of_the_real_home(tmp_path, monkeypatch):
    monkeypatch.setenv("JALON_HOME", str(tmp_path / "jalon-home"))
    for name in ("JALON_DB", "JALON_AUDIT_KEY", "LITELLM_BASE_URL", "OPENAI_BASE_URL", *KEY_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    yield made
    made.end_processes()


@pytest.fixture
def team(project, monkeypatch):
    made = Team(project.folder)
    with made.server:
        monkeypatch.setenv("OPENAI_BASE_URL", made.server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        yield made


@pytest.fixture
def shop(tmp_path, world, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Workshop(tmp_path)
