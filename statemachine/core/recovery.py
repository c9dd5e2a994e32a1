"""What a resume may retry: the failures that ended the run, unless the run has compensated for them."""

from jalon.journal.entries import FailureLifted
from jalon.statemachine.core.errors import Refused
from jalon.statemachine.core.records import GroupRecord, MachineRecord, Operation, StepRecord, walk


def lift_failures(machine: MachineRecord, *, source_changed: bool) -> list[FailureLifted]:
    """The entries that reopen a failed machine and, down its chain of causes, all that made it fail."""
    cause = machine.cause
    # A handler that raised something else and has been edited since: the handler is what gets another try.
    if cause is None or (cause.handled and source_changed):
        return [FailureLifted(machine.path)]
    operation = machine.operations[cause.position]
    children = _failed_children(operation, cause.branch)
    if not children and not isinstance(operation, StepRecord):
        return [FailureLifted(machine.path)]
    _refuse_if_compensated(machine, cause.position)
    lifted = [FailureLifted(machine.path, cause.position)]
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
    # With no decision the group collected its failures, and the workflow handled all but the one it raised.
    if operation.decided is None or operation.opened.kind == "race":
        return [operation.branches[branch]]
    return [child for child in operation.branches.values() if _may_retry(child)]


def _refuse_if_compensated(machine: MachineRecord, position: int) -> None:
    for later in (operation for at, operation in machine.operations.items() if at > position):
        for step in walk(later):
            deed = step.irrevocable if isinstance(step, MachineRecord) else ""
            if isinstance(step, StepRecord) and step.intent.effect != "none":
                deed = f"The step {step.intent.name} ran"
            if deed:
                failure = machine.failure.describe() if machine.failure else ""
                raise Refused(
                    f"{deed} after the failure, in {machine.name}, and may have "
                    "undone what a retry would rely on. So the run is left as it is: start a new one. "
                    f"The failure was: {failure}"
                )
