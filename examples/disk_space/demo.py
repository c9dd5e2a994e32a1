"""Schedule a check, let a worker fire it, remove it, and see that its history stays."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

with tempfile.TemporaryDirectory(prefix="jalon-schedule-") as scratch:
    JALON = [sys.executable, "-P", "-m", "jalon.cli", "--db", str(Path(scratch, "journal.db"))]

    def jalon(*words: str) -> None:
        print(f"\n$ jalon {shlex.join(words)}", flush=True)
        subprocess.run([*JALON, *words], cwd=Path(__file__).parent, stderr=subprocess.STDOUT, check=True)

    def finished() -> int:
        runs = json.loads(subprocess.check_output([*JALON, "schedule", "runs", "space", "--json"]))
        return sum(run["endedAt"] is not None for run in runs)

    jalon("schedule", "add", "space", "flow.py:check", "--input", '{"path": "."}', "--every", "1s")
    print("\n$ jalon worker &", flush=True)
    with subprocess.Popen([*JALON, "worker"], stderr=subprocess.STDOUT) as worker:
        try:
            while not finished() and worker.poll() is None:
                time.sleep(1)
        finally:
            worker.terminate()
    jalon("schedule", "remove", "space")
    jalon("schedule", "runs", "space")
