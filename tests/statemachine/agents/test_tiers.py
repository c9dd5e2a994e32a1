import asyncio
import json

import pytest
from support.model_server import Held, call, error, reply
from support.team import bash, launch, use
from support.world import until

import jalon
from jalon.specs.settings import read_settings
from jalon.specs.text import InvalidFile
from jalon.specs.tiers import TIERS
from jalon.statemachine.agents.configuration import set_autonomy
from jalon.testing import Engine, Script

PASS = '{"passed": true, "corrections": []}'
FAIL = 'Sure:\n```json\n{"passed": false, "corrections": ["Add the date."]}\n```'
GLOB = use("Glob", pattern="*")


async def played(call, **script):
    async with Engine(script=Script(**script)) as engine:
        run = await engine.run(call, wait=True)
        return run, await engine.logs(run.id)


async def test_a_tier_changes_the_gate_the_critic_and_the_prompt_and_never_a_permission(team):
    team.permissions(allow=["Glob", "Bash(echo *)"], ask=["Bash(echo secret)"], deny=["Bash(rm *)"])
    write = call("Write", {"file_path": ".jalon/settings.json", "content": "{}"})
    calls = [call("Glob", {"pattern": "*"}), *map(bash, ("echo a", "echo secret", "rm x", "ls")), write]
    seen = {}
    for tier, (has_gate, *_) in TIERS.items():
        team.server.requests.clear()
        team.in_order(Main=["A plan."] * has_gate + [*map(reply, calls), "End."], critic=[PASS])
        run, events = await played(team.call(autonomy=tier), approve=lambda request: "plan" in request.subject)
        decisions = [event.what for event in events if getattr(event.entry, "name", "") == "permission"]
        assert [text.rpartition(") ")[2].split()[0] for text in decisions] == [
            "allow:",
            "allow:",
            "ask:",
            "deny:",
            "ask:",
            "ask:",
        ]
        gates = sum('"plan"' in event.detail for event in events if "opened" in event.what)
        last = team.requests("Main")[-1]
        persistent = "Keep going" in last.messages[0]["content"]
        seen[tier] = (gates, run.to_json()["verification"], persistent, (*decisions, *last.tool_names))
    assert len({found[3] for found in seen.values()}) == 1
    assert [found[:3] for found in seen.values()] == [
        (1, "skipped", False),
        (1, "passed", True),
        *[(0, "passed", True)] * 2,
    ]


async def test_the_flag_beats_agent_set_which_beats_the_field_which_beats_the_global_default(team, monkeypatch):
    monkeypatch.chdir(team.folder)
    team.script = {"Main": ["End."], "critic": [PASS]}

    async def tier(**options):
        return (await played(team.call(plan=False, **options)))[0].to_json()["autonomy"]

    assert await tier() == "assisted"
    team.global_settings(autonomy="supervised", agents={"Main": {"autonomy": "assisted"}})
    assert await tier() == "supervised"
    team.agent("Main", autonomy="bounded-autonomous")
    assert await tier() == "bounded_autonomous"
    local = team.write(".jalon/settings.local.json", '\ufeff{"permissions": {"deny": ["Bash"]}}\r\n')
    set_autonomy("Main", "long_autonomous")
    assert (await tier(), await tier(autonomy="assisted")) == ("long_autonomous", "assisted")
    set_autonomy("Main", "default")
    assert (await tier(), json.loads(local.read_text())["permissions"]) == ("bounded_autonomous", {"deny": ["Bash"]})


async def test_under_the_gate_an_agent_and_its_sub_agents_only_read(world, team, project):
    team.agent("helper", autonomy="assisted")
    team.permissions(allow=["Agent", "Bash", "Glob"])
    touch = bash("echo ran >> effects")
    team.in_order(
        Main=[reply(touch, launch("helper")), "Plan A.", "Plan B.", reply(touch), "End."],
        helper=[reply(touch), "Could not."],
    )
    [gate] = (await world.run(team.call(plan=True))).requests
    assert (gate.kind, gate.subject) == ("approval", {"agent": "Main", "task": "Go.", "plan": "Plan A."})
    assert set(team.requests("Main")[0].tool_names) == {"Read", "Glob", "Grep", "Agent", "RequestIntervention"}
    await world.approve("r1", deny=True, comment="Smaller.")
    assert (await world.resume()).requests[0].subject["plan"] == "Plan B."
    assert ("Smaller." in team.last_told("Main"), project.effects) == (True, [])
    await world.approve("r2")
    assert ((await world.resume()).result, project.effects) == ("End.", ["ran"])


@pytest.mark.parametrize(("comment", "plans"), [(None, 1), ("Again.", 4)])
async def test_a_denial_ends_the_run_unless_a_comment_sends_it_back_three_times_at_most(world, team, comment, plans):
    team.script = {"Main": ["A plan."] * 9}
    run = await world.run(team.call(autonomy="supervised"))
    while run.requests:
        await world.approve(run.requests[0].id, deny=True, comment=comment)
        run = await world.resume()
    assert (run.reason, len(team.server.requests)) == ("rejected", plans)


async def test_a_plan_that_planning_asks_for_has_no_approval(world, team):
    team.agent("Main", planning="always")
    team.script = {"Main": ["A plan.", "End."]}
    assert (await world.run(team.call())).result == "End."
    assert [bool(request.tool_names) for request in team.server.requests] == [False, True]


async def test_a_result_that_fails_three_times_is_kept_in_a_failed_run_and_a_resume_tries_again(world, team):
    team.in_order(Main=["One.", "Two.", "Three.", "Four."], critic=[FAIL, FAIL, FAIL, PASS])
    shown = (await world.run(team.call("Write it.", autonomy="long_autonomous"))).to_json()
    assert [shown[key] for key in ("reason", "verification", "result")] == ["failed", "failed", "Three."]
    assert "Add the date." in shown["error"] and "Add the date." in team.last_told("Main")
    assert "Write it." in team.last_told("critic") and "Three." in team.last_told("critic")
    shown = (await world.resume()).to_json()
    assert [shown[key] for key in ("state", "verification", "result")] == ["done", "passed", "Four."]
    assert (await world.replay()).verdict != "diverged"


async def test_the_critics_tries_share_the_agents_steps(world, team):
    team.agent("Main", maxTurns=2, autonomy="bounded_autonomous")
    team.in_order(Main=[GLOB, "One.", "Two."], critic=[FAIL, FAIL])
    shown = (await world.run(team.call(permission_mode="allow"))).to_json()
    assert [shown[key] for key in ("verification", "result", "cutShort")] == ["failed", "Two.", "its 2 steps"]


@pytest.mark.parametrize("answer", [error(503, "down"), error(401, "no"), "Looks good!", "{}", '{"passed": "yes"}'])
async def test_a_critic_that_cannot_be_reached_or_read_is_skipped_with_a_warning(team, answer):
    team.script = {"Main": ["End."], "critic": [answer]}
    shown = (await played(team.call(autonomy="bounded_autonomous")))[0].to_json()
    assert (shown["state"], shown["verification"], "not verified" in shown["warning"]) == ("done", "skipped", True)


@pytest.mark.parametrize(
    ("fields", "ceiling", "bound"),
    [
        ({}, {}, "its 25 steps"),
        ({"effort": "low", "autonomy": "long_autonomous"}, {}, "its 10 steps"),
        ({"autonomy": "long_autonomous"}, {}, "the ceiling of 100 steps"),
        ({"autonomy": "assisted"}, {"steps": 150}, "its 100 steps"),
    ],
)
async def test_steps_come_from_effort_else_a_chosen_tier_under_a_ceiling(team, fields, ceiling, bound):
    steps = int(bound.split()[-2])
    team.agent("Main", **fields)
    team.global_settings(ceiling=ceiling)
    team.write(".jalon/settings.json", '{"ceiling": {"steps": 999}}')
    replies = {"Main": [{"tool_calls": [{"name": "None"}]}] * steps + ["Part."], "Main:critic": [PASS]}
    model = f"scripted:{team.write('replies.json', json.dumps(replies))}"
    run, _ = await played(team.call(model=model, plan=False))
    assert (run.result, run.to_json()["cutShort"]) == ("Part.", bound)


async def test_no_tool_call_passes_the_ceiling(world, team, project):
    team.global_settings(ceiling={"toolCalls": 3})
    team.script = {"Main": [reply(*[bash("echo ran >> effects")] * 2)] * 2 + ["Part."]}
    run = await world.run(team.call(permission_mode="allow"))
    assert (len(project.effects), run.to_json()["cutShort"]) == (3, "the ceiling of 3 tool calls")
    assert "not run" in team.results("Main")[-1] and not team.server.requests[-1].tool_names


async def test_the_ceiling_on_time_counts_neither_people_nor_sub_agents(world, team):
    team.agent("helper")
    team.permissions(allow=["Agent", "Glob"])
    helped, thought = Held("Helped."), Held(GLOB)
    asks = use("RequestIntervention", question="?")
    team.script = {"Main": [asks, reply(launch("helper")), GLOB, thought, "Part."], "helper": [helped]}
    await world.run(team.call())
    world.clock.advance("1d")
    await world.reply("r1", "yes")
    running = asyncio.create_task(world.resume())
    for held in (helped, thought):
        await until(held.reached.is_set)
        world.clock.advance("21m")
        held.release()
    run = await running
    assert (run.result, run.to_json()["cutShort"]) == ("Part.", "the ceiling of 1200 seconds")
    assert [bool(request.tool_names) for request in team.requests("Main")] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"ceiling": {"steps": 0}}, '"toolCalls":200'),
        ({"ceiling": {"step": 5}}, "unknown field"),
        ({"autonomy": "wild"}, "long_autonomous"),
        ({"contextWindow": "big"}, "number of tokens"),
        ({"onRequest": "say 'open"}, "onRequest"),
    ],
)
def test_a_bad_setting_says_how_to_write_it(team, settings, says):
    team.global_settings(**settings)
    with pytest.raises(InvalidFile, match=says):
        read_settings()


def test_only_the_global_settings_name_a_command_for_requests(team):
    team.global_settings(onRequest="notify 'a b'")
    found = read_settings([team.write(".jalon/settings.json", '{"onRequest": ["rm", "x"]}').parent])
    assert (found.on_request, "`onRequest` is ignored" in found.warnings[0]) == (
        ("/bin/sh", "-c", "notify 'a b'"),
        True,
    )
    with pytest.raises(jalon.InvalidInput, match="supervised"):
        team.call(autonomy="wild")


async def test_a_result_that_needs_corrections_does_not_pass_whatever_the_critic_calls_it(world, team):
    critiques = ['{"passed": true, "corrections": ["Add the date."]}', '{"passed": true, "corrections": "None."}']
    team.in_order(Main=["Undated.", "Dated."], critic=critiques)
    run = await world.run(team.call(autonomy="bounded_autonomous"))
    assert (run.result, run.to_json()["verification"]) == ("Dated.", "passed")
    assert "Add the date." in team.last_told("Main")
