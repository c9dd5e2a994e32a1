"""The crash sweep: a workflow is crashed at every point, and must end each time as it does with no crash."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, Final, Generic, TypeVar

from jalon.statemachine.core.engine.creation import require_workflow
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run, history_of
from jalon.statemachine.testing.engine import require_script
from jalon.statemachine.testing.script import Player, Script, describe_waits
from jalon.statemachine.testing.simulation import Environment
from jalon.statemachine.testing.trials import Trial, run_trial

T = TypeVar("T")

_THEN: Final = ", then "
_BRIEF: Final = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 300
_BRIEF.maxlist = _BRIEF.maxdict = _BRIEF.maxtuple = 20


class SweepFailed(AssertionError):
    """A crash changed what a workflow did. `point`, given to the sweep as `only`, repeats that trial alone."""

    def __init__(self, point: str | None, problem: str) -> None:
        self.point = point
        if point is None:
            super().__init__(f"With no crash at all: {problem}")
        else:
            super().__init__(f"After a crash {point}:\n  {problem}\nRepeat this trial alone with: only={point!r}")


@dataclasses.dataclass(frozen=True)
class SweepReport(Generic[T]):
    """`run` is the clean run, and `points` names the crashes of each trial that passed.

    `uncompared` lists those among them whose crash rightly changed the result. `missed` lists the points that
    a trial did not reach, because real threads or sockets took it another way.
    """

    run: Run[T]
    points: list[str] = dataclasses.field(default_factory=list, repr=False)
    uncompared: list[str] = dataclasses.field(default_factory=list)
    missed: list[str] = dataclasses.field(default_factory=list)


async def crash_sweep(
    call: Call[T],
    *,
    script: Script | None = None,
    setup: Callable[[], Any] | None = None,
    check: Callable[[Run[T], Any], object] | None = None,
    compare: Callable[[T], object] | None = None,
    limits: Limits | None = None,
    crash_recovery: bool = True,
    only: str | None = None,
) -> SweepReport[T]:
    """Crash a workflow before and after each commit and inside each step, and again while it recovers.

    Raises `SweepFailed` unless each trial ends like the clean run, with no `once` effect repeated or lost.
    `setup()` resets the outside world before each trial, and gives the steps' resources. `check(run, resources)`
    asserts on it afterwards. Both may be async. `compare` picks the part of a result that must be the same.
    """
    for name, function in {"setup": setup, "check": check, "compare": compare}.items():
        if function is not None and not callable(function):
            raise InvalidInput(f"{name} is a function, which the sweep calls for each trial, not {function!r}.")
    player = Player(require_script(script))
    sweep = _Sweep(require_workflow(call), limits, player, setup, check, compare)
    await sweep.run_clean()
    if only is not None:
        if await sweep.crash(only.split(_THEN)) is None:
            raise InvalidInput(f"The run never comes to the point {only!r}. Sweep without `only` for today's points.")
        return sweep.report
    # All single crashes come first, so that a failure is named by its simplest case.
    recoveries = {point.name: await sweep.crash([point.name]) for point in sweep.clean.points}
    for first, recovery in recoveries.items():
        for second in _recovery_points(recovery, sweep.clean) if recovery and crash_recovery else ():
            await sweep.crash([first, second])
    return sweep.report


def _recovery_points(recovery: Trial, clean: Trial) -> Iterator[str]:
    """The points at which a recovery does what the clean run never did: claim, reconcile, doubt, try again."""
    known = {name for point in clean.points for name in point.names}
    is_recovering = True
    for point in recovery.points:
        if point.is_placed:
            is_recovering = point.name not in known
        if is_recovering:
            yield point.name


@dataclasses.dataclass
class _Sweep:
    call: Call[Any]
    limits: Limits | None
    player: Player
    setup: Callable[[], Any] | None
    check: Callable[[Run[Any], Any], object] | None
    compare: Callable[[Any], object] | None

    async def run_clean(self) -> None:
        self.clean, resources = await self._try([])
        run = self.clean.run
        self.report = SweepReport(run)
        if run.state == "waiting":
            raise InvalidInput(f"With no crash, the run is left {_describe(run)}. Answer that in script=Script(...).")
        await self._judge(None, self.clean, resources)
        if run.state != "done" and run.reason not in ("rejected", "expired") and not self.check:
            raise SweepFailed(None, f"It is {_describe(run)}\nIf that is what you mean to sweep, assert it in `check`.")
        again, resources = await self._try([])
        if self._outcome(again.run) != self._outcome(run) and not again.may_differ_from(self.clean):
            raise SweepFailed(
                None,
                f"One run is {_describe(run)}, and the next {_describe(again.run)}. Reset the outside world in "
                "`setup`, use jalon.now() and jalon.uuid(), or leave out what varies with `compare`.",
            )
        await self._judge(None, again, resources)

    async def crash(self, plan: list[str]) -> Trial | None:
        """Run and judge one trial. None if it missed a point of its plan."""
        point = _THEN.join(plan)
        try:
            trial, resources = await self._try(plan)
        except Exception as error:
            raise SweepFailed(point, f"The trial raised {error!r}") from error
        is_undecided = not trial.faults and any(request.kind == "doubt" for request in trial.run.requests)
        differs = self._outcome(trial.run) != self._outcome(self.clean.run)
        if is_undecided:
            # Nobody knows what half of a step did, and to wait for a person is then the right thing.
            self.report.uncompared.append(point)
        else:
            is_excused = differs and trial.run.state != "waiting" and trial.may_differ_from(self.clean)
            await self._judge(point, trial, resources, differs=differs and not is_excused)
            self.report.uncompared.extend([point] * is_excused)
        has_missed = trial.crashes < len(plan)
        (self.report.missed if has_missed else self.report.points).append(point)
        return None if has_missed else trial

    async def _try(self, plan: list[str]) -> tuple[Trial, Any]:
        resources = await _settled(self.setup()) if self.setup else None
        with Environment(self.player, {} if resources is None else resources) as environment:
            return await run_trial(environment, self.call, self.limits, plan), resources

    async def _judge(self, point: str | None, trial: Trial, resources: Any, *, differs: bool = False) -> None:
        if trial.faults:
            raise SweepFailed(point, trial.faults[0])
        for run in trial.runs.values():
            if run.reason == "diverged":
                failure = history_of(run).root.failure
                assert failure
                raise SweepFailed(
                    point, f"The workflow is not deterministic. {failure.message}. Move what varies to a step."
                )
        if differs:
            raise SweepFailed(point, f"It is {_describe(trial.run)}, but the clean run is {_describe(self.clean.run)}.")
        try:
            verdict = await _settled(self.check(trial.run, resources)) if self.check else None
        except Exception as error:
            raise SweepFailed(point, f"`check` raised {type(error).__name__}: {error}") from error
        if verdict is False:
            raise SweepFailed(point, "`check` returned False.")

    def _outcome(self, run: Run[Any]) -> object:
        if run.state == "done":
            return "done", self.compare(run.result) if self.compare else run.result
        # Not its message, which may hold the number of a request: a doubt shifts those.
        failure = history_of(run).root.failure
        return run.state, run.reason, failure and (failure.type, failure.step)


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _describe(run: Run[Any]) -> str:
    if run.state == "done":
        return f"done with {_BRIEF.repr(run.result)}"
    return describe_waits(run) if run.state == "waiting" else f"{run.label}: {run.error}"
