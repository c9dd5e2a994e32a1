"""A program's approvals, as the core's requests."""

from typing import Any, Final

from jalon.common.times import to_datetime
from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON
from jalon.specs.language.compiled import Human
from jalon.statemachine.core.frontend import ApproveCall, current_run_id, last_recorded, records, remember, run_history
from jalon.statemachine.strategies.stage import Stage

VERDICTS: Final[dict[str, e.Verdict]] = {"approved": "approved", "rejected": "denied"}
HOST: Final = "host"


def place_of(opened: e.RequestOpened) -> str:
    """Unlike its id, this doesn't depend on timing, so it is the same in a fresh run."""
    return f"{opened.path}:{opened.position}"


async def sign_off(stage: Stage, human: Human, subject: object) -> Any:
    """Gives the program's Approval, or raises Rejected or Expired."""
    options = stage.options

    def answer_ahead(opened: e.RequestOpened) -> e.RequestAnswered | None:
        verdict = VERDICTS.get(options.human_decisions.get(place_of(opened), ""))
        # The host is nobody in particular, so it can't stand in for a role or a second person.
        if verdict == "denied" or (verdict and not opened.approvers):
            return e.RequestAnswered(opened.id, opened.digest, verdict, HOST, run_history().created.user)
        return None

    timeout = human.timeout_ms and human.timeout_ms / 1000
    await ApproveCall(subject, timeout, human.role, human.distinct_from, options.initiator, answer_ahead)
    return await last_approval()


async def last_approval() -> Any:
    """The Approval for the request that this machine has just awaited, however that ended."""
    request = last_recorded()
    assert isinstance(request, records.RequestRecord)
    answer = request.answer
    at = to_datetime(answer.at if answer else request.opened.deadline or 0)
    approval = {
        "decision": "expired" if answer is None else "approved" if answer.verdict == "approved" else "rejected",
        "request_id": request.opened.id,
        "run_id": current_run_id(),
        "accepted_at": at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "subject_ref": _optional(answer.by if answer else None),
        "comment": _optional(answer.comment if answer else None),
        "attested_roles": list(answer.claimed_roles) if answer else [],
    }
    # A fork has another id, and must still get the value that its original got.
    return await remember("approval", JSON, approval)


def _optional(text: str | None) -> dict[str, Any]:
    return {"present": True, "value": text} if text else {"present": False}
