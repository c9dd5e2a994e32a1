import asyncio
import contextvars
import logging
import threading
from contextlib import suppress

import pytest
import uvloop
from support.world import until

import jalon
from jalon.statemachine.core.operations import embedding
from jalon.testing import Script, crash_sweep


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(embedding, "PATIENCE_SECONDS", 0.2)


@pytest.fixture
def pay(world):
    @jalon.step
    async def pay(what: str) -> str:
        world.mark(what)
        return what

    return pay


def embedding_of(code):
    @jalon.workflow
    async def flow():
        return await jalon.embed(code())

    return flow()


def then_parks(code):
    """Each resume replays the whole of the embedded code."""
    seen = []

    @jalon.workflow
    async def flow():
        seen.append(await jalon.embed(code()))
        await jalon.signal("never")

    return flow(), seen


async def test_tasks_make_keyed_calls_of_every_kind_and_the_result_may_be_any_object(world, pay):
    @jalon.workflow
    async def child(what: str) -> str:
        return await pay(what)

    async def code():
        calls = {"a": pay("a"), "b": child("b"), "c": jalon.gather(pay("c"), pay("d")), "e": jalon.ask("Name?")}
        return threading.Lock(), await asyncio.gather(*(jalon.keyed(key, call) for key, call in calls.items()))

    @jalon.workflow
    async def flow():
        return (await jalon.embed(code()))[1]

    run = await world.run(flow())
    assert (run.state, run.is_owned, sorted(world.effects)) == ("waiting", False, ["a", "b", "c", "d"])
    await world.reply("r1", "Ada")
    assert (await world.resume()).result == ["a", "b", ["c", "d"], "Ada"]
    assert len(world.effects) == 4
    assert (await world.replay()).verdict == "identical"


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run])
def test_results_are_replayed_in_their_recorded_order_and_the_loop_is_left_as_it_was(world, runner):
    @jalon.step(effect="none")
    async def after(name: str, other: str) -> str:
        await until(lambda: not other or other in world.effects)
        return name

    async def code():
        order = []
        tasks = [jalon.keyed(name, after(name, other)) for name, other in ("ac", ("b", ""), "cb")]
        for ended in asyncio.as_completed(tasks):
            order.append(await ended)
            world.mark(order[-1])
        return order

    async def main():
        call, seen = then_parks(code)
        await world.run(call)
        await world.resume()
        assert "call_soon" not in vars(asyncio.get_running_loop())
        return seen

    assert runner(main()) == [["b", "c", "a"]] * 2


async def test_wait_sees_the_same_tasks_done_however_many_turns_a_task_takes(world, pay):
    async def slowly(key):
        result = await jalon.keyed(key, pay(key))
        for _ in range(50 if key == "a" else 0):
            await asyncio.sleep(0)
        return result

    async def code():
        pending, rounds = {asyncio.create_task(slowly(key)) for key in "abc"}, []
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            rounds.append(sorted(task.result() for task in done))
        return rounds

    call, seen = then_parks(code)
    await world.run(call)
    await world.resume()
    assert seen == [[["a"], ["b"], ["c"]]] * 2


async def test_a_repeated_key_counts_up_and_embeds_nest_with_keys_of_their_own(world, pay):
    async def inner(name):
        return [await jalon.keyed("pay", pay(f"{name}{number}")) for number in (1, 2)]

    async def code():
        nested = (jalon.keyed(name, jalon.embed(inner(name))) for name in "xy")
        return await asyncio.gather(inner("z"), *nested)

    call, seen = then_parks(code)
    await world.run(call)
    await world.resume()
    assert seen == [[["z1", "z2"], ["x1", "x2"], ["y1", "y2"]]] * 2
    assert len(world.effects) == 6


async def test_a_waiting_call_holds_up_neither_other_calls_nor_short_sleeps_and_threads(world, pay):
    async def others():
        await jalon.keyed("a", pay("a"))
        await asyncio.sleep(0.02)
        await jalon.keyed("b", pay("b"))
        await asyncio.to_thread(threading.Event().wait, 0.02)
        await jalon.keyed("c", pay("c"))

    async def code():
        await asyncio.gather(jalon.keyed("ok", jalon.approve("go")), others())

    assert (await world.run(embedding_of(code))).state == "waiting"
    assert world.effects == ["a", "b", "c"]
    await world.approve("r1")
    assert ((await world.resume()).state, len(world.effects)) == ("done", 3)


async def test_answers_that_came_while_parked_reach_the_code_in_the_order_of_their_times(world):
    async def code():
        return [await each for each in asyncio.as_completed([jalon.keyed(key, jalon.ask(key)) for key in "abc"])]

    asked = {request.subject: request.id for request in (await world.run(embedding_of(code))).requests}
    for key in "cab":
        await world.reply(asked[key], key)
    assert (await world.resume()).result == ["c", "a", "b"]


@pytest.mark.parametrize("how", ["park", "stop", "cancel"])
async def test_embedded_code_sees_only_asyncios_cancellation(world, pay, how):
    seen = []

    async def code():
        try:
            await jalon.keyed("ok", jalon.approve("go"))
        except BaseException as error:
            seen.append(type(error))
            with pytest.raises(asyncio.CancelledError):
                await jalon.keyed("late", pay("late"))
            raise

    @jalon.workflow
    async def flow():
        try:
            await jalon.embed(code())
        except jalon.Cancelled:
            await pay("clean-up")
            raise

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(flow(), id="run", wait=how != "park"))
        if how != "park":
            await until(engine.requests)
            await getattr(engine, how)("run")
        run = await running
    assert seen == [asyncio.CancelledError]
    assert run.reason == {"park": None, "stop": "stopped", "cancel": "cancelled"}[how]
    assert world.effects == ["clean-up"] * (how == "cancel")


async def test_code_that_swallows_every_cancellation_still_parks(world, monkeypatch):
    monkeypatch.setattr("jalon.statemachine.core.operations.embedded_code.GRACE_SECONDS", 0.01)
    is_over = False

    async def code():
        while not is_over:
            with suppress(BaseException):
                await jalon.keyed("ok", jalon.approve("go"))

    assert (await world.run(embedding_of(code))).state == "waiting"
    is_over = True


async def test_code_that_polls_gets_its_results_and_answers(world, pay):
    async def code():
        asking = asyncio.create_task(jalon.keyed("name", jalon.ask("Name?")))
        while not asking.done():
            await asyncio.sleep(0)
        return await jalon.keyed("pay", pay(asking.result()))

    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(embedding_of(code), id="run"))
        await until(engine.requests)
        await engine.reply("run", "r1", "Ada")
        assert (await running).result == "Ada"


async def test_a_call_that_timed_out_is_left_behind_and_its_effect_is_still_recorded(world, pay):
    @jalon.step
    async def slow() -> str:
        world.mark("slow")
        await until(lambda: "instead" in world.effects)
        return "late"

    async def code():
        try:
            return await asyncio.wait_for(jalon.keyed("slow", slow()), 0.5)
        except TimeoutError:
            return await jalon.keyed("instead", pay("instead"))

    call, seen = then_parks(code)
    await world.run(call)
    await world.resume()
    assert (seen, world.effects) == (["instead"] * 2, ["slow", "instead"])
    async with world.engine() as engine:
        assert any("slow done" in event.what for event in await engine.logs("run"))


@pytest.mark.parametrize("reconciles", [True, False])
async def test_a_cancelled_call_that_a_crash_cut_short_is_reconciled_or_asked_about(world, pay, reconciles):
    @jalon.step
    async def charge() -> str:
        world.mark("begun")
        await until(lambda: "other" in world.effects)
        world.crash_once("charge")
        return "charged"

    @jalon.step(effect="none")
    async def see_it_begin() -> None:
        await until(lambda: "begun" in world.effects)

    async def look() -> str:
        world.mark("reconciled")
        return "charged"

    if reconciles:
        charge.reconcile(look)

    async def code():
        charging = asyncio.create_task(jalon.keyed("charge", charge()))
        await jalon.keyed("first", see_it_begin())
        charging.cancel()
        return await jalon.keyed("other", pay("other"))

    await world.crash(embedding_of(code))
    run = await world.resume()
    assert world.effects.count("charge") == 1
    if reconciles:
        assert "reconciled" in world.effects
    assert [request.subject["step"] for request in run.requests].count("charge") == (not reconciles)


async def test_a_changed_call_diverges_though_a_later_effect_was_cut_short(world, pay):
    item = "first"

    @jalon.step
    def ship() -> None:
        world.crash_once("shipped")

    async def code():
        return await jalon.keyed("pay", pay(item))

    @jalon.workflow
    async def flow() -> None:
        await jalon.embed(code())
        await ship()

    await world.crash(flow())
    item = "other"
    assert (await asyncio.wait_for(world.resume(), 20)).reason == "diverged"
    item = "first"
    assert [request.kind for request in (await world.resume()).requests] == ["doubt"]
    assert world.effects == ["first", "shipped"]


async def test_a_cancelled_approval_is_withdrawn_and_never_opened_again(world, pay):
    async def code():
        asking = asyncio.create_task(jalon.keyed("ok", jalon.approve("go")))
        await jalon.keyed("a", pay("a"))
        asking.cancel()
        left_open = asyncio.create_task(jalon.keyed("left", jalon.approve("left")))
        await jalon.keyed("b", pay("b"))
        return left_open.done()

    call, seen = then_parks(code)
    assert not (await world.run(call)).requests
    assert not (await world.resume()).requests
    assert seen == [False, False]


async def test_a_time_out_that_fires_only_in_the_replay_does_not_change_the_result(world, pay):
    delays = iter([0, 0.1])

    async def late():
        await asyncio.sleep(next(delays))
        return await jalon.keyed("first", pay("first"))

    @jalon.step(effect="none")
    async def second() -> str:
        await until(lambda: world.effects)
        return "second"

    async def code():
        timeout = 0.01 if world.effects else 30
        return await asyncio.gather(late(), asyncio.wait_for(jalon.keyed("second", second()), timeout))

    call, seen = then_parks(code)
    await world.run(call)
    await world.resume()
    assert seen == [["first", "second"]] * 2


async def test_a_call_made_after_a_wait_of_the_codes_own_is_waited_for_in_the_replay(world, pay):
    @jalon.step(effect="none")
    async def slow() -> str:
        await until(lambda: world.effects)
        return "slow"

    async def code():
        task = asyncio.create_task(jalon.keyed("slow", slow()))
        done, _ = await asyncio.wait([task], timeout=0.4)
        return bool(done), await jalon.keyed("nudge", pay("nudge")), await task

    call, seen = then_parks(code)
    await world.run(call)
    assert (await world.resume()).state == "waiting"
    assert seen == [(False, "nudge", "slow")] * 2


@pytest.mark.parametrize(
    ("edited", "said"),
    [
        ({"a": "a", "b": "other"}, r'journal has step pay\({"what":"b"}\), but the code now asks for step pay.*other'),
        ({"a": "a", "c": "c"}, r"key 'b', but the code no longer asks for it. It asks for step pay.* the key 'c'"),
        ({"a": "a"}, r"key 'b', but the code no longer asks for it"),
    ],
)
async def test_changed_code_diverges_before_any_new_effect_and_goes_on_once_restored(world, pay, edited, said):
    calls = {"a": "a", "b": "b"}

    async def code():
        await asyncio.gather(*(jalon.keyed(key, pay(what)) for key, what in calls.items()))
        await jalon.keyed("ok", jalon.approve("go"))
        return await jalon.keyed("last", pay("last"))

    await world.run(embedding_of(code))
    await world.approve("r1")
    original, calls = calls, edited
    assert (await world.replay()).verdict == "diverged"
    run = await world.resume()
    assert run.reason == "diverged"
    assert pytest.RaisesExc(match=said).matches(Exception(run.error)), run.error
    assert world.effects == ["a", "b"]
    calls = original
    assert (await world.resume()).result == "last"


async def test_a_renamed_key_does_not_repeat_an_effect_that_is_in_doubt(world):
    key = "old"

    @jalon.step
    async def charge() -> None:
        world.crash_once("charge")

    async def code():
        await jalon.keyed(key, charge())

    await world.crash(embedding_of(code))
    key = "new"
    assert ((await world.resume()).reason, world.effects) == ("diverged", ["charge"])


async def test_patches_logs_and_the_status_know_what_is_a_replay(world, pay, caplog):
    is_deployed = False

    async def code():
        jalon.status(stage="first")
        jalon.log("a line")
        jalon.logger.warning("a record")
        if is_deployed and await jalon.patched("extra"):
            await jalon.keyed("extra", pay("extra"))
        await jalon.keyed("a", pay("a"))
        jalon.status(stage="second")
        await jalon.keyed("ok", jalon.approve("go"))
        return await jalon.patched("later")

    with caplog.at_level(logging.WARNING):
        await world.run(embedding_of(code))
        is_deployed = True
        await world.approve("r1")
        assert ((await world.resume()).result, world.effects) == (True, ["a"])
    async with world.engine() as engine:
        said = [event.what for event in await engine.logs("run")]
    assert (said.count("a line"), said.count("status"), len(caplog.records)) == (1, 2, 1)


async def test_a_keyed_call_sees_its_callers_context_variables(world):
    tenant = contextvars.ContextVar("tenant")

    @jalon.step(effect="none")
    def read() -> str:
        return tenant.get()

    async def as_tenant(name):
        tenant.set(name)
        return await jalon.keyed(name, read())

    async def code():
        return await asyncio.gather(as_tenant("a"), as_tenant("b"))

    assert (await world.run(embedding_of(code))).result == ["a", "b"]


class Declined(Exception):
    pass


@pytest.mark.parametrize("together", ["gather", "task group"])
@pytest.mark.parametrize("raises", [(), [Declined]])
async def test_a_resume_retries_the_failed_call_and_goes_on_with_those_cancelled_for_it(world, pay, together, raises):
    @jalon.step(effect="none", raises=raises)
    async def flaky() -> str:
        await until(lambda: world.effects)
        if "mended" not in world.effects:
            raise Declined
        return "worked"

    async def code():
        calls = [jalon.keyed("flaky", flaky()), jalon.keyed("pay", pay("paid")), jalon.keyed("ask", jalon.ask("Who?"))]
        if together == "gather":
            return await asyncio.gather(*calls)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
        return [task.result() for task in tasks]

    run = await world.run(embedding_of(code))
    assert (run.reason, run.requests) == ("failed", [])
    world.mark("mended")
    [request] = (await world.resume()).requests
    await world.reply(request.id, "Ada")
    assert (await world.resume()).result == ["worked", "paid", "Ada"]
    assert world.effects == ["paid", "mended"]
    assert (await world.replay()).verdict == "identical"


async def test_a_resume_refuses_after_a_compensation_in_the_embedded_code(world, pay):
    @jalon.step
    async def ship() -> None:
        raise ValueError

    async def code():
        try:
            await jalon.keyed("ship", ship())
        except jalon.StepFailed:
            await jalon.keyed("refund", pay("refund"))
            raise

    await world.run(embedding_of(code))
    with pytest.raises(jalon.Refused, match="The step pay ran after the failure"):
        await world.resume()


async def test_a_bug_in_the_embedded_code_can_be_mended_and_resumed(world, pay):
    known = {}

    async def buggy():
        return known[await jalon.keyed("a", pay("a"))]

    async def code():
        async with asyncio.TaskGroup() as group:
            asking, looking = group.create_task(jalon.keyed("ask", jalon.ask("Who?"))), group.create_task(buggy())
        return await jalon.keyed("b", pay(looking.result() + asking.result()))

    assert "KeyError" in (await world.run(embedding_of(code))).error
    known["a"] = "to "
    [request] = (await world.resume()).requests
    await world.reply(request.id, "Ada")
    assert ((await world.resume()).result, world.effects) == ("to Ada", ["a", "to Ada"])


async def test_budgets_and_limiters_hold(world):
    at_work = []

    @jalon.step(effect="none", limiter=jalon.Limiter("embedded", concurrency=2))
    async def work(number: int) -> int:
        at_work.append(number)
        await asyncio.sleep(0.01)
        most = len(at_work)
        at_work.remove(number)
        return most

    async def code():
        return max(await asyncio.gather(*(jalon.keyed(str(number), work(number)) for number in range(6))))

    assert (await world.run(embedding_of(code), limits=jalon.Limits(max_steps=4))).reason == "budget"
    assert (await world.resume(limits=jalon.Limits(max_steps=6))).result <= 2


async def test_a_fork_keeps_the_calls_before_its_point(world, pay):
    async def code():
        return [await jalon.keyed(key, pay(key)) for key in "abc"]

    await world.run(embedding_of(code))
    async with world.engine() as engine:
        after_a = next(place for place in await engine.checkpoints("run") if "pay done" in place.text)
        fork = await engine.fork("run", at=after_a.seq)
        assert (await engine.resume(fork.id)).result == ["a", "b", "c"]
    assert world.effects == ["a", "b", "c", "b", "c"]


@pytest.mark.chaos
async def test_the_crash_sweep_passes():
    @jalon.step
    async def pay(what: str) -> str:
        jalon.current().resources.append(what)
        await asyncio.sleep(0)
        return what

    async def approved():
        await jalon.keyed("ok", jalon.approve("go"))
        return await jalon.keyed("c", pay("c"))

    async def code():
        return await asyncio.gather(jalon.keyed("a", pay("a")), jalon.keyed("b", pay("b")), approved())

    report = await crash_sweep(
        embedding_of(code), script=Script(approve=True), setup=list, check=lambda _, paid: sorted(paid) == list("abc")
    )
    assert len(report.points) > 30
    assert not report.missed


async def test_a_turn_or_a_limit_that_does_not_fit_is_refused(world):
    @jalon.step(effect="none")
    def model() -> None:
        jalon.current().record_turn("helper", [{"role": "robot"}])

    async def code():
        await jalon.keyed("model", model())

    assert "The turn that model records doesn't fit" in (await world.run(embedding_of(code))).error
    with pytest.raises(jalon.InvalidInput, match="counts_toward is one of max_provider_calls"):
        jalon.step(counts_toward="max_steps")


async def test_mistakes_fail_the_run_with_advice_even_if_the_code_catches_them(tmp_path, pay):
    async def twice():
        await asyncio.gather(*(jalon.keyed("same", jalon.approve(n)) for n in (1, 2)), return_exceptions=True)

    async def no_key():
        with suppress(Exception):
            await pay("a")
        await jalon.keyed("b", pay("b"))

    async def no_call():
        await jalon.keyed("a", asyncio.sleep(0))

    async def empty_key():
        await jalon.keyed("", pay("a"))

    async def cancels_itself():
        raise asyncio.CancelledError

    @jalon.workflow
    async def not_embedded():
        await jalon.keyed("a", pay("a"))

    @jalon.workflow
    async def not_called():
        await jalon.embed(twice)

    mistakes = {
        "Two calls with the key 'same' are in flight": embedding_of(twice),
        'Write: await jalon.keyed("a key", pay(...))': embedding_of(no_key),
        "Decorate the function": embedding_of(no_call),
        "A call's key is text": embedding_of(empty_key),
        "CancelledError of its own": embedding_of(cancels_itself),
        "is for the code that jalon.embed runs": not_embedded(),
        "takes a coroutine": not_called(),
    }
    async with jalon.Engine(tmp_path / "mistakes.db") as engine:
        for advice, call in mistakes.items():
            run = await engine.run(call)
            assert (run.reason, advice in run.error, run.requests) == ("failed", True, []), run.error
    assert not (tmp_path / "effects").read_text()
