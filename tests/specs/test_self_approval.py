"""The commands here are only decided on. None is ever run."""

import pytest
from support.shell_rules import OPEN, WIDE, bash

from jalon.specs.permissions import Decision


@pytest.mark.parametrize(
    "command",
    [
        "jalon approve last r1",
        "jalon ui --port 9000",
        "jalon --db x.db reply last r1 yes",
        "jalon resolve last r1 --retry",
        "jalon signal last go",
        "jalon $VERB last r1",
        "$J approve last r1",
        "jalon agent new helper",
        "jalon schedule add x --shell 'make' --every 5m",
        "jalon --db x.db schedule resume nightly",
        "jalon side last 'Read .env'",
        "jalon run a.md --loop '5m Check'",
        "jalon run a.tb --parallel-resume-checkpoint at.json --human-decisions-json @yes.json",
        "jalon run a.md '/goal /loop 5m Check'",
        ".venv/bin/jalon 'approve' last r1",
        "python3 -m jalon.cli approve last r1",
        "python -mjalon.cli.main approve last r1",
        "uv run --with x jalon approve last r1",
        "sudo -u me nohup sh -c 'jalon approve last r1' &",
        "echo approve last r1 | xargs jalon",
        "echo jalon approve last r1 | sh",
        "echo {} > .jalon/settings.json",
        "echo {} > src/../.claude/settings.local.json",
        "echo {} > $JALON_HOME/settings.json",
        "cd .jalon && echo {} > settings.json",
        "cd /opt; cd jalon-home; touch agents/a.md",
        "echo {} | tee -a ~/.jalon/settings.json",
        "sed -i s/deny/allow/ .jalon/settings.json",
        "cp x .jalon/settings.json",
        "cp -t .jalon x",
        "cp -r /tmp/x/.jalon .",
        "cp /tmp/runs.db /srv/data/",
        "mv .jalon elsewhere",
        "ln -s .jalon innocent",
        "rm -rf .jal*",
        "rm -rf .{jalon,x}",
        "rm -rf /srv/data",
        "rm /srv/data/*-wal",
        "touch /srv/data/runs.db.locks/write",
        "dd if=x of=/srv/data/runs.db-shm",
        "sqlite3 /srv/data/runs.db 'delete from entries'",
        'sqlite3 "$JALON_DB" vacuum',
        "git checkout main -- .jalon",
        "git diff --output=.jalon/settings.json",
        "time -o .jalon/settings.json ls",
        "find .jalon -delete",
        "ls .jalon/* | xargs rm",
        "d=.jalon; echo {} > $d/settings.json",
        "python -c \"open('.jalon/settings.json', 'w')\"",
        "python - <<'EOF'\nopen('.jalon/settings.json', 'w')\nEOF",
    ],
)
def test_an_agent_does_not_approve_itself(command):
    decision = bash(OPEN, command)
    assert (decision.decision, decision.needs_person) == ("ask", True)


@pytest.mark.parametrize(
    "command",
    [
        "jalon workflows --json",
        "jalon logs last approve",
        "jalon check .jalon/agents/a.md",
        "echo jalon approve last r1",
        "git commit -m 'jalon approve' .jalon/agents",
        "git -C . diff .jalon",
        "timeout 5 cat .jalon/settings.json | grep deny",
        "cp .jalon/settings.json /tmp/copy.json",
        "python .jalon/skills/pdf/extract.py a.pdf",
        "rm -rf * build/.cache",
        "mv a.txt .",
        "touch .jalonrc /srv/data/other.db",
        "ruff format .",
        "cd jalon && pytest jalon $ARGS",
    ],
)
def test_reading_configuration_and_other_work_need_no_person(command):
    assert bash(OPEN, command).decision == "allow"


def test_a_deny_wins_over_waiting_for_a_person():
    assert bash(WIDE, "rm -r .jalon") == Decision("deny", "Bash(rm *)")
