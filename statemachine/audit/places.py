"""The places in a run that are worth a look, and the run as it stood at any entry. Neither needs its code."""

import dataclasses
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from jalon.common.times import to_datetime
from jalon.journal.format import entries as e
from jalon.journal.rows import Snapshot
from jalon.journal.values import diff
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.records import MachineRecord, StepRecord
from jalon.statemachine.core.views.events import Event, EventFormatter
from jalon.statemachine.core.views.run import Run


@dataclasses.dataclass(frozen=True)
class Place:
    """An entry of a run. `state` is set at a machine's transition, and `obstacle` where no fork can start."""

    seq: int
    at: datetime
    path: str
    type: str
    text: str
    state: str | None
    obstacle: str | None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"at": self.at.isoformat(), "forkable": self.obstacle is None}


@dataclasses.dataclass(frozen=True)
class Moment:
    """A run as it stood at one entry. `data` has that of each declared machine, by path."""

    seq: int
    at: datetime
    run: Run[Any]
    input: Any
    data: dict[str, Any]
    steps: list[dict[str, Any]]

    def to_json(self) -> dict[str, Any]:
        shown = self.run.to_json()
        for agent in shown["agents"]:
            agent |= {"data": self.data[agent["path"]]} if agent["path"] in self.data else {}
        when = {"seq": self.seq, "at": self.at.isoformat()}
        return shown | when | {"input": self.input, "data": self.data.get(e.ROOT), "steps": self.steps}


async def read_whole(host: Host, run_id: str) -> Snapshot:
    return await host.read(lambda reader: reader.snapshot(require_run(reader, run_id)))


def check_seq(snapshot: Snapshot, seq: int) -> None:
    if type(seq) is not int or not 1 <= seq <= len(snapshot.entries):
        raise InvalidInput(
            f"Run {snapshot.row.id} has no entry {seq}: its entries go from 1 to {len(snapshot.entries)}. "
            f"List the places to look with: jalon checkpoints {snapshot.row.id}"
        )


def list_places(entries: Sequence[e.Entry], *, every_entry: bool) -> Iterator[Place]:
    formatter = EventFormatter(compact=True)
    started: dict[tuple[str, int], StepRecord] = {}
    for entry in entries:
        event, history = formatter.tell(entry), formatter.history
        if isinstance(entry, e.StepStarted):
            step = history.machines[entry.path].operations[entry.position]
            assert isinstance(step, StepRecord)
            started[entry.path, entry.position] = step
        started = {place: step for place, step in started.items() if _may_yet_end(step, history)}
        if every_entry or _is_worth_a_look(event, history):
            kind, state = str(entry.__struct_config__.tag), entry.state if isinstance(entry, e.StateEntered) else None
            obstacle = _obstacle_to_fork(history, [*started.values(), *history.unsettled.values()])
            yield Place(event.seq, event.at, event.path, kind, event.what, state, obstacle)


def _may_yet_end(step: StepRecord, history: History) -> bool:
    """A step with no effect that a crash left in an abandoned branch never gets an outcome, and needs none."""
    machine = history.machines.get(step.intent.path)
    is_left = machine is None or machine.has_outcome or (machine.failure and machine.failure.reason == "cancelled")
    return step.status == "open" and not is_left


def _obstacle_to_fork(history: History, open_steps: Sequence[StepRecord]) -> str | None:
    if history.created.pass_of:
        return "as everywhere in a pass, the work is in the runs of the batch's rows"
    if open_steps:
        return f"the step {open_steps[0].intent.name} has an open intent: it had started, and had no outcome yet"
    if history.cancel:
        return "the run had been cancelled"
    return "the run was over" if history.is_final else None


def _is_worth_a_look(event: Event, history: History) -> bool:
    match event.entry:
        case e.RunCreated() | e.RunForked() | e.StateEntered() | e.RequestOpened() | e.RequestAnswered():
            return True
        case e.Transitioned(path=e.ROOT, state="done" | "error") | e.FailureLifted(path=e.ROOT):
            return True
        case e.Transitioned(trigger="finish" | "fail"):
            # A branch around a single call says nothing that the call doesn't.
            return bool(history.machines[event.path].digest) and not _is_in_a_state(event.path, history)
        case e.StepFinished() | e.AttemptFailed() | e.SignalReceived() | e.DeadlinePassed() | e.GroupDecided():
            return not _is_in_a_state(event.path, history)
    return False


def _is_in_a_state(path: str, history: History) -> bool:
    """In a declared machine, the transitions are the places."""
    parts = path.split("/")
    return any(history.machines["/".join(parts[:size]) or e.ROOT].visit for size in range(1, len(parts) + 1))


async def moment(host: Host, run_id: str, seq: int) -> Moment:
    snapshot = await read_whole(host, run_id)
    check_seq(snapshot, seq)
    head = await host.read(lambda reader: reader.head_at(run_id, seq))
    history, at = fold(snapshot.entries[:seq], compact=True), snapshot.entries[seq - 1].at
    # As if owned: a machine that was running at that entry is shown running, not interrupted.
    run: Run[Any] = Run(run_id, history, head, is_owned=True, now=at)
    steps = [step for machine in history.machines.values() for step in _steps(machine)]
    return Moment(seq, to_datetime(at), run, JSON.load(history.created.input), data_by_path(history), steps)


def data_by_path(history: History) -> dict[str, Any]:
    """That of each declared machine."""
    machines = history.machines.values()
    return {machine.path: JSON.load(diff.rebuild(machine.changes)) for machine in machines if machine.changes}


def _steps(machine: MachineRecord) -> Iterator[dict[str, Any]]:
    for position, step in machine.operations.items():
        if isinstance(step, StepRecord):
            error = step.failure.describe() if step.failure and step.status != "done" else None
            place = {"path": machine.path, "position": position, "name": step.intent.name, "status": step.status}
            yield place | {"input": JSON.load(step.intent.input), "result": JSON.load(step.result), "error": error}
