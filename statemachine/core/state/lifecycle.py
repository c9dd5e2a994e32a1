"""The one table of legal transitions, for a run and for every machine in it."""

from typing import Any, Final

from jalon.journal.format.entries import State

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
_DESTINATIONS: Final[dict[tuple[str, str], State]] = {
    (source, row["trigger"]): row["dest"]
    for row in TRANSITIONS
    for source in ([row["source"]] if isinstance(row["source"], str) else row["source"])
}
_TRIGGERS_TO_RUN: Final = {source: trigger for (source, trigger), dest in _DESTINATIONS.items() if dest == "running"}


def next_state(state: State, trigger: str) -> State | None:
    """None if the table forbids it."""
    return _DESTINATIONS.get((state, trigger))


def trigger_to_run(state: State) -> str:
    return _TRIGGERS_TO_RUN[state]
