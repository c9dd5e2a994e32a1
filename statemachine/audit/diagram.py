"""Mermaid diagrams: of a machine's table, and of the way that any run took."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, NamedTuple

from jalon.journal.format.entries import ValueRecorded
from jalon.statemachine.audit.places import read_whole
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.declared import Machine, Table
from jalon.statemachine.core.state import records
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.views.run import label_of

_MAX_LABEL_CHARACTERS: Final = 80
# Mermaid reads these as its own, at the start of a name too.
_RESERVED: Final = re.compile(r"(?i)state|note|class|style|click|href|default|direction|scale|hide|acc|root|end|as$|_")
_STEP_STATUS: Final = {"open": "no outcome yet", "ready": "to be tried", "lifted": "to be tried", "failed": "failed"}


async def draw(host: Host, subject: str | Machine[Any]) -> str:
    if isinstance(subject, Machine):
        return of_table(subject.table)
    if not isinstance(subject, str):
        raise InvalidInput(f"A diagram is of a jalon.Machine or of a run's id, not of {subject!r}.")
    return of_run(fold((await read_whole(host, subject)).entries))


def _text(text: str) -> str:
    """With entity codes for all that could be syntax or markup, `direction LR` included."""
    cut = text if len(text) <= _MAX_LABEL_CHARACTERS else f"{text[:_MAX_LABEL_CHARACTERS]}…"
    return re.sub(r"(?i)[^\w ,.]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) ", lambda found: f"#{ord(found[0])};", cut)


def _state_diagram(
    states: Sequence[str], moves: Iterable[tuple[str, str, str]], final: Sequence[str], current: str | None = None
) -> str:
    """`moves` are (label, source, destination), and the first state is the initial one."""
    ids = {
        state: state if state.isascii() and state.isidentifier() and not _RESERVED.match(state) else f"_{number}"
        for number, state in enumerate(states)
    }
    lines = [f'state "{_text(state)}" as {ids[state]}' for state in states if ids[state] != state]
    lines.append(f"[*] --> {ids[states[0]]}")
    lines += [f"{ids[source]} --> {ids[destination]}: {_text(label)}" for label, source, destination in moves]
    lines += [f"{ids[state]} --> [*]" for state in final]
    if current is not None:
        lines += ["classDef current font-weight:bold,stroke-width:3px", f"class {ids[current]} current"]
    return "\n    ".join(["stateDiagram-v2", *lines])


def of_table(table: Table) -> str:
    return _state_diagram(table.states, table.rows, [state for state in table.states if not table.triggers(state)])


def _times(label: str, count: int) -> str:
    return f"{label} x{count}" if count > 1 else label


def _way_taken(machine: records.MachineRecord) -> tuple[list[str], list[tuple[str, str, str]]]:
    visits = [operation for operation in machine.operations.values() if isinstance(operation, records.StateRecord)]
    moves = Counter((to.trigger, left.state, to.state) for left, to in itertools.pairwise(visits))
    states = list(dict.fromkeys(visit.state for visit in visits))
    return states, [(_times(trigger, count), source, to) for (trigger, source, to), count in moves.items()]


def of_run(history: History) -> str:
    """Of a machine, the transitions taken; of any other run, its operations. The history must be whole."""
    root = history.root
    if root.visit:
        is_done = root.state == "done"
        return _state_diagram(*_way_taken(root), [root.visit.state] * is_done, None if is_done else root.visit.state)
    chart = _Flowchart()
    chart.draw(_shape_of_machine(root))
    return "\n    ".join(["flowchart TD", *chart.lines])


class _Shape(NamedTuple):
    """What is drawn of an operation. Equal shapes side by side, or one after another, are drawn once."""

    label: str
    in_order: tuple["_Shape", ...] = ()
    side_by_side: tuple["_Shape", ...] = ()
    # (label, source, destination), by index in `side_by_side`.
    moves: tuple[tuple[str, int, int], ...] = ()

    def repeated(self, count: int) -> "_Shape":
        return self._replace(label=_times(self.label, count))


def _shape_of_machine(machine: records.MachineRecord) -> _Shape:
    label = f"{machine.name}, {label_of(machine.state, machine.failure.reason if machine.failure else None)}"
    if machine.visit:
        states, moves = _way_taken(machine)
        edges = tuple((trigger, states.index(source), states.index(to)) for trigger, source, to in moves)
        return _Shape(f"{label} in {machine.visit.state}", side_by_side=tuple(map(_Shape, states)), moves=edges)
    shapes = [shape for operation in machine.operations.values() if (shape := _shape_of(operation))]
    # A branch around a single call says nothing that the call doesn't.
    if not machine.digest and len(shapes) == 1 and machine.state == "done":
        return shapes[0]
    return _Shape(label, tuple(_without_repeats(shapes)))


def _without_repeats(shapes: list[_Shape], longest: int = 8) -> Iterator[_Shape]:
    """A loop's turns are drawn once, with their count: Mermaid refuses more than 500 edges."""
    at = 0
    while at < len(shapes):
        turn, count = shapes[at : at + 1], 1
        for size in range(1, longest + 1):
            if shapes[at : at + size] == shapes[at + size : at + 2 * size]:
                turn = shapes[at : at + size]
                break
        while shapes[at + count * len(turn) : at + (count + 1) * len(turn)] == turn:
            count += 1
        yield (turn[0] if len(turn) == 1 else _Shape("loop", tuple(turn))).repeated(count)
        at += count * len(turn)


def _shape_of(operation: records.Operation) -> _Shape | None:
    match operation:
        case records.StepRecord(intent=intent, status=status):
            return _Shape(intent.name if status == "done" else f"{intent.name}, {_STEP_STATUS[status]}")
        case records.RequestRecord(opened=opened, answer=answer, closed=closed):
            return _Shape(f"{opened.kind}, {answer.verdict if answer else closed.how if closed else 'open'}")
        case records.SignalRecord(awaited=awaited, number=number, expired=expired):
            how = "expired" if expired else "awaited" if number is None else "received"
            return _Shape(f"signal {awaited.name}, {how}")
        case records.TimerRecord():
            return _Shape("sleep")
        case records.MachineRecord():
            return _shape_of_machine(operation)
        case records.GroupRecord(opened=opened, branches=branches):
            alike = Counter(_shape_of_machine(branch) for branch in branches.values())
            label = (
                f"{opened.size or len(branches)} calls"
                if opened.kind in records.INLINE_GROUPS
                else f"{opened.kind} of {opened.size}"
            )
            return _Shape(label, side_by_side=tuple(s.repeated(n) for s, n in alike.items()))
    assert isinstance(operation, ValueRecorded | records.StateRecord)
    return None


class _Flowchart:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def draw(self, shape: _Shape, indent: str = "") -> str:
        """Add a shape's lines, and give its id."""
        node, inside = f"n{next(self._numbers)}", f"{indent}    "
        if not (shape.in_order or shape.side_by_side):
            self.lines.append(f'{indent}{node}["{_text(shape.label)}"]')
            return node
        self.lines.append(f'{indent}subgraph {node}["{_text(shape.label)}"]')
        in_order = [self.draw(part, inside) for part in shape.in_order]
        beside = [self.draw(part, inside) for part in shape.side_by_side]
        self.lines += [f"{inside}{first} --> {then}" for first, then in itertools.pairwise(in_order)]
        self.lines += [f'{inside}{beside[one]} -->|"{_text(label)}"| {beside[to]}' for label, one, to in shape.moves]
        self.lines.append(f"{indent}end")
        return node
