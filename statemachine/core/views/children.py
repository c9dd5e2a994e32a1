"""The machines of a run, as its users see them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jalon.common.times import SECOND
from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state import records
from jalon.statemachine.core.state.history import History


@dataclasses.dataclass(frozen=True)
class Child:
    """A child workflow, an agent, or a branch of a group. `tokens` leaves out those of its own children."""

    path: str
    parent: str
    name: str
    state: e.State
    reason: e.Reason | None = None
    seconds: float = 0
    tokens: int = 0
    error: str | None = None
    # The state that it is in, if it is a declared machine.
    machine_state: str | None = None
    about: dict[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        shown = {"path": self.path, "name": self.name, "state": self.state, **self.about}
        shown |= {"machineState": self.machine_state} if self.machine_state else {}
        return {**shown, "tokens": self.tokens} if self.tokens else shown


def shown_state(state: e.State, reason: e.Reason | None, is_owned: bool) -> tuple[e.State, e.Reason | None]:
    return ("error", "interrupted") if state == "running" and not is_owned else (state, reason)


def own_operations(machine: records.MachineRecord) -> Iterator[records.Operation]:
    """A machine's operations, with those of its inline branches in place of their groups."""
    for operation in machine.operations.values():
        if isinstance(operation, records.GroupRecord) and operation.opened.kind in records.INLINE_GROUPS:
            for branch in operation.branches.values():
                yield from own_operations(branch) if operation.is_inline(branch) else [branch]
        else:
            yield operation


def list_children(history: History, *, is_owned: bool, now: int | None) -> list[Child]:
    """The root, then all that is under it, parents first. `now` is None once the run's clocks have stopped."""

    def subtree(machine: records.MachineRecord, parent: str) -> list[Child]:
        below: list[Child] = []
        expected: list[str] = []
        tokens, about = machine.spent.get("max_tokens", 0), {}
        for operation in own_operations(machine):
            match operation:
                case records.StepRecord():
                    tokens += operation.tokens
                case records.MachineRecord():
                    below += subtree(operation, machine.path)
                case records.GroupRecord():
                    below += branches(operation, machine.path)
                case e.ValueRecorded() if operation.name == records.EXPECTED:
                    expected += JSON.load(operation.value)
                case e.ValueRecorded() if operation.name == records.ABOUT:
                    about = JSON.load(operation.value)
        started = {child.name for child in below}
        # A checkpoint keeps only the number of the agents that ran before it, so any of those may have.
        kept = (history.machines.get(child.path) for child in below)
        if expected and any(each and each.spent.get("max_agent_invocations") for each in kept):
            expected = []
        for number, name in enumerate(expected):
            if name not in started:
                below.append(Child(f"{machine.path.rstrip('/')}/?{number}", machine.path, name, "pending"))
        return [describe(machine, parent, tokens, about), *below]

    def branches(group: records.GroupRecord, parent: str) -> Iterator[Child]:
        opened = group.opened
        for index in range(opened.size):
            if branch := group.branches.get(index):
                yield from subtree(branch, parent)
            else:
                path = records.child_path(opened.path, opened.position, index)
                yield Child(path, parent, opened.names[index % len(opened.names)], "pending")

    def describe(machine: records.MachineRecord, parent: str, tokens: int, about: dict[str, str]) -> Child:
        failure = machine.failure
        state, reason = shown_state(machine.state, failure.reason if failure else None, is_owned)
        end = machine.changed_at
        if state in ("running", "waiting") and now is not None:
            end = now
        elif state != machine.state:
            end = history.worked_at
        seconds = max(end - machine.started_at, 0) / SECOND
        error = failure.describe() if failure else None
        at = machine.visit.state if machine.visit else None
        # An agent notes a new model only with that model's first reply.
        changed = history.model_change.model if history.model_change and state != "done" else None
        if changed and changed not in about.get("model", changed):
            about = about | {"model": changed}
        return Child(machine.path, parent, machine.name, state, reason, seconds, tokens, error, at, about)

    return subtree(history.root, "")
