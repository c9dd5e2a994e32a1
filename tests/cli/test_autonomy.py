import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from support.commands import in_process
from support.team import use

from jalon import JalonError
from jalon.cli import context
from jalon.statemachine.core.errors import InvalidInput

ROOT = Path(__file__).resolve().parents[2]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


@pytest.fixture
def here(project, monkeypatch):
    return in_process(project, monkeypatch)


def test_the_goal_example_runs_the_commands_of_the_manual(project):
    output = project.python(ROOT / "examples/docs_goal/demo.py").stdout
    assert "round 2: blocked" in output and output.endswith("The build passes.\n")
    typed = [shlex.split(line[2:]) for line in output.splitlines() if line.startswith("$ ")]
    typed[0][-3:-1] = []
    assert typed == [shlex.split(line, comments=True) for line in block("autonomy.md", "sh").splitlines()]


@pytest.mark.chaos
def test_a_worker_fires_the_scheduled_example(project):
    assert "% used" in project.python(ROOT / "examples/disk_space/demo.py").stdout


def test_the_code_of_the_schedules_page_runs(here, project):
    shutil.copy(ROOT / "examples/disk_space/flow.py", project.folder)
    imports_the_flow, *lines = block("schedules.md", "sh").splitlines()
    project.jalon(*shlex.split(imports_the_flow)[1:])
    for line in lines:
        output = here(line.removeprefix("jalon ")).stdout
    assert "every 12h" in output and "MON-FRI (Europe/Paris)" in output
    (project.folder / "page.py").write_text(block("schedules.md", "python"))
    runpy.run_path("page.py")


def test_an_agents_schedule_says_when_it_is_gated_and_an_update_keeps_the_rest(here, team, project, monkeypatch):
    team.agent("Main", autonomy="supervised")
    added = here("schedule add job .jalon/agents/Main.md --task '/side Old' --model haiku --cron @daily")
    assert "will wait at the gate" in added.stderr
    here("schedule pause job")
    monkeypatch.chdir("/")
    shown = json.loads(here("schedule update job --task New --goal --no-plan --json").stdout)
    assert (shown["status"], shown["cwd"]) == ("paused", str(project.folder))
    assert shown["input"] == {"file": str(team.main), "task": "/goal /side New", "model": "haiku", "plan": False}
    times = here("schedule next '30 2 * * *' --tz America/New_York --after 2026-03-07T12:00 -n 2").stdout
    assert times == "2026-03-08T03:00:00-04:00\n2026-03-09T02:30:00-04:00\n"


def test_an_update_unsets_options_and_limits_and_keeps_the_others(here, team):
    team.write(".jalon/skills/notes/SKILL.md", "---\ndescription: Notes.\n---\nDraft notes.")
    options = "--goal --max-rounds 3 --skill notes --model haiku --no-plan --timeout 5m --max-runs-per-day 2"
    limits = "--limit max_steps=9 --limit max_tokens=99"
    here(f"schedule add job .jalon/agents/Main.md --task '/side Look' --every 1h {options} {limits}")

    def unset(*names):
        return json.loads(here(f"schedule update job --json {' '.join(f'--unset {name}' for name in names)}").stdout)

    shown = unset("goal", "plan", "max_steps", "max-runs-per-day")
    assert shown["input"] == {"file": str(team.main), "task": "/skill notes /side Look", "model": "haiku"}
    assert (shown["limits"], shown["maxRunsPerDay"], shown["timeoutSeconds"]) == ({"max_tokens": 99}, None, 300)
    with pytest.raises(InvalidInput, match="What it has: side, skill, model, timeout, max_tokens"):
        unset("goal")
    with pytest.raises(InvalidInput, match="both given and unset"):
        here("schedule update job --unset max_tokens --limit max_tokens=5")
    shown = unset("side", "skill", "model", "timeout")
    assert (shown["input"], shown["timeoutSeconds"]) == ({"file": str(team.main), "task": "Look"}, None)
    assert unset("max_tokens")["limits"] == {}


def test_an_update_unsets_a_programs_flag(here, project):
    for name in ("headline.tb", "rules.py"):
        shutil.copy(ROOT / "examples/programs" / name, project.folder)
    flags = """--input '{"text": "A"}' --agent-decision-provider rules.py --max-agent-steps 3"""
    here(f"schedule add job headline.tb:Publish --every 1h {flags}")
    options = json.loads(here("schedule update job --unset max-agent-steps --json").stdout)["input"]["options"]
    assert "max_agent_steps" not in options and options["agent_decision_provider"].endswith("rules.py")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("schedule add x --shell ls", "--every 5m"),
        ("schedule add x --shell ls --every 5m --at 2099-01-01", "only one"),
        ("schedule add x --every 5m", "TARGET"),
        ("schedule add 'a b' --shell ls --every 5m", "nightly-backup"),
        ("schedule add x --shell ls --cron '0 0 0 1 1 * 2001'", "still to come"),
        ("schedule pause x", "no schedule"),
        ("agent set Main autonomy wild", "long_autonomous"),
        ("agent set nobody autonomy assisted", "agents here: Main"),
        ("run .jalon/agents/Main.md --goal", "Say what to do"),
        ("run .jalon/agents/Main.md --loop '0s Go'", "not an interval"),
        ("run .jalon/agents/Main.md --skill none", "no skill"),
        ("run .jalon/agents/Main.md --max-rounds 3", "--goal"),
        ("run .jalon/agents/Main.md --loop '5m Go' --max-rounds 3", "until it is removed"),
        ("run flow.py --plan", "--plan is for an agent"),
        ("run flow.py:main count=3", """as in --input '{"count": 3}'"""),
        ("run .jalon/agents/Main.md --check true", "--goal"),
        ("run Main --model-option high", "NAME=JSON"),
        ("run Main --model-option stream=true", "sets `stream` itself"),
        ("check flow.py:main", "jalon replay --all"),
    ],
)
def test_a_mistake_says_what_to_type(here, team, line, says):
    with pytest.raises(InvalidInput, match=says):
        here(line)


def test_run_says_when_it_lifts_a_chosen_gate_and_side_and_result_work_on_it(here, project, team):
    team.agent("Main", autonomy="supervised")
    fail = '{"corrections": ["More."]}'
    asks = use("RequestIntervention", question="?")
    team.in_order(Main=[asks, "Aside.", "One.", "Two.", "Three."], critic=['{"passed": true}', fail, fail, fail])
    said = here("run .jalon/agents/Main.md --id run --no-wait -q", code=3).stderr
    assert said.startswith("The tier supervised has a plan gate, but it is off without --plan.\n")
    assert here("tell run '/btw Why?'").stdout == "Aside.\n"
    assert here("reply run r1 Yes. --resume", code=1).stdout == "Three.\n"
    assert project.jalon("result", "run", code=1).stdout == "Three.\n"


def test_a_goal_out_of_rounds_prints_the_command_that_gives_it_more(here, team):
    team.in_order(Main=["Half.", "Whole."], verifier=['{"complete": false}', '{"complete": true}'])
    said = here("run .jalon/agents/Main.md Go --goal --max-rounds 1 --id run -q", code=1).stderr
    command = said.splitlines()[-1].removeprefix("Go on with: jalon ")
    assert here(command.replace("max_rounds=N", "max_rounds=2")).stdout == "Whole.\n"


def test_the_help_cuts_no_sentence_short_and_a_guessed_command_is_pointed_to_ours(here):
    assert "..." not in here("--help").stdout.partition("Commands:")[2]
    assert "`jalon workflows`?" in here("runs", code=2).stderr
    assert "[[" not in here("run --help").stdout


@pytest.mark.parametrize(
    ("line", "extra", "module"),
    [
        ("ui", "ui", "jalon.cli.web"),
        ("workflows --db postgresql:///none", "postgres", "jalon.journal.postgres.database"),
    ],
)
def test_a_missing_extra_is_named_with_the_command_that_installs_it(here, monkeypatch, line, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(context.context, "_flag", "")
    with pytest.raises(JalonError, match=rf"source folder, run: pip install '\.\[{extra}\]'"):
        here(line)
