import asyncio
import json
import threading
from contextlib import suppress

import pytest
from support.liveness import wait_for
from support.project import KILLED
from support.world import until

import jalon


def test_a_kill_between_retries_keeps_the_count_and_the_wake_time(project):
    project.write("""
        @jalon.step(effect="none", retries=jalon.Retry(2, wait=2, factor=0.01))
        def flaky():
            probe.mark(f"{jalon.current().attempt} {time.time_ns() // 1000}")
            raise OSError("down")

        @jalon.workflow
        async def main(): await flaky()
    """)
    process = project.start()
    wait_for(lambda: project.effects and "attempt_failed" in project.jalon("logs", "run", "--json").stdout)
    process.kill()
    project.finish(process, KILLED)
    assert "OSError: down" in project.resume(code=1)["error"]
    attempts, times = zip(*(map(int, effect.split()) for effect in project.effects), strict=True)
    entries = [json.loads(line)["entry"] for line in project.jalon("logs", "run", "--json").stdout.splitlines()]
    wake_times = [entry["retry_at"] for entry in entries if "retry_at" in entry]
    assert attempts == (1, 2, 3)
    assert len(wake_times) == 2 and times[1] >= wake_times[0]


async def test_a_far_retry_parks_the_run_until_its_time(world):
    @jalon.step(effect="none", retries=jalon.Retry(1, wait="1h"))
    def flaky() -> int:
        world.mark("try")
        return 1 // (jalon.current().attempt - 1)

    @jalon.workflow
    async def main():
        return await flaky()

    await world.run(main())
    world.clock.advance("50m")
    assert ((await world.resume()).state, len(world.effects)) == ("waiting", 1)
    world.clock.advance("10m")
    assert (await world.resume()).result == 1


@pytest.mark.parametrize("nested", [False, True])
async def test_a_resume_after_a_compensation_is_refused(world, nested):
    @jalon.step
    def do(what: str):
        world.mark(what)

    @jalon.step(name="release")
    def release():
        world.mark("release")

    @jalon.step
    def charge():
        world.mark("charge")
        raise ValueError("declined")

    @jalon.workflow
    async def charging():
        await charge()

    @jalon.workflow
    async def main():
        await do("reserve")
        try:
            await (jalon.gather(charging()) if nested else charge())
        except jalon.StepFailed:
            await release()
            raise

    failed = await world.run(main())
    with pytest.raises(jalon.Refused, match="The step release ran after the failure"):
        await world.resume()
    assert world.effects == ["reserve", "charge", "release"]
    assert (await world.inspect()).head == failed.head


async def test_a_once_step_that_raises_is_not_retried_and_the_error_says_why(world):
    @jalon.step(retries=3)
    def write():
        world.mark("write")
        raise TimeoutError("no reply")

    @jalon.workflow
    async def main():
        await write()

    run = await world.run(main())
    assert (run.reason, world.effects) == ("failed", ["write"])
    assert "NotApplied" in run.error


@pytest.mark.parametrize("said_by", ["step", "reconcile"])
async def test_a_once_step_is_retried_after_not_applied(world, said_by):
    @jalon.step(retries=jalon.Retry(3, wait=0))
    def write() -> int:
        if jalon.current().attempt < 3:
            raise jalon.NotApplied if said_by == "step" else OSError
        world.mark("write")
        return jalon.current().attempt

    @write.reconcile
    def written() -> int:
        world.mark("asked")
        raise jalon.NotApplied

    @jalon.workflow
    async def main():
        return await write()

    assert (await world.run(main())).result == 3
    assert world.effects == ["asked"] * 2 * (said_by == "reconcile") + ["write"]


async def test_a_thread_that_outlives_its_time_out_has_its_result_recorded(world):
    release = threading.Event()

    @jalon.step(timeout="1m", retries=2)
    def slow() -> str:
        world.mark("start")
        release.wait()
        return "late"

    @jalon.workflow
    async def main():
        return await slow()

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    world.clock.advance("2m")

    async def has_outlived():
        return any("outlived" in event.text for event in await world.logs())

    await until(has_outlived)
    assert (await world.inspect()).requests == []
    release.set()
    assert ((await running).result, world.effects) == ("late", ["start"])


@pytest.mark.parametrize(
    ("effect", "attempts", "reason"), [("none", 2, "failed"), ("idempotent", 2, None), ("once", 1, None)]
)
async def test_an_async_step_that_times_out_follows_its_effect(world, effect, attempts, reason):
    @jalon.step(effect=effect, timeout=0.01, retries=jalon.Retry(1, wait=0))
    async def hang():
        world.mark("start")
        await asyncio.Event().wait()

    @jalon.workflow
    async def main():
        await hang()

    run = await world.run(main())
    assert (len(world.effects), run.reason) == (attempts, reason)
    assert [request.kind for request in run.requests] == ["doubt"] * (effect != "none")


async def test_a_resume_asks_reconcile_before_it_retries_a_failure(world):
    @jalon.step
    def write() -> str:
        world.mark("write")
        raise OSError("reset after sending")

    @write.reconcile
    def check() -> str:
        return "it had landed"

    @jalon.workflow
    async def main():
        return await write()

    assert (await world.run(main())).reason == "failed"
    assert ((await world.resume()).result, world.effects) == ("it had landed", ["write"])


async def test_reconcile_waits_for_a_thread_that_a_timed_out_async_step_started(world):
    release = threading.Event()

    @jalon.step(timeout="1m", retries=1)
    async def write():
        try:
            await asyncio.to_thread(lambda: (world.mark("began"), release.wait(), world.mark("written")))
        finally:
            world.mark("cancelled")

    @write.reconcile
    def written():
        if "written" not in world.effects:
            raise jalon.NotApplied

    @jalon.workflow
    async def main():
        await write()

    running = asyncio.create_task(world.run(main()))
    await until(lambda: world.effects)
    world.clock.advance("2m")
    await until(lambda: "cancelled" in world.effects)
    await world.signal("a round trip, for a retry to show itself")
    release.set()
    assert ((await running).state, world.effects) == ("done", ["began", "cancelled", "written"])


async def test_a_retry_of_an_unknown_outcome_that_is_left_behind_opens_a_doubt(world):
    @jalon.step(effect="idempotent", retries=jalon.Retry(1, wait="1h"))
    async def pay():
        world.mark("pay")
        raise jalon.OutcomeUnknown("no reply")

    @jalon.step(effect="none")
    async def check():
        await until(lambda: world.effects)
        raise ValueError

    @jalon.workflow
    async def main():
        with suppress(jalon.StepFailed):
            await jalon.gather(pay(), check())

    [doubt] = (await world.run(main())).requests
    assert (doubt.kind, doubt.subject["step"]) == ("doubt", "pay") and "no reply" in doubt.subject["why"]
    await world.resolve(doubt.id, applied=None)
    assert ((await world.resume()).state, world.effects) == ("done", ["pay"])


async def test_an_unknown_outcome_that_the_retry_policy_leaves_out_is_a_doubt_and_no_failure(world):
    @jalon.step(effect="idempotent", retries=jalon.Retry(3, on=ConnectionError))
    async def pay():
        raise jalon.OutcomeUnknown

    @jalon.workflow
    async def main():
        await pay()

    assert [request.kind for request in (await world.run(main())).requests] == ["doubt"]
