"""Deciding from a script, through a pointer to the run."""

import pytest

import jalon
from jalon.specs.hosting.options import Options
from jalon.statemachine.strategies import pointers

SOURCE = """
    strategy Main
        do
            human.approve
                with context as 100
                with distinct_from as "initiator"
"""


async def paused(shop, world):
    shop.source(SOURCE)
    run = await world.run(shop.call())
    pointers.write_pointer(shop.folder / "at.json", run)
    return run, pointers.read_pointer(shop.folder / "at.json")


async def test_the_host_may_deny_but_does_not_count_as_a_second_person(shop, world):
    _, pointer = await paused(shop, world)
    async with world.engine() as engine:
        with pytest.raises(jalon.Refused, match="--as NAME"):
            await pointers.decide(engine, pointer, {"/:0": "approved"})
        await pointers.decide(engine, pointer, {"/:0": "rejected"})
    assert (await world.resume()).reason == "rejected"


async def test_a_pointer_to_another_strategy_is_refused(shop, world):
    run, _ = await paused(shop, world)
    for entry in ("Main", "strategy:t/Main"):
        pointers.check_options(run, entry, Options(), [])
    with pytest.raises(jalon.InvalidInput, match="not of Other"):
        pointers.check_options(run, "Other", Options(), [])
