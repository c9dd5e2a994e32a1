"""A foreground run at a real pseudo-terminal."""

import json
import os
import pty
import select
import subprocess
import time

import pytest
from support.model_server import reply
from support.team import bash, use


class Terminal:
    def __init__(self, project, *arguments, task=None):
        self._project, self.seen, self._read_to = project, "", 0
        self._ours, theirs = pty.openpty()
        streams = {"stdin": subprocess.PIPE if task else theirs, "stderr": theirs}
        self._process = project.spawn(
            "run", *arguments, "--id", "run", env={"TERM": "xterm"}, fresh=bool(task), **streams
        )
        os.close(theirs)
        if task:
            self._process.stdin.write(task)
            self._process.stdin.close()
            self._process.stdin = None

    def expect(self, text):
        deadline = time.monotonic() + 60
        while (at := self.seen.find(text, self._read_to)) < 0:
            assert select.select([self._ours], [], [], deadline - time.monotonic())[0], self.seen
            self.seen += os.read(self._ours, 4096).decode(errors="replace")
        self._read_to = at + len(text)

    def type(self, text, after=None):
        if after:
            self.expect(after)
        os.write(self._ours, text.encode())

    def result(self):
        try:
            return self._project.finish(self._process).stdout
        finally:
            os.close(self._ours)


def test_a_command_a_diff_and_a_question_are_shown_and_answered_there(project, team):
    team.write("notes.txt", "old\n")
    once = reply(bash("echo ran | tee -a effects"))
    asks = [use("Write", file_path="notes.txt", content="new\n"), use("RequestIntervention", question="Which one?")]
    team.script = {"Main": [once, once, reply(bash("echo no >> effects")), *asks, "End."]}
    terminal = Terminal(project, "Main", "-", task="From a pipe.")
    terminal.expect("$ echo ran | tee -a effects")
    terminal.type("maybe\n", after="[a]lways: ")
    terminal.type("a\n", after="[a]lways: ")
    terminal.type("no, not that file\n", after="r2 [y]es, or [n]o and why: ")
    terminal.expect("-old")
    terminal.type("y\n", after="r3 [y]es")
    terminal.expect("Which one?")
    terminal.type("x" * 5000 + "\n", after="r4 Your answer: ")
    terminal.expect("has cut that line")
    terminal.type("The blue.\nOr the red.\n", after="r4 Your answer: ")
    assert terminal.result() == "End.\n"
    assert (project.effects, (team.folder / "notes.txt").read_text()) == (["ran", "ran"], "new\n")
    local = json.loads((team.folder / ".jalon/settings.local.json").read_text())
    assert local == {"permissions": {"allow": ["Bash(echo ran | tee -a effects)"]}}
    *_, denied, _, answered = team.results("Main")
    assert denied.endswith("not that file") and answered == "The blue.\nOr the red."
    assert team.last_told("Main", 0) == "From a pipe." and "Write(notes.txt) done" in terminal.seen


def test_another_shell_can_answer_and_what_was_typed_for_that_request_answers_no_other(project, team):
    team.script = {"Main": [reply(bash("echo one >> effects"), bash("echo two >> effects")), "End."]}
    terminal = Terminal(project, "Main")
    terminal.type("y", after="r1 [y]es")
    project.jalon("approve", "run", "r1", "--as", "elsewhere")
    terminal.expect("answered by elsewhere")
    terminal.type("\n", after="r2 [y]es")
    terminal.type("\x04", after="r2 [y]es")
    terminal.expect("jalon approve run r2")
    project.jalon("approve", "run", "r2", "--deny")
    assert (terminal.result(), project.effects) == ("End.\n", ["one"])


@pytest.mark.chaos
def test_a_workflows_doubt_and_typed_question_are_answered_there_too(project):
    project.write("""
        @jalon.step
        def pay() -> int:
            raise jalon.OutcomeUnknown("No answer.")

        @jalon.workflow
        async def main() -> int:
            return await pay() + await jalon.ask("How many?", int)
    """)
    terminal = Terminal(project, "flow.py:main")
    terminal.type("applied 40\n", after="as JSON: ")
    terminal.type("two\n", after="r2 Your answer: ")
    terminal.expect("error")
    terminal.type("2\n", after="r2 Your answer: ")
    assert terminal.result() == "42\n"
