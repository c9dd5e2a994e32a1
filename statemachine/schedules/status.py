"""Where a schedule stands, edits that no worker has read included. It runs none of its code."""

from typing import TYPE_CHECKING, Any, Final, NamedTuple

import msgspec
from msgspec.structs import replace

from jalon.common.times import SECOND, to_datetime
from jalon.journal.queries import scheduled
from jalon.journal.rows import RunRow
from jalon.journal.values import diff
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine.lookup import fold_snapshot
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import SignalRecord
from jalon.statemachine.core.views.run import RunSummary
from jalon.statemachine.schedules.job import Job, is_over
from jalon.statemachine.schedules.workflow import EDIT

if TYPE_CHECKING:
    from jalon.journal.store.reader import Reader

PREVIEW_CHARACTERS: Final = 200


class Standing(NamedTuple):
    job: Job
    row: RunRow
    previous: RunRow | None

    @property
    def is_halted(self) -> bool:
        """Its own run was stopped or has failed."""
        return is_over(self.row)

    def status(self, now: int) -> str:
        if self.is_halted:
            return "error"
        if self.job.coming(self.previous, now) is None:
            return "completed"
        return "paused" if self.job.terms.is_paused else "active"

    def to_json(self, now: int, *, whole: bool) -> dict[str, Any]:
        job, terms, launch = self.job, self.job.terms, self.job.terms.launch
        status, given = self.status(now), JSON.load(launch.input.encode())
        due = job.coming(self.previous, now) if status == "active" else None
        target = (
            given["file"]
            if launch.target.kind in ("agent", "program")
            else f"{launch.target.file}:{launch.target.name}"
        )
        text = {"agent": given.get("task"), "shell": given.get("command")}.get(launch.target.kind, launch.input)
        if launch.target.kind == "program":
            del given["program"]
            text = msgspec.json.encode(given["inputs"]).decode()
        shown: dict[str, Any] = {
            "name": job.name,
            "status": status,
            "when": terms.timing.text,
            "everySeconds": terms.timing.us / SECOND if terms.timing.kind == "every" else None,
            "tz": terms.timing.zone,
            "nextAt": None if due is None else terms.timing.local(due).isoformat(timespec="seconds"),
            "kind": launch.target.kind,
            "workflow": launch.workflow,
            "preview": preview(str(text)),
            "runs": job.progress.runs,
            "lastRun": self.previous and run_json(self.previous, now),
            "error": self.row.error if self.is_halted else None,
        }
        if whole:
            shown |= {"id": self.row.id, "target": None if launch.target.kind == "shell" else target, "input": given}
            shown |= {"cwd": launch.cwd, "timeoutSeconds": terms.timeout_us and terms.timeout_us / SECOND}
            shown |= {"limits": terms.limits, "maxRunsPerDay": terms.max_runs_per_day, "madeBy": terms.maker or None}
            shown["createdAt"] = _iso(job.created_at)
        return shown


def read_standing(reader: "Reader", row: RunRow) -> Standing | None:
    """None if it was removed."""
    history = None if row.final else fold_snapshot(reader.recent(row))
    if history is None or history.cancel:
        return None
    job = _at_checkpoint(history)
    previous = next(iter(scheduled.latest_slots(reader, job.key, 1)), None)
    if previous and previous.id == job.next_run_id:
        job = replace(job, progress=job.after_starting(previous.created_at))
    waits = [wait for wait in history.root.operations.values() if isinstance(wait, SignalRecord)]
    read = [wait.number for wait in waits if wait.number is not None]
    for number in (*read, *history.unread_signals[EDIT]):
        job = job.edited(JSON.load(history.signals[number].value))
    return Standing(job, row, previous)


def _at_checkpoint(history: History) -> Job:
    if history.root.changes:
        return msgspec.json.decode(diff.rebuild(history.root.changes), type=Job)
    return msgspec.json.decode(history.created.input, type=dict[str, Job])["data"]


def run_json(row: RunRow, now: int) -> dict[str, Any]:
    shown = RunSummary.of(row, now).to_json()
    return shown | {"error": shown["error"] and preview(shown["error"]), "endedAt": _ended_at(row)}


def _ended_at(row: RunRow) -> str | None:
    return _iso(row.updated_at) if is_over(row) else None


def preview(text: str) -> str:
    line = " ".join(text[: 4 * PREVIEW_CHARACTERS].split())
    return line if len(line) <= PREVIEW_CHARACTERS else f"{line[: PREVIEW_CHARACTERS - 1]}…"


def _iso(at: int) -> str:
    return to_datetime(at).isoformat(timespec="seconds")
