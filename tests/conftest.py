import asyncio
import gc
import inspect
import os
import signal

import pytest
from support import postgres
from support.forking import Forker
from support.programs import Workshop
from support.project import Project
from support.team import KEY, Team
from support.world import World

from jalon.specs.endpoint import KEY_VARIABLES, PROTOCOLS


def pytest_configure():
    # A shell starts its background jobs with Ctrl-C ignored, and the tests' processes would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # With the agent frameworks loaded, each full collection would stop a test for a second.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    # Another library's suite may need anyio's plug-in to run its fixtures.
    if not inspect.iscoroutinefunction(test) or pyfuncitem.get_closest_marker("anyio"):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("JALON_TESTS_NO_SKIP"):
        report.outcome, report.longrepr = "failed", f"JALON_TESTS_NO_SKIP forbids this skip. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture(autouse=True)
def _keep_out_of_the_real_home(tmp_path, monkeypatch):
    monkeypatch.setenv("JALON_HOME", str(tmp_path / "jalon-home"))
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude-home"))
    for name in (
        "JALON_DB",
        "JALON_AUDIT_KEY",
        "JALON_LEASE_SECONDS",
        "LITELLM_BASE_URL",
        "OPENAI_BASE_URL",
        *KEY_VARIABLES,
        *(name for service in PROTOCOLS.values() for name in (*service.key_variables, service.url_variable)),
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def server():
    if not postgres.programs():
        pytest.skip(postgres.NOT_INSTALLED)
    with postgres.Server() as started:
        yield started


@pytest.fixture
def store():
    """Where `world` and `project` keep their journal. A module or a test's parameters may override it."""
    return os.environ.get("JALON_TESTS_STORE", "sqlite")


@pytest.fixture
def url(store, request):
    if store != "postgres":
        yield None
        return
    server = request.getfixturevalue("server")
    yield (made := server.new_database())
    # Or gigabytes would pile up, to be written to the disk and take minutes to delete at the end.
    server.drop_database(made)


@pytest.fixture
def world(tmp_path, url):
    return World(tmp_path, url)


@pytest.fixture(scope="session")
def forker():
    with Forker() as started:
        yield started


@pytest.fixture
def project(tmp_path, url, forker):
    made = Project(tmp_path / "project", url, forker)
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
