"""Deciding from a script, through a pointer to the run."""

import json

import pytest

import jalon
from jalon.specs.hosting.options import Options
from jalon.specs.language.loading import compile_file, dump
from jalon.specs.text import InvalidFile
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


async def test_a_pointer_to_another_program_is_refused(shop, world):
    run, _ = await paused(shop, world)
    (shop.folder / "same.json").write_bytes(dump(compile_file("t.tb")))
    shop.write("other.tb", "module other")
    shop.write("t.tb", "since broken")
    for file in ("t.tb", str(shop.folder / "t.tb"), "same.json"):
        pointers.check_program(run, file)
    for file in ("other.tb", "missing.tb", "flow.py:main"):
        with pytest.raises(jalon.InvalidInput, match=f"t.tb, not of {file}"):
            pointers.check_program(run, file)


async def test_a_pointer_takes_the_runs_own_roots_again_and_no_others(shop, world):
    for name in ("a", "b"):
        (shop.folder / name).mkdir()
    shop.write("b/lib.tb", "module lib\nmemory M")
    shop.source("    import memory M from lib" + SOURCE)
    run = await world.run(shop.call(source_root=["a", "b"]))
    shop.write("copy.json", dump(compile_file("t.tb", source_root="b")).decode())
    pointers.check_program(run, "copy.json")
    pointers.check_options(run, None, Options(source_root=("./a", str(shop.folder / "b"))), ["source_root"])
    for others in ("a", ("b", "a")):
        with pytest.raises(jalon.InvalidInput, match="keeps the source_root"):
            pointers.check_options(run, None, Options(source_root=others), ["source_root"])


@pytest.mark.parametrize("held", ["module t", '{"version": "1.0"}', '{"manifest_version": "touba-manifest-v1"}'])
async def test_a_pointer_replaces_only_a_pointer_or_an_empty_file(shop, world, held):
    run, _ = await paused(shop, world)
    shop.write("mine", held)
    with pytest.raises(jalon.InvalidInput, match="so it is kept"):
        pointers.write_pointer(shop.folder / "mine", run)
    assert (shop.folder / "mine").read_text() == held
    with pytest.raises(InvalidFile, match="not a pointer"):
        pointers.read_pointer(shop.folder / "mine")
    shop.write("mine", "")
    shop.write("sorted.json", json.dumps(json.loads((shop.folder / "at.json").read_text()), sort_keys=True))
    for name in ("mine", "at.json", "sorted.json"):
        pointers.write_pointer(shop.folder / name, run)
        assert pointers.read_pointer(shop.folder / name).id == run.id
