"""What an agent needs in order to be left alone: checks, notices, notes, and warnings that are seen."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.commands import in_process
from support.model_server import call, reply
from support.team import bash, launch, use

import jalon
from jalon.testing import Engine

COMPLETE = '{"complete": true}'
ASK = use("RequestIntervention", question="?")
SHOP = {"command": sys.executable, "args": [str(Path(__file__).parents[2] / "support/mcp_server.py")]}


@pytest.fixture
def here(project, monkeypatch):
    return in_process(project, monkeypatch)


def test_a_round_is_complete_only_if_its_check_passes_and_the_next_sees_the_output(here, team):
    team.in_order(Main=["Done.", reply(bash("touch fixed")), "Really."], verifier=[COMPLETE] * 2)
    told = json.loads(here("run Main --goal Fix. --check 'ls fixed' --permission-mode allow --json -q").stdout)
    assert (told["result"], told["rounds"]) == ("Really.", "2")
    assert "No such file" in team.last_told("Main", 1) and "passed" in team.last_told("verifier")


def test_a_check_outlasts_a_follow_up_that_is_no_goal_and_says_that_it_was_not_run(here, team):
    team.in_order(Main=["One.", "Two.", "Three."], verifier=[COMPLETE] * 2)
    here("run Main --goal Fix. --check 'echo ran >> checks' -q")
    assert "is not run" in json.loads(here("tell last More. --json -q").stdout)["warning"]
    here("tell last '/goal Again.' -q")
    assert (team.folder / "checks").read_text() == "ran\nran\n"


async def test_a_failed_check_is_still_seen_after_a_blocked_round_is_answered(world, team):
    team.in_order(Main=["Stuck.", ASK], verifier=['{"blocked": true, "reason": "Which?"}'])
    await world.run(team.call("/goal Go.", check="ls absent"))
    await world.reply("r1", "That one.")
    await world.resume()
    assert re.search("No such file.*That one", team.last_told("Main"), re.DOTALL)


def test_a_sub_agents_warnings_show_in_check_and_outlast_a_goals_rounds(here, team):
    team.agent("Main", "Use helper.")
    team.agent("helper", skills=["absent"])
    team.in_order(
        Main=[reply(launch("helper")), "Half.", "Done."], helper=["Ok."], verifier=['{"complete": false}', COMPLETE]
    )
    assert "absent" in here("check Main").stderr
    assert "absent" in json.loads(here("run Main --goal Go. --permission-mode allow --json -q").stdout)["warning"]


def test_an_agents_name_runs_no_script_of_that_name_and_a_misspelt_one_lists_the_agents(here, team):
    team.write("Main.py", "open('ran', 'w')")
    team.script = {"Main": ["End."]}
    assert here("run Main -q").stdout == "End.\n" and not (team.folder / "ran").exists()
    for misspelt in ("run Mian", "run Mian Go."):
        with pytest.raises(jalon.InvalidInput, match="The agents here: Main"):
            here(misspelt)


async def test_under_a_goal_a_sub_agent_that_ran_is_not_pending(world, team):
    team.agent("Main", "Use helper.")
    team.agent("helper")
    team.in_order(Main=[reply(launch("helper")), ASK, "Done."], helper=["Ok."], verifier=[COMPLETE])
    waiting = await world.run(team.call("/goal Go.", permission_mode="allow"))
    assert [each.state for each in waiting.agents if each.name == "helper"] == ["done"]
    await world.reply("r1", "Yes.")
    for run in (await world.resume(), await world.inspect()):
        assert "pending" not in [each.state for each in run.agents]


def test_what_a_run_goes_without_shows_in_check_and_in_its_warning(here, team):
    team.write(".jalon/mcp.json", '{"gone": {"command": "no-such-program"}}')
    team.write(".jalon/tools/lint.js", "")
    team.settings(env={"A": "1"})
    team.agent("Main", autonomy="bounded_autonomous", tools="mcp__never__search")
    team.in_order(Main=["End."], critic=['{"passed": true}'])
    checked = " ".join(json.loads(here("check Main --json").stdout)["warnings"])
    warned = json.loads(here("run Main --json -q").stdout)["warning"]
    for missing in ("no-such-program", "lint.js", "`env`", "mcp__never"):
        assert missing in checked and missing in warned


async def test_a_disabled_server_is_never_started(world, team):
    team.write(".mcp.json", json.dumps({"mcpServers": {"shop": {"command": "touch", "args": ["started"]}}}))
    team.settings(disabledMcpjsonServers=["shop"])
    team.script = {"Main": ["End."]}
    assert (await world.run(team.call())).warnings == [] and not (team.folder / "started").exists()


@pytest.mark.parametrize("place", ["header", "settings"])
async def test_plan_mode_only_reads_until_its_plan_is_approved_whatever_the_flags(world, team, place):
    team.agent("Main", permissionMode="plan") if place == "header" else team.permissions(defaultMode="plan")
    team.script = {"Main": [reply(bash("touch ran")), "My plan."]}
    [request] = (await world.run(team.call(permission_mode="allow", plan=False))).requests
    assert request.subject["plan"] == "My plan." and not (team.folder / "ran").exists()


async def test_a_sub_agent_in_plan_mode_only_reads(world, team):
    team.agent("planner", permissionMode="plan")
    team.script = {"Main": [reply(launch("planner")), "End."], "planner": ["A plan."]}
    await world.run(team.call(permission_mode="allow"))
    assert {"Bash", "Write", "Edit"}.isdisjoint(team.requests("planner")[0].tool_names)


@pytest.mark.chaos
async def test_a_servers_shortened_tool_is_still_denied_and_its_instructions_and_lost_state_are_told(world, team):
    server = "s" * 52
    team.write(".jalon/mcp.json", json.dumps({server: SHOP}))
    team.permissions(allow=[f"mcp__{server}"], deny=[f"mcp__{server}__append"])

    def answer(request):
        appending = next(
            it["function"]["name"]
            for it in request.body["tools"]
            if "line" in it["function"]["parameters"]["properties"]
        )
        assert not appending.endswith("append")
        turns = [
            use(appending, line="x"),
            use(f"mcp__{server}__add", a=1, b=2),
            use(f"mcp__{server}__pid"),
            ASK,
            "End.",
        ]
        return turns[request.turn]

    team.answer_with(answer)
    await world.run(team.call())
    assert "Count before you add." in team.server.requests[0].messages[0]["content"]
    assert "Permission denied" in team.results("Main")[0] and "anew" not in str(team.server.requests[-1].body)
    await world.reply("r1", "Yes.")
    assert (await world.resume()).result == "End." and "connected to anew" in team.last_told("Main")
    assert (await world.replay()).divergence is None


async def test_a_background_command_outlasts_its_call_until_the_run_parks_and_the_model_is_told(world, team):
    start = use("Bash", command="echo $$ > pid; echo serving; sleep 600", run_in_background=True)
    ready = reply(bash("until [ -s pid ]; do sleep 0.01; done; kill -0 $(cat pid) && echo alive"))
    team.script = {"Main": [start, ready, ASK, "End."]}
    await world.run(team.call(permission_mode="allow"))
    assert team.results("Main")[1] == "alive"
    with pytest.raises(ProcessLookupError):
        os.kill(int((team.folder / "pid").read_text()), 0)
    await world.reply("r1", "Yes.")
    assert (await world.resume()).result == "End." and "is gone" in team.last_told("Main")
    assert (await world.replay()).divergence is None


async def test_the_model_can_wait_for_a_background_command_or_stop_it(world, team):
    starts = [call("Bash", {"command": it, "run_in_background": True}) for it in ("echo hi; exit 3", "sleep 600")]

    def answer(request):
        ids = re.findall(r"with the id (\w+)", str(request.messages))
        follow = [
            call("BashOutput", {"id": id} | how)
            for id, how in zip(ids, [{"wait": 60000}, {"stop": True}], strict=False)
        ]
        return [reply(*starts), reply(*follow), "End."][request.turn]

    team.answer_with(answer)
    team.permissions(allow=["Bash"])
    assert (await world.run(team.call())).result == "End."
    ended, stopped = team.results("Main")[2:]
    assert ended.startswith("hi\n") and "exit code 3" in ended and "was stopped" in stopped


async def test_an_agent_knows_the_date_and_is_told_once_when_days_have_passed(team):
    team.in_order(Main=[ASK, use("Glob", pattern="*"), "End."])
    async with Engine() as engine:
        await engine.run(team.call(permission_mode="allow"), id="run")
        await engine.advance("3d")
        await engine.reply("run", "r1", "Yes.")
        await engine.resume("run")
    first, later = re.findall(r"It is now \w+ (\S+)", str(team.server.requests[-1].messages))
    assert first[:4] in ("2029", "2030") and later > first


def test_tell_on_a_finished_agent_continues_its_conversation_in_a_linked_run(here, team):
    team.script = {"Main": [use("Glob", pattern="*.py"), "First.", "Second.", "Third."]}
    here("run Main Count. --id run --permission-mode allow --limit max_tokens=999 -q")
    second = json.loads(here("tell run More. --json -q").stdout)
    assert (second["result"], here("tell last Again. -q").stdout) == ("Second.", "Third.\n")
    said = [(it["role"], it["content"]) for it in team.server.requests[-1].messages[1:] if it["role"] != "tool"]
    assert [text for _, text in said] == ["Count.", None, "First.", "More.", "Second.", "Again."]
    assert re.search(r"Started by +run\n.*max_tokens=999", here(f"workflow {second['id']}").stdout, re.DOTALL)


def test_a_goal_that_follows_on_keeps_the_conversation_and_is_told_that_its_command_is_gone(here, team):
    start = use("Bash", command="sleep 600", run_in_background=True)
    team.in_order(Main=[start, "First.", "Half.", "Done."], verifier=['{"complete": false}', COMPLETE])
    here("run Main Count. --permission-mode allow -q")
    assert here("tell last '/goal More.' -q").stdout == "Done.\n"
    assert "is gone" in team.last_told("Main", -2) and str(team.requests("Main")[-2].messages).count("Count.") == 1
    assert "Count." in str(team.requests("Main")[-1].messages) and "Count." in team.last_told("verifier")


async def test_a_scheduled_agent_sees_its_last_result_and_notes_that_outlast_pruning(team):
    keep = [
        call("Memory", {"name": name, "text": text})
        for name, text in (("seen", "Up to 17."), ("x", "Wrong."), ("x", ""))
    ]
    team.in_order(Main=[reply(*keep), "Found three.", "Found none.", "Still none."])
    async with Engine() as engine:
        await engine.schedules.add("watch", team.call("Look."), "every 1h")
        await engine.advance("121m")
        told = team.last_told("Main")
        assert "Found three." in told and "Up to 17." in told and "Wrong." not in told
        await engine.prune(ids=[run["id"] for run in await engine.schedules.runs("watch")])
        await engine.advance("1h")
        assert "Up to 17." in team.last_told("Main") and len(team.requests("Main")) == 4


async def test_an_agent_that_is_not_scheduled_has_no_memory_tool(world, team):
    team.script = {"Main": ["End."]}
    await world.run(team.call())
    assert "Memory" not in team.server.requests[0].tool_names


async def test_a_schedule_that_is_run_now_keeps_its_set_times(team):
    team.in_order(Main=[ASK, "Now.", "Again.", "On time."])
    async with Engine() as engine:
        due = (await engine.schedules.add("nightly", team.call(), "0 3 * * *"))["nextAt"]
        await engine.resume(first := await engine.schedules.run("nightly"))
        with pytest.raises(jalon.Refused, match="unfinished"):
            await engine.schedules.run("nightly")
        await engine.reply(first, "r1", "Yes.")
        await engine.resume(first)
        await engine.resume(await engine.schedules.run("nightly"))
        shown = await engine.schedules.show("nightly")
        assert (shown["nextAt"], shown["runs"]) == (due, 2)
        await engine.advance("1d")
        assert [run["preview"] for run in await engine.schedules.runs("nightly")] == ["On time.", "Again.", "Now."]


def test_schedule_run_runs_it_here_even_when_it_is_paused(here, team):
    team.script = {"Main": ["Now."]}
    here("schedule add nightly Main --task Look. --every 1d")
    here("schedule pause nightly")
    assert here("schedule run nightly -q").stdout == "Now.\n"
    assert json.loads(here("schedule show nightly --json").stdout)["status"] == "paused"


async def test_a_listed_skill_is_in_the_prompt_from_the_start(world, team):
    team.write(".jalon/skills/style/SKILL.md", "---\ndescription: Style.\n---\nUse tabs.")
    team.agent("Main", skills=["style"])
    team.script = {"Main": ["End."]}
    await world.run(team.call())
    assert "Use tabs." in team.server.requests[0].messages[0]["content"]
