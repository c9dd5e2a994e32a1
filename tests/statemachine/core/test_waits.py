import asyncio
from datetime import datetime, timedelta
from uuid import UUID

import msgspec
import pytest
from support.world import until

import jalon
from jalon.journal.format.entries import GroupDecided
from jalon.journal.store import reader


@jalon.workflow
async def listen() -> list[int]:
    await jalon.approve("begin")
    first = await jalon.signal("tick", type=int)
    try:
        return [first, await jalon.signal("tick", type=int, timeout=0)]
    except jalon.Expired:
        return [first]


async def test_a_signal_sent_early_is_kept_and_received_once(world):
    await world.run(listen())
    await world.signal("tick", 1)
    await world.approve("r1")
    assert (await world.resume()).result == [1]


async def test_a_signal_sent_to_a_parked_run_is_received_once(world):
    await world.run(listen())
    await world.approve("r1")
    assert not (await world.resume()).is_ready
    with pytest.raises(jalon.Refused, match="integer"):
        await world.signal("tick", "one")
    await world.signal("tick", 1)
    assert (await world.inspect()).is_ready
    assert (await world.resume()).result == [1]
    with pytest.raises(jalon.Refused, match="is over"):
        await world.signal("tick", 2)


@pytest.mark.parametrize("after_the_wait_began", [False, True])
async def test_a_signal_sent_to_a_live_run_is_received_once(world, after_the_wait_began):
    async def has_begun():
        return any("waits for the signal" in event.text for event in await world.logs())

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(listen(), id="run", wait=True))
        await until(engine.requests)
        await world.approve("r1")
        if after_the_wait_began:
            await until(has_begun)
        await world.signal("tick", 1)
        assert (await running).result == [1]


async def test_an_early_signal_of_the_wrong_type_is_discarded_and_logged(world):
    await world.run(listen())
    for value in ("wrong", 1, 2):
        await world.signal("tick", value)
    await world.approve("r1")
    assert (await world.resume()).result == [1, 2]
    assert sum("discarded" in event.text for event in await world.logs()) == 1


@pytest.mark.parametrize("wait", [jalon.ask, jalon.signal])
async def test_two_time_outs_and_then_a_real_null_replay_the_same(world, wait):
    @jalon.workflow
    async def main() -> list[str | None]:
        seen = []
        for _ in range(3):
            try:
                seen.append(await wait("value", type=str | None, timeout="1h"))
            except jalon.Expired:
                seen.append("expired")
        await jalon.approve(seen)
        return seen

    await world.run(main())
    for _ in range(2):
        world.clock.advance("1h")
        await world.resume()
    await (world.reply("r3", None) if wait is jalon.ask else world.signal("value", None))
    [gate] = (await world.resume()).requests
    if wait is jalon.ask:
        with pytest.raises(jalon.Refused, match="too late"):
            await world.reply("r1", "late")
    await world.approve(gate.id)
    assert (await world.resume()).result == gate.subject == ["expired", "expired", None]


async def test_an_answer_counts_by_when_it_was_given_not_by_when_the_run_resumed(world):
    @jalon.workflow
    async def main() -> list[str]:
        outcomes = await jalon.parallel(lambda name: jalon.approve(name, timeout="1h"), "ab", errors="collect")
        return [type(outcome).__name__ for outcome in outcomes]

    await world.run(main())
    await world.approve("r1")
    world.clock.advance("2h")
    with pytest.raises(jalon.Refused, match="too late"):
        await world.approve("r2")
    assert (await world.resume()).result == ["Approval", "Expired"]


async def test_answering_one_of_two_raced_waits_withdraws_the_other(world):
    @jalon.workflow
    async def main() -> tuple[int, str]:
        winner = await jalon.race(jalon.ask("first?"), jalon.ask("second?"))
        await jalon.signal("end")
        return winner

    await world.run(main())
    await world.reply("r2", "yes")
    assert (await world.resume()).requests == []
    with pytest.raises(jalon.Refused, match="withdrawn"):
        await world.reply("r1", "too")
    await world.signal("end")
    assert (await world.resume()).result == (1, "yes")


@pytest.mark.parametrize(
    ("order", "winner"), [("reply signal sleep", 0), ("signal reply sleep", 1), ("sleep reply signal", 2)]
)
async def test_after_downtime_a_race_goes_to_what_came_first(world, order, winner):
    @jalon.workflow
    async def nested() -> str:
        return await jalon.ask("?")

    @jalon.workflow
    async def main() -> tuple[int, bool]:
        index, _ = await jalon.race(nested(), jalon.signal("go"), jalon.sleep("1h"))
        # A loser takes nothing: its signal is still there.
        return index, index == 1 or await jalon.signal("go")

    await world.run(main())
    for event in order.split():
        if event == "sleep":
            world.clock.advance("2h")
        else:
            await (world.reply("r1", "x") if event == "reply" else world.signal("go", True))
    assert (await world.resume()).result == (winner, True)


async def test_a_race_returns_at_once_and_the_run_waits_for_the_loser_in_flight(world):
    @jalon.step
    async def slow() -> str:
        world.mark("slow began")
        await until(lambda: "after" in world.effects)
        world.mark("slow ended")
        return "slow"

    @jalon.step(effect="none")
    async def quick():
        await until(lambda: world.effects)

    @jalon.step(effect="none")
    async def endless():
        await asyncio.Event().wait()

    @jalon.step
    async def after():
        world.mark("after")

    @jalon.workflow
    async def racing() -> int:
        return (await jalon.race(slow(), quick(), endless()))[0]

    @jalon.workflow
    async def main() -> int:
        index = await racing()
        await after()
        return index

    assert (await world.run(main())).result == 1
    assert world.effects == ["slow began", "after", "slow ended"]


@pytest.mark.parametrize("depth", [1, 2, 3])
async def test_no_doubt_opens_while_a_loser_of_nested_races_is_being_reconciled(world, depth):
    async def has_no_race_left():
        async with world.engine() as engine:
            return sum(isinstance(event.entry, GroupDecided) for event in await engine.logs("run")) == depth

    @jalon.step
    async def pay() -> None:
        await until(has_no_race_left)
        world.crash_once("pay")

    @pay.reconcile
    async def _() -> None:
        world.mark(f"open requests: {len((await world.inspect()).requests)}")

    @jalon.step(effect="none")
    async def after(level: int) -> None:
        await until(lambda: level == 1 or f"won {level - 1}" in world.effects)

    @jalon.step(effect="none")
    async def note(text: str) -> None:
        world.mark(text)

    @jalon.workflow
    async def racing(level: int) -> None:
        await jalon.race(racing(level - 1) if level > 1 else pay(), after(level))
        if level < depth:
            await note(f"won {level}")
            await jalon.sleep("1d")

    await world.crash(racing(depth))
    run = await world.resume()
    assert (run.state, run.requests) == ("done", [])
    assert [effect for effect in world.effects if effect.startswith(("pay", "open"))] == ["pay", "open requests: 0"]


async def test_a_restart_moves_no_deadline_and_no_recorded_value(world):
    @jalon.workflow
    async def main() -> tuple[datetime, datetime, UUID]:
        before, id = await jalon.now(), await jalon.uuid()
        world.mark(f"{before} {id}")
        jalon.log("going to sleep")
        await jalon.sleep(timedelta(hours=1))
        await jalon.sleep(0.01)
        return before, await jalon.now(), id

    await world.run(main())
    world.clock.advance("30m")
    assert (await world.resume()).state == "waiting"
    world.clock.advance("30m")
    before, after, id = (await world.resume()).result
    assert timedelta(hours=1) <= after - before < timedelta(minutes=89)
    assert world.effects == [f"{before} {id}"] * 3
    assert [event.text for event in await world.logs()].count("going to sleep") == 1


async def test_a_signal_that_could_not_be_read_back_is_refused(world):
    @jalon.workflow
    async def main() -> None:
        await jalon.signal("go")

    await world.run(main())
    with pytest.raises(jalon.InvalidInput, match="can't be stored"):
        await world.signal("other", msgspec.Raw(b"1e999"))


def test_a_signal_that_the_run_never_read_is_reported_when_it_ends(project):
    project.write("""
        @jalon.workflow
        async def main() -> int:
            return await jalon.signal("payment", int)
    """)
    project.run(code=3)
    for value in "123":
        project.jalon("signal", "run", "payment", value)
    assert "unreadSignals" not in project.json("workflow", "run")
    warning = "2 signals 'payment' were accepted, and left unread"
    assert warning in project.jalon("resume", "run").stderr
    assert warning in project.jalon("workflow", "run").stdout
    unread = project.resume()["unreadSignals"]
    assert [(signal["name"], signal["value"]) for signal in unread] == [("payment", 2), ("payment", 3)]


@pytest.mark.parametrize("is_live", [True, False])
async def test_each_signal_reads_only_the_entries_since_the_last(world, monkeypatch, is_live):
    @jalon.workflow
    async def main() -> int:
        total = sum([await jalon.signal("part", int) for _ in range(60)])
        return total + len(await jalon.signal("part", str))

    decoded, decode = [], reader.decode_entry
    async with world.engine() as engine:
        await engine.run(main(), id="run")
        running = is_live and asyncio.create_task(engine.resume("run", wait=True))
        monkeypatch.setattr(reader, "decode_entry", lambda body: decoded.append(body) or decode(body))
        for _ in range(60):
            await engine.signal("run", "part", 1)
        assert len(decoded) < 60 * 10

        async def waits_for_text():
            await (asyncio.sleep(0) if is_live else engine.resume("run"))
            return sum("waits for the signal" in event.text for event in await engine.logs("run")) == 61

        await until(waits_for_text)
        with pytest.raises(jalon.Refused, match="doesn't fit the signal"):
            await engine.signal("run", "part", 1)
        await engine.signal("run", "part", "text")
        assert (await (running or engine.resume("run"))).result == 64
