"""The crash sweep: a workflow is crashed at every point, and must end each time as it does with no crash."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Final, Generic, TypeVar

from jalon.statemachine.core.engine.creation import require_workflow
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.testing.engine import require_script
from jalon.statemachine.testing.judging import Judge, RecoveryFailed, describe
from jalon.statemachine.testing.script import Player, Script
from jalon.statemachine.testing.simulation import Environment
from jalon.statemachine.testing.trials import Trial, run_trial

T = TypeVar("T")

_THEN: Final = ", then "


class SweepFailed(RecoveryFailed):
    """A crash in `crash_sweep` changed what a workflow did. A subclass of `RecoveryFailed`.

    Attributes:
        point (str | None): The crash point. Pass it to the sweep as `only` to repeat just that trial. It is None if the
            workflow failed with no crash.
    """

    def __init__(self, point: str | None, problem: str) -> None:
        self.point = point
        if point is None:
            super().__init__(f"With no crash at all: {problem}")
        else:
            super().__init__(f"After a crash {point}:\n  {problem}\nRepeat this trial alone with: only={point!r}")


@dataclasses.dataclass(frozen=True)
class SweepReport(Generic[T]):
    """What `crash_sweep` returns when every trial passes.

    Attributes:
        run: The clean run, which had no crash.
        points: The crash points of the trials that passed.
        uncompared: Those among `points` where the crash could legitimately change the result.
        missed: The points that a trial never reached, because real threads or sockets changed its course.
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
    """Check that a workflow ends the same way wherever its process dies, and return a `SweepReport`.

    The sweep makes a clean run, and then one trial for each crash point: before and after each commit, and inside each
    step. Raises `SweepFailed` if a trial ends differently from the clean run, repeats or loses a `once` effect, or
    fails `check`.

    Args:
        script: The answers to the run's requests and signals.
        setup: Resets the outside world before each trial, and returns the steps' resources. May be async.
        check: Receives the run and the resources after each trial, and asserts on them. May be async.
        compare: Receives a result, and returns the part of it that must stay the same.
        crash_recovery: Whether to crash each recovery too. False is several times faster.
        only: A crash point that a failure named, to run only that trial.
    """
    sweep = _Sweep(require_workflow(call), limits, Player(require_script(script)), Judge(setup, check, compare))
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
    judge: Judge

    async def run_clean(self) -> None:
        self.clean, resources = await self._try([])
        run = self.clean.run
        self.report = SweepReport(run)
        if run.state == "waiting":
            raise InvalidInput(f"With no crash, the run is left {describe(run)}. Answer that in script=Script(...).")
        await self.judge.judge(self.clean, None, resources, fail := functools.partial(SweepFailed, None))
        if run.state != "done" and run.reason not in ("rejected", "expired") and not self.judge.check:
            raise SweepFailed(None, f"It is {describe(run)}\nIf that is what you mean to sweep, assert it in `check`.")
        again, resources = await self._try([])
        if self.judge.differs(again, self.clean) and not again.may_differ_from(self.clean):
            raise SweepFailed(
                None,
                f"One run is {describe(run)}, and the next {describe(again.run)}. Reset the outside world in "
                "`setup`, use jalon.now() and jalon.uuid(), or leave out what varies with `compare`.",
            )
        await self.judge.judge(again, None, resources, fail)

    async def crash(self, plan: list[str]) -> Trial | None:
        """Run and judge one trial. None if it missed a point of its plan."""
        point = _THEN.join(plan)
        try:
            trial, resources = await self._try(plan)
        except Exception as error:
            raise SweepFailed(point, f"The trial raised {error!r}") from error
        if not await self.judge.judge(trial, self.clean, resources, functools.partial(SweepFailed, point)):
            self.report.uncompared.append(point)
        has_missed = trial.crashes < len(plan)
        (self.report.missed if has_missed else self.report.points).append(point)
        return None if has_missed else trial

    async def _try(self, plan: list[str]) -> tuple[Trial, Any]:
        resources = await self.judge.make_resources()
        with Environment(self.player, resources) as environment:
            return await run_trial(environment, self.call, self.limits, plan), resources
