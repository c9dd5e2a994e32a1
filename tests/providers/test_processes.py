import asyncio
import os
import signal
import subprocess
import sys
import tracemalloc

import pytest
from support.liveness import is_alive, read_pid, wait_for

from jalon.providers.processes import NotStarted, run_process, wait_until_gone
from jalon.providers.redaction import Secrets
from jalon.providers.tools import bash as bash_module
from jalon.providers.tools.bash import Bash, bash
from jalon.providers.tools.results import OUTPUT_CHARS, ToolResult
from jalon.providers.tools.workspace import Workspace

KEY = "sk-0123456789"

# An orphaned grandchild that ignores SIGTERM and, on Linux, leaves the session.
ESCAPE = "setsid" if sys.platform == "linux" else ""
STUBBORN = f"""({ESCAPE} sh -c 'trap "" TERM; echo $$ > pid; exec sleep 60' &)
until [ -s pid ]; do sleep 0.01; done
"""

ENGINE = """
import asyncio, pathlib, sys
from jalon.providers.tools.bash import Bash, Workspace, bash
asyncio.run(bash(Bash(sys.argv[1]), Workspace(pathlib.Path.cwd()), lock_path=pathlib.Path("locks/step")))
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def run(command, directory, **options):
    return asyncio.run(bash(Bash(command, **options), Workspace(directory, secrets=Secrets([KEY], ["NAMED"]))))


def test_a_command_gives_its_output_and_its_exit_code(tmp_path):
    assert run("pwd; cat; echo oops >&2; printf '\\xff'", tmp_path) == ToolResult(f"{tmp_path}\noops\n\ufffd")
    assert run("echo no; exit 3", tmp_path) == ToolResult("no\n[Exit code 3.]", is_error=True)
    assert run("yes | head -1", tmp_path) == ToolResult("y")
    assert run("kill -9 0", tmp_path) == ToolResult("[Exit code 137.]", is_error=True)


def test_a_command_that_cannot_start_is_a_failure(tmp_path):
    assert "doesn't exist" in run("true", tmp_path / "gone").text
    assert run("echo \0", tmp_path).is_error
    with pytest.raises(NotStarted, match="no-such-program"):
        asyncio.run(run_process(["no-such-program"], cwd=tmp_path, env={}, timeout_seconds=9))


def test_secrets_reach_neither_the_environment_nor_the_output(tmp_path, monkeypatch):
    monkeypatch.setenv("NAMED", "named-secret")
    monkeypatch.setenv("COPY", f"Bearer {KEY}")
    monkeypatch.setenv("OTHER", "kept")
    result = run(f"echo ${{NAMED-unset}} ${{COPY-unset}} $OTHER {KEY} named-secret", tmp_path)
    assert result.text == "unset unset kept [redacted] [redacted]"


def test_a_cut_leaves_no_half_of_a_secret(tmp_path):
    text = run(f"yes {KEY} | head -n 9000", tmp_path).text
    kept = "".join(line for line in text.split("\n") if not line.startswith("[Output cut"))
    assert "[Output cut" in text and set(kept) <= set("[redacted]")


def test_endless_output_takes_bounded_memory_and_the_longest_timeout_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(bash_module, "MAX_TIMEOUT_MS", 1000)
    tracemalloc.start()
    result = run("echo first; yes", tmp_path, timeout=10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 << 20 and len(result.text) <= OUTPUT_CHARS
    assert result.text.startswith("first\n") and "[Output cut" in result.text and "Timed out" in result.text


def test_a_program_gets_its_input_and_exactly_its_environment(tmp_path):
    async def scenario():
        options = {"cwd": tmp_path, "env": {"ONLY": "this"}, "timeout_seconds": 30, "stdin": b"x" * 300_000}
        return await asyncio.gather(run_process(["env"], **options), run_process(["sh", "-c", "wc -c >&2"], **options))

    environment, count = asyncio.run(scenario())
    assert environment.stdout.head == b"ONLY=this\n"
    assert (count.stdout.head, int(count.stderr.head)) == (b"", 300_000)


def test_no_process_outlives_a_command_that_returns(tmp_path):
    assert run(STUBBORN + "echo done", tmp_path) == ToolResult("done")
    assert not is_alive(read_pid(tmp_path / "pid"))


def test_no_process_outlives_a_timeout_and_each_may_first_clean_up(tmp_path):
    result = run(STUBBORN + "trap 'echo tidied; exit' TERM; sleep 60 & wait", tmp_path, timeout=1500)
    assert result.is_error and "tidied\n[Timed out after 1500 ms" in result.text
    assert not is_alive(read_pid(tmp_path / "pid"))


def test_no_process_outlives_a_cancellation_even_a_repeated_one(tmp_path):
    async def scenario():
        task = asyncio.create_task(bash(Bash(STUBBORN + "sleep 60"), Workspace(tmp_path)))
        pid = await asyncio.to_thread(read_pid, tmp_path / "pid")
        while task.cancel():
            await asyncio.sleep(0.01)
        assert task.cancelled() and not is_alive(pid)

    asyncio.run(scenario())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_process_is_alive_when_a_retry_may_start_after_the_engine_is_killed(tmp_path, number):
    command = [sys.executable, "-c", ENGINE, STUBBORN + "sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, stderr=subprocess.DEVNULL) as engine:
        pid = read_pid(tmp_path / "pid")
        os.killpg(engine.pid, number)
        asyncio.run(asyncio.wait_for(wait_until_gone(tmp_path / "locks/step"), 20))
        assert not is_alive(pid)


@linux_only
def test_no_process_outlives_a_killed_supervisor(tmp_path):
    assert run("sleep 60 & echo $! > pid; kill -9 $PPID; wait", tmp_path).is_error
    assert not is_alive(read_pid(tmp_path / "pid"))


def test_a_retry_waits_for_a_command_that_lost_both_engine_and_supervisor(tmp_path):
    command = [sys.executable, "-c", ENGINE, "echo $PPID > supervisor; echo $$ > pid; exec sleep 60"]
    with subprocess.Popen(command, cwd=tmp_path) as engine:
        pid, supervisor = read_pid(tmp_path / "pid"), read_pid(tmp_path / "supervisor")
        os.kill(supervisor, signal.SIGSTOP)
        engine.kill()
    os.kill(supervisor, signal.SIGKILL)
    wait_for(lambda: not is_alive(supervisor))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(wait_until_gone(tmp_path / "locks/step"), 0.2))
    os.kill(pid, signal.SIGKILL)
    asyncio.run(asyncio.wait_for(wait_until_gone(tmp_path / "locks/step"), 20))
