"""Limiters on workflows, which count runs and children from their start to their end."""

import asyncio

import pytest
from formats.restoring import on_both_stores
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
        assert (await engine.inspect("unfit")).reason == "failed"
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
