"""Runs that stand on another agent's run: one beside it that only reads, or one that continues it once it is done."""

from typing import Any, Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.journal.store.store import Store
from jalon.journal.values.codec import JSON
from jalon.providers.models.messages import Message
from jalon.statemachine.agents import launch, prompts
from jalon.statemachine.agents.digests import digest, shortened
from jalon.statemachine.agents.steering import checked_text
from jalon.statemachine.agents.transcripts import Scribe, Transcript
from jalon.statemachine.core.frontend import History, Limits, Refused, fold
from jalon.statemachine.core.runs import Host, describe_run, require_run

_WORK_CHARACTERS: Final = 12_000
_TASK_CHARACTERS: Final = 4000
_INHERITED: Final = ("file", "model", "model_options", "permission_mode", "delegates")


async def record_side(host: Host, run_id: str, text: str, side_id: str) -> str:
    """It only reads the first run: that gets no entry, and its agent never hears of this."""
    text = checked_text(text)
    task = text if launch.order_of(text).is_side else f"/side {text}"
    history, last = await _read(host, run_id)
    # A later part opens with the hand-over, which is all that is left of the work before it.
    work = digest(last.messages[1 if last.part > 1 else 2 :], _WORK_CHARACTERS) if last else ""
    background = prompts.beside(shortened(JSON.load(history.created.input)["task"], _TASK_CHARACTERS), work)
    await _record(host, run_id, history, side_id, {"task": task, "plan": False, "background": background})
    return side_id


async def record_follow_up(host: Host, run_id: str, text: str, new_id: str) -> str:
    """It has the first run's last conversation, and its tier, gate and limits afresh."""
    text = checked_text(text)
    history, last = await _read(host, run_id)
    given, order = JSON.load(history.created.input), launch.order_of(text)
    was_side = not given.get("verbatim") and launch.order_of(given["task"]).is_side
    arguments = {name: given.get(name) for name in ("autonomy", "plan", "check")}
    arguments |= {
        "max_rounds": given.get("max_rounds") if order.is_goal else None,
        "task": f"/side {text}" if was_side else text,
        "earlier": _answered(last.messages[1:]) if last else None,
    }
    timeout_us = history.created.timeout_us
    bounds = {"limits": Limits(**history.limits), "timeout": timeout_us and timeout_us / SECOND}
    await _record(host, run_id, history, new_id, arguments, **bounds)
    return new_id


async def _read(host: Host, run_id: str) -> tuple[History, Transcript | None]:
    """Its history, and the last conversation of its own agent."""
    created = await host.read(lambda reader: reader.creation(require_run(reader, run_id).id))
    if created.target.kind != "agent":
        raise Refused(f"Run {run_id} is not an agent's. Ask an agent with: jalon run AGENT.md '/side …'")
    history, scribe = fold([created]), Scribe()
    for entry in await host.read(lambda reader: reader.entries(run_id, after=1)):
        history.apply(entry)
        scribe.note(entry, history)
    own = [each for each in scribe.transcripts() if each.agent == created.workflow]
    return history, own[-1] if own else None


async def _record(
    host: Host, run_id: str, history: History, new_id: str, arguments: dict[str, Any], **bounds: Any
) -> None:
    created, given = history.created, JSON.load(history.created.input)
    same = {name: given.get(name) for name in _INHERITED}
    call = launch.call_of(created.workflow, **same, **arguments)
    call.cwd, call.is_reserved = created.cwd, True
    made = describe_run(call, host.now(), parent=run_id, **bounds)

    def create(store: Store) -> None:
        lease = store.create(new_id, made, own=False)
        if lease and history.model_change:
            lease.add(replace(history.model_change, at=made.at))
            store.append([lease.take()])

    await host.transact(create)


def _answered(messages: list[Message]) -> list[Message]:
    """A server refuses a tool call that has no result, such as one in the last reply of an agent that was cut short."""
    answered = {message.tool_call_id for message in messages}
    return [
        it
        if all(call.id in answered for call in it.tool_calls)
        else Message("assistant", it.text or prompts.NO_SUMMARY)
        for it in messages
    ]
