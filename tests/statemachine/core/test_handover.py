import jalon
from jalon.journal.format.entries import StopRequested
from jalon.statemachine.testing.script import Player, Script
from jalon.statemachine.testing.simulation import Environment


async def test_a_run_left_in_a_wait_stays_ready_if_its_next_owner_is_drained_at_once():
    @jalon.workflow
    async def main():
        await jalon.sleep("1h")

    with Environment(Player(Script()), None) as environment:
        async with environment.process(lambda point: point.name.startswith("after committing timer_set")) as engine:
            engine._host.near_us = 2**60
            await engine.run(main(), id="run")
        async with environment.process(lambda point: False) as engine:
            engine.drain()
            await engine.resume_all()
        async with environment.process(lambda point: False) as engine:
            await engine.advance()
            assert (await engine.inspect("run")).state == "done"


async def test_an_owner_that_was_replaced_lets_go_and_leaves_the_new_owners_messages(world):
    @jalon.workflow
    async def main(): ...

    def replace_and_release(store):
        replaced = store.claim(store.run("run"))
        store.claim(store.run("run"))
        store.post(store.run("run"), [StopRequested("ada")])
        return store.release(replaced), len(store.inbox("run")), store.run("run").is_owned

    async with world.engine() as engine:
        await engine.start(main(), id="run")
        assert await engine._host.journal.writer.transact(replace_and_release) == ([], 1, True)


async def test_an_interrupted_run_stays_ready_if_its_next_owner_is_drained_at_once(world):
    @jalon.step(effect="none")
    def work():
        world.crash_once("work")

    @jalon.workflow
    async def main():
        await work()

    await world.crash(main())
    async with world.engine() as engine:
        engine.drain()
        await engine.resume_all()
    async with world.engine() as engine:
        assert (await engine.resume_all())["run"].state == "done"
