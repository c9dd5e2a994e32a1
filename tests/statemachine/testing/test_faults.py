"""Recovery properties for users' own workflows."""

import ast
import asyncio
import itertools
import re
import sys

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import jalon
from jalon.testing import RecoveryFailed, Script, crash_sweep, faults, run_with_faults

APPROVES = Script(approve=True)


def searching(examples):
    return lambda test: seed(1)(settings(deadline=None, database=None, max_examples=examples)(test))


def failure_of(test):
    with pytest.raises(AssertionError) as caught:
        test()
    notes = "\n".join(caught.value.__notes__)
    return ast.literal_eval(re.search(r"schedule=(\[.*?\])", notes, re.DOTALL)[1]), notes


@jalon.step
def pay(amount: int) -> int:
    jalon.current().resources.append(amount)
    return amount


@jalon.workflow
async def refund(amount: int) -> int:
    await jalon.approve(amount)
    await jalon.sleep("14d")
    return sum(await jalon.gather(pay(amount), pay(1)))


@searching(40)
@given(amount=st.integers(2, 500), schedule=faults())
def test_a_sound_workflow_pays_once_under_any_schedule(amount, schedule):
    run = asyncio.run(run_with_faults(refund(amount), schedule, script=APPROVES, resources=(bank := [])))
    assert (run.result, sorted(bank)) == (amount + 1, [1, amount])


@pytest.mark.parametrize(
    ("kind", "trace"),
    [("crash", "interrupted"), ("stop", "stop requested"), ("takeover", "doubt"), ("failed write", "doubt")],
)
async def test_each_kind_of_fault_really_falls(kind, trace, monkeypatch):
    events = []

    async def keep_events(engine, trial):
        events.extend(event.text for event in await engine.logs(trial.run.id))

    monkeypatch.setattr("jalon.statemachine.testing.recovering._check_replay", keep_events)
    for schedule in ([], [f"{kind} at step 1, point 0"]):
        assert trace not in " ".join(events)
        assert (await run_with_faults(refund(5), schedule, script=APPROVES, setup=list)).result == 6
    assert trace in " ".join(events)


async def test_a_takeover_on_a_slow_steps_thread_doesnt_deadlock_with_a_commit(monkeypatch):
    monkeypatch.setattr("jalon.statemachine.testing.simulation.Environment.thread_patience_seconds", 0)
    for _ in range(30):
        await run_with_faults(refund(5), ["takeover at step 2, point 0"], script=APPROVES, resources=(bank := []))
        assert sorted(bank) == [1, 5]


@jalon.step(effect="idempotent")
async def credit(number: int) -> None:
    # It says that it is idempotent, and only the fourth is not.
    if number == 4 or number not in jalon.current().resources:
        jalon.current().resources.append(number)


@jalon.workflow
async def credits() -> None:
    for number in range(1, 7):
        await credit(number)


@pytest.mark.chaos
def test_a_failure_shrinks_to_one_fault_that_can_be_pasted_back():
    def holds(schedule):
        asyncio.run(run_with_faults(credits(), schedule, resources=(ledger := [])))
        assert ledger == [1, 2, 3, 4, 5, 6]

    schedule, notes = failure_of(searching(300)(given(schedule=faults())(holds)))
    assert len(schedule) == 1 and "credit at /:3" in notes
    with pytest.raises(AssertionError):
        holds(schedule)


async def test_a_fault_that_its_step_has_no_point_for_is_dropped_and_moves_no_other():
    for line in (f"crash at step 3, point {point}" for point in range(5, 12)):
        await run_with_faults(credits(), [line, "crash at step 4, point 1"], resources=(ledger := []))
        assert ledger == [1, 2, 3, 4, 4, 5, 6]


@pytest.mark.parametrize("is_sync", [True, False])
def test_the_order_in_which_branches_end_is_drawn(is_sync):
    def write(name: str) -> None:
        jalon.current().resources.append(name)

    async def write_async(name: str) -> None:
        write(name)

    step = jalon.step(effect="none")(write if is_sync else write_async)

    @jalon.workflow
    async def main() -> None:
        await jalon.parallel(step, "abc")

    def order_under(schedule):
        asyncio.run(run_with_faults(main(), schedule, resources=(written := [])))
        return "".join(written)

    for order in map("".join, itertools.permutations("abc")):
        assert order_under([f"delay step {at} by {order.index(name)}" for at, name in enumerate("abc", 1)]) == order

    @searching(200)
    @given(schedule=faults())
    def a_comes_first(schedule):
        assert order_under(schedule)[0] == "a"

    assert failure_of(a_comes_first)[0] == ["delay step 1 by 1"]


async def test_it_checks_what_the_sweep_checks():
    @jalon.step
    def lied_about() -> None: ...

    @lied_about.reconcile
    def never() -> None:
        raise jalon.NotApplied

    @jalon.workflow
    async def lies() -> None:
        await lied_about()

    counter = itertools.count()

    @jalon.workflow
    async def varies() -> None:
        await pay(next(counter))

    @jalon.step(effect="idempotent")
    def count() -> int:
        jalon.current().resources.append(0)
        return len(jalon.current().resources)

    @jalon.workflow
    async def counts() -> int:
        return await count()

    crash = ["crash at step 1, point 1"]
    for call, schedule, options, problem in (
        (lies(), crash, {}, "its effect repeats.\nAfter these faults:\n  crash at step 1, point 1: at the end of"),
        (varies(), [], {"resources": []}, "not deterministic"),
        (counts(), crash, {"setup": list}, "done with 2, but the clean run is done with 1"),
        (counts(), crash, {"resources": [], "check": lambda run, seen: len(seen) == 1}, "returned False"),
    ):
        with pytest.raises(RecoveryFailed, match=problem):
            await run_with_faults(call, schedule, **options)
    with pytest.raises(RecoveryFailed):
        await crash_sweep(lies())


async def test_a_run_that_starts_another_goes_on_after_any_failed_write():
    @jalon.workflow
    async def main() -> None:
        await jalon.start(refund(5))

    for step, point in itertools.product(range(2), range(4)):
        schedule = [f"failed write at step {step}, point {point}"]
        run = await run_with_faults(main(), schedule, script=APPROVES, resources=(bank := []))
        assert (run.state, sorted(bank)) == ("done", [1, 5])


async def test_a_started_run_is_replayed_too_and_a_doubt_that_needs_no_fault_is_refused():
    counter = itertools.count()

    @jalon.workflow
    async def varies() -> None:
        await pay(next(counter))

    @jalon.step
    def unsure() -> None:
        raise jalon.OutcomeUnknown

    @jalon.workflow
    async def main(is_sure: bool) -> None:
        await (jalon.start(varies()) if is_sure else unsure())

    with pytest.raises(RecoveryFailed, match="not deterministic"):
        await run_with_faults(main(True), [], resources=[])
    with pytest.raises(jalon.InvalidInput, match="left waiting for the doubt"):
        await run_with_faults(main(False), [])


async def test_mistakes_are_named(monkeypatch):
    for schedule, options, problem in (
        (faults(), {}, "A schedule is a list"),
        (["crahs at point 1"], {}, "is not a fault"),
        ([], {}, r"left waiting for the approval 5\. Answer that in script"),
        ([], {"setup": list, "resources": []}, "or else `setup`"),
    ):
        with pytest.raises(jalon.InvalidInput, match=problem):
            await run_with_faults(refund(5), schedule, **options)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(jalon.InvalidInput, match="needs the `hypothesis` extra"):
        faults()
    assert (await run_with_faults(refund(5), ["cancel at point 2"], script=APPROVES)).reason == "cancelled"
