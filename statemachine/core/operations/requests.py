"""Approvals and questions. Each is one occurrence, bound to the digest of all that it shows."""

import dataclasses
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar, cast, overload

from msgspec import Raw

from jalon.common.times import to_datetime
from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.canonical import digest, only_adds_defaults, plain, to_json
from jalon.journal.values.codec import JSON, Codec, digest_of_subject
from jalon.statemachine.core.clock import Duration, optional_microseconds
from jalon.statemachine.core.errors import Expired, InvalidInput, Rejected
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import RequestRecord, SignalRecord
from jalon.statemachine.core.text import excerpt

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Approval:
    by: str
    at: datetime
    comment: str | None = None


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
    return scope.load(position, codec.reread, wait.completed or data)


class _RequestCall(Call[T]):
    kind: e.RequestKind
    _approvers: e.Approvers | None = None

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
        opened.approvers, opened.notes_digest = self._approvers, self._notes_digest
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
    """A front end may say which `approvers` can give it, and may answer it as soon as it opens, with `answer_ahead`."""

    kind = "approval"

    def __init__(
        self,
        subject: object,
        timeout: Duration | None,
        approvers: e.Approvers | None = None,
        answer_ahead: Callable[[e.RequestOpened], e.RequestAnswered | None] | None = None,
    ) -> None:
        super().__init__("approve", subject, timeout)
        self._approvers = approvers
        self._answer_ahead = answer_ahead

    def _open(self, scope: Scope, position: int, deadline: int | None, note: str = "") -> RequestRecord:
        request = super()._open(scope, position, deadline, note)
        if self._answer_ahead and (answer := self._answer_ahead(request.opened)):
            scope.execution.append(answer)
        return request

    async def perform(self, scope: Scope, position: int) -> Approval:
        request, answer = await self._answered(scope, position)
        if answer.verdict == "approved":
            return Approval(answer.by, to_datetime(answer.at), answer.comment)
        message = f"{answer.by} denied {request.opened.id}" + (f": {answer.comment}" if answer.comment else "")
        raise Rejected(e.Failure("rejected", message, by=answer.by, at=answer.at, comment=answer.comment))


class _AskCall(_RequestCall[T]):
    kind = "question"

    def __init__(self, prompt: object, codec: Codec, timeout: Duration | None) -> None:
        schema = codec.schema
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


def approve(subject: object, timeout: Duration | None = None) -> Call[Approval]:
    """Wait for a person to approve exactly `subject`. Raises `Rejected`, or `Expired` after `timeout`."""
    return ApproveCall(subject, timeout)


@overload
def ask(prompt: object, *, timeout: Duration | None = None) -> Call[str]: ...
@overload
def ask(prompt: object, type: type[T], timeout: Duration | None = None) -> Call[T]: ...
@overload
def ask(prompt: object, type: Any, timeout: Duration | None = None) -> Call[Any]: ...
def ask(prompt: object, type: Any = str, timeout: Duration | None = None) -> Call[Any]:
    """Wait for a person's answer, of the given type. Raises `Expired` after `timeout`."""
    return _AskCall(prompt, answer_codec(type), timeout)
