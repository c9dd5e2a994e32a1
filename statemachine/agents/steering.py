"""`jalon tell`: a signal that a run's agent looks for at each turn, or the answer that a blocked goal waits for."""

from contextlib import suppress
from typing import Any, Final

from msgspec import Raw

from jalon.common.accounts import system_user
from jalon.journal.format.entries import SignalSent
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.values.canonical import to_json
from jalon.specs.orders import read_order
from jalon.statemachine import connections
from jalon.statemachine.agents import prompts
from jalon.statemachine.agents.occasions import comes_next
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import Call, Expired, History, InvalidInput, Refused, records
from jalon.statemachine.core.runs import Host, answer, fold_snapshot, require_run, require_unended

TELL: Final = "tell"
BLOCKED: Final = "blocked"
MAX_CHARACTERS: Final = 100_000


async def listen() -> list[str]:
    """What has been said and not yet heard, as the agent is to read it. Silence takes no entry."""
    heard, history = [], frontend.run_history()
    while comes_next(_is_hearing, lambda: history.unread_signals.get(TELL)):
        # With a time-out, since another agent of the run may take it first.
        with suppress(Expired):
            heard.append(prompts.TOLD.format(text=await frontend.signal(TELL, str, timeout=1)))
    return heard


def _is_hearing(operation: records.Operation) -> bool:
    return isinstance(operation, records.SignalRecord) and operation.awaited.name == TELL


async def unless_told(wait: Call[Any]) -> tuple[Any, str | None]:
    """The wait's value, or else what a person said first."""
    hearing = frontend.signal(TELL, str)
    hearing.name = TELL
    is_told, value = await frontend.race(wait, hearing)
    return (None, prompts.TOLD.format(text=value)) if is_told else (value, None)


def checked_text(text: str) -> str:
    if not isinstance(text, str) or not text.strip() or len(text) > MAX_CHARACTERS:
        raise InvalidInput(f'Say something, in up to {MAX_CHARACTERS:,} characters, such as "Leave the tests alone".')
    return connections.secrets().redact(frontend.storable_text(text, MAX_CHARACTERS))


def is_aside(text: str) -> bool:
    with suppress(ValueError):
        return read_order(text).is_side
    return False


def has_finished(reader: Reader, run_id: str) -> bool:
    """Whether it is an agent's run that is done."""
    row = require_run(reader, run_id)
    return row.state == "done" and reader.creation(row.id).target.kind == "agent"


async def tell(host: Host, run_id: str, text: str, by: str | None) -> str | None:
    text = checked_text(text)

    def send(store: Store) -> str | None:
        row = require_unended(store, run_id)
        history = fold_snapshot(store.recent(row))
        if question := _question_of_a_goal(history):
            answer(store, host.now(), {run_id: [question]}, "replied", text, by=by, comment=None)
            return question
        if not _has_an_agent(history):
            raise Refused(f"Run {run_id} has no agent at work to hear that. For a workflow, use: jalon signal")
        user = system_user()
        sender = f"{frontend.storable_text(by, 200)} ({user})" if by else user
        store.post(row, [SignalSent(TELL, Raw(to_json(text)), sender, at=host.now())])
        return None

    return await host.send(send)


def _question_of_a_goal(history: History) -> str | None:
    for request in history.open_requests():
        asker = history.machines.get(request.opened.path.rpartition("/")[0])
        if asker and asker.name == "goal" and asker.visit and asker.visit.state == BLOCKED:
            return request.opened.id
    return None


def _has_an_agent(history: History) -> bool:
    launched = (machine for machine in history.machines.values() if machine.counts_toward == "max_agent_invocations")
    return history.created.target.kind == "agent" or any(machine.state != "done" for machine in launched)
