"""`resume --all` and `replay --all` over two projects, each of which gets a process."""

import json
import os
import shutil
import signal

import pytest
from support.liveness import is_alive, wait_for

FLOW = """
    import settings

    print(f"importing {settings.NAME}")
    if probe.exists("dies"):
        os._exit(7)
    if probe.exists("hangs"):
        probe.mark(str(os.getpid()))
        probe.block_until("go")
    if probe.exists("starts a loop"):
        asyncio.run(asyncio.sleep(0))

    @jalon.step(effect="none")
    def work() -> str:
        os.system(f"echo working in {settings.NAME}")
        probe.mark(str(os.getpid()))
        probe.block_until("go")
        return settings.NAME * settings.TIMES

    @jalon.workflow
    async def main() -> str:
        return await work()
"""


@pytest.fixture
def places(project, tmp_path):
    places = [type(project)(tmp_path / name, project.db) for name in ("one", "two")]
    for place in places:
        place.write(f"NAME, TIMES = {place.folder.name!r}, 1", "settings.py")
        place.write(FLOW)
        project.jalon("run", "flow.py", "--id", place.folder.name, "--queue", cwd=place.folder)
    return places


def process_in(place):
    wait_for(lambda: place.effects)
    return int(place.effects[0])


def test_what_projects_print_stays_out_of_the_json_and_a_long_result_arrives_whole(project, places):
    places[1].edit(", 1", ", 10**6", "settings.py")
    for place in places:
        place.touch("go")
    done = project.jalon("resume", "--all", "--json")
    assert [report["result"] for report in json.loads(done.stdout)] == ["one", "two" * 10**6]
    for said in ("importing one", "working in two", f"Resuming 1 in {places[0].folder}", "two: done"):
        assert said in done.stderr


def test_a_single_project_is_resumed_in_the_commands_own_process(project, places):
    project.jalon("cancel", "two")
    places[0].touch("go")
    command = project.spawn("resume", "--all")
    assert "working in one" in project.finish(command).stdout
    assert process_in(places[0]) == command.pid


def test_ctrl_c_stops_every_projects_runs_and_waits_for_no_stuck_step(project, places):
    command = project.spawn("resume", "--all", "--json")
    children = [process_in(place) for place in places]
    command.send_signal(signal.SIGINT)
    assert [report["reason"] for report in json.loads(project.finish(command, 130).stdout)] == ["stopped"] * 2
    assert not any(map(is_alive, children))


def test_sigterm_drains_every_projects_runs(project, places):
    for place in places:
        place.edit("return await work()", "await jalon.signal(await work())")
        place.touch("go")
    command = project.spawn("resume", "--all", "--json")
    wait_for(lambda: project.count("runs WHERE state = 'waiting'") == 2)
    command.terminate()
    assert [report["state"] for report in json.loads(project.finish(command, 3).stdout)] == ["waiting"] * 2


@pytest.mark.parametrize(("verb", "key", "value"), [("resume", "result", "two"), ("replay", "verdict", "identical")])
def test_a_process_that_dies_is_reported_and_spares_the_other_project(project, places, verb, key, value):
    places[0].touch("dies")
    places[1].touch("go")
    one, two = project.json(verb, "--all", code=1)
    assert "ended with status 7" in one["error"] and two[key] == value


@pytest.mark.chaos
def test_a_folder_that_is_gone_stops_its_runs_resume_but_not_their_replay(project, places):
    project.jalon("cancel", "one")
    (elsewhere := project.folder / "elsewhere").mkdir()
    project.jalon("run", places[0].folder / "flow.py", "--id", "moved", "--queue", cwd=elsewhere)
    shutil.rmtree(elsewhere)
    assert [report["verdict"] for report in project.json("replay", "--all")] == ["identical"] * 2
    places[1].touch("go")
    two, moved = project.json("resume", "--all", code=2)
    assert two["result"] == "two" and f"works in {elsewhere}, which can't be entered" in moved["error"]


def test_replay_imports_code_outside_any_event_loop(project, places):
    places[0].touch("starts a loop")
    assert [report["verdict"] for report in project.json("replay", "--all")] == ["identical"] * 2


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the command", "from the terminal"])
def test_ctrl_c_ends_a_replay_and_its_process(project, places, send):
    places[0].touch("hangs")
    command = project.spawn("replay", "--all", "--json", process_group=0)
    child = process_in(places[0])
    send(command.pid, signal.SIGINT)
    assert project.finish(command, 130).stdout == ""
    wait_for(lambda: not is_alive(child))
