"""Reads a schedule from the journal without running its workflow. Edits that no worker has seen yet are included."""

from typing import Any, Final, NamedTuple

import msgspec
from msgspec.structs import replace

from jalon.common.times import SECOND, to_datetime
from jalon.common.wording import count_of, duration
from jalon.journal.queries import scheduled
from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader
from jalon.journal.values import diff
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.frontend import History, records
from jalon.statemachine.core.runs import RunSummary, fold_snapshot
from jalon.statemachine.schedules.job import ScheduledJob, is_over
from jalon.statemachine.schedules.workflow import EDIT, MAX_AT_ONCE

PREVIEW_CHARACTERS: Final = 200
_LATE_US: Final = 60 * SECOND


class ScheduleView(NamedTuple):
    """`row` is the schedule's own run, and `previous` the last run that it started."""

    job: ScheduledJob
    row: RunRow
    previous: RunRow | None

    @property
    def is_halted(self) -> bool:
        """Whether the schedule's own run was stopped or has failed."""
        return is_over(self.row)

    def status(self, now: int) -> str:
        if self.is_halted:
            return "error"
        if self.job.coming(self.previous, now) is None:
            return "completed"
        return "paused" if self.job.terms.is_paused else "active"

    def held(self, due: int, now: int) -> dict[str, Any] | None:
        """Why the next run may not start at `due`. Unless `isTimeKnown`, that time moves on with the clock."""
        timing, progress, previous = self.job.terms.timing, self.job.progress, self.previous
        if previous and not is_over(previous):
            label = RunSummary.of(previous, now).label
            is_far = timing.kind != "every" and due > now + _LATE_US
            when = f"{duration(timing.us / SECOND)} after" if timing.kind == "every" else "not before"
            why = f"{'only if that is after' if is_far else when} the end of its last run, which is {label}"
            return {"why": why, "run": previous.id, "isTimeKnown": is_far}
        cap = self.job.terms.max_runs_per_day
        if cap is not None and progress.runs_today >= cap and now < progress.day_ends_at:
            return {"why": f"it has had its {count_of(cap, 'run')} for today", "run": None, "isTimeKnown": True}
        if due <= now and (progress.look_at or 0) > max(due, now - _LATE_US):
            why = f"it waits its turn, since at most {MAX_AT_ONCE} scheduled runs are busy at once"
            return {"why": why, "run": None, "isTimeKnown": False}
        return {"why": "late: is a worker running?", "run": None, "isTimeKnown": True} if due < now - _LATE_US else None

    def to_json(self, now: int, *, whole: bool) -> dict[str, Any]:
        job, terms, launch = self.job, self.job.terms, self.job.terms.launch
        status, given = self.status(now), JSON.load(launch.input.encode())
        kind = "python" if launch.target.served_name else launch.target.kind
        due = job.coming(self.previous, now) if status == "active" else None
        target = given["file"] if kind in ("agent", "program") else launch.target.describe()
        text = {"agent": given.get("task"), "shell": given.get("command")}.get(kind, launch.input)
        if kind == "program":
            del given["program"]
            text = msgspec.json.encode(given["inputs"]).decode()
        shown: dict[str, Any] = {
            "name": job.name,
            "status": status,
            "when": terms.timing.text,
            "everySeconds": terms.timing.us / SECOND if terms.timing.kind == "every" else None,
            "tz": terms.timing.zone,
            "nextAt": None if due is None else terms.timing.local(due).isoformat(timespec="seconds"),
            "kind": kind,
            "workflow": launch.workflow,
            "preview": preview(str(text)),
            "runs": job.progress.runs,
            "lastRun": self.previous and run_json(self.previous, now),
            "error": self.row.error if self.is_halted else None,
        }
        if due is not None and (held := self.held(due, now)):
            shown["held"] = held
        if whole:
            shown |= {"id": self.row.id, "target": None if kind == "shell" else target, "input": given}
            shown |= {"cwd": launch.cwd, "timeoutSeconds": terms.timeout_us and terms.timeout_us / SECOND}
            shown |= {"limits": terms.limits, "maxRunsPerDay": terms.max_runs_per_day, "madeBy": terms.maker or None}
            shown |= {"createdAt": _iso(job.created_at), "notes": terms.notes}
        return shown


def read_schedule(reader: Reader, row: RunRow) -> ScheduleView | None:
    """The schedule whose own run is `row`, or None if it was removed."""
    history = None if row.final else fold_snapshot(reader.recent(row))
    if history is None or history.cancel:
        return None
    job = _at_checkpoint(history)
    previous = next(iter(scheduled.latest_slots(reader, job.key, 1)), None)
    waits = [wait for wait in history.root.operations.values() if isinstance(wait, records.SignalRecord)]
    read = [wait.number for wait in waits if wait.number is not None]
    edits = [JSON.load(history.signals[number].value) for number in (*read, *history.unread_signals[EDIT])]
    is_out_of_turn = any(job.edited(edit).progress.runs == job.progress.runs + 1 for edit in edits)
    if previous and previous.id == job.next_run_id and not is_out_of_turn:
        job = replace(job, progress=job.after_starting(previous.created_at))
    for edit in edits:
        job = job.edited(edit)
    return ScheduleView(job, row, previous)


def _at_checkpoint(history: History) -> ScheduledJob:
    if history.root.changes:
        return msgspec.json.decode(diff.rebuild(history.root.changes), type=ScheduledJob)
    return msgspec.json.decode(history.created.input, type=dict[str, ScheduledJob])["data"]


def run_json(row: RunRow, now: int) -> dict[str, Any]:
    shown = RunSummary.of(row, now).to_json()
    ended_at = _iso(row.updated_at) if is_over(row) else None
    return shown | {"error": shown["error"] and preview(shown["error"]), "endedAt": ended_at}


def preview(text: str) -> str:
    line = " ".join(text[: 4 * PREVIEW_CHARACTERS].split())
    return line if len(line) <= PREVIEW_CHARACTERS else f"{line[: PREVIEW_CHARACTERS - 1]}…"


def _iso(at: int) -> str:
    return to_datetime(at).isoformat(timespec="seconds")
