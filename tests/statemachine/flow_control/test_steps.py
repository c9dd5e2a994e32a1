"""Limiters on steps. Two engines on one journal stand for two processes, unless a test kills a real one."""

import asyncio
import dataclasses
import logging
import time

import pydantic
import pytest
from formats.restoring import on_both_stores, on_postgres_in_chaos
from support.liveness import wait_for
from support.world import Crash, until

import jalon
from jalon.journal.store.store import Store
from jalon.statemachine.core.operations.limiter import DECLARED
from jalon.testing import Engine, crash_sweep


@on_both_stores
async def test_concurrency_holds_across_engines_and_waiters_go_by_age(world, calls):
    work = calls.workflow(jalon.Limiter("api", concurrency=2))
    async with world.engine() as one, world.engine() as two:
        for label, engine in zip("abcde", (one, two, two, one, two), strict=True):
            await calls.add(engine, work(label))
        assert (calls.begun, await calls.usage(one)) == (["a", "b"], {"api": (2, 3)})
        assert (await one.inspect("c")).waiting_for == [{"kind": "limiter", "name": "api", "until": None}]
        for ended, begun in (("a", "abc"), ("b", "abcd"), ("d", "abcde")):
            calls.let_go(ended)
            await until(lambda begun=begun: len(calls.begun) == len(begun))
            assert (calls.begun, await calls.usage(one)) == (list(begun), {"api": (2, 5 - len(begun))})
        assert (await one.inspect("c")).waiting_for == []
        calls.let_all_go()
        await calls.ended()
        assert await calls.usage(one) == {"api": (0, 0)}
        assert (await one.verify()).ok


@on_both_stores
async def test_waiters_go_by_priority_then_in_turn_among_keys(world, calls):
    work = calls.workflow([jalon.Limiter("api", concurrency=1), jalon.Limiter("tenant", concurrency=1, by="tenant")])
    async with world.engine() as engine:
        for label in ("a1", "a2", "a3", "a4", "b1", "b2", "c1"):
            await calls.add(engine, work(label, label[0]))
        await calls.add(engine, work("a9", "a"), priority=1)
        await calls.add(engine, work("d1", "d"), priority=-1)
        calls.let_all_go()
        await calls.ended()
    assert calls.begun == ["a1", "a9", "b1", "c1", "a2", "b2", "a3", "a4", "d1"]


@on_both_stores
async def test_several_limiters_are_taken_together_or_not_at_all(world, calls):
    left, right = jalon.Limiter("left", concurrency=1), jalon.Limiter("right", concurrency=1)
    async with world.engine() as engine:
        for label, limiter in (("right", right), ("both", [left, right]), ("left", left)):
            await calls.add(engine, calls.workflow(limiter)(label))
        assert (calls.begun, await calls.usage(engine)) == (["right", "left"], {"left": (1, 1), "right": (1, 1)})
        calls.let_go("right")
        await calls.tasks["right"]
        assert await calls.usage(engine) == {"left": (1, 1), "right": (0, 1)}
        calls.let_all_go()
        await calls.ended()


async def test_no_more_than_the_rate_begin_in_any_window(url):
    begun = []

    @jalon.step(effect="none", limiter=jalon.Limiter("api", rate="3/m"))
    async def call(number: int) -> None:
        begun.append(int((engine.now - first).total_seconds()))

    @jalon.workflow
    async def work() -> None:
        await call(0)
        await jalon.sleep(50)
        await jalon.parallel(call, range(6))

    async with Engine(url) as engine:
        first = engine.now
        assert (await engine.run(work(), wait=True)).state == "done"
    assert begun == [0, 50, 50, 60, 110, 110, 120]


@on_both_stores
async def test_a_start_counts_from_when_it_began_and_not_from_its_permit(world, calls):
    work = calls.workflow(jalon.Limiter("api", rate="1/h"))
    calls.let_all_go()
    async with world.engine() as engine:
        await engine.run(work("a"))
        assert (await engine.run(work("b"), id="b")).state == "waiting"
        world.clock.advance("61m")
        assert await engine.resumable() == ["b"]
        world.clock.advance("4s")
        await engine.resume("b")
        world.clock.advance("59m58s")
        assert (await engine.run(work("c"), wait=False, timeout="1s")).reason == "timeout"
    assert calls.begun == ["a", "b"]


@on_both_stores
async def test_a_clock_that_is_set_back_does_not_lengthen_a_window(world, calls):
    work = calls.workflow(jalon.Limiter("api", rate="1/h"))
    calls.let_all_go()
    async with world.engine() as engine:
        await engine.run(work("a"))
        await engine.run(work("b"), id="b")
        world.clock.set_back("5h")
        assert await engine.resumable() == []
        world.clock.advance("61m")
        assert await engine.resumable() == ["b"]


@pytest.mark.parametrize("asked", [600, "10m"])
async def test_a_retry_after_pauses_the_rate_for_that_key_and_for_everyone(url, asked):
    begun = []

    class Busy(Exception):
        retry_after = asked

    limiters = [jalon.Limiter("api", rate="100/s", by="tenant"), jalon.Limiter("all", concurrency=9)]

    @jalon.step(effect="none", limiter=limiters)
    async def call(label: str, tenant: str) -> None:
        begun.append((label, int((engine.now - first).total_seconds())))
        if label == "refused":
            raise Busy

    @jalon.workflow
    async def work(label: str, tenant: str) -> None:
        await call(label, tenant)

    async with Engine(url) as engine:
        first = engine.now
        for label, tenant in (("refused", "a"), ("same key", "a"), ("other key", "b")):
            await engine.run(work(label, tenant))
        [_, api] = await engine.limiters()
        assert [(key.key, (key.paused_until - first).total_seconds()) for key in api.keys] == [("a", 600)]
        await engine.advance()
    assert begun == [("refused", 0), ("other key", 0), ("same key", 600)]


async def test_waiting_uses_no_retry_and_none_of_the_time_out(world, calls):
    limiter = jalon.Limiter("api", concurrency=1)
    async with world.engine() as engine:
        await calls.add(engine, calls.workflow(limiter)("holder"))
        await calls.add(engine, calls.workflow(limiter, timeout="1m")("waiter"))
        world.clock.advance("1h")
        calls.let_all_go()
        assert (await calls.ended())["waiter"].result == "waiter"
        events = [event.what for event in await engine.logs("waiter")]
    assert [what for what in events if what.startswith("call ") and "done" not in what] == [
        "call waits for the limiter api",
        "call started",
    ]


async def test_the_waiters_at_one_key_do_not_use_up_a_runs_external_calls(world, calls):
    work = calls.workflow(jalon.Limiter("tenant", concurrency=1, by="tenant"))

    @jalon.workflow
    async def everyone() -> None:
        await jalon.gather(*(work(label, label[0]) for label in ("a1", "a2", "a3", "b1")))

    running = asyncio.create_task(world.run(everyone(), limits=jalon.Limits(max_external_calls=2)))
    await until(lambda: calls.begun == ["a1", "b1"])
    calls.let_all_go()
    assert (await running).state == "done"


async def test_a_permit_is_not_kept_idle_while_its_run_has_no_external_call_free(world, calls):
    limited, plain = calls.workflow(jalon.Limiter("api", concurrency=1)), calls.workflow(None)

    @jalon.workflow
    async def busy() -> None:
        await jalon.gather(limited("crowded"), plain("slow"))

    async with world.engine() as engine:
        await calls.add(engine, limited("holder"))
        running = asyncio.create_task(engine.run(busy(), limits=jalon.Limits(max_external_calls=1)))
        await until(lambda: "slow" in calls.begun)
        await calls.add(engine, limited("other"))
        calls.let_go("holder")
        await until(lambda: "other" in calls.begun)
        calls.let_all_go()
        assert (await running).state == "done"
    assert calls.begun == ["holder", "slow", "other", "crowded"]


async def test_steps_that_share_a_lock_park_for_a_long_wait_and_still_take_turns():
    begun = []

    @jalon.step(lock="file", limiter=jalon.Limiter("api", rate="2/h"))
    async def call(number: int) -> None:
        begun.append(f"{engine.now.hour} in")
        await asyncio.sleep(0)
        begun.append("out")

    @jalon.workflow
    async def work() -> None:
        await jalon.parallel(call, range(5))

    async with Engine() as engine:
        assert (await engine.run(work(), wait=True)).state == "done"
    assert begun == [text for hour in (0, 0, 1, 1, 2) for text in (f"{hour} in", "out")]


@pytest.mark.parametrize("ending", ["stop", "cancel"])
@on_both_stores
async def test_a_waiter_that_is_stopped_or_cancelled_leaves_the_queue(world, calls, ending):
    work = calls.workflow(jalon.Limiter("api", concurrency=1))
    async with world.engine() as engine:
        for label in ("holder", "live"):
            await calls.add(engine, work(label))
        await calls.add(engine, work("parked"), wait=False)
        world.clock.advance("61s")
        assert (await calls.tasks["parked"]).state == "waiting"
        for label in ("live", "parked"):
            await getattr(engine, ending)(label)
        assert await calls.usage(engine) == {"api": (1, 0)}
        calls.let_all_go()
        await calls.ended()
    assert calls.begun == ["holder"]


@on_both_stores
async def test_a_parked_run_keeps_its_place_and_a_serving_engine_resumes_it(world, calls):
    work = calls.workflow(jalon.Limiter("api", rate="1/h"))
    calls.let_all_go()
    async with world.engine(serve=[work]) as engine:
        for label in "abc":
            await engine.start(work(label), id=label)
            await until(lambda label=label: is_at_rest(engine, label))
        for count, label in enumerate("bc", 2):
            world.clock.advance("61m")
            await engine.result(label)
            assert calls.begun == list("abc"[:count])


async def is_at_rest(engine, run_id):
    run = await engine.inspect(run_id)
    return run.state in ("done", "waiting") and not run.is_owned


@on_both_stores
async def test_parked_runs_that_nobody_resumes_hold_up_others_only_once(world, calls):
    limiter = jalon.Limiter("api", concurrency=1)
    abandoned, wanted = calls.workflow(limiter, "abandoned"), calls.workflow(limiter, "wanted")
    async with world.engine() as engine:
        await calls.add(engine, wanted("holder"))
        for label in "abcdef":
            await calls.add(engine, abandoned(label), wait=False)
        world.clock.advance("61s")
        await asyncio.wait([calls.tasks[label] for label in "abcdef"])
        await calls.add(engine, wanted("live"))
        calls.let_all_go()
        await calls.tasks["holder"]
        assert calls.begun == ["holder"]
        world.clock.advance("6s")
        await calls.tasks["live"]
        while ready := await engine.resumable():
            await engine.resume(ready[0])
        assert await calls.usage(engine) == {"api": (0, 0)}
    assert calls.begun[:2] == ["holder", "live"] and sorted(calls.begun[2:]) == list("abcdef")


async def test_a_backlog_gives_its_slots_to_another_key(world, calls):
    work = calls.workflow(jalon.Limiter("tenant", concurrency=1, by="tenant"))
    calls.let_go("small")
    async with world.engine(serve=[work], concurrency=2) as engine:
        for number in range(60):
            await engine.start(work(f"large {number}", "large"))
        assert await engine.result((await engine.start(work("small", "small"))).id) == "small"
        assert calls.begun == ["large 0", "small"]
        calls.let_all_go()
        await until(lambda: len(calls.begun) == 61)
    assert len(set(calls.begun)) == 61


@on_postgres_in_chaos
def test_the_permits_of_a_killed_process_come_back(project):
    project.write("""
        @jalon.step(limiter=jalon.Limiter("api", concurrency=1))
        async def call(label: str) -> None:
            probe.mark(label)
            await probe.until("never" if label == "holder" else "effects")

        @jalon.workflow
        async def main(label: str) -> None:
            await call(label)
    """)

    def start(label, waiting):
        process = project.spawn("run", "flow.py:main", "-q", "--id", label, "--input", f'{{"label": "{label}"}}')
        wait_for(lambda: [(it["inUse"], it["waiting"]) for it in project.json("limiters")] == [(1, waiting)])
        return process

    holder, doomed, survivor = start("holder", 0), start("doomed", 1), start("survivor", 2)
    assert "api      -     1        -   1       2" in project.jalon("limiters").stdout
    assert "main waits for the limiter api: jalon limiters" in project.jalon("workflow", "survivor").stdout
    doomed.kill()
    doomed.wait()
    holder.kill()
    project.finish(survivor)
    assert project.effects == ["holder", "survivor"]
    # It had only waited, so nothing about it is in doubt.
    assert project.json("resume", "doomed")["state"] == "done"
    assert project.count("tickets") == 0


@on_both_stores
async def test_a_waiter_whose_ticket_was_lost_asks_again(world, calls, monkeypatch):
    monkeypatch.setattr("jalon.statemachine.core.runtime.permits._AUDIT_SECONDS", 0)
    work = calls.workflow(jalon.Limiter("api", concurrency=1))
    async with world.engine() as one, world.engine() as two:
        await calls.add(one, work("holder"))
        await calls.add(two, work("waiter"))
        owner = two._host.journal.owner
        await one._host.transact(lambda store: store.limiter_changes.append(lambda queue: queue.forget_owner(owner)))
        calls.let_all_go()
        assert (await calls.ended())["waiter"].result == "waiter"


async def test_a_reconcile_after_a_crash_waits_for_a_permit(world):
    @jalon.step(limiter=jalon.Limiter("bank", rate="1/h"))
    async def pay() -> None:
        world.crash_once("pay")

    @pay.reconcile
    async def paid() -> None:
        world.mark("look")

    @jalon.workflow
    async def work() -> None:
        await pay()

    await world.crash(work())
    assert ((await world.run(work())).state, world.effects) == ("waiting", ["pay"])
    world.clock.advance("61m")
    assert ((await world.run(work())).state, world.effects) == ("done", ["pay", "look"])


async def test_adding_changing_and_removing_a_limiter_never_diverges(world):
    def declare(limiter):
        @jalon.step(limiter=limiter)
        async def call(number: int) -> None:
            world.mark(number)

        @jalon.workflow
        async def work() -> None:
            for number in range(3):
                await call(number)
                await jalon.signal("go")

        return work()

    await world.run(declare(None))
    for limiter in (jalon.Limiter("api", rate="1/h"), jalon.Limiter("api", rate="1/h")):
        await world.signal("go")
        run = await world.run(declare(limiter))
    assert ([wait["kind"] for wait in run.waiting_for], world.effects) == (["limiter"], ["0", "1"])
    await world.signal("go")
    assert (await world.run(declare(None))).state == "done"
    async with world.engine() as engine:
        assert not (await engine.replay("run")).divergence
        assert [(it.in_use, it.waiting) for it in await engine.limiters()] == [(0, 0)]


@pytest.mark.chaos
async def test_the_crash_sweep_takes_a_workflow_with_limiters():
    @jalon.step(effect="idempotent", limiter=[jalon.Limiter("api", rate="1/h"), jalon.Limiter("one", concurrency=1)])
    async def call(number: int) -> int:
        return number

    @jalon.workflow(limiter=jalon.Limiter("runs", concurrency=1))
    async def work() -> list[int]:
        return await jalon.parallel(call, range(2))

    report = await crash_sweep(work())
    assert (report.run.result, report.missed) == ([0, 1], []) and len(report.points) > 20


@on_both_stores
async def test_a_step_that_does_not_wait_costs_no_further_commit_that_syncs(world, monkeypatch):
    # So that a slow machine doesn't commit an outcome by itself.
    monkeypatch.setattr("jalon.journal.store.writer._LINGER_SECONDS", 60)
    synced, writing = [], Store.writing

    def counting(store, **options):
        context = writing(store, **options)
        synced.append(store.db.must_sync)
        return context

    async def count(limiter):
        @jalon.step(limiter=limiter)
        async def call(number: int) -> None: ...

        @jalon.workflow
        async def work() -> None:
            for number in range(50):
                await call(number)

        synced.clear()
        async with world.engine() as engine:
            await engine.run(work())
        return sum(synced)

    monkeypatch.setattr(Store, "writing", counting)
    monkeypatch.setattr("jalon.journal.store.writer._INLINE_SECONDS", -1)
    assert await count(jalon.Limiter("api", rate="1000/s", concurrency=1)) <= await count(None) + 2


async def test_sqlite_syncs_the_intent_that_follows_a_permit(world):
    levels = []

    @jalon.step(limiter=jalon.Limiter("api", concurrency=1))
    async def call() -> None:
        levels.append(engine._host.journal._store.db.execute("PRAGMA synchronous").fetchone()[0])

    @jalon.workflow
    async def work() -> None:
        await call()
        await call()

    async with world.engine() as engine:
        await engine.run(work())
    assert levels == [2, 2]


@on_both_stores
async def test_the_process_that_started_last_sets_the_bounds(world, calls, caplog, monkeypatch):
    def in_a_process(started_ago, concurrency):
        DECLARED.clear()
        monkeypatch.setattr("jalon.statemachine.core.operations.limiter._STARTED_AT", time.monotonic() - started_ago)
        return calls.workflow(jalon.Limiter("api", concurrency=concurrency))

    async with world.engine() as old, world.engine() as new, world.engine() as oldest:
        first = in_a_process(100, 1)
        for label in "ab":
            await calls.add(old, first(label))
        await calls.add(new, in_a_process(10, 2)("c"))
        await until(lambda: calls.begun == ["a", "b"])
        await calls.add(oldest, in_a_process(1000, 9)("d"))
        assert [(it.concurrency, it.in_use, it.waiting) for it in await old.limiters()] == [(2, 2, 2)]
        calls.let_all_go()
        await calls.ended()
    assert [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING] == [
        "The limiter api now allows 2 at once in every process, since this one started last. It allowed 1 at once.",
        "The limiter api allows 2 at once, as a process that started later declared. This one's 9 at once is not used.",
    ]


@dataclasses.dataclass
class Order:
    customer: str


@pytest.mark.parametrize(
    ("by", "key"),
    [
        ("region", "eu"),
        ("order", '{"customer":"c1"}'),
        (lambda order: order.customer, "c1"),
        (lambda region, order: (region, 7), '["eu",7]'),
        (lambda *arguments: arguments[0].customer, "c1"),
        (lambda region, **others: f"{region}\n{len(others)}", '"eu\\n2"'),
        (lambda order: "é" * 41, 64),
        ("token", 64),
    ],
)
async def test_a_key_comes_from_an_argument_or_a_function(world, by, key):
    @jalon.step(effect="none", limiter=jalon.Limiter("api", concurrency=1, by=by))
    async def call(order: Order, token: pydantic.SecretStr, region: str = "eu") -> list[str]:
        return [key.key for key in (await engine.limiters())[0].keys]

    @jalon.workflow
    async def work() -> list[str]:
        return await call(Order("c1"), pydantic.SecretStr("hunter2"))

    async with world.engine() as engine:
        [found] = (await engine.run(work())).result
    assert found == key or (len(found) <= key and int(found, 16))


async def test_a_key_that_cannot_be_found_fails_the_run_even_if_that_is_caught(world):
    @jalon.step(limiter=jalon.Limiter("api", concurrency=1, by=lambda order: order.costumer))
    async def call(order: Order) -> None:
        raise Crash

    @jalon.workflow
    async def work() -> None:
        try:
            await call(Order("c1"))
        except Exception:
            return

    assert (
        "The limiter api can't find its key in the arguments of call: AttributeError" in (await world.run(work())).error
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"rate": "fast"}, "can't be 'fast'. Write it like 10/s"),
        ({"rate": "0/s"}, "can't be '0/s'"),
        ({"rate": float("inf")}, "can't be inf"),
        ({"concurrency": 0}, "a whole number from 1, not 0"),
        ({"concurrency": True}, "a whole number from 1, not True"),
        ({}, "limits nothing"),
        ({"concurrency": 1, "by": 3}, "by is an argument's name or a function"),
        ({"concurrency": 1, "by": "tennant"}, "no such argument. Its arguments are: label, tenant"),
        ({"concurrency": 1, "by": lambda customer: 1}, "must take the same arguments as call"),
        ({"concurrency": 1, "name": "a\tb"}, "name is a line"),
    ],
)
def test_a_limiter_that_makes_no_sense_is_refused_when_it_is_declared(calls, options, said):
    with pytest.raises(jalon.InvalidInput, match=said):
        calls.workflow(jalon.Limiter(**{"name": "api"} | options))


def test_one_name_has_one_setting_in_a_process(calls):
    jalon.Limiter("api", rate="20/s")
    jalon.Limiter("api", rate=20)
    with pytest.raises(jalon.InvalidInput, match="two settings: 20/s, and 20/s and 8 at once"):
        jalon.Limiter("api", rate="20/s", concurrency=8)
    with pytest.raises(jalon.InvalidInput, match="or a list of them, not 'api'"):
        calls.workflow("api")


async def test_a_batchs_rate_does_not_hold_back_a_row_whose_permit_has_come(world, calls, tmp_path):
    work = calls.workflow(jalon.Limiter("api", rate="1/36h"))
    (rows := tmp_path / "rows.csv").write_text("label\na\nb\nc\n")
    calls.let_all_go()
    async with world.engine(serve=[work]) as engine:
        batch = asyncio.create_task(engine.batch(work, rows, rate="1/d", wait=True))

        async def is_parked():
            return [
                run for run in await engine.runs(workflow="work", state="waiting") if await is_at_rest(engine, run.id)
            ]

        await until(lambda: engine.runs(workflow="work", state="done"))
        world.clock.advance("24h")
        await until(is_parked)
        world.clock.advance("13h")
        await until(lambda: calls.begun == ["a", "b"])
        batch.cancel()
        await asyncio.wait([batch])
