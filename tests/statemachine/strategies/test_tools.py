"""Handlers, their receipts, and the authority that is checked before each call."""

import json
import sys

import pytest
from support.programs import READS, TOKEN, writes

import jalon

SOURCE = """
    memory Book
    tool Write
        takes n as Int
        gives Text
        uses memory Book write
        requires memory_write, secret_read
        secrets TOKEN
    skill Delegate
        takes n as Int
        gives Text
        uses Write
        memory Book write
        do
            Write
                with n as n
                into written
            give written
    agent Clerk
        takes n as Int
        gives Text
        responsibility "Write."
        uses Delegate
        memory Book write
    strategy Main
        gives Text
        uses Clerk
        do
            Clerk
                with n as 1
                into written
            give written
    strategy Many
        gives List of Text
        uses Write
        memory Book write
        do
            parallel Write
                each n in [1, 2, 3]
                with n as n
                max_concurrency 3
                max_items 3
                into written
            give written
"""
GRANTS = {
    "grants": ["memory_write", "secret_read"],
    "memories": [{"ref": "memory:t/Book", "access": "write"}],
    "secrets": ["TOKEN"],
}
PROCESS = """\
import json, os, sys, time
request = json.loads(sys.stdin.readline())
effect = request.get("effect", {})
with open("effects", "a") as file:
    print(request["operation"], effect.get("effect_id"), file=file)
first = effect.get("attempt_index") == 1
def reply(outcome=None, **fields):
    print(json.dumps(fields | ({"effect_receipt": effect | {"outcome": outcome}} if outcome else {})))
"""


@pytest.fixture(autouse=True)
def _program(shop, monkeypatch):
    shop.source(SOURCE)
    shop.secret(monkeypatch)
    shop.handlers("def write(n):\n    mark(n)\n    return 'ok'")
    shop.save_manifest(agent_secret_scopes={"agent:t/Clerk": ["TOKEN"]})
    shop.bind("Write", writes(), **GRANTS)


def bind_process(shop, body, contract, **binding):
    shop.write("handler.py", PROCESS + body)
    handler = {"kind": "process", "command": sys.executable, "args": ["-S", "handler.py"]}
    shop.bind("Write", contract, handler=handler, **GRANTS, **binding)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"grants": ["memory_write"]}, "ToolCapabilityNotGranted"),
        ({"memories": [{"ref": "memory:t/Book", "access": "read"}]}, "ToolMemoryNotGranted"),
        ({"secrets": []}, "ToolSecretNotGranted"),
        ({"effect_contract": None}, "ToolEffectContractMissing"),
        ({"handler": {"kind": "python", "target": "handlers.py:mark"}}, "must take (n)"),
        ("scopes", "AgentSecretScopeMissing"),
        ("source", "AgentMemoryScopeMissing"),
        ("variable", "SecretNotResolved"),
        ("resource", "ResourceAccessNotGranted"),
    ],
)
async def test_a_call_without_authority_does_nothing(shop, world, monkeypatch, change, code):
    if change == "scopes":
        shop.save_manifest(agent_secret_scopes={})
    elif change == "source":
        shop.source(SOURCE.replace("uses Delegate\n        memory Book write", "uses Delegate"))
    elif change == "variable":
        monkeypatch.delenv("THE_TOKEN")
    elif change == "resource":
        resources = {"memory:t/Book": {"grants": ["memory.read"]}}
        version = {"resource_bindings_schema_version": "touba-resource-bindings-v1"}
        shop.write("resources.json", json.dumps(version | {"resources": resources}))
        shop.options["resource_bindings"] = "resources.json"
    else:
        shop.bind("Write", writes(), **GRANTS | change)
    assert code in (await world.run(shop.call(entry="Main"))).error
    assert world.effects == []


async def test_a_process_sees_only_its_secret_and_can_not_give_it_away(shop, world, monkeypatch):
    shop.secret(monkeypatch, "k9")
    bind_process(shop, "reply(ok=True, value=json.dumps(dict(os.environ) | {'LC_CTYPE': 0}))", READS)
    assert json.loads((await world.run(shop.call(entry="Main"))).result) == {"TOKEN": "[redacted]", "LC_CTYPE": 0}


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("reply(ok=True, value='x')", "effect_receipt is missing"),
        ("effect['effect_id'] = 'other'; reply('applied', ok=True, value='x')", "another call's"),
        ("reply('applied', ok=True, value=3)", "ToolResultInvalid"),
        ("reply('applied', ok=False, error={'code': 'Half'})", "Half"),
        ("print('x' * 5000)", "ToolPayloadTooLarge"),
        ("sys.exit(os.environ['TOKEN'])", "exited with 1"),
    ],
)
async def test_a_write_that_is_not_plainly_confirmed_is_in_doubt(shop, world, body, why):
    bind_process(shop, body, writes(), max_payload_bytes=4000)
    (doubt,) = (await world.run(shop.call(entry="Main"))).requests
    assert why in doubt.subject["why"]
    assert TOKEN not in doubt.subject["why"]
    assert len(world.effects) == 1


async def test_a_write_that_was_not_applied_fails_with_its_code_and_a_resume_retries_it(shop, world):
    body = "reply('not_applied', ok=False, error={'code': 'Closed'}) if first else reply('applied', ok=True, value='x')"
    bind_process(shop, body, writes())
    assert "Write failed: Closed" in (await world.run(shop.call(entry="Main"))).error
    assert (await world.resume()).result == "x"


@pytest.mark.parametrize(
    ("retry_mode", "operations"),
    [("idempotency_key", ["invoke", "invoke"]), ("reconcile", ["invoke", "reconcile", "invoke"])],
)
async def test_a_handler_that_dies_is_tried_again_as_its_contract_allows(shop, world, retry_mode, operations):
    body = "if not first: reply('applied', ok=True, value='x')\n"
    bind_process(
        shop, f"{body}elif request['operation'] != 'invoke': reply('not_applied', ok=False)", writes(retry_mode)
    )
    assert (await world.run(shop.call(entry="Main"))).result == "x"
    assert [effect.split()[0] for effect in world.effects] == operations
    assert len({effect.split()[1] for effect in world.effects}) == 1


async def test_a_read_that_hangs_is_killed(shop, world):
    bind_process(shop, "time.sleep(600)", READS, timeout_ms=100)
    assert "ToolHandlerTimeout" in (await world.run(shop.call(entry="Main"))).error


async def test_writes_to_one_memory_take_turns(shop, world):
    shop.handlers("""
        async def write(n, context):
            mark(f"in {len(context['secrets']['TOKEN'])}")
            await asyncio.to_thread(int)
            mark("out")
            return context["secrets"]["TOKEN"]
    """)
    assert (await world.run(shop.call(entry="Many"))).result == ["[redacted]"] * 3
    assert world.effects == [f"in {len(TOKEN)}", "out"] * 3


async def test_a_gate_is_asked_at_each_call_with_its_arguments(shop, world):
    shop.source(SOURCE.replace("        secrets TOKEN\n", "        secrets TOKEN\n        human.approve\n"))
    run = await world.run(shop.call(entry="Many"))
    assert [request.subject for request in run.requests] == [
        {"tool": "tool:t/Write", "arguments": {"n": n}} for n in (1, 2, 3)
    ]
    await world.approve("r2")
    assert (len((await world.resume()).requests), world.effects) == (2, ["2"])


async def test_an_idempotent_write_that_may_no_longer_be_repeated_is_in_doubt(shop, world):
    shop.handlers("from support.world import Crash\ndef write(n):\n    mark(n)\n    raise Crash")
    shop.bind("Write", writes("idempotency_key"), **GRANTS)
    await world.crash(shop.call(entry="Main"))
    shop.bind("Write", writes("idempotency_key"), **GRANTS | {"grants": []})
    assert [request.kind for request in (await world.resume()).requests] == ["doubt"]
    assert world.effects == ["1"]


@pytest.mark.parametrize(
    ("top", "binding", "meant"),
    [
        ({"run_limit": {"max_steps": 1}}, {}, "run_limits"),
        ({"comment": "ours"}, {"timeout": 5}, "timeout_ms"),
        ({}, {"effect_contract": {"kind": "external_write", "retryMode": "reconcile"}}, "retry_mode"),
    ],
)
async def test_a_misspelt_key_is_not_passed_over(shop, world, top, binding, meant):
    shop.save_manifest(**top)
    shop.bind("Write", writes(), **GRANTS | binding)
    with pytest.raises(jalon.InvalidInput, match=f"Did you mean '{meant}'"):
        await world.run(shop.call(entry="Main"))


async def test_a_handler_that_prints_its_context_shows_no_secret(shop, world):
    shop.handlers("def write(n, context):\n    mark(context)\n    return 'ok'")
    await world.run(shop.call(entry="Main"))
    assert "'TOKEN': '[redacted]'" in world.effects[0]


@pytest.mark.parametrize(("held", "told"), [(b"\xff\xfe", "not UTF-8"), (b" \r\n", "is empty")])
async def test_a_secret_file_that_is_of_no_use_says_why(shop, world, held, told):
    (shop.folder / "token").write_bytes(held)
    secrets = {"TOKEN": {"source": "file", "path": "token"}}
    shop.write("secrets.json", json.dumps({"secrets_version": "touba-secrets-v1", "secrets": secrets}))
    assert told in (await world.run(shop.call(entry="Main"))).error


@pytest.mark.parametrize(
    "secrets", ['{"A": {"source": "file", "path": "a\\u0000"}}', "[" * 100_000], ids=["nul", "deep"]
)
async def test_a_mangled_secrets_file_is_named(shop, world, secrets):
    shop.write("secrets.json", f'{{"secrets_version": "touba-secrets-v1", "secrets": {secrets}}}')
    with pytest.raises(jalon.InvalidInput, match=r"secrets\.json"):
        await world.run(shop.call(entry="Main"))


@pytest.mark.parametrize("option", ["manifest", "secrets", "resource_bindings"])
@pytest.mark.parametrize("held", ["", "\ufeff\r\n", "{}"])
async def test_what_is_advised_for_an_empty_file_can_be_read(shop, world, option, held):
    shop.write("host.json", held)
    with pytest.raises(jalon.InvalidInput, match="it is empty") as caught:
        await world.run(shop.call(entry="Main", **{option: "host.json"}))
    shop.write("host.json", str(caught.value).partition("start from ")[2])
    assert shop.call(entry="Main", **{option: "host.json"}).compiled()


async def test_what_a_handler_logs_holds_no_secret(shop, world):
    shop.handlers("def write(n, context):\n    jalon.log('with ' + context['secrets']['TOKEN'])\n    return 'ok'")
    await world.run(shop.call(entry="Main"))
    assert b"with [redacted]" in b"".join(
        file.read_bytes() for file in shop.folder.glob("journal.db*") if file.is_file()
    )
