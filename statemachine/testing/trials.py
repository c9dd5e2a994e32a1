"""One run of a workflow from its start to its end, through the crashes planned for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jalon.journal.format import entries as e
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.testing.points import MAIN_RUN, Point
from jalon.statemachine.testing.simulation import CrashableEngine, Environment

# A run's id, a machine's path, and a position there.
Place = tuple[str, str, int]


@dataclasses.dataclass
class Trial:
    """`points` are those of its last process, which did not die. `in_flight` had no outcome at some crash."""

    runs: dict[str, Run[Any]] = dataclasses.field(default_factory=dict)
    crashes: int = 0
    points: list[Point] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)
    in_flight: set[Place] = dataclasses.field(default_factory=set)
    failed: set[Place] = dataclasses.field(default_factory=set)
    decisions: dict[Place, object] = dataclasses.field(default_factory=dict)
    was_cancelled: bool = False

    @property
    def run(self) -> Run[Any]:
        return self.runs[MAIN_RUN]

    @property
    def is_in_doubt(self) -> bool:
        return any(request.kind == "doubt" for request in self.run.requests)

    def note_crash(self, environment: Environment) -> None:
        self.crashes += 1
        self.in_flight |= _open_intents(environment)

    async def read_runs(self, engine: CrashableEngine) -> None:
        self.runs = {run.id: await engine.inspect(run.id) for run in await engine.runs(all=True)}

    def read_decisions(self, environment: Environment) -> None:
        orders: dict[Place, list[tuple[int, bool]]] = {}
        for place, entry in _placed_entries(environment):
            if isinstance(entry, e.GroupDecided):
                self.decisions[place] = entry.branch
            elif isinstance(entry, e.KeyedCallEnded):
                # Embedded code may rightly depend on the order in which its calls end.
                self.decisions[place] = order = orders.setdefault(place, [])
                order.append((entry.branch, entry.is_cancelled))
            elif isinstance(entry, e.AttemptFailed):
                self.failed.add(place)

    def may_differ_from(self, clean: "Trial") -> bool:
        """Whether the crash rightly changed the course of things, so that no one result is due."""
        has_other_winner = any(clean.decisions.get(place, won) != won for place, won in self.decisions.items())
        # The crash took the place of a failure: the error is lost, and the next attempt may fare otherwise.
        has_lost_error = bool(self.in_flight & clean.failed)
        return has_other_winner or has_lost_error or self.was_cancelled


async def run_trial(environment: Environment, call: Call[Any], limits: Limits | None, plan: Sequence[str]) -> Trial:
    """Each process dies at the next point of `plan`, until one sees the run to its end."""
    trial = Trial(faults=environment.witness.faults)

    def is_fatal(point: Point) -> bool:
        trial.points.append(point)
        return trial.crashes < len(plan) and plan[trial.crashes] in point.names

    while True:
        trial.points = []
        async with environment.process(is_fatal) as engine:
            if environment.reader.run(MAIN_RUN) is None:
                await engine.run(call, id=MAIN_RUN, limits=limits)
            await engine.advance()
            await trial.read_runs(engine)
        if not engine.switch.is_dead:
            trial.read_decisions(environment)
            return trial
        trial.note_crash(environment)


def _placed_entries(environment: Environment) -> list[tuple[Place, e.Placed]]:
    return [
        ((row.id, entry.path, entry.position), entry)
        for row in environment.reader.runs(include_ended=True)
        for entry in environment.reader.entries(row.id)
        if isinstance(entry, e.Placed)
    ]


def _open_intents(environment: Environment) -> set[Place]:
    last = {
        place: entry
        for place, entry in _placed_entries(environment)
        if not isinstance(entry, e.MessageLogged | e.StepSaved)
    }
    return {place for place, entry in last.items() if isinstance(entry, e.StepStarted)}
