import asyncio
import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from support.liveness import is_alive, wait_for
from support.project import KILLED, Project

import jalon
from jalon.journal.queries import ready

QUEUES = """
    async def begin(count):
        async with jalon.Engine() as engine:
            await asyncio.gather(*(engine.start(main(number), id=f"run-{number}") for number in range(count)))

    if __name__ == "__main__":
        asyncio.run(begin(int(os.environ["COUNT"])))
"""


def states(project):
    with closing(sqlite3.connect(project.db)) as db:
        return dict(db.execute("SELECT id, coalesce(reason, state) FROM runs"))


def drain(project, *workers):
    for worker in workers:
        worker.terminate()
    return "".join(project.finish(worker).stderr for worker in workers)


def test_a_worker_takes_a_queued_run_and_wakes_it_on_an_answer_a_signal_and_a_timer(project):
    project.write("""
        @jalon.workflow
        async def main():
            await jalon.approve("x")
            value = await jalon.signal("go")
            try:
                await jalon.ask("never answered", timeout=0.3)
            except jalon.Expired:
                return value
    """)
    assert project.json("run", "flow.py", "--id", "run", "--queue")["state"] == "pending"
    worker = project.spawn("worker", cwd="/")
    wait_for(lambda: project.count("requests"))
    project.jalon("approve", "run", "r1")
    wait_for(lambda: project.count("entries WHERE body LIKE '%signal_awaited%'"))
    project.jalon("signal", "run", "go", "7")
    wait_for(lambda: states(project) == {"run": "done"})
    assert "run: done" in drain(project, worker)
    assert project.json("result", "run") == 7


async def test_a_worker_leaves_a_run_to_the_command_that_is_about_to_run_it(world):
    @jalon.workflow
    async def main(): ...

    call = main()
    call.is_reserved = True
    async with world.engine() as engine:
        await engine.start(call, id="run")
        found = []
        for _ in range(2):
            found.append(
                await engine._host.journal.read(lambda r: ready.ready(r, world.clock.now(), takes_reserved=False))
            )
            world.clock.advance("1m")
    assert [len(rows) for rows in found] == [0, 1]


def test_a_worker_whose_log_reader_has_gone_still_drains(project):
    worker = project.spawn("worker", env={"PYTHONUNBUFFERED": "1"}, fresh=True)
    assert "Working" in worker.stderr.readline()
    worker.stderr.close()
    worker.terminate()
    assert worker.wait(30) == 0


def test_a_blocking_step_beside_an_idle_worker_runs_once_and_sigterm_drains(project):
    project.write("""
        @jalon.step
        def work(number: int):
            probe.mark(number)
            while not probe.exists("release"):
                if jalon.current().scope.stop_level and "draining" not in open("effects").read():
                    probe.mark("draining")
                time.sleep(0.005)

        @jalon.workflow
        async def main():
            await work(1)
            await work(2)

        @jalon.workflow
        async def beside(): pass
    """)
    project.jalon("run", "flow.py:main", "--id", "run", "--queue")
    busy = project.spawn("worker", "--concurrency", 1)
    project.wait_for_effect("1")
    idle = project.spawn("worker")
    # Each of these shows that the idle worker has looked at the journal again.
    for number in range(2):
        project.jalon("run", "flow.py:beside", "--id", f"beside-{number}", "--queue")
        wait_for(lambda number=number: states(project)[f"beside-{number}"] == "done")
    assert (project.effects, project.count("requests")) == (["1"], 0)
    drain(project, idle)
    busy.terminate()
    project.wait_for_effect("draining")
    project.touch("release")
    project.finish(busy)
    assert (states(project)["run"], project.effects) == ("waiting", ["1", "draining"])
    project.jalon("resume", "--all")
    assert project.effects == ["1", "draining", "2"]


@pytest.mark.chaos
def test_250_runs_all_end_however_often_their_recovery_is_killed_or_its_store_fails(project):
    project.write(
        """
    with open("pids", "a") as pids:
        pids.write(f"{os.getpid()}\\n")

    @jalon.step
    async def write(text: str):
        probe.mark(text)

    @write.reconcile
    def written(text: str):
        if text not in open("effects").read().split():
            raise jalon.NotApplied

    @jalon.step(effect="none")
    async def hold():
        await asyncio.sleep(0.02)

    @jalon.workflow
    async def main(number: int):
        for part in "abc":
            await write(f"{number}{part}")
            await hold()
    """
        + QUEUES
    )
    project.python("flow.py", env={"COUNT": "250"})
    for round in range(6):
        enough = len(project.effects) + 20 * (round + 1)
        worker = project.spawn("worker", "-q", "--concurrency", 40, stderr=None)
        wait_for(lambda enough=enough: len(project.effects) >= enough)
        worker.kill()
        project.finish(worker, KILLED)
        wait_for(lambda: not any(map(is_alive, map(int, (project.folder / "pids").read_text().split()))))
        if round == 2:
            with closing(sqlite3.connect(project.db, isolation_level=None)) as db:
                db.execute("CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(ABORT, 'disk full'); END")
                assert "disk full" in project.jalon("resume", "--all", code=1).stderr
                db.execute("DROP TRIGGER full")
    workers = [project.spawn("worker", "-q") for _ in range(2)]
    wait_for(lambda: set(states(project).values()) == {"done"}, 90)
    drain(project, *workers)
    assert Counter(project.effects) == {f"{number}{part}": 1 for number in range(250) for part in "abc"}


def test_a_step_that_kills_its_process_every_time_is_set_aside_and_its_neighbours_finish(project):
    project.write(
        """
    @jalon.step(effect="none")
    async def work(number: int):
        if number == 1:
            os.kill(os.getpid(), 9)
        await asyncio.sleep(0.1)

    @jalon.workflow
    async def main(number: int): await work(number)
    """
        + QUEUES
    )
    project.python("flow.py", env={"COUNT": "3"})
    worker = project.spawn("worker")
    wait_for(lambda: states(project) == {"run-0": "done", "run-1": "crashing", "run-2": "done"}, 60)
    drain(project, worker)


@pytest.mark.chaos
def test_projects_share_nothing_and_a_run_that_cannot_load_harms_no_other(project, tmp_path, forker):
    places = {"one": project, **{name: Project(tmp_path / name, forker=forker) for name in ("two", "broken")}}
    for name, place in places.items():
        place.db = project.db
        place.write(f"NAME = {name!r}", "settings.py")
        place.write("import settings\n@jalon.workflow\nasync def main(): return [settings.NAME, os.getcwd()]")
        place.jalon("run", "flow.py", "--id", name, "--queue")
    places["broken"].edit("NAME =", "NAME ==", "settings.py")
    worker = project.spawn("worker", cwd="/")
    assert "NameError" in next(line for line in worker.stderr if "broken: left as it is" in line)
    wait_for(lambda: states(project) == {"one": "done", "two": "done", "broken": "pending"})
    places["broken"].edit("NAME ==", "NAME =", "settings.py")
    wait_for(lambda: states(project)["broken"] == "done")
    os.kill(worker.pid, signal.SIGINT)
    project.finish(worker)
    assert all(project.json("result", name) == [name, str(place.folder)] for name, place in places.items())


async def test_looking_for_work_takes_no_more_steps_as_parked_runs_pile_up(world):
    @jalon.workflow
    async def parked():
        await jalon.race(jalon.approve("x"), jalon.sleep("1d"))

    def steps_to_look(reader):
        ticks = []
        reader.db.conn.set_progress_handler(lambda: ticks.append(1), 1)
        assert ready.ready(reader, world.clock.now(), limit=10) == []
        reader.db.conn.set_progress_handler(None, 0)
        return len(ticks)

    counts = []
    async with world.engine() as engine:
        for more in (5, 5, 300):
            await asyncio.gather(*(engine.run(parked()) for _ in range(more)))
            counts.append(await engine._host.journal.read(steps_to_look))
    assert counts[1] == counts[2]
