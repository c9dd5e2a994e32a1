"""The machine that a schedule is: it waits for its time or an edit, and records a run for a worker to take.

Stored schedules rely on its name, its states and their calls.
"""

from typing import TYPE_CHECKING, Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.journal.format.entries import CancelRequested, SignalSent, Target
from jalon.journal.queries import scheduled
from jalon.statemachine.core import frontend
from jalon.statemachine.core.engine import creation
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.errors import Expired, Refused
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.core.operations.step import step
from jalon.statemachine.core.operations.waits import signal
from jalon.statemachine.core.runtime.context import current
from jalon.statemachine.core.runtime.execution import Execution
from jalon.statemachine.schedules.job import Job, Progress, is_over

if TYPE_CHECKING:
    from jalon.journal.store.store import Store

EDIT: Final = "edit"
MAX_AT_ONCE: Final = 8
# Then a new run takes the schedule over, so that `prune` can remove what this one has piled up.
TURNS_PER_GENERATION: Final = 1000
_LONGEST_RETRY_US: Final = 5 * SECOND
_PLACE_KEPT_US: Final = 60 * SECOND

schedule = Machine(
    scheduled.SCHEDULE,
    data=Job,
    initial="waiting",
    transitions=[
        ("wake", "waiting", "waiting"),
        ("age", "waiting", "old"),
        ("wake", "old", "waiting"),
        ("hand over", "old", "replaced"),
    ],
)


def record(store: "Store", job: Job, now: int) -> bool:
    """Record the run of a job's generation. False if there is one."""
    call = schedule(job)
    # In no project's folder, so that one process serves all schedules and none is lost with its folder.
    call.target, call.cwd = Target("schedule", "schedule"), "/"
    run_id = scheduled.schedule_id(job.key, job.generation)
    return store.create(run_id, creation.describe_run(call, now), own=False) is not None


@schedule.state
async def waiting(job: Job) -> tuple[str, Job]:
    run = frontend.current_scope().execution
    if run.id != scheduled.schedule_id(job.key, job.generation):
        raise Refused("A fork of a schedule could never be paused or removed. Add another schedule instead.")
    wake_at = None if job.terms.is_paused else job.progress.look_at or job.progress.due_at
    # The deadline is what gets recorded, so the clock may be read as it is.
    seconds = None if wake_at is None else (wake_at - run.clock.now()) / SECOND
    try:
        job = job.edited(await signal(EDIT, timeout=seconds))
    except Expired:
        progress = await _fire(job)
        job = replace(job, progress=progress) if progress else job.edited(await signal(EDIT))
    return "age" if job.turns >= TURNS_PER_GENERATION else "wake", replace(job, turns=job.turns + 1)


@schedule.state
async def old(job: Job) -> tuple[str, Job]:
    return ("hand over", job) if await _hand_over(job) else ("wake", job.edited(await signal(EDIT)))


@step(effect="idempotent", retries=5, name="fire")
async def _fire(job: Job) -> Progress | None:
    """Start the next run if it is due. None if an edit must be read first."""
    run, nonce = current().scope.execution, current().key

    def fire(store: "Store") -> Progress | None:
        now = run.clock.now()
        if started := store.run(job.next_run_id):
            return job.after_starting(started.created_at)
        if pruned := store.pruned_run(job.next_run_id):
            return job.after_starting(pruned.ended_at)
        if _has_news(store, run):
            return None
        previous = next(iter(scheduled.latest_slots(store, job.key, 1)), None)
        due = job.coming(previous, now)
        if due is None or due > now:
            return replace(job.progress, due_at=due and job.progress.due_at, look_at=due)
        if (previous and not is_over(previous)) or _has_no_place(store, job, now):
            return replace(job.progress, look_at=now + min(max(SECOND, (now - due) // 4), _LONGEST_RETRY_US))
        store.create(job.next_run_id, job.creation(run.id, nonce, now), own=False)
        return job.after_starting(now)

    return await run.host.journal.writer.transact(fire)


@step(effect="idempotent", retries=5, name="hand over")
async def _hand_over(job: Job) -> bool:
    """False if an edit must be read first. Later ones go to the successor."""
    run, successor = current().scope.execution, replace(job, generation=job.generation + 1, turns=0)
    run_id = scheduled.schedule_id(job.key, successor.generation)

    def hand_over(store: "Store") -> bool:
        if store.run(run_id) or store.pruned_run(run_id):
            return True
        return not _has_news(store, run) and record(store, successor, run.clock.now())

    return await run.host.journal.writer.transact(hand_over)


def _has_no_place(store: "Store", job: Job, now: int) -> bool:
    """A run that no worker can take up, as when its code is gone, must not hold a place for ever."""
    store.db.lock_name("scheduled runs")
    busy = [row for row in scheduled.busy_slots(store) if row.is_owned or now - row.updated_at < _PLACE_KEPT_US]
    # One of its own is an earlier run that a person has resumed.
    return len(busy) >= MAX_AT_ONCE or any(row.id.split("_")[1] == job.key for row in busy)


def _has_news(store: "Store", run: Execution) -> bool:
    """Asked in the transaction that would start a run: once a pause has returned, none starts."""
    if require_run(store, run.id).epoch != run.lease.epoch:
        # Another process has taken it over, and may have read edits that this one never will.
        return True
    messages = [item.message for item in store.inbox(run.id)]
    is_posted = any(isinstance(m, CancelRequested) or (isinstance(m, SignalSent) and m.name == EDIT) for m in messages)
    return is_posted or bool(run.history.cancel or run.history.unread_signals.get(EDIT))
