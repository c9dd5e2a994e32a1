from jalon.statemachine.workers.pacing import Pacer


async def test_the_newest_runs_go_ahead_of_a_long_queue_until_they_have_started(world):
    async def first_listed():
        pacer.next_at = 0
        rows = await engine._host.read(lambda reader: pacer.due(reader, engine._host.now(), ["enrich"], 0))
        return {row.id for row in rows[:8]}

    pacer, newest = Pacer([]), {f"run-{number}" for number in range(42, 50)}
    async with world.engine() as engine:
        for number in range(50):
            await engine.start("enrich", id=f"run-{number}")
        assert await first_listed() == newest
        assert await first_listed() == newest
        await engine.cancel("run-49")
        assert await first_listed() == newest - {"run-49"} | {"run-0"}
