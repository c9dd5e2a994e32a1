"""Approvals and questions. Each is one occurrence, bound to the digest of all that it shows."""

import dataclasses
import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any, Final, Literal, TypeVar, cast, get_args, overload

from msgspec import Raw

from jalon.common.times import to_datetime
from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values import waivers
from jalon.journal.values.canonical import digest, only_adds_defaults, plain, to_json
from jalon.journal.values.codec import JSON, Codec, digest_of_subject
from jalon.statemachine.core.clock import Duration, optional_microseconds
from jalon.statemachine.core.errors import Expired, InvalidInput, Rejected
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import RequestRecord, SignalRecord, describe_conditions
from jalon.statemachine.core.text import as_line, excerpt

T = TypeVar("T")
DistinctFrom = Literal["initiator", "previous", "initiator_and_previous"]

_MAX_ROLE_CHARACTERS: Final = 200


@dataclasses.dataclass(frozen=True)
class Approval:
    """What `jalon.approve` returns when a person approves.

    Attributes:
        by: The approver's name.
        at: When they approved.
        comment: Their comment, if any.
        verified: Whether the name came from that person's access token. Otherwise, nothing has checked the name.
    """

    by: str
    at: datetime
    comment: str | None = None
    verified: bool = False


def open_request(execution: Execution, opened: e.RequestOpened) -> RequestRecord:
    """Record a request. Its id and digest are filled in here."""
    opened.id = f"r{execution.history.request_count + 1}"
    opened.digest = digest(bytes(opened.subject) if opened.kind == "doubt" else to_json(JSON.load(opened.subject)))
    execution.append(opened)
    execution.announce(request := execution.history.requests[opened.id], may_repeat=False)
    return request


async def await_answer(scope: Scope, request: RequestRecord) -> None:
    """Return once the request is answered or has expired."""
    topic = ("request", request.opened.id)
    if request.is_open:
        await scope.suspend(topic, request.opened.deadline)
        if request.is_open:
            scope.execution.append(e.RequestClosed(request.opened.id, "expired"))
    elif request.answer and scope.is_racing_at(request.opened.position):
        await scope.suspend(topic, None, due=request.answer.at)


def answer_codec(annotation: Any) -> Codec:
    try:
        codec = Codec(annotation)
        codec.check_storable()
    except Unstorable as error:
        raise InvalidInput(f"type={annotation!r} can't be used: {error}.") from None
    return codec


def record_received(scope: Scope, position: int, codec: Codec, data: Raw, value: object) -> None:
    """Record an answer or a signal as it was read, unless reading its `data` again is sure to give the same."""
    if completed := codec.complete(data, value):
        scope.execution.append(e.ValueCompleted(scope.path, position, *completed))


def load_received(scope: Scope, position: int, codec: Codec, wait: RequestRecord | SignalRecord, data: Raw) -> Any:
    if wait.notes != e.NULL:
        return scope.load(position, codec.load, wait.completed, wait.notes)
    return scope.load(position, functools.partial(waivers.waiving, codec.reread), wait.completed or data)


class _RequestCall(Call[T]):
    kind: e.RequestKind

    def __init__(self, name: str, subject: object, timeout: Duration | None) -> None:
        self._timeout_us = optional_microseconds(timeout)
        self._subject = subject
        self._data: Raw | None = None
        self._schema = e.NULL
        super().__init__(name)

    def prepare(self) -> None:
        if self._data is not None:
            return
        try:
            self._whole = plain(self._subject)
            self._data = Raw(to_json(self._whole, sort_keys=False))
            self._notes_digest = digest_of_subject(self._subject, self._whole)
        except Unstorable as error:
            raise InvalidInput(f"What jalon.{self.name} shows can't be stored: {error}.") from None

    def describe(self) -> str:
        return f"{self.kind} of {excerpt(self._data or b'')}"

    def _approvers(self, scope: Scope) -> e.Approvers | None:
        return None

    def _is_what_was_shown(self, opened: e.RequestOpened) -> bool:
        if opened.kind != self.kind:
            return False
        return opened.digest == digest(to_json(self._whole)) or only_adds_defaults(
            JSON.load(opened.subject), self._whole, plain(self._subject, defaults=False)
        )

    def _open(self, scope: Scope, position: int, deadline: int | None, note: str = "") -> RequestRecord:
        assert self._data is not None
        scope.begin()
        opened = e.RequestOpened(scope.path, position, "", self.kind, self._data, "", self._schema, deadline, note)
        opened.approvers, opened.notes_digest = self._approvers(scope), self._notes_digest
        return open_request(scope.execution, opened)

    async def _answered(self, scope: Scope, position: int) -> tuple[RequestRecord, e.RequestAnswered]:
        request = self.recorded(scope, position, RequestRecord)
        if request and not self._is_what_was_shown(request.opened):
            raise self.mismatch(scope, position)
        if request:
            self.check_notes(scope, position, request.opened.notes_digest, self._notes_digest)
        was_withdrawn = request and request.closed and request.closed.how == "withdrawn" and not request.answer
        if request is None or was_withdrawn:
            request = self._open(scope, position, scope.execution.deadline_after(self._timeout_us))
        await await_answer(scope, request)
        if request.answer is None:
            raise Expired(f"Nobody answered {request.opened.id} in time")
        return request, request.answer


class ApproveCall(_RequestCall[Approval]):
    """A front end may name the `initiator` itself, and may answer it as soon as it opens, with `answer_ahead`."""

    kind = "approval"

    def __init__(
        self,
        subject: object,
        timeout: Duration | None,
        role: str | None = None,
        distinct_from: str | None = None,
        initiator: str | None = None,
        answer_ahead: Callable[[e.RequestOpened], e.RequestAnswered | None] | None = None,
    ) -> None:
        super().__init__("approve", subject, timeout)
        self._role = role or ""
        self._distinct_from = distinct_from or ""
        self._initiator = initiator
        self._answer_ahead = answer_ahead

    def describe(self) -> str:
        return super().describe() + describe_conditions(self._role, *self._ruled_out)

    @property
    def _ruled_out(self) -> tuple[bool, bool]:
        return "initiator" in self._distinct_from, "previous" in self._distinct_from

    def _approvers(self, scope: Scope) -> e.Approvers | None:
        not_initiator, not_previous = self._ruled_out
        initiator = (self._initiator or scope.history.created.started_for) if not_initiator else ""
        return e.Approvers(self._role, initiator, not_previous) if self._role or self._distinct_from else None

    def _check_approvers(self, scope: Scope, position: int) -> None:
        """An answer that was open to anyone must not pass for one from those whom the code now asks for."""
        request, wanted = self.recorded(scope, position, RequestRecord), self._approvers(scope)
        if request and wanted:
            was = request.opened.approvers or e.Approvers()
            if wanted.role not in ("", was.role) or wanted.new > was.new or (wanted.other_than and not was.other_than):
                raise self.mismatch(scope, position)

    def _open(self, scope: Scope, position: int, deadline: int | None, note: str = "") -> RequestRecord:
        request = super()._open(scope, position, deadline, note)
        if self._answer_ahead and (answer := self._answer_ahead(request.opened)):
            scope.execution.append(answer)
        return request

    async def perform(self, scope: Scope, position: int) -> Approval:
        self._check_approvers(scope, position)
        request, answer = await self._answered(scope, position)
        if answer.verdict == "approved":
            return Approval(answer.by, to_datetime(answer.at), answer.comment, answer.verified)
        message = f"{answer.by} denied {request.opened.id}" + (f": {answer.comment}" if answer.comment else "")
        raise Rejected(e.Failure("rejected", message, by=answer.by, at=answer.at, comment=answer.comment))


class _AskCall(_RequestCall[T]):
    kind = "question"

    def __init__(self, prompt: object, codec: Codec, timeout: Duration | None) -> None:
        schema = codec.answer_schema
        super().__init__("ask", prompt, timeout)
        self._codec = codec
        self._schema = schema

    async def perform(self, scope: Scope, position: int) -> T:
        while True:
            request, answer = await self._answered(scope, position)
            if not request.completed and position >= scope.record.last_position:
                try:
                    value = self._codec.receive(answer.value, answer.notes, self._codec.parse)
                except Unstorable as error:
                    note = f"The answer to {request.opened.id} could not be used: {error}."
                    self._open(scope, position, request.opened.deadline, note)
                    continue
                record_received(scope, position, self._codec, answer.value, value)
            return cast(T, load_received(scope, position, self._codec, request, answer.value))


def approve(
    subject: object,
    timeout: Duration | None = None,
    *,
    role: str | None = None,
    distinct_from: DistinctFrom | None = None,
) -> Call[Approval]:
    """Wait for a person to approve exactly `subject`. Awaiting the call returns an `Approval`.

    Raises `Rejected` if the request is denied, which anyone may do, or `Expired` if `timeout` passes first.

    Args:
        subject: What the person sees. It should hold everything that the decision depends on.
        role: A role that the approver must have.
        distinct_from: Who may not approve. `"initiator"` is whoever started the run, `"previous"` is anyone who has
            approved something else in it, and `"initiator_and_previous"` is both.
    """
    line = as_line(role, _MAX_ROLE_CHARACTERS) if isinstance(role, str) else None
    if role is not None and not (line and line == line.strip()):
        raise InvalidInput(f'role is one name with no space at either end, as in "finance", not {role!r:.80}.')
    if distinct_from not in (None, *get_args(DistinctFrom)):
        raise InvalidInput(
            f"distinct_from is one of {', '.join(map(repr, get_args(DistinctFrom)))}, not {distinct_from!r:.80}. "
            "To say who a run's initiator is, start it with initiator=NAME."
        )
    return ApproveCall(subject, timeout, line, distinct_from)


@overload
def ask(prompt: object, *, timeout: Duration | None = None) -> Call[str]: ...
@overload
def ask(prompt: object, type: type[T], timeout: Duration | None = None) -> Call[T]: ...
@overload
def ask(prompt: object, type: Any, timeout: Duration | None = None) -> Call[Any]: ...
def ask(prompt: object, type: Any = str, timeout: Duration | None = None) -> Call[Any]:
    """Ask a person a question. Awaiting the call returns their answer, as a value of `type`.

    Raises `Expired` if `timeout` passes first.
    """
    return _AskCall(prompt, answer_codec(type), timeout)
