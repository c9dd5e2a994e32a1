"""A run's claim, its code and its release share one asyncio task, and none may see the others' traces."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.world import until

import jalon

TENANT = contextvars.ContextVar("tenant", default="unset")


async def test_a_run_that_starts_again_while_parking_finds_the_callers_context_variables(world):
    seen = []

    @jalon.workflow
    async def main():
        seen.append(TENANT.get())
        TENANT.set("left by the workflow")
        try:
            await jalon.signal("go")
        finally:
            if len(seen) == 1:
                # The loop is held, so the signal is accepted after the code has parked and before the run is released.
                with ThreadPoolExecutor() as thread:
                    thread.submit(asyncio.run, world.signal("go")).result()

    TENANT.set("the caller's")
    assert (await world.run(main())).state == "done"
    assert seen == ["the caller's", "the caller's"] and TENANT.get() == "the caller's"


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_step_that_cancels_its_task_after_the_run_has_ended_disturbs_nothing(world, turns):
    def cancel_after(task, left):
        asyncio.get_running_loop().call_soon(cancel_after, task, left - 1) if left else task.cancel()

    @jalon.step
    async def leave_a_timer():
        cancel_after(asyncio.current_task(), turns)

    @jalon.workflow
    async def main() -> int:
        await leave_a_timer()
        return 1

    run = await world.run(main())
    assert (run.result, run.is_owned) == (1, False)


async def test_a_stop_that_cancels_the_code_does_not_cancel_the_release(world):
    @jalon.workflow
    async def main():
        world.mark("stuck")
        await asyncio.Event().wait()

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(main(), id="run"))
        await until(lambda: world.effects)
        first = asyncio.create_task(engine.stop("run"))
        await engine.stop("run")
        await first
        assert (await running).reason == "stopped"
    run = await world.inspect()
    assert (run.reason, run.is_owned) == ("stopped", False)


def test_a_loop_that_is_torn_down_leaves_its_run_interrupted_and_not_failed(world):
    @jalon.step(effect="idempotent")
    async def work():
        world.mark("work")
        if len(world.effects) == 1:
            await asyncio.Event().wait()

    @jalon.workflow
    async def child():
        await work()

    @jalon.workflow
    async def main():
        await jalon.start(child(), id="run")

    async def leave_the_engine_open():
        engine = await world.engine().__aenter__()
        await engine.run(main())
        await until(lambda: world.effects)
        return engine

    asyncio.run(leave_the_engine_open())._host.release()

    async def finish():
        async def is_released():
            return not (await world.inspect()).is_owned

        await until(is_released)
        assert (await world.inspect()).reason == "interrupted"
        return await world.run(child())

    assert asyncio.run(finish()).state == "done"
