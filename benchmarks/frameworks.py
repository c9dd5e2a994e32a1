"""The time that Jalon and DBOS each add to a turn of a Pydantic AI agent: one model call and one tool call.

python frameworks.py PYTHON_WITH_DBOS
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
ROUNDS = 5
TURNS = (10, 100)


def measure(python: str, engine: str, turns: int) -> dict[str, float]:
    # Not the usual temporary folder, which may be in memory, where an fsync costs nothing.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        return json.loads(subprocess.check_output([python, HERE / "frameworks_agent.py", engine, str(turns), folder]))


def main(peer_python: str) -> None:
    print(f"Milliseconds a turn, medians of {ROUNDS} rounds\n")
    print("| Turns in a run | With no engine | Jalon adds | DBOS adds | Jalon's over DBOS's |\n|---|---|---|---|---|")
    for turns in TURNS:
        rounds = [(measure(sys.executable, "jalon", turns), measure(peer_python, "dbos", turns)) for _ in range(ROUNDS)]
        plain = median(each["plain"] for pair in rounds for each in pair)
        ours, theirs = (median(pair[side]["added"] for pair in rounds) for side in (0, 1))
        ratio = median(jalon["added"] / dbos["added"] for jalon, dbos in rounds)
        print(f"| {turns} | {plain * 1000:.1f} | {ours * 1000:.1f} | {theirs * 1000:.1f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
