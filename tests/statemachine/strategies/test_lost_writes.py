"""A write that may have taken effect is never called a failure, fallen back on, or silently repeated."""

import sys

import pytest
from support.programs import TOKEN, writes

SOURCE = """
    tool Pay
        takes n as Int
        gives Text
    function Spare
        gives Text
        do
            give "spare"
    skill Try
        takes ns as List of Int
        gives Text
        uses Pay
        on failure FAMILY
            fallback Spare
        do
            parallel Pay
                each n in ns
                with n as n
                max_concurrency 2
                max_items 2
                into paid
            give join(paid, "")
"""
LOST_ONCE = """
    def pay(n, context):
        if n == 1 and context["effect"]["attempt_index"] == 1:
            mark("paid")
            THEN
            raise ConnectionError
        raise jalon.NotApplied("refused")
"""


@pytest.fixture(autouse=True)
def _program(shop):
    shop.source(SOURCE.replace("FAMILY", "handler"))


def kinds(run):
    return [request.kind for request in run.requests]


async def test_a_retry_that_did_nothing_does_not_speak_for_the_lost_attempt(shop, world):
    shop.handlers(LOST_ONCE.replace("THEN", "pass"))
    shop.bind("Pay", writes("idempotency_key"))
    assert kinds(await world.run(shop.call({"ns": [1]}, "Try"))) == ["doubt"]
    await world.resolve("r1", retry=True)
    assert (await world.resume()).result == "spare"


async def test_nor_does_a_retry_that_has_lost_its_authority(shop, world):
    shop.source(SOURCE.replace("FAMILY", "authority"))
    shop.handlers(LOST_ONCE.replace("THEN", f"os.remove({str(shop.folder / 'manifest.json')!r})"))
    shop.bind("Pay", writes("idempotency_key"))
    (doubt,) = (await world.run(shop.call({"ns": [1]}, "Try"))).requests
    assert "may no longer be run again" in doubt.subject["why"]


async def test_a_sibling_that_fails_before_the_retry_lets_nothing_fall_back(shop, world):
    shop.handlers("""
        async def pay(n):
            raise ConnectionError if n == 1 else jalon.NotApplied("refused")
    """)
    shop.bind("Pay", writes("idempotency_key"))
    assert (await world.run(shop.call({"ns": [1, 2]}, "Try"))).reason == "failed"


async def test_an_idempotent_write_that_times_out_is_tried_again_and_then_in_doubt(shop, world):
    shop.handlers("""
        async def pay(n):
            mark("paid")
            jalon.current().scope.execution.clock.advance("1m")
            await asyncio.Event().wait()
    """)
    shop.bind("Pay", writes("idempotency_key"))
    assert (kinds(await world.run(shop.call({"ns": [1]}, "Try"))), world.effects) == (["doubt"], ["paid"] * 3)


@pytest.mark.parametrize(
    "handler",
    [
        "def pay(n):\n    sys.exit(os.environ['THE_TOKEN'])",
        "async def pay(n):\n    raise asyncio.CancelledError(os.environ['THE_TOKEN'])",
    ],
)
async def test_a_python_write_that_ends_oddly_is_in_doubt_and_shows_no_secret(shop, world, monkeypatch, handler):
    shop.secret(monkeypatch)
    shop.handlers(handler)
    shop.bind("Pay", writes())
    (doubt,) = (await world.run(shop.call({"ns": [1]}, "Try"))).requests
    assert "[redacted]" in doubt.subject["why"]
    assert TOKEN not in doubt.subject["why"]


@pytest.mark.parametrize(("finds", "result", "tries"), [("return 'x'", "x", 1), ("raise jalon.NotApplied", "spare", 3)])
async def test_a_python_write_that_raises_is_reconciled(shop, world, finds, result, tries):
    shop.handlers(f"def pay(n):\n    mark('try')\n    raise ConnectionError\ndef paid(n):\n    {finds}")
    handler = {"kind": "python", "target": "handlers.py:pay", "reconcile": "handlers.py:paid"}
    shop.bind("Pay", writes("reconcile"), handler=handler)
    assert ((await world.run(shop.call({"ns": [1]}, "Try"))).result, len(world.effects)) == (result, tries)


async def test_a_tool_that_declares_nothing_is_not_repeated_after_a_crash(shop, world):
    shop.handlers("from support.world import Crash\ndef pay(n):\n    mark('paid')\n    raise Crash")
    shop.bind("Pay", None)
    await world.crash(shop.call({"ns": [1]}, "Try"))
    assert (kinds(await world.resume()), world.effects) == (["doubt"], ["paid"])


async def test_a_tool_that_declares_nothing_needs_a_reply_but_no_receipt(shop, world):
    async with world.engine() as engine:

        async def run(prints):
            handler = {"kind": "process", "command": sys.executable, "args": ["-Sc", f"print({prints!r})"]}
            shop.bind("Pay", None, handler=handler)
            return await engine.run(shop.call({"ns": [1]}, "Try"))

        assert (await run('{"ok": true, "value": "x"}')).result == "x"
        assert (await run('{"ok": false}')).result == "spare"
        assert kinds(await run("")) == ["doubt"]
