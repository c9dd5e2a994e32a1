"""The exceptions that steps declare with `raises=`, which reach a workflow as themselves.

The engine deals in StepFailed throughout. An exception is rebuilt from its recorded fields only where it is handed to
the workflow's code, on the first run as on a replay. The journal can only choose among the declared classes.
"""

import sys
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator
from types import MemberDescriptorType
from typing import Any, Final

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from jalon.journal.errors import JalonError, Unstorable
from jalon.journal.format.entries import Failure
from jalon.journal.values.codec import Codec
from jalon.statemachine.core.errors import InvalidInput, StepFailed, stored_class_name
from jalon.statemachine.core.failures import STANDS_FOR
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.text import storable_text

# By a step's name and then by its function's, since a finished child's failure is raised without its step being called.
_DECLARED: Final[defaultdict[str, dict[str, "Raises"]]] = defaultdict(dict)
# The exception's state, its notes, and the function that raised it.
_read_fields = msgspec.json.Decoder(tuple[Raw, Raw, str]).decode


class Raises:
    """What one step declares. A subclass of a declared class counts as declared."""

    def __init__(self, given: Iterable[type[Exception]] | type[Exception], step: str, fn: Callable[..., Any]) -> None:
        self._classes: tuple[type[Exception], ...] = tuple(given) if isinstance(given, list | tuple | set) else (given,)  # type: ignore[assignment]
        for kind in self._classes:
            if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(kind, JalonError):
                raise InvalidInput(f"raises is a list of your own exception classes, as in [Declined], not {kind!r}.")
        self._module, self.function = fn.__module__, f"{fn.__module__}:{fn.__qualname__}"
        _DECLARED[step][self.function] = self

    def _codec(self, kind: type) -> Codec:
        """A field may hold the classes that are known where the exception or the step is defined."""
        modules = (sys.modules.get(name) for name in (kind.__module__, self._module))
        return Codec(Any, ChainMap(*(vars(module) for module in modules if module)))

    def includes(self, error: object) -> bool:
        return isinstance(error, self._classes)

    def add_fields(self, failure: Failure, error: BaseException) -> Failure:
        if not isinstance(error, self._classes):
            return failure
        try:
            data, notes, _ = self._codec(type(error)).record(_state_of(error))
            recorded = replace(failure, fields=msgspec.json.encode([data, notes, self.function]).decode())
            self.rebuild(recorded, type(error))
        except Unstorable as problem:
            why = storable_text(f"It is raised as StepFailed, since its fields can't be stored: {problem}")
            return replace(failure, note=". ".join(filter(None, (failure.note, why))))
        return recorded

    def find(self, failure: Failure) -> type[Exception] | None:
        """A class may have moved to another package since. One that isn't imported gives way to its nearest base."""
        known = [kind for top in self._classes for kind in _with_subclasses(top)]
        for stored_name in failure.classes:
            if alike := [kind for kind in known if kind.__qualname__ == stored_name.partition(":")[2]]:
                return max(alike, key=lambda kind: _likeness(kind, stored_name, failure.classes))
        return None

    def rebuild(self, failure: Failure, kind: type[Exception]) -> Exception:
        """The class's own constructor is not called, since it may take other arguments than it keeps."""
        data, notes, _ = _read_fields(failure.fields)
        args, fields = self._codec(kind).load(data, notes)
        base = _built_in_base(kind)
        try:
            error = base.__new__(kind, *args)
            base.__init__(error, *args)
            for name, value in fields.items():
                object.__setattr__(error, name, value)
        except (AttributeError, TypeError) as problem:
            raise Unstorable(str(problem)) from None
        return error


def _likeness(kind: type, stored_name: str, stored_classes: tuple[str, ...]) -> tuple[bool, bool]:
    """One package may have two classes of one name, which only their bases tell apart."""
    return stored_class_name(kind) == stored_name, tuple(map(stored_class_name, kind.__mro__[:-1])) == stored_classes


def _built_in_base(kind: type[Exception]) -> type[Exception]:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins" and issubclass(base, Exception))


def _state_of(error: Exception) -> list[Any]:
    # An OSError keeps its file's name outside `args`, and `__reduce__` puts the two together.
    args = _built_in_base(type(error)).__reduce__(error)[1]
    own = (vars(kind) for kind in type(error).__mro__ if kind.__module__ != "builtins")
    slots = [name for names in own for name, it in names.items() if isinstance(it, MemberDescriptorType)]
    return [list(args), vars(error) | {name: getattr(error, name) for name in slots if hasattr(error, name)}]


def _with_subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in reversed(kind.__subclasses__()):
        yield from _with_subclasses(child)


def as_declared(scope: Scope, failed: StepFailed, awaited: Raises | None = None) -> Exception:
    """Return what the workflow's code gets for a failure that was recorded with its fields.

    `awaited` is the declaration of the step that the code awaited, if it awaited a step.
    """
    failure, problem = failed.failure, "no longer declares that in `raises`"
    # Two versions of a workflow may each have a step and an exception of these names.
    by_function = _DECLARED.get(failure.step, {})
    likeliest = awaited, by_function.get(_read_fields(failure.fields)[2])
    for raises in filter(None, (*likeliest, *reversed(by_function.values()))):
        if kind := raises.find(failure):
            try:
                error = raises.rebuild(failure, kind)
            except Unstorable as why:
                problem = f"can no longer read its fields: {why}"
            else:
                vars(error)[STANDS_FOR] = failed
                return error
    raise scope.diverge_from(
        f"The journal has {failure.type} from the step {failure.step}, in {scope.record.name} ({scope.path}), "
        f"but the code {problem}"
    )
