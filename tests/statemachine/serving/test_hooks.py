"""Logging, `on_event` and `onEnd`."""

import asyncio
import json
import logging
import os
import sys
import threading
from pathlib import Path

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for
from support.project import KILLED
from support.world import until

import jalon
import jalon.testing


@jalon.step(effect="none", retries=jalon.Retry(1, wait=0))
def fetch() -> None:
    raise ConnectionError("refused")


@jalon.step
async def unsure() -> None:
    raise jalon.OutcomeUnknown("no reply")


@jalon.workflow
async def fetching() -> None:
    await fetch()


@jalon.workflow
async def asking(how: str = "approval") -> str:
    await (jalon.approve("it") if how == "approval" else unsure())
    return "approved"


def logged(caplog):
    return [(it.levelname, it.run_id, it.step, it.exc_info and type(it.exc_info[1])) for it in caplog.records]


async def test_failed_attempts_and_a_failed_run_are_logged_once_with_the_live_exception(world, caplog):
    @jalon.workflow
    async def main() -> None:
        await jalon.gather(fetching())

    await world.run(main())
    await world.run(main())
    attempt = ("WARNING", "run", "fetch", ConnectionError)
    assert logged(caplog) == [attempt, attempt, ("ERROR", "run", "fetch", ConnectionError)]
    assert {record.name for record in caplog.records} == {"jalon"}
    assert caplog.text.count('raise ConnectionError("refused")') == 3


async def test_a_doubt_a_bug_and_a_spent_budget_are_logged_and_a_stop_is_not(world, caplog):
    @jalon.workflow
    async def buggy() -> float:
        return 1 / 0

    async with world.engine() as engine:
        await engine.run(asking("doubt"), id="doubt")
        await engine.resume("doubt")
        await engine.stop("doubt")
        await engine.run(buggy(), id="bug")
        await engine.run(fetching(), id="budget", limits=jalon.Limits(max_steps=0))
    assert logged(caplog) == [
        ("ERROR", "doubt", "unsure", jalon.OutcomeUnknown),
        ("ERROR", "bug", None, ZeroDivisionError),
        ("ERROR", "budget", None, None),
    ]


SCRIPT = """
    @jalon.workflow
    async def main() -> None:
        raise ValueError("lost")

    async def serve(served):
        async with jalon.Engine(serve=served) as engine:
            await engine.run(main())

    asyncio.run(serve({}))
"""


def test_with_no_logging_set_up_a_service_prints_its_failures_and_a_script_does_not(project):
    project.write(SCRIPT.format("[]"))
    assert project.python("flow.py", fresh=False).stderr == ""
    project.write(SCRIPT.format("[main]"))
    process = project.spawn("flow.py", program=(sys.executable,))
    assert 'raise ValueError("lost")' in process.communicate()[1]


async def test_the_logger_is_silent_during_replay_and_adds_the_runs_id(world, caplog):
    @jalon.step
    def work() -> None:
        jalon.logger.info("at 100%")

    @jalon.workflow
    async def main() -> None:
        try:
            jalon.logger.info("before %s", "work")
            await work()
            await jalon.signal("go")
            jalon.logger.info("after")
        finally:
            jalon.logger.info("at last")

    caplog.set_level(logging.INFO, "jalon")
    await world.run(main())
    await world.signal("go")
    async with world.engine() as engine:
        await engine.run(main(), id="run")
        await engine.replay("run")
    assert caplog.messages == ["[run] before work", "[run] at 100%", "[run] after", "[run] at last"]
    assert {record.run_id for record in caplog.records} == {"run"}


@on_both_stores
@pytest.mark.parametrize("is_async", [False, True])
async def test_on_event_hears_of_each_request_and_end_once_it_is_committed(world, is_async):
    heard = []

    async def hook(event):
        async with world.engine() as other:
            on_disk = await other.inspect(event.run_id)
        heard.append((event.kind, event.run_id, event.request and event.request.subject, on_disk.label))

    async with world.engine(serve=[asking], on_event=hook if is_async else lambda it: asyncio.run(hook(it))) as engine:
        await engine.start(asking(), id="run")
        await until(lambda: heard)
        await engine.approve("run", "r1")
        await until(lambda: len(heard) == 2)
        await engine.start("nobody", id="idle")
        await engine.cancel("idle")
    assert heard == [
        ("request", "run", "it", "waiting for an answer"),
        ("end", "run", None, "done"),
        ("end", "idle", None, "cancelled"),
    ]


async def test_a_fork_does_not_tell_again_of_what_it_copied():
    heard = []
    async with jalon.testing.Engine(on_event=heard.append, script=jalon.testing.Script(approve=True)) as engine:
        await engine.run(asking(), id="run")
        assert [event.kind for event in heard] == ["request", "end"] and heard[1].run.result == "approved"
        await engine.fork("run", at=(await engine.checkpoints("run"))[-2].seq, fork_id="fork")
        await engine.resume("fork")
    assert [(event.kind, event.run_id) for event in heard[2:]] == [("end", "fork")]


async def test_a_hook_that_blocks_or_fails_holds_up_no_run(world, caplog):
    gate, heard = threading.Event(), []

    def hook(event):
        gate.wait()
        heard.append(event.kind)
        raise SystemExit("the hook is broken")

    async with world.engine(serve=[asking], on_event=hook) as engine:
        await engine.run(asking(), id="run")
        await engine.approve("run", "r1")
        assert (await engine.result("run"), heard) == ("approved", [])
        gate.set()
    assert heard == ["request", "end"] and caplog.text.count("on_event failed for run run") == 2


@pytest.fixture
def ends():
    (home := Path(os.environ["JALON_HOME"])).mkdir()
    (home / "settings.json").write_text(json.dumps({"onEnd": "cat >> ends.jsonl"}))
    (file := home / "ends.jsonl").touch()

    def read(count):
        wait_for(lambda: file.read_text().count("\n") >= count)
        return sorted(map(json.loads, file.read_text().splitlines()), key=lambda notice: notice["id"])

    return read


async def test_on_end_runs_for_each_end_whoever_records_it(world, ends):
    async with world.engine() as engine:
        await engine.run(fetching(), id="failed", tags={"customer": "c1"})
        await engine.run(asking(), id="cancelled")
        await engine.cancel("cancelled", clean_up=False)
    cancelled, failed = ends(2)
    assert (cancelled["reason"], cancelled["mayRepeat"]) == ("cancelled", False)
    assert (failed["workflow"], failed["tags"]) == ("fetching", {"customer": "c1"}) and "refused" in failed["error"]
    async with world.engine() as engine:
        assert await engine._host.read(lambda reader: reader.db.execute("SELECT * FROM endings").fetchall()) == []


DIES = """
    from jalon.statemachine.notifications import commands

    async def die(*_):
        probe.die_once()

    commands.RunnerProcess.take = die

    @jalon.workflow
    async def main() -> int:
        return 7
"""


@on_both_stores
async def test_an_end_that_a_kill_left_untold_is_told_later_as_a_possible_repeat(project, world, ends):
    project.write(DIES)
    project.run(code=KILLED)
    world.clock.advance("11s")
    async with jalon.Engine(project.db, clock=world.clock, serve=[asking]):
        [notice] = await asyncio.to_thread(ends, 1)
    assert (notice["id"], notice["result"], notice["mayRepeat"]) == ("run", 7, True)
    assert project.count("endings") == 0
