"""A run's `report.md`: who approved what and when, each effect and its outcome, each crash and resume.

It goes by the entries and not by the run's history, which forgets what a resume no longer needs. A run's own text
is always written as Markdown code, where no link, tag or heading in it takes effect.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Final

import msgspec

from jalon.common.wording import utc_time
from jalon.journal.format import entries as e
from jalon.journal.location import file_name
from jalon.statemachine.core.text import excerpt
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.run import Run, history_of, label_of

_SUBJECT_CHARACTERS: Final = 4000
_VALUE_BYTES: Final = 300
# Controls but for tab and newline, and the marks that break lines or reorder text.
_HIDDEN: Final = re.compile("[^\t\n -~\xa0-\U0010ffff]|[\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")
_VERDICTS: Final[dict[e.Verdict, str]] = {
    "approved": "Approved",
    "denied": "Denied",
    "replied": "Answered",
    "applied": "Resolved as applied",
    "retry": "Resolved as not applied",
    "fail": "Resolved as failed",
}


def write_report(run: Run[Any], events: Sequence[Event], now: int) -> str:
    sections = {
        "Requests and answers": _requests(events),
        "Signals": _signals(events),
        "Effects": _effects(events),
        "Crashes, stops and resumes": _crashes_and_resumes(run, events),
    }
    lines = [f"# Run {code(run.id)}", "", *_summary(run, events, now)]
    for title, section in sections.items():
        lines += ["", f"## {title}", "", "\n".join(section).strip() or "None."]
    return "\n".join(lines) + "\n"


def _when(event: Event) -> str:
    return f"{utc_time(event.entry.at)} (entry {event.seq})"


def _where(event: Event) -> str:
    return code(event.agent if event.path == e.ROOT else f"{event.agent} {event.path}")


def _value(data: msgspec.Raw) -> str:
    return code(excerpt(data, _VALUE_BYTES))


def _summary(run: Run[Any], events: Sequence[Event], now: int) -> Iterator[str]:
    created = history_of(run).created
    facts = {
        "Workflow": code(run.workflow),
        "Name": run.name and code(run.name),
        "Started by the run": created.parent and code(created.parent),
        "Fork of the run": created.fork_of and f"{code(created.fork_of[0])}, up to entry {created.fork_of[1]}",
        "Input": _value(created.input),
        "State": run.label,
        "Error": run.error and code(run.error),
        "Result": run.state == "done" and f"{_value(history_of(run).root.result)}, whole in `result.md`",
        "Created": utc_time(created.at),
        "Last entry": _when(events[-1]),
        "Exported": utc_time(now),
        "Chain": f"keyed (key id {code(created.key_id)})" if created.key_id else "plain SHA-256",
        "Head": code(run.head),
    }
    return (f"- {name}: {fact}" for name, fact in facts.items() if fact)


def _requests(events: Sequence[Event]) -> Iterator[str]:
    endings: dict[str, list[str]] = {}
    for event in events:
        match entry := event.entry:
            case e.RequestAnswered():
                value = "" if entry.value == e.NULL else f" Value: {_value(entry.value)}."
                comment = f" Comment: {code(entry.comment)}." if entry.comment else ""
                roles = f", as {', '.join(map(code, entry.claimed_roles))}" if entry.claimed_roles else ""
                proof = "verified by a token" if entry.verified else f"system account {code(entry.user)}"
                who = f"{code(entry.by)} ({proof}{roles})"
                said = f"**{_VERDICTS[entry.verdict]}** by {who} at {_when(event)}.{value}{comment}"
                endings.setdefault(entry.id, []).append(said)
            case e.RequestClosed():
                endings.setdefault(entry.id, []).append(f"**{entry.how.capitalize()}** at {_when(event)}.")
    for event in events:
        if isinstance(opened := event.entry, e.RequestOpened):
            file = code(f"requests/{file_name(opened.id, '.json')}")
            yield f"### {code(opened.id)}: {opened.kind}\n"
            yield f"Asked by {_where(event)} at {_when(event)}; whole in {file}.\n"
            yield block(opened.subject, _SUBJECT_CHARACTERS)
            yield from (f"{ending}\n" for ending in endings.get(opened.id, ["**Not answered.**"]))


def _signals(events: Sequence[Event]) -> Iterator[str]:
    for event in events:
        if isinstance(sent := event.entry, e.SignalSent):
            yield f"- {_when(event)}: {code(sent.by)} sent {code(sent.name)} with {_value(sent.value)}."


def _effects(events: Sequence[Event]) -> Iterator[str]:
    """Each attempt of a step that has an effect, with all that was learnt of it before the next attempt."""
    attempts: list[tuple[str, list[str]]] = []
    latest: dict[tuple[str, int], list[str]] = {}
    harmless = 0
    for event in events:
        entry = event.entry
        if not isinstance(entry, e.Placed):
            continue
        place = (entry.path, entry.position)
        if isinstance(entry, e.StepStarted | e.StepRefused):
            outcomes = latest[place] = []
            title = f"{_when(event)}: {code(entry.name)} in {_where(event)}, with {_value(entry.input)}"
            if isinstance(entry, e.StepRefused):
                attempts.append((title, [f"**Refused**, and not started: {code(entry.failure.message)}"]))
            elif entry.effect == "none":
                harmless += 1
            else:
                attempts.append((f"{title} ({entry.effect}, attempt {entry.attempt}, key {code(entry.key)})", outcomes))
        elif place in latest and (outcome := _outcome(event)):
            latest[place].append(outcome)
    for title, outcomes in attempts:
        yield f"- {title}"
        yield from (f"  - {outcome}" for outcome in outcomes or ["**No outcome recorded**: it may have taken effect."])
    if harmless:
        yield f"\nAttempts of steps that have no effect, listed only in `events.jsonl`: {harmless:,}."


def _outcome(event: Event) -> str | None:
    match entry := event.entry:
        case e.StepFinished():
            how = "Found to have taken effect" if entry.reconciled else "Done"
            return f"**{how}** at {_when(event)}: {_value(entry.result)}"
        case e.AttemptFailed():
            return f"**Failed** at {_when(event)}: {code(entry.failure.describe())}"
        case e.AttemptVoided():
            return f"**Found to have had no effect** at {_when(event)}: {code(entry.why)}"
        case e.RequestOpened(kind="doubt"):
            return f"**In doubt** at {_when(event)}: see {code(entry.id)}."
    return None


def _crashes_and_resumes(run: Run[Any], events: Sequence[Event]) -> Iterator[str]:
    # The claim of an owner that has not yet said how it left the run.
    holder: e.RunClaimed | None = None
    verb = "Started"
    for event in events:
        said = None
        match entry := event.entry:
            case e.RunClaimed():
                if holder and holder.epoch != entry.epoch:
                    yield f"- Before {_when(event)}: **Crash.** Process {holder.pid} ended while the run waited."
                said = f"{verb} by process {entry.pid}" + ", with changed source" * entry.source_changed + "."
                holder, verb = entry, "**Resumed**"
            case e.Transitioned(path=e.ROOT, failure=e.Failure(reason="interrupted")):
                said = f"**Crash** noticed. {f'Process {holder.pid}' if holder else 'Its process'} ended as it ran."
                holder = None
            case e.Transitioned(path=e.ROOT, failure=e.Failure() as failure):
                said, holder = f"Ended as {label_of('error', failure.reason)}: {code(failure.describe())}", None
            case e.Transitioned(path=e.ROOT, state="done"):
                said, holder = "Done.", None
            case e.RunForked():
                said, holder = "**Forked.** All before this happened in the original run, and is copied from it.", None
            case e.RunParked():
                said, holder = "Parked.", None
            case e.ModelChanged():
                what = f"Model changed to {code(entry.model)}" if entry.model else "Model options changed"
                said = f"{what} by {code(entry.by)}."
            case e.StopRequested():
                said = f"Stop requested by {code(entry.by)}."
            case e.CancelRequested():
                said = f"Cancellation requested by {code(entry.by)}."
            case e.FailureLifted():
                said = f"The failure of {_where(event)} was lifted, to be tried again."
        if said:
            yield f"- {_when(event)}: {said}"
    if holder and not run.is_owned:
        yield f"- After {_when(events[-1])}: **Crash.** Process {holder.pid} is gone, and nobody has resumed the run."


def _visible(text: str) -> str:
    return _HIDDEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    """Text as inline code."""
    text = _visible(text).replace("\n", "\\n") or " "
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}"


def block(value: msgspec.Raw, most_characters: int | None = None) -> str:
    """A stored value on lines of its own: text bare, anything else as JSON."""
    is_text = bytes(value).lstrip().startswith(b'"')
    text = msgspec.json.decode(value, type=str) if is_text else msgspec.json.format(bytes(value)).decode()
    if most_characters is not None and len(text) > most_characters:
        text = f"{text[:most_characters]}\n… ({len(text) - most_characters:,} more characters)"
    fence = _ticks(text, 3)
    return f"{fence}{'text' if is_text else 'json'}\n{_visible(text)}\n{fence}\n"
