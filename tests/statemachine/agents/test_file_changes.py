import json
import subprocess

import pytest
from support.commands import in_process
from support.model_server import call, reply
from support.team import KEY, bash, launch, use

import jalon
from jalon.providers.tools.files import replace_file
from jalon.statemachine.core.engine import relocation
from jalon.testing import Script, crash_sweep

LINES = "".join(f"line {number}\n" for number in range(1, 21))
READ = use("Read", file_path="notes.txt")


def write(path, content):
    return call("Write", {"file_path": path, "content": content})


def edit(path, old, new):
    return call("Edit", {"file_path": path, "old_string": old, "new_string": new})


ASK, WHOLE = use("RequestIntervention", question="?"), write("notes.txt", "new\n")
PART = use("Read", file_path="notes.txt", limit=1)


@pytest.fixture
def notes(team):
    return team.write("notes.txt", LINES)


@pytest.mark.parametrize(
    "change", [write("notes.txt", LINES.replace("line 9", "nine")), edit("notes.txt", "line 9", "nine")]
)
async def test_an_approval_never_writes_over_what_a_person_has_changed_since(world, team, notes, change):
    again = edit("notes.txt", "line 9", "nine")
    team.script = {"Main": [reply(change), reply(again), "End."]}
    [first] = (await world.run(team.call())).requests
    assert first.subject["folder"] == str(team.folder)
    assert "@@ -6,7 +6,7 @@\n line 6\n line 7\n line 8\n-line 9\n+nine\n" in first.subject["diff"]
    notes.write_text(LINES + "mine\n")
    await world.approve(first.id)
    [second] = (await world.resume()).requests
    assert notes.read_text() == LINES + "mine\n" and "has changed since" in team.last_told("Main")
    assert second.subject["fileDigest"] != first.subject["fileDigest"]
    await world.approve(second.id)
    assert (await world.resume()).result == "End."
    assert notes.read_text() == LINES.replace("line 9", "nine") + "mine\n"
    assert (await world.replay()).divergence is None


@pytest.mark.parametrize("since", ["created", "linked"])
async def test_nor_over_a_file_that_has_appeared_or_through_a_new_link(world, team, since):
    team.script = {"Main": [reply(write("out/new.txt", "agent's")), "End."]}
    await world.run(team.call())
    if since == "created":
        team.write("out/new.txt", "mine")
    else:
        (team.folder / "elsewhere").mkdir()
        (team.folder / "out").symlink_to("elsewhere")
    await world.approve("r1")
    await world.resume()
    assert [file.read_text() for file in team.folder.glob("*/new.txt")] == ["mine"] * (since == "created")


async def test_a_change_that_stands_on_an_earlier_call_is_asked_once_that_has_run(world, team, notes):
    calls = [bash("echo made > made"), edit("notes.txt", "line 9", "9"), edit("./notes.txt", "9\nline 10", "9\n10")]
    team.script = {"Main": [reply(*calls, edit("made", "made", "edited")), "End."]}
    run, asked = await world.run(team.call()), []
    while run.requests:
        asked.append(len(run.requests))
        await world.approve(*(request.id for request in run.requests))
        run = await world.resume()
    assert (asked, (team.folder / "made").read_text()) == ([2, 1, 1], "edited\n")
    assert "\n9\n10\n" in notes.read_text()


async def test_an_edit_that_cannot_be_made_asks_nobody_unless_that_would_tell_of_an_unread_file(world, team, notes):
    team.permissions(allow=["Read"])
    futile = reply(edit("notes.txt", "absent", "x"))
    team.script = {"Main": [futile, READ, futile, "End."]}
    [request] = (await world.run(team.call())).requests
    assert "is not in" in request.subject["problem"] and len(team.server.requests) == 1
    await world.approve(request.id)
    assert (await world.resume()).result == "End." and "is not in" in team.last_told("Main")


@pytest.mark.parametrize("meanwhile", [[], [reply(edit("notes.txt", "line 9", "9"))]])
async def test_an_allowed_write_keeps_what_a_person_has_changed_since_the_read(world, team, notes, meanwhile):
    whole = reply(WHOLE)
    team.script = {"Main": [READ, ASK, *meanwhile, whole, ASK, READ, whole, reply(write("notes.txt", "2")), "End."]}
    await world.run(team.call(permission_mode="allow"))
    notes.write_text(LINES + "mine\n")
    await world.reply("r1", "Yes.")
    await world.resume()
    assert notes.read_text().endswith("mine\n") and "Read it again" in team.last_told("Main")
    await world.reply("r2", "Yes.")
    assert ((await world.resume()).result, notes.read_text()) == ("End.", "2")
    assert (await world.replay()).divergence is None


@pytest.mark.parametrize(
    ("then", "is_written"),
    [
        ([reply(call("Read", {"file_path": "notes.txt"}), WHOLE)], False),
        ([reply(write("link", "new\n"))], False),
        ([PART, reply(WHOLE)], False),
        ([reply(WHOLE), PART, reply(WHOLE)], True),
        ([reply(call("Read", {"file_path": "link"}), edit("notes.txt", "mine", "ours")), reply(WHOLE)], True),
    ],
    ids=["in the same reply", "by a link", "after a part", "after a part, once told", "after its own edit"],
)
async def test_only_a_read_that_the_model_has_seen_lets_that_write_through(world, team, notes, then, is_written):
    (team.folder / "link").symlink_to(notes)
    team.script = {"Main": [READ, ASK, *then, "End."]}
    await world.run(team.call(permission_mode="allow"))
    notes.write_text(LINES + "mine\n")
    await world.reply("r1", "Yes.")
    assert ((await world.resume()).result, notes.read_text()) == ("End.", "new\n" if is_written else LINES + "mine\n")
    assert (await world.replay()).divergence is None


async def test_a_file_that_a_read_found_missing_is_not_written_over_once_it_exists(world, team):
    team.script = {"Main": [use("Read", file_path="~\0/x"), READ, ASK, reply(WHOLE), "End."]}
    await world.run(team.call(permission_mode="allow"))
    notes = team.write("notes.txt", "mine\n")
    await world.reply("r1", "Yes.")
    assert ((await world.resume()).result, notes.read_text()) == ("End.", "mine\n")


@pytest.mark.parametrize("is_edited", [True, False])
@pytest.mark.parametrize("pause", ["blocked", "gate"])
async def test_what_was_read_outlasts_a_goals_gate_and_rounds(world, team, notes, pause, is_edited):
    verdicts = ['{"blocked": true}'] * (pause == "blocked") + ['{"complete": true}']
    team.in_order(Main=[READ, "I would write.", reply(WHOLE), "End."], verifier=verdicts)
    await world.run(team.call("/goal Go.", permission_mode="allow", plan=pause == "gate"))
    if is_edited:
        notes.write_text("mine\n")
    await (world.approve("r1") if pause == "gate" else world.reply("r1", "Yes."))
    assert ((await world.resume()).result, notes.read_text()) == ("End.", "mine\n" if is_edited else "new\n")
    assert (await world.replay()).divergence is None


async def test_a_write_that_a_crash_left_unrecorded_is_found_done_and_can_be_undone(world, team, notes, monkeypatch):
    def replace_then_crash(path, data):
        replace_file(path, data)
        world.crash_once("written")

    monkeypatch.setattr("jalon.providers.tools.changes.replace_file", replace_then_crash)
    team.script = {"Main": [reply(WHOLE), "End."]}
    await world.crash(team.call(permission_mode="allow"))
    assert (await world.resume()).result == "End." and "Wrote 4 bytes" in team.last_told("Main")
    await world.undo()
    assert (world.effects, notes.read_text()) == (["written"], LINES)


async def test_undo_leaves_a_file_that_a_person_made_just_as_the_write_would_have(world, team):
    team.script = {"Main": [reply(WHOLE), "End."]}
    await world.run(team.call())
    notes = team.write("notes.txt", "new\n")
    await world.approve("r1")
    await world.resume()
    assert (await world.undo()).files == [] and notes.exists()


def test_a_run_that_continues_the_conversation_reads_before_it_writes(project, team, notes, monkeypatch):
    team.script = {"Main": [READ, "Read.", reply(write("notes.txt", "new\n")), "End."]}
    here = in_process(project, monkeypatch)
    here("run Main --permission-mode allow -q")
    notes.write_text("mine\n")
    assert (here("tell last Rewrite. -q").stdout, notes.read_text()) == ("End.\n", "mine\n")


@pytest.fixture
def changed(team, project, notes, monkeypatch):
    """The command line, after a run whose agents have made, changed and emptied files."""
    (team.folder / "odd.txt").write_bytes(b"caf\xe9\r\nold\r\nend")
    team.agent("helper")
    first = [edit("notes.txt", "line 2\n", "two\n"), write("sub/new.txt", "new\n"), edit("odd.txt", "old", "new")]
    team.script = {
        "Main": [reply(*first), reply(launch("helper"), edit("notes.txt", "absent", "x")), "End."],
        "helper": [reply(edit("notes.txt", "line 19\n", ""), bash("touch by-command")), "Done."],
    }
    here = in_process(project, monkeypatch)
    here("run Main --id run --permission-mode allow -q")
    return here


def test_changes_is_a_patch_and_undo_restores_every_byte(changed, team, notes):
    shown = changed("changes run")
    assert "--- /dev/null\n+++ sub/new.txt\n" in shown.stdout and "commands and other tools are not" in shown.stderr
    patch = next(file["diff"] for file in json.loads(changed("changes run --json").stdout)["files"])
    after = notes.read_text()
    with pytest.raises(jalon.Refused, match="--yes"):
        changed("undo run")
    assert notes.read_text() == after
    for _ in range(2):
        assert "3 of 3 files" in changed("undo run --yes").stderr
        assert (notes.read_text(), (team.folder / "odd.txt").read_bytes()) == (LINES, b"caf\xe9\r\nold\r\nend")
        assert not (team.folder / "sub/new.txt").exists() and (team.folder / "by-command").exists()
    subprocess.run(["git", "apply", "-p0"], input=patch, text=True, cwd=team.folder, check=True)
    assert notes.read_text() == after


def test_undo_refuses_a_file_that_has_changed_since_and_restores_the_others(changed, team, notes):
    notes.write_text(mine := notes.read_text() + "mine\n")
    assert "notes.txt: something else has changed it" in changed("undo run --yes", code=1).stderr
    assert notes.read_text() == mine and not (team.folder / "sub/new.txt").exists()


def test_undo_takes_no_moved_project_for_one_that_is_restored(changed, team, tmp_path, monkeypatch):
    monkeypatch.setattr(relocation, "current", relocation.current)
    moved = team.folder.rename(tmp_path / "moved")
    with pytest.raises(jalon.Refused, match="--root"):
        changed(f"undo run --yes --db {moved}/journal.db")
    changed(f"undo run --yes --db {moved}/journal.db --root {moved}")
    assert (moved / "notes.txt").read_text() == LINES and not (moved / "sub/new.txt").exists()


async def test_a_key_that_is_written_over_stays_out_of_the_journal(world, team):
    team.write("keys", f"key={KEY}\n")
    team.script = {"Main": [use("Write", file_path="keys", content="none\n"), "End."]}
    await world.run(team.call(permission_mode="allow"))
    [file] = (await world.undo()).files
    assert (file.state, file.changes[0].undo) == ("refused", None) and "-key=[redacted]" in file.diff


@pytest.mark.chaos
async def test_the_crash_sweep_passes_on_approved_changes(team):
    team.script = {"Main": [reply(write("a", "1"), edit("a", "1", "2")), "End."]}

    def written(run, file):
        assert file.read_text() == "2"

    report = await crash_sweep(
        team.call(),
        script=Script(approve=True),
        setup=lambda: team.write("a", "0"),
        check=written,
        crash_recovery=False,
    )
    assert report.run.result == "End." and len(report.points) > 20
