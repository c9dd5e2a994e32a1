"""What a bundle holds: a mapping of relative names to contents. Whatever is in it gets sealed and verified."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Final

import msgspec

from jalon.common.times import SECOND, to_datetime
from jalon.journal.format import entries as e
from jalon.journal.lease import ChainedEntry
from jalon.journal.location import file_name
from jalon.statemachine.agents.transcripts import Scribe, Transcript
from jalon.statemachine.audit.report import block, write_report
from jalon.statemachine.core.views.children import Child
from jalon.statemachine.core.views.events import Event, EventFormatter
from jalon.statemachine.core.views.run import Run, history_of

Files = dict[str, bytes]

ENTRIES: Final = "entries.jsonl"
REQUESTS: Final = "requests"


class EntryLine(msgspec.Struct):
    """`body` is a string, since the chain is over its exact bytes."""

    seq: int
    hash: str
    body: str


def bundle_files(run_id: str, links: Sequence[ChainedEntry], *, is_owned: bool, now: int) -> Files:
    """Every file but the manifest. Pass any name that comes from a run through `file_name`."""
    formatter, children, scribe = EventFormatter(), _Children(), Scribe()
    events = []
    for link in links:
        events.append(event := formatter.tell(link.entry))
        children.note(event, formatter)
        scribe.note(link.entry, formatter.history)
    run: Run[Any] = Run(run_id, formatter.history, links[-1].hash, is_owned=is_owned, now=now)
    return {
        ENTRIES: _as_lines(EntryLine(link.seq, link.hash.hex(), link.body.decode()) for link in links),
        "workflow.json": as_json(_describe(run, events)),
        "agents.json": as_json(children.complete(run)),
        "events.jsonl": _as_lines(event.to_json() for event in events),
        "report.md": write_report(run, events, now).encode(),
        **fact_files(run_id, links),
        **_traces(scribe.transcripts()),
    }


def _traces(transcripts: Iterable[Transcript]) -> Files:
    """`reviewer.json`, then `reviewer-2.json` for its second launch."""
    files: Files = {}
    # Folded, for disks that ignore case.
    taken: set[str] = set()
    for transcript in transcripts:
        names = (file_name(transcript.agent + (f"-{n}" if n > 1 else ""), ".json") for n in itertools.count(1))
        taken.add((name := next(name for name in names if name.casefold() not in taken)).casefold())
        files[f"traces/{name}"] = as_json(transcript._asdict())
    return files


def fact_files(run_id: str, links: Sequence[ChainedEntry]) -> Files:
    """The files with none of our wording in them, which `verify` makes again and compares.

    So their form is part of the bundle's format, and can't change without its version.
    """
    files = {"result.md": b""}
    for link in links:
        match entry := link.entry:
            case e.RequestOpened() | e.RequestAnswered():
                stored = msgspec.json.decode(link.body, type=dict[str, msgspec.Raw])
                facts = {"run": run_id, "seq": link.seq, **stored, "at": to_datetime(entry.at).isoformat()}
                suffix = ".json" if isinstance(entry, e.RequestOpened) else ".answer.json"
                files[f"{REQUESTS}/{file_name(entry.id, suffix)}"] = as_json(facts)
            case e.Transitioned(path=e.ROOT, state="done"):
                files["result.md"] = block(entry.result).encode()
    return files


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _as_lines(values: Iterable[object]) -> bytes:
    return msgspec.json.Encoder().encode_lines(list(values))


def _describe(run: Run[Any], events: Sequence[Event]) -> dict[str, Any]:
    created = history_of(run).created
    return run.to_json() | {
        "input": created.input,
        "target": created.target,
        "cwd": created.cwd,
        "parent": created.parent,
        "createdAt": run.created_at.isoformat(),
        "updatedAt": events[-1].at.isoformat(),
    }


class _Children:
    """Every child machine that ever started, since a history may drop those that a resume doesn't need."""

    def __init__(self) -> None:
        self._children: dict[str, Child] = {}
        self._started_at: dict[str, int] = {}

    def note(self, event: Event, formatter: EventFormatter) -> None:
        entry, path = event.entry, event.path
        if isinstance(entry, e.MachineStarted) and not formatter.history.machines[path].inline_in:
            self._children[path] = Child(path, self._nearest(_above(path)), entry.name, "running")
            self._started_at[path] = entry.at
        elif isinstance(entry, e.Transitioned) and (child := self._children.get(path)):
            reason, error = (entry.failure.reason, entry.failure.describe()) if entry.failure else (None, None)
            seconds = max(entry.at - self._started_at[path], 0) / SECOND
            ending = dataclasses.replace(child, state=entry.state, reason=reason, error=error, seconds=seconds)
            self._children[path] = ending
        elif isinstance(entry, e.StepFinished) and (child := self._children.get(self._nearest(path))):
            self._children[child.path] = dataclasses.replace(child, tokens=child.tokens + entry.tokens)

    def _nearest(self, path: str) -> str:
        while path != e.ROOT and path not in self._children:
            path = _above(path)
        return path

    def complete(self, run: Run[Any]) -> list[Child]:
        return list((self._children | {child.path: child for child in run.agents}).values())


def _above(path: str) -> str:
    return path.rpartition("/")[0] or e.ROOT
