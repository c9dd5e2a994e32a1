"""The places where a process can die. Each is named by what happens there, so a name outlasts timing."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import SimulatedCrash

MAIN_RUN: Final = "sweep"


class Killed(SimulatedCrash):
    """Takes a step off the stack once its process is dead."""


class Point(NamedTuple):
    """A commit has one of `names` for each of its entries. `is_placed`: it is at an operation of the workflow."""

    names: tuple[str, ...]
    is_placed: bool

    @property
    def name(self) -> str:
        return self.names[-1]


class KillSwitch:
    """Whether one simulated process lives. `is_fatal` is asked at each point, from any thread."""

    def __init__(self, is_fatal: Callable[[Point], bool], on_death: Callable[[], object]) -> None:
        self.is_dead = False
        self._is_fatal = is_fatal
        self._on_death = on_death
        self._passed: Counter[str] = Counter()
        self._lock = threading.Lock()

    def survives(self, names: Sequence[str], *, is_placed: bool = True) -> bool:
        with self._lock:
            if not self.is_dead and self._is_fatal(Point(tuple(map(self._numbered, names)), is_placed)):
                self.is_dead = True
                self._on_death()
            return not self.is_dead

    def _numbered(self, name: str) -> str:
        self._passed[name] += 1
        return name if self._passed[name] == 1 else f"{name} #{self._passed[name]}"


def name_place(run_id: str, path: str, position: int | None = None, attempt: int = 1) -> str:
    place = path if position is None else f"{path}:{position}"
    return f"at {place}{f' attempt {attempt}' if attempt > 1 else ''}{'' if run_id == MAIN_RUN else f' in {run_id}'}"


def name_entry(run_id: str, entry: e.Entry) -> str:
    kind = entry.__struct_config__.tag
    match entry:
        case e.StepStarted():
            return f"the intent of {entry.name} {name_place(run_id, entry.path, entry.position, entry.attempt)}"
        case e.Placed():
            return f"{kind} {name_place(run_id, entry.path, entry.position)}"
        case e.Transitioned():
            return f"{entry.trigger} {name_place(run_id, entry.path)}"
    return f"{kind} {name_place(run_id, getattr(entry, 'path', e.ROOT))}"
