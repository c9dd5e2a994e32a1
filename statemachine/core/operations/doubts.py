"""Doubts: requests that ask a person whether a step took effect."""

from typing import Final

import msgspec
from msgspec import Raw

from jalon.journal.errors import Unstorable
from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON, Codec
from jalon.statemachine.core.operations.requests import await_answer, open_request
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.text import storable_text

CUT_SHORT: Final = "It was cut short before its outcome was recorded"
_TAKEN_OVER: Final = "The run was taken over from a worker that fell silent and may still be running this step"


def why_open(step: StepRecord) -> str:
    if step.status == "ready" and step.failure:
        return f"It was to be retried after {step.failure.describe().rstrip('.')}"
    return CUT_SHORT if step.lapsed_at is None else _TAKEN_OVER


def open_doubt(
    execution: Execution,
    step: StepRecord,
    why: str,
    arguments: bytes | Raw,
    result: Codec,
    error: BaseException | None = None,
) -> None:
    intent = step.intent
    subject = {
        "step": intent.name,
        "input": Raw(arguments),
        "key": intent.key,
        "attempt": intent.attempt,
        "why": storable_text(why),
    }
    data = Raw(msgspec.json.encode(subject))
    opened = e.RequestOpened(intent.path, intent.position, "", "doubt", data, "", result.answer_schema)
    doubt = open_request(execution, opened)
    execution.failure_log.doubt_opened(doubt.opened, intent.name, storable_text(why), error)


async def await_resolution(scope: Scope, step: StepRecord, result: Codec) -> None:
    """Wait for the step's doubt to be answered, and record what the answer means for the step."""
    doubt, intent, execution = step.doubt, step.intent, scope.execution
    assert doubt
    await await_answer(scope, doubt)
    answer = doubt.answer
    assert answer
    if answer.verdict == "retry":
        execution.append(e.AttemptVoided(intent.path, intent.position, f"{answer.by} resolved it as not applied"))
    elif answer.verdict == "fail":
        message = f"{answer.by} resolved {doubt.opened.id} as failed"
        failure = e.Failure("failed", message, type="ResolvedAsFailed", step=intent.name)
        execution.append(e.AttemptFailed(intent.path, intent.position, failure))
    else:
        try:
            data, notes, _ = result.record(result.receive(answer.value, answer.notes, result.parse))
        except Unstorable as error:
            why = f"The result given for {doubt.opened.id} doesn't fit: {error}."
            open_doubt(execution, step, why, intent.input, result)
        else:
            execution.append(e.StepFinished(intent.path, intent.position, data, reconciled=True, notes=notes))


async def settle_leftovers(root: Scope) -> None:
    """Before a run ends: ask about each effect that a race's loser or a stopped sibling left unknown."""
    unsettled = root.history.unsettled
    for step in list(unsettled.values()):
        if step.doubt is None:
            why = f"{why_open(step)}, in a branch that the run has left behind."
            open_doubt(root.execution, step, why, step.intent.input, JSON)
    while unsettled:
        await await_resolution(root, next(iter(unsettled.values())), JSON)
