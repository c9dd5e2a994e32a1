"""A call of a tool, as a step whose effect is its binding's contract."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Final

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import Effect
from jalon.journal.values.canonical import plain, to_json
from jalon.journal.values.codec import JSON, Codec
from jalon.providers.processes import wait_until_gone
from jalon.providers.programs.handlers import PROTOCOL, Answer, ask_process, call_function
from jalon.specs.hosting.manifest import ProcessHandler
from jalon.specs.language.compiled import Program
from jalon.specs.language.expressions import Type
from jalon.specs.language.values import ValueFault, conform, schema_of
from jalon.statemachine import connections
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import NotApplied, OutcomeUnknown, Retry, Step, StepFailed, current, records
from jalon.statemachine.strategies.authority import Permit, permit
from jalon.statemachine.strategies.faults import AuthorityFault, HandlerFault, fault, guarded
from jalon.statemachine.strategies.stage import Frame, Stage

Arguments = dict[str, Any]

_UNDECLARED: Final = """It may have taken effect. If it only reads, bind it with "effect_contract": {"kind": "none"}."""


class _Lost(HandlerFault):
    """A write gave no answer. The core asks its reconcile, and records this only if that finds nothing done."""


_UNANSWERED: Final = (OutcomeUnknown, TimeoutError, _Lost)


class _RetryIfUnanswered(Retry):
    """A handler that refuses has answered, and would answer the same again."""

    def wait_after(self, failures: int, error: BaseException) -> int | None:
        return super().wait_after(failures, error) if isinstance(error, _UNANSWERED) else None


_RETRY: Final = _RetryIfUnanswered(2)


class _Result(Codec):
    """So that a result given to `jalon resolve` is checked against the tool's type."""

    def __init__(self, program: Program, kind: Type) -> None:
        super().__init__(Any)
        self._program, self._kind = program, kind

    @functools.cached_property
    def schema(self) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(schema_of(self._program, self._kind)))

    def parse(self, data: bytes | msgspec.Raw) -> Any:
        try:
            return conform(self._program, self._kind, JSON.load(data), "the result")
        except ValueFault as error:
            raise Unstorable(error.message) from None


def _effect_of(given: Permit) -> Effect:
    if given.contract.kind == "none":
        return "once" if given.is_undeclared else "none"
    return "idempotent" if given.contract.retry_mode == "idempotency_key" else "once"


def _shape(given: Permit | None) -> object:
    """What a step is built for."""
    return given and (given.contract, given.is_undeclared, type(given.binding.handler))


class ToolInvocation:
    def __init__(self, stage: Stage, ref: str, caller: Frame) -> None:
        self._stage, self._ref, self._caller = stage, ref, caller
        self._tool = stage.program.routines[ref]
        self._built_for: Permit | None = None
        self._permit: Permit
        self._follows_a_loss = False

    async def perform(self, arguments: Arguments) -> Any:
        call = self._step()(arguments)
        call.authority = self._authority
        try:
            return await call
        except StepFailed as error:
            if error.type != "TimeoutError" or error.matches(HandlerFault):
                raise
            raise fault("ToolHandlerTimeout", f"{self._tool.name}: {error.message}", HandlerFault) from error

    def _step(self) -> Step[[Arguments], Any]:
        recorded = frontend.next_recorded()
        has_ended = isinstance(recorded, records.StepRecord) and recorded.status in ("done", "failed")
        if not (has_ended or frontend.is_replay()):
            # If it is refused, the step's authority says so on record.
            with suppress(AuthorityFault):
                self._built_for = permit(self._stage, self._ref, self._caller)
        built = self._built_for
        is_python = built is not None and bool(built.functions)
        step: Step[[Arguments], Any] = Step(
            self._call_function if is_python else self._call_process,
            effect=_effect_of(built) if built else "none",
            retries=_RETRY if built and built.contract.kind != "none" and built.contract.retry_mode != "none" else 0,
            timeout=built.request_fields["limits"]["timeout_ms"] / 1000 if built and is_python else None,
            lock=self._stage.locks.get(self._ref),
            name=self._tool.name,
            counts_toward="max_tool_calls",
        )
        step.reconciler = self._reconcile_function if is_python else self._reconcile_process
        if self._tool.gives:
            step.signature.result = _Result(self._stage.program, self._tool.gives)
        return step

    async def _authority(self) -> Exception | None:
        self._follows_a_loss = frontend.may_have_applied()
        try:
            self._permit = permit(self._stage, self._ref, self._caller)
        except AuthorityFault as refusal:
            return refusal
        if _shape(self._permit) != _shape(self._built_for):
            return fault("ToolBindingChanged", "Its binding changed while it waited its turn. Resume the run")
        return None

    @property
    def _writes(self) -> bool:
        return self._permit.contract.kind != "none"

    def _request(self, operation: str, arguments: Arguments) -> dict[str, Any]:
        step, fields = current(), self._permit.request_fields
        data = to_json({"tool_ref": self._ref, "arguments": arguments})
        if len(to_json(arguments)) > (most := fields["limits"]["max_payload_bytes"]):
            message = f"Its arguments are larger than max_payload_bytes={most}"
            raise self._failure("ToolPayloadTooLarge", message)
        request = {"protocol": PROTOCOL, "operation": operation, "tool_ref": self._ref, "call_id": step.key, **fields}
        request["arguments"] = arguments
        effect = {
            "effect_id": f"effect:sha256:{sha256(step.key.encode()).hexdigest()}",
            "attempt_index": step.attempt,
            "request_digest": f"sha256:{sha256(data).hexdigest()}",
        }
        return {**request, "effect": effect} if self._writes else request

    def _value_of(self, answer: Answer) -> Any:
        """For a write, only a receipt that it was not applied makes a failure; all else that is amiss is a doubt."""
        gives, name = self._tool.gives, self._tool.name
        if self._writes and not answer.code and answer.applied != "applied":
            told = "says it was not applied" if answer.applied == "not_applied" else "is missing, or another call's"
            answer = answer._replace(code="ToolEffectNotConfirmed", message=f"Its effect_receipt {told}")
        if not answer.code:
            try:
                return gives and conform(self._stage.program, gives, answer.value, f"the result of {name}")
            except ValueFault as error:
                answer = answer._replace(code="ToolResultInvalid", message=error.message)
        if answer.applied == "unknown" and self._permit.is_undeclared:
            raise OutcomeUnknown(f"{answer.code}: {answer.message.rstrip('.')}. {_UNDECLARED}")
        if self._writes and answer.applied != "not_applied":
            known = " It says that it took effect." if answer.applied == "applied" else ""
            raise OutcomeUnknown(f"{answer.code}: {answer.message.rstrip('.')}.{known}")
        raise self._failure(answer.code, answer.message)

    def _failure(self, code: str, message: str) -> Exception:
        """That this attempt did nothing says nothing of an earlier one."""
        if self._follows_a_loss:
            return OutcomeUnknown(f"An earlier attempt may have taken effect, and this one failed: {code}: {message}")
        return fault(code, message, HandlerFault, NotApplied)

    @property
    def _reconciles(self) -> bool:
        return self._writes and self._permit.contract.retry_mode == "reconcile"

    def _reconcile_request(self, arguments: Arguments) -> dict[str, Any]:
        record = frontend.last_recorded()
        has_failed = isinstance(record, records.StepRecord) and record.status == "lifted"
        can_tell = self._built_for is not None and self._built_for.contract.retry_mode == "reconcile"
        if has_failed and not can_tell:
            raise NotApplied
        try:
            self._permit = permit(self._stage, self._ref, self._caller)
            if can_tell and _shape(self._permit) == _shape(self._built_for):
                return self._request("reconcile", arguments)
        except (AuthorityFault, HandlerFault) as error:
            raise OutcomeUnknown(f"Its handler can't be asked: {error}.") from None
        cannot = "Its contract has no way to find out whether it took effect."
        raise OutcomeUnknown(_UNDECLARED if self._permit.is_undeclared else cannot)

    @contextmanager
    def _process_lock(self) -> Iterator[Path]:
        """Named after the memory, if any: a killed engine's handler may be writing it still."""
        nonce, memory = frontend.run_history().created.nonce, self._stage.locks.get(self._ref)
        name = sha256(f"{nonce} {memory}".encode()).hexdigest()[:32] if memory else current().key
        lock = connections.process_lock(name)
        yield lock
        lock.unlink(missing_ok=True)

    async def _ask(self, request: dict[str, Any]) -> Answer:
        given = self._permit
        assert isinstance(given.binding.handler, ProcessHandler)
        with self._process_lock() as lock:
            await wait_until_gone(lock)
            return await ask_process(given.binding.handler, request, folder=given.folder, vault=given.vault, lock=lock)

    async def _call_process(self, arguments: Arguments) -> Any:
        answer = await self._ask(self._request("invoke", arguments))
        if answer.applied == "unknown" and self._reconciles:
            raise fault(answer.code or "ToolEffectNotConfirmed", answer.message or "It gave no receipt", _Lost)
        return self._value_of(answer)

    async def _reconcile_process(self, arguments: Arguments) -> Any:
        with self._process_lock() as lock:
            await wait_until_gone(lock)
        answer = await self._ask(self._reconcile_request(arguments))
        if answer.code == "ToolHandlerNotStarted":
            raise OutcomeUnknown(f"Its handler can't be asked: {answer.message}")
        if answer.applied == "not_applied":
            raise NotApplied
        return self._value_of(answer)

    def _call_function(self, arguments: Arguments) -> Any:
        return self._run_function(self._request("invoke", arguments))

    def _reconcile_function(self, arguments: Arguments) -> Any:
        return self._run_function(self._reconcile_request(arguments))

    def _run_function(self, request: dict[str, Any]) -> Any:
        operation, vault = request["operation"], self._permit.vault
        current().redact = vault.redact

        def finish(value: object) -> Any:
            try:
                data = to_json(plain(value), sort_keys=False)
            except Unstorable as error:
                return self._value_of(Answer("applied", code="ToolResultInvalid", message=vault.redact(str(error))))
            if len(data) > (most := request["limits"]["max_payload_bytes"]):
                message = f"Its result is larger than max_payload_bytes={most}"
                return self._value_of(Answer("applied", code="ToolPayloadTooLarge", message=message))
            return self._value_of(Answer("applied", vault.redact(JSON.load(data))))

        def explain(error: BaseException) -> Exception:
            code, message = type(error).__name__, vault.redact(str(error))
            may_have_applied = self._writes or (self._permit.is_undeclared and isinstance(error, OutcomeUnknown))
            if isinstance(error, NotApplied) or not may_have_applied:
                return self._failure(code, message)
            if operation == "invoke" and self._reconciles:
                return fault(code, message, _Lost)
            return OutcomeUnknown(message if isinstance(error, OutcomeUnknown) else f"{code}: {message}")

        return guarded(lambda: call_function(self._permit.functions[operation], request, vault), finish, explain)
