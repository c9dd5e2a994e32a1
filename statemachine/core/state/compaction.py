"""Keeps a history small: drops the states that declared machines have left, and summarizes what remains."""

from collections import defaultdict

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from jalon.journal.format import entries as e
from jalon.journal.values import diff
from jalon.statemachine.core.state.budgets import add_spending
from jalon.statemachine.core.state.records import (
    MachineRecord,
    RequestRecord,
    RunState,
    SignalRecord,
    StepRecord,
    StoredState,
    walk,
)


class _Summary(StoredState):
    """The stored form of a history. Of the requests, it lists those that no operation holds."""

    root: MachineRecord
    stray_requests: list[RequestRecord]
    unsettled: list[StepRecord]
    unread_signals: dict[str, list[int]]


_decode_summary = msgspec.json.Decoder(_Summary).decode


def drop_left_state(history: RunState, entered: e.StateEntered) -> None:
    """Drop the operations of the state that a machine has left, except unfinished ones, and keep only their totals."""
    machine = history.machines[entered.path]
    spent = defaultdict(int, machine.spent)
    for position in [at for at in machine.operations if at not in entered.lingering]:
        left = machine.operations.pop(position)
        for operation in walk(left):
            add_spending(operation, spent)
            match operation:
                case MachineRecord():
                    del history.machines[operation.path]
                    machine.irrevocable = machine.irrevocable or operation.irrevocable
                case StepRecord(intent=intent) if intent.effect != "none":
                    machine.irrevocable = machine.irrevocable or f"The step {intent.name} ran"
                case SignalRecord(number=int(), awaited=awaited):
                    machine.irrevocable = machine.irrevocable or f"The signal {awaited.name!r} was used"
    machine.spent = {limit: count for limit, count in spent.items() if limit}


def _held_requests(root: MachineRecord) -> dict[str, RequestRecord]:
    held = (operation.doubt if isinstance(operation, StepRecord) else operation for operation in walk(root))
    return {request.opened.id: request for request in held if isinstance(request, RequestRecord)}


def drop_unreachable(history: RunState) -> None:
    """Drop the requests and signals that nothing can ask for again, and merge the changes to each machine's data."""
    held = _held_requests(history.root)
    history.requests = {id: request for id, request in history.requests.items() if id in held or request.is_open}
    history.unread_signals = defaultdict(list, {name: left for name, left in history.unread_signals.items() if left})
    wanted = {number for unread in history.unread_signals.values() for number in unread}
    for operation in walk(history.root):
        if isinstance(operation, SignalRecord) and operation.number is not None:
            wanted.add(operation.number)
        elif isinstance(operation, MachineRecord) and len(operation.changes) > 1:
            operation.changes = [diff.whole(diff.rebuild(operation.changes))]
            for last in list(operation.note_changes)[-1:]:
                operation.note_changes = {last: diff.whole(bytes(operation.notes_at(last)))}
    history.signals = {number: sent for number, sent in history.signals.items() if number in wanted}


def summarize(history: RunState) -> e.HistorySummed:
    """Return an entry that, together with the run's first, replaces all the entries so far for a resume."""
    drop_unreachable(history)
    held = _held_requests(history.root)
    summary = _Summary(
        replace(history.root, input=e.NULL),
        [request for id, request in history.requests.items() if id not in held],
        list(history.unsettled.values()),
        history.unread_signals,
        **{name: getattr(history, name) for name in StoredState.__struct_fields__},
    )
    return e.HistorySummed(history.created.nonce, Raw(msgspec.json.encode(summary)))


def restore(history: RunState, summed: e.HistorySummed) -> None:
    """Bring a history that has only its first entry to where it stood at `summed`."""
    summary = _decode_summary(summed.summary)
    for name in StoredState.__struct_fields__:
        setattr(history, name, getattr(summary, name))
    root = history.root = replace(summary.root, input=history.created.input)
    history.take_replaced_input()
    history.unread_signals.update(summary.unread_signals)
    history.unsettled = {step.intent.key: step for step in summary.unsettled}
    for operation in walk(root):
        if isinstance(operation, MachineRecord):
            history.machines[operation.path] = operation
        elif isinstance(operation, StepRecord) and operation.intent.key in history.unsettled:
            history.unsettled[operation.intent.key] = operation
    requests = _held_requests(root) | {request.opened.id: request for request in summary.stray_requests}
    history.requests = {id: requests[id] for id in sorted(requests, key=lambda id: int(id[1:]))}
