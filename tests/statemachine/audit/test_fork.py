import re

import pytest

import jalon
from jalon.statemachine.core.operations import checkpoints


async def seq_of(world, text):
    return next(place.seq for place in await world.checkpoints(all=True) if text in place.text)


def payout(world, timeout=None):
    @jalon.step
    async def do(what: str) -> str:
        world.mark(what)
        return jalon.current().key

    @jalon.workflow
    async def main() -> list[str]:
        first = await do("quote")
        await jalon.approve("pay?", timeout=timeout)
        return [first, await do("pay")]

    return main


async def finished(world, call, **options):
    await world.run(call, **options)
    await world.approve("r1")
    return await world.resume()


@pytest.mark.parametrize("point", ["do done", "r1 opened"])
async def test_a_fork_keeps_the_past_asks_anew_has_new_keys_and_leaves_the_original(world, point):
    original = await finished(world, payout(world, timeout="1h")(), timeout="2h")
    at = await seq_of(world, point)
    world.clock.advance("1d")
    assert [(each.input, each.outcome) for each in await world.fork_effects(at=at)] == [({"what": "pay"}, "done")]
    async with world.engine() as engine:
        fork = await engine.fork("run", at=at)
        assert fork.is_ready
        (request,) = (await engine.resume(fork.id)).requests
        assert world.effects == ["quote", "pay"]
        await engine.approve(fork.id, request.id)
        keys = (await engine.resume(fork.id)).result
        assert (await engine.replay(fork.id)).verdict == "identical"
        await engine.export(fork.id, world.db.parent / "bundle")
    report = (world.db.parent / "bundle/report.md").read_text()
    assert ("Forked" in report, "Crash" in report.replace("Crashes", "")) == (True, False)
    assert (keys[0] == original.result[0], keys[1] == original.result[1]) == (True, False)
    assert world.effects == ["quote", "pay", "pay"]
    assert (await world.inspect()).head == original.head


async def test_a_step_that_a_fork_retries_has_a_new_key(world):
    @jalon.step(effect="idempotent")
    def send() -> None:
        world.mark(jalon.current().key)
        raise ValueError

    @jalon.workflow
    async def main() -> None:
        await send()

    await world.run(main())
    async with world.engine() as engine:
        await engine.resume((await engine.fork("run", at=(await engine.checkpoints("run"))[-1].seq)).id)
    assert len(set(world.effects)) == 2


async def test_a_fork_is_refused_where_it_makes_no_sense(world, monkeypatch):
    monkeypatch.setenv("JALON_AUDIT_KEY", "key")
    await finished(world, payout(world)())
    intent, end = await seq_of(world, "do started"), (await world.checkpoints())[-1].seq
    for at, message in [(intent, f"open intent.*at {intent - 1} or {intent + 1}"), (end, "over"), (0, "no entry 0")]:
        with pytest.raises(jalon.JalonError, match=message):
            await world.fork(at=at)
    with pytest.raises(jalon.InvalidInput, match="already exists"):
        await world.fork(at=1, fork_id="run")
    monkeypatch.delenv("JALON_AUDIT_KEY")
    with pytest.raises(jalon.JournalError, match="keyed"):
        await world.fork(at=1)
    async with world.engine() as engine:
        assert len(await engine.runs(all=True)) == 1


@pytest.mark.chaos
async def test_a_fork_from_any_place_comes_to_the_same_result(world, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SUM_AFTER_BYTES", 0)
    monkeypatch.setattr(checkpoints, "_SUM_AFTER_RATIO", 0)
    rows = [("again", "count", "count"), ("stop", "count", "over")]
    machine = jalon.Machine("m", data=list[int], initial="count", transitions=rows)

    @jalon.step
    async def size(items: list[int]) -> int:
        return len(items)

    @machine.state
    async def count(data):
        _, found = await jalon.race(jalon.approve("never"), size(data))
        return "again" if found < 2 else "stop", [*data, found]

    @jalon.workflow
    async def main() -> list[list[int]]:
        return await jalon.parallel(machine, [[], [7]], max_concurrency=1)

    result = (await world.run(main())).result
    places = [place for place in await world.checkpoints(all=True) if not place.obstacle]
    assert len(places) > 40
    async with world.engine() as engine:
        for place in places:
            fork = await engine.fork("run", at=place.seq)
            assert (await engine.replay(fork.id)).verdict == "identical", place
            assert (await engine.resume(fork.id)).result == result, place
        assert (await engine.verify()).findings == []


async def test_any_entry_shows_the_run_as_it_stood(world):
    await finished(world, payout(world)())
    texts = [re.sub(" in .*| by .*", "", place.text) for place in await world.checkpoints()]
    assert texts == ["created", "do done", "r1 opened (approval)", "r1 answered", "do done", "done"]
    asking = await world.inspect_at(await seq_of(world, "r1 opened"))
    assert (asking.run.state, asking.run.requests[0].subject) == ("waiting", "pay?")
    assert [(step["input"], step["status"]) for step in asking.steps] == [({"what": "quote"}, "done")]
    assert (await world.inspect_at(await seq_of(world, "r1 answered"))).run.requests == []


def test_with_no_terminal_and_no_yes_a_fork_lists_the_effects_and_stops(project):
    project.write("""
        @jalon.workflow
        async def main() -> None:
            await jalon.step(probe.mark)("paid")
    """)
    project.run()
    refused = project.jalon("fork", "run", "--at", 1, code=1)
    assert 'mark({"text": "paid"})' in refused.stderr
    assert (project.count("runs"), project.effects) == (1, ["paid"])
    assert project.json("fork", "run", "--at", 1, "--yes")["state"] == "done"
    assert (project.count("runs"), project.effects) == (2, ["paid", "paid"])


async def test_a_fork_does_not_put_the_key_on_a_plain_runs_entries(world, monkeypatch):
    await finished(world, payout(world)())
    monkeypatch.setenv("JALON_AUDIT_KEY", "a key that the run never had")
    with pytest.raises(jalon.Refused, match="not keyed"):
        await world.fork(at=1)
