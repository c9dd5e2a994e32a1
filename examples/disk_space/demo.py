"""Schedule a check, let a worker fire it, remove it, and see that its history stays."""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory(prefix="jalon-schedule-") as scratch:
    JALON = [sys.executable, "-P", "-m", "jalon.cli", "--db", str(Path(scratch, "journal.db"))]

    def jalon(*words: str) -> None:
        print(f"\n$ jalon {shlex.join(words)}", flush=True)
        subprocess.run([*JALON, *words], cwd=Path(__file__).parent, stderr=subprocess.STDOUT, check=True)

    jalon("schedule", "add", "space", "flow.py:check", "--input", '{"path": "."}', "--every", "1s")
    print("\n$ jalon worker &", flush=True)
    with subprocess.Popen([*JALON, "worker"], stderr=subprocess.PIPE, text=True) as worker:
        try:
            for news in worker.stderr or ():
                print(news, end="", flush=True)
                # It says nothing of a scheduled run until that has ended.
                if " slot_" in news:
                    break
        finally:
            worker.terminate()
    jalon("schedule", "remove", "space")
    jalon("schedule", "runs", "space")
