"""Limiters on workflows, which count runs and children from their start to their end."""

import asyncio
import json
import signal

import pytest
from formats.restoring import on_both_stores
from support.liveness import wait_for
from support.world import until

import jalon
from jalon.testing import Engine, Script


@pytest.fixture
def settle(world):
    @jalon.step(effect="idempotent")
    async def note(text: str) -> None:
        world.crash_once(text) if "crashes" in text else world.mark(text)

    @jalon.workflow(limiter=jalon.Limiter("account", concurrency=1, by="account"))
    async def settle(label: str, account: str = "a") -> str:
        await note(f"{label} begins")
        try:
            if await jalon.signal("go", bool) is False:
                raise ValueError(label)
        except jalon.Cancelled:
            await note(f"{label} cleans up")
            raise
        return label

    return settle


@on_both_stores
async def test_a_run_holds_its_permit_through_its_waits_and_the_next_goes_when_it_ends(world, settle):
    async with world.engine() as engine:
        runs = [await engine.run(settle(label, label[0]), id=label) for label in ("a1", "a2", "a3", "b1")]
        assert [run.waiting_for[0]["kind"] for run in runs] == ["signal", "limiter", "limiter", "signal"]
        await engine.signal("a2", "go", True)
        await engine.resume_all()
        assert world.effects == ["a1 begins", "b1 begins"]
        await engine.signal("a1", "go", False)
        assert (await engine.resume("a1")).reason == "failed"
        # However long it takes to resume the next, no later one goes before it.
        world.clock.advance("1h")
        assert await engine.resumable() == ["a2"]
        assert (await engine.resume("a3")).state == "waiting"
        assert (await engine.resume("a2")).result == "a2"
        assert list(await engine.resume_all()) == ["a3"]
    assert world.effects[2:] == ["a2 begins", "a3 begins"]


@on_both_stores
async def test_runs_go_in_the_order_of_their_starts_whichever_is_claimed_first(world, settle):
    async with world.engine() as outsider:
        for label in ("first", "second", "third"):
            await outsider.start("settle", {"label": label}, id=label)
            await outsider.signal(label, "go", True)
        await outsider.start("settle", {"label": 3}, id="unfit")
        await outsider.start("settle", {"label": "fourth"}, id="fourth")
    async with Engine(world.db, serve=[settle]) as engine:
        assert (await jalon.Engine.resume(engine, "fourth")).state == "waiting"
        assert world.effects == []
        await engine.advance("1s")
        assert [run.id for run in await engine.runs(state="error")] == ["unfit"]
    assert world.effects == [f"{label} begins" for label in ("first", "second", "third", "fourth")]


async def test_a_crash_does_not_end_a_run_so_it_keeps_its_permit(world, settle):
    await world.crash(settle("crashes"))
    async with world.engine() as engine:
        assert (await engine.run(settle("next"))).state == "waiting"
        await engine.signal("run", "go", True)
        await engine.run(settle("crashes"), id="run")
        await engine.resume_all()
    assert world.effects == ["crashes begins", "crashes begins", "next begins"]


@on_both_stores
async def test_a_stopped_run_gives_its_permit_back_and_waits_for_it_to_clean_up(world, settle):
    async with world.engine() as engine:
        for label in ("one", "two", "never"):
            await engine.run(settle(label), id=label)
        assert (await engine.cancel("never")).reason == "cancelled"
        await engine.stop("one")
        await engine.resume_all()
        assert (await engine.cancel("one")).state == "waiting"
        await engine.signal("two", "go", True)
        await engine.resume_all()
        assert (await engine.resume_all())["one"].reason == "cancelled"
        assert not (await engine.replay("never")).divergence
        assert [(it.in_use, it.waiting) for it in await engine.limiters()] == [(0, 0)]
    assert world.effects == ["one begins", "two begins", "one cleans up"]


async def test_children_that_wait_for_a_permit_leave_a_slot_for_the_one_that_has_it():
    @jalon.workflow(limiter=jalon.Limiter("one", concurrency=1))
    async def child(number: int) -> int:
        await jalon.approve(number)
        return number

    @jalon.workflow
    async def parent() -> list[int]:
        return await jalon.parallel(child, range(5), max_concurrency=2)

    async with Engine() as engine:
        assert [request.subject for request in (await engine.run(parent(), id="run")).requests] == [0]
    async with Engine(script=Script(approve=True)) as engine:
        assert (await engine.run(parent(), wait=True)).result == list(range(5))


async def test_a_machine_takes_a_limiter_with_a_rate():
    begun = []
    machine = jalon.Machine(
        "ticket", data=int, initial="new", transitions=[("end", "new", "over")], limiter=jalon.Limiter("m", rate="2/h")
    )

    @machine.state
    async def new(data: int) -> tuple[str, int]:
        begun.append((await jalon.now()).hour)
        return "end", data

    async with Engine() as engine:
        for number in range(5):
            await engine.run(machine(number))
        await engine.advance()
    assert begun == [0, 0, 1, 1, 2]


async def test_a_workflow_cannot_wait_for_a_permit_that_it_holds(world):
    limiter = jalon.Limiter("one", concurrency=1)

    @jalon.step(limiter=limiter)
    async def inner() -> None: ...

    @jalon.workflow(limiter=limiter)
    async def outer() -> None:
        await inner()

    assert "inner needs a permit of the limiter one, and a workflow that called it" in (await world.run(outer())).error


@on_both_stores
async def test_two_serving_engines_keep_the_order(world, settle):
    labels = [f"run {number:02}" for number in range(12)]
    async with world.engine() as outsider:
        for label in labels:
            await outsider.start("settle", {"label": label}, id=label)
            await outsider.signal(label, "go", True)
    async with world.engine(serve=[settle], concurrency=3) as one, world.engine(serve=[settle], concurrency=5):
        await asyncio.gather(*map(one.result, labels))
        await until(lambda: not one._host.running)
    assert world.effects == [f"{label} begins" for label in labels]


async def test_the_queue_moves_to_postgresql_with_its_journal(world, settle, server):
    async with world.engine() as engine:
        for label in ("one", "two"):
            await engine.run(settle(label), id=label)
        await engine.migrate(url := server.new_database())
    async with Engine(url) as engine:
        await engine.run(settle("two"), id="two")
        assert world.effects == ["one begins"]
        await engine.signal("one", "go", True)
        await engine.run(settle("one"), id="one")
        await engine.resume_all()
        assert world.effects == ["one begins", "two begins"]
        assert (await engine.verify()).ok


async def test_a_run_that_queues_an_earlier_one_is_none_the_worse_for_it(world, settle):
    async with world.engine() as engine:
        await engine.start(settle("queued", "other account"))
        await engine.start(settle("run"), id="run")
        await engine.signal("run", "go", True)
        assert (await engine.resume("run")).result == "run"


async def test_served_workflows_that_share_a_limiter_keep_one_order():
    begun, account = [], jalon.Limiter("account", concurrency=1, by="account")

    async def move(account: str, number: int) -> None:
        begun.append(number)

    both = [jalon.workflow(name=name, limiter=account)(move) for name in ("deposit", "withdraw")]
    async with Engine(serve=both) as engine:
        for number in range(4):
            await engine.start(both[number % 2].name, {"account": "a", "number": number}, id=str(number))
        for run_id in "2031":
            await jalon.Engine.resume(engine, run_id)
        await engine.advance()
        assert [run.state for run in await engine.runs(all=True)] == ["done"] * 4
    assert begun == [0, 1, 2, 3]


async def test_a_run_behind_a_parked_one_parks_though_another_limiter_is_at_work(world, settle, calls):
    async with world.engine() as engine:
        await calls.add(engine, calls.workflow(jalon.Limiter("other", concurrency=1))("busy"))
        await engine.run(settle("holder"), id="holder")
        async with asyncio.timeout(30):
            assert (await engine.run(settle("next"))).state == "waiting"
        assert [(key.key, key.held_by) for key in (await engine.limiters())[0].keys] == [("a", ["holder"])]
        calls.let_all_go()


ACCOUNTS = """
    @jalon.step(effect="none")
    async def work(number: int) -> None:
        probe.mark(f"begins {number}")
        await probe.until("go" if number else "effects")
        probe.mark(f"ends {number}")

    @jalon.workflow(limiter=jalon.Limiter("account", concurrency=1, by="account"))
    async def main(number: int, account: str = "a", asks: bool = False) -> None:
        if asks:
            await jalon.approve(number)
        await work(number)
"""


def test_a_batch_that_is_interrupted_goes_on_in_its_order(project):
    project.write(ACCOUNTS)
    (project.folder / "rows.csv").write_text("\n".join(["number", *map(str, range(8))]))
    batch = project.spawn("batch", "flow.py:main", "rows.csv", "-q")
    project.wait_for_effect("begins 1")
    wait_for(lambda: project.json("limiters")[0]["waiting"] == 6)
    batch.send_signal(signal.SIGINT)
    project.finish(batch, 130)
    project.touch("go")
    project.jalon("batch", "flow.py:main", "rows.csv")
    in_order = [f"{what} {number}" for number in range(8) for what in ("begins", "ends")]
    assert project.effects == in_order[:3] + in_order[2:]


def test_resume_all_goes_on_to_the_runs_that_were_behind(project):
    project.write(ACCOUNTS)
    project.touch("go")
    for number in range(4):
        given = json.dumps({"number": number, "asks": not number})
        project.jalon("run", "flow.py:main", "--id", f"run-{number}", "--input", given, "--no-wait", code=3)
    assert "held by run-0" in project.jalon("limiters").stdout
    project.jalon("approve", "run-0", "r1")
    assert [run["state"] for run in project.json("resume", "--all")] == ["done"] * 4
