"""Served runs, tags, signal keys, moved folders and erasure, from the command line."""

import shutil
import signal

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for
from support.project import KILLED

import jalon

SERVICE = """
    from contextlib import asynccontextmanager

    @jalon.step
    async def pay(order: str) -> str:
        probe.mark(f"pay {order} by {jalon.current().resources}")
        if order == "poison":
            os.kill(os.getpid(), 9)
        return "paid"

    @jalon.step(effect="none")
    async def die() -> None:
        os.kill(os.getpid(), 9)

    @jalon.workflow
    async def main(order: str = "A1") -> str:
        await jalon.signal("go")
        return await pay(order)

    @jalon.workflow
    async def doomed() -> None:
        await die()

    @asynccontextmanager
    async def app():
        async with jalon.Engine(resources="the bank", serve=[main, doomed]) as engine:
            yield engine
        probe.mark("closed")

    @asynccontextmanager
    async def idle():
        async with jalon.Engine() as engine:
            yield engine

    def plain(): ...

    def needy(app): ...
"""
PERSONAL = """
    @jalon.step
    async def look_up(name: str) -> str:
        jalon.current().emit(f"chunk of {name}")
        return f"address of {name} " * 400

    @jalon.workflow
    async def main(name: str, waits: bool = False) -> str:
        jalon.status(who=name)
        if waits:
            await jalon.signal("go")
        return await look_up(name)
"""


def start(project, workflow, id, **input):
    with jalon.Client(project.db) as client:
        client.start(workflow, input, id=id)


def state_of(project, id):
    return project.query(f"SELECT coalesce(reason, state) FROM runs WHERE id = '{id}'")[0][0]


@on_both_stores
@pytest.mark.chaos
def test_only_a_worker_with_the_app_runs_a_served_run(project):
    project.write(SERVICE)
    start(project, "main", "served", order="B2")
    project.jalon("run", "flow.py:main", "--id", "plain", "--queue")
    worker = project.spawn("worker")
    wait_for(lambda: state_of(project, "plain") == "waiting")
    worker.terminate()
    project.finish(worker)
    assert "It goes on in a process that serves main" in project.jalon("signal", "served", "go", "--resume").stderr
    assert project.json("resume", "--all") == []
    assert project.json("resume", "served", code=3)["state"] == "pending"
    assert "waiting for a process that serves main" in project.jalon("workflows").stdout

    project.jalon("signal", "plain", "go")
    worker = project.spawn("worker", "--app", "flow:app")
    wait_for(lambda: len(project.effects) == 2)
    worker.send_signal(signal.SIGTERM)
    project.finish(worker)
    assert sorted(project.effects) == ["closed", "pay A1 by the bank", "pay B2 by the bank"]
    assert project.json("replay", "served", "--serve", "flow")["verdict"] == "identical"
    assert "pay" in project.jalon("fork", "served", "--at", "2", "--id", "again", "--yes", code=3).stderr
    assert project.json("workflow", "again")["label"] == "waiting for a process that serves main"


@pytest.mark.chaos
def test_a_replay_checks_runs_against_what_the_new_code_would_serve(project, tmp_path):
    project.write(SERVICE)
    project.edit("@jalon.workflow\nasync def main", '@jalon.workflow(name="main", version="1")\nasync def main')
    start(project, "main", "served")
    worker = project.spawn("worker", "--app", "flow:app")
    wait_for(lambda: project.count("runs WHERE state = 'waiting' AND owner IS NULL"))
    worker.terminate()
    project.finish(worker)
    project.run(code=3)
    (new := tmp_path / "new").mkdir()
    shutil.copy(project.folder / "probe.py", new)

    def verdicts(old, changed):
        (new / "renamed.py").write_text((project.folder / "flow.py").read_text().replace(old, changed))
        reports = project.json("replay", "--all", "--serve", "renamed", cwd=new, code=None)
        return [each["verdict"] or each["error"] for each in reports]

    assert verdicts("def main(", "def main_v1(") == ["identical"] * 2
    assert verdicts('signal("go")', 'signal("went")') == ["diverged"] * 2
    assert "no workflow main version 1" in verdicts('version="1"', 'version="2"')[0]
    assert "--serve MODULE" in project.jalon("replay", "served", code=2).stderr


@pytest.mark.chaos
def test_a_run_that_keeps_killing_its_server_is_set_aside_and_the_others_go_on(project):
    project.write(SERVICE)
    start(project, "doomed", "doomed")
    start(project, "main", "poison", order="poison")
    project.jalon("signal", "poison", "go")
    for _ in range(8):
        worker = project.spawn("worker", "--app", "flow:app")
        wait_for(lambda: worker.poll() is not None or project.count("runs WHERE reason = 'crashing'"))  # noqa: B023
        if worker.poll() is None:
            break
        assert worker.returncode == KILLED
    assert state_of(project, "doomed") == "crashing"
    start(project, "main", "well")
    project.jalon("signal", "well", "go")
    wait_for(lambda: state_of(project, "well") == "done" and project.count("requests"))
    assert project.effects.count("pay poison by the bank") <= 1


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["flow"], "a module and a function"),
        (["flow:missing"], "has no function missing"),
        (["flow:needy"], "needs arguments"),
        (["flow:plain"], "gave a NoneType"),
        (["flow:idle"], "did not yield an open engine that serves anything"),
        (["flow:app", "--concurrency", "2"], "leave out --concurrency"),
    ],
)
def test_an_app_that_serves_nothing_is_refused(project, arguments, says):
    project.write(SERVICE)
    assert says in " ".join(project.jalon("worker", "--app", *arguments, code=2).stderr.split())


def test_a_signal_with_a_known_key_is_dropped_and_one_never_read_is_said(project):
    project.write(PERSONAL)
    project.run("--input", '{"name": "x", "waits": true}', code=3)
    project.jalon("signal", "run", "go", "--key", "event-1")
    assert "already had a signal with that key" in project.jalon("signal", "run", "go", "--key", "event-1").stderr
    project.jalon("signal", "run", "went", "--key", "event-2")
    assert [each["name"] for each in project.resume()["unreadSignals"]] == ["went"]


def test_runs_and_rows_are_tagged_and_listed_by_tag(project):
    project.write(PERSONAL)
    (project.folder / "rows.csv").write_text("name\nx\ny\n")
    run = project.run("--input", '{"name": "x"}', "--tag", "customer=c=1", "--tag", "région=Île de Ré")
    assert (run["tags"], run["status"]) == ({"customer": "c=1", "région": "Île de Ré"}, {"who": "x"})
    project.jalon("batch", "flow.py:main", "rows.csv", "--tag", "customer=c2")
    assert [each["id"] for each in project.json("workflows", "--tag", "customer=c=1")] == ["run"]
    assert len(project.json("workflows", "--tag", "customer=c2")) == 3
    assert "région=Île de Ré" in project.jalon("workflow", "run").stdout
    for tags, says in ((["customer"], "NAME=VALUE"), (["a=1", "a=2"], "two values"), (["a="], "1 to 256")):
        assert says in project.jalon("workflows", *(f"--tag={tag}" for tag in tags), code=2).stderr


@pytest.mark.parametrize("which", ["run", "--all"])
def test_a_run_whose_folder_moved_resumes_from_the_new_root(project, tmp_path, which):
    project.write(PERSONAL)
    old, new = shutil.copytree(project.folder, tmp_path / "old"), tmp_path / "new"
    project.run("--input", '{"name": "x", "waits": true}', cwd=old, code=3)
    project.jalon("signal", "run", "go")
    old.rename(new)
    assert "--root" in project.jalon("resume", which, code=2).stderr
    project.jalon("resume", which, "--root", new)
    assert state_of(project, "run") == "done"


@on_both_stores
def test_runs_are_erased_by_id_or_tag_and_their_bytes_are_gone(project, store):
    project.write(PERSONAL)
    # It keeps the write-ahead log in place, as a service would.
    with jalon.Client(project.db) as client:
        client.runs()
        for id, name, waits in (("a", "Erased", "false"), ("b", "Other", "false"), ("c", "Erased", "true")):
            given = f'{{"name": "{name}", "waits": {waits}}}'
            project.jalon(
                "run", "flow.py:main", "--id", id, "--input", given, f"--tag=who={name}", "--no-wait", code=None
            )
        client.signal("c", "go", key="Erased")
        assert "no run 'd'" in project.jalon("prune", "a", "d", code=2).stderr
        first = project.json("prune", "--tag", "who=Erased")
        assert ([run["id"] for run in first["removed"]], [run["id"] for run in first["kept"]]) == (["a"], ["c"])
        project.jalon("resume", "c")
        assert [run["id"] for run in project.json("prune", "a", "c")["removed"]] == ["c"]
        for table in ("tags", "chunks", "signal_keys", "entries"):
            assert project.count(f"{table} WHERE run_id <> 'b'") == 0
        if store == "sqlite":
            stored = b"".join(file.read_bytes() for file in project.folder.glob("journal.db*") if file.is_file())
            assert b"Other" in stored and b"Erased" not in stored
        assert [chunk["value"] for chunk in client.stream("b")] == ["chunk of Other"]
    assert project.json("verify")["ok"]


@pytest.mark.chaos
def test_a_run_that_takes_seconds_to_kill_a_busy_server_is_set_aside_too(project):
    project.write("""
        from contextlib import asynccontextmanager
        from jalon.statemachine.workers import serving

        serving._LONE_SECONDS = (0.01, 0.02, 30)

        @jalon.step(effect="none")
        async def grow() -> None:
            await asyncio.sleep(0.5)
            os.kill(os.getpid(), 9)

        @jalon.step(effect="none")
        async def work() -> None:
            await asyncio.sleep(0.1)

        @jalon.workflow
        async def doomed() -> None:
            await grow()

        @jalon.workflow
        async def busy() -> None:
            await work()
            await jalon.start(busy())

        @asynccontextmanager
        async def app():
            async with jalon.Engine(serve=[doomed, busy]) as engine:
                yield engine
    """)
    for name in ("busy", "doomed"):
        start(project, name, name)
    for _ in range(10):
        worker = project.spawn("worker", "--app", "flow:app")
        wait_for(lambda: worker.poll() is not None or state_of(project, "doomed") == "crashing")  # noqa: B023
        if worker.poll() is None:
            break
    assert state_of(project, "doomed") == "crashing"
