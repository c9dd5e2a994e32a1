import asyncio
import inspect

import pytest
from support.project import Project
from support.world import World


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
    monkeypatch.delenv("JALON_DB", raising=False)


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    yield made
    made.end_processes()
