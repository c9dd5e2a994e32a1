import asyncio
import functools
import itertools
import threading
import uuid
from dataclasses import dataclass, field

import pytest

import jalon
from jalon.journal.values.codec import Codec
from jalon.statemachine.core import frontend
from jalon.testing import Script, SweepFailed, crash_sweep


@dataclass
class Bank:
    charges: list[str] = field(default_factory=list)
    noted: set[str] = field(default_factory=set)


def bank() -> Bank:
    return jalon.current().resources


def charged_once(run, bank):
    assert len(bank.charges) == 1


def charging(*, reconcile=None):
    @jalon.step
    def charge() -> str:
        bank().charges.append(jalon.current().key)
        return "paid"

    if reconcile:
        charge.reconcile(reconcile)
    return just(charge)


def just(step):
    @jalon.workflow
    async def main():
        return await step()

    return main()


def honest():
    if jalon.current().key in bank().charges:
        return "paid"
    raise jalon.NotApplied


def denies():
    raise jalon.NotApplied


async def test_a_sweep_crashes_around_every_commit_in_every_step_and_in_recovery():
    report = await crash_sweep(charging(reconcile=honest), setup=Bank, check=charged_once)
    assert report.run.result == "paid"
    assert not report.missed and not report.uncompared
    assert [point for point in report.points if ", then " not in point] == [
        "before committing run_created at /",
        "after committing run_created at /",
        "before committing the intent of charge at /:0",
        "after committing the intent of charge at /:0",
        "at the start of charge at /:0",
        "at the end of charge at /:0",
        "before committing step_finished at /:0",
        "after committing step_finished at /:0",
    ]
    assert "at the end of charge at /:0, then at the end of the reconcile of charge at /:0" in report.points
    assert "at the start of charge at /:0, then at the end of charge at /:0 attempt 2" in report.points


@pytest.mark.chaos
async def test_doubts_are_resolved_by_what_really_happened():
    report = await crash_sweep(charging(), setup=Bank, check=charged_once)
    assert any("request_answered" in point for point in report.points)
    assert not report.uncompared


async def test_a_scripted_resolution_comes_before_the_truth():
    with pytest.raises(SweepFailed, match=r"charge at /:0 attempt 2 ran again"):
        await crash_sweep(charging(), setup=Bank, script=Script(resolve=[{"retry": True}]))


@pytest.mark.parametrize(
    ("reconcile", "point", "problem"),
    [
        (denies, "at the end of charge at /:0", "its effect repeats"),
        (lambda: "paid", "after committing the intent of charge at /:0", "its effect is lost"),
        (lambda: honest().upper(), "at the end of charge at /:0", "done with 'PAID', but the clean run is done with"),
        (lambda: {}["oops"], "after committing the intent of charge at /:0", "raised KeyError"),
    ],
)
async def test_a_wrong_reconcile_is_caught_at_a_point_that_repeats_alone(reconcile, point, problem):
    with pytest.raises(SweepFailed, match=problem) as swept:
        await crash_sweep(charging(reconcile=reconcile), setup=Bank)
    assert swept.value.point == point
    assert f"only={point!r}" in str(swept.value)
    with pytest.raises(SweepFailed) as alone:
        await crash_sweep(charging(reconcile=reconcile), setup=Bank, only=point)
    assert str(alone.value) == str(swept.value)
    assert (await crash_sweep(charging(reconcile=honest), setup=Bank, only=point)).points == [point]


@pytest.mark.chaos
async def test_a_reconcile_that_only_a_second_crash_shows_to_be_wrong_is_caught():
    def takes_the_receipt():
        if jalon.current().key in bank().noted:
            raise jalon.NotApplied
        result = honest()
        bank().noted.add(jalon.current().key)
        return result

    await crash_sweep(charging(reconcile=takes_the_receipt), setup=Bank, crash_recovery=False)
    with pytest.raises(SweepFailed, match=", then at the end of the reconcile"):
        await crash_sweep(charging(reconcile=takes_the_receipt), setup=Bank)


@pytest.mark.parametrize("effect", ["idempotent", "once"])
async def test_a_step_that_is_unsafe_between_two_awaits_is_caught_there(effect):
    @jalon.step(effect=effect)
    async def charge():
        if jalon.current().key not in bank().noted:
            bank().charges.append("x")
            await asyncio.sleep(0)
            bank().noted.add(jalon.current().key)

    @charge.reconcile
    def was_noted():
        if jalon.current().key not in bank().noted:
            raise jalon.NotApplied

    with pytest.raises(SweepFailed, match=r"(?s)at line \d+ of charge.*`check` raised AssertionError"):
        await crash_sweep(just(charge), setup=Bank, check=charged_once)


async def test_half_a_step_that_nobody_can_judge_is_reported_and_not_guessed():
    @jalon.step
    async def charge():
        await asyncio.sleep(0)
        bank().charges.append("x")

    @charge.reconcile
    def cannot_tell():
        raise jalon.OutcomeUnknown

    report = await crash_sweep(just(charge), setup=Bank, check=charged_once, crash_recovery=False)
    assert [point.split()[:2] for point in report.uncompared] == [["at", "line"]]


async def test_a_workflow_that_is_not_deterministic_is_caught():
    @jalon.step(effect="none")
    async def send(token: str) -> None: ...

    @jalon.workflow
    async def main():
        await send(str(uuid.uuid4()))

    with pytest.raises(SweepFailed, match=r"not deterministic.*the journal has step send"):
        await crash_sweep(main())


async def test_a_result_that_varies_with_no_crash_is_named_and_can_be_left_out():
    numbers = itertools.count()

    @jalon.step
    async def order():
        return {"status": "paid", "number": next(numbers)}

    with pytest.raises(SweepFailed, match=r"With no crash at all: One run is done with .* `compare`"):
        await crash_sweep(just(order))
    await crash_sweep(just(order), compare=lambda result: result["status"], crash_recovery=False)


@pytest.mark.parametrize("crash_recovery", [False, pytest.param(True, marks=pytest.mark.chaos)])
@pytest.mark.chaos
async def test_times_ids_keys_answers_and_long_timers_are_the_same_in_every_trial(crash_recovery):
    @jalon.step
    async def key() -> str:
        await asyncio.sleep(0)
        return jalon.current().key + jalon.current().run_id

    @jalon.workflow
    async def main():
        before, ids = await jalon.now(), [str(await jalon.uuid()), str(await jalon.uuid()), await key()]
        await jalon.sleep("30d")
        approval = await jalon.approve(ids)
        said = [await jalon.ask("name?"), await jalon.signal("paid"), await jalon.signal("paid")]
        return {"days": (approval.at - before).days, "said": said, "ids": ids, "at": str(await jalon.now())}

    script = Script(approve=[True], reply=["Ada"], signals={"paid": [1, 2]})
    report = await crash_sweep(main(), script=script, crash_recovery=crash_recovery)
    result = report.run.result
    assert (result["days"], result["said"], len(set(result["ids"]))) == (30, ["Ada", 1, 2], 3)
    assert not report.missed and not report.uncompared


async def test_a_race_that_a_crash_rightly_turns_is_checked_but_not_compared():
    @jalon.step
    async def quick(): ...

    @jalon.step(effect="none")
    async def slow():
        for _ in range(5):
            await asyncio.sleep(0)

    @jalon.workflow
    async def main():
        return (await jalon.race(quick(), slow()))[0]

    winners = set()
    report = await crash_sweep(main(), check=lambda run, _: winners.add(run.result), crash_recovery=False)
    assert winners == {0, 1}
    assert 0 < len(report.uncompared) < len(report.points)


async def test_a_step_that_fails_only_when_repeated_is_not_excused():
    @jalon.step(effect="idempotent")
    async def insert():
        assert not bank().charges, "duplicate key"
        bank().charges.append("x")

    with pytest.raises(SweepFailed, match="duplicate key"):
        await crash_sweep(just(insert), setup=Bank)


async def test_sync_steps_that_need_each_other_and_decorated_async_ones_are_swept():
    barrier = threading.Barrier(2)

    def logged(fn):
        return functools.wraps(fn)(lambda: fn())

    @jalon.step
    @logged
    async def charge():
        await asyncio.sleep(0)
        bank().charges.append("x")
        return "paid"

    @jalon.step(effect="none")
    def meet():
        barrier.wait(30)

    @jalon.workflow
    async def main():
        await jalon.gather(meet(), meet())
        return await charge()

    await crash_sweep(main(), setup=Bank, check=charged_once, only="at the end of charge at /:1")
    report = await crash_sweep(just(charge), setup=Bank, check=charged_once, crash_recovery=False)
    assert any(point.startswith("at line") for point in report.points)


async def test_runs_that_a_run_starts_are_swept_with_it():
    async def new_bank():
        return Bank()

    @jalon.workflow
    async def main():
        return await jalon.start(charging())

    report = await crash_sweep(main(), setup=new_bank, check=charged_once, crash_recovery=False)
    assert f"at the end of charge at /:0 in {report.run.result}" in report.points


async def test_a_front_end_is_swept_like_any_workflow():
    @jalon.step
    async def charge(name: str):
        bank().charges.append(name)

    async def look():
        await asyncio.sleep(0)
        return "first", "looked"

    @jalon.workflow
    async def main():
        name, latch = await frontend.find_out("name", Codec(str), look), frontend.Latch()

        async def first():
            await jalon.approve(name)
            await charge(name)
            latch.open()

        async def second():
            await latch.passed()
            await charge("second")

        await frontend.inline_branches([("second", second), ("first", first)])

    def in_order(_, bank):
        return bank.charges == ["first", "second"]

    report = await crash_sweep(main(), script=Script(approve=True), setup=Bank, check=in_order, crash_recovery=False)
    assert "at the end of charge at /1.0:0" in report.points
    assert not report.missed


async def test_a_sweep_that_would_prove_nothing_is_refused():
    @jalon.workflow
    async def gated():
        await jalon.gather(jalon.approve("refund"), jalon.signal("paid"))

    with pytest.raises(jalon.InvalidInput, match="waiting for the approval 'refund' and the signal 'paid'"):
        await crash_sweep(gated())
    with pytest.raises(SweepFailed, match=r"(?s)With no crash at all: It is failed.*assert it in `check`"):
        await crash_sweep(charging())
    with pytest.raises(SweepFailed, match="`check` returned False"):
        await crash_sweep(charging(), setup=Bank, check=lambda run, bank: not bank.charges)
    with pytest.raises(jalon.InvalidInput, match="never comes to the point"):
        await crash_sweep(charging(), setup=Bank, only="at the end of refund at /:0")
    with pytest.raises(jalon.InvalidInput, match="setup is a function"):
        await crash_sweep(charging(), setup=Bank())
    with pytest.raises(jalon.InvalidInput, match="starts from a call of a workflow"):
        await crash_sweep(gated)
