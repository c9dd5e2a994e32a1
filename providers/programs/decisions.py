"""Describes an agent's capabilities to its decision provider, and checks the provider's replies."""

from typing import Any, Final, Literal

from msgspec import Struct

from jalon.providers.models.messages import Message, Usage
from jalon.specs.language.compiled import Program, Routine
from jalon.specs.language.values import ValueFault, conform, conform_arguments, schema_of, schema_of_arguments

Mode = Literal["summary", "capabilities", "finalization"]
Action = Literal[
    "answer_directly", "request_capabilities", "select_capability", "request_human_review", "cannot_complete", "misfit"
]

_ALLOWED: Final[dict[Mode, tuple[Action, ...]]] = {
    "summary": ("answer_directly", "request_capabilities", "select_capability"),
    "capabilities": ("select_capability", "request_human_review", "answer_directly"),
    "finalization": ("answer_directly", "cannot_complete"),
}


class Decision(Struct, frozen=True, omit_defaults=True):
    """A `misfit` is a model's reply that goes back to it: `result` is what it said, and `reason` what is wrong."""

    action: Action
    result: Any = None
    target_ref: str = ""
    arguments: dict[str, Any] = {}
    reason: str = ""
    tokens: int = 0
    model: str = ""
    usage: Usage | None = None
    # The model's own message, if it has reasoning that the model wants back.
    said: Message | None = None


class BadDecision(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def describe_capability(program: Program, ref: str) -> dict[str, Any]:
    routine = program.routines[ref]
    return {
        "ref": ref,
        "kind": routine.kind,
        "name": routine.name,
        "description": routine.description or routine.responsibility,
        "arguments_schema": schema_of_arguments(program, routine.takes),
        "result_schema": schema_of(program, routine.gives) if routine.gives else {},
    }


def check_reply(program: Program, agent: Routine, mode: Mode, reply: object) -> Decision:
    if not isinstance(reply, dict):
        raise BadDecision("AgentDecisionInvalid", 'A reply is an object, such as {"action": "answer_directly", …}')
    action = reply.get("action", "select_capability" if "target_ref" in reply else None)
    if action not in _ALLOWED[mode]:
        allowed = ", ".join(_ALLOWED[mode])
        raise BadDecision("AgentDecisionInvalid", f"In mode {mode} the action is one of {allowed}, not {action!r}")
    reason = str(reply.get("review_prompt") or reply.get("reason") or "")
    if action == "select_capability":
        return _selection(program, agent, reply.get("target_ref"), reply.get("arguments", {}), reason)
    if action == "answer_directly" and agent.gives:
        try:
            result = conform(program, agent.gives, reply.get("result"), f"the result of {agent.name}")
        except ValueFault as fault:
            raise BadDecision("AgentResultInvalid", fault.message) from None
        return Decision(action, result, reason=reason)
    return Decision(action, reason=reason)


def _selection(program: Program, agent: Routine, target: object, given: object, reason: str) -> Decision:
    if not isinstance(target, str) or target not in agent.uses:
        uses = ", ".join(agent.uses) or "nothing"
        raise BadDecision("AgentCapabilityNotAllowed", f"{agent.name} uses {uses}, so it can't call {target!r}")
    routine = program.routines[target]
    try:
        arguments = conform_arguments(program, routine.takes, given, f"the arguments of {routine.name}")
    except ValueFault as fault:
        raise BadDecision("AgentArgumentsInvalid", fault.message) from None
    return Decision("select_capability", target_ref=target, arguments=arguments, reason=reason)
