"""What a run tells others: its tags, status, waits and stream; and the signals that it takes only once."""

import asyncio
import sqlite3
import uuid
from contextlib import closing
from datetime import timedelta
from unittest.mock import ANY

import pytest
from formats.restoring import on_both_stores
from support.world import until

import jalon
import jalon.testing


@jalon.step
def pack(item: str) -> None:
    jalon.status(packed=item)


@jalon.workflow
async def order(item: str = "tea") -> int:
    jalon.status(stage="new", item=item)
    await pack(item)
    jalon.status(stage="awaiting payment")
    paid = await jalon.signal("paid", int, timeout="1h")
    await jalon.status(stage="paid")
    await jalon.approve(jalon.current().run_id)
    return paid


@jalon.workflow
async def quick(fails: bool = False) -> None:
    if fails:
        raise ValueError("no")


async def count(engine, kind, id="run"):
    return [event.to_json()["type"] for event in await engine.logs(id)].count(kind)


@on_both_stores
async def test_status_is_merged_and_a_replay_neither_repeats_nor_rewinds_it(world):
    run = await world.run(order())
    assert run.status == {"stage": "awaiting payment", "item": "tea", "packed": "tea"}
    await world.signal("paid", 3)
    await world.resume()
    run = await world.resume()
    assert run.to_json()["status"] == {"stage": "paid", "item": "tea", "packed": "tea"}
    assert run.requests[0].subject == "run"
    async with world.engine() as engine:
        assert await count(engine, "status_set") == 4
        assert (await engine.runs())[0].status == run.status
        assert (await engine.verify()).ok


async def test_a_status_past_its_limit_fails_the_run_even_if_the_error_is_caught(world):
    @jalon.workflow
    async def wordy() -> None:
        jalon.status(one="x" * 3000)
        try:
            jalon.status(two="x" * 3000)
        except jalon.InvalidInput:
            await pack("anyway")

    run = await world.run(wordy())
    assert "status of 6,019 bytes is past the limit of 4 KiB" in run.error and list(run.status) == ["one"]


async def test_a_workflow_has_only_its_runs_id(world):
    @jalon.workflow
    async def nosy() -> None:
        jalon.current().resources  # noqa: B018

    assert "Use `resources` inside a step" in (await world.run(nosy())).error


async def test_waiting_for_lists_signals_timers_retries_and_requests():
    @jalon.step(effect="none", retries=jalon.Retry(1, wait="3h"))
    async def flaky() -> None:
        raise OSError

    @jalon.workflow
    async def patient() -> None:
        await jalon.gather(jalon.signal("go", timeout="1h"), jalon.sleep("2h"), flaky(), jalon.approve("it"))

    async with jalon.testing.Engine() as engine:
        run, hour = await engine.run(patient(), id="run"), timedelta(hours=1)
        assert run.waiting_for == [
            {"kind": "signal", "name": "go", "until": engine.now + hour},
            {"kind": "timer", "name": "sleep", "until": engine.now + 2 * hour},
            {"kind": "timer", "name": "flaky", "until": engine.now + 3 * hour, "why": ANY},
            {"kind": "request", "name": "r1", "until": None},
        ]
        assert "OSError" in run.waiting_for[2]["why"]
        assert run.to_json()["waitingFor"][0]["until"] == "2030-01-01T01:00:00+00:00"
        await engine.signal("run", "go")
        assert [wait["kind"] for wait in (await engine.inspect("run")).waiting_for] == ["timer", "timer", "request"]
        assert (await engine.cancel("run")).waiting_for == []


@on_both_stores
async def test_a_second_signal_with_a_key_is_dropped_in_the_inbox_the_journal_and_after_the_end(world):
    gate = asyncio.Event()

    @jalon.step
    async def busy() -> None:
        world.mark("busy")
        await gate.wait()

    @jalon.workflow
    async def payments() -> list[int]:
        await busy()
        return [await jalon.signal("paid", int), await jalon.signal("paid", int)]

    running = asyncio.create_task(world.run(payments()))
    await until(lambda: world.effects)
    sent = await asyncio.gather(*(world.signal("paid", 1, key="evt_1") for _ in range(4)))
    assert sorted(sent) == [False, False, False, True]
    gate.set()
    assert (await running).state == "waiting"
    assert not await world.signal("paid", "no number", key="evt_1")
    assert await world.signal("paid", 2, key=2)
    assert (await world.resume()).result == [1, 2]
    assert not await world.signal("paid", 2, key="2")
    with pytest.raises(jalon.Refused, match="is over"):
        await world.signal("paid", 3, key="evt_3")
    with pytest.raises(jalon.InvalidInput, match="1 to 256 characters"):
        await world.signal("paid", 3, key="")
    assert (await world.verify()).ok


@on_both_stores
async def test_runs_are_listed_by_tag_state_and_workflow_a_page_at_a_time(world):
    async def ids(**wanted):
        return "".join(run.id for run in await engine.runs(**wanted))

    async with world.engine() as engine:
        await engine.run(quick(), id="a", tags={"customer": "c1", "shop": "Zürich"})
        await engine.run(quick(True), id="b", tags={"customer": "c2", "shop": "Zürich"})
        await engine.run(order(), id="c", tags={"customer": "c1", "shop": "100%_'"})
        await engine.start(order(), id="d", tags={"customer": 1})
        assert await ids() == "dc"
        assert await ids(tags={"customer": "c1"}) == "ca"
        assert await ids(tags={"customer": "c1"}, all=False) == "c"
        assert await ids(tags={"customer": "1"}) == "d"
        assert await ids(tags={"shop": "Zürich", "customer": "c1"}) == "a"
        assert await ids(tags={"shop": "100%_'"}, state="waiting", workflow="order") == "c"
        assert await ids(state="error") == "b"
        assert await ids(workflow="quick") == "ba"
        assert await ids(tags={"shop": "Zürich"}, limit=1) == "b"
        assert await ids(tags={"shop": "Zürich"}, before="b") == "a"
        assert await ids(all=True, before="d", limit=2) == "cb"
        assert (await engine.inspect("a")).tags == (await engine.runs(all=True))[-1].tags
        with pytest.raises(jalon.UnknownRun):
            await ids(before="z")
        with pytest.raises(jalon.InvalidInput, match="state is one of"):
            await ids(state="failed")


@pytest.mark.parametrize(
    ("tags", "says"),
    [
        ({f"t{n}": "x" for n in range(33)}, "33 tags are past the limit of 32"),
        ({"x" * 65: "v"}, "can't be a tag's name. The limit is one line of 1 to 64"),
        ({"a=b": "v"}, "no `=`"),
        ({"customer": "x" * 257}, "The tag customer .* 1 to 256"),
        ({"customer": None}, "The tag customer can't have the value None"),
        ({"customer": "a\0b"}, "The tag customer"),
        (["customer"], "tags is a dict"),
    ],
)
async def test_tags_past_their_limits_are_refused_and_nothing_is_recorded(world, tags, says):
    async with world.engine() as engine:
        with pytest.raises(jalon.InvalidInput, match=says):
            await engine.start("order", tags=tags)
        assert await engine.runs() == []


@jalon.step(effect="none", retries=jalon.Retry(1, wait=0))
def talk(words: int, fails: bool = False) -> None:
    for number in range(words):
        jalon.current().emit(number)
    if fails and jalon.current().attempt == 1:
        raise OSError


@jalon.workflow
async def talker(words: int, fails: bool = False, waits: bool = False) -> None:
    await talk(words, fails)
    if waits:
        await jalon.signal("go")
        await talk(1)


async def read(engine, id="run", after=0):
    return [chunk async for chunk in engine.stream(id, after)]


@on_both_stores
async def test_a_stream_follows_a_run_from_its_start_until_it_parks_and_a_reader_can_reconnect(world):
    async with world.engine() as reader:
        await reader.start(talker(2, fails=True, waits=True), id="run")
        reading = asyncio.create_task(read(reader))
        await world.resume()
        assert await reading == [
            {"offset": offset, "path": "/", "step": "talk", "attempt": attempt, "value": value}
            for offset, (attempt, value) in enumerate([(1, 0), (1, 1), (2, 0), (2, 1)], 1)
        ]
        await reader.signal("run", "go")
        reading = asyncio.create_task(read(reader, after=3))
        await world.resume()
        assert [chunk["offset"] for chunk in await reading] == [4, 5]
        with pytest.raises(jalon.UnknownRun):
            await read(reader, "other")


async def test_chunks_are_read_while_the_step_runs_and_a_reader_that_stalls_holds_nothing_up(world):
    gate = asyncio.Event()

    @jalon.step(effect="none")
    async def slow() -> None:
        jalon.current().emit({"token": "a"})
        await gate.wait()
        for _ in range(1000):
            jalon.current().emit("b")

    @jalon.workflow
    async def main() -> None:
        await slow()

    async with world.engine(serve=[main]) as engine:
        await engine.start(main(), id="run")
        stream = engine.stream("run")
        assert (await anext(stream))["value"] == {"token": "a"}
        gate.set()
        await engine.result("run")
        assert [chunk["offset"] async for chunk in stream] == list(range(2, 1002))


async def test_chunks_add_nothing_to_the_chain_and_are_all_there_when_the_run_ends(world):
    async with world.engine() as engine:
        await engine.run(talker(0), id="silent")
        await engine.run(talker(10_000), id="run")
        assert [chunk["value"] for chunk in await read(engine)] == list(range(10_000))
        assert len(await engine.logs("run")) == len(await engine.logs("silent"))


@on_both_stores
async def test_chunks_are_dropped_a_day_after_their_run_ends_and_no_sooner(world, monkeypatch):
    monkeypatch.setattr("jalon.journal.queries.chunks._DROPPED_AT_ONCE", 2)
    async with world.engine() as engine:
        await engine.run(talker(5), id="old")
        await engine.run(talker(5, waits=True), id="parked")
        world.clock.advance("2h")
        await engine.run(talker(5), id="recent")
        world.clock.advance("23h")

    async def is_dropped():
        return not await read(engine, "old")

    async with world.engine(serve=[quick]) as engine:
        await until(is_dropped)
        assert [len(await read(engine, id)) for id in ("parked", "recent")] == [5, 5]


@pytest.mark.parametrize(
    ("chunks", "says"),
    [
        (["x" * 70_000], "A chunk of 70,002 bytes is past the limit of 64 KiB"),
        ([object()], "A chunk can't be stored"),
        ([uuid.uuid4()] * 4, "past the limit of 3 chunks"),
    ],
)
async def test_chunks_past_their_limits_are_refused(world, monkeypatch, chunks, says):
    monkeypatch.setattr("jalon.statemachine.core.runtime.context.MAX_CHUNKS", 3)

    @jalon.step
    async def loud() -> None:
        for chunk in chunks:
            jalon.current().emit(chunk)

    @jalon.workflow
    async def main() -> None:
        await loud()

    assert says in (await world.run(main())).error


async def test_closing_an_engine_ends_the_waits_on_it(world):
    async with world.engine() as engine:
        await engine.start("nobody", id="run")
        waiting = asyncio.create_task(engine.result("run"))
        await until(lambda: engine._follower._waiters)
    with pytest.raises(jalon.JournalError, match="closed"):
        await waiting


@pytest.mark.parametrize("before", [{}, {"stage": "charging"}])
async def test_a_retry_undoes_the_status_that_a_failures_handler_set(world, before):
    @jalon.step
    async def flaky() -> None:
        world.mark("tried")
        if len(world.effects) == 1:
            raise ValueError("down")

    @jalon.workflow
    async def inner() -> None:
        await flaky()

    @jalon.workflow
    async def outer() -> None:
        jalon.status(**before)
        try:
            await inner()
        except jalon.StepFailed:
            jalon.status(stage="failed", why="down")
            raise

    assert (await world.run(outer())).status["stage"] == "failed"
    async with world.engine() as engine:
        engine._host._closures["run"] = outer
        assert (await engine.resume("run")).state == "done"
        assert [run.status for run in await engine.runs(all=True)] == [before] and (await engine.verify()).ok


async def test_an_argument_of_the_wrong_type_is_refused_and_fails_no_other_call(world):
    async with world.engine() as engine:
        calls = [
            *(method(5) for method in (engine.result, engine.inspect, engine.stop, engine.cancel, engine.find)),
            anext(engine.stream(5)),
            engine.signal(5, "go"),
            engine.approve(5, "r1"),
            engine.signal("run", 5),
            engine.runs(before=5),
            engine.prune(ids=[5]),
            engine.start("order", limits={"max_steps": 1}),
        ]
        started, *errors = await asyncio.gather(engine.start("order", id="run"), *calls, return_exceptions=True)
    assert started.id == "run" and {type(error) for error in errors} == {jalon.InvalidInput}


async def test_erasing_leaves_none_of_the_copies_that_sqlite_made_as_its_pages_filled(world):
    @jalon.workflow
    async def noted(secret: str) -> str:
        jalon.status(secret=secret)
        return secret

    async with world.engine() as engine:
        # As SQLite is built by default, though not by Debian.
        engine._host.journal._store.db.execute("PRAGMA secure_delete = OFF")
        kinds = ["kept", "erased", "kept"] * 100
        tags = [{"kind": kind, "secret": f"{uuid.uuid4()} {kind}"} for kind in kinds]
        await asyncio.gather(*(engine.run(noted(each["secret"]), id=str(uuid.uuid4()), tags=each) for each in tags))
        assert len((await engine.prune(tags={"kind": "erased"})).removed) == 100
        stored = b"".join(file.read_bytes() for file in world.db.parent.glob("journal.db*") if file.is_file())
    assert b" kept" in stored and b"erased" not in stored


async def test_a_damaged_run_fails_no_result_that_is_read_with_it(world):
    @jalon.workflow
    async def echo(word: str) -> str:
        return word

    async with world.engine() as engine:
        for id in ("whole", "damaged"):
            await engine.run(echo(id), id=id)
        with closing(sqlite3.connect(world.db, isolation_level=None)) as db:
            db.execute("UPDATE runs SET head = x'00' WHERE id = 'damaged'")
        results = await asyncio.gather(*map(engine.result, ("damaged", "unknown", "whole")), return_exceptions=True)
    assert "is damaged" in str(results[0]) and (type(results[1]), results[2]) == (jalon.UnknownRun, "whole")


async def test_what_a_quick_sync_step_emits_and_spends_comes_before_its_outcome(world, monkeypatch):
    @jalon.step
    def speak() -> None:
        jalon.current().emit("word")
        jalon.current().spend(2)

    @jalon.workflow
    async def main():
        await speak()

    # The event loop waits for the thread, so it has yet to hear of either when the step ends.
    monkeypatch.setattr("jalon.statemachine.core.runtime.threads._BRIEF_SECONDS", 30)
    async with world.engine() as engine:
        run = await engine.run(main())
        assert (run.cost, [chunk["value"] async for chunk in engine.stream(run.id)]) == (2, ["word"])
