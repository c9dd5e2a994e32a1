import shutil
import subprocess
import sys

import pytest
from support.commands import in_process
from support.liveness import read_pid
from support.model_server import reply
from support.team import bash

import jalon
from jalon.providers.sandbox import NoSandbox

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@pytest.fixture
def run(project, team, monkeypatch):
    """Runs commands in the sandbox, with the journal in the project, and gives their results."""
    here = in_process(project, monkeypatch)

    def run(*commands, **sandbox):
        team.settings(sandbox={"enabled": True, **sandbox}, permissions={"allow": ["Bash"]})
        # The rules would ask a person before a command that names the configuration.
        scripts = [team.write(f"script{number}.sh", command) for number, command in enumerate(commands)]
        team.script = {"Main": [reply(*(bash(f"bash {script.name}") for script in scripts)), "End."]}
        here("run Main -q --no-wait")
        return team.results("Main")

    return run


def test_a_command_writes_in_the_project_and_nowhere_else(run, team, tmp_path):
    team.write(".git/hooks/kept", "")
    settings, home = team.folder / ".jalon/settings.json", tmp_path / "jalon-home"
    team.global_settings(LiteLLM={"apiKey": "hidden"})
    refused = [
        *("echo {} > .jalon/settings.json", "mv .jalon away", "echo x >> journal.db", "rm journal.db-wal"),
        *("mkdir -p .claude && echo {} > .claude/settings.json", "echo {} > .mcp.json", "rm -r journal.db.locks"),
        *("touch .git/hooks/pre-commit", "mv .git away", f"touch {sys.prefix}/escaped", f"cat {home}/settings.json"),
        "umount .jalon && touch .jalon/x",
    ]
    allowed, _, *others = run("echo ok > made && touch .git/index $TMPDIR/x", f"touch {tmp_path}/beside", *refused)
    assert (allowed, (team.folder / "made").read_text()) == ("[No output.]", "ok\n")
    assert [command for command, result in zip(refused, others, strict=True) if "Exit code" not in result] == []
    assert "sandbox" in settings.read_text() and not (tmp_path / "beside").exists()
    assert not any((team.folder / name).exists() for name in (".claude", ".maia", ".mcp.json"))


def test_git_can_clean_and_stash_there_but_not_be_given_code_to_run(run, team):
    team.write(".gitignore", "journal.db*\n.jalon\nscript*")
    git = "git -c user.name=a -c user.email=a@example.com"
    subprocess.run(f"git init -q && git add . && {git} commit -qm a", shell=True, cwd=team.folder, check=True)
    team.write(".git/modules/libs/one/HEAD", "")
    config = team.write(".git/modules/libs/one/config", "")
    (team.folder / ".claude").mkdir()
    team.write(".claude/.gitignore", "*")
    tidied, refused = run(f"touch a && {git} stash -qu && touch b && git clean -fdq", f"echo x > {config}")
    assert tidied == "[No output.]" and "Read-only" in refused
    assert (team.folder / ".claude/.gitignore").exists() and not (team.folder / ".mcp.json").exists()


async def test_a_resume_removes_the_placeholders_that_a_kill_has_left(project, team):
    team.settings(sandbox={"enabled": True}, permissions={"allow": ["Bash"]})
    team.script = {"Main": [reply(bash("echo $$ > pid; sleep 60"))]}
    process = project.spawn("run", "Main", "--id", "run", "-q")
    read_pid(team.folder / "pid")
    process.kill()
    process.wait()
    assert (team.folder / ".mcp.json").is_dir()
    async with jalon.Engine(project.db) as engine:
        [doubt] = (await engine.resume("run")).requests
    assert doubt.kind == "doubt" and not (team.folder / ".mcp.json").exists()


def test_it_refuses_a_project_that_holds_the_home_folder(run, team, monkeypatch):
    monkeypatch.setenv("HOME", str(team.folder))
    with pytest.raises(NoSandbox, match="holds your home"):
        run("true")


@pytest.mark.parametrize("network", [None, True, {"allowedDomains": ["example.com"]}])
def test_it_has_no_network_unless_the_setting_allows_it(run, team, network):
    [result] = run(f"exec 3<>/dev/tcp/127.0.0.1/{team.server.url.rpartition(':')[2]}", network=network)
    assert (result == "[No output.]") == (network is True)


def test_the_setting_can_open_and_close_other_paths(run, team, tmp_path):
    (tmp_path / "cache").mkdir()
    team.write("docs/a", "")
    team.write(".env", "secret")
    files = {"allowWrite": [str(tmp_path / "cache")], "denyWrite": ["docs"], "denyRead": ["**/.env"]}
    _, docs, hidden = run("touch ../cache/x", "rm docs/a", "cat .env", filesystem=files)
    assert (tmp_path / "cache/x").exists() and "Read-only" in docs and "secret" not in hidden


def test_a_project_cannot_turn_off_the_users_sandbox_and_a_goals_check_is_in_it_too(
    project, team, monkeypatch, tmp_path
):
    team.global_settings(sandbox={"enabled": True})
    team.settings(sandbox={"enabled": False})
    team.in_order(Main=["Done."], verifier=['{"complete": true}'])
    in_process(project, monkeypatch)(f"run Main -q --goal Go. --check 'touch inside {tmp_path}/beside; true'")
    assert (team.folder / "inside").exists() and not (tmp_path / "beside").exists()


def test_without_bubblewrap_it_refuses_to_start(run, team, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(NoSandbox, match="Install bubblewrap"):
        run("true")
    assert team.server.requests == []


async def test_nor_does_an_approved_command_run_where_it_is_missing(world, team, monkeypatch):
    team.settings(sandbox={"enabled": True})
    team.script = {"Main": [reply(bash("echo > ran")), "End."]}
    await world.run(team.call())
    await world.approve("r1")
    monkeypatch.setenv("PATH", "/nowhere")
    assert "bwrap" in (await world.resume()).error and not (team.folder / "ran").exists()
