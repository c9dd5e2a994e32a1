"""A run in lines for people: where it stands, its tree of machines, and what to type next."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, Final, NamedTuple

from rich.cells import cell_len
from rich.text import Text

from jalon.cli.context import context
from jalon.cli.terminal import as_text, line, warning_lines
from jalon.common.times import SECOND
from jalon.common.wording import count_of, duration, local_time
from jalon.journal.format.entries import ROOT, BatchRow, SignalAwaited
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.money import show_amount
from jalon.statemachine.core.state.records import SignalRecord
from jalon.statemachine.core.text import excerpt
from jalon.statemachine.core.views.children import Child
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.limiters import KeyStatus, LimiterStatus
from jalon.statemachine.core.views.run import Request, Run, RunSummary, history_of, label_of
from jalon.statemachine.core.views.waits import waits_of_machines
from jalon.statemachine.notifications.requests import answer_commands

# Plain text, a (text, style) pair, or text that is already styled.
Cell = str | tuple[str, str] | Text

STYLES: Final = {"pending": "dim", "running": "cyan", "waiting": "yellow", "done": "green", "error": "red"}
_MAX_SUBJECT_CHARACTERS: Final = 20_000
_DIFF_STYLES: Final = {"+": "green", "-": "red", "@": "cyan"}
_MAX_WAITS: Final = 10
_MAX_MESSAGES: Final = 20
_BAR_CELLS: Final = 24
_ROW_WORDS: Final = {"done": "done", "error": "failed", "waiting": "waiting", "running": "running", "pending": "to do"}
_BEFORE_A_RESUME: Final[dict[str | None, str]] = {
    "failed": "Try it again with",
    "budget": "Once the limit is raised, go on with",
    "diverged": "Once the code is restored or patched, go on with",
}


class Retrying(NamedTuple):
    step: str
    at: datetime
    why: str


def table(rows: Iterable[Sequence[Cell]], titles: Sequence[str] = ()) -> Iterator[Text]:
    """Aligned columns that are never cut or wrapped, since ids get copied from them."""
    rows = [[(title, "bold") for title in titles], *rows] if titles else rows
    cells = [[cell if isinstance(cell, Text) else line(cell) for cell in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        text = Text()
        for cell, width in zip(row, widths, strict=True):
            text.append_text(cell).append(" " * (width - cell_len(cell.plain) + 2))
        text.rstrip()
        yield text


def quoted(text: str, indent: str = "    ") -> Iterator[Text]:
    """Behind a bar, so that a run's text can't pass for a command of ours."""
    return (line((f"{indent}│ ", "dim"), part) for part in text.split("\n"))


def first_of(messages: list[str]) -> Iterator[Text]:
    yield from (line("  ", message) for message in messages[:_MAX_MESSAGES])
    if len(messages) > _MAX_MESSAGES:
        yield line(f"  … and {len(messages) - _MAX_MESSAGES:,} more, which --json lists.")


def event_line(event: Event, *, whole: bool = False) -> Text:
    time = local_time(event.at) if whole else f"{event.at.astimezone():%H:%M:%S}"
    text = event.text if whole else event.what
    return line((f"{time} ", "dim"), (event.agent, "bold"), (f"{_place(event.path)}: ", "dim"), text)


def _place(path: str) -> str:
    return "" if path == ROOT else f" {path}"


def run_table(runs: Sequence[RunSummary]) -> Iterator[Text]:
    rows = [(run.id, run.name or "-", run.workflow, _state(run), local_time(run.created_at)) for run in runs]
    return table(rows, ("ID", "NAME", "WORKFLOW", "STATE", "STARTED"))


def limiter_table(limiters: Sequence[LimiterStatus]) -> Iterator[Text]:
    def usage(of: LimiterStatus | KeyStatus) -> tuple[str, ...]:
        paused = f"paused until {local_time(of.paused_until)}" if of.paused_until else ""
        held = f"held by {', '.join(of.held_by[:3])}" if of.held_by else ""
        return f"{of.in_use:,}", f"{of.waiting:,}", "; ".join(filter(None, (paused, held)))

    rows: list[Sequence[Cell]] = []
    for each in limiters:
        rows.append((each.name, each.rate or "-", str(each.concurrency or "-"), each.by or "-", *usage(each)))
        rows += [((f"  {key.key}", "dim"), "", "", "", *usage(key)) for key in each.keys[:_MAX_WAITS]]
    return table(rows, ("LIMITER", "RATE", "AT ONCE", "BY", "IN USE", "WAITING", ""))


def _state(run: Run[Any] | RunSummary) -> Text:
    return line((f"error: {run.label}" if run.state == "error" else run.label, STYLES[run.state]))


def headline(run: Run[Any]) -> Text:
    return line("Run ", (run.id, "bold"), f" ({run.name})" if run.name else "", ": ") + _state(run)


def facts(run: Run[Any]) -> dict[str, str]:
    history = history_of(run)
    created, visit = history.created, history.root.visit
    what: dict[str, str | None]
    if created.target.kind == "agent":
        given = JSON.load(created.input)
        what = {"Agent": given["file"], "Task": given["task"][:300], "Model": run.root.about.get("model")}
        what["Check"] = given.get("check")
        what["Permissions"] = run.root.about.get("permissionMode")
        what |= {key.title(): run.root.about.get(key) for key in ("autonomy", "verification", "rounds")}
    elif created.target.kind == "program":
        given = JSON.load(created.input)
        what = {"Program": given["file"], "Entry": given["entry"], "Input": as_text(given["inputs"])[:300]}
    elif created.target.kind == "batch":
        spec = JSON.load(created.input)["spec"]
        what = {"Each row": spec["job"]["name"], "File": spec["file"], "Key": spec.get("key"), "Out": spec.get("out")}
    else:
        what = {
            "Workflow": run.workflow if history.served else created.target.describe(),
            "Input": excerpt(created.input, 300),
        }
    known = what | {
        "State": visit and f"{visit.state}, after {count_of(visit.number, 'transition')}",
        "Version": run.version,
        "Tags": ", ".join(f"{name}={value}" for name, value in run.tags.items()),
        "Status": excerpt(history.status, 1000) if run.status else None,
        "Folder": None if history.served else created.cwd,
        "Started": local_time(run.created_at),
        "Started by": created.parent,
        "Initiator": created.initiator,
        "Row": created.row and describe_row(created.row),
        "Fork of": created.fork_of and "{}, at entry {}".format(*created.fork_of),
        "Limits": ", ".join(f"{name}={value}" for name, value in history.limits.items()),
        "Time-out": local_time(history.deadline) if history.deadline else None,
        "Source": "differs from what the run started with" if history.source_changed else None,
        "Tokens": f"{run.tokens:,}" if run.tokens else None,
        "Cost": spent(run),
        "Priority": str(run.priority) if run.priority else None,
        "Starts at": local_time(created.starts_at) if created.starts_at and run.state == "pending" else None,
        "Process": str(history.claim.pid) if history.claim and run.is_owned else None,
        "Output": str(context.log_file(run.id)) if context.log_file(run.id).exists() else None,
    }
    return {name: value for name, value in known.items() if value}


def describe_row(row: BatchRow) -> str:
    return f"line {row.line} of {row.batch}" + (f", with the key {row.key}" if row.key else "")


def spent(run: Run[Any]) -> str | None:
    known = show_amount(run.cost) if run.cost else None
    if not run.unpriced:
        return known
    return f"{f'{known} and more' if known else 'unknown'}: no price is known for {', '.join(run.unpriced)}"


def details(known: Mapping[str, object]) -> Iterator[Text]:
    return table([(f"  {name}", "dim"), str(value)] for name, value in known.items() if value)


def _cost(machine: Child) -> str:
    tokens = f"{machine.tokens:,} tokens" if machine.tokens else None
    model = machine.about.get("model", "")
    return ", ".join(filter(None, (duration(machine.seconds), tokens, "scripted" if "scripted:" in model else model)))


def _in_state(state: str | None) -> str:
    return f" [{state}]" if state else ""


def tree(run: Run[Any], *, most: int) -> Iterator[Text]:
    """At most `most` children of each machine, those that need attention first."""
    children: defaultdict[str, list[Child]] = defaultdict(list)
    for child in run.agents:
        children[child.parent].append(child)
    top = line((run.workflow, "bold"), _in_state(run.machine_state))
    rows: list[list[Cell]] = [[top, "", _state(run), (_cost(run.root), "dim")]]

    def add(path: str, indent: str) -> None:
        ranked = sorted(children[path], key=lambda child: child.state in ("done", "pending"))
        hidden = Counter(child.state for child in ranked[most:])
        kept = {child.path for child in ranked[:most]}
        shown = [child for child in children[path] if child.path in kept]
        for child in shown:
            is_last = child is shown[-1] and not hidden
            name = line((indent + ("└─ " if is_last else "├─ "), "dim"), child.name, _in_state(child.machine_state))
            state = (label_of(child.state, child.reason), STYLES[child.state])
            time = "" if child.state == "pending" else _cost(child)
            rows.append([name, (child.path, "dim"), state, (time, "dim")])
            add(child.path, indent + ("   " if is_last else "│  "))
        if hidden:
            counts = ", ".join(f"{count:,} {state}" for state, count in hidden.items())
            rows.append([(f"{indent}└─ and {counts}", "dim"), "", "", ""])

    add(ROOT, "")
    return table(rows)


def diff_lines(diff: str) -> Iterator[Text]:
    return (line((part.removesuffix("\r"), _DIFF_STYLES.get(part[:1], ""))) for part in diff.split("\n")[:-1])


def _subject_text(subject: object) -> tuple[str, bool]:
    """An agent's command, change or plan as a person would write it, and whether it ends in a diff."""
    match subject:
        case {"agent": _, "tool": str(tool), "input": dict(given), "why": why, "folder": folder, **rest}:
            head = f"{tool} in {folder} ({why})"
            if tool == "Bash" and not rest:
                notes = [f"{name}: {as_text(it)}" for name, it in given.items() if name != "command"]
                return "\n".join([head, *notes, f"$ {given['command']}"]), False
            if rest.keys() - {"occurrences"} == {"diff", "fileDigest"} and str(rest["diff"]).startswith("--- "):
                head += f", at {rest['occurrences']} places" if "occurrences" in rest else ""
                return f"{head}\n{str(rest['diff']).removesuffix(chr(10))}", True
        case {"agent": _, "task": str(task), "plan": str(plan), **rest} if not rest:
            return f"Task: {task}\n\nPlan:\n{plan}", False
    return as_text(subject), False


def request_lines(request: Request, asker: str = "", *, with_commands: bool = True) -> Iterator[Text]:
    expiry = f", expires {local_time(request.expires_at)}" if request.expires_at else ""
    source = f"{asker or request.run}{_place(request.path)}"
    yield line((f"  {request.id}", "bold yellow"), f" {request.kind} from {source}{expiry}")
    if request.note:
        yield line("    ", request.note)
    subject, is_diff = _subject_text(request.subject)
    shown = subject[:_MAX_SUBJECT_CHARACTERS]
    yield from (line(("    │ ", "dim")) + it for it in diff_lines(f"{shown}\n")) if is_diff else quoted(shown)
    if len(subject) > _MAX_SUBJECT_CHARACTERS:
        whole = context.command("requests", request.run, "--json")
        yield line((f"    Cut short, of {len(subject):,} characters. Read it all first: {whole}", "bold red"))
    if request.schema and (
        request.kind == "doubt" or (request.kind == "question" and request.schema != {"type": "string"})
    ):
        yield line(("    The value must fit: ", "dim"), " ".join(as_text(request.schema).split()))
    for command in answer_commands(request, context.command) if with_commands else ():
        yield line("    ", (command, "cyan"))


def waits(run: Run[Any], *, most: int) -> Iterator[Text]:
    history = history_of(run)
    if is_cancelling(run):
        return
    if run.requests:
        yield line(("Open requests:", "bold"))
    for request in run.requests[:most]:
        yield from request_lines(request, history.machines.get(request.path, history.root).shown_name)
    if len(run.requests) > most:
        yield line(f"  and {len(run.requests) - most:,} more: ", (context.command("requests", run.id), "cyan"))
    for name, wait in islice(other_waits(run), _MAX_WAITS):
        if isinstance(wait, SignalAwaited) and name == "tell":
            yield line("Its agent listens: ", (context.command("tell", run.id, "TEXT"), "cyan"))
        elif isinstance(wait, SignalAwaited):
            command = context.command("signal", run.id, f"{shlex.quote(wait.name)} [JSON]")
            yield line(f"{name} waits for a signal: ", (command, "cyan"))
        elif isinstance(wait, str):
            yield line(f"{name} waits for the limiter {wait}: ", (context.command("limiters"), "cyan"))
        elif isinstance(wait, Retrying):
            yield line(f"{name} tries {wait.step} again at {local_time(wait.at)}, after: ", wait.why)
        else:
            yield line(f"{name} sleeps until {local_time(wait)}")


def other_waits(run: Run[Any]) -> Iterator[tuple[str, SignalAwaited | Retrying | datetime | str]]:
    """Each machine that waits for a signal, until a time, or for a limiter, by its name."""
    for machine, wait in waits_of_machines(history_of(run)) if run.state in ("running", "waiting") else ():
        if wait["kind"] == "limiter":
            yield machine.name, wait["name"]
        elif isinstance(record := machine.operations[machine.last_position], SignalRecord):
            yield machine.name, record.awaited
        elif wait["until"] and wait.get("why"):
            yield machine.shown_name, Retrying(wait["name"], wait["until"], wait["why"])
        elif wait["until"]:
            yield machine.name, wait["until"]


def warnings(run: Run[Any]) -> Iterator[str]:
    for machine in (run.root, *run.agents):
        if cut := machine.about.get("cutShort"):
            yield f"{machine.name}: was cut short by {cut}"
    yield from run.warnings
    for name, count in Counter(signal.name for signal in run.unread_signals).items():
        what = f"a signal {name!r} was" if count == 1 else f"{count:,} signals {name!r} were"
        yield f"{what} accepted, and left unread when the run ended"


def failure(run: Run[Any]) -> Iterator[Text]:
    if run.error:
        first, *rest = run.error.split("\n")
        yield line(("Error: ", "bold red"), first)
        yield from (text for more in rest for text in quoted(more, "  "))
        recorded = history_of(run).root.failure
        for frame in recorded.trace if recorded else ():
            place, _, code = frame.partition("\n")
            yield line(("  at ", "dim"), place)
            if code:
                yield line("       ", (code, "bold"))


def is_cancelling(run: Run[Any]) -> bool:
    """Its open requests are withdrawn as soon as its clean-up starts."""
    return run.is_ready and history_of(run).cancel is not None


def flag_to_raise(run: Run[Any]) -> str:
    """A failure that only a higher bound can lift names the flag for it."""
    recorded = history_of(run).root.failure
    found = recorded and re.search(r"with: resume (--.+)$", recorded.note)
    return found[1] if found else ""


def next_step(run: Run[Any]) -> Iterator[Text]:
    if not run.is_owned and not history_of(run).is_final:
        if (served := history_of(run).served) and (run.is_ready or run.state != "error"):
            yield line(f"It goes on in a process that serves {served}.")
            return
        if is_cancelling(run):
            yield line("Run its clean-up with: ", (context.command("resume", run.id), "cyan"))
            yield line("Or end it with none: ", (context.command("cancel", run.id, "--no-clean-up"), "cyan"))
            return
        if (JSON.load(history_of(run).progress) or {}).get("later_pass"):
            return
        if run.counts and run.counts["pending"] and run.reason == "stopped":
            yield line(f"To run the {run.counts['pending']:,} rows that are left, give the same command again.")
        if run.counts and run.counts["error"] and run.reason not in ("budget", "interrupted"):
            if any(
                "BudgetExceeded" in cause["error"] for cause in JSON.load(history_of(run).progress).get("causes", ())
            ):
                yield line("Rows that are out of budget go on if the command is given again with a higher --limit.")
            yield line("Retry the failed rows with --retry-failed, or: ", (context.command("resume", run.id), "cyan"))
            return
        raised = flag_to_raise(run)
        when = "Go on with" if raised else _BEFORE_A_RESUME.get(run.reason, "Go on with")
        if run.requests and run.state == "waiting":
            when = "Once it is answered, go on with"
        yield line(f"{when}: ", (context.command("resume", run.id, raised), "cyan"))


def outcome(run: Run[Any], *, most: int, told: Collection[str] = ()) -> list[Text]:
    """What follows a run's tree: a batch's counts, warnings, its error, `most` open requests, and what to type next."""
    warned = warning_lines(it for it in warnings(run) if it not in told)
    return [*_batch_summary(run), *warned, *failure(run), *waits(run, most=most), *next_step(run)]


def _row_counts(tally: dict[str, Any]) -> Text:
    counts = tally["counts"]
    parts = [line((f"{counts[state]:,} {word}", STYLES[state])) for state, word in _ROW_WORDS.items() if counts[state]]
    spent = f" · {show_amount(tally['cost'])} spent" if tally.get("cost") else ""
    return (Text(", ").join(parts) if parts else line("no rows")) + line(spent)


def batch_bar(history: History) -> Text | None:
    """A batch's progress bar, with this process's rows per second and the time left at that rate."""
    if (tally := JSON.load(history.progress)) is None:
        return None
    counts = tally["counts"]
    rows, left = sum(counts.values()), counts["pending"] + counts["running"] + tally.get("queued", 0)
    full = _BAR_CELLS * (rows - left) // rows if rows else _BAR_CELLS
    text = line(("█" * full, "green"), ("░" * (_BAR_CELLS - full), "dim"), " ") + _row_counts(tally)
    if tally.get("ran") and history.worked_at > tally["since"]:
        rate = tally["ran"] * SECOND / (history.worked_at - tally["since"])
        pace = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}" if rate < 10 else f"{rate:.0f}"
        text += line((f" · {pace} rows/s" + (f" · {duration(left / rate)} left" if left else ""), "dim"))
    return text


def _batch_summary(run: Run[Any]) -> Iterator[Text]:
    if (tally := JSON.load(history_of(run).progress)) is None:
        return
    yield line("Rows: ") + _row_counts(tally)
    if later := tally.get("later_pass"):
        yield line(
            "  That is as it last said. A later pass has them now: ", (context.command("workflow", later), "cyan")
        )
    if tally.get("has_moved_on"):
        yield line("  Rows have been retried since this pass ended, so its error and its --out file are out of date.")
    for cause in (causes := tally.get("causes", ())):
        example = f", such as line {cause['line']}" if cause["line"] else ""
        yield line((f"  {cause['count']:,} failed", "red"), f"{example}: ", cause["error"])
        if cause["run"]:
            yield line("    ", (context.command("workflow", cause["run"]), "cyan"))
    if causes and (others := tally["counts"]["error"] - sum(cause["count"] for cause in causes)) > 0:
        yield line((f"  {others:,} failed", "red"), " of other causes. --out and the dashboard have them all.")
    if count := tally.get("outdated"):
        lines = ", ".join(map(str, tally["outdated_lines"])) + (", …" if count > len(tally["outdated_lines"]) else "")
        yield line(
            f"  {count:,} changed after running, and left as they ran (line {lines}). "
            "--rerun-changed runs them from the start, which repeats their effects."
        )
    if count := tally.get("repeated"):
        yield line(
            f"  {count:,} the same as an earlier row, sharing its run. If they are not, tell them apart with --key."
        )
    if count := tally.get("invalid"):
        yield line(f"  {count:,} skipped as invalid: ", (context.command("logs", run.id), "cyan"))
    if count := tally.get("removed_unfinished"):
        yield line(f"  {count:,} no longer in the file, and unfinished. They go on if answered, unless cancelled.")
    if count := tally.get("queued"):
        yield line(f"  {count:,} waiting for their turn at a limiter: ", (context.command("limiters"), "cyan"))
    if tally["counts"]["waiting"] > tally.get("queued", 0):
        yield line("See what the waiting rows ask with: ", (context.command("requests", run.id), "cyan"))
