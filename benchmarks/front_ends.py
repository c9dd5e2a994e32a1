"""Compiling a large program, and resuming a long goal beside a short one."""

import asyncio
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from batches import HERE, JALON

import jalon

ROUNDS = 9
LINES = 10_000
UNFINISHED = {"text": {"complete": False, "reason": "Two errors are left.", "follow_up": "Mend the next."}}
BLOCKED = {"text": {"complete": False, "blocked": True, "reason": "No token.", "follow_up": "Which token?"}}
COMPLETE = {"text": {"complete": True, "reason": "The build passes."}}


def compile_seconds() -> float:
    """The declarations of an example, again and again under new names."""
    head, _, body = (HERE.parent / "examples/programs/credit.tb").read_text().partition("module shop.credit\n")
    names = "|".join(re.findall(r"^(?:memory|enum|type|tool|agent|strategy) (\w+)", body, re.MULTILINE))
    copies = (re.sub(rf"\b({names})\b", rf"\g<1>{number}", body) for number in range(LINES // body.count("\n") + 1))
    Path("large.tb").write_text(f"{head}module large\n{''.join(copies)}")
    started = time.perf_counter()
    subprocess.run([*JALON, "compile", "large.tb"], check=True, capture_output=True)
    return time.perf_counter() - started


async def resume_seconds(rounds: int) -> float:
    """Of a goal that has asked a question in the last of its rounds, through one more round to its end."""
    verdicts = [*[UNFINISHED] * (rounds - 1), BLOCKED, COMPLETE]
    replies = Path(f"replies-{rounds}.json")
    replies.write_text(json.dumps({"fixer": ["A report. " * 20] * (rounds + 1), "fixer:verifier": verdicts}))
    fixer = jalon.agent("fixer.md", model=f"scripted:{replies}", max_rounds=rounds + 1)
    async with jalon.Engine("journal.db") as engine:
        run = await engine.run(fixer("/goal Make the docs build pass."))
        await engine.tell(run.id, "The one in the vault.")
        started = time.perf_counter()
        assert (await engine.resume(run.id)).state == "done"
        return time.perf_counter() - started


def main() -> None:
    Path("fixer.md").write_text("---\nname: fixer\ndescription: Mends documentation.\ntools: Read\n---\nMend it.\n")
    print("| Workload | Measured |\n|---|---|")
    print(f"| `jalon compile` on {LINES:,} lines | {median(compile_seconds() for _ in range(ROUNDS)):.2f} s |")
    pairs = [[asyncio.run(resume_seconds(rounds)) for rounds in (2, 200)] for _ in range(ROUNDS)]
    print(f"| Resuming a goal after 200 rounds | {median(long for _, long in pairs) * 1000:.0f} ms |")
    print(f"| That, against a goal of 2 rounds | {median(long / short for short, long in pairs):.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=HERE) as folder:
        os.environ["JALON_HOME"] = folder
        os.chdir(folder)
        main()
        os.chdir(HERE)
