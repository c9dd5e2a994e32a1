import asyncio
import dataclasses
import gc
import sqlite3
import sys
from contextlib import closing

import pytest
from msgspec.structs import asdict
from support.project import KILLED
from support.world import until

import jalon
from jalon.journal.format import entries as e
from jalon.journal.store import reader
from jalon.statemachine.core.operations import checkpoints
from jalon.statemachine.core.operations.step import Step
from jalon.statemachine.core.state import compaction
from jalon.statemachine.core.state.history import fold

ORDER = [("submit", "draft", "review"), ("revise", "review", "draft"), ("accept", "review", "shipped")]


@pytest.fixture
def _sums_up_always(monkeypatch):
    """Whatever a test shows to carry over has then been through a summary."""
    monkeypatch.setattr(checkpoints, "_SUM_AFTER_BYTES", 0)
    monkeypatch.setattr(checkpoints, "_SUM_AFTER_RATIO", 0)


through_summaries = pytest.mark.usefixtures("_sums_up_always")


def looping(turn, *, data=int, **options):
    """A machine with one state, which `turn` stays in by "again" and leaves by "stop"."""
    rows = [("again", "turning", "turning"), ("stop", "turning", "over")]
    machine = jalon.Machine("loop", data=data, initial="turning", transitions=rows, **options)
    machine.state(name="turning")(turn)
    return machine


def gated_at(last, before=None):
    async def turn(count):
        if count == last:
            await jalon.approve("go on")
            await jalon.signal("go")
            return "stop", count
        if before:
            await before(count)
        return "again", count + 1

    return looping(turn)


@pytest.mark.parametrize(
    ("initial", "rows", "message"),
    [
        ("drat", ORDER, "initial state 'drat'.*draft, review, shipped"),
        ("draft", [*ORDER, ("drop", "reveiw", "dropped")], "Nothing leads from 'draft' to 'reveiw', 'dropped'"),
        ("draft", [*ORDER, ("submit", "draft", "shipped")], "two transitions for 'submit' from 'draft'"),
        ("draft", [("submit", "draft")], r"is \(trigger, source, destination\)"),
        ("draft", [*ORDER, ("drop", "*", "dropped")], "no special meaning"),
        ("draft", [("submit", "draft", None)], "None must be a line of text"),
    ],
)
def test_a_bad_table_is_refused_as_it_is_declared(initial, rows, message):
    with pytest.raises(jalon.InvalidInput, match=message):
        jalon.Machine("order", data=int, initial=initial, transitions=rows)


def test_a_stray_handler_is_refused_as_it_is_declared_and_a_missing_one_before_any_run():
    order = jalon.Machine("order", data=int, initial="draft", transitions=ORDER)

    async def draft(data): ...

    order.state(draft)
    for name, message in [("drat", "no state 'drat'"), ("shipped", "is final"), ("draft", "two functions")]:
        with pytest.raises(jalon.InvalidInput, match=message):
            order.state(name=name)(draft)
    with pytest.raises(jalon.InvalidInput, match="async def"):
        order.state(name="review")(lambda data: None)
    with pytest.raises(jalon.InvalidInput, match="no code for 'review'"):
        order(1)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (("stpo", 1), "trigger 'stpo', which is not a way out of it. Return one of: again, stop"),
        (("", 1), "trigger '', which is not a way out"),
        ("stop", "Return a trigger and the data"),
        (("stop", "one"), "data that the state 'turning' returned can't be stored"),
    ],
)
async def test_a_state_that_returns_amiss_fails_clearly_and_resumes_once_mended(world, slip, message):
    returns = [("stop", 1), slip]

    async def turn(count):
        await jalon.step(world.mark)("worked")
        return returns.pop()

    run = await world.run(looping(turn)(0))
    assert run.reason == "failed"
    assert message in run.error
    assert (await world.resume()).result == 1
    assert world.effects == ["worked"]


@pytest.mark.parametrize("place", ["run", "child", "branch"])
async def test_the_work_of_going_on_does_not_grow_with_the_transitions(world, monkeypatch, place):
    read = []
    decode = reader.decode_entry
    monkeypatch.setattr(reader, "decode_entry", lambda body: read.append(len(body)) or decode(body))
    machine = gated_at(10_000 if place == "run" else 1500)

    @jalon.workflow
    async def parent() -> int:
        return await machine(0) if place == "child" else (await jalon.gather(machine(0), machine(1)))[0]

    parked = await world.run(machine(0) if place == "run" else parent())

    async def follow():
        async with world.engine() as engine:
            await (feed := engine.logs("run")).skip_the_past()
            await feed

    answers = [lambda: world.approve(*[request.id for request in parked.requests]), *[lambda: world.signal("go")] * 2]
    for act in (world.inspect, follow, world.stop, *answers, world.resume):
        read.clear()
        run = await act()
        assert len(read) < 300
        assert sum(read) < 40_000
    assert run.result == (10_000 if place == "run" else 1500)


@pytest.mark.chaos
async def test_a_live_machine_holds_no_more_as_it_goes_on(world, monkeypatch):
    # Or the loop keeps up to a hundred cancelled timers, which weigh more than the leak that this looks for.
    monkeypatch.setattr("asyncio.base_events._MIN_SCHEDULED_TIMER_HANDLES", 0)
    monkeypatch.setattr("asyncio.base_events._MIN_CANCELLED_TIMER_HANDLES_FRACTION", 0)
    held = []

    @jalon.workflow
    async def child(count: int) -> None:
        await jalon.uuid()

    async def turn(count):
        jalon.log(f"turn {count}")
        await jalon.patched(f"patch {count}")
        await jalon.gather(child(count))
        await jalon.race(jalon.now(), jalon.approve(count, timeout="2d"), jalon.signal("never", timeout="2d"))
        await jalon.race(jalon.approve(count, timeout="2d"), jalon.now())
        if count in range(50, 100, 7) or count in range(2950, 3000, 7):
            # A step waits until all that is queued has been written.
            await jalon.step(measure, effect="none")()
        return "again" if count < 3000 else "stop", count + 1

    async def measure() -> None:
        gc.collect()
        held.append(sys.getallocatedblocks())

    machine = looping(turn)

    @jalon.workflow
    async def main() -> int:
        return (await jalon.race(machine(0), jalon.sleep("1d")))[1]

    # On the real clock, since the tests' one keeps every timer.
    async with jalon.Engine(world.db) as engine:
        assert (await engine.run(main())).result == 3001
    # The count swings by over a thousand. A leak of one block a turn would add 2,900.
    assert min(held[8:]) - min(held[:8]) < 2000, held


@dataclasses.dataclass
class Talk:
    turns: list[str]


async def test_data_that_grows_a_kilobyte_a_turn_for_200_turns_takes_under_a_megabyte(world):
    @jalon.step
    async def speak(talk: Talk) -> str:
        return f"{len(talk.turns):04}" * 256

    async def turn(talk):
        talk.turns.append(await speak(talk))
        return "again" if len(talk.turns) < 200 else "stop", talk

    await world.run(looping(turn, data=Talk)(Talk([])))
    assert (await world.inspect()).result.turns == [f"{number:04}" * 256 for number in range(200)]
    assert sum(file.stat().st_size for file in world.db.parent.glob("journal.db*") if file.is_file()) < 1_000_000


@through_summaries
async def test_budgets_tokens_request_numbers_signals_and_keys_carry_over(world):
    async def spend(count: int) -> str:
        return jalon.current().key

    async def turn(keys):
        keys.append(await Step(spend, tokens=lambda _: 10)(0))
        await jalon.approve("again?")
        if len(keys) < 3:
            return "again", keys
        return "stop", [*keys, await jalon.signal("early"), await jalon.signal("early")]

    await world.run(looping(turn, data=list[str], limits=jalon.Limits(max_steps=2))([]))
    await world.signal("early", "first")
    await world.approve("r1")
    assert [request.id for request in (await world.resume()).requests] == ["r2"]
    await world.signal("early", "second")
    await world.approve("r2")
    assert (await world.resume()).reason == "budget"
    assert (await world.resume(limits=jalon.Limits(max_steps=3))).tokens == 30
    assert await world.approve("r1") == []
    await world.approve("r3")
    *keys, first, second = (await world.resume()).result
    assert (len(set(keys)), first, second) == (3, "first", "second")


@through_summaries
async def test_a_stop_a_time_out_and_a_cancellation_carry_over(world):
    async def turn(count):
        try:
            await (jalon.now() if count < 2 else jalon.approve(count))
        except jalon.Cancelled:
            await jalon.step(world.mark)(f"cleaned up {count}")
            return "again", count + 1
        return "again" if count < 3 else "stop", count + 1

    await world.run(looping(turn)(0), timeout="1h")
    await world.stop()
    assert (await world.resume(lift=False)).reason == "stopped"
    world.clock.advance("2h")
    assert (await world.resume()).reason == "timeout"
    assert (await world.cancel()).requests[0].subject == 3
    await world.approve("r2")
    assert (await world.resume()).reason == "cancelled"
    assert world.effects == ["cleaned up 2"]


@pytest.mark.parametrize(("how", "reason"), [("stop", "stopped"), ("cancel", "cancelled")])
async def test_a_machine_that_never_waits_can_still_be_ended(world, how, reason):
    async def turn(count):
        return "again", count + 1

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(looping(turn)(0), id="run"))
        await until(engine.runs)
        await getattr(engine, how)("run")
        assert (await running).reason == reason


def with_a_loser(world, slow):
    async def turn(count):
        if count == 0:
            await jalon.race(slow(), jalon.step(until_effect, effect="none")("started"))
        if count == 3:
            await jalon.step(world.mark)("moved on")
        if count >= 3:
            await jalon.approve(count)
        return "again" if count < 4 else "stop", count + 1

    async def until_effect(effect: str) -> None:
        await until(lambda: effect in world.effects)

    return looping(turn)


@through_summaries
async def test_a_race_loser_may_land_states_later(world):
    @jalon.step
    async def slow() -> None:
        world.mark("started")
        await until(lambda: "moved on" in world.effects)

    assert [request.kind for request in (await world.run(with_a_loser(world, slow)(0))).requests] == ["approval"]
    await world.approve("r1")
    assert (await world.resume()).agents == []
    await world.approve("r2")
    assert (await world.resume()).result == 5


@through_summaries
async def test_a_loser_that_a_crash_cut_short_is_doubted_and_holds_the_run_open(world):
    @jalon.step
    async def slow() -> None:
        world.mark("started")
        await until(lambda: "moved on" in world.effects)
        await until(world.requests)
        world.crash_once("crash")

    await world.crash(with_a_loser(world, slow)(0))
    assert [(request.id, request.kind) for request in (await world.resume()).requests] == [
        ("r1", "approval"),
        ("r2", "doubt"),
    ]
    for request in ("r1", "r3"):
        await world.approve(request)
        run = await world.resume()
    assert (run.state, run.machine_state, [request.id for request in run.requests]) == ("waiting", "over", ["r2"])
    await world.resolve("r2", applied=None)
    assert (await world.resume()).result == 5
    assert world.effects.count("started") == 1


@through_summaries
async def test_an_answered_doubt_is_settled_at_the_next_transition(world):
    @jalon.step
    async def slow() -> None:
        world.mark("started")
        await until(world.requests)
        raise jalon.OutcomeUnknown

    assert (await world.run(with_a_loser(world, slow)(0))).requests[1].kind == "doubt"
    await world.resolve("r2", fail=True)
    await world.approve("r1")
    assert [request.id for request in (await world.resume()).requests] == ["r3"]
    assert "took effect" not in (await world.cancel()).error


async def test_a_compensation_in_a_forgotten_state_still_stops_a_retry(world):
    @jalon.step
    def charge() -> None:
        raise ValueError("declined")

    async def turn(count):
        await jalon.step(world.mark, name="refund")("refunded")
        return "stop", count

    undo = looping(turn)

    @jalon.workflow
    async def main() -> None:
        try:
            await charge()
        except jalon.StepFailed:
            await undo(0)
            raise

    await world.run(main())
    with pytest.raises(jalon.Refused, match="The step refund ran after the failure"):
        await world.resume()


@through_summaries
async def test_a_summary_stands_for_all_the_entries_before_it(world):
    async def before(count):
        jalon.log("turn")
        await jalon.patched("new")
        await jalon.ask("name?", type=Talk)
        await jalon.signal("tick")

    machine = gated_at(2, before)

    @jalon.workflow
    async def main() -> None:
        jalon.log("begin")
        await jalon.gather(machine(0), machine(1), jalon.approve("open"), jalon.signal("tick"), jalon.sleep("1d"))

    await world.run(main(), timeout="2d", limits=jalon.Limits(max_steps=9))
    for _ in range(5):
        await world.signal("tick")
    await world.reply("r1", {"turns": []})
    await world.resume()
    entries = [event.entry for event in await world.logs()]
    summaries = [at for at, entry in enumerate(entries) if isinstance(entry, e.HistorySummed)]
    assert summaries
    for at in summaries:
        whole, short = fold(entries, compact=True), fold([entries[0], *entries[at:]], compact=True)
        assert asdict(whole).keys() == asdict(short).keys()
        for name, value in asdict(whole).items():
            assert comparable(getattr(short, name)) == comparable(value), name
        assert compaction.summarize(short) == compaction.summarize(whole)


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return e.encode_entry(value)


async def test_a_damaged_summary_is_refused(world):
    await world.run(gated_at(200)(0))
    with closing(sqlite3.connect(world.db)) as db, db:
        db.execute("DROP TRIGGER entries_refuse_update")
        db.execute("""UPDATE entries SET body = replace(body, '"request_count":0', '"request_count":7')""")
    with pytest.raises(jalon.JournalError, match="doesn't match its hash"):
        await world.resume()


async def test_another_runs_summary_is_refused_though_its_hashes_hold(world, monkeypatch):
    monkeypatch.setenv("JALON_AUDIT_KEY", "key")
    async with world.engine() as engine:
        for run_id in ("run", "other"):
            await engine.run(gated_at(200)(0), id=run_id)
    with closing(sqlite3.connect(world.db)) as db, db:
        db.execute("DROP TRIGGER entries_refuse_update")
        db.execute(
            "UPDATE entries SET (body, hash) = (SELECT body, hash FROM entries AS theirs"
            " WHERE run_id = 'other' AND theirs.seq = entries.seq) WHERE run_id = 'run' AND seq > 1"
        )
        db.execute("UPDATE runs SET head = (SELECT head FROM runs WHERE id = 'other') WHERE id = 'run'")
    with pytest.raises(jalon.JournalError, match="sums up another run"):
        await world.resume()


FLOW = """
@dataclasses.dataclass
class Order:
    item: str
    weight: int | None = None

@jalon.step
def do(what: str) -> int:
    probe.mark(what)
    return 3

main = jalon.Machine("order", data=Order, initial="draft", transitions=[
    ("submit", "draft", "review"), ("revise", "review", "draft"), ("accept", "review", "shipped")])

@main.state
async def draft(data: Order) -> tuple[str, Order]:
    return "submit", Order(data.item, await do("weigh"))

@main.state
async def review(data: Order) -> tuple[str, Order]:
    await do("check")
    await jalon.step(probe.die_once, effect="none")()
    await jalon.approve("ship?")
    return "accept", data

if __name__ == "__main__":
    jalon.run(main(Order("tea")), id="run")
"""


def test_after_a_kill_the_states_already_left_may_change_and_the_current_one_may_not(project):
    project.write(FLOW)
    project.python("flow.py", code=KILLED)
    project.edit('await do("weigh")', 'await do("other") + await do("more")')
    project.edit("int | None = None", "int")
    assert project.resume(code=3)["requests"][0]["id"] == "r1"
    assert "review, after 1 transition" in project.jalon("workflow", "run").stdout
    project.write(FLOW.replace("review", "check"))
    assert "the state 'review', entered by 'submit', but the code no longer has" in project.resume(code=1)["error"]
    project.write(FLOW)
    done = project.jalon("approve", "run", "r1", "--resume")
    assert done.stdout == '{"item": "tea", "weight": 3}\n'
    assert "review → shipped (accept)" in done.stderr
    assert project.effects == ["weigh", "check"]
