"""What a run that was recovered is held to, by the crash sweep and by `run_with_faults`."""

import dataclasses
import inspect
import reprlib
from collections.abc import Callable
from typing import Any, Final

from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.views.run import Run, history_of
from jalon.statemachine.testing.script import describe_waits
from jalon.statemachine.testing.trials import Trial

_BRIEF: Final = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 300
_BRIEF.maxlist = _BRIEF.maxdict = _BRIEF.maxtuple = 20


class RecoveryFailed(AssertionError):
    """A fault changed what a workflow did. An `AssertionError`."""


@dataclasses.dataclass
class Judge:
    setup: Callable[[], Any] | None
    check: Callable[[Run[Any], Any], object] | None
    compare: Callable[[Any], object] | None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if function is not None and not callable(function):
                raise InvalidInput(f"{name} is a function, which is called for each trial, not {function!r}.")

    async def make_resources(self) -> Any:
        return await _settled(self.setup()) if self.setup else None

    def differs(self, trial: Trial, clean: Trial) -> bool:
        return self._outcome(trial.run) != self._outcome(clean.run)

    async def judge(
        self, trial: Trial, clean: Trial | None, resources: Any, fail: Callable[[str], RecoveryFailed]
    ) -> bool:
        """Raise what `fail` makes of the first problem. Return False if the trial has no one right result."""
        if trial.faults:
            raise fail(trial.faults[0])
        if trial.is_in_doubt:
            # Nobody knows what half of a step did, and to wait for a person is then the right thing.
            return False
        for run in trial.runs.values():
            if run.reason == "diverged" and (failure := history_of(run).root.failure):
                raise fail(not_deterministic(failure.message))
        differs = clean is not None and self.differs(trial, clean)
        if clean and differs and (trial.run.state == "waiting" or not trial.may_differ_from(clean)):
            raise fail(f"It is {describe(trial.run)}, but the clean run is {describe(clean.run)}.")
        try:
            verdict = await _settled(self.check(trial.run, resources)) if self.check else None
        except Exception as error:
            raise fail(f"`check` raised {type(error).__name__}: {error}") from error
        if verdict is False:
            raise fail("`check` returned False.")
        return not differs

    def _outcome(self, run: Run[Any]) -> object:
        if run.state == "done":
            return "done", self.compare(run.result) if self.compare else run.result
        # Not its message, which may hold the number of a request: a doubt shifts those.
        failure = history_of(run).root.failure
        return run.state, run.reason, failure and (failure.type, failure.step)


def not_deterministic(why: str) -> str:
    return f"The workflow is not deterministic. {why}. Move what varies to a step."


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def describe(run: Run[Any]) -> str:
    if run.state == "done":
        return f"done with {_BRIEF.repr(run.result)}"
    return describe_waits(run) if run.state == "waiting" else f"{run.label}: {run.error}"
