import asyncio
import itertools
import json
from collections import Counter

import pytest
from support.project import KILLED
from support.world import until

import jalon


@pytest.fixture
def echo(world):
    @jalon.step
    async def echo(what: int | str) -> int | str:
        world.mark(what)
        return what

    return echo


def test_nested_groups_resume_to_the_same_result_whatever_the_delays(project):
    project.write("""
        DELAYS = random.Random(7).sample(range(40), 40)[:: -1 if probe.exists("died") else 1]

        @jalon.step(effect="none")
        async def work(number: int) -> int:
            await asyncio.sleep(DELAYS[number] / 500)
            return number

        @jalon.step(effect="idempotent")
        def note(text: str):
            probe.mark(text)

        @jalon.step(effect="none")
        def die(): probe.die_once()

        @jalon.workflow
        async def inner(base: int) -> list:
            winner = await jalon.race(work(base), work(base + 1))
            probe.mark(f"winner {base} {winner}")
            values = await jalon.parallel(work, range(base + 2, base + 8), max_concurrency=2)
            await note(f"end {base}")
            if base == 20:
                await die()
            return [winner, values]

        @jalon.workflow
        async def main() -> list:
            return await jalon.parallel(inner, [0, 10, 20, 30], max_concurrency=2)
    """)
    project.run(code=KILLED)
    before = project.jalon("logs", "run", "--json").stdout
    result = project.resume()["result"]
    assert [values for _, values in result] == [list(range(base + 2, base + 8)) for base in (0, 10, 20, 30)]
    assert project.effects.count("end 20") == 1
    winners = [effect for effect in project.effects if effect.startswith("winner 20")]
    assert winners == [f"winner 20 {tuple(result[2][0])}"] * 2
    entries = [json.loads(line)["entry"] for line in project.jalon("logs", "run", "--json").stdout.splitlines()]
    finished = set()
    for entry in entries:
        place = (entry.get("path"), entry.get("position"))
        assert not (entry["type"] == "step_started" and place in finished), entry
        finished |= {place} if entry["type"] == "step_finished" else set()
    assert len(entries) > len(before.splitlines())


async def test_a_group_reached_three_times_gives_three_fresh_results(world, echo):
    @jalon.workflow
    async def main() -> list[list[int]]:
        results = []
        for base in (0, 10, 20):
            results.append(await jalon.parallel(echo, [base, base + 1]))
            await jalon.approve(base)
        return results

    await world.run(main())
    for request in ("r1", "r2", "r3"):
        await world.approve(request)
        run = await world.resume()
    assert run.result == [[0, 1], [10, 11], [20, 21]]
    assert len(world.effects) == 6


async def test_a_waiting_branch_gives_its_seat_back_and_a_sleeping_one_keeps_it(world, echo):
    @jalon.workflow
    async def branch(how: str):
        await {"asks": lambda: jalon.approve("x"), "sleeps": lambda: jalon.sleep("1h")}.get(how, jalon.now)()
        await echo(how)

    @jalon.workflow
    async def main():
        await jalon.parallel(branch, ["asks", "first", "sleeps", "last"], max_concurrency=1)

    run = await world.run(main())
    assert world.effects == ["first"]
    assert [child.state for child in run.agents] == ["waiting", "done", "waiting", "pending"]
    world.clock.advance("1h")
    await world.resume()
    assert world.effects == ["first", "sleeps", "last"]


async def test_a_slow_branch_does_not_hold_up_its_siblings(world, echo):
    @jalon.step
    async def slow():
        await until(lambda: len(world.effects) == 20)

    @jalon.workflow
    async def main():
        await jalon.parallel(lambda number: echo(number) if number else slow(), range(21), max_concurrency=2)

    assert (await world.run(main())).state == "done"


@pytest.mark.parametrize(("width", "host", "most"), [(3, None, 3), (40, None, 40), (40, 5, 5)])
async def test_concurrency_stays_within_the_groups_and_the_hosts_bounds(world, width, host, most):
    flying, seen = set(), []

    @jalon.step
    async def work(number: int):
        flying.add(number)
        seen.append(len(flying))
        await until(lambda: max(seen) >= most)
        flying.remove(number)

    @jalon.workflow
    async def gated(number: int):
        await jalon.signal("go")
        await work(number)

    @jalon.workflow
    async def main():
        await jalon.parallel(gated, range(50), max_concurrency=width)

    async with world.engine() as engine:
        await engine.run(main(), id="run", limits=jalon.Limits(max_external_calls=host))
        for _ in range(50):
            await engine.signal("run", "go")
        assert (await engine.resume("run")).state == "done"
    assert max(seen) == most


async def test_one_of_sixteen_branches_gets_the_last_call_of_a_budget(world, echo):
    @jalon.workflow(limits=jalon.Limits(max_steps=2))
    async def main() -> list[int]:
        await echo("first")
        return await jalon.parallel(echo, range(16))

    run = await world.run(main())
    assert (run.reason, len(world.effects)) == ("budget", 2)
    assert "max_steps=2" in run.error
    taken = world.effects
    assert ((await world.resume()).reason, world.effects) == ("budget", taken)
    assert (await world.resume(limits=jalon.Limits(max_steps=17))).result == list(range(16))
    assert set(Counter(world.effects).values()) == {1}


async def test_a_childs_limits_tighten_its_subtree_only(world, echo):
    @jalon.workflow(limits=jalon.Limits(max_steps=2))
    async def greedy():
        for number in itertools.count():
            try:
                await echo(number)
            except Exception:
                world.mark("caught its own budget")

    @jalon.workflow(limits=jalon.Limits(max_steps=3))
    async def main():
        try:
            await greedy()
        except jalon.StepFailed as failure:
            await echo(failure.type)
        await echo("one too many")

    assert (await world.run(main())).reason == "budget"
    assert world.effects == ["0", "1", "StepBudgetExceeded"]


async def test_a_timeout_counts_waiting_and_max_run_ms_does_not(world):
    @jalon.step(effect="none")
    async def work():
        world.clock.advance("2m")
        await asyncio.Event().wait()

    @jalon.workflow(limits=jalon.Limits(max_run_ms=60_000))
    async def main():
        await jalon.approve("x")
        await work()

    await world.run(main(), timeout="2h")
    world.clock.advance("1h")
    assert (await world.resume()).state == "waiting"
    world.clock.advance("1h")
    assert (await world.resume()).reason == "timeout"
    await world.approve("r1")
    run = await world.resume(timeout="1h")
    assert run.reason == "budget" and "max_run_ms" in run.error


async def test_after_a_fix_only_the_failed_branches_are_retried_and_requests_keep_their_ids(world, echo):
    broken = True

    @jalon.step
    async def fragile(what: str):
        world.mark(what)
        await until(lambda: {"b", "c"} <= set(world.effects))
        assert not broken

    @jalon.workflow
    async def asking():
        await echo("a")
        await jalon.approve("x")

    @jalon.workflow
    async def main():
        await jalon.gather(asking(), fragile("b"), fragile("c"))

    failed = await world.run(main())
    assert (failed.reason, [request.id for request in failed.requests]) == ("failed", ["r1"])
    broken = False
    assert (await world.resume()).requests == failed.requests
    assert Counter(world.effects) == {"a": 1, "b": 2, "c": 2}
    await world.approve("r1")
    assert (await world.resume()).state == "done"


async def test_a_caught_error_drains_the_siblings_and_withdraws_their_requests(world, echo):
    @jalon.step
    async def fail():
        await until(lambda: "in flight" in world.effects)
        world.mark("failing")
        raise ValueError

    @jalon.step
    async def slow():
        world.mark("in flight")
        await until(lambda: "failing" in world.effects)
        world.mark("drained")

    @jalon.workflow
    async def two_steps():
        await slow()
        await echo("must not start")

    @jalon.workflow
    async def main():
        calls = [jalon.approve("x"), two_steps(), fail(), echo("never admitted")]
        try:
            await jalon.parallel(lambda call: call, calls, max_concurrency=2)
        except jalon.StepFailed:
            await echo("handled")
        await jalon.approve("y")

    assert [request.id for request in (await world.run(main())).requests] == ["r2"]
    await world.approve("r2")
    assert (await world.resume()).state == "done"
    assert world.effects == ["in flight", "failing", "drained", "handled"]


async def test_collected_failures_take_their_items_places_and_stand(world):
    @jalon.workflow
    async def item(number: int) -> int:
        if number < 2:
            await jalon.approve(number, timeout="1h")
        return 6 // (number - 2)

    @jalon.workflow
    async def main() -> list[str]:
        outcomes = await jalon.parallel(item, range(4), errors="collect")
        assert outcomes[2].step == "item" and outcomes[2].matches(ArithmeticError)
        return [type(outcome).__name__ for outcome in outcomes]

    await world.run(main())
    await world.approve("r1", deny=True)
    world.clock.advance("1h")
    assert (await world.resume()).result == ["Rejected", "Expired", "StepFailed", "int"]


@pytest.mark.parametrize(
    ("items", "options", "says"),
    [
        (itertools.count(), {"max_items": 5}, "max_items=5"),
        ([1, 2, 3.5], {}, "Item 2 of jalon.parallel: The argument `what`"),
        ({1, 2}, {}, "sorted"),
        ([1], {"max_concurrency": 0}, "max_concurrency"),
    ],
)
async def test_a_groups_checks_come_before_any_branch(world, echo, items, options, says):
    @jalon.workflow
    async def main():
        await jalon.parallel(echo, items, **options)

    assert says in (await world.run(main())).error
    assert world.effects == []


async def test_children_get_copies_and_empty_groups_are_fine(world):
    @jalon.workflow
    async def spoil(shared: list[int]) -> int:
        shared.append(0)
        return len(shared)

    @jalon.workflow
    async def main() -> list[list[int]]:
        shared = [1]
        return [await jalon.gather(spoil(shared), spoil(shared)), shared, await jalon.parallel(spoil, [])]

    assert (await world.run(main())).result == [[2, 2], [1], []]


async def test_past_the_stated_limits_comes_an_error_that_names_them(world, echo):
    @jalon.workflow
    async def recurse(depth: int) -> int:
        return await recurse(depth - 1) + 1 if depth > 1 else 1

    @jalon.workflow
    async def wide():
        await jalon.gather(*map(echo, range(1025)))

    @jalon.workflow
    async def nested(levels: int):
        await (jalon.parallel(nested, [levels - 1] * 16) if levels else jalon.sleep("1h"))

    async with world.engine() as engine:
        assert (await engine.run(recurse(64))).result == 64
        assert "at most 64 deep" in (await engine.run(recurse(65))).error
        assert "1,024 live branches" in (await engine.run(wide())).error
        assert "max_branches=1024" in (await engine.run(nested(3))).error
    assert world.effects == []


async def test_thousands_of_branches_can_wait_at_once(world):
    @jalon.workflow
    async def main() -> int:
        return len(await jalon.parallel(jalon.approve, range(2000)))

    assert len((await world.run(main())).requests) == 2000
    await world.approve("r1-r2000")
    assert (await world.resume()).result == 2000


async def test_a_sleeping_branch_keeps_its_seat_across_a_restart(world, echo):
    @jalon.workflow
    async def restart(host: str):
        await jalon.approve(host)
        await echo(f"down {host}")
        await jalon.sleep("1h")
        await echo(f"up {host}")

    @jalon.workflow
    async def main():
        await jalon.parallel(restart, "ab", max_concurrency=1)

    await world.run(main())
    for request in ("r2", "r1"):
        await world.approve(request)
        await world.resume()
    world.clock.advance("1h")
    await world.resume()
    assert world.effects == ["down b", "up b", "down a"]
