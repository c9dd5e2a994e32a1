"""The pure part of a routine: its branches, loops and bindings, and the count of its statements."""

from collections.abc import Iterator
from typing import Any, Final

from jalon.specs.language import compiled as c
from jalon.specs.language.evaluate import evaluate
from jalon.specs.language.expressions import Expression
from jalon.statemachine.core.frontend import count_statements, next_position
from jalon.statemachine.strategies.faults import Lasting, fault

MAX_UNRECORDED: Final = 1_000_000
_CHARGE_EVERY: Final = 4096


class Meter:
    """One machine's statements and loop turns."""

    def __init__(self) -> None:
        self.total = 0
        self._position = next_position()
        self._unrecorded = 0

    def tick(self) -> None:
        self.total += 1
        self.weigh(1)
        if not self.total % _CHARGE_EVERY:
            self.charge()

    def weigh(self, weight: int) -> None:
        if self._position != (position := next_position()):
            self._position, self._unrecorded = position, 0
        self._unrecorded += weight
        if self._unrecorded > MAX_UNRECORDED:
            message = f"{MAX_UNRECORDED:,} statements ran with no call or wait between them. Is there an endless loop?"
            raise fault("LoopLimitExceeded", message, Lasting)

    def charge(self) -> None:
        """Before anything that outlasts the machine's memory. Until then, a statement too many changes nothing."""
        count_statements(self.total)


class Flow:
    """One call of a routine. Names are never shadowed, so one dict serves all its blocks."""

    def __init__(self, program: c.Program, names: dict[str, Any], meter: Meter, line: int) -> None:
        self.names = dict(names)
        self.line = line
        self._program = program
        self._meter = meter

    def value(self, expression: Expression) -> Any:
        return evaluate(self._program, expression, self.names, self._meter.tick)

    def values(self, expressions: dict[str, Expression]) -> dict[str, Any]:
        return {name: self.value(expression) for name, expression in expressions.items()}

    def walk(self, block: c.Block) -> Iterator[c.Statement]:
        """Each statement as it is reached. Being a generator, it leaves no frame under a call, however deep."""
        for statement in block:
            self.line = statement.line
            self._meter.tick()
            yield statement
            match statement:
                case c.Bind():
                    self.names[statement.name] = self.value(statement.value)
                case c.If():
                    yield from self.walk(self._branch_of(statement))
                case c.Match():
                    yield from self.walk(statement.cases[self.value(statement.subject)])
                case c.For():
                    for item in self.value(statement.items):
                        self.names[statement.each] = item
                        self._meter.tick()
                        yield from self.walk(statement.body)
                case c.While():
                    while self.value(statement.condition):
                        self._meter.tick()
                        yield from self.walk(statement.body)
                        self.line = statement.line

    def _branch_of(self, statement: c.If) -> c.Block:
        for branch in statement.branches:
            value = self.value(branch.condition)
            if branch.unwraps and value["present"]:
                self.names[branch.unwraps] = value["value"]
                return branch.body
            if not branch.unwraps and value:
                return branch.body
        return statement.otherwise
