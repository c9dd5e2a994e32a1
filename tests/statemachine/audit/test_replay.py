import asyncio
import functools
import json
import sqlite3
from contextlib import closing, suppress

import pytest
from support.world import until

import jalon
from jalon.journal.values.codec import JSON
from jalon.statemachine.core import frontend


def dump(world):
    with closing(sqlite3.connect(world.db)) as db:
        return list(db.iterdump())


async def replayed(world, **options):
    """Every replay here is checked for writes and effects."""
    before = dump(world), world.effects
    report = await world.replay(**options)
    assert (dump(world), world.effects) == before
    return report


class Shop:
    """A run with some of everything. `edits` changes its code at the places that call `self.code`."""

    def __init__(self, world):
        self.edits = {}
        code = self.code

        @jalon.step
        async def do(what: str) -> str:
            world.mark(what)
            return what

        @jalon.workflow
        async def child() -> str:
            await do(code("child step"))
            if code("child goes on", False):
                await do("more")
            return code("child result")

        @jalon.workflow
        async def failing() -> None:
            await jalon.now()
            raise code("child error", ValueError)("no")

        @jalon.workflow
        async def loser() -> None:
            await jalon.signal(code("loser"))

        machine = jalon.Machine(
            "m", data=list[str], initial="a", transitions=[("on", "a", "b"), ("skip", "a", "c"), ("on", "b", "c")]
        )

        @machine.state
        async def a(data):
            await do(code("past state") if await jalon.patched("p") else "unpatched")
            return code("trigger", "on"), [code("past data")]

        @machine.state
        async def b(data):
            await jalon.approve(code("current state"))
            return "on", data

        @jalon.workflow
        async def main() -> list[str]:
            await jalon.gather(child(), do("branch"))
            with suppress(jalon.StepFailed):
                await failing()
            await jalon.race(loser(), do("winner"))
            return await machine([])

        self.main = main

    def code(self, place, original=None):
        return self.edits.get(place, place if original is None else original)


@pytest.mark.parametrize(
    ("place", "edit", "recorded", "now", "resumable"),
    [
        ("child step", "other", 'do({"what":"child step"})', 'do({"what":"other"})', True),
        ("child goes on", True, 'the result "child result" of child', 'asks for step do({"what":"more"})', True),
        ("child result", "other", 'the result "child result"', 'returns "other"', True),
        ("child error", KeyError, "ValueError: no", "raises KeyError", True),
        ("loser", "other", "signal 'loser'", "signal 'other'", True),
        ("past state", "other", '"past state"', '"other"', True),
        ("trigger", "skip", "the state 'b'", "goes to the state 'c' by 'skip'", True),
        ("past data", "other", '"past data"', '"other"', True),
        ("current state", "other", 'approval of "current state"', 'approval of "other"', False),
    ],
)
async def test_a_replay_finds_a_change_anywhere_and_tells_if_a_resume_would(
    world, place, edit, recorded, now, resumable
):
    shop = Shop(world)
    await world.run(shop.main())
    report = await replayed(world)
    assert (report.verdict, report.resumable) == ("identical", True)
    shop.edits[place] = edit
    report = await replayed(world)
    assert (report.verdict, report.resumable) == ("diverged", resumable)
    journal_side, code_side = report.divergence.split(", but the code ")
    assert recorded in journal_side
    assert now in code_side
    assert (await replayed(world, as_resume=True)).verdict == ("identical" if resumable else "diverged")
    await world.approve("r1")
    assert (await world.resume()).reason == (None if resumable else "diverged")


async def test_a_replay_neither_reconciles_nor_acts_on_an_answer_or_a_deadline(world):
    @jalon.step
    async def pay() -> None:
        world.crash_once("pay")

    @pay.reconcile
    async def paid() -> None:
        world.mark("reconciled")

    @jalon.workflow
    async def main() -> None:
        await jalon.gather(jalon.approve("go"), jalon.sleep("1h"), jalon.signal("go"), pay())
        await jalon.step(world.mark)("after")

    await world.crash(main())
    await world.approve("r1")
    await world.signal("go")
    world.clock.advance("2h")
    assert (await replayed(world)).verdict == "identical"
    await world.resume()
    report = await replayed(world)
    assert (report.verdict, report.resumable, world.effects) == ("identical", None, ["pay", "reconciled", "after"])


async def test_an_answered_child_in_a_race_that_is_still_open_replays_to_its_end(world):
    @jalon.workflow
    async def asks() -> str:
        return await jalon.ask("name?")

    @jalon.workflow
    async def racer() -> None:
        await jalon.approve(await asks())

    @jalon.workflow
    async def main() -> None:
        with suppress(jalon.InvalidInput):
            await jalon.gather(*(jalon.now() for _ in range(3)))
        await jalon.race(racer(), jalon.signal("never"))

    await world.run(main(), limits=jalon.Limits(max_branches=2))
    await world.reply("r1", "Ada")
    assert (await world.resume()).requests[0].subject == "Ada"
    assert (await replayed(world)).divergence is None


async def test_a_live_run_is_replayed_and_left_to_go_on(world):
    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(Shop(world).main(), id="run", wait=True))
        await until(engine.requests)
        assert (await replayed(world)).verdict == "identical"
        await engine.approve("run", "r1")
        assert (await running).result == ["past data"]


async def test_failures_budgets_and_their_lifting_replay_as_they_happened(world):
    @jalon.step(effect="none")
    def flaky() -> None:
        world.mark("tried")
        assert world.effects.count("tried") > 1

    @jalon.workflow(limits=jalon.Limits(max_steps=1))
    async def greedy() -> None:
        while True:
            await jalon.step(world.mark)("spent")

    @jalon.workflow
    async def main() -> None:
        with suppress(jalon.StepFailed):
            await greedy()
        await jalon.gather(jalon.approve("sibling"), flaky())
        await jalon.step(world.mark)("last")

    runs = [await world.run(main(), limits=jalon.Limits(max_steps=2))]
    reports = [await replayed(world)]
    await world.approve("r1")
    for limits in (None, jalon.Limits(max_steps=3)):
        runs.append(await world.resume(limits=limits))
        reports.append(await replayed(world))
    assert [run.label for run in runs] == ["failed", "out of budget", "done"]
    assert [(report.divergence, report.resumable) for report in reports] == [(None, True), (None, True), (None, None)]


async def test_a_failed_run_that_a_resume_would_refuse_is_not_called_resumable(world):
    @jalon.workflow
    async def main() -> None:
        try:
            await jalon.step(boom)()
        finally:
            await jalon.step(world.mark, name="undo")("undone")

    def boom() -> None:
        raise ValueError

    await world.run(main())
    report = await replayed(world)
    assert (report.verdict, report.resumable) == ("identical", False)
    assert "undo ran after the failure" in report.obstacle


async def test_the_clean_up_of_a_cancelled_child_is_replayed_too(world):
    what = ["release"]

    @jalon.workflow
    async def child() -> None:
        try:
            await jalon.approve("never")
        finally:
            await jalon.step(world.mark)(what[0])

    @jalon.workflow
    async def main() -> None:
        await jalon.gather(child(), child())

    await world.run(main())
    assert (await world.cancel()).reason == "cancelled"
    assert (await replayed(world)).verdict == "identical"
    what[0] = "other"
    assert '"other"' in (await replayed(world)).divergence


async def test_a_front_end_is_replayed_through_its_latches_with_no_look_and_no_authority(world):
    last = ["last"]

    async def look():
        world.mark("looked")
        return "found", ""

    async def authority():
        world.mark("asked")

    async def write(text, after, done):
        await frontend.find_out("rule", JSON, look)
        if after:
            await after.passed()
        call = jalon.step(world.mark)(text)
        call.authority = authority
        await call
        if text == "gated":
            await jalon.approve(text)
        done.open()

    @jalon.workflow
    async def main() -> None:
        for texts in (["second", "first"], [last[0], "gated"]):
            latch = frontend.Latch()
            waiter = functools.partial(write, texts[0], latch, frontend.Latch())
            await frontend.inline_branches(
                [("waiter", waiter), ("opener", functools.partial(write, texts[1], None, latch))]
            )

    await world.run(main())
    assert (await replayed(world)).verdict == "identical"
    await world.approve("r1")
    await world.resume()
    assert (await replayed(world)).verdict == "identical"
    last[0] = "other"
    assert '"other"' in (await replayed(world)).divergence


FLOW = """
order = jalon.Machine("order", data=list[str], initial="draft", transitions=[
    ("submit", "draft", "review"), ("accept", "review", "shipped")])

@order.state
async def draft(data):
    print("noise")
    return "submit", [*data, "drafted"]

@order.state
async def review(data):
    await jalon.approve("NAME")
    return "accept", [*data, "reviewed"]
"""


@pytest.mark.chaos
def test_replay_all_checks_each_project_with_its_own_code_and_until_needs_none(project):
    for name in ("one", "two", "gone"):
        (project.folder / name).mkdir()
        (project.folder / name / "flow.py").write_text("import jalon\n" + FLOW.replace("NAME", name))
        arguments = ["flow.py:order", "--input", '{"data": []}', "--id", name, "--no-wait"]
        project.jalon("run", *arguments, code=3, cwd=project.folder / name)
    project.edit('"two"', '"edited"', "two/flow.py")
    (project.folder / "gone/flow.py").unlink()
    one, two, gone = project.json("replay", "--all", code=1)
    assert [(each["verdict"], each["resumable"]) for each in (one, two)] == [("identical", True), ("diverged", False)]
    assert "is gone" in gone["error"]
    then = project.json("replay", "gone", "--until", 6)
    assert (then["machineState"], then["data"]) == ("review", ["drafted"])
    assert [request["subject"] for request in then["requests"]] == ["gone"]
    assert json.loads(project.jalon("replay", "one", "--json").stdout)["verdict"] == "identical"
