"""Runs as their users see them. Each is a picture of one moment, and never changes."""

import dataclasses
import functools
from datetime import datetime
from typing import Any, Final, Generic, Self, TypeVar, cast

from jalon.journal import entries as e
from jalon.journal.codec import JSON, Codec
from jalon.journal.errors import Unstorable
from jalon.journal.rows import RunRow
from jalon.statemachine.core.census import Census, Child, shown_state
from jalon.statemachine.core.clock import to_datetime
from jalon.statemachine.core.endings import INTERRUPTED
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.history import History

T_co = TypeVar("T_co", covariant=True)


_REASON_LABELS: Final[dict[e.Reason, str]] = {
    "timeout": "timed out",
    "budget": "out of budget",
    "crashing": "set aside after repeated crashes",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """An open request. `digest` covers all of `subject`; `schema` is what a reply or result must fit."""

    id: str
    run: str
    kind: e.RequestKind
    path: str
    subject: Any
    digest: str
    schema: Any = None
    expires_at: datetime | None = None
    note: str = ""

    @classmethod
    def of(cls, run_id: str, opened: e.RequestOpened) -> Self:
        expires_at = None if opened.deadline is None else to_datetime(opened.deadline)
        subject, schema = JSON.load(opened.subject), JSON.load(opened.schema)
        return cls(
            opened.id,
            run_id,
            opened.kind,
            opened.path,
            subject,
            opened.digest,
            schema,
            expires_at,
            opened.note,
        )

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("id", "run", "kind", "path", "subject", "digest")}


def is_answerable(opened: e.RequestOpened, now: int) -> bool:
    return opened.deadline is None or now < opened.deadline


def label_of(state: e.State, reason: e.Reason | None) -> str:
    return _REASON_LABELS.get(reason, reason) if reason else state


class _Standing:
    state: e.State
    reason: e.Reason | None

    def __init__(
        self,
        state: e.State,
        reason: e.Reason | None,
        *,
        is_owned: bool,
        asks: int,
        wake_at: int | None,
        now: int,
    ) -> None:
        self.state, self.reason = shown_state(state, reason, is_owned)
        if self.state == "running" and asks:
            self.state = "waiting"
        self.is_owned = is_owned
        # Nobody is running it, and it has something to do.
        self.is_ready = not is_owned and (
            self.state == "pending"
            or self.reason == "interrupted"
            or (self.state == "waiting" and wake_at is not None and wake_at <= now)
        )
        self.label = label_of(self.state, self.reason)
        if self.state == "waiting" and self.is_ready:
            self.label = "waiting to be resumed"
        elif self.state == "waiting" and asks:
            self.label = "waiting for an answer" if asks == 1 else f"waiting for {asks} answers"


class RunSummary(_Standing):
    """A line of the list of runs, read without going through the run's entries."""

    def __init__(self, row: RunRow, now: int) -> None:
        asks = row.open_requests
        super().__init__(row.state, row.reason, is_owned=row.is_owned, asks=asks, wake_at=row.wake_at, now=now)
        self.id = row.id
        self.name = row.name
        self.workflow = row.workflow
        self.error = INTERRUPTED.message if self.reason == "interrupted" else row.error
        self.created_at = to_datetime(row.created_at)
        self.updated_at = to_datetime(row.updated_at)

    def to_json(self) -> dict[str, Any]:
        keys = ("id", "name", "workflow", "state", "label", "reason", "error")
        times = {"createdAt": self.created_at.isoformat(), "updatedAt": self.updated_at.isoformat()}
        return {key: getattr(self, key) for key in keys} | times


class Run(_Standing, Generic[T_co]):
    """`state` is one of the five, `reason` says why it is `error`, and `label` puts both in words."""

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
        asks = len(self.requests)
        super().__init__(root.state, reason, is_owned=is_owned, asks=asks, wake_at=history.wake_at, now=now)
        self.error = root.failure.describe() if root.failure else None
        if self.reason == "interrupted":
            self.error = INTERRUPTED.message
        self._history = history
        self._stored_result = root.result
        self._codec = codec
        self._now = now

    def __repr__(self) -> str:
        return f"<run {self.id}: {self.label}{f', {self.error}' if self.error else ''}>"

    @functools.cached_property
    def result(self) -> T_co:
        """Raises unless the run is `done`. Plain JSON in a process that hasn't loaded the workflow."""
        if self.state != "done":
            why = f": {self.error}" if self.error else "."
            raise Refused(f"Run {self.id} has no result, since it is {self.label}{why}")
        try:
            return cast(T_co, self._codec.load(self._stored_result))
        except Unstorable as error:
            raise Refused(
                f"The result of run {self.id} no longer fits its workflow's annotation: {error}. "
                f"Read it as JSON with: jalon result {self.id}"
            ) from None

    @functools.cached_property
    def _machines(self) -> list[Child]:
        clock = self._now if self.state in ("running", "waiting") else None
        return Census(self._history, is_owned=self.is_owned, now=clock).take()

    @property
    def agents(self) -> list[Child]:
        """The run's child machines, parents first. One that has yet to start is `pending`."""
        return self._machines[1:]

    @property
    def seconds(self) -> float:
        return self._machines[0].seconds

    @property
    def own_tokens(self) -> int:
        return self._machines[0].tokens

    @property
    def tokens(self) -> int:
        return sum(machine.tokens for machine in self._machines)

    def to_json(self) -> dict[str, Any]:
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
            "head": self.head,
        } | ({"machineState": self.machine_state} if self.machine_state else {})


def history_of(run: Run[Any]) -> History:
    """For Jalon's own front ends, which show more than the public fields."""
    return run._history
