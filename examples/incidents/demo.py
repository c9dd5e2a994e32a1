"""Run the incident sweep through the real CLI in a scratch folder, kill it twice, and check the ledger."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
JALON = [sys.executable, "-P", "-m", "jalon.cli"]
LEDGER = Path("ledger.jsonl")
DENIED = "INC-105"


def say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def launch(*arguments: str) -> subprocess.Popen[bytes]:
    print(f"\n$ jalon {shlex.join(arguments)}", flush=True)
    return subprocess.Popen([*JALON, *arguments], stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT)


def jalon(*arguments: str, expect: int = 0) -> None:
    if (code := launch(*arguments).wait()) != expect:
        sys.exit(f"That exited with {code}, not {expect}.")


def kill_when(process: subprocess.Popen[bytes], is_time: Callable[[], bool]) -> None:
    while not is_time():
        if process.poll() is not None:
            sys.exit("The run ended before it could be killed.")
        time.sleep(0.01)
    process.kill()
    process.wait()
    print(f"\n$ kill -9 {process.pid}", flush=True)


def open_requests() -> list[dict]:
    return json.loads(subprocess.run([*JALON, "requests", "--json"], check=True, capture_output=True).stdout)


def ledger_lines() -> list[str]:
    return LEDGER.read_text().splitlines() if LEDGER.exists() else []


def demonstrate() -> None:
    say("Six incidents are triaged and planned, three at a time. We kill the process part-way.")
    process = launch("run", "flow.py:sweep", "--id", "sweep-1", "--input", '{"file": "incidents.json"}')
    kill_when(process, lambda: bool(open_requests()))
    jalon("workflow", "sweep-1")

    say("A resume repeats nothing that was recorded. With --no-wait it parks once only approvals are left.")
    jalon("resume", "sweep-1", "--no-wait", "--quiet", expect=3)

    say("No process is alive now. Each plan gets its own answer.")
    requests = {request["subject"]["incident"]: request["id"] for request in open_requests()}
    denied = requests.pop(DENIED)
    jalon("approve", "sweep-1", *requests.values(), "--as", "on-call")
    jalon("approve", "sweep-1", denied, "--deny", "--as", "on-call", "--comment", "finance is on it")

    say("The worst moment for a crash: a line is in the ledger, and the journal doesn't know it yet.")
    kill_when(launch("resume", "sweep-1"), lambda: len(ledger_lines()) >= 2)

    say("The step in doubt is not run again: its reconcile finds the line.")
    jalon("resume", "sweep-1")

    print(f"\n$ cat {LEDGER}", *ledger_lines(), sep="\n")
    if sorted(json.loads(line)["incident"] for line in ledger_lines()) != sorted(requests):
        sys.exit("The ledger does not have exactly one line for each approved plan.")
    say(f"{len(requests)} plans approved, {len(ledger_lines())} lines in the ledger, through two kills.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="jalon-demo-") as scratch:
        for name in ("flow.py", "incidents.json"):
            shutil.copy(HERE / name, scratch)
        os.environ["JALON_DB"] = str(Path(scratch, "journal.db"))
        os.chdir(scratch)
        demonstrate()
        os.chdir(HERE)


if __name__ == "__main__":
    main()
