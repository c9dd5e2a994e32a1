"""A schedule's own workflow. It waits for its next time or an edit, and then creates a run for a worker to take.

So that its history doesn't grow for ever, it is replaced now and then by a new run, its next "generation", as with
Temporal's continue-as-new. Stored schedules rely on its name, its states and their calls.
"""

from collections.abc import Callable
from typing import Final

from msgspec.structs import replace

from jalon.common.times import SECOND
from jalon.journal.format.entries import CancelRequested, SignalSent, Target
from jalon.journal.queries import scheduled
from jalon.journal.store.store import Store
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import Expired, Machine, Refused, current, signal, step
from jalon.statemachine.core.runs import current_host, describe_run, require_run
from jalon.statemachine.schedules.job import Progress, ScheduledJob, is_over

EDIT: Final = "edit"
MAX_AT_ONCE: Final = 8
# After this many wakes a new generation starts, and `prune` can remove the old one.
TURNS_PER_GENERATION: Final = 1000
_LONGEST_RETRY_US: Final = 5 * SECOND
_COUNTS_AS_BUSY_US: Final = 60 * SECOND

schedule = Machine(
    scheduled.SCHEDULE,
    data=ScheduledJob,
    initial="waiting",
    transitions=[
        ("wake", "waiting", "waiting"),
        ("age", "waiting", "old"),
        ("wake", "old", "waiting"),
        ("hand over", "old", "replaced"),
    ],
)


def record(store: Store, job: ScheduledJob, now: int) -> bool:
    """Create the schedule's own run for the job's generation. False if that run exists already."""
    call = schedule(job)
    # In no project's folder, so that one process serves all schedules and none is lost with its folder.
    call.target, call.cwd = Target("schedule", "schedule", module="jalon.statemachine.schedules.firing"), "/"
    run_id = scheduled.schedule_id(job.key, job.generation)
    return store.create(run_id, describe_run(call, now), own=False) is not None


@schedule.state
async def waiting(job: ScheduledJob) -> tuple[str, ScheduledJob]:
    if frontend.current_run_id() != scheduled.schedule_id(job.key, job.generation):
        raise Refused("A fork of a schedule could never be paused or removed. Add another schedule instead.")
    wake_at = None if job.terms.is_paused else job.progress.look_at or job.progress.due_at
    # The deadline is what gets recorded, so the clock may be read as it is.
    seconds = None if wake_at is None else (wake_at - frontend.clock_us()) / SECOND
    try:
        job = job.edited(await signal(EDIT, timeout=seconds))
    except Expired:
        progress = await _fire(job)
        job = replace(job, progress=progress) if progress else job.edited(await signal(EDIT))
    return "age" if job.turns >= TURNS_PER_GENERATION else "wake", replace(job, turns=job.turns + 1)


@schedule.state
async def old(job: ScheduledJob) -> tuple[str, ScheduledJob]:
    return ("hand over", job) if await _hand_over(job) else ("wake", job.edited(await signal(EDIT)))


@step(effect="idempotent", retries=5, name="fire")
async def _fire(job: ScheduledJob) -> Progress | None:
    """Start the next run if it is due. None if an edit must be read first."""
    host, firing, has_unread = current_host(), current(), _unread_check()

    def fire(store: Store) -> Progress | None:
        now = host.now()
        if started := store.run(job.next_run_id):
            return job.after_starting(started.created_at)
        if pruned := store.pruned_run(job.next_run_id):
            return job.after_starting(pruned.ended_at)
        if has_unread(store):
            return None
        previous = next(iter(scheduled.latest_slots(store, job.key, 1)), None)
        due = job.coming(previous, now)
        if due is None or due > now:
            return replace(job.progress, due_at=due and job.progress.due_at, look_at=due)
        if (previous and not is_over(previous)) or _is_at_capacity(store, job, now):
            return replace(job.progress, look_at=now + min(max(SECOND, (now - due) // 4), _LONGEST_RETRY_US))
        store.create(job.next_run_id, job.creation(firing.run_id, firing.key, now), own=False)
        return job.after_starting(now)

    return await host.transact(fire)


@step(effect="idempotent", retries=5, name="hand over")
async def _hand_over(job: ScheduledJob) -> bool:
    """Create the next generation, which gets all later edits. False if an edit must be read first."""
    host, has_unread = current_host(), _unread_check()
    successor = replace(job, generation=job.generation + 1, turns=0)
    run_id = scheduled.schedule_id(job.key, successor.generation)

    def hand_over(store: Store) -> bool:
        if store.run(run_id) or store.pruned_run(run_id):
            return True
        return not has_unread(store) and record(store, successor, host.now())

    return await host.transact(hand_over)


def _is_at_capacity(store: Store, job: ScheduledJob, now: int) -> bool:
    """Whether too many scheduled runs are busy. One that no worker takes, as when its code is gone, stops counting."""
    store.db.lock_name("scheduled runs")
    busy = [row for row in scheduled.busy_slots(store) if row.is_owned or now - row.updated_at < _COUNTS_AS_BUSY_US]
    # A busy run of this same schedule is an earlier one that a person has resumed.
    return len(busy) >= MAX_AT_ONCE or any(row.id.split("_")[1] == job.key for row in busy)


def _unread_check() -> Callable[[Store], bool]:
    """A test for an unread edit or removal. It runs in the transaction that creates a run, so none follows a pause."""
    run_id, epoch, history = frontend.current_run_id(), frontend.owner_epoch(), frontend.run_history()

    def has_unread(store: Store) -> bool:
        if require_run(store, run_id).epoch != epoch:
            # Another process has taken it over, and may have read edits that this one never will.
            return True
        sent = [item.message for item in store.inbox(run_id)]
        is_posted = any(isinstance(m, CancelRequested) or (isinstance(m, SignalSent) and m.name == EDIT) for m in sent)
        return is_posted or bool(history.cancel or history.unread_signals.get(EDIT))

    return has_unread
