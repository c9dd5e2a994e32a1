import json
import signal

import pytest
from support.liveness import is_alive, read_pid
from support.model_server import Held, reply
from support.project import KILLED
from support.team import bash, launch, use
from support.world import until

import jalon
from jalon.providers.tools import edit
from jalon.testing import Script, crash_sweep


def start(project):
    return project.spawn("run", ".jalon/agents/Main.md", "Go.", "--id", "run", "--json", "-q")


async def test_a_kill_costs_at_most_the_calls_in_flight(project, team):
    team.agent("quick")
    team.agent("slow")
    team.permissions(allow=["Agent", "Bash"])
    held = Held("Slow.")
    team.script = {
        "Main": [reply(launch("quick"), launch("slow")), "End."],
        "quick": [reply(bash("echo quick >> effects")), "Quick."],
        "slow": [reply(bash("echo slow >> effects")), [held, "Slow."]],
    }
    process = start(project)
    held.wait_until_reached()
    async with jalon.Engine(project.db) as engine:

        async def quick_is_done():
            return "done" in [agent["state"] for agent in (await engine.inspect("run")).to_json()["agents"]]

        await until(quick_is_done)
    process.kill()
    project.finish(process, KILLED)
    assert project.resume(cwd="/")["result"] == "End."
    assert sorted(project.effects) == ["quick", "slow"]
    assert [len(team.requests(name)) for name in ("Main", "quick", "slow")] == [2, 2, 3]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
async def test_no_process_of_a_command_is_alive_when_its_doubt_opens(project, team, ending):
    team.permissions(allow=["Bash"])
    stubborn = """(trap '' TERM; sh -c 'trap "" TERM; echo $$ > pid; sleep 60') & echo ran >> effects; wait"""
    team.script = {"Main": [reply(bash(stubborn)), "End."]}
    process = start(project)
    pid = read_pid(project.folder / "pid")
    process.send_signal(ending)
    process.wait()
    async with jalon.Engine(project.db) as engine:
        [doubt] = (await engine.resume("run")).to_json()["requests"]
    assert not is_alive(pid)
    assert doubt["subject"]["input"]["arguments"]["command"] == stubborn
    project.jalon("resolve", "run", doubt["id"], "--applied", '"it ran"', "--resume")
    assert (project.effects, team.results("Main")) == (["ran"], ["it ran"])


@pytest.mark.parametrize(("moment", "text", "asks"), [("before", "a+", 0), ("after", "a+", 0), ("meddled", "b", 1)])
async def test_an_edit_cut_short_is_settled_by_the_files_digest(world, team, monkeypatch, moment, text, asks):
    file, apply_edit = team.write("file.txt", "a"), edit.apply_edit

    def cut_short(*arguments):
        if moment != "before":
            apply_edit(*arguments)
        if moment == "meddled":
            file.write_text("b")
        world.crash_once("crash")

    team.permissions(allow=["Edit"])
    team.script = {"Main": [use("Edit", file_path="file.txt", old_string="a", new_string="a+"), "End."]}
    with monkeypatch.context() as patch:
        patch.setattr(edit, "apply_edit", cut_short)
        await world.crash(team.call())
    assert (len((await world.resume()).requests), file.read_text()) == (asks, text)


async def test_a_person_answers_a_detached_agent_from_another_shell(project, team):
    team.script = {"Main": [reply(bash("echo ran >> effects")), use("RequestIntervention", question="Ship?"), "GO"]}
    started = project.json("run", team.main, "--task", "Check.", "--detach", "--name", "night", cwd="/")
    try:
        for answer in (["approve", "night", "r1"], ["reply", "last", "r2", "Yes."]):
            async with jalon.Engine(project.db) as engine:

                async def waits_for_it(request=answer[2]):
                    run = await engine.inspect(started["id"])
                    return (run.state, [each.id for each in run.requests]) == ("waiting", [request])

                await until(waits_for_it)
            project.jalon(*answer)
        lines = project.jalon("logs", "night", "Main", "-f", "--json").stdout.splitlines()
    except BaseException:
        project.jalon("stop", "night")
        raise
    assert json.loads(lines[-1])["entry"]["state"] == "done"
    assert (project.jalon("result", "night").stdout, project.effects) == ("GO\n", ["ran"])


@pytest.mark.chaos
async def test_the_crash_sweep_passes_on_a_parent_and_its_sub_agent(team):
    team.agent("editor")
    team.permissions(allow=["Agent", "Read"])
    change = {"name": "Edit", "arguments": {"file_path": "file.txt", "old_string": "a", "new_string": "a+"}}
    read = {"name": "Read", "arguments": {"file_path": "file.txt"}}
    start = {"name": "Agent", "arguments": {"subagent_type": "editor", "prompt": "Edit it."}}
    replies = {"Main": [{"tool_calls": [start]}, "End."], "editor": [{"tool_calls": [change, read]}, "Edited."]}
    model = f"scripted:{team.write('replies.json', json.dumps(replies))}"

    def edited_once(run, file):
        assert file.read_text() == "a+"

    report = await crash_sweep(
        team.call(model=model),
        script=Script(approve=True),
        setup=lambda: team.write("file.txt", "a"),
        check=edited_once,
        crash_recovery=False,
    )
    assert report.run.result == "End." and len(report.points) > 20
