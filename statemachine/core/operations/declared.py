"""`jalon.Machine`: a workflow that is a table of states, each with its own code."""

import inspect
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar, cast, overload

from jalon.common.signatures import signature_of
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.checkpoints import Checkpoints
from jalon.statemachine.core.operations.limiter import LimiterOption
from jalon.statemachine.core.operations.workflow import Workflow, WorkflowCall
from jalon.statemachine.core.runtime.context import current_scope
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.state.history import History

Row = tuple[str, str | Sequence[str], str]
D = TypeVar("D")
Handler = Callable[[D], Coroutine[Any, Any, tuple[str, D]]]


class Table:
    """`rows` holds one (trigger, source, destination) for each transition, and `states` starts with the initial one."""

    def __init__(self, machine: str, initial: str, transitions: Iterable[Row]) -> None:
        # Imported here, like the lifecycle's table, to keep `import jalon` quick.
        from transitions import Machine

        self._machine = machine
        self.initial = initial
        self.rows = [row for given in transitions for row in self._read(given)]
        named = dict.fromkeys(state for _, *ends in self.rows for state in ends)
        if not isinstance(initial, str) or initial not in named:
            raise InvalidInput(
                f"The initial state {initial!r} of {machine} is in none of its transitions. "
                f"Its states are: {', '.join(named) or 'none'}."
            )
        self.states = list(dict.fromkeys([initial, *named]))
        # The library refuses a trigger named like this attribute, and no trigger's name is empty.
        self._table = Machine(None, self.states, initial, auto_transitions=False, model_attribute="")
        for trigger, source, destination in self.rows:
            if self.next_state(source, trigger):
                raise InvalidInput(f"{machine} has two transitions for {trigger!r} from {source!r}. Remove one.")
            self._table.add_transition(trigger, source, destination)
        self._triggers = {state: self._table.get_triggers(state) for state in self.states}
        self._refuse_unreachable()

    def _read(self, row: Row) -> list[tuple[str, str, str]]:
        if not isinstance(row, tuple | list) or len(row) != 3:
            raise InvalidInput(f"A transition of {self._machine} is (trigger, source, destination), not {row!r}.")
        trigger, source, destination = row
        sources = source if isinstance(source, tuple | list) and source else [source]
        for name in (trigger, *sources, destination):
            if type(name) is not str or not name.strip() or not name.isprintable():
                raise InvalidInput(f"In the transition {row!r} of {self._machine}, {name!r} must be a line of text.")
            if name in ("*", "="):
                raise InvalidInput(
                    f"In the transition {row!r} of {self._machine}, {name!r} has no special meaning. "
                    "Name the state; a source may be a list of them."
                )
        return [(trigger, cast(str, state), destination) for state in sources]

    def _refuse_unreachable(self) -> None:
        reached = [self.initial]
        for state in reached:
            reached += {to for _, source, to in self.rows if source == state and to not in reached}
        if lost := [repr(state) for state in self.states if state not in reached]:
            raise InvalidInput(
                f"Nothing leads from {self.initial!r} to {', '.join(lost)} in {self._machine}. "
                "Check the spelling, or add a transition."
            )

    def triggers(self, state: str) -> list[str]:
        """The ways out of a state. One with none is final."""
        return self._triggers[state]

    def next_state(self, state: str, trigger: str) -> str | None:
        """None if the table forbids it."""
        # To the library, no trigger means any.
        found = self._table.get_transitions(trigger, state) if trigger else None
        return cast(str, found[0].dest) if found else None


class Machine(Workflow[[D], D]):
    """A workflow written as a table of states. Each transition is a checkpoint, and a resume starts at the last one.

    Calling the machine with its data returns a `Call`, as calling a workflow does. The result is the data with which
    the machine enters a *final* state, one with no outgoing transition. `limits`, `version` and `limiter` are the same
    as for `jalon.workflow`.

    Args:
        data: The type of the data that passes from state to state.
        initial: The first state.
        transitions: Tuples of `(trigger, source, destination)`. A source may be a list of states.
    """

    def __init__(
        self,
        name: str,
        *,
        data: type[D],
        initial: str,
        transitions: Iterable[Row],
        limits: Limits | None = None,
        version: str | None = None,
        limiter: LimiterOption = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise InvalidInput(f"A machine's name is a line of text, not {name!r}.")
        self.table = Table(name, initial, transitions)
        self._handlers: dict[str, Handler[D]] = {}

        async def go(data: Any = None) -> Any:
            return await self._go(data)

        declaring = sys._getframe(1)
        # Under this name a resume finds the machine, whichever variable holds it.
        scope = "" if declaring.f_code.co_name == "<module>" else f"{declaring.f_code.co_qualname}.<locals>."
        go.__name__, go.__qualname__ = name, f"{scope}<machine {name}{f' {version}' if version else ''}>"
        go.__module__ = declaring.f_globals.get("__name__", __name__)
        go.__annotations__ = {"data": data, "return": data}
        # The default is for `recall` alone: whoever calls the machine must give the data.
        required = inspect.Parameter("data", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        cast(Any, go).__signature__ = inspect.Signature([required])
        super().__init__(go, limits=limits, version=version, limiter=limiter, namespace=declaring.f_globals)
        _ = self.signature.result

    def __repr__(self) -> str:
        return f"<machine {self.name}>"

    def __call__(self, data: D) -> WorkflowCall[D]:
        return self.call({"data": data})

    @overload
    def state(self, fn: Handler[D], /) -> Handler[D]: ...
    @overload
    def state(self, /, *, name: str) -> Callable[[Handler[D]], Handler[D]]: ...
    def state(self, fn: Handler[D] | None = None, /, *, name: str | None = None) -> Any:
        """Decorate the async function that runs in a state. Every state that isn't final needs one.

        The function takes the data, and returns a trigger and the data for the next state. The state is the one with
        the function's name, unless you write `@machine.state(name=...)`.
        """
        return (lambda fn: self._add_handler(fn, name)) if fn is None else self._add_handler(fn, name)

    def _add_handler(self, fn: Handler[D], name: str | None) -> Handler[D]:
        if not inspect.iscoroutinefunction(fn):
            what = getattr(fn, "__name__", repr(fn))
            raise InvalidInput(f"A state of {self.name} is an `async def` function, and {what} is not one.")
        state = name or fn.__name__
        if state not in self.table.states:
            raise InvalidInput(f"{self.name} has no state {state!r}. Its states are: {', '.join(self.table.states)}.")
        if not self.table.triggers(state):
            raise InvalidInput(
                f"The state {state!r} of {self.name} has no way out, so it is final and its code would never run. "
                "Add a transition from it, or remove the function."
            )
        if state in self._handlers:
            raise InvalidInput(f"The state {state!r} of {self.name} has two functions. Remove one.")
        try:
            signature_of(fn).bind(None)
        except TypeError:
            raise InvalidInput(f"The state {state!r} of {self.name} must take one argument: the data.") from None
        self._handlers[state] = fn
        return fn

    def call(self, given: dict[str, Any]) -> WorkflowCall[D]:
        # Handlers come after the table, so the first call is the first moment at which one is known to be missing.
        if missing := [s for s in self.table.states if self.table.triggers(s) and s not in self._handlers]:
            raise InvalidInput(
                f"{self.name} has no code for {', '.join(map(repr, missing))}. Every state with a way out needs "
                f"an `async def` of its name, decorated with the machine's `.state`."
            )
        return super().call(given)

    def recall(self, history: History) -> WorkflowCall[D]:
        if not history.root.changes:
            return super().recall(history)
        # The input belongs to a state already left, and need no longer fit.
        (call := self.call({})).prepare()
        return call

    async def _go(self, given: D) -> D:
        checkpoints = Checkpoints(current_scope(), self.signature.result)
        state, data = checkpoints.begin(self.table.initial, given)
        if state not in self.table.states:
            raise checkpoints.diverge("no longer has that state")
        while self.table.triggers(state):
            trigger, carried = self._read(state, await self._handlers[state](data))
            destination = self.table.next_state(state, trigger)
            if destination is None:
                raise InvalidInput(
                    f"The state {state!r} of {self.name} returned the trigger {trigger!r}, which is not a way out "
                    f"of it. Return one of: {', '.join(self.table.triggers(state))}."
                )
            state, data = destination, await checkpoints.move(trigger, destination, carried)
        return cast(D, data)

    def _read(self, state: str, returned: object) -> tuple[str, object]:
        if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[0], str):
            return returned[0], returned[1]
        raise InvalidInput(
            f"The state {state!r} of {self.name} returned {returned!r:.80}. "
            f"Return a trigger and the data, as in: return {self.table.triggers(state)[0]!r}, data"
        )
