"""A side run: the same agent on another request, shown the first run's work and able only to read."""

from typing import Final

from jalon.journal.values.codec import JSON
from jalon.statemachine.agents import launch, prompts
from jalon.statemachine.agents.digests import digest, shortened
from jalon.statemachine.agents.steering import checked_text
from jalon.statemachine.agents.transcripts import Scribe
from jalon.statemachine.core.frontend import Refused, fold
from jalon.statemachine.core.runs import Host, describe_run, require_run

_WORK_CHARACTERS: Final = 12_000
_TASK_CHARACTERS: Final = 4000


async def record_side(host: Host, run_id: str, text: str, side_id: str) -> str:
    """It only reads the first run: that gets no entry, and its agent never hears of this."""
    text = checked_text(text)
    task = text if launch.order_of(text).is_side else f"/side {text}"
    created = await host.read(lambda reader: reader.creation(require_run(reader, run_id).id))
    if created.target.kind != "agent":
        raise Refused(f"Run {run_id} is not an agent's. Ask an agent with: jalon run AGENT.md '/side …'")
    history, scribe = fold([created]), Scribe()
    for entry in await host.read(lambda reader: reader.entries(run_id, after=1)):
        history.apply(entry)
        scribe.note(entry, history)
    own = [each for each in scribe.transcripts() if each.agent == created.workflow]
    given = JSON.load(created.input)
    # A later part opens with the hand-over, which is all that is left of the work before it.
    work = digest(own[-1].messages[1 if own[-1].part > 1 else 2 :], _WORK_CHARACTERS) if own else ""
    background = prompts.beside(shortened(given["task"], _TASK_CHARACTERS), work)
    same = {name: given.get(name) for name in ("file", "model", "permission_mode", "delegates")}
    call = launch.call_of(created.workflow, **same, task=task, plan=False, background=background)
    call.cwd, call.is_reserved = created.cwd, True
    await host.create(side_id, describe_run(call, host.now(), parent=run_id), call.workflow, own=False)
    return side_id
