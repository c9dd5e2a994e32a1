"""What a pass does about one row: start its run, take it up again, replace it, or leave it."""

from typing import Any, NamedTuple

from jalon.journal.entries import FINAL_REASONS
from jalon.journal.errors import KeyNeeded
from jalon.statemachine.batches.plan import Item, Plan
from jalon.statemachine.batches.roster import Entrant, Roster
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core import control
from jalon.statemachine.core.creation import describe_run
from jalon.statemachine.core.errors import InvalidInput, Refused, RunOwned
from jalon.statemachine.core.host import Host
from jalon.statemachine.core.records import StepRecord, walk
from jalon.statemachine.core.runs import Run, history_of
from jalon.statemachine.core.tenure import Purpose, Terms


class Licence(NamedTuple):
    """What a person has asked for this time. A worker that wakes a pass lifts nothing and retries nothing."""

    lifts_stops: bool = False
    retries: bool = False


class Rows:
    def __init__(self, host: Host, pass_id: str, spec: PassSpec, plan: Plan, roster: Roster) -> None:
        self._host = host
        self._pass_id = pass_id
        self._spec = spec
        self._job = plan.job
        self._roster = roster

    def purpose(self, entrant: Entrant, licence: Licence) -> Purpose | None:
        """Why the row needs a turn in this sweep, other than that it has news."""
        is_replaceable = entrant.state != "done" or self._spec.rerun_changed
        if not entrant.exists or (entrant.is_outdated and is_replaceable):
            return "run"
        if entrant.state != "error" or entrant.is_pruned or entrant.reason in FINAL_REASONS:
            return None
        if entrant.reason == "stopped":
            return "resume" if licence.lifts_stops else None
        if licence.retries:
            return "resume"
        return "run" if entrant.reason == "diverged" and licence.lifts_stops else None

    async def work_on(self, entrant: Entrant, item: Item | None, purpose: Purpose) -> None:
        roster, before = self._roster, (entrant.state, entrant.reason, entrant.error)
        roster.move(entrant, "running")
        try:
            if item and entrant.is_outdated and await self._retire(entrant):
                roster.renew(entrant, item)
            run = await self._run(entrant, item, purpose)
        except RunOwned:
            return
        except (Refused, InvalidInput, KeyNeeded) as error:
            roster.move(entrant, "error", before[1] or "failed", str(error))
        else:
            self.note(entrant, run)

    def note(self, entrant: Entrant, run: Run[Any]) -> None:
        # A row that its pass stopped has not failed: the next pass goes on with it.
        is_put_off = run.reason == "stopped" and self._is_stopping
        self._roster.move(entrant, "pending" if is_put_off else run.state, run.reason, run.error)

    @property
    def _is_stopping(self) -> bool:
        return self._host.tenures[self._pass_id].is_halted

    async def _run(self, entrant: Entrant, item: Item | None, purpose: Purpose) -> Run[Any]:
        host, run_id, workflow = self._host, self._roster.run_id(entrant), self._job.workflow
        tenure = None
        if item and not entrant.exists:
            created = describe_run(self._job.call(item.arguments), host.clock.now(), parent=self._pass_id)
            created.batch = self._spec.batch
            tenure = await host.create(run_id, created, workflow, Terms("run"))
            entrant.exists = True
        tenure = tenure or await host.take_up(run_id, Terms(purpose), workflow)
        if tenure and self._is_stopping:
            tenure.stop("its batch")
        return await (tenure.outcome if tenure else host.inspect(run_id))

    async def _retire(self, entrant: Entrant) -> bool:
        """End a changed row's earlier run, unless it is part-way through effects that a new one would repeat."""
        if entrant.is_pruned:
            return True
        history = history_of(await self._host.inspect(run_id := self._roster.run_id(entrant)))
        if history.is_final:
            return history.root.state != "done" or self._spec.rerun_changed
        has_failed = history.root.has_outcome and not history.unsettled
        has_acted = any(isinstance(step, StepRecord) and step.intent.effect != "none" for step in walk(history.root))
        if (has_acted or history.root.irrevocable) and not has_failed and not self._spec.rerun_changed:
            return False
        return (await control.cancel(self._host, run_id, clean_up=True)).reason == "cancelled"
