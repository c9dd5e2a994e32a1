import asyncio
import json

import pytest
from support.liveness import wait_for
from support.model_server import Held, Response, call, error, reply
from support.project import KILLED
from support.team import bash, launch, use
from support.world import until

import jalon
from jalon.journal.store.reader import Reader
from jalon.testing import Engine, Script, crash_sweep

COMPLETE = '{"complete": true, "blocked": false, "reason": "The build passes.", "follow_up": null}'
UNFINISHED = '{"complete": false, "reason": "Two errors.", "follow_up": "Fix the links."}'
BLOCKED = '{"complete": false, "blocked": true, "reason": "No token.", "follow_up": "Which token?"}'
PASS = '{"passed": true}'
TOO_LONG = error(400, "This model's maximum context length is 1000 tokens")
OBJECTIVE = "Make  the docs build pass.\nDon't touch the Rust code."


def filling(tokens):
    return reply(call("Glob", {"pattern": "*.py"}), tokens=(tokens, 0))


def scripted(team, **replies):
    named = {name.replace("_", ":", 1).replace("_", "-"): listed for name, listed in replies.items()}
    return f"scripted:{team.write('replies.json', json.dumps(named))}"


async def test_a_goal_goes_on_until_its_verifier_finds_it_complete(world, team):
    team.permissions(allow=["Bash"])
    team.in_order(
        Main=[reply(bash("echo 2 errors")), "Done, I think.", "Stuck.", "Hm.", "It passes."],
        verifier=[UNFINISHED, BLOCKED, "Complete!", COMPLETE],
    )
    [question] = (await world.run(team.call(f"/goal {OBJECTIVE}"))).requests
    assert (question.kind, question.subject) == ("question", "No token.\n\nWhich token?")
    first = team.requests("verifier")[0]
    assert OBJECTIVE in first.messages[1]["content"] and "Result: 2 errors" in first.messages[1]["content"]
    assert not first.tool_names and "Fix the links." in team.last_told("Main")
    assert await world.tell("The one in vault.") == question.id
    run = await world.resume()
    assert (run.result, run.to_json()["verification"], run.to_json()["rounds"]) == ("It passes.", "passed", "4")
    assert "The one in vault." in team.last_told("Main", -2) and "The one in vault." in team.last_told("verifier")
    assert [event.what for event in await world.logs() if event.what.startswith("round")] == [
        "round 1: not complete: Two errors.",
        "round 2: blocked: No token.",
        "round 3: not complete: The verifier's answer could not be read.",
        "round 4: complete: The build passes.",
    ]
    assert (await world.replay()).verdict != "diverged"


async def test_a_goal_out_of_rounds_is_the_error_budget_until_it_gets_more(world, team):
    model = scripted(team, Main=["Done."] * 21, Main_verifier=[UNFINISHED] * 20 + [COMPLETE])
    run = await world.run(team.call("/goal Go.", model=model))
    assert (run.reason, "max_rounds=20" in run.error) == ("budget", True)
    assert (await world.resume()).reason == "budget"
    assert (await world.resume(limits=jalon.Limits(max_rounds=21))).to_json()["rounds"] == "21"


@pytest.mark.chaos
async def test_a_resume_reads_a_bounded_number_of_entries_however_many_rounds_there_were(team, monkeypatch):
    model = scripted(team, Main=["A report. " * 20] * 201, Main_verifier=[UNFINISHED] * 199 + [BLOCKED, COMPLETE])
    read, recent = [], Reader.recent
    monkeypatch.setattr(Reader, "recent", lambda *given: read.append(len((got := recent(*given)).entries)) or got)
    async with Engine() as engine:
        await engine.run(team.call("/goal Go.", model=model, max_rounds=999), id="run")
        await engine.tell("run", "Yes.")
        assert ((await engine.resume("run")).to_json()["rounds"], max(read) < 200) == ("201", True)


@pytest.mark.parametrize("cause", ["server", "settings", "error"])
async def test_a_full_conversation_goes_on_from_a_hand_over_with_its_objective(world, team, tmp_path, cause):
    team.permissions(allow=["Glob"])
    team.server.models = Response({"data": [{"id": "big", "max_model_len": 1000 if cause == "server" else 10**6}]})
    team.global_settings(contextWindow={"BIG": 1000, "": 10**6} if cause == "settings" else {})
    team.in_order(
        Main=[filling(780), filling(801), *[TOO_LONG] * (cause == "error"), "End."],
        hand_over=["Done: the search."],
    )
    assert (await world.run(team.call(OBJECTIVE))).result == "End."
    assert "probe.py" in team.last_told("hand-over") and len(team.requests("Main")[1].messages) == 4
    _, opening = team.requests("Main")[-1].messages
    assert opening["content"].startswith(OBJECTIVE) and opening["content"].endswith("Done: the search.")
    await world.export(tmp_path / "out")
    traces = [json.loads((tmp_path / f"out/traces/{name}.json").read_text()) for name in ("Main", "Main-2")]
    assert [(trace["path"], trace["part"], len(trace["messages"])) for trace in traces] == [("/", 1, 6), ("/", 2, 3)]


async def test_a_sub_agent_compacts_too_and_a_task_that_is_too_long_by_itself_fails(world, team):
    team.agent("reader")
    team.write("big.txt", "A line of text.\n" * 1000)
    team.permissions(allow=["Agent", "Read"])
    team.in_order(
        Main=[reply(launch("reader")), "End."],
        reader=[use("Read", file_path="big.txt"), TOO_LONG, TOO_LONG],
        hand_over=[TOO_LONG, "I read it."],
    )
    await world.run(team.call())
    whole, half = (len(team.last_told("hand-over", number)) for number in (0, 1))
    assert half < 0.6 * whole and "too long" in team.results("Main")[0]


async def test_what_a_person_tells_reaches_the_next_turn_even_during_the_last(world, team):
    team.permissions(allow=["Glob"])
    first, last = Held(filling(10)), Held("Too soon.")
    team.script = {"Main": [first, last, "End."]}
    async with world.engine() as engine:
        running = asyncio.create_task(engine.run(team.call(), id="run"))
        for held, text in ((first, "Be brief."), (last, "In French.")):
            await until(held.reached.is_set)
            await engine.tell("run", text)
            held.release()
        assert (await running).result == "End."
        assert [team.last_told("Main", turn)[15:] for turn in (1, 2)] == ["Be brief.", "In French."]
        assert (await engine.replay("run")).verdict != "diverged"


async def test_a_side_run_sees_the_work_only_reads_and_leaves_the_first_alone(world, team, project):
    team.permissions(allow=["Bash"])
    team.in_order(Main=[use("RequestIntervention", question="Upgrade?"), reply(bash("echo x >> effects")), "No risk."])
    first = await world.run(team.call("Upgrade the library.", permission_mode="allow"))
    side = await world.side("Is macOS at risk?")
    opening = team.requests("Main")[-1].messages[1]["content"]
    assert opening.startswith("Is macOS at risk?") and "Upgrade the library." in opening and "Upgrade?" in opening
    assert (side.result, project.effects, (await world.inspect()).head) == ("No risk.", [], first.head)
    async with world.engine() as engine:
        assert (await engine.logs(side.id))[0].entry.parent == "run"


async def test_a_loop_with_no_interval_paces_itself_and_a_person_can_wake_it(team):
    naps = [use("NextRound", after=after, report=f"Still {after}.") for after in ("soon", "2h", "1 day")]
    team.in_order(Main=[*naps, "Migrated."], interval=['{"every": null}'])
    async with Engine() as engine:
        await engine.run(team.call("/loop Watch the migration."), id="run")
        await engine.advance("119m")
        assert len(team.requests("Main")) == 2 and "Write it like" in team.results("Main")[0]
        await engine.advance("2m")
        assert "Still 2h." in str(team.requests("Main")[-1].messages)
        await engine.tell("run", "Look now.")
        assert (await engine.resume("run")).result == "Migrated." and "Look now." in team.last_told("Main")


async def test_a_loops_last_answer_is_verified_like_any_result(world, team):
    team.in_order(Main=["A.", "B.", "C.", "D."], interval=["{}"], critic=[*['{"passed": false}'] * 3, PASS])
    shown = (await world.run(team.call("/loop Watch.", autonomy="long_autonomous"))).to_json()
    assert (shown["reason"], shown["verification"], shown["result"]) == ("failed", "failed", "C.")
    shown = (await world.resume()).to_json()
    assert (shown["state"], shown["verification"], shown["result"]) == ("done", "passed", "D.")


@pytest.mark.parametrize("words", ["toutes les 5 minutes", "alle fünf Minuten"])
async def test_a_loop_with_an_interval_makes_a_schedule_and_side_makes_its_runs_read_only(team, words):
    team.script = {"Main": ["Clear."], "interval": ['{"every": "5m", "words": "alle fünf Minuten"}']}
    async with Engine() as engine:
        made = await engine.run(team.call(f"/loop {words} /side Check the queue."))
        await engine.advance("11m")
        [shown] = await engine.schedules.list()
    assert (shown["name"] in made.result, shown["preview"], shown["runs"]) == (True, "/side Check the queue.", 2)
    assert len(team.requests("interval")) == words.startswith("alle")
    assert "Bash" not in team.requests("Main")[-1].tool_names


async def test_a_person_can_choose_a_skill_that_a_model_cannot(world, team):
    team.write(".jalon/skills/notes/SKILL.md", "---\ndisable-model-invocation: true\n---\nDraft notes for $ARGUMENTS")
    team.script = {"Main": ["End."]}
    await world.run(team.call("/skill notes 2.1"))
    assert team.last_told("Main").endswith("Draft notes for 2.1")
    team.permissions(deny=["Skill(notes)"])
    async with Engine() as engine:
        assert "denies" in (await engine.run(team.call("/skill notes 2.1"))).error
        assert "skills here: notes" in (await engine.run(team.call("/skill other"))).error


async def test_a_cell_of_a_batch_is_never_a_command(team):
    team.script = {"Main": ["End."]}
    async with Engine() as engine:
        await engine.batch(jalon.agent(team.main), team.write("rows.csv", "text\n/loop 1s Go.\n"), task="{text}")
        assert (await engine.schedules.list(), team.last_told("Main")) == ([], "/loop 1s Go.")


async def test_what_the_schedule_tool_makes_has_its_makers_rules_and_no_more(team, project):
    team.agent("Main", permissions={"deny": ["Bash(echo no *)"]})
    team.agent("plain")
    team.agent("timer", tools="Schedule, Bash")
    team.permissions(allow=["Agent", "Bash", "Schedule(add, list, resume)"], deny=["Schedule(remove)"])
    asked = [
        {"action": "add", "name": "mine", "task": "Tick.", "every": "1h"},
        {"action": "add", "name": "loop", "task": "/loop 1s Tick.", "every": "1h"},
        {"action": "resume", "name": "theirs"},
        {"action": "remove", "name": "mine"},
        {"action": "list"},
    ]
    tries = reply(*map(bash, ("echo no >> effects", "echo yes >> effects")), call("Write", {"file_path": "x"}))
    team.in_order(
        Main=[reply(launch("timer"), launch("plain")), "End."],
        plain=["Plain."],
        timer=[reply(*(call("Schedule", each) for each in asked)), "Made.", tries, "Ticked."],
    )
    async with Engine() as engine:
        await engine.schedules.add("theirs", engine.schedules.shell("true"), "@yearly")
        await engine.run(team.call(), limits=jalon.Limits(max_tokens=9999))
        _, loop, theirs, removal, listed = team.results("timer")
        assert "can't be a loop" in loop and "only your own" in theirs and "Permission denied" in removal
        assert [shown["name"] for shown in json.loads(listed)] == ["mine"]
        await engine.advance("1h")
        shown = await engine.schedules.show("mine")
    assert (shown["lastRun"]["result"], shown["limits"], project.effects) == ("Ticked.", {"max_tokens": 9999}, ["yes"])
    assert set(team.requests("timer")[-1].tool_names) == {"Schedule", "Bash", "BashOutput", "Memory"}
    assert "Schedule" not in team.requests("plain")[0].tool_names


async def test_a_sub_agents_schedule_keeps_the_gate_and_the_critic_of_the_run_that_made_it(team):
    team.agent("timer", tools="Schedule")
    team.permissions(allow=["Agent", "Schedule"])
    team.in_order(
        Main=["A plan.", reply(launch("timer")), "End."],
        timer=[use("Schedule", action="add", name="mine", task="Tick.", every="1h"), "Made.", "My plan.", "Ticked."],
        critic=[PASS, PASS],
    )
    async with Engine() as engine:
        await engine.run(team.call(autonomy="long_autonomous", plan=True), id="run")
        await engine.approve("run", "r1")
        await engine.advance("1h")
        [gate] = await engine.requests()
        await engine.approve(gate.run, gate.id)
        shown = (await engine.resume(gate.run)).to_json()
    assert (gate.subject["plan"], shown["result"], shown["verification"]) == ("My plan.", "Ticked.", "passed")


async def test_the_verifier_and_a_side_run_see_the_work_that_was_handed_over(world, team):
    team.permissions(allow=["Glob"])
    team.global_settings(contextWindow=1000)
    blocked = '{"blocked": true, "follow_up": "Which token?"}'
    team.in_order(Main=[filling(900), "Stuck.", "Aside."], hand_over=["The build ran."], verifier=[blocked])
    [question] = (await world.run(team.call("/goal Go."))).requests
    await world.side("Why?")
    assert "The build ran." in team.last_told("verifier") and "The build ran." in team.last_told("Main")
    assert question.subject == "Which token?"


async def test_a_goal_in_a_workflow_says_how_to_get_more_rounds(team):
    @jalon.workflow
    async def main():
        return await team.call("/goal Go.", max_rounds=1)

    team.in_order(Main=["Half.", "Whole."], verifier=[UNFINISHED, '{"complete": true, "blocked": null}'])
    async with Engine() as engine:
        assert "resume --limit max_rounds=N" in (await engine.run(main(), id="run")).error
        assert (await engine.resume("run", limits=jalon.Limits(max_rounds=2))).result == "Whole."


async def test_a_loop_says_that_its_most_rounds_dont_bound_a_schedule(team):
    async with Engine() as engine:
        made = await engine.run(team.call("/loop 5m Look.", max_rounds=2))
        [shown] = await engine.schedules.list()
        assert "max_rounds" not in (await engine.schedules.show(shown["name"]))["input"]
    assert "doesn't bound" in made.result


async def test_a_kill_in_verification_asks_the_critic_again_and_refunds_no_try(project, team):
    held, fail = Held(PASS), '{"corrections": ["More."]}'
    team.in_order(Main=["One.", "Two.", "Three."], critic=[fail, held, fail, fail])
    process = project.spawn("run", team.main, "Go.", "--autonomy", "long_autonomous", "--id", "run", "-q")
    held.wait_until_reached()
    process.kill()
    project.finish(process, KILLED)
    async with jalon.Engine(project.db) as engine:
        assert "verification" not in (await engine.inspect("run")).to_json()
        shown = (await engine.resume("run")).to_json()
    assert [shown[key] for key in ("state", "verification", "result")] == ["error", "failed", "Three."]
    assert team.last_told("critic", 1) == team.last_told("critic", 2) and not any(team.script.values())


async def test_a_kill_in_each_phase_costs_only_the_call_in_flight(project, team):
    team.permissions(allow=["Bash", "Glob"])
    team.global_settings(contextWindow=1000)
    holds = [Held("Lost.") for _ in range(3)]
    team.in_order(
        Main=["A plan.", reply(bash("echo ran >> effects")), filling(900), "Half.", holds[2], "Whole."],
        hand_over=[holds[0], "It ran."],
        verifier=[holds[1], UNFINISHED, COMPLETE],
    )
    process = project.spawn("run", team.main, "Go.", "--goal", "--plan", "--id", "run", "-q")
    team.server.wait_for_requests(1)
    wait_for(lambda: project.count("requests"))
    for held in (None, *holds):
        if held:
            process = project.spawn("resume", "run", "-q")
            held.wait_until_reached()
        process.kill()
        project.finish(process, KILLED)
        if not held:
            async with jalon.Engine(project.db) as engine:
                await engine.approve("run", "r1")
    async with jalon.Engine(project.db) as engine:
        shown = (await engine.resume("run")).to_json()
    assert (shown["result"], shown["verification"], shown["rounds"], project.effects) == (
        "Whole.",
        "passed",
        "2",
        ["ran"],
    )
    assert not any(team.script.values())


@pytest.mark.chaos
@pytest.mark.parametrize("task", ["Go.", "/goal Go."])
async def test_a_crash_at_any_point_of_the_gate_the_critic_a_hand_over_or_the_rounds_changes_nothing(team, task):
    team.global_settings(contextWindow=1000)
    is_goal, full = task != "Go.", {"tool_calls": [{"name": "None"}], "usage": {"input_tokens": 900}}
    model = scripted(
        team,
        Main=["Half.", "Whole."] if is_goal else ["A plan.", full, "Whole."],
        Main_hand_over=["So far."],
        Main_critic=[PASS],
        Main_verifier=[BLOCKED, COMPLETE],
    )
    call = team.call(task, model=model, autonomy="supervised", plan=not is_goal)
    report = await crash_sweep(call, script=Script(approve=True, reply=["That one."]), crash_recovery=False)
    assert (report.run.result, report.run.to_json()["verification"]) == ("Whole.", "passed")


async def manage(engine, team, *asked, **terms):
    """What the Schedule tool tells Main, asked these things in turn about its schedule."""
    team.permissions(allow=["Schedule"])
    team.in_order(Main=[*(use("Schedule", name="mine", **each) for each in asked), "End."])
    await engine.run(team.call(), **terms)
    return team.results("Main")


async def test_an_agents_update_takes_on_the_bounds_of_its_run_and_loosens_none(team):
    async with Engine() as engine:
        first = jalon.Limits(max_tokens=9000, max_steps=500)
        await manage(engine, team, {"action": "add", "task": "Tick.", "every": "1h"}, limits=first)
        second = jalon.Limits(max_tokens=5000, max_steps=900, max_tool_calls=7)
        await manage(engine, team, {"action": "update", "task": "Tock."}, limits=second, timeout="10m")
        await manage(engine, team, {"action": "update", "every": "2h"}, timeout="1h")
        shown = await engine.schedules.show("mine")
    assert shown["limits"] == {"max_tokens": 5000, "max_steps": 500, "max_tool_calls": 7}
    assert (shown["timeoutSeconds"], shown["preview"], shown["when"]) == (600, "Tock.", "every 2h")


@pytest.mark.parametrize("way", ["pause", "stop"])
async def test_an_agent_lifts_its_own_pause_but_not_a_persons(team, way):
    pause, resume = {"action": "pause"}, {"action": "resume"}
    async with Engine() as engine:
        own = await manage(engine, team, {"action": "add", "task": "Tick.", "every": "1h"}, pause, resume, pause)
        assert [json.loads(each)["status"] for each in own] == ["active", "paused", "active", "paused"]
        await (engine.schedules.pause("mine") if way == "pause" else engine.stop(json.loads(own[0])["id"]))
        refused, _, again = await manage(engine, team, resume, pause, resume)
        assert "only a person can resume it" in refused and again == refused
        await engine.advance("2h")
        assert await engine.schedules.runs("mine") == []
        assert (await engine.schedules.resume("mine"))["status"] == "active"
