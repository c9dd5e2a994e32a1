"""Runs as their users see them. Each is a snapshot of one moment, and never changes."""

import dataclasses
import functools
import itertools
from datetime import datetime
from typing import Any, Final, Generic, Self, TypeVar, cast, get_args

from msgspec import Struct

from jalon.common.times import SECOND, to_datetime
from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.rows import RunRow
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.state.decisions import INTERRUPTED
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.money import COST, from_nanos
from jalon.statemachine.core.views.children import Child, list_children, shown_state
from jalon.statemachine.core.views.waits import Wait, waits_of_machines

T_co = TypeVar("T_co", covariant=True)


_REASON_LABELS: Final[dict[e.Reason, str]] = {
    "timeout": "timed out",
    "budget": "out of budget",
    "crashing": "set aside after repeated crashes",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """An approval, a question or a doubt that is waiting for an answer.

    Attributes:
        id: Its id within the run, such as `"r1"`.
        run: The run's id.
        kind: `"approval"`, `"question"` or `"doubt"`.
        path: The path of the workflow or branch that opened it. The top workflow is `"/"`.
        subject: What is being asked about, as JSON data.
        digest: The SHA-256 of the whole subject.
        schema: The JSON Schema that a reply or a step's result must fit.
        expires_at: When it expires, if it has a time-out.
        role: The role that the approver must have, if any.
    """

    id: str
    run: str
    kind: e.RequestKind
    path: str
    subject: Any
    digest: str
    schema: Any = None
    expires_at: datetime | None = None
    note: str = ""
    # What whoever approves must be.
    role: str | None = None

    @classmethod
    def of(cls, run_id: str, opened: e.RequestOpened) -> Self:
        expires_at = None if opened.deadline is None else to_datetime(opened.deadline)
        subject, schema = JSON.load(opened.subject), JSON.load(opened.schema)
        note = describe_approvers(opened.approvers) if opened.approvers else opened.note
        role = (opened.approvers and opened.approvers.role) or None
        return cls(opened.id, run_id, opened.kind, opened.path, subject, opened.digest, schema, expires_at, note, role)

    def to_json(self) -> dict[str, Any]:
        shown = {key: getattr(self, key) for key in ("id", "run", "kind", "path", "subject", "digest")}
        return shown | {"role": self.role} if self.role else shown


@dataclasses.dataclass(frozen=True)
class Signal:
    """A signal that was accepted for a run. `by` is who sent it."""

    name: str
    value: Any
    by: str
    at: datetime

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "value": self.value, "by": self.by, "at": self.at.isoformat()}


def is_answerable(opened: e.RequestOpened, now: int) -> bool:
    return opened.deadline is None or now < opened.deadline


def label_of(state: e.State, reason: e.Reason | None) -> str:
    return _REASON_LABELS.get(reason, reason) if reason else state


@functools.lru_cache(maxsize=1024)
def shown_status(
    state: e.State,
    reason: e.Reason | None,
    is_owned: bool,
    open_requests: int,
    is_due: bool,
    served: str | None,
    version: str | None,
    has_cancel: bool,
) -> tuple[e.State, e.Reason | None, str, bool]:
    """The state, reason and label to show, and whether the run is ready: it has work to do, and no owner."""
    state, reason = shown_state(state, reason, is_owned)
    if state == "running" and open_requests:
        state = "waiting"
    is_ready = not is_owned and (reason == "interrupted" or (state in ("pending", "waiting") and is_due))
    label = label_of(state, reason)
    if is_ready and served:
        waiting = f"waiting for a process that serves {served}" + (f" version {version}" if version else "")
        label = f"{label}, {waiting}" if reason else waiting
    elif state == "waiting" and is_ready:
        label = "cancelled, with its clean-up still to run" if has_cancel else "waiting to be resumed"
    elif state == "pending" and not is_due:
        label = "pending, to start later"
    elif state == "waiting" and open_requests:
        label = "waiting for an answer" if open_requests == 1 else f"waiting for {open_requests} answers"
    return state, reason, label, is_ready


def _is_due(state: e.State, starts_at: int | None, wake_at: int | None, now: int) -> bool:
    return (starts_at or 0) <= now if state == "pending" else wake_at is not None and wake_at <= now


class RunSummary(Struct, gc=False):
    """A line of the list of runs, read without going through the run's entries."""

    id: str
    name: str | None
    workflow: str
    state: e.State
    reason: e.Reason | None
    label: str
    is_ready: bool
    error: str | None
    created_us: int
    _tags: str | None
    _status: str | None

    @classmethod
    def of(cls, row: RunRow, now: int) -> Self:
        is_due = _is_due(row.state, row.starts_at, row.wake_at, now)
        state, reason, label, is_ready = shown_status(
            row.state, row.reason, row.is_owned, row.open_requests, is_due, row.served, row.version, row.has_cancel
        )
        error = INTERRUPTED.message if reason == "interrupted" else row.error
        shown = (state, reason, label, is_ready, error)
        return cls(row.id, row.name, row.workflow, *shown, row.created_at, row.tags, row.status)

    @property
    def tags(self) -> dict[str, str]:
        return JSON.load(self._tags.encode()) if self._tags else {}

    @property
    def status(self) -> dict[str, Any]:
        return JSON.load(self._status.encode()) if self._status else {}

    @property
    def created_at(self) -> datetime:
        return to_datetime(self.created_us)

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "workflow": self.workflow,
            "state": self.state,
            "label": self.label,
            "reason": self.reason,
            "error": self.error,
            "createdAt": _iso_time(self.created_us // SECOND),
            "tags": self.tags,
            "status": self.status,
        }


@functools.lru_cache(maxsize=64)
def _iso_time(second: int) -> str:
    return to_datetime(second * SECOND).isoformat()


class Run(Generic[T_co]):
    """A snapshot of a run, which never changes. For a newer one, call `Engine.inspect`.

    Attributes:
        id (str): The run's id.
        name (str | None): The name that it was started with.
        workflow (str): The name of its workflow.
        version (str | None): The version of the workflow that it is pinned to.
        created_at (datetime): When it was recorded.
        state (str): `"pending"`, `"running"`, `"waiting"`, `"done"` or `"error"`.
        reason (str | None): Why the state is `"error"`, such as `"failed"`, `"stopped"` or `"diverged"`.
        label (str): The state and the reason, in words for people.
        error (str | None): The error's message.
        requests (list[Request]): Its open requests.
        machine_state (str | None): For a `Machine`, the state in its table that it has reached.
        head (str): The last hash of its hash chain, which you can save for `Engine.verify`.
    """

    def __init__(
        self, run_id: str, history: History, head: bytes, *, is_owned: bool, now: int, codec: Codec = JSON
    ) -> None:
        root = history.root
        self.id = run_id
        self.name = history.created.name
        self.workflow = history.created.workflow
        self.head = head.hex()
        # The state that it is in, if it is a declared machine.
        self.machine_state = root.visit.state if root.visit else None
        self.created_at = to_datetime(history.created.at)
        self.requests = [
            Request.of(run_id, request.opened)
            for request in history.open_requests()
            if is_answerable(request.opened, now)
        ]
        reason = root.failure.reason if root.failure else None
        is_due = _is_due(root.state, history.created.starts_at, history.wake_at, now)
        self.is_owned, code = is_owned, (history.served, history.version)
        self.state, self.reason, self.label, self.is_ready = shown_status(
            root.state, reason, is_owned, len(self.requests), is_due, *code, history.cancel is not None
        )
        self.version = history.version or None
        self.error = root.failure.describe() if root.failure else None
        if self.reason == "interrupted":
            self.error = INTERRUPTED.message
        self._history = history
        self._stored_result = root.result
        self._stored_status = history.status
        self._codec = codec
        self._now = now

    def __repr__(self) -> str:
        return f"<run {self.id}: {self.label}{f', {self.error}' if self.error else ''}>"

    @functools.cached_property
    def result(self) -> T_co:
        """The workflow's result. Raises `Refused` unless the run is `done`.

        In a process that hasn't loaded the workflow, the result is plain JSON data.
        """
        if self.state != "done":
            why = f": {self.error}" if self.error else "."
            raise Refused(f"Run {self.id} has no result, since it is {self.label}{why}")
        try:
            return cast(T_co, self._codec.load_for_caller(self._stored_result, self._history.root.notes))
        except Unstorable as error:
            raise Refused(
                f"The result of run {self.id} no longer fits its workflow's annotation: {error}. "
                f"Read it as JSON with: jalon result {self.id}"
            ) from None

    @property
    def tags(self) -> dict[str, str]:
        """The tags that the run was started with."""
        return dict(self._history.created.tags)

    @property
    def status(self) -> dict[str, Any]:
        """The fields that the run has set with `jalon.status`, merged into one dict."""
        return JSON.load(self._stored_status) or {}

    @functools.cached_property
    def waiting_for(self) -> list[Wait]:
        """What the run is waiting for, as dicts with `kind`, `name` and `until`.

        `kind` is `"signal"`, `"timer"`, `"request"` or `"limiter"`. For a step that is waiting to be retried, `why`
        holds its last error.
        """
        starts_at = self._history.created.starts_at
        if self.state == "pending" and starts_at and starts_at > self._now:
            return [Wait(kind="timer", name=self.workflow, until=to_datetime(starts_at))]
        is_live = self.state in ("running", "waiting")
        others = [wait for _, wait in waits_of_machines(self._history)] if is_live else []
        return others + [Wait(kind="request", name=request.id, until=request.expires_at) for request in self.requests]

    @functools.cached_property
    def _machines(self) -> list[Child]:
        clock = self._now if self.state in ("running", "waiting") else None
        return list_children(self._history, is_owned=self.is_owned, now=clock)

    @property
    def agents(self) -> list[Child]:
        """The run's child workflows, agents and branches, parents first.

        Each has a `path`, a `name` and a `state`, which is `pending` if it has yet to start.
        """
        return self._machines[1:]

    @functools.cached_property
    def unread_signals(self) -> list[Signal]:
        """The signals that were unread when the run ended, oldest first. Each has `name`, `value`, `by` and `at`."""
        history = self._history
        if not history.root.has_outcome:
            return []
        sent = (history.signals[number] for number in sorted(itertools.chain(*history.unread_signals.values())))
        return [Signal(each.name, JSON.load(each.value), each.by, to_datetime(each.at)) for each in sent]

    @property
    def counts(self) -> dict[str, int] | None:
        """For the run that `Engine.batch` returns, the number of rows in each state. None for any other run."""
        if self._history.created.pass_of is None:
            return None
        progress = JSON.load(self._history.progress)
        return dict(progress["counts"]) if progress else dict.fromkeys(get_args(e.State), 0)

    @property
    def seconds(self) -> float:
        """The time from the run's start to its end, or to this snapshot if it is still running or waiting."""
        return self._machines[0].seconds

    @property
    def root(self) -> Child:
        """The run's own machine."""
        return self._machines[0]

    @property
    def tokens(self) -> int:
        """The tokens that the run's model calls have used, including those of its children."""
        return sum(machine.tokens for machine in self._machines)

    @property
    def cost(self) -> float:
        """The money that the run's steps have recorded as spent. For a batch's pass, the cost of the whole batch."""
        return cost_of(self._history)

    @property
    def unpriced(self) -> list[str]:
        """The models or other items that the run used at an unknown price. `cost` leaves them out."""
        return list(self._history.unpriced)

    @property
    def warnings(self) -> list[str]:
        """Messages about what the run has had to do without, such as a tool, a setting or a check."""
        said = [line for machine in self._machines for line in machine.about.get("warning", "").splitlines()]
        said += input_warnings(self._history)
        unbounded = (name for name, is_limited in self._history.unpriced.items() if is_limited)
        said += [f"max_cost can't bound {name}, whose price is not known. Use max_tokens." for name in unbounded]
        return list(dict.fromkeys(said))

    @property
    def priority(self) -> int:
        """The priority that the run was started with."""
        return self._history.created.priority

    def to_json(self) -> dict[str, Any]:
        """Return the run as the JSON data that `jalon workflow --json` prints."""
        return {
            "id": self.id,
            "name": self.name,
            "workflow": self.workflow,
            "state": self.state,
            "label": self.label,
            "reason": self.reason,
            "result": JSON.load(self._stored_result) if self.state == "done" else None,
            "error": self.error,
            "requests": [request.to_json() for request in self.requests],
            "agents": [child.to_json() for child in self.agents],
            "tokens": self.tokens,
            "cost": self.cost or (None if self.unpriced else self.cost),
            "head": self.head,
            "tags": self.tags,
            "status": self.status,
            "waitingFor": [wait | {"until": wait["until"] and wait["until"].isoformat()} for wait in self.waiting_for],
            **({"version": self.version} if self.version else {}),
            **({"priority": self.priority} if self.priority else {}),
            **self.root.about,
            **({"warning": "\n".join(warnings)} if (warnings := self.warnings) else {}),
            **({"unpriced": self.unpriced} if self.unpriced else {}),
            **({} if self.counts is None else {"counts": self.counts}),
            **({"unreadSignals": [each.to_json() for each in self.unread_signals]} if self.unread_signals else {}),
            **({"machineState": self.machine_state} if self.machine_state else {}),
        }


def input_warnings(history: History) -> list[str]:
    """For a pass over a batch: what checking its rows found."""
    return list(JSON.load(history.created.input)["spec"].get("warnings", ())) if history.created.pass_of else []


def cost_of(history: History) -> float:
    if history.created.pass_of:
        return float((JSON.load(history.progress) or {}).get("cost", 0))
    return from_nanos(sum(machine.spent.get(COST, 0) for machine in history.machines.values()))


def history_of(run: Run[Any]) -> History:
    """For Jalon's own front ends, which show more than the public fields."""
    return run._history


def describe_approvers(wanted: e.Approvers) -> str:
    conditions = (
        wanted.role and f"has the role {wanted.role}",
        wanted.other_than and f"is not {wanted.other_than}",
        wanted.new and "has approved nothing else in this run",
    )
    return f"For someone who {' and '.join(str(each) for each in conditions if each)}."
