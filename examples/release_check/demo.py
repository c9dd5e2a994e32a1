"""Check a branch of a scratch git repository with a parent agent and three sub-agents.

The model's replies are played from replies.json, and the tools really run. With OPENAI_BASE_URL or
LITELLM_BASE_URL set, that server's model answers instead, and you answer its requests from another shell.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
RUN = ("run", ".jalon/agents/Main/AGENT.md", "--task", "Can the branch `discounts` be released?")
RELEASED = {
    "README.md": "# Prices\n\n`total(prices)` adds up prices in cents.\n",
    "prices.py": "def total(prices):\n    return sum(prices)\n",
    "test_prices.py": (
        "import unittest\n\nimport prices\n\n\nclass Prices(unittest.TestCase):\n"
        "    def test_total(self):\n        self.assertEqual(prices.total([100, 250]), 350)\n"
    ),
}
ADDED = "\n\ndef discounted(price, percent):\n    return price * (100 - percent) // 100\n"


def git(*arguments: str) -> None:
    identity = ("-c", "user.name=example", "-c", "user.email=example@localhost", "-c", "commit.gpgsign=false")
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def make_repository() -> None:
    shutil.copytree(HERE / ".jalon", ".jalon")
    for name, text in RELEASED.items():
        Path(name).write_text(text)
    git("init", "--initial-branch", "main")
    git("add", ".")
    git("commit", "-m", "Add prices")
    git("switch", "--create", "discounts")
    Path("prices.py").write_text(RELEASED["prices.py"] + ADDED)
    git("commit", "-am", "Add discounts")


def jalon(*arguments: str, expect: int = 0) -> None:
    print(f"\n$ jalon {shlex.join(arguments)}", flush=True)
    code = subprocess.run([sys.executable, "-P", "-m", "jalon.cli", *arguments], stderr=subprocess.STDOUT).returncode
    if code != expect:
        sys.exit(f"That exited with {code}, not {expect}.")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="jalon-release-") as scratch:
        os.chdir(tempfile.mkdtemp(dir=scratch))
        make_repository()
        journal = str(Path(scratch, "journal.db"))
        if os.environ.get("OPENAI_BASE_URL") or os.environ.get("LITELLM_BASE_URL"):
            jalon(*RUN, "--db", journal, *sys.argv[1:])
        else:
            os.environ["JALON_DB"] = journal
            jalon(*RUN, "--model", f"scripted:{HERE / 'replies.json'}", "--no-wait", expect=3)
            jalon("approve", "last", "r1", "--resume", expect=3)
            jalon("reply", "last", "r2", "No, fix it first.", "--resume")
            jalon("logs", "last", "test_runner")
        os.chdir(HERE)


if __name__ == "__main__":
    main()
