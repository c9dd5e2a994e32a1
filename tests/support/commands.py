"""The command line in this process, for the commands that run none of a user's code."""

import shlex

from typer.testing import CliRunner

from jalon.cli import context
from jalon.cli.app import build


def in_process(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("JALON_DB", str(project.db))
    monkeypatch.setattr(context.context, "_journal", None)
    monkeypatch.setattr("gc.freeze", lambda: None)

    def jalon(line, code=0):
        done = CliRunner().invoke(build(line.split()[0]), shlex.split(line), catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done

    return jalon
