"""Give an agent a goal, answer the one question that blocks it, and read the verdict on each round.

The model's replies are played from replies.json, and the tools really run, on a copy of this folder.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

GOAL = ("run", ".jalon/agents/fixer.md", "--goal", "Make the docs build pass", "--autonomy", "bounded_autonomous")

with tempfile.TemporaryDirectory(prefix="jalon-goal-") as scratch:
    shutil.copytree(Path(__file__).parent, scratch, dirs_exist_ok=True)
    for expected, *words in (
        (3, *GOAL, "--model", "scripted:replies.json", "--no-wait"),
        (0, "tell", "last", "Link to install.md", "--resume"),
        (0, "logs", "last", "goal"),
    ):
        print(f"\n$ jalon {shlex.join(words)}", flush=True)
        command = [sys.executable, "-P", "-m", "jalon.cli", "--db", "journal.db", *words]
        if (code := subprocess.run(command, cwd=scratch, stderr=subprocess.STDOUT).returncode) != expected:
            sys.exit(f"That exited with {code}, not {expected}.")
    sys.exit(subprocess.run([sys.executable, "build.py"], cwd=scratch).returncode)
