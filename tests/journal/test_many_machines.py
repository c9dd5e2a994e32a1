"""Workers on several machines, with one journal between them."""

import asyncio
import itertools
import json
import shutil
import signal
import sys
from collections import Counter

import pytest
from support.chaos import chaos
from support.liveness import wait_for
from support.machines import Machine
from support.postgres import PASSWORD
from support.programs import Workshop

import jalon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds a worker's processes in /proc")
PROGRAM = """
    tool Note
        gives Text
    strategy Main
        gives Text
        uses Note
        do
            Note
                into noted
            give noted
"""


@pytest.fixture
def store():
    return "postgres"


@pytest.fixture
def machine(project):
    made = []
    yield lambda *arguments: made.append(Machine(project, *arguments)) or made[-1].wait_until_up()
    for each in made:
        each.kill()


def states(project):
    return dict(project.query("SELECT id, coalesce(reason, state) FROM runs"))


def on_engine(project, work):
    async def main():
        async with jalon.Engine(project.db) as engine:
            return await work(engine)

    return asyncio.run(main())


@pytest.mark.chaos
def test_a_frozen_worker_that_wakes_writes_nothing_and_its_steps_are_doubted_or_waited_out(project, machine):
    project.write("""
        async def slowly(name):
            probe.mark(f"{name} began")
            await probe.until("release")
            probe.mark(f"{name} acted")

        @jalon.step
        async def blind(name: str): await slowly(name)

        @jalon.step
        async def endless(name: str): await slowly(name)

        @jalon.step(timeout=3)
        async def bounded(name: str):
            if jalon.current().attempt == 1:
                probe.mark("bounded began")
                await asyncio.sleep(60)

        def not_applied(name: str): raise jalon.NotApplied

        endless.reconcile(not_applied)
        bounded.reconcile(not_applied)

        @jalon.step
        def then(name: str): probe.mark(f"{name} went on")

        @jalon.workflow
        async def main(name: str):
            await globals()[name](name)
            await then(name)

        async def begin():
            async with jalon.Engine() as engine:
                await asyncio.gather(*(engine.start(main(name), id=name) for name in ("blind", "endless", "bounded")))

        if __name__ == "__main__":
            asyncio.run(begin())
    """)
    project.python("flow.py")
    old = machine()
    wait_for(lambda: len(project.effects) == 3)
    old.freeze()
    machine()
    wait_for(lambda: states(project) == {"blind": "waiting", "endless": "waiting", "bounded": "done"})
    wait_for(lambda: not project.count("runs WHERE owner IS NOT NULL"))
    before = project.count("entries")
    project.touch("release")
    old.thaw()
    wait_for(lambda: old.log.read_text().count("taken over") == 3)
    assert project.count("entries") == before
    assert [effect for effect in project.effects if "went on" in effect] == ["bounded went on"]
    assert Counter(effect.split()[1] for effect in project.effects)["began"] == 3
    whys = {doubt.run: doubt.subject["why"] for doubt in on_engine(project, lambda engine: engine.requests())}
    assert all("may still be running" in why for why in whys.values()) and "no timeout" in whys["endless"]
    times = "SELECT (body::json ->> 'at')::bigint FROM entries WHERE run_id = 'bounded' AND body LIKE"
    [[lapsed], [voided]] = project.query(f"{times} '%lapsed%' UNION ALL {times} '%voided%'")
    assert voided - lapsed >= 3_000_000


@pytest.mark.chaos
def test_an_owner_frozen_between_an_intents_commit_and_its_step_starts_no_effect(project, machine):
    project.write("""
        import signal
        from jalon.statemachine.core.runtime.context import current_scope

        @jalon.step
        async def pay(): probe.mark("paid")

        @jalon.workflow
        async def main():
            run = current_scope().execution
            async def flush_and_freeze(flush=run.flush):
                await flush()
                if os.environ.get("FREEZES"):
                    os.kill(os.getpid(), signal.SIGSTOP)
            run.flush = flush_and_freeze
            await pay()
    """)
    frozen = project.start(env={"FREEZES": "1", "JALON_LEASE_SECONDS": "1"})
    wait_for(lambda: project.query("SELECT to_regclass('requests')") != [(None,)])
    wait_for(lambda: project.count("entries WHERE body LIKE '%step_started%'"))
    machine()
    wait_for(lambda: project.count("requests"))
    frozen.send_signal(signal.SIGCONT)
    assert "taken over" in project.finish(frozen, 1).stderr
    assert project.effects == []


@pytest.mark.chaos
def test_an_owner_that_slept_through_an_answer_learns_that_it_has_lost_its_run(project):
    project.write("@jalon.workflow\nasync def main(): await jalon.approve('x')")
    project.jalon("run", "flow.py:main", "--id", "run", "--queue")
    frozen = project.start(env={"JALON_LEASE_SECONDS": "1"})
    wait_for(lambda: project.count("requests"))
    frozen.send_signal(signal.SIGSTOP)
    wait_for(lambda: project.count("owners WHERE renewed_at + lease < now()"))
    wait_for(lambda: on_engine(project, lambda engine: engine.resumable()))
    on_engine(project, lambda engine: engine.approve("run", "r1"))
    frozen.send_signal(signal.SIGCONT)
    assert "taken over" in project.finish(frozen, 1).stderr
    assert project.resume()["state"] == "done"


@pytest.mark.chaos
def test_a_step_that_blocks_the_loop_for_five_leases_runs_once_from_a_project_at_another_path(project, machine):
    project.write("""
        @jalon.step
        async def work():
            probe.mark(os.getcwd())
            time.sleep(5)

        @jalon.workflow
        async def other(): pass

        @jalon.workflow
        async def main():
            await work()
            await jalon.start(other(), id="other")
    """)
    project.jalon("run", "flow.py:main", "--id", "run", "--queue")
    moved = shutil.copytree(project.folder, project.folder.with_name("elsewhere"))
    (project.folder / "flow.py").unlink()
    assert "not a folder" in project.jalon("worker", "--root", moved / "nothing", code=2).stderr
    for _ in range(2):
        machine("--root", moved)
    wait_for(lambda: states(project) == {"run": "done", "other": "done"})
    assert (moved / "effects").read_text().split() == [str(moved)]
    assert project.count(f"entries WHERE body LIKE '%run_claimed%' OR body LIKE '%{moved}%'") == 2


ROWS = """
    @jalon.step(effect="idempotent")
    async def work(number: int):
        probe.mark(f"1 {number} {os.environ.get('MACHINE')} {time.time()}")
        await asyncio.sleep(0.1)
        await probe.until("release")
        probe.mark(f"-1 {number} {os.environ.get('MACHINE')} {time.time()}")

    @jalon.workflow
    async def main(number: int): await work(number)
"""


def start_batch(project, rows, *options):
    project.write(ROWS)
    (project.folder / "rows.csv").write_text("\n".join(["number", *map(str, range(rows))]))
    wait_for(lambda: project.count("pg_stat_activity WHERE application_name = 'jalon worker'") >= 2)
    return project.spawn("batch", "flow.py:main", "rows.csv", "--name", "rows", "--json", "-q", *options)


@pytest.mark.chaos
def test_a_batch_spreads_over_the_workers_within_its_concurrency_and_rate(project, machine):
    names = {machine("--concurrency", 2).name for _ in range(2)}
    project.touch("release")
    project.finish(start_batch(project, 40, "--concurrency", 3, "--rate", "20/s"))
    marks = [effect.split() for effect in project.effects]
    assert max(itertools.accumulate(int(mark[0]) for mark in marks)) <= 3
    assert sorted(int(mark[1]) for mark in marks if mark[0] == "1") == list(range(40))
    assert names <= {mark[2] for mark in marks}
    # Each row books its turn before its claim is recorded, so the Nth can't begin before N gaps have passed.
    [(first,)] = project.query("SELECT min(created_at) / 1e6 FROM runs WHERE batch IS NOT NULL")
    starts = sorted(float(mark[3]) for mark in marks if mark[0] == "1")
    assert all(start >= float(first) + number / 20 for number, start in enumerate(starts))


@pytest.mark.chaos
def test_a_stop_reaches_the_rows_on_other_machines_and_a_killed_workers_rows_move(project, machine):
    first, second = machine("--concurrency", 2), machine("--concurrency", 2)
    batch = start_batch(project, 8, "--concurrency", 4)
    wait_for(lambda: len(project.effects) == 4)
    batch.send_signal(signal.SIGINT)
    wait_for(lambda: project.count("entries WHERE body LIKE '%stop_requested%'") == 5)
    project.touch("release")
    project.finish(batch, 130)
    assert len(project.effects) == 8
    (project.folder / "release").unlink()
    batch = start_batch(project, 8, "--concurrency", 4)
    wait_for(lambda: len(project.effects) == 12)
    (first if any(first.name in effect for effect in project.effects[8:]) else second).kill()
    project.touch("release")
    project.finish(batch)
    assert project.count("runs WHERE batch IS NOT NULL AND state = 'done'") == 8


@pytest.mark.chaos
def test_a_schedule_makes_one_run_a_slot_and_goes_on_when_a_worker_is_killed(project, machine):
    project.write("""
        @jalon.step(effect="none")
        def tick(): probe.mark(f"{jalon.current().run_id} {os.environ['MACHINE']}")

        @jalon.workflow
        async def main(): await tick()
    """)
    project.jalon("schedule", "add", "job", "flow.py:main", "--cron", "* * * * * *")
    machines = [machine(), machine()]
    wait_for(lambda: project.effects)
    machines.sort(key=lambda each: each.name not in project.effects[0])
    machines[0].kill()
    wait_for(lambda: sum(machines[1].name in effect for effect in project.effects) >= 2)
    machines[1].drain()
    seconds = [second for (second,) in project.query("SELECT created_at / 1000000 FROM runs WHERE id LIKE 'slot%'")]
    assert len(set(seconds)) == len(seconds) >= 2


@pytest.mark.chaos
def test_250_runs_all_end_and_act_once_while_workers_are_killed_and_frozen_and_the_server_crashes(server, project):
    takeovers, _ = chaos(server, project, runs=250, workers=2, blows=["kill", "restart", "freeze", "kill"])
    assert takeovers


@pytest.mark.chaos
def test_a_worker_waits_for_a_server_that_is_down_but_not_for_one_that_refuses_it(server, project):
    refused = project.jalon("worker", env={"JALON_DB": project.db.replace(PASSWORD, "wrong")}, code=1)
    assert "password authentication failed" in refused.stderr
    server.crash()
    try:
        patient, impatient = Machine(project), Machine(project)
        wait_for(lambda: all("still trying" in each.log.read_text() for each in (patient, impatient)))
        impatient.drain()
    finally:
        server.start()
    patient.wait_until_up().drain()


@pytest.mark.chaos
def test_an_agent_and_a_program_go_on_in_a_project_at_another_path_and_come_back(project, machine):
    def write(name):
        return {"tool_calls": [{"name": "Write", "arguments": {"file_path": name, "content": "x"}}]}

    usual, moved = project.folder / "usual", project.folder / "elsewhere"
    (usual / ".jalon/agents").mkdir(parents=True)
    (usual / ".jalon/agents/Main.md").write_text("---\nname: Main\ndescription: Writes.\n---\nWrite.")
    (usual / ".jalon/settings.json").write_text(json.dumps({"DefaultModel": "scripted:replies.json"}))
    (usual / "replies.json").write_text(json.dumps({"Main": [write("first"), write("second"), "Done."]}))
    shop = Workshop(usual)
    shop.source(PROGRAM)
    shop.handlers("def note(**given):\n    mark('noted')\n    return 'ok'")
    shop.bind("Note")
    project.jalon("run", ".jalon/agents/Main.md", "--id", "early", "--no-wait", cwd=usual, code=3)
    project.jalon("approve", "early", "r1")
    project.jalon("run", ".jalon/agents/Main.md", "--id", "late", "--queue", cwd=usual)
    project.jalon("run", "t.tb", "--manifest", "manifest.json", "--id", "program", "--queue", cwd=usual)
    usual.rename(moved)
    worker = machine("--root", moved)
    wait_for(lambda: states(project)["program"] == "done" and project.count("requests WHERE state = 'open'") == 2)
    worker.drain()
    assert (moved / "first").exists() and (moved / "effects").read_text() == "noted\n" and not usual.exists()
    moved.rename(usual)
    project.jalon("approve", "late", "r1")
    project.jalon("approve", "early", "r2")
    project.jalon("resume", "--all", "--no-wait", code=3)
    assert states(project) == {"early": "done", "late": "waiting", "program": "done"}
    assert (usual / "second").exists() and not moved.exists()
