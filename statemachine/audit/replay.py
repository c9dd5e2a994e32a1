"""Running today's code against what a run recorded. No effect is performed, and nothing is written."""

import dataclasses
import os
from typing import Any, Literal

from msgspec.structs import replace

from jalon.journal.format.entries import RunCreated
from jalon.journal.queries import served
from jalon.journal.rows import RunRow
from jalon.statemachine.core.engine import loading
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import AnyWorkflow, source_digest
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run
from jalon.statemachine.core.engine.relocation import Relocation
from jalon.statemachine.core.engine.replayer import find_divergence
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


async def replay(host: Host, run_id: str, *, as_resume: bool) -> Replayed:
    recent, whole = await host.read(
        lambda reader: (reader.recent(row := require_run(reader, run_id)), None if as_resume else reader.snapshot(row))
    )
    history = fold_snapshot(recent)
    workflow = await _workflow_to_replay(host, recent.row, history.created)
    divergence = refusal = None
    if not history.is_final:
        refusal = _lift(history, workflow)
        divergence = await find_divergence(host, run_id, history, workflow, "verify")
    obstacle = refusal or divergence
    if whole:
        found = await find_divergence(host, run_id, fold_snapshot(whole), workflow, "audit")
        divergence = found or divergence
    return Replayed(run_id, recent.row.seq, divergence, None if history.is_final else not obstacle, obstacle)


async def _workflow_to_replay(host: Host, row: RunRow, created: RunCreated) -> AnyWorkflow:
    """A replay needs no resources, so it takes a served run's code from an import, this folder or the served one."""
    if not row.served or host.can_run(row):
        return host.workflow_of(row, created)
    if created.target.needs:
        return loading.load_workflow(replace(created.target, needs=None))
    if workflow := loading.imported(row.served, row.version):
        return workflow
    code = await host.read(lambda reader: served.find(reader, row.workflow, row.version))
    if code is None or (row.version and code.version != row.version):
        raise InvalidInput(
            f"Nothing has served the code of run {row.id} yet. Replay it from a program that imports it."
        )
    # Before a deploy, the code to check is the new folder's.
    here = Relocation(code.target.root, os.getcwd()).target(code.target)
    return loading.load_version(here if os.path.isfile(here.file) else code.target, row.workflow, row.version)


def _lift(history: History, workflow: AnyWorkflow) -> str | None:
    """Reopen a failed run's history as a resume would, or say why a resume would refuse."""
    if history.root.has_outcome:
        try:
            for lifted in lift_failures(history.root, source_changed=history.has_other_source(source_digest(workflow))):
                history.apply(lifted)
        except Refused as refusal:
            return str(refusal)
    return None
