"""Steps: the only code of a run that touches the outside world."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, Final, Generic, Literal, ParamSpec, Protocol, Self, TypeVar, get_args, overload

from jalon.journal.format.entries import NULL, Effect
from jalon.statemachine.core.clock import Duration, optional_microseconds
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.attempt import Attempts, Authority
from jalon.statemachine.core.operations.decorated import Decorated
from jalon.statemachine.core.operations.limiter import LimiterOption, Limiters
from jalon.statemachine.core.operations.methods import unwrap
from jalon.statemachine.core.operations.retry import Retry
from jalon.statemachine.core.operations.signature import Arguments, Signature
from jalon.statemachine.core.operations.step_runner import recorded_result, run_step
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.raises import Raises
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import USES_TOKENS
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.text import excerpt

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
CountsToward = Literal["max_provider_calls", "max_tool_calls", "max_tokens"]

_UNPREPARED: Final = Arguments({}, "", NULL)


class Step(Decorated, Generic[P, T]):
    """A function decorated with `@jalon.step`. Calling it returns a `Call` for a workflow to await.

    Attributes:
        fn: The plain function, for unit tests.
    """

    # For front ends: `counts_toward` names a limit that each call uses a unit of, and `tokens` reads from a
    # result or an error how many it spent.

    def __init__(
        self,
        fn: Callable[P, Any],
        *,
        effect: Effect = "once",
        retries: int | Retry = 0,
        timeout: Duration | None = None,
        lock: str | None = None,
        name: str | None = None,
        raises: Sequence[type[Exception]] = (),
        limiter: LimiterOption = None,
        counts_toward: str = "",
        tokens: Callable[[T | BaseException], int] | None = None,
    ) -> None:
        declared, fn = fn, unwrap(fn)[0]
        is_function = inspect.isroutine(fn) and not isinstance(fn, Decorated)
        if not is_function or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
            raise InvalidInput(
                f"@jalon.step takes a function that returns its result, not {fn!r}. "
                'Options go by name, as in @jalon.step(effect="none").'
            )
        if effect not in get_args(Effect):
            raise InvalidInput(f'effect must be "none", "idempotent" or "once", not {effect!r}.')
        self._wrap(fn)
        self.fn: Callable[P, Any] = fn
        self.name = name or fn.__name__
        self.effect = effect
        self.retry = retries if isinstance(retries, Retry) else Retry(retries)
        self.timeout_us = optional_microseconds(timeout)
        self.lock = lock
        self.raises = Raises(raises, self.name, fn) if raises else None
        self.counts_toward = counts_toward
        self.tokens = tokens
        self.is_async = inspect.iscoroutinefunction(fn)
        self.signature = Signature(declared, self.name)
        self.limiters = Limiters.of(limiter, self.signature, self.name)
        self.reconciler: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return f"<step {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> "StepCall[T]":
        return StepCall(self._unbound or self, self.signature.bind(self._receiver + args, kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self: "Step[Concatenate[Any, Q], T]", instance: object, owner: type | None = None) -> "Step[Q, T]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bound_to(instance, owner)

    def reconcile(self, fn: F) -> F:
        """Decorate a function that finds out whether an attempt with an unknown outcome took effect.

        The function takes the step's arguments. It returns the step's result if the effect happened, and raises
        `NotApplied` if it didn't. If it can't tell, it raises `OutcomeUnknown`.
        """
        function = unwrap(fn)[0]
        self.signature.check_same_arguments(function, function.__name__)
        (self._unbound or self).reconciler = function
        return fn


class StepCall(Call[T]):
    """A front end may give a call an `authority`, which is asked before each intent and may say why not."""

    def __init__(self, step: Step[Any, T], given: dict[str, Any]) -> None:
        super().__init__(step.name)
        self.step = step
        self.given = given
        self.arguments = _UNPREPARED
        self.authority: Authority | None = None

    @property
    def raises(self) -> Raises | None:
        return self.step.raises

    def prepare(self) -> None:
        if self.arguments is _UNPREPARED:
            self.arguments = self.step.signature.prepare(self.given)

    def describe(self) -> str:
        return f"step {self.name}({excerpt(self.arguments.shown)})"

    def perform(self, scope: Scope, position: int) -> Awaitable[T]:
        record, arguments = self.recorded(scope, position, StepRecord), self.arguments
        if record is None:
            # A recorded step is not checked: a paused run may be past it, or in doubt about its result. Nor is a
            # run of the first release, whose code may rely on never returning the type that can't be stored.
            if not scope.history.began_on_format_1:
                self.step.signature.check_result()
        elif record.intent.digest != arguments.digest or record.intent.name != self.name:
            raise self.mismatch(scope, position)
        elif record.intent.notes_digest != arguments.notes_digest:
            self.check_notes(scope, position, record.intent.notes_digest, arguments.notes_digest)
        if record and record.status == "done":
            return recorded_result(scope, self.step, record)
        attempts = Attempts(scope.execution, scope, position, self.step, self.step.effect, self.given, arguments)
        return run_step(attempts, record, self.authority)


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(fn: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, T]: ...
@overload
def step(fn: Callable[P, T], /) -> Step[P, T]: ...
@overload
def step(
    *,
    effect: Effect = "once",
    retries: int | Retry = 0,
    timeout: Duration | None = None,
    lock: str | None = None,
    name: str | None = None,
    raises: Sequence[type[Exception]] = (),
    limiter: LimiterOption = None,
    counts_toward: CountsToward | None = None,
) -> _Decorator: ...
def step(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    effect: Effect = "once",
    retries: int | Retry = 0,
    timeout: Duration | None = None,
    lock: str | None = None,
    name: str | None = None,
    raises: Sequence[type[Exception]] = (),
    limiter: LimiterOption = None,
    counts_toward: CountsToward | None = None,
) -> Any:
    """Make a function a step, and return it as a `Step`. Use it as `@jalon.step` or `@jalon.step(...)`.

    Jalon records each attempt on disk before it starts. Once a call's result is recorded, that call never runs again. A
    sync step runs in a thread, and an async step runs on the event loop.

    Args:
        effect: What happens if an interruption leaves the outcome unknown. `"none"` runs the step again. `"idempotent"`
            runs it again with the same `jalon.current().key`. `"once"` calls its `reconcile` function, or else asks a
            person.
        retries: The number of further attempts after a failure, or a `Retry`. A `"once"` step is retried only after it
            or its `reconcile` raises `NotApplied`.
        timeout: The time allowed for each attempt. An async step is then cancelled, but a sync step's thread can't be.
        lock: Within a run, steps with the same lock name run one at a time.
        name: The name to record. The default is the function's name.
        raises: Exception classes that reach the workflow as themselves. Any other exception arrives as `StepFailed`.
        limiter: A `Limiter` or a list of them. Each attempt first waits for a permit from each.
        counts_toward: An agent limit that also applies to this step: `"max_provider_calls"`, `"max_tool_calls"` or
            `"max_tokens"`.
    """
    if counts_toward not in (None, *get_args(CountsToward)):
        raise InvalidInput(f"counts_toward is one of {', '.join(get_args(CountsToward))}, not {counts_toward!r:.80}.")
    make = functools.partial(
        Step,
        effect=effect,
        retries=retries,
        timeout=timeout,
        lock=lock,
        name=name,
        raises=raises,
        limiter=limiter,
        counts_toward=USES_TOKENS if counts_toward == "max_tokens" else counts_toward or "",
    )
    return make if fn is None else make(fn)
