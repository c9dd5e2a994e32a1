"""`run_with_faults`: one run, driven to its end through a schedule of faults."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from jalon.statemachine.core.engine.creation import require_workflow
from jalon.statemachine.core.errors import InvalidInput, Refused
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.testing.crashable import DiskFull
from jalon.statemachine.testing.engine import require_script
from jalon.statemachine.testing.injecting import Injector
from jalon.statemachine.testing.judging import Judge, RecoveryFailed, describe, not_deterministic
from jalon.statemachine.testing.points import MAIN_RUN
from jalon.statemachine.testing.script import Player, Script
from jalon.statemachine.testing.simulation import CrashableEngine, Environment
from jalon.statemachine.testing.trials import Trial, run_trial

T = TypeVar("T")


async def run_with_faults(
    call: Call[T],
    schedule: Sequence[str],
    *,
    script: Script | None = None,
    resources: Any = None,
    setup: Callable[[], Any] | None = None,
    check: Callable[[Run[T], Any], object] | None = None,
    compare: Callable[[T], object] | None = None,
    limits: Limits | None = None,
) -> Run[T]:
    """Run a workflow to its end while injecting the faults in `schedule`, and return the run.

    Raises `RecoveryFailed` if a `once` effect is repeated or lost, a `reconcile` function is wrong, or a replay
    diverges. `script`, `check`, `compare` and `limits` are the same as for `crash_sweep`.

    Args:
        schedule: A list from `faults()`, or your own, such as `["crash at step 1, point 1"]`.
        resources: The steps' resources.
        setup: A function that returns fresh resources, to give instead of `resources`. Jalon then makes a clean run
            first, and the run with faults must end the same way. `compare` needs `setup`.
    """
    call, judge, player = require_workflow(call), Judge(setup, check, compare), Player(require_script(script))
    if (setup and resources is not None) or (compare and not setup):
        raise InvalidInput("Give `resources`, or else `setup`, which makes new ones for each run, with any `compare`.")
    clean = None
    if setup:
        with Environment(player, await judge.make_resources()) as environment:
            clean = await run_trial(environment, call, limits, [])
        resources = await judge.make_resources()
    with Environment(player, resources) as environment:
        injector = Injector(environment, schedule)

        def report() -> str:
            return "\n".join(f"  {fault}: {place}" for fault, place in injector.dealt) or "  none"

        try:
            trial = await _see_through(injector, call, limits)
        finally:
            _note(f"The faults that fell, and where:\n{report()}")
    # A doubt that a fault left is rightly open. One that needs none would excuse every run from its checks.
    is_excused = trial.faults or (not clean and trial.is_in_doubt and injector.dealt)
    if (clean or trial).run.state == "waiting" and not is_excused:
        raise InvalidInput(f"The run is left {describe((clean or trial).run)}. Answer that in script=Script(...).")

    def fail(problem: str) -> RecoveryFailed:
        return RecoveryFailed(
            f"{problem}\nAfter these faults:\n{report()}\nRepeat it with: schedule={list(schedule)!r}"
        )

    await judge.judge(trial, clean, resources, fail)
    return trial.run


def _note(text: str) -> None:
    """Hypothesis prints it with the example that failed, even if what failed is the test's own assertion."""
    if (hypothesis := sys.modules.get("hypothesis")) and hypothesis.currently_in_test_context():
        hypothesis.note(text)


async def _see_through(injector: Injector, call: Call[Any], limits: Limits | None) -> Trial:
    environment = injector.environment
    trial = Trial(faults=environment.witness.faults)
    while True:
        # A process whose write has failed ends, as a command does.
        with suppress(DiskFull):
            async with injector.process() as engine:
                has_ended = False
                while not (has_ended or injector.usurped):
                    has_ended = await _take_a_turn(injector, engine, call, limits, trial)
                if has_ended:
                    await _check_replay(engine, trial)
            if not injector.is_process_lost:
                trial.read_decisions(environment)
                trial.was_cancelled = any(fault.kind == "cancel" for fault, _ in injector.dealt)
                return trial
        trial.note_crash(environment)


async def _take_a_turn(
    injector: Injector, engine: CrashableEngine, call: Call[Any], limits: Limits | None, trial: Trial
) -> bool:
    """Do what a worker or a person would do next. True if nothing is left to do."""
    dealt, row = len(injector.dealt), injector.environment.reader.run(MAIN_RUN)
    try:
        if row is None:
            await engine.run(call, id=MAIN_RUN, limits=limits)
        for run in await engine.runs(state="error"):
            if run.reason in ("stopped", "crashing"):
                trial.note_crash(injector.environment)
                await engine.resume(run.id)
        await engine.advance()
        if not injector.errands:
            await trial.read_runs(engine)
            is_held = any(run.reason in ("stopped", "crashing") or run.is_ready for run in trial.runs.values())
            return not is_held and dealt == len(injector.dealt)
    except Refused:
        # An errand may have the run for a moment, or withdraw the request that was being answered.
        if not injector.errands:
            raise
    await injector.finish_errands()
    return False


async def _check_replay(engine: CrashableEngine, trial: Trial) -> None:
    """No fault may have fallen late enough to make a workflow replay what varies."""
    for run in trial.runs.values():
        if not trial.faults and run.reason != "diverged" and (divergence := (await engine.replay(run.id)).divergence):
            trial.faults.append(not_deterministic(divergence.rstrip(".")))
