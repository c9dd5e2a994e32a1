import asyncio

import pytest

import jalon


@pytest.fixture
def write(world):
    @jalon.step
    async def write(what: str = "x"):
        world.mark(what)

    return write


async def failure_of(world, body):
    run = await world.run(jalon.workflow(body)())
    assert (run.state, run.reason) == ("error", "failed")
    return run.error


@pytest.mark.parametrize(
    "spawn",
    [asyncio.create_task, asyncio.ensure_future, lambda call: asyncio.gather(call, return_exceptions=True)],
)
async def test_a_durable_call_in_a_bare_task_is_refused(world, write, spawn):
    async def main():
        await spawn(write())

    assert "jalon.gather" in await failure_of(world, main)
    assert world.effects == []


async def test_a_durable_call_inside_a_step_is_refused(world, write):
    @jalon.step
    async def outer():
        await write()

    async def main():
        await outer()

    assert "jalon.gather" in await failure_of(world, main)
    assert world.effects == []


@pytest.mark.parametrize("is_kept", [False, True])
async def test_a_call_that_is_never_run_fails_the_workflow(world, is_kept):
    kept = []

    async def main():
        kept.append(jalon.approve("pay"))
        if not is_kept:
            kept.clear()

    error = await failure_of(world, main)
    assert "approve" in error and "never run" in error and "test_misuse.py:" in error


async def test_a_forgotten_await_on_an_approval_pays_nothing(world, write):
    async def main():
        jalon.approve("pay")
        await write()

    assert "never run" in await failure_of(world, main)
    assert world.effects == []


async def test_a_call_awaited_twice_runs_once(world, write):
    async def main():
        call = write()
        await call
        await call

    assert "already been run" in await failure_of(world, main)
    assert world.effects == ["x"]


async def test_an_asyncio_time_out_around_a_durable_call_is_refused(world, write):
    async def main():
        try:
            async with asyncio.timeout(0.01):
                await jalon.sleep(30)
        except TimeoutError:
            await write()

    assert "jalon.race" in await failure_of(world, main)
    assert world.effects == []


async def test_a_step_that_asyncio_cancels_is_in_doubt_and_has_not_failed(world, write):
    limits = []

    @jalon.step
    async def pay():
        world.mark("pay")
        limits[0].reschedule(0)
        await asyncio.Event().wait()

    @jalon.workflow
    async def main():
        try:
            async with asyncio.timeout(None) as limit:
                limits.append(limit)
                await pay()
        except Exception:
            await write("refund")

    run = await world.run(main())
    assert (run.state, run.reason) == ("error", "failed")
    assert "jalon.race" in run.error
    assert [request.kind for request in (await world.resume()).requests] == ["doubt"]
    assert world.effects == ["pay"]


async def test_mistakes_outside_a_run_say_what_to_do(world, write):
    with pytest.raises(jalon.InvalidInput, match=r"\.fn"):
        await write()
    await write.fn("plain")
    assert world.effects == ["plain"]
    for mistake, says in [
        (lambda: jalon.workflow(lambda: None), "async def"),
        (lambda: jalon.step(effect="twice")(write.fn), "idempotent"),
        (lambda: jalon.step("none"), "Options go by name"),
        (lambda: write.reconcile(lambda: None), "same arguments"),
        (lambda: jalon.sleep("soon"), "30m"),
        (lambda: jalon.Limits(max_steps=-1), "max_steps"),
        (lambda: jalon.run(write()), "engine.run"),
        (jalon.current, "inside one"),
    ]:
        with pytest.raises(jalon.InvalidInput, match=says):
            mistake()
    with pytest.raises(jalon.InvalidInput, match="call of a workflow"):
        await world.run(write())


async def test_a_child_workflow_that_is_never_awaited_is_reported_at_the_users_line(world):
    @jalon.workflow
    async def child():
        pass

    async def main():
        child()

    line = main.__code__.co_firstlineno + 1
    assert f"test_misuse.py:{line}) was never run" in await failure_of(world, main)
