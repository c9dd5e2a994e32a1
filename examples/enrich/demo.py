"""Enrich 300 rows through a local API with limits and prices, under a cap on the spend, and then raise the cap.

python examples/enrich/demo.py
"""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from api import PRICE, RATE, Api

HERE = Path(__file__).resolve().parent
BATCH = ("batch", "flow.py:enrich", "notes.csv", "--out", "summaries.csv")


def write_rows(file: Path) -> None:
    """One tenant fills the file, and another has its last five rows."""
    with file.open("w", newline="") as opened:
        rows = [("large", f"note {number}") for number in range(295)]
        rows += [("small", f"memo {number}") for number in range(5)]
        csv.writer(opened).writerows([("tenant", "text"), *rows])


def jalon(folder: Path, *words: str, code: int = 0) -> None:
    print(f"\n$ jalon {' '.join(words)}", flush=True)
    if (got := subprocess.run([sys.executable, "-m", "jalon.cli", *words], cwd=folder).returncode) != code:
        sys.exit(f"It exited with {got}, and should have with {code}.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, Api() as api:
        folder = Path(name)
        shutil.copy(HERE / "flow.py", folder)
        write_rows(folder / "notes.csv")
        os.environ.update(ENRICH_URL=api.url, JALON_DB=str(folder / "journal.db"))
        jalon(folder, *BATCH, "--max-cost", "0.25", code=1)
        jalon(folder, "limiters")
        jalon(folder, *BATCH, "--max-cost", "1")
        last_small = max(place for place, call in enumerate(api.served, 1) if call.tenant == "small")
        print(f"\nThe API served {len(api.served)} calls, for {len(api.served) * PRICE:.2f}, at most {RATE} a second.")
        print(f"It refused {len(api.refusals)}. The small tenant, last in the file, was done by call {last_small}.")


if __name__ == "__main__":
    main()
