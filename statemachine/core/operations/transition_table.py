"""A declared machine's table of transitions, checked as it is declared."""

from collections.abc import Iterable, Sequence
from typing import cast

from jalon.statemachine.core.errors import InvalidInput

Row = tuple[str, str | Sequence[str], str]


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
