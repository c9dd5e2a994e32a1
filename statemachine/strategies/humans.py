"""A program's approvals, as the core's requests."""

from typing import Any, Final

from jalon.journal import entries as e
from jalon.journal.codec import JSON
from jalon.specs.language.compiled import Human
from jalon.statemachine.core import toolkit
from jalon.statemachine.core.clock import to_datetime
from jalon.statemachine.core.requests import SignOff
from jalon.statemachine.strategies.stage import Stage

VERDICTS: Final[dict[str, e.Verdict]] = {"approved": "approved", "rejected": "denied"}


async def sign_off(stage: Stage, human: Human, subject: object) -> Any:
    """Gives the program's Approval, or raises Rejected or Expired."""
    run, options, distinct = toolkit.running_machine().run, stage.options, human.distinct_from or ""
    initiator = (options.initiator or run.history.created.user) if "initiator" in distinct else ""
    approvers = e.Approvers(human.role or "", initiator, "previous" in distinct) if human.role or distinct else None
    ahead = {place: VERDICTS[decision] for place, decision in options.human_decisions.items()}
    answer = await SignOff(subject, human.timeout_ms and human.timeout_ms / 1000, approvers, ahead)
    approval = {
        "decision": "approved",
        "request_id": answer.id,
        "run_id": run.id,
        "accepted_at": to_datetime(answer.at).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "subject_ref": _optional(answer.by),
        "comment": _optional(answer.comment),
        "attested_roles": list(answer.claimed_roles),
    }
    # A fork has another id, and must still get the value that its original got.
    return await toolkit.remember("approval", JSON, approval)


def _optional(text: str | None) -> dict[str, Any]:
    return {"present": True, "value": text} if text else {"present": False}
