"""A program's approvals, as the core's requests."""

from typing import Any, Final

from jalon.common.times import to_datetime
from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON
from jalon.specs.language.compiled import Human
from jalon.statemachine.core import frontend
from jalon.statemachine.core.operations.requests import SignOff
from jalon.statemachine.core.state.records import RequestRecord
from jalon.statemachine.strategies.stage import Stage

VERDICTS: Final[dict[str, e.Verdict]] = {"approved": "approved", "rejected": "denied"}


async def sign_off(stage: Stage, human: Human, subject: object) -> Any:
    """Gives the program's Approval, or raises Rejected or Expired."""
    run, options, distinct = frontend.current_scope().execution, stage.options, human.distinct_from or ""
    initiator = (options.initiator or run.history.created.user) if "initiator" in distinct else ""
    approvers = e.Approvers(human.role or "", initiator, "previous" in distinct) if human.role or distinct else None
    ahead = {place: VERDICTS[decision] for place, decision in options.human_decisions.items()}
    await SignOff(subject, human.timeout_ms and human.timeout_ms / 1000, approvers, ahead)
    return await last_approval()


async def last_approval() -> Any:
    """The Approval for the request that this machine has just awaited, however that ended."""
    scope = frontend.current_scope()
    request = scope.record.operations[scope.position - 1]
    assert isinstance(request, RequestRecord)
    answer = request.answer
    at = to_datetime(answer.at if answer else request.opened.deadline or 0)
    approval = {
        "decision": "expired" if answer is None else "approved" if answer.verdict == "approved" else "rejected",
        "request_id": request.opened.id,
        "run_id": scope.execution.id,
        "accepted_at": at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "subject_ref": _optional(answer.by if answer else None),
        "comment": _optional(answer.comment if answer else None),
        "attested_roles": list(answer.claimed_roles) if answer else [],
    }
    # A fork has another id, and must still get the value that its original got.
    return await frontend.remember("approval", JSON, approval)


def _optional(text: str | None) -> dict[str, Any]:
    return {"present": True, "value": text} if text else {"present": False}
