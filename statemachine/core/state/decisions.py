"""Decides which entries to record when a run stops, fails, is cancelled or is resumed. It reads only the history."""

from collections.abc import Iterator, Mapping
from typing import Final, Literal

from msgspec import Raw
from msgspec.structs import replace

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.lifecycle import next_state, trigger_to_run
from jalon.statemachine.core.state.records import GroupRecord, MachineRecord, Operation, RequestRecord, StepRecord, walk

# Why a run is claimed. `resume` lifts stops and failures. `run` lifts nothing, and `recover` also sets a crashing
# run aside.
Purpose = Literal["run", "resume", "recover"]

INTERRUPTED: Final = e.Failure("interrupted", "Its process ended while it was running.")
MAX_LONE_DEATHS: Final = 3
_CRASHING: Final = e.Failure(
    "crashing",
    f"Its process died {MAX_LONE_DEATHS} times while running it alone, with no progress",
    note="Find what kills it, then resume it by its id",
)
_LEFT_BEHIND: Final = e.Failure("cancelled", "")


def move(
    machine: MachineRecord,
    trigger: str,
    failure: e.Failure | None = None,
    *,
    result: Raw = e.NULL,
    cause: e.Cause | None = None,
    notes: Raw = e.NULL,
) -> e.Transitioned:
    state = next_state(machine.state, trigger)
    assert state, f"{machine.path} can't {trigger} from {machine.state}"
    return e.Transitioned(machine.path, trigger, state, result, failure, cause, notes)


def _machines(top: Operation, *states: e.State) -> list[MachineRecord]:
    """Children first, so that no parent ends before them."""
    found = [m for m in walk(top) if isinstance(m, MachineRecord) and m.state in states and not m.has_outcome]
    return found[::-1]


def suspend(top: Operation) -> list[e.Entry]:
    """Mark the running machines under `top` as waiting. They may all go on later."""
    return [move(machine, "wait") for machine in _machines(top, "running")]


def halt(top: Operation, failure: e.Failure, *, spare_top: bool = False) -> list[e.Entry]:
    """End the machines under `top` for now. Their requests stay open."""
    brief = e.Failure(failure.reason, "")
    entries: list[e.Entry] = [move(m, "halt", brief) for m in _machines(top, "running", "waiting") if m is not top]
    if isinstance(top, MachineRecord) and not spare_top:
        entries.append(move(top, "halt", failure))
    return entries


def _withdraw_requests(top: Operation) -> Iterator[e.Entry]:
    for operation in walk(top):
        if isinstance(operation, RequestRecord) and operation.is_open:
            yield e.RequestClosed(operation.opened.id, "withdrawn")


def withdraw(top: Operation) -> list[e.Entry]:
    """The workflow has moved past `top`. Doubts stay open: an effect is no less doubtful for that."""
    left = [m for m in _machines(top, "running", "waiting", "error") if m is not top]
    moves = (move(m, "halt", _LEFT_BEHIND) for m in left if m.failure != _LEFT_BEHIND)
    return [*_withdraw_requests(top), *moves]


def leave_behind(branch: MachineRecord) -> list[e.Entry]:
    """Like `withdraw`, for the branch itself too. It has no outcome, so a resume that lifts a failure can enter it."""
    is_left = branch.has_outcome or branch.failure == _LEFT_BEHIND
    return [*withdraw(branch), *(() if is_left else (move(branch, "halt", _LEFT_BEHIND),))]


def abandon(top: Operation, why: str) -> list[e.Entry]:
    """Like `withdraw`, but no resume enters these machines again."""
    failure = e.Failure("cancelled", why)
    unfinished = _machines(top, "pending", "running", "waiting", "error")
    return [*_withdraw_requests(top), *(move(machine, "cancel", failure) for machine in unfinished)]


def record_crash(history: History) -> list[e.Entry]:
    """Mark as interrupted the machines that a new owner finds running."""
    if history.root.state != "running":
        return []
    return [move(machine, "halt", INTERRUPTED) for machine in _machines(history.root, "running")]


def stopped(stop: e.StopRequested) -> e.Failure:
    return e.Failure("stopped", f"Stopped by {stop.by}", by=stop.by, at=stop.at)


def _warnings_on_cancel(history: History) -> Iterator[str]:
    if doubtful := [f"{step.intent.name} (key {key})" for key, step in history.unsettled.items()]:
        yield f"Check whether these took effect: {', '.join(doubtful)}."
    if history.root.has_outcome and _machines(history.root, "waiting"):
        yield "It had already failed, so its unfinished branches ran no clean-up."
    for machine in history.machines.values():
        step = None if machine.cancelled_at is None else machine.operations.get(machine.cancelled_at)
        if isinstance(step, StepRecord) and step.status == "done" and step.intent.effect != "none":
            yield f"{step.intent.name} took effect, and Cancelled was raised in place of its result."


def cancel_run(history: History, note: str = "") -> list[e.Entry]:
    """End a cancelled run, naming what its clean-up could not have known of."""
    assert history.cancel
    note = " ".join(filter(None, (note, *_warnings_on_cancel(history))))
    by, at = history.cancel.by, history.cancel.at
    return [
        *(e.RequestClosed(request.opened.id, "withdrawn") for request in history.open_requests()),
        *halt(history.root, e.Failure("cancelled", ""), spare_top=True),
        move(history.root, "cancel", e.Failure("cancelled", f"Cancelled by {by}", note=note, by=by, at=at)),
    ]


def instead_of_running(
    history: History, purpose: Purpose, limits: Mapping[str, float], is_draining: bool, now: int
) -> list[e.Entry] | None:
    """What a new owner records in place of running the code, which may be nothing. None if the code is to run."""
    root = history.root
    reason = root.failure.reason if root.failure else None
    if history.cancel and (root.has_outcome or root.state == "pending"):
        return cancel_run(history)
    if purpose == "resume" or (reason == "budget" and not limits.items() <= history.limits.items()):
        return None
    is_held = reason not in (None, "interrupted", "diverged" if purpose == "run" else None)
    if is_held and not (history.cancel and not history.stop and reason != "diverged"):
        return []
    if history.stop:
        return halt(root, stopped(history.stop))
    if purpose == "recover" and history.lone_deaths >= MAX_LONE_DEATHS:
        return halt(root, _CRASHING)
    if not is_draining:
        return None
    if reason == "interrupted":
        return make_ready(root, now)
    # Its last owner may have died in a wait. Releasing it would erase the only sign that it needs another.
    return [e.RunParked(now)] if root.state == "waiting" and history.wake_at is None else []


def make_ready(root: MachineRecord, now: int) -> list[e.Entry]:
    """Leave a run for another process to go on with. That looks among the runs that wait, not among those in error."""
    if root.state != "error":
        return [e.RunParked(now)] if root.state == "waiting" else []
    return [move(root, "resume"), move(replace(root, state="running"), "wait"), e.RunParked(now)]


def fail_at_once(root: MachineRecord, failure: e.Failure) -> list[e.Entry]:
    """Fail a run whose code can't be entered."""
    return [move(root, trigger_to_run(root.state)), move(replace(root, state="running"), "fail", failure)]


def retry_run(history: History, *, source_changed: bool) -> list[e.Entry]:
    """The entries that reopen a run if it has failed. Its status goes back to what it was before any handler's."""
    lifted = lift_failures(history.root, source_changed=source_changed) if history.root.has_outcome else []
    for entry in lifted:
        step = None if entry.position is None else history.machines[entry.path].operations[entry.position]
        if isinstance(step, StepRecord) and step.run_status != history.status:
            return [*lifted, e.StatusSet(entry.path, Raw(b"{}") if step.run_status == e.NULL else step.run_status)]
    return [*lifted]


def lift_failures(machine: MachineRecord, *, source_changed: bool) -> list[e.FailureLifted]:
    """The entries that reopen a failed machine and, down its chain of causes, all that made it fail."""
    cause = machine.cause
    # A handler that raised something else and has been edited since: the handler is what gets another try.
    if cause is None or (cause.handled and source_changed):
        return [e.FailureLifted(machine.path)]
    operation = machine.operations[cause.position]
    children = _failed_children(operation, cause.branch)
    if not children and not isinstance(operation, StepRecord):
        return [e.FailureLifted(machine.path)]
    later = [each for at, each in machine.operations.items() if at > cause.position]
    lifted = [e.FailureLifted(machine.path, cause.position)]
    if isinstance(operation, GroupRecord) and operation.opened.kind == "embed" and cause.branch is not None:
        lifted[0].branch = cause.branch
        later += list(operation.branches.values())[operation.endings[operation.ending_of(cause.branch)].calls_before :]
    _refuse_if_compensated(machine, later)
    for child in children:
        lifted += lift_failures(child, source_changed=source_changed)
    return lifted


def _may_retry(machine: MachineRecord) -> bool:
    return machine.has_outcome and machine.failure is not None and not machine.failure.stands


def _failed_children(operation: Operation, branch: int | None) -> list[MachineRecord]:
    if isinstance(operation, MachineRecord):
        return [operation] if _may_retry(operation) else []
    if not isinstance(operation, GroupRecord) or branch is None or not _may_retry(operation.branches[branch]):
        return []
    if operation.opened.kind == "embed":
        # The code handled the failures that it took before this one.
        at = operation.ending_of(branch)
        open_then = set(range(operation.endings[at].calls_before)) - {it.branch for it in operation.endings[:at]}
        return [child for index, child in operation.branches.items() if index in open_then and _may_retry(child)]
    # With no decision the group collected its failures, and the workflow handled all but the one it raised.
    if operation.decided is None or operation.opened.kind == "race":
        return [operation.branches[branch]]
    return [child for child in operation.branches.values() if _may_retry(child)]


def _refuse_if_compensated(machine: MachineRecord, later: list[Operation]) -> None:
    for operation in later:
        for step in walk(operation):
            effect = step.irrevocable if isinstance(step, MachineRecord) else ""
            if isinstance(step, StepRecord) and step.intent.effect != "none":
                effect = f"The step {step.intent.name} ran"
            if effect:
                failure = machine.failure.describe() if machine.failure else ""
                raise Refused(
                    f"{effect} after the failure, in {machine.name}, and may have "
                    "undone what a retry would rely on. So the run is left as it is: start a new one. "
                    f"The failure was: {failure}"
                )
