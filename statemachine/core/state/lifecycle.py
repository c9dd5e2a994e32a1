"""The one table of legal transitions, for a run and for every machine in it."""

import functools
from typing import TYPE_CHECKING, Any, Final, cast, get_args

from jalon.journal.format.entries import State

if TYPE_CHECKING:
    from transitions import Machine

TRANSITIONS: Final[list[Any]] = [
    {"trigger": "start", "source": "pending", "dest": "running"},
    {"trigger": "wait", "source": "running", "dest": "waiting"},
    {"trigger": "wake", "source": "waiting", "dest": "running"},
    {"trigger": "finish", "source": "running", "dest": "done"},
    # An outcome: a replay raises it again, until a resume lifts it.
    {"trigger": "fail", "source": "running", "dest": "error"},
    # No outcome: the machine's code is entered again when the run goes on.
    {"trigger": "halt", "source": ["pending", "running", "waiting", "error"], "dest": "error"},
    {"trigger": "cancel", "source": ["pending", "running", "waiting", "error"], "dest": "error"},
    {"trigger": "resume", "source": "error", "dest": "running"},
]


@functools.cache
def table() -> "Machine":
    """Shared by all runs, since a Machine for each would cost more than a step does."""
    from transitions import Machine

    states = list(get_args(State))
    return Machine(None, states, "pending", TRANSITIONS, auto_transitions=False)


@functools.cache
def next_state(state: State, trigger: str) -> State | None:
    """None if the table forbids it."""
    found = table().get_transitions(trigger, state)
    return cast(State, found[0].dest) if found else None


@functools.cache
def trigger_to_run(state: State) -> str:
    return next(name for name in table().get_triggers(state) if next_state(state, name) == "running")
