"""A pass over a batch, in lines for people."""

from collections.abc import Iterator
from typing import Any, Final

from rich.text import Text

from jalon.cli.context import context
from jalon.cli.display import STYLES
from jalon.cli.terminal import line
from jalon.common.times import SECOND
from jalon.common.wording import duration
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state.history import History

_BAR_CELLS: Final = 24
_WORDS: Final = {"done": "done", "error": "failed", "waiting": "waiting", "running": "running", "pending": "to do"}


def _counts(counts: dict[str, int]) -> Text:
    parts = [line((f"{counts[state]:,} {word}", STYLES[state])) for state, word in _WORDS.items() if counts[state]]
    return Text(", ").join(parts) if parts else line("no rows")


def bar(history: History) -> Text | None:
    """With the rate of this process's rows, and the time that the rest would take at that rate."""
    if (tally := JSON.load(history.progress)) is None:
        return None
    counts = tally["counts"]
    rows, left = sum(counts.values()), counts["pending"] + counts["running"]
    full = _BAR_CELLS * (rows - left) // rows if rows else _BAR_CELLS
    text = line(("█" * full, "green"), ("░" * (_BAR_CELLS - full), "dim"), " ") + _counts(counts)
    if tally.get("ran") and history.worked_at > tally["since"]:
        rate = tally["ran"] * SECOND / (history.worked_at - tally["since"])
        pace = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}" if rate < 10 else f"{rate:.0f}"
        text += line((f" · {pace} rows/s" + (f" · {duration(left / rate)} left" if left else ""), "dim"))
    return text


def summary(run_id: str, history: History) -> Iterator[Text]:
    tally: dict[str, Any] | None = JSON.load(history.progress)
    if tally is None:
        return
    yield line("Rows: ") + _counts(tally["counts"])
    for cause in tally.get("causes", ()):
        yield line((f"  {cause['count']:,} failed", "red"), f", such as line {cause['line']}: ", cause["error"])
        yield line("    ", (context.command("workflow", cause["run"]), "cyan"))
    if count := tally.get("outdated"):
        lines = ", ".join(map(str, tally["outdated_lines"])) + (", …" if count > len(tally["outdated_lines"]) else "")
        yield line(
            f"  {count:,} changed after running, and left as they ran (line {lines}). --rerun-changed runs them."
        )
    if count := tally.get("repeated"):
        yield line(
            f"  {count:,} the same as an earlier row, sharing its run. If they are not, tell them apart with --key."
        )
    if count := tally.get("invalid"):
        yield line(f"  {count:,} skipped as invalid: ", (context.command("logs", run_id), "cyan"))
    if count := tally.get("removed_unfinished"):
        yield line(f"  {count:,} no longer in the file, and unfinished. They go on if answered, unless cancelled.")
    if tally["counts"]["waiting"]:
        yield line("See what the waiting rows ask with: ", (context.command("requests", run_id), "cyan"))
