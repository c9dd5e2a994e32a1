"""`onRequest`, with commands that write to a file."""

import json
import os
import re
from pathlib import Path

import pytest
from support.liveness import is_alive, read_pid, wait_for
from support.tampering import refund
from support.world import until

import jalon
import jalon.testing
from jalon.statemachine.notifications import commands

FLOW = """
    @jalon.workflow
    async def main() -> None:
        await jalon.approve("first")
        await jalon.ask("second")
"""
# A real kill, just before or just after the hand-over.
DIES = """
    from jalon.statemachine.notifications import commands

    take = commands.RunnerProcess.take

    async def take_and_die(runner, *notice):
        if os.environ.get("DIE") == "before":
            probe.die_once()
        await take(runner, *notice)
        probe.die_once()

    commands.RunnerProcess.take = take_and_die
"""


class Hook:
    def __init__(self, home):
        self.home = home
        home.mkdir()
        page = (Path(__file__).resolve().parents[2] / "docs/dashboard.md").read_text()
        (home / "settings.json").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])

    def set(self, command):
        (self.home / "settings.json").write_text(json.dumps({"onRequest": command}))

    def read(self, name):
        return (self.home / name).read_text() if (self.home / name).exists() else ""

    @property
    def notices(self):
        return [json.loads(line) for line in self.read("requests.jsonl").splitlines()]

    def told(self, count):
        wait_for(lambda: self.read("requests.jsonl").count("\n") >= count)
        return sorted((notice["run"], notice["id"], notice["mayRepeat"]) for notice in self.notices)


@pytest.fixture
def hook():
    return Hook(Path(os.environ["JALON_HOME"]))


def test_each_request_is_told_once_by_the_command_or_the_worker_that_opens_it(project, hook):
    project.write(FLOW)
    [request] = project.run(code=3)["requests"]
    assert hook.told(1) == [("run", "r1", False)] and request.items() < hook.notices[0].items()
    project.resume(code=3)
    project.jalon(*hook.notices[0]["command"].split()[1:])
    worker = project.spawn("worker")
    hook.told(2)
    worker.terminate()
    project.finish(worker)
    assert hook.told(2) == [("run", "r1", False), ("run", "r2", False)]


@pytest.mark.parametrize(("when", "marks"), [("before", [True]), ("after", [False, True])])
def test_a_kill_loses_no_notice_and_repeats_none_silently(project, hook, when, marks):
    project.write(FLOW + DIES)
    project.run(code=-9, env={"DIE": when})
    project.jalon("resume", "--all", "--no-wait", code=3)
    assert hook.told(len(marks)) == [("run", "r1", mark) for mark in marks]


async def test_many_requests_from_python_are_each_told_once_across_resumes_and_checkpoints(world, hook):
    loop = jalon.Machine(
        "loop", data=int, initial="turn", transitions=[("again", "turn", "turn"), ("end", "turn", "over")]
    )

    @loop.state
    async def turn(count: int) -> tuple[str, int]:
        return "again" if count < 300 else "end", count + 1

    @jalon.workflow
    async def main() -> None:
        await jalon.gather(*(jalon.approve(number) for number in range(20)), loop(0))

    await world.run(main())
    assert any("summed up" in event.text for event in await world.logs())
    await world.resume()
    assert hook.told(20) == sorted(("run", f"r{number}", False) for number in range(1, 21))
    assert (await world.verify()).ok and (await world.replay()).verdict == "identical"


async def test_a_fork_is_told_but_a_test_engine_tells_nobody(world, hook):
    async with jalon.testing.Engine() as engine:
        await engine.run(refund(1))
    await world.run(refund(1))
    async with world.engine() as engine:
        await engine.fork("run", at=len(await engine.logs("run")), fork_id="fork")
        await engine.resume("fork")
    assert hook.told(2) == [("fork", "r1", True), ("run", "r1", False)]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("echo no luck >&2; exit 7", "run r1: the command ended with status 7"),
        (["./missing"], "not be started"),
        (7, "read"),
    ],
)
async def test_a_command_that_fails_is_logged_and_leaves_the_run_alone(world, hook, command, complaint):
    hook.set(command)
    await world.run(refund(1))
    await until(lambda: complaint in hook.read(commands.LOG_FILE))
    await world.approve("r1")
    assert (await world.resume()).result == "paid 1"


async def test_a_command_that_hangs_holds_up_no_run(world, hook):
    os.mkfifo(hook.home / "gate")
    hook.set("read line < gate; cat >> requests.jsonl")
    async with world.engine() as engine:
        await engine.run(refund(1), id="run")
        await engine.approve("run", "r1")
        assert (await engine.resume("run")).result == "paid 1" and not hook.notices
        (hook.home / "gate").write_text("go\n")
    assert hook.told(1) == [("run", "r1", False)]


async def test_a_command_that_never_ends_is_killed_with_its_children(world, hook, monkeypatch):
    monkeypatch.setattr(commands, "COMMAND_SECONDS", 0.5)
    hook.set("sleep 600 & echo $! > pid; wait")
    await world.run(refund(1))
    await until(lambda: "was killed after" in hook.read(commands.LOG_FILE))
    await until(lambda: not is_alive(read_pid(hook.home / "pid")))


def test_the_blocking_form_of_a_run_announces_its_requests_too(world, hook):
    @jalon.workflow
    async def main() -> None:
        await jalon.approve("this")

    jalon.run(main(), db=world.db, id="run")
    assert hook.told(1) == [("run", "r1", False)]
