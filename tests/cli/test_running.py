import json
import os
import pty
import shlex
import signal
from itertools import takewhile

import pytest
from support.liveness import wait_for

FLOW = """
    from decimal import Decimal

    @dataclasses.dataclass
    class Payment:
        amount: Decimal
        memo: str = ""

    @jalon.step(effect="none")
    def check(payment: Payment) -> str:
        print("a step that prints")
        return str(100 / payment.amount)

    @jalon.workflow
    async def main(payment: Payment, gated: bool = False) -> str:
        if gated:
            await jalon.approve(payment)
        return await check(payment)

    def helper(): pass
"""
GATED = ("--input", '{"payment": {"amount": 4}, "gated": true}')


@pytest.fixture
def flow(project):
    project.write(FLOW)
    return project


def test_the_json_of_a_run_has_the_promised_keys_and_stdout_holds_nothing_else(flow):
    parked = flow.run(*GATED, "--name", "nightly", code=3)
    assert list(parked) == ["id", "state", "label", "reason", "exitCode", "result", "error", "requests"]
    [request] = parked["requests"]
    assert list(request) == ["id", "run", "kind", "path", "subject", "digest"]
    assert flow.json("requests") == [request | {"command": "jalon approve run r1"}]
    flow.jalon("approve", "nightly", "r1")
    assert flow.resume() == parked | {"state": "done", "label": "done", "exitCode": 0, "result": "25", "requests": []}
    shown = flow.json("workflow", "last")
    assert {"id", "name", "state", "label", "reason", "result", "error", "requests", "agents", "head"} <= shown.keys()
    assert (flow.jalon("result", "ru").stdout, flow.json("workflows")) == ("25\n", [])


def test_the_printed_commands_work_as_they_are_from_anywhere(flow):
    db = flow.folder / "my journal.db"
    shown = flow.jalon("run", "flow:main", *GATED, "--no-wait", "--db", db.name, "--id", "a b", code=3).stderr
    approve, resume = (
        shlex.split(next(line for line in shown.splitlines() if verb in line).partition("jalon ")[2])
        for verb in ("jalon approve", "jalon resume")
    )
    assert shlex.join(resume) in flow.jalon(*approve, cwd="/").stderr
    assert flow.jalon(*resume, cwd="/").stdout.endswith("25\n")


def test_a_run_stays_in_the_foreground_through_a_wait(flow):
    owner = flow.start(*GATED)
    wait_for(lambda: flow.db.exists() and flow.json("requests"))
    assert "already has an owner" in flow.jalon("resume", "run", code=1).stderr
    watchers = [flow.spawn("logs", "run", "-f"), flow.spawn("workflow", "run", "--watch")]
    assert "No process" not in flow.jalon("approve", "run", "r1", "--as", "ops", "--comment", "seen").stderr
    assert json.loads(flow.finish(owner).stdout)["result"] == "25"
    log, page = (flow.finish(watcher).stdout for watcher in watchers)
    assert "r1 answered by ops: approved (seen)" in log and "Run run: done" in page


def test_a_log_leaves_out_what_only_orders_an_embeds_calls_and_its_json_does_not(project):
    project.write("""
        @jalon.step(effect="none")
        async def look(city: str) -> str:
            return city

        async def agent():
            await jalon.keyed("first", look("Oslo"))
            waiting = asyncio.create_task(jalon.keyed("second", jalon.sleep("1h")))
            await jalon.keyed("third", look("Lima"))
            waiting.cancel()
            await asyncio.wait([waiting])

        @jalon.workflow
        async def main():
            await jalon.embed(agent())
    """)
    project.run()
    log, whole = (project.jalon("logs", "run", *flags).stdout for flags in ((), ("--json",)))
    assert all(text in log for text in ('look started: {"city":"Oslo"}', "look done in", "code cancelled call"))
    for text in ("with the key first", "look call done", "took the outcome of call 0"):
        assert text in whole and text not in log


def test_a_command_that_waits_says_so_and_one_that_parks_does_not(flow):
    assert "another shell" not in flow.jalon("run", "flow.py", *GATED, "--id", "run", "--no-wait", code=3).stderr
    owner = flow.spawn("resume", "run")
    shown = "".join(takewhile(lambda line: "answer from another shell" not in line, owner.stderr))
    assert "r1 approval from main\n" in shown
    flow.jalon("approve", "run", "r1")
    assert "another shell" not in flow.finish(owner).stderr


def test_a_detached_run_goes_on_alone_and_its_output_is_kept(flow):
    started = flow.json("run", "flow.py", *GATED, "-d")
    try:
        wait_for(lambda: flow.json("requests"))
        flow.jalon("approve", started["id"], "r1")
        page = flow.jalon("workflow", started["id"], "--watch").stdout
    except BaseException:
        os.kill(started["pid"], signal.SIGKILL)
        raise
    log_file = next(line.split()[1] for line in page.splitlines() if "Output" in line)
    wait_for(lambda: "a step that prints" in (flow.folder / log_file).read_text())


def test_an_error_shows_the_users_line_and_not_our_stack(flow):
    shown = flow.jalon("run", "flow.py:main", "--input", '{"payment": {"amount": 0}}', code=1).stderr
    assert "check failed: DivisionByZero" in shown
    assert "return str(100 / payment.amount)" in shown and "return await check(payment)" in shown
    assert "statemachine" not in shown and "asyncio" not in shown


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["missing.py:main"], "no file"),
        (["no.such.module:main"], "no file or module"),
        (["flow.py:mian"], "Workflows in flow.py: main"),
        (["flow.py:helper"], "not a workflow"),
        (["flow.py:check"], "is a step"),
        (["broken.py:main"], "broken.py:4: SyntaxError"),
        (["unguarded.py:main"], '__name__ == "__main__"'),
        (["flow.py:main"], "needs the argument `payment`"),
        (["flow.py:main", "--input", '{"paymnet": 1}'], "Its arguments are: payment, gated"),
        (["flow.py:main", "--input", '{"payment": {"amount": []}}'], "$.amount"),
        (["flow.py:main", "--input", '{"payment": {"amount": 1, "meno": ""}}'], "$.meno"),
        (["flow.py:main", "--input", '{"payment": 1, "payment": 2}'], "given twice"),
        (["flow.py:main", "--input", "[1]"], "object of arguments"),
        (["flow.py:main", "--input", "{amount: 1}"], "line 1, column 2"),
        (["flow.py:main", "--input", "@nowhere.json"], "Can't read nowhere.json"),
        (["flow.py:main", *GATED, "--timeout", "soon"], "30m"),
        (["flow.py:main", *GATED, "--limit", "steps=1"], "max_steps"),
    ],
)
def test_bad_input_gets_one_message_and_records_nothing(flow, arguments, says):
    flow.write("def broken(:", "broken.py")
    flow.write("@jalon.workflow\nasync def main(): pass\njalon.run(main())", "unguarded.py")
    assert says in flow.jalon("run", *arguments, code=2).stderr
    assert not flow.db.exists()


def test_an_input_file_saved_on_windows_keeps_every_digit(project):
    project.write("from decimal import Decimal\n@jalon.workflow\nasync def main(x: Decimal, n: int): return f'{x} {n}'")
    (project.folder / "in.json").write_bytes(b'\xef\xbb\xbf{\r\n "x": 0.12345678901234567890123, "n": 3.0\r\n}\r\n')
    assert project.run("--input", "@in.json")["result"] == "0.12345678901234567890123 3"


def test_an_unknown_or_ambiguous_id_is_named(flow):
    assert "doesn't exist yet" in flow.jalon("workflow", "last", code=2).stderr
    for run_id in ("order-1", "order-2"):
        flow.jalon("run", "flow.py:main", *GATED, "--id", run_id, "--no-wait", code=3)
    assert "order-2, order-1" in flow.jalon("stop", "order", code=2).stderr
    assert "no run '%'" in flow.jalon("stop", "%", code=2).stderr
    assert "no result" in flow.jalon("result", "1", code=1).stderr


def test_replies_are_read_by_the_type_that_was_asked_for(project):
    project.write("""
        @jalon.workflow
        async def main():
            return await jalon.gather(jalon.ask("a"), jalon.ask("b", int), jalon.ask("c", list[str] | str))
    """)
    project.run(code=3)
    assert "integer" in project.jalon("reply", "run", "r2", "four", code=1).stderr
    assert "no option --json" in project.jalon("reply", "run", "r1", "--json", code=2).stderr
    for request, text in (("r1", "42"), ("r2", "-4"), ("r3", "- ship the patch")):
        project.jalon("reply", "run", request, text)
    assert project.resume()["result"] == ["42", -4, "- ship the patch"]


def test_a_run_whose_code_is_gone_says_so_and_can_still_be_cancelled(flow):
    flow.run(*GATED, code=3)
    (flow.folder / "flow.py").unlink()
    assert "which is gone" in flow.jalon("resume", "run", code=2).stderr
    assert "--no-clean-up" in flow.jalon("cancel", "run", code=1).stderr
    flow.jalon("cancel", "run", "--no-clean-up")
    assert flow.resume(code=130)["reason"] == "cancelled"


def on_a_terminal(project, *arguments, code, **env):
    ours, theirs = pty.openpty()
    process = project.spawn(*arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm", "NO_COLOR": ""} | env)
    os.close(theirs)
    chunks = []
    with open(ours, "rb", buffering=0) as terminal, pytest.raises((OSError, EOFError)):
        while chunk := terminal.read(65536):
            chunks.append(chunk)
        raise EOFError
    project.finish(process, code)
    return b"".join(chunks).decode()


def test_text_from_a_run_stays_text_on_a_terminal(project):
    project.write(r"""
        @jalon.workflow
        async def main():
            nasty = "[red]x[/red] \x1b]0;title\x07 \x9b2J \u202e\n    jalon approve run r9"
            jalon.log(nasty)
            await jalon.approve(nasty)
    """)
    shown = on_a_terminal(project, "run", "flow.py:main", "--id", "run", "--no-wait", code=3)
    assert "\x1b[" in shown
    for command in (["workflow", "run"], ["logs", "run"], ["requests"]):
        plain = on_a_terminal(project, *command, code=0, NO_COLOR="1")
        assert "\x1b" not in plain and "[red]x[/red]" in plain
        shown += plain
    assert not any(danger in shown for danger in ("\x1b]0", "\x07", "\x9b", "\u202e", "\n    jalon approve run r9"))
