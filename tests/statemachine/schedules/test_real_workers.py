"""Real `jalon worker` processes, whose time is what the test writes to a file."""

import os
from datetime import datetime

import pytest
from support.project import KILLED
from support.world import until

import jalon
from jalon.statemachine.core.clock import Clock

# Python imports this as each process starts, so it reaches the workers' own children too.
SITE = """
import os, pathlib, signal, sys, time

HERE = pathlib.Path(__file__).parent
time.time_ns = lambda: int((HERE / "now").read_text()) * 10**9

if "jalon.statemachine.workers.child" in sys.orig_argv:
    from jalon.journal.store.store import Store
    from jalon.statemachine.schedules import workflow as firing

    def die_once(moment):
        try:
            (HERE / moment).unlink()
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    create, fire = Store.create, firing._fire.fn

    def create_and_die(*given, **options):
        made = create(*given, **options)
        die_once("before the commit")
        return made

    async def fire_and_die(job):
        progress = await fire(job)
        if progress and progress.runs > job.progress.runs:
            die_once("after the commit")
        return progress

    Store.create, firing._fire.fn = create_and_die, fire_and_die
"""


class FileClock(Clock):
    def __init__(self, file):
        self._file = file

    def now(self):
        return int(self._file.read_text()) * 10**6

    def move_to(self, time):
        coming = self._file.with_suffix(".next")
        coming.write_text(str(int(datetime.fromisoformat(time).timestamp())))
        coming.replace(self._file)


@pytest.mark.chaos
async def test_two_workers_fire_once_on_both_nights_when_the_clocks_change_through_kills_and_a_restart(project):
    site = project.folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(SITE)
    clock = FileClock(site / "now")

    def start_workers():
        return [project.spawn("worker", env={"PYTHONPATH": os.fspath(site)}) for _ in range(2)]

    async with jalon.Engine(project.db, clock=clock) as engine:
        book = engine.schedules

        async def add(name, when):
            await book.add(name, book.shell(f"echo {name} >> '{project.folder}/effects'"), when, tz="America/New_York")

        async def settles(name):
            async def has_run():
                shown = await book.show(name)
                own = await engine.inspect(shown["id"])
                return (shown["lastRun"] or {}).get("endedAt") and (own.state, own.is_owned) == ("waiting", False)

            await until(has_run)
            return [(run["createdAt"][:16], run["state"]) for run in await book.runs(name)]

        clock.move_to("2026-03-08T01:59-05:00")
        await add("spring", "30 2 * * *")
        (site / "before the commit").touch()
        clock.move_to("2026-03-08T03:00-04:00")
        workers = start_workers()
        assert await settles("spring") == [("2026-03-08T07:00", "done")]
        assert (await book.show("spring"))["nextAt"] == "2026-03-09T02:30:00-04:00"
        await book.pause("spring")

        clock.move_to("2026-11-01T01:29-04:00")
        await add("autumn", "30 1 * * *")
        # Its run shows that the workers have been through the second 01:30.
        await add("witness", "at 2026-11-01T01:30-05:00")
        (site / "after the commit").touch()
        clock.move_to("2026-11-01T01:30-04:00")
        await settles("autumn")
        for worker in workers:
            worker.kill()
            project.finish(worker, KILLED)
        clock.move_to("2026-11-01T01:30-05:00")
        start_workers()
        await settles("witness")
        assert await settles("autumn") == [("2026-11-01T05:30", "done")]
        assert (await book.show("autumn"))["nextAt"] == "2026-11-02T01:30:00-05:00"
    assert (project.effects, list(site.glob("* the commit"))) == (["spring", "autumn", "witness"], [])
