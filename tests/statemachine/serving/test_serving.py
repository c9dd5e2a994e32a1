"""Engines that serve workflows by name, in their own process."""

import asyncio
import dataclasses
import logging
import signal
import sys
import types
import uuid

import pydantic
import pytest
from formats.restoring import on_both_stores
from support.world import Crash, until

import jalon
from jalon.statemachine.core.engine.owner import ClaimOptions


def did(effect):
    jalon.current().resources.mark(effect)


@jalon.step
async def pay(order: str) -> str:
    did(f"pay {order}")
    return f"paid {order}"


@jalon.step
async def undo(order: str) -> None:
    did(f"undo {order}")


@jalon.workflow
async def checkout(order: str) -> str:
    return await pay(order)


@jalon.workflow
async def gated(order: str) -> str:
    try:
        await jalon.signal("go")
    except jalon.Cancelled:
        await undo(order)
        raise
    return await pay(order)


def versioned(version):
    @jalon.workflow(name="priced", version=version)
    async def priced() -> str:
        await jalon.signal("go")
        return f"version {version}"

    return priced


def serving(world, *workflows, **options):
    return world.engine(resources=world, serve=workflows, **options)


async def parked(engine, id):
    async def is_parked():
        run = await engine.inspect(id)
        return run.state == "waiting" and not (run.is_owned or run.is_ready)

    await until(is_parked)


@on_both_stores
async def test_a_run_started_by_name_waits_visibly_until_an_engine_serves_it(world):
    async with world.engine() as outsider:
        await outsider.start("checkout", {"order": "A1"}, id="run")
        [listed] = await outsider.runs()
        assert (listed.state, listed.label) == ("pending", "waiting for a process that serves checkout")
        assert await outsider.resume_all() == {}
        assert (await outsider.resume("run")).label == listed.label
        with pytest.raises(TimeoutError, match="serves checkout"):
            await outsider.result("run", timeout=0.01)
        async with serving(world, checkout):
            assert await outsider.result("run") == "paid A1"
        assert (await outsider.verify()).ok
    assert world.effects == ["pay A1"]


@on_both_stores
async def test_two_engines_share_the_runs_and_run_each_once(world):
    async with serving(world, checkout, concurrency=3) as one, serving(world, checkout, concurrency=3) as other:
        await asyncio.gather(*((one, other)[n % 2].start(checkout(str(n)), id=f"o{n}") for n in range(40)))
        assert [await one.result(f"o{n}") for n in range(40)] == [f"paid {n}" for n in range(40)]
    assert sorted(world.effects) == sorted(f"pay {n}" for n in range(40))


@on_both_stores
async def test_a_start_and_a_signal_wake_the_server_without_its_polling(world, monkeypatch):
    monkeypatch.setattr("jalon.statemachine.workers.serving.POLL_SECONDS", 3600)
    async with serving(world, gated) as server, world.engine() as outsider:
        for id in ("first", "second", "third"):
            await outsider.start("gated", {"order": id}, id=id)
            await parked(server, id)
            await outsider.signal(id, "go")
            assert await outsider.result(id, timeout=30) == f"paid {id}"


async def test_it_keeps_to_its_concurrency_and_a_sleeper_gives_way_to_a_ready_run(world):
    running, most, gate = set(), [], asyncio.Event()

    @jalon.step
    async def hold(number: int) -> None:
        running.add(number)
        most.append(len(running))
        await gate.wait()
        running.discard(number)

    @jalon.workflow
    async def napper(number: int) -> None:
        await hold(number)
        await jalon.sleep(50)

    async with serving(world, napper, concurrency=2) as engine:
        for number in range(5):
            await engine.start(napper(number), id=f"n{number}")
        await until(lambda: len(running) == 2)
        gate.set()
        await until(lambda: len(most) == 5)
        await until(lambda: has_all_waiting(engine))
        world.clock.advance(60)
        assert [await engine.result(f"n{number}") for number in range(5)] == [None] * 5
    assert max(most) == 2


async def has_all_waiting(engine):
    return all(run.state == "waiting" for run in await engine.runs())


async def test_one_workflows_backlog_does_not_hide_anothers_runs(world):
    async with world.engine() as engine:
        await asyncio.gather(*(engine.start("checkout", {"order": str(n)}) for n in range(300)))
        await engine.start("gated", {"order": "late"}, id="late")
        await engine.signal("late", "go")
    async with serving(world, checkout, gated, concurrency=4) as engine:
        await engine.result("late")
    assert world.effects.index("pay late") < 20


async def test_leaving_the_block_lets_the_running_step_end_and_starts_no_other(world):
    gate = asyncio.Event()

    @jalon.step
    async def slow() -> None:
        did("began")
        await gate.wait()
        did("ended")

    @jalon.workflow
    async def two() -> str:
        await slow()
        return await pay("next")

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    async with serving(world, two) as engine:
        await engine.start(two(), id="run")
        await until(lambda: world.effects)
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
        asyncio.get_running_loop().call_later(0.05, gate.set)
    assert world.effects == ["began", "ended"]
    async with serving(world, two) as engine:
        assert await engine.result("run") == "paid next"


@on_both_stores
async def test_it_takes_up_an_interrupted_run_that_was_started_by_its_path_and_then_keeps_it(world):
    @jalon.step(effect="idempotent")
    async def fragile() -> None:
        world.crash_once("fragile")

    @jalon.workflow
    async def older() -> str:
        await fragile()
        return await gated("old")

    await world.crash(older())
    async with serving(world, older) as engine:
        await parked(engine, "run")
    await world.signal("go")
    async with world.engine() as outsider:
        assert await outsider.resumable() == []
        assert (await outsider.inspect("run")).label == "waiting for a process that serves older"
        async with serving(world, older):
            assert await outsider.result("run") == "paid old"
        assert (await outsider.verify()).ok


async def test_it_leaves_alone_what_it_does_not_serve(world):
    async with serving(world, gated) as engine:
        await engine.start(checkout("plain"), id="plain")
        await engine.start("unknown", id="unknown")
        await engine.schedules.add("other", checkout("timed"), "every 1h")
        await engine.start(gated("ours"), id="ours")
        await parked(engine, "ours")
        assert [(await engine.inspect(id)).state for id in ("plain", "unknown")] == ["pending", "pending"]
        assert (await engine.inspect((await engine.schedules.show("other"))["id"])).state == "pending"


@on_both_stores
async def test_it_fires_the_schedules_of_what_it_serves(world):
    async with serving(world, checkout) as engine:
        added = await engine.schedules.add("hourly", checkout("timed"), "every 1h")
        assert (added["kind"], added["target"]) == ("python", "checkout")
        await parked(engine, added["id"])
        world.clock.advance("61m")
        [run] = await until(lambda: engine.schedules.runs("hourly"))
        assert await engine.result(run["id"]) == "paid timed"


async def test_a_batch_of_a_served_workflow_is_served_too(world, tmp_path):
    (rows := tmp_path / "rows.csv").write_text("order\nA\nB\n")
    async with serving(world, gated) as engine:
        first = await engine.batch(gated, rows, tags={"job": "7"})
        assert first.counts["waiting"] == 2
    async with world.engine() as outsider:
        for row in await outsider.runs(tags={"job": "7"}, workflow="gated"):
            await outsider.signal(row.id, "go")
        assert await outsider.resumable() == []
        async with serving(world, gated):
            assert (await outsider.result(first.id))["done"] == 2
    assert sorted(world.effects) == ["pay A", "pay B"]


async def test_a_run_that_a_served_run_starts_is_served(world):
    @jalon.workflow
    async def parent() -> str:
        return await jalon.start(gated("child"), id="child", tags={"customer": "c1"})

    async with serving(world, parent, gated) as engine:
        assert (await engine.run(parent())).result == "child"
        await parked(engine, "child")
    async with world.engine() as outsider:
        await outsider.signal("child", "go")
        [child] = await outsider.runs(tags={"customer": "c1"})
        assert child.label == "waiting for a process that serves gated"


@on_both_stores
@pytest.mark.parametrize("is_stopped", [False, True])
async def test_an_outsider_leaves_the_clean_up_of_a_cancelled_run_to_its_server(world, is_stopped):
    async with serving(world, gated) as engine:
        await engine.run(gated("A1"), id="run")
    if is_stopped:
        await world.stop()
    assert (await world.cancel()).label == "waiting for a process that serves gated"
    async with serving(world, gated) as engine:
        with pytest.raises(jalon.Refused, match="cancelled"):
            await engine.result("run")
    assert world.effects == ["undo A1"]


@on_both_stores
async def test_an_outsiders_resume_lifts_a_stop_a_failure_and_a_limit_for_the_server(world):
    @jalon.step
    async def flaky() -> None:
        did("flaky")
        if world.effects.count("flaky") == 1:
            raise ValueError("down")

    @jalon.workflow
    async def unlucky() -> str:
        await flaky()
        return await pay("A1")

    async with world.engine() as outsider:
        await outsider.start("unlucky", id="run", limits=jalon.Limits(max_steps=1))
        await outsider.stop("run")
        async with serving(world, unlucky):
            for says in ("stopped", "down", "max_steps"):
                with pytest.raises(jalon.Refused, match=says):
                    await outsider.result("run")
                await until(lambda: is_released(outsider))
                await outsider.resume("run", limits=jalon.Limits(max_steps=2) if says == "max_steps" else None)
            assert await outsider.result("run") == "paid A1"
        assert (await outsider.verify()).ok
    assert world.effects == ["flaky", "flaky", "pay A1"]


async def is_released(engine):
    return not (await engine.inspect("run")).is_owned


async def test_an_outsiders_resume_is_refused_after_a_compensation(world):
    @jalon.step
    async def broken() -> None:
        raise ValueError("down")

    @jalon.workflow
    async def saga() -> None:
        try:
            await broken()
        finally:
            await undo("A1")

    async with serving(world, saga) as engine:
        await engine.run(saga(), id="run")
    with pytest.raises(jalon.Refused, match="undo ran after the failure"):
        await world.resume()


@on_both_stores
async def test_a_run_stays_on_the_version_that_it_began_on(world):
    nine, ten = versioned("9"), versioned("10")
    async with world.engine() as client:
        await client.start("priced", id="before any")
        async with serving(world, nine):
            await parked(client, "before any")
        await client.start("priced", id="while 9 was the last")
        async with serving(world, ten):
            await client.start("priced", id="new")
            await client.start("priced", id="asked", version="9")
            for run in await client.runs():
                await client.signal(run.id, "go")
            assert await client.result("new") == "version 10"
        assert {run.label for run in await client.runs()} == {"waiting for a process that serves priced version 9"}
        async with serving(world, ten, nine):
            for id in ("before any", "while 9 was the last", "asked"):
                assert await client.result(id) == "version 9"
            assert (await client.start("priced")).version == "10"
        async with serving(world, nine):
            assert (await client.start("priced")).version == "9"
        assert (await client.verify()).ok


async def test_a_run_with_no_version_takes_todays_code(world):
    async with serving(world, plain := versioned(None)) as engine:
        await engine.run(plain(), id="run")
    async with serving(world, versioned("1"), versioned("2")) as engine:
        await engine.signal("run", "go")
        assert await engine.result("run") == "version 2"


async def test_a_run_that_is_not_served_is_pinned_too(world):
    await world.run(versioned("1")())
    with pytest.raises(jalon.InvalidInput, match="began on version 1 of priced, and the code has version 2"):
        await world.run(versioned("2")())


class Line(pydantic.BaseModel):
    item: str
    token: pydantic.SecretStr = pydantic.SecretStr("")
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


@jalon.workflow
async def typed(line: Line, count: int = 1) -> Line:
    await pay(f"{line.id} {line.token.get_secret_value()} {count}")
    await jalon.signal("go")
    return line


@pytest.mark.parametrize("line", [{"item": "tea", "token": "s3"}, Line(item="tea", token="s3")])
async def test_input_by_name_is_read_once_by_its_types_so_a_replay_sees_the_same_defaults(world, line):
    async with serving(world, typed) as engine:
        await engine.start("typed", {"line": line, "count": "2"}, id="run")
        await parked(engine, "run")
        await engine.signal("run", "go")
        result = await engine.result("run")
        assert (await engine.replay("run")).verdict == "identical"
    assert world.effects == [f"pay {result.id} s3 2"]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({}, "needs the argument `line`"),
        ({"line": {"item": "tea"}, "cuont": 2}, "no argument `cuont`"),
        ({"line": {"item": "tea"}, "count": "many"}, "`count` of typed doesn't fit"),
    ],
)
async def test_input_that_does_not_fit_fails_the_run_and_says_why(world, given, says):
    async with serving(world, typed) as engine:
        await engine.start("typed", given, id="run")
        with pytest.raises(jalon.Refused, match=says):
            await engine.result("run")
        assert (await engine.inspect("run")).reason == "failed" and (await engine.verify()).ok


async def test_a_known_id_gives_that_run_whether_it_was_started_by_name_or_by_a_call(world):
    async with serving(world, checkout) as engine:
        await engine.start("checkout", {"order": "A1"}, id="run")
        await engine.start(checkout("A1"), id="run")
        await engine.start("checkout", {"order": "A1"}, id="run")
        for other in ([checkout("B2")], ["checkout", {"order": "B2"}]):
            with pytest.raises(jalon.InvalidInput, match="other input"):
                await engine.start(*other, id="run")
        await engine.result("run")
    assert world.effects == ["pay A1"]


@dataclasses.dataclass
class Tally:
    count: int = 0


counter = jalon.Machine(
    "counter", data=Tally, initial="adding", transitions=[("again", "adding", "adding"), ("end", "adding", "over")]
)


@counter.state
async def adding(data: Tally) -> tuple[str, Tally]:
    jalon.log("." * 20_000)
    if data.count == 0:
        jalon.status(began=True)
    if data.count == 2:
        await jalon.signal("go")
    return "again" if data.count < 2 else "end", Tally(data.count + 1)


async def test_a_module_is_served_with_its_machines_and_a_summary_keeps_what_serving_needs(world):
    async with serving(world, sys.modules[__name__]) as engine:
        await engine.start("counter", {"data": {}}, id="run")
        await parked(engine, "run")
        assert "history_summed" in {event.to_json()["type"] for event in await engine.logs("run")}
    await world.signal("go")
    run = await world.inspect()
    assert (run.label, run.status) == ("waiting for a process that serves counter", {"began": True})
    async with serving(world, counter) as engine:
        assert await engine.result("run") == Tally(3)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"serve": [versioned("1"), versioned("1")]}, "Two workflows to serve are named priced"),
        ({"serve": [pay]}, "list of workflows, machines and modules"),
        ({"serve": "orders"}, "list of workflows, machines and modules"),
        ({"serve": [types.ModuleType("empty")]}, "empty has no workflow"),
        ({"serve": [checkout], "concurrency": 0}, "whole number from 1"),
        ({"concurrency": 4}, "Give it with serve"),
        ({"on_event": "print"}, "on_event is a function"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(options, says):
    with pytest.raises(jalon.InvalidInput, match=says):
        jalon.Engine(**options)


async def test_a_run_that_keeps_breaking_its_owner_is_logged_and_holds_up_no_other(world, caplog):
    @jalon.step(effect="none")
    async def die() -> None:
        raise Crash

    @jalon.workflow
    async def doomed() -> None:
        await die()

    async with serving(world, doomed, checkout, concurrency=1) as engine:
        await engine.start(doomed(), id="doomed")
        await engine.start(checkout("A1"), id="run")
        assert await engine.result("run") == "paid A1"
    assert "Run doomed was left as it is, to be tried again in 2 s" in caplog.text


async def test_work_warns_that_resources_will_not_be_used(world, caplog):
    async with world.engine(resources=world) as engine:
        engine.drain()
        await engine.work()
    [record] = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "resources won't be used" in record.message and "serve=" in record.message


async def test_runs_that_a_run_starts_keep_to_the_concurrency_and_an_unserved_one_is_warned_of(world, caplog):
    running, most = set(), []

    @jalon.step
    async def work(number: int) -> None:
        running.add(number)
        await asyncio.sleep(0.02)
        most.append(len(running))
        running.discard(number)

    @jalon.workflow
    async def child(number: int) -> None:
        await work(number)

    @jalon.workflow
    async def parent() -> list[str]:
        await jalon.start(gated("unserved"))
        return await jalon.gather(*(jalon.start(child(number)) for number in range(6)))

    async with serving(world, parent, child, concurrency=2) as engine:
        for id in (await engine.run(parent())).result:
            await engine.result(id)
    assert (len(most), max(most)) == (6, 2)
    assert caplog.text.count("is of gated, which this engine doesn't serve") == 1


@pytest.mark.parametrize("store", ["postgres"])
@pytest.mark.chaos
async def test_in_an_outage_a_result_keeps_to_its_time_out_and_an_idle_server_closes(world, server):
    try:
        async with asyncio.timeout(30), serving(world, checkout) as engine:
            await engine.run(checkout("A1"), id="run")
            server.crash()
            with pytest.raises(TimeoutError, match="can't be reached"):
                await engine.result("run", timeout=0.1)
    finally:
        server.start()


async def test_a_busy_server_empties_before_it_tries_a_run_that_has_died_often(world, monkeypatch):
    monkeypatch.setattr("jalon.statemachine.core.state.decisions.MAX_LONE_DEATHS", 10)
    may_die, may_end = asyncio.Event(), asyncio.Event()

    @jalon.step(effect="none")
    async def fragile() -> None:
        world.mark(attempt := f"attempt {jalon.current().attempt}")
        if attempt == "attempt 3":
            await may_die.wait()
        if attempt != "attempt 4":
            raise Crash

    @jalon.step
    async def slow() -> None:
        world.mark("began")
        await may_end.wait()
        world.mark("ended")

    @jalon.workflow
    async def suspect() -> None:
        await fragile()

    @jalon.workflow
    async def other() -> None:
        await slow()

    for _ in range(2):
        await world.crash(suspect())
    third = asyncio.create_task(world.crash(suspect()))
    await until(lambda: "attempt 3" in world.effects)
    async with serving(world, suspect, other) as engine:
        await engine.start(other())
        await until(lambda: "began" in world.effects)
        may_die.set()
        await third
        [submission] = engine._host.running.values()
        # The server has seen the suspect once it has told the other run to give up its slot at any wait.
        await until(lambda: submission.owner._parks_at_any_wait or "attempt 4" in world.effects)
        may_end.set()
        await engine.result("run")
    assert world.effects[-2:] == ["ended", "attempt 4"]


async def test_a_run_is_not_claimed_by_a_row_from_before_its_last_owner(world):
    await world.run(gated("A1"))
    async with world.engine() as engine:
        with pytest.raises(jalon.Refused, match="since it was found to be ready"):
            await engine._host.submit("run", ClaimOptions("recover", epoch=0)).outcome
