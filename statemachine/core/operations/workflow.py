"""Workflows: deterministic code between steps. Awaiting one starts a child machine in the same run."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from types import MappingProxyType
from typing import Any, Concatenate, Final, Generic, ParamSpec, Self, TypeVar, cast, overload

from jalon.journal.format.entries import NULL, InputChecked, MachineStarted, RunCreated, Target
from jalon.journal.values import waivers
from jalon.journal.values.objects import clone
from jalon.statemachine.core.errors import InvalidInput, Unwind
from jalon.statemachine.core.operations.decorated import Decorated
from jalon.statemachine.core.operations.limiter import LimiterOption, Limiters
from jalon.statemachine.core.operations.limiting import admit_workflow
from jalon.statemachine.core.operations.methods import unwrap
from jalon.statemachine.core.operations.outcomes import conclude, outcome_of
from jalon.statemachine.core.operations.signature import Arguments, Signature
from jalon.statemachine.core.runtime.call import OTHER_NOTES, Call
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.budgets import HOST_LIMITS, Budget, Limits
from jalon.statemachine.core.state.history import History
from jalon.statemachine.core.state.records import MachineRecord, child_path
from jalon.statemachine.core.text import as_line, excerpt

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")

MAX_NESTING: Final = 64
_MAX_VERSION_CHARACTERS: Final = 64
# By file and qualified name, so that a resume finds a workflow that is loaded, however it was.
DEFINED: Final[dict[tuple[str, str], "Workflow[..., Any]"]] = {}


class Workflow(Decorated, Generic[P, T]):
    """Calling it builds a durable call; `fn` is the plain function."""

    def __init__(
        self,
        fn: Callable[P, Coroutine[Any, Any, T]],
        *,
        limits: Limits | None = None,
        name: str | None = None,
        version: str | None = None,
        limiter: LimiterOption = None,
        namespace: dict[str, Any] | None = None,
    ) -> None:
        declared, fn = fn, unwrap(fn)[0]
        if not inspect.iscoroutinefunction(fn):
            what = getattr(fn, "__name__", repr(fn))
            raise InvalidInput(f"@jalon.workflow takes an `async def` function, and {what} is not one.")
        self.limits = limits.as_dict() if limits else {}
        for limit in HOST_LIMITS.keys() & self.limits.keys():
            raise InvalidInput(f"{limit} is for whoever starts the run: give it to engine.run or --limit.")
        self._wrap(fn)
        self.fn: Callable[P, Coroutine[Any, Any, T]] = fn
        self.name = name or fn.__name__
        self.version = "" if version is None else read_version(version)
        self.signature = Signature(declared, self.name, namespace)
        self.limiters = Limiters.of(limiter, self.signature, self.name)
        self.namespace: dict[str, Any] = namespace or inspect.unwrap(fn).__globals__
        file = self.namespace.get("__file__")
        DEFINED[os.path.abspath(file) if file else "", fn.__qualname__] = self

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> "WorkflowCall[T]":
        return self.call(self.signature.bind(self._receiver + args, kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Workflow[Concatenate[Any, Q], T]", instance: object, owner: type | None = None
    ) -> "Workflow[Q, T]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bound_to(instance, owner)

    def call(self, given: dict[str, Any]) -> "WorkflowCall[T]":
        if self._unbound:
            return self._unbound.call({self.signature.receiver: self._receiver[0]} | given)
        return WorkflowCall(self, given)

    def recall(self, history: History) -> "WorkflowCall[T]":
        """The call that goes on with a recorded run."""
        created = history.created
        checked = history.checked_input or (self.check_input(created) if created.is_unchecked else None)
        given = created if checked is None or checked.input == NULL else checked
        call = self.call(self.signature.load(given.input, notes=given.notes))
        waivers.under(waivers.WAS_ACCEPTED, call.prepare)
        return call

    def arguments_of(self, history: History) -> dict[str, Any]:
        return self.recall(history).arguments.values

    def check_input(self, created: RunCreated) -> InputChecked:
        """Read the input of a run that was started by name. Raises InvalidInput if it doesn't fit."""
        self.signature.check_result()
        data, notes = self.signature.store(self.call(self.signature.receive(created.input, created.notes)).given)
        is_same = data == created.input and notes == created.notes == NULL
        return InputChecked() if is_same else InputChecked(data, notes)


def read_version(given: object) -> str:
    version = as_line(given, _MAX_VERSION_CHARACTERS)
    if version is None or version.split() != [version]:
        raise InvalidInput(
            f'A version is one word of up to {_MAX_VERSION_CHARACTERS} characters, as in "2", not {given!r:.80}.'
        )
    return version


class WorkflowCall(Call[T]):
    """A front end may give a call its own `name`, and a limit that it `counts_toward`.

    For a call that starts a run, it may also set the `target`, `cwd` and `more_input` to record, and `is_reserved` to
    keep workers from the run for a few seconds.
    """

    target: Target | None = None
    cwd: str | None = None
    is_reserved = False
    more_input: Mapping[str, Any] = MappingProxyType({})
    counts_toward = ""

    def __init__(self, workflow: Workflow[..., T], given: dict[str, Any]) -> None:
        super().__init__(workflow.name)
        self.workflow = workflow
        self.given = given
        self._arguments: Arguments | None = None

    @property
    def arguments(self) -> Arguments:
        self._arguments = self._arguments or self.workflow.signature.prepare(self.given)
        return self._arguments

    def prepare(self) -> None:
        _ = self.arguments

    def describe(self) -> str:
        return f"workflow {self.name}({excerpt(self.arguments.shown)})"

    async def perform(self, scope: Scope, position: int) -> T:
        path = child_path(scope.path, position)
        record = self.recorded(scope, position, MachineRecord) or scope.record_child(self.begin(scope, path))
        self.check(scope, record)
        if record.is_entered(is_stopped=bool(scope.stop_level)) or scope.execution.is_auditing:
            child = Scope(scope.execution, scope, record)
            # It runs in its parent's task, which the scopes above already count.
            child.busy = child.active = 1
            try:
                await self.enter(child)
            except BaseException:
                scope.unwinding = True
                raise
            finally:
                child.busy -= 1
                child.active -= 1
                child.close()
        return self.outcome(scope, record)

    def begin(self, parent: Scope, path: str) -> MachineStarted:
        """Check that it may start as a child, and return the entry to record."""
        if parent.depth >= MAX_NESTING:
            raise InvalidInput(
                f"{self.name} can't start: machines nest at most {MAX_NESTING} deep. Use a loop, not recursion."
            )
        if not parent.history.began_on_format_1:
            self.workflow.signature.check_result()
        parent.begin(*((self.counts_toward,) if self.counts_toward else ()))
        arguments = self.arguments
        return MachineStarted(
            path, self.name, arguments.digest, arguments.shown, self.counts_toward, arguments.notes_digest
        )

    def check(self, parent: Scope, record: MachineRecord) -> None:
        is_same = (record.name, record.digest) == (self.name, self.arguments.digest)
        if not (is_same and parent.history.has_same_notes(record.notes_digest, self.arguments.notes_digest)):
            raise parent.diverge_from(
                f"At {record.path} the journal has workflow {record.name}({excerpt(record.input)}), "
                f"but the code now asks for {self.describe()}{f', {OTHER_NOTES}' if is_same else ''}"
            )

    async def enter(self, scope: Scope) -> None:
        """Run the workflow's code in `scope`, up to a recorded outcome or an Unwind."""
        history, workflow, record = scope.history, self.workflow, scope.record
        scope.depth += 1
        if scope.parent is None:
            limits, deadline = workflow.limits | history.limits, history.deadline
        else:
            limits, deadline = workflow.limits, None
        if limits or deadline is not None:
            scope.keep_within(Budget(record, limits, deadline))
        values, earlier = self.arguments.values, self.arguments.format_1_values
        if earlier is not None:
            # A machine that the first release began must see what it saw then, or it may make other calls.
            is_earlier = history.began_on_format_1 and not record.notes_digest
            values = earlier if is_earlier else clone(values, sorts=True, shares=True)
        body = functools.partial(workflow.signature.invoke, workflow.fn, values)
        if workflow.limiters:
            body = functools.partial(self._within_limiters, scope, workflow.limiters, body)
        await conclude(scope, body, workflow.signature.result)

    async def _within_limiters(self, scope: Scope, limiters: Limiters, body: Callable[[], Awaitable[T]]) -> T:
        scope.is_in_own_code = False
        await admit_workflow(scope, self.workflow, limiters, self.arguments.values)
        scope.is_in_own_code = True
        return await body()

    async def run_as_root(self, root: Scope) -> None:
        """Run the code of a whole run, in the current task."""
        root.count_in()
        try:
            await self.enter(root)
        except Unwind:
            pass
        except GeneratorExit:
            raise
        except BaseException as error:
            root.crash(error)
        root.close()
        root.count_out()

    def outcome(self, parent: Scope, record: MachineRecord) -> T:
        return cast(T, outcome_of(parent, record, self.workflow.signature.result))


@overload
def workflow(fn: Callable[P, Coroutine[Any, Any, T]], /) -> Workflow[P, T]: ...
@overload
def workflow(
    *, limits: Limits | None = None, name: str | None = None, version: str | None = None, limiter: LimiterOption = None
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Workflow[P, T]]: ...
def workflow(
    fn: Any = None,
    /,
    *,
    limits: Limits | None = None,
    name: str | None = None,
    version: str | None = None,
    limiter: LimiterOption = None,
) -> Any:
    """Make an async function a workflow. Use it as `@jalon.workflow` or `@jalon.workflow(...)`.

    Calling the workflow returns a `Call`, which you pass to an engine or await in another workflow. A resume runs the
    function again from the top, so it must make the same calls in the same order. Use the clock, random numbers, files
    and the network only in steps.

    Args:
        limits: Limits on the workflow and everything that it calls.
        name: The name to record and to serve it under. The default is the function's name.
        version: One word, such as `"2"`. A run that begins on a version continues only with code of that version.
        limiter: A `Limiter` or a list of them. The workflow holds a permit from start to end, including waits.
    """
    make = functools.partial(Workflow, limits=limits, name=name, version=version, limiter=limiter)
    return make if fn is None else make(fn)
