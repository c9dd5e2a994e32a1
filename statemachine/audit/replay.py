"""Running today's code against what a run recorded. No effect is performed, and nothing is written."""

import dataclasses
from typing import Any, Literal

from msgspec.structs import replace

from jalon.journal.format.entries import RunCreated
from jalon.journal.rows import RunRow
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import AnyWorkflow, source_digest
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run
from jalon.statemachine.core.engine.replayer import find_divergence
from jalon.statemachine.core.engine.served import Served, is_servable
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.state.decisions import lift_failures
from jalon.statemachine.core.state.history import History


@dataclasses.dataclass(frozen=True)
class Replayed:
    """`divergence` gives both sides of the first difference found, up to the entry `seq`.

    A resume skips finished children and the states that a machine has left, so a run may have diverged and
    still be `resumable`. That is None for a run that is over; when it is false, `obstacle` says why.
    """

    id: str
    seq: int
    divergence: str | None
    resumable: bool | None
    obstacle: str | None

    @property
    def verdict(self) -> Literal["identical", "diverged"]:
        return "diverged" if self.divergence else "identical"

    def to_json(self) -> dict[str, Any]:
        return {"id": self.id, "verdict": self.verdict} | dataclasses.asdict(self)


async def replay(host: Host, run_id: str, *, as_resume: bool, given: Served) -> Replayed:
    recent, whole = await host.read(
        lambda reader: (reader.recent(row := require_run(reader, run_id)), None if as_resume else reader.snapshot(row))
    )
    history = fold_snapshot(recent)
    workflow = _workflow_to_replay(host, recent.row, history.created, given)
    divergence = refusal = None
    if not history.is_final:
        refusal = _lift(history, workflow)
        divergence = await find_divergence(host, run_id, history, workflow, "verify")
    obstacle = refusal or divergence
    if whole:
        found = await find_divergence(host, run_id, fold_snapshot(whole), workflow, "audit")
        divergence = found or divergence
    return Replayed(run_id, recent.row.seq, divergence, None if history.is_final else not obstacle, obstacle)


def _workflow_to_replay(host: Host, row: RunRow, created: RunCreated, given: Served) -> AnyWorkflow:
    """Prefer what an engine that served `given` would run. A replay needs no resources, so any process can make it."""
    if is_servable(created) and (workflow := given.find(row.workflow, row.version)):
        return workflow
    if created.target.needs and row.served:
        return loading.load_workflow(replace(created.target, needs=None))
    if not row.served or (host.can_run(row) and not given):
        return host.workflow_of(row, created)
    if not given:
        if workflow := loading.imported(row.served, row.version):
            return workflow
        # The code that was last served may be an older release's, so it would say nothing of a deploy.
        raise InvalidInput(f"Run {row.id} is served, so name its code: --serve MODULE, or serve=[...] from Python.")
    what = f"{row.served} version {row.version}" if row.version else row.served
    raise InvalidInput(
        f"That code has no workflow {what}, so run {row.id} would wait for ever. Keep it, or cancel the run."
    )


def _lift(history: History, workflow: AnyWorkflow) -> str | None:
    """Reopen a failed run's history as a resume would, or say why a resume would refuse."""
    if history.root.has_outcome:
        try:
            for lifted in lift_failures(history.root, source_changed=history.has_other_source(source_digest(workflow))):
                history.apply(lifted)
        except Refused as refusal:
            return str(refusal)
    return None
