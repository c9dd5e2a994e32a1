"""`parallel`, and each of the host's limits."""

import pytest

import jalon

SOURCE = """
    agent Probe
        takes n as Int
        gives Int
        responsibility "Probe."
    strategy Group
        takes ns as List of Int
        gives List of Int
        uses Probe
        do
            parallel Probe
                each n in ns
                with n as 60 // n
                max_concurrency 4
                max_items 6
                into found
            give found
    strategy Groups
        takes ns as List of Int
        gives List of List of Int
        uses Group
        do
            parallel Group
                each n in ns
                with ns as ns
                max_concurrency 4
                max_items 6
                into found
            give found
    strategy Deep
        takes n as Int
        gives Int
        uses Deep
        do
            if n > 1
                Deep
                    with n as n - 1
                    into below
                give below + 1
            give 1
"""
# Calls end in waves of WIDTH, the latest first, so a narrower limit would hang and a wider one shows.
WAVES = """
    waiting = []
    async def decide(request):
        turn = asyncio.Event()
        waiting.append(turn)
        mark(len(waiting))
        if len(waiting) < WIDTH:
            await turn.wait()
        waiting.remove(turn)
        if waiting:
            waiting[-1].set()
        return answer(request["inputs"]["n"])
"""
FOUR = {"ns": [1, 2, 3, 4]}


@pytest.fixture(autouse=True)
def _program(shop):
    shop.source(SOURCE)
    shop.provider("def decide(request):\n    mark('asked')\n    return answer(request['inputs']['n'])")


@pytest.mark.parametrize(("limits", "width"), [({}, 4), ({"maxConcurrency": 2}, 2), ({"maxExternalCalls": 1}, 1)])
async def test_results_come_in_input_order_within_the_limits(shop, world, limits, width):
    shop.provider(WAVES.replace("WIDTH", str(width)).replace("if len(waiting) <", "if len(marks()) <"))
    assert (await world.run(shop.call(FOUR, "Group", parallel_limits=limits))).result == [60, 30, 20, 15]
    assert max(map(int, world.effects)) == width


async def test_an_empty_list_gives_an_empty_list(shop, world):
    assert (await world.run(shop.call({"ns": []}, "Group"))).result == []


@pytest.mark.parametrize(
    ("ns", "limits", "code"),
    [
        ([1] * 7, {}, "ParallelItemLimitExceeded"),
        ([1] * 3, {"maxItems": 2}, "ParallelItemLimitExceeded"),
        ([1, 0], {}, "in Group at t.tb:"),
        ([1], {"maxDepth": 1}, "InvocationDepthLimitExceeded"),
    ],
)
async def test_a_group_is_refused_before_any_call(shop, world, ns, limits, code):
    assert code in (await world.run(shop.call({"ns": ns}, "Group", parallel_limits=limits))).error
    assert world.effects == []


@pytest.mark.parametrize(
    ("limit", "value", "code", "name"),
    [
        ("maxBranches", 5, "ParallelBranchLimitExceeded", "max_branches"),
        ("maxJournalEntries", 30, "ParallelJournalLimitExceeded", "max_group_entries"),
        ("maxCheckpointBytes", 4000, "ParallelCheckpointLimitExceeded", "max_group_bytes"),
    ],
)
async def test_nested_groups_share_a_limit_that_only_the_host_can_raise(shop, world, limit, value, code, name):
    assert code in (await world.run(shop.call(FOUR, "Groups", parallel_limits={limit: value}))).error
    assert len(world.effects) < 16
    if name != "max_branches":
        assert code in (await world.resume()).error
    assert (await world.resume(limits=jalon.Limits(**{name: 10**6}))).result == [[60, 30, 20, 15]] * 4
    assert len(world.effects) == 16


async def test_calls_nest_64_deep_and_no_deeper(shop, world):
    async with world.engine() as engine:
        assert (await engine.run(shop.call({"n": 64}, "Deep"))).result == 64
        assert "InvocationDepthLimitExceeded" in (await engine.run(shop.call({"n": 65}, "Deep"))).error


@pytest.mark.parametrize("limits", [{"maxDepth": 65}, {"maxItem": 3}, {"maxItems": 0}])
def test_a_limit_that_makes_no_sense_is_refused(shop, limits):
    with pytest.raises(jalon.InvalidInput, match="The limits are maxBranches, "):
        shop.call(FOUR, "Group", parallel_limits=limits)


async def test_inside_a_workflow_a_limit_for_the_whole_run_is_not_passed_over(shop, world):
    @jalon.workflow
    async def outer() -> list[int]:
        return await shop.call(FOUR, "Group", parallel_limits={"maxExternalCalls": 1})

    async with world.engine() as engine:
        run = await engine.run(outer())
        assert ("--limit max_external_calls=1" in run.error, world.effects) == (True, [])
        run = await engine.resume(run.id, limits=jalon.Limits(max_external_calls=1))
        assert run.result == [60, 30, 20, 15]
