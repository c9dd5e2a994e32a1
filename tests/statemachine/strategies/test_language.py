"""Statements, skills, approvals and limits, as they run."""

import getpass
import json
from contextlib import suppress

import pytest
from support.liveness import wait_for
from support.programs import writes

import jalon
from jalon.cli.display import next_step

LOOKUP = """
    tool Lookup
        takes n as Int
        gives Int
"""


async def test_functions_loops_and_imports_compute_without_a_step(shop, world):
    shop.write(
        "maths.tb",
        "module maths\nenum Sign\n    low\n    high\nfunction Factorial\n    takes n as Int\n    gives Int\n    do\n"
        "        if n < 2\n            give 1\n        Factorial\n            with n as n - 1\n            into rest\n"
        "        give n * rest\n",
    )
    shop.source("""
        import function Factorial from maths
        import type Sign from maths
        strategy Main
            takes rows as List of List of Int, sign as Sign, note as Optional of Text
            gives Text
            do
                for row in rows
                    for n in row
                        Factorial
                            with n as n
                            into product
                        if product > 100
                            match sign
                                case Sign.low
                                    give "low"
                                case Sign.high
                                    if present note as words
                                        give f"{words} {product}"
                give "none"
    """)
    inputs = {"rows": [[], [2, 5, 6]], "sign": "high", "note": {"present": True, "value": "got"}}
    run = await world.run(shop.call(inputs))
    assert (run.result, run.agents) == ("got 120", [])


async def test_inputs_that_do_not_fit_record_nothing(shop, world):
    shop.source("strategy Main\n    takes n as Int\n    do\n        give\n")
    for call, problem in ((shop.call({"n": "1"}), "EntryInputInvalid"), (shop.call(entry="Mian"), "Those of t: Main")):
        with pytest.raises(jalon.InvalidInput, match=problem):
            await world.run(call)
    async with world.engine() as engine:
        assert await engine.runs(all=True) == []


@pytest.mark.parametrize(
    ("limits", "body", "code"),
    [
        ({"max_steps": 50}, "bind x as Int = 1", "StepBudgetExceeded"),
        ({}, 'show\n                with message as "again"', "LoopLimitExceeded"),
    ],
)
async def test_an_endless_loop_ends(shop, world, limits, body, code):
    shop.source(f"strategy Main\n    do\n        while true\n            {body}\n")
    assert code in (await world.run(shop.call(), limits=jalon.Limits(**limits))).error


LASTING = """
    tool Lookup
    agent Judge
        responsibility "Judge."
    strategy Divide
        takes n as Int
        gives Int
        do
            give 1 // n
    strategy Main
        takes n as Int
        uses Divide, Judge, Lookup, Main
        do
            bind share as Int = 6 // n
            if n == 1
                Judge
            if n == 2
                Lookup
            if n == 3
                Main
                    with n as n
            parallel Divide
                each item in [it for it in [0, 4, 5] if it <= n]
                with n as item
                max_concurrency 2
                max_items 2
"""


LASTING_CODES = ["DivisionByZero", "ProviderMissing", "BindingMissing", "DepthLimit", "DivisionByZero", "ItemLimit"]


@pytest.mark.parametrize(("n", "code"), list(enumerate(LASTING_CODES)))
async def test_an_error_that_a_resume_would_meet_again_ends_the_run_for_good(shop, world, n, code):
    shop.source(LASTING)
    run = await world.run(shop.call({"n": n}, "Main", parallel_limits={"maxDepth": 3}))
    assert run.reason == "failed" and code in run.error
    assert list(next_step(run)) == []
    assert (await world.resume()).head == run.head
    async with world.engine() as engine:
        assert (await engine.replay("run")).divergence is None


async def test_a_binding_that_the_manifest_lacks_can_be_added_before_a_resume(shop, world):
    shop.source(LASTING)
    shop.bind("LookUp")
    run = await world.run(shop.call({"n": 2}, "Main"))
    assert "Is tool:t/LookUp meant for it?" in run.error and list(next_step(run))
    shop.handlers("def lookup():\n    mark('looked')")
    shop.bind("Lookup")
    await world.resume()
    assert world.effects == ["looked"]


def test_an_imported_entry_is_named_by_its_reference(shop):
    shop.write("lib.tb", "module lib\nstrategy Other\n    do\n        give")
    shop.source("import strategy Other from lib")
    with pytest.raises(jalon.InvalidInput, match="as strategy:lib/Other"):
        shop.call(entry="Other").compiled()
    assert shop.call(entry="strategy:lib/Other").compiled().name == "Other"


async def test_a_workflow_may_still_be_changed_to_catch_its_program_s_error(shop, world):
    shop.source(LASTING)
    caught = []

    @jalon.workflow
    async def main() -> None:
        with suppress(*caught):
            await shop.call({"n": 0}, "Main")

    assert "DivisionByZero" in (await world.run(main())).error
    caught.append(jalon.StepFailed)
    async with world.engine() as engine:
        await engine.start(main(), id="run")
        assert (await engine.resume("run")).state == "done"


async def test_statements_are_charged_once_across_restarts_and_finished_children(shop, world):
    shop.handlers("def lookup(n):\n    mark(n)\n    return n")
    shop.bind("Lookup")
    shop.source(f"""{LOOKUP}
    skill Busy
        do
            for n in [1, 2, 3]
                bind x as Int = n
    strategy Main
        uses Busy, Lookup
        do
            Busy
            ask
                with prompt as "Go?"
                into word
            Lookup
                with n as 1
    """)
    # Busy is 1 + 3 turns + 3 binds, Main has 3 statements, and the tool is a step.
    await world.run(shop.call(), limits=jalon.Limits(max_steps=10))
    await world.resume()
    await world.reply("r1", "go")
    assert ((await world.resume()).reason, world.effects) == ("budget", [])
    assert (await world.resume(limits=jalon.Limits(max_steps=11))).state == "done"
    assert world.effects == ["1"]


async def test_the_lowest_limit_wins_and_a_manifests_can_be_raised(shop, world):
    shop.handlers("def lookup(n):\n    mark(n)\n    return n")
    shop.bind("Lookup")
    shop.save_manifest(run_limits={"max_tool_calls": 1})
    shop.source(f"""
    limits run
        max_tool_calls as 2
    {LOOKUP}
    strategy Main
        uses Lookup
        do
            for n in [1, 2, 3]
                Lookup
                    with n as n
    """)
    run = await world.run(shop.call(), limits=jalon.Limits(max_tool_calls=9))
    assert "ToolCallBudgetExceeded" in run.error
    assert "manifest.json" in run.error
    shop.write("manifest.json", "{")
    assert "HostFileInvalid" in (await world.resume()).error
    shop.save_manifest(run_limits={"max_tool_calls": 9})
    assert "The program sets it" in (await world.resume()).error
    assert world.effects == ["1", "2"]


SKILL = """
    tool Pay
        gives Int
    agent Judge
        gives Int
        responsibility "Judge."
    function Spare
        takes n as Int
        gives Int
        do
            give n + 100
    skill Try
        takes n as Int
        gives Int
        uses Pay, Judge
        do
            bind share as Int = 6 // n
            if n == 1
                stop
            if n == 2
                Judge
            if n == 3
                human.approve
                    with context as n
            Pay
                into paid
            give paid
        on failure FAMILY
            fallback Spare
    strategy Main
        takes n as Int
        gives Int
        uses Try
        do
            Try
                with n as n
                into result
            give result
"""


@pytest.mark.parametrize(("family", "n"), [("business", 0), ("provider", 2), ("authority", 4), ("handler", 5)])
async def test_a_skill_falls_back_on_its_own_family_alone(shop, world, family, n):
    shop.handlers("def pay():\n    raise jalon.NotApplied('declined')")
    if family == "handler":
        shop.bind("Pay", writes())
    async with world.engine() as engine:
        for declared in ("business", "provider", "authority", "handler"):
            shop.source(SKILL.replace("FAMILY", declared))
            run = await engine.run(shop.call({"n": n}))
            assert (run.result == n + 100) if declared == family else (run.reason == "failed")


async def test_a_fallback_catches_no_stop_denial_or_doubt(shop, world):
    shop.handlers("def pay():\n    mark('paid')\n    raise ConnectionError('no answer')")
    shop.bind("Pay", writes())
    shop.source(SKILL.replace("FAMILY", "business"))
    async with world.engine() as engine:
        assert "explicit_stop" in (await engine.run(shop.call({"n": 1}))).error
        assert (await engine.run(shop.call({"n": 3}, human_decisions={"/0:0": "rejected"}))).reason == "rejected"
    shop.source(SKILL.replace("FAMILY", "handler"))
    assert (await world.run(shop.call({"n": 4}))).requests[0].kind == "doubt"
    await world.resolve("r1", fail=True)
    assert ((await world.resume()).reason, world.effects) == ("failed", ["paid"])


async def test_a_fallback_does_not_run_while_a_sibling_is_in_doubt(shop, world):
    shop.handlers("""
        both = threading.Barrier(2)
        def pay(n):
            both.wait(30)
            raise jalon.NotApplied if n else ConnectionError
        def spare():
            mark("spare")
    """)
    shop.bind("Pay", writes())
    shop.bind("Spare", writes())
    shop.source("""
        tool Pay
            takes n as Int
            gives Int
        tool Spare
            gives Int
        skill Try
            gives Int
            uses Pay, Spare
            do
                parallel Pay
                    each n in [0, 1]
                    with n as n
                    max_concurrency 2
                    max_items 2
                    into paid
                give sum(paid)
            on failure handler
                fallback Spare
    """)
    run = await world.run(shop.call(entry="Try"))
    assert (run.reason, [request.kind for request in run.requests], world.effects) == ("failed", ["doubt"], [])


async def test_approvers_need_their_role_and_must_differ(shop, world):
    gate = """human.approve
                    with context as 1
                    with role as "finance"
                    with distinct_from as "initiator_and_previous"
                    into"""
    shop.source(f"""
        strategy Main
            gives Approval
            do
                {gate} first
                {gate} second
                give second
    """)
    run = await world.run(shop.call(human_decisions={"/:0": "approved"}))
    assert run.requests[0].to_json()["role"] == "finance"
    for signed, problem in (({"by": "a"}, "needs the role"), ({"roles": ["finance"]}, f"{getpass.getuser()} started")):
        with pytest.raises(jalon.Refused, match=problem):
            await world.approve("r1", **signed)
    await world.approve("r1", by="a", roles=["finance"])
    await world.resume()
    with pytest.raises(jalon.Refused, match="A approved r1"):
        await world.approve("r2", by="A", roles=["finance"])
    await world.approve("r2", by="b", roles=["finance"], comment="fine")
    approval = (await world.resume()).result
    assert (approval["request_id"], approval["attested_roles"]) == ("r2", ["finance"])
    assert (approval["subject_ref"]["value"], approval["comment"]["value"]) == ("b", "fine")


async def test_an_expired_approval_takes_its_own_block(shop, world):
    shop.source("""
        strategy Main
            gives Text
            do
                human.review
                    with context as 1
                    with timeout_ms as 90000
                    into review
                    on expired
                        give review.decision
                give "in time"
    """)
    await world.run(shop.call())
    world.clock.advance("91s")
    assert (await world.resume()).result == "expired"


async def test_a_program_in_a_workflow_is_not_changed_by_an_edit(shop, world):
    source = (
        'strategy Main\n    gives Text\n    do\n        ask\n            with prompt as "?"\n            into word\n'
    )
    shop.source(f'{source}        give word ++ "!"\n')

    @jalon.workflow
    async def main() -> str:
        return await shop.call()

    await world.run(main())
    shop.write("t.tb", "broken")
    await world.reply("r1", "yes")
    assert (await world.run(main())).result == "yes!"


@pytest.mark.chaos
def test_a_files_triggers_become_schedules_that_a_worker_fires(project):
    trigger = 'trigger {0}\n    on schedule "{1}"\n    runs strategy Echo\n    with word as "{0}"\n'
    source = "module t\nstrategy Echo\n    takes word as Text\n    gives Text\n    do\n        give word\n"
    file = project.folder / "t.tb"
    file.write_text(source + trigger.format("Often", "every 1s") + trigger.format("Odd", "at 2001-01-01T00:00"))
    assert "In the trigger Odd" in project.jalon("schedule", "add", "echo", "t.tb", code=2).stderr
    file.write_text(source + trigger.format("Often", "every 1s") + trigger.format("Yearly", "0 0 1 1 *"))
    added = project.json("schedule", "add", "echo", "t.tb")
    assert [each["name"] for each in added] == ["echo.Often", "echo.Yearly"]
    updated = project.json("schedule", "update", "echo.Often", "--max-agent-steps", "2")["input"]
    assert (updated["inputs"], updated["options"]) == ({"word": "Often"}, {"max_agent_steps": 2})
    project.spawn("worker")
    wait_for(lambda: project.count("runs WHERE name = 'echo.Often' AND state = 'done'"))
    assert project.json("schedule", "runs", "echo.Often")[-1]["preview"] == "Often"


def test_a_batch_reads_a_record_from_columns_and_pays_once(project):
    (project.folder / "t.tb").write_text(
        "module t\nenum Size\n    small\n    large\ntype Order\n    size is Size\n    count is Int\n        min 1\n"
        "    note is Optional of Text\nstrategy Echo\n    takes order as Order\n    gives Order\n"
        "    do\n        give order\n"
    )
    rows = project.folder / "rows.csv"
    rows.write_text("Size,Count,Note\nsmall,2,\nlarge,0,x\n")
    batch = ["batch", "t.tb", "rows.csv", "--out", "out.jsonl"]
    assert "Line 3: EntryInputInvalid" in project.jalon(*batch, code=2).stderr
    rows.write_text("Size,Count,Note\nsmall,2,\nlarge,3,x\n")
    project.jalon(*batch)
    project.edit("give order", "give copy order { count as 9 }", "t.tb")
    project.jalon(*batch)
    assert [json.loads(line)["result"] for line in (project.folder / "out.jsonl").read_text().splitlines()] == [
        {"size": "small", "count": 2, "note": {"present": False}},
        {"size": "large", "count": 3, "note": {"present": True, "value": "x"}},
    ]
