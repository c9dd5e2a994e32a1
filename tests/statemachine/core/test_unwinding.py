import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

import pytest
from support.world import until

import jalon


@pytest.fixture
def no_grace(monkeypatch):
    monkeypatch.setattr("jalon.statemachine.core.runtime.scope.GRACE_SECONDS", 0)


async def outlast_the_grace():
    for _ in range(5):
        await asyncio.sleep(0)


async def in_finally_blocks(wait, close, release, depth=30):
    try:
        await (in_finally_blocks(wait, close, release, depth - 1) if depth > 1 else wait())
    finally:
        await close()
        await release()


async def resource(close, release):
    try:
        yield
    finally:
        await close()
        await release()


async def in_context_managers(wait, close, release):
    async with AsyncExitStack() as stack:
        for _ in range(30):
            await stack.enter_async_context(asynccontextmanager(resource)(close, release))
        await wait()


async def in_generators(wait, close, release):
    async with AsyncExitStack() as stack:
        for _ in range(30):
            await anext(await stack.enter_async_context(aclosing(resource(close, release))))
        await wait()


async def in_callbacks_after_no_error(wait, close, release):
    async with AsyncExitStack() as stack:
        for _ in range(30):
            stack.push_async_callback(release)
            stack.push_async_callback(close)
        stack.push_async_callback(wait)


CLEAN_UPS = [in_finally_blocks, in_context_managers, in_generators, in_callbacks_after_no_error]


@pytest.mark.parametrize("clean_up", CLEAN_UPS)
async def test_parking_waits_for_slow_clean_up_that_has_many_steps(world, no_grace, clean_up):
    closed = []

    async def close():
        await outlast_the_grace()
        closed.append(1)

    @jalon.step
    async def release() -> None:
        world.mark("released")

    @jalon.workflow
    async def main() -> None:
        await clean_up(lambda: jalon.approve("x"), close, release)

    assert (await world.run(main())).state == "waiting"
    assert (len(closed), len(world.effects)) == (30, 0)
    await world.approve("r1")
    assert (await world.resume()).state == "done"
    assert len(world.effects) == 30


@pytest.mark.parametrize("clean_up", CLEAN_UPS)
async def test_a_stop_cancels_stuck_clean_up_and_the_rest_of_it_still_runs(world, no_grace, clean_up):
    lock, closing = asyncio.Lock(), []

    async def close():
        closing.append(1)
        if len(closing) == 3:
            await asyncio.Event().wait()

    @jalon.step(effect="none")
    async def work() -> None:
        world.mark("working")
        await asyncio.Event().wait()

    @jalon.workflow
    async def main() -> None:
        async with lock:
            await clean_up(work, close, jalon.now)

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    await world.stop()
    await until(lambda: len(closing) >= 3 or running.done())
    assert (await running).reason == "stopped"
    assert len(closing) == 30 and not lock.locked()


def test_a_workflow_that_swallows_every_unwind_fails_instead_of_hanging(project):
    project.write("""
        @jalon.workflow
        async def main():
            while True:
                try:
                    return await jalon.approve("x")
                except BaseException:
                    continue
    """)
    assert "except Exception" in project.run(code=1)["error"]


@pytest.mark.parametrize(
    ("body", "state"),
    [
        ("insist(lambda call: call)", "error"),
        ("jalon.gather(child(), child())", "error"),
        ("jalon.embed(insist(lambda call: jalon.keyed('k', call)))", "waiting"),
        ("insist(lambda call: call, pause=0.05)", "error"),
        ("jalon.embed(insist(lambda call: jalon.keyed('k', call), pause=0.05))", "waiting"),
    ],
)
def test_code_that_swallows_everything_lets_its_script_end_and_is_never_collected(project, body, state):
    project.write(f"""
        import gc
        from jalon.statemachine.core.engine import event_loop
        from jalon.statemachine.core.operations import embedded_code
        from jalon.statemachine.core.runtime import scope

        scope.GRACE_SECONDS = embedded_code.GRACE_SECONDS = event_loop._CANCELLATION_SECONDS = 0.01

        async def insist(keyed, pause=0, leave=os._exit):
            while True:
                try:
                    if pause:
                        await asyncio.sleep(pause)
                    return await keyed(jalon.approve("x"))
                except GeneratorExit:
                    # A bare `except:` would go on for ever, in the collector's thread.
                    leave(7)
                except BaseException:
                    continue

        @jalon.workflow
        async def child():
            await insist(lambda call: call)

        @jalon.workflow
        async def main():
            await {body}

        if __name__ == "__main__":
            print(jalon.run(main(), id="run").state)
            gc.collect()
    """)
    assert project.python("flow.py").stdout == f"{state}\n"
    assert project.json("workflow", "run")["state"] == state


async def test_a_run_that_swallows_every_unwind_is_released_and_goes_on_in_the_same_engine_once_mended(world):
    caught, paid = [BaseException], []
    is_paying, has_given_up = asyncio.Event(), asyncio.Event()

    @jalon.step
    async def pay() -> None:
        is_paying.set()
        await has_given_up.wait()
        paid.append(1)

    @jalon.step(effect="none")
    async def win() -> None:
        await is_paying.wait()

    @jalon.workflow
    async def insist() -> None:
        for tries in itertools.count():
            if tries > 100:
                # The loop gets no turn, and so the payment can't end, until Jalon has given up on this code.
                has_given_up.set()
            with suppress(*caught):
                await jalon.approve("x")

    @jalon.workflow
    async def main() -> int:
        return (await jalon.race(insist(), win(), pay()))[0]

    async with jalon.Engine(world.db) as engine:
        run = await engine.run(main(), id="run")
        assert "except Exception" in run.error and not run.is_owned
        caught[:] = [Exception]
        assert (await engine.resume("run")).result == 1
    assert paid == [1]


async def test_a_loop_that_swallows_unwinds_and_pauses_between_tries_still_parks(world, monkeypatch):
    monkeypatch.setattr("jalon.statemachine.core.runtime.scope.GRACE_SECONDS", 0.01)

    @jalon.workflow
    async def main() -> None:
        for tries in itertools.count():
            try:
                await jalon.approve("x")
                return
            except BaseException:
                await asyncio.sleep(3600 * tries)

    assert (await world.run(main())).state == "waiting"
    await world.approve("r1")
    assert (await world.resume()).state == "done"
