"""What a pass does about one row: start its run, take it up again, replace it, or leave it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from jalon.journal.errors import KeyNeeded, OwnershipLost
from jalon.journal.format.entries import BY_BATCH, FINAL_REASONS, BatchRow
from jalon.journal.search import cause_of
from jalon.statemachine.batches.jobs import call_for
from jalon.statemachine.batches.offers import Offers
from jalon.statemachine.batches.plan import MOST_LISTED, Item
from jalon.statemachine.batches.roster import Entrant, Roster
from jalon.statemachine.batches.spec import PassSpec
from jalon.statemachine.core import runs
from jalon.statemachine.core.frontend import (
    History,
    InvalidInput,
    Refused,
    current,
    current_run_id,
    is_lost,
    is_run_ending,
    log,
    records,
    run_history,
)


class GoAhead(NamedTuple):
    """A person asked at `at` to go on. What failed or was stopped since is left, so a worker lifts nothing."""

    at: int
    retries: bool


class Rows:
    def __init__(self, spec: PassSpec, roster: Roster, free_slot: Callable[[str], None]) -> None:
        self._free_slot = free_slot
        self._pass_id = current_run_id()
        self._pass = run_history().created
        self._host = runs.current_host()
        self.offers = Offers(spec)
        self._spec = spec
        self.workflow = self._host.load(spec.job.target)
        self._roster = roster
        self._told: set[str] = set()

    def purpose(self, entrant: Entrant, go_ahead: GoAhead) -> runs.Purpose | None:
        """Why the row needs a turn in this sweep, other than that it has news."""
        # Nothing says any more what effects a pruned row had.
        is_replaceable = self._spec.rerun_changed or not (entrant.state == "done" or entrant.is_pruned)
        is_new = not entrant.exists or (entrant.is_outdated and is_replaceable)
        is_held = entrant.state == "error" and not entrant.is_pruned and entrant.reason not in FINAL_REASONS
        if is_held and entrant.changed_at <= go_ahead.at:
            if go_ahead.retries or entrant.reason == "stopped":
                return "resume"
            # A row that ran out of budget goes on if its limits are no longer the same.
            is_new |= entrant.reason == "diverged" or (entrant.reason == "budget" and bool(self._spec.limits))
        return "run" if is_new else None

    async def work_on(self, entrant: Entrant, item: Item | None, purpose: runs.Purpose, alone: bool) -> bool:
        """Return False if the row was left as it had failed."""
        roster, earlier_reason, earlier_error = self._roster, entrant.reason, entrant.error
        roster.move(entrant, "running")
        try:
            if item and entrant.is_outdated:
                if await self._retire(entrant):
                    roster.renew(entrant, item)
                elif earlier_reason not in (None, "stopped", "interrupted"):
                    # A retry would act on the data that has just been corrected.
                    roster.move(entrant, "error", earlier_reason, earlier_error)
                    return False
            # A row that has failed counts only once that is committed, and no row must start past --max-failures.
            on_done = functools.partial(self._on_done, entrant) if self._spec.max_failures is None else None
            options = runs.ClaimOptions(
                purpose, alone=alone, dispatched_by=self._pass_id, gives_way=True, on_done=on_done
            )
            try:
                run = await self._run(entrant, item, options)
            except BaseException:
                # It may have been counted as done.
                roster.move(entrant, "running")
                raise
        except (runs.RunOwned, OwnershipLost):
            pass
        except (Refused, InvalidInput, KeyNeeded) as error:
            roster.move(entrant, "error", earlier_reason or "failed", str(error))
        else:
            self._note(entrant, run)
        return True

    def _on_done(self, entrant: Entrant, history: History) -> None:
        """The next row need not wait for this one's end to be committed, since its own first commit includes that."""
        self._roster.charge(entrant, runs.cost_of(history))
        self._roster.move(entrant, "done")
        self._free_slot(entrant.key)

    def _note(self, entrant: Entrant, run: runs.Run[Any]) -> None:
        self._roster.charge(entrant, run.cost)
        if run.reason == "interrupted" or (run.is_owned and run.state != "error"):
            # It is, or was, at work in another process. The next look tells what became of it.
            return
        if self.offers.is_portable:
            self.offers.row_seconds.append(run.seconds)
        self._pass_on_warnings(run)
        # A row that its pass stopped has not failed: the next pass goes on with it.
        is_put_off = run.reason == "stopped" and is_run_ending()
        is_queued = run.state == "waiting" and {wait["kind"] for wait in run.waiting_for} == {"limiter"}
        self._roster.move(entrant, "pending" if is_put_off else run.state, run.reason, run.error, is_queued=is_queued)

    def _pass_on_warnings(self, run: runs.Run[Any]) -> None:
        """What a person who follows only the pass must know."""
        for name in run.unpriced:
            current().spend_unknown(name)
        for why in filter(None, (wait.get("why") for wait in run.waiting_for)):
            if (cause := cause_of(why)) not in self._told and len(self._told) < MOST_LISTED:
                self._told.add(cause)
                log(f"warning: a row waits to try again, after: {why}")

    async def _run(self, entrant: Entrant, item: Item | None, options: runs.ClaimOptions) -> runs.Run[Any]:
        host, run_id, workflow = self._host, self._roster.run_id(entrant), self.workflow
        created = None
        if item and not entrant.exists:
            created = runs.describe_run(
                call_for(self._spec.job, workflow, item.arguments),
                host.now(),
                parent=self._pass_id,
                tags=self._spec.tags,
            )
            created.batch, created.priority, created.limits = self._spec.batch, self._spec.priority, self._spec.limits
            created.row = BatchRow(self._pass.name or "", item.line, item.key_text)
            runs.inherit_initiator(created, self._pass)
        elif self._spec.limits:
            options = replace(options, limits=self._spec.limits)
        # An offer can't carry new limits.
        if self.offers.are_worth_making and not (options.alone or options.limits):
            is_taken = await self.offers.run_elsewhere(run_id, created, options.purpose)
            created, entrant.exists = None, True
            if is_taken:
                return await host.inspect(run_id)
        if self._spec.gap_us and self.offers.is_portable:
            options = replace(options, booking=await self.offers.book_start())
        submission = host.submit(run_id, options, workflow, created=created)
        await submission.wait_until_claimed()
        entrant.exists = True
        if is_run_ending():
            self.interrupt(run_id)
        return await submission.outcome or await host.inspect(run_id)

    def interrupt(self, run_id: str) -> None:
        # The rows of a pass that this process has lost are not stopped, since its next owner goes on with them.
        if submission := self._host.submission_of(run_id):
            submission.stop(BY_BATCH) if is_run_ending() and not is_lost() else submission.drain()

    async def _retire(self, entrant: Entrant) -> bool:
        """End a changed row's earlier run, unless it has finished or had an effect, which a new run would repeat."""
        if entrant.is_pruned:
            return True
        history = runs.history_of(await self._host.inspect(run_id := self._roster.run_id(entrant)))
        if (history.root.state == "done" or _may_have_acted(history)) and not self._spec.rerun_changed:
            return False
        return history.is_final or (await runs.cancel(self._host, run_id, clean_up=True)).reason == "cancelled"


def _may_have_acted(history: History) -> bool:
    """Once a run has ended, a step that failed is taken to have had no effect. One that can't tell is in doubt."""
    operations = list(records.walk(history.root))
    effects = (it for it in operations if isinstance(it, records.StepRecord) and it.intent.effect != "none")
    return (
        any(step.status == "done" or not history.root.has_outcome for step in effects)
        or any(isinstance(it, records.MachineRecord) and it.irrevocable for it in operations)
        or bool(history.unsettled)
    )
