import asyncio
import json
import signal
from collections import Counter

import pytest
from support.dead_owner import die_with_a_cancellation_in_the_inbox
from support.liveness import wait_for
from support.project import KILLED
from support.world import Crash, until

import jalon

LEAVES = 8


def three_levels(leaf):
    @jalon.workflow
    async def lower(base: int):
        await leaf(base)
        await leaf(base + 1)

    @jalon.workflow
    async def middle(base: int):
        await jalon.gather(lower(base), lower(base + 2))

    @jalon.workflow
    async def main():
        try:
            await jalon.parallel(middle, [0, 4])
        finally:
            await leaf(LEAVES)

    return main()


@pytest.mark.parametrize("times", [1, 2])
@pytest.mark.parametrize("position", range(LEAVES + 1))
async def test_a_tree_stopped_at_any_position_has_one_final_state_and_starts_nothing_more(world, position, times):
    reached, release = asyncio.Event(), asyncio.Event()

    @jalon.step
    async def leaf(number: int):
        world.mark(number)
        if number == position:
            reached.set()
            await release.wait()

    @leaf.reconcile
    def was_marked(number: int):
        if str(number) not in world.effects:
            raise jalon.NotApplied

    async def is_heard():
        return sum("stop requested" in event.text for event in await world.logs()) == times

    running = asyncio.create_task(world.run(three_levels(leaf)))
    await reached.wait()
    stops = asyncio.gather(*(world.stop() for _ in range(times)))
    await until(is_heard)
    effects = world.effects
    release.set()
    runs = [await running, *await stops]
    assert {(run.state, run.reason) for run in runs} == {("error", "stopped")}
    assert not {child.state for child in runs[0].agents} & {"running", "waiting"}
    assert [event.what for event in await world.logs() if event.path == "/" and "topped" in event.what][1:] == []
    assert world.effects == effects
    assert (await world.resume()).state == "done"
    assert Counter(world.effects) == {str(number): 1 for number in range(LEAVES + 1)}


BLOCKED = """
    @jalon.step
    def write(number: int):
        probe.mark(number)
        probe.block_until("release")

    @jalon.workflow
    async def child(base: int):
        await write(base)
        await write(base + 1)

    @jalon.workflow
    async def main(): await jalon.gather(child(0))
"""


def test_a_kill_in_mid_stop_leaves_the_run_stopped(project):
    project.write(BLOCKED)
    owner = project.start()
    project.wait_for_effect("0")
    owner.send_signal(signal.SIGSTOP)
    stopping = project.spawn("stop", "run")
    wait_for(lambda: project.count("inbox"))
    owner.kill()
    project.finish(owner, KILLED)
    project.finish(stopping)
    project.touch("release")
    project.jalon("resume", "--all", code=None)
    assert project.json("workflow", "run")["reason"] == "stopped"
    assert project.effects == ["0"]


def test_ctrl_c_lets_the_step_in_flight_end_and_stops_the_run(project):
    project.write(BLOCKED)
    owner = project.start()
    project.wait_for_effect("0")
    owner.send_signal(signal.SIGINT)
    wait_for(lambda: project.count("entries WHERE body LIKE '%stop_requested%'"))
    project.touch("release")
    assert json.loads(project.finish(owner, 130).stdout)["reason"] == "stopped"
    assert project.effects == ["0"]
    project.resume()
    assert project.effects == ["0", "1"]


def test_a_stop_does_not_wait_for_ever_on_a_thread(project):
    project.write(BLOCKED)
    owner = project.start()
    project.wait_for_effect("0")
    assert "stopped" in project.jalon("stop", "run").stderr
    project.finish(owner, 130)
    assert project.resume(code=3)["requests"][0]["kind"] == "doubt"


def test_sigterm_drains_and_leaves_the_run_for_the_next_owner(project):
    project.write(BLOCKED.replace("probe.block_until", "number or os.kill(os.getpid(), 15); time.sleep(0.2); str"))
    project.finish(project.start(), 3)
    assert project.effects == ["0"]
    assert project.json("resume", "--all")[0]["state"] == "done"
    assert project.effects == ["0", "1"]


@pytest.fixture
def tidy(world):
    @jalon.step
    def do(what: str):
        world.mark(what)

    @jalon.workflow
    async def child(name: str):
        try:
            await jalon.approve(name)
        finally:
            await do(f"tidy {name}")

    @jalon.workflow
    async def main():
        try:
            await jalon.gather(child("a"), child("b"))
        except jalon.Cancelled:
            await jalon.parallel(do, ["tidy main"])
            return "swallowed"

    return main


@pytest.mark.parametrize("standing", ["parked", "stopped", "live"])
async def test_cancel_is_raised_once_in_each_machine_and_is_final(world, tidy, standing):
    running = asyncio.create_task(world.run(tidy(), wait=standing == "live"))
    async with world.engine() as engine:
        await (until(engine.requests) if standing == "live" else running)
    if standing == "stopped":
        await world.stop()
    assert world.effects == []
    run = await world.cancel()
    await running
    assert (run.state, run.reason, run.requests) == ("error", "cancelled", [])
    assert (sorted(world.effects[:2]), world.effects[2:]) == (["tidy a", "tidy b"], ["tidy main"])
    assert (await world.resume()).head == (await world.cancel()).head == run.head


async def test_a_crash_during_clean_up_resumes_the_clean_up(world):
    @jalon.step(effect="idempotent")
    def tidy(what: str):
        world.crash_once(what) if what == "second" else world.mark(what)

    @jalon.workflow
    async def main():
        try:
            await jalon.sleep("1d")
        finally:
            await tidy("first")
            await tidy("second")

    await world.run(main())
    with pytest.raises(Crash):
        await world.cancel()
    assert (await world.resume()).reason == "cancelled"
    assert world.effects == ["first", "second", "second"]


async def test_cancelling_a_run_in_doubt_names_the_effect_to_check(world):
    @jalon.step
    def charge():
        world.crash_once("charge")

    @jalon.workflow
    async def main():
        await charge()

    await world.crash(main())
    run = await world.cancel()
    assert (run.reason, run.requests) == ("cancelled", [])
    assert "Check whether these took effect: charge" in run.error


async def test_cancelling_the_callers_task_stops_the_run(world, tidy):
    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(tidy(), id="run", wait=True))
        await until(engine.requests)
        running.cancel()
        await asyncio.wait([running])
    assert running.cancelled()
    assert ((await world.inspect()).reason, world.effects) == ("stopped", [])


@pytest.mark.parametrize("spent", [{"timeout": "1h"}, {"limits": jalon.Limits(max_steps=0)}])
async def test_a_spent_limit_does_not_keep_a_cancelled_run_from_cleaning_up(world, tidy, spent):
    await world.run(tidy(), **spent)
    world.clock.advance("2h")
    await world.approve("r1")
    assert (await world.resume()).reason in ("timeout", "budget")
    assert (await world.cancel()).reason == "cancelled"
    assert {"tidy b", "tidy main"} <= set(world.effects)


async def test_a_cancelled_run_names_a_result_that_its_workflow_never_got(world):
    async def is_cancelled():
        return any("cancellation requested" in event.text for event in await world.logs())

    @jalon.step
    async def create_vm():
        world.mark("creating")
        await until(is_cancelled)

    @jalon.workflow
    async def main():
        await create_vm()

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    await world.cancel()
    assert "create_vm took effect" in (await running).error


async def test_a_second_stop_ends_a_workflow_stuck_in_its_own_await(world):
    @jalon.workflow
    async def main():
        await jalon.now()
        world.mark("stuck")
        await asyncio.Event().wait()

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    await asyncio.gather(world.stop(), world.stop())
    assert (await running).reason == "stopped"


async def test_a_cancellation_that_a_failed_runs_owner_left_unread_is_carried_out_by_recovery(world):
    @jalon.workflow
    async def main() -> None:
        raise ValueError

    async with jalon.Engine(world.db) as engine:
        await engine.run(main(), id="run")
        assert await engine.resume_all() == {}
        await die_with_a_cancellation_in_the_inbox(engine, "run")
        assert (await engine.resume_all())["run"].reason == "cancelled"
        assert await engine.resumable() == []
