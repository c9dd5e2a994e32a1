"""A function's arguments and result as the journal sees them: by name, and by their annotations."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Final, Self

import msgspec
from msgspec import Raw

from jalon.common.signatures import annotations_of, signature_of
from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import NULL
from jalon.journal.values import hints
from jalon.journal.values.canonical import SCALARS, class_name, digest, is_default, plain, to_json
from jalon.journal.values.codec import JSON, Codec, digest_of_notes, object_schema
from jalon.journal.values.objects import is_alike
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations import methods

_WHOLE_INPUT_BYTES: Final = 512
_PREVIEW_BYTES: Final = 160
_BY_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_split = msgspec.json.Decoder(dict[str, Raw]).decode


class Arguments(msgspec.Struct, gc=False):
    """Copies of a call's arguments. `shown` is their JSON, or the start of it as a string if they are large.

    `digest` is of that JSON, and `notes_digest` of what else a step could see, such as which fields are set.
    """

    values: dict[str, Any]
    digest: str
    shown: Raw
    notes_digest: str = ""
    # What the first release would have passed on. None if they are plain data, where that is the same.
    format_1_values: dict[str, Any] | None = None


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


class Signature:
    """`receiver` names a method's `self` or `cls`. `namespace` is that of the module which declares the function."""

    def __init__(self, declared: Any, name: str, namespace: dict[str, Any] | None = None) -> None:
        fn, self.receiver, self.is_of_class = methods.unwrap(declared)
        self._fn = fn
        self._name = name
        self._namespace: dict[str, Any] = namespace or getattr(inspect.unwrap(fn), "__globals__", {})
        self._signature = signature_of(fn)
        self._parameters = self._signature.parameters
        self.names = tuple(self._parameters)
        self._takes_names = all(parameter.kind in _BY_NAME for parameter in self._parameters.values())
        is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in self._parameters.values())
        # Signature.bind is a fifth of the cost of replaying a step, and the commonest call doesn't need it.
        self._names = tuple(self._parameters) if is_plain else ()
        self._defaults = {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}
        self._least_positional = len(self._names) - len(self._defaults) if is_plain else -1
        self._required_names = [n for n, p in self._parameters.items() if _is_required(p) and n != self.receiver]

    def set_owner(self, owner: type) -> None:
        self._owner = owner

    @functools.cached_property
    def _owner(self) -> type | None:
        """The class in whose body it is. Under `@classmethod` we are not told of it, so it is looked up by name."""
        outer, *inner = self._fn.__qualname__.split(".")
        found = functools.reduce(lambda it, name: getattr(it, name, None), inner[:-1], self._namespace.get(outer))
        return found if inner and isinstance(found, type) else None

    @functools.cached_property
    def _codecs(self) -> dict[str, Codec]:
        """Made at the first call, since an annotation may name a class that is defined further down."""
        owner, annotations = self._owner, annotations_of(self._fn)
        local = {it.__name__: it for it in getattr(self._fn, "__type_params__", ())}
        if owner:
            classes = {name: it for name, it in vars(owner).items() if isinstance(it, type)}
            local = classes | {it.__name__: it for it in (owner, *getattr(owner, "__type_params__", ()))} | local
        codecs = {}
        for name in (*self._parameters, "return"):
            try:
                hint = Self if name == self.receiver else annotations.get(name, Any)
                hint = hints.evaluate(hint, self._namespace, local)
                hint = (owner or Any) if hint is Self else hint
                codecs[name] = Codec(self._whole_annotation(name, hint), self._namespace)
            except Unstorable as error:
                raise InvalidInput(f"The annotation of `{name}` in {self._name} can't be used: {error}.") from None
        return codecs

    def _whole_annotation(self, name: str, annotation: Any) -> Any:
        kind = self._parameters[name].kind if name != "return" else None
        if kind is inspect.Parameter.VAR_POSITIONAL:
            return tuple[annotation, ...]
        return dict[str, annotation] if kind is inspect.Parameter.VAR_KEYWORD else annotation

    @functools.cached_property
    def _takes_as_they_are(self) -> frozenset[tuple[str, type]]:
        """The arguments, with their types, that need neither a check nor a copy."""
        return frozenset((name, kind) for name, codec in self._codecs.items() for kind in codec.kept_types)

    @functools.cached_property
    def result(self) -> Codec:
        return self._codecs["return"]

    @functools.cached_property
    def any_value(self) -> Codec:
        """For a value with no annotation, which may hold the classes that the function's module knows."""
        return Codec(Any, self._namespace)

    def check_result(self) -> None:
        """Refuse, before the function runs, a return annotation that no result of it could be stored by."""
        try:
            self.result.check_storable()
        except Unstorable as error:
            raise InvalidInput(f"{self._name} was not run, since its result could not be kept: {error}.") from None

    def schema(self) -> dict[str, Any]:
        """JSON Schema of the arguments, as an object by name."""
        codecs = {name: self._codecs[name] for name in self._parameters}
        required = [name for name, parameter in self._parameters.items() if _is_required(parameter)]
        return object_schema(codecs) | {"required": required}

    def parameters(self) -> dict[str, tuple[Any, bool]]:
        """Each parameter's annotation, and whether it is required."""
        own = (name for name in self._parameters if name != self.receiver)
        return {name: (self._codecs[name].annotation, name in self._required_names) for name in own}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not kwargs and 0 <= self._least_positional <= len(args) <= len(self._names):
            return dict(zip(self._names, args))  # noqa: B905 - the keyword would double the cost
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def check_same_arguments(self, other: Callable[..., Any], what: str) -> None:
        """Refuse now a function, such as a `reconcile`, that would only turn out not to fit much later."""
        bound = self._bound({name: {} for name in self._parameters})
        try:
            signature_of(other).bind(*bound.args, **bound.kwargs)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"{what} must take the same arguments as {self._name}: {error}.") from None

    def with_defaults(self, values: dict[str, Any]) -> dict[str, Any]:
        return values if len(values) == len(self.names) else self._bound(values).arguments

    def _bound(self, values: dict[str, Any]) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        bound.arguments.update(values)
        bound.apply_defaults()
        return bound

    def invoke(self, fn: Callable[..., Any], values: dict[str, Any]) -> Any:
        if self._takes_names and fn is self._fn:
            return fn(**values)
        bound = self._bound(values)
        return fn(*bound.args, **bound.kwargs)

    def _convert(self, given: Mapping[str, Any], how: Callable[[str, Any], Any]) -> dict[str, Any]:
        values = {}
        for name, value in given.items():
            try:
                values[name] = how(name, value)
            except Unstorable as error:
                raise self._misfit(name, error) from None
        return values

    def _misfit(self, name: str, error: Unstorable) -> InvalidInput:
        return InvalidInput(f"The argument `{name}` of {self._name} doesn't fit: {error}.")

    def without_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self._defaults
        return {n: value for n, value in values.items() if n not in defaults or not is_default(value, defaults[n])}

    def prepare(self, given: Mapping[str, Any]) -> Arguments:
        """Check and copy arguments. Defaults stay out of the digests, so that adding one changes nothing."""
        differing = given
        if defaults := self._defaults:
            differing = self.without_defaults(given)
            # One that only equals its default is not in the digest either, but it does reach the function.
            given = {name: it for name, it in given.items() if name in differing or not is_alike(it, defaults[name])}
        if self._takes_as_they_are.issuperset(zip(given, map(type, given.values()))):  # noqa: B905 - as in bind
            values = dict(given)
            return self._arguments(values, values)
        values, copies = {}, {}
        for name, value in given.items():
            try:
                copy = methods.copy_receiver(value) if name == self.receiver else self._codecs[name].copy(value)
            except Unstorable as error:
                raise self._misfit(name, error) from None
            values[name] = copy.value
            if not copy.is_plain:
                copies[name] = copy
        if not copies and len(given) == len(differing):
            return self._arguments(values, values)
        shown = {name: copies[name].shown if name in copies else values[name] for name in differing}
        arguments = self._arguments(values, shown)
        arguments.notes_digest = digest_of_notes({name: copy.note for name, copy in copies.items()})
        arguments.format_1_values = shown | {name: values[name] for name in values.keys() & {self.receiver}}
        return arguments

    def _arguments(self, values: dict[str, Any], shown: dict[str, Any]) -> Arguments:
        data = self.to_json(self.without_defaults(shown) if self._defaults else shown, whole=False)
        if len(data) <= _WHOLE_INPUT_BYTES:
            return Arguments(values, digest(data), Raw(data))
        return Arguments(values, digest(data), Raw(to_json(data[:_PREVIEW_BYTES].decode(errors="ignore") + "…")))

    def to_json(self, values: dict[str, Any], *, whole: bool) -> bytes:
        try:
            if SCALARS.issuperset(map(type, values.values())):
                return to_json(values)
            return to_json(
                {
                    name: plain(value, defaults=whole, otherwise=class_name if name == self.receiver else None)
                    for name, value in values.items()
                }
            )
        except Unstorable as error:
            raise InvalidInput(f"The arguments of {self._name} can't be stored: {error}.") from None

    def store(self, given: Mapping[str, Any]) -> tuple[Raw, Raw]:
        """A run's input, whole: the JSON and the notes of its arguments, each by name."""
        self._require(given, self.receiver)
        stored = self._convert(given, self._store)
        notes = {name: it[1] for name, it in stored.items() if it[1] is not NULL}
        data = Raw(msgspec.json.encode({name: it[0] for name, it in stored.items()}))
        return data, Raw(msgspec.json.encode(notes)) if notes else NULL

    def _store(self, name: str, value: object) -> tuple[Raw, Raw, Any]:
        if name == self.receiver and not methods.is_data(type(value)):
            return JSON.record(methods.name_receiver(value, methods.receivers_in(self._namespace, self._owner)))
        return self._codecs[name].record(value)

    def digests(self, data: Raw, notes: Raw) -> tuple[str, str]:
        """Return the digests of a run's stored input: one of its JSON, and one of its notes."""
        values = self.load(data, notes=notes)
        try:
            # As format 1 read it, so that a run which it started is known to have the same input.
            read = values if notes is NULL else self.load(data)
        except InvalidInput:
            read = values
        return digest(self.to_json(self.without_defaults(read), whole=False)), self.prepare(values).notes_digest

    def load(
        self, data: bytes | Raw, decode: Callable[[Codec, Raw], Any] = Codec.load, *, notes: Raw = NULL
    ) -> dict[str, Any]:
        """Arguments from a JSON object of them by name."""
        given, noted = _split(data), {} if notes == NULL else _split(notes)
        for name in given:
            if name not in self._parameters:
                names = ", ".join(self._parameters) or "none"
                raise InvalidInput(f"{self._name} has no argument `{name}`. Its arguments are: {names}.")
        self._require(given, *self._required_names)

        def load(name: str, value: Raw) -> Any:
            if name in noted:
                return self._codecs[name].load(value, noted[name])
            is_named = name == self.receiver and bytes(value).startswith(b'"') and not self._has_data_as_receiver
            return self._find_receiver(JSON.load(value)) if is_named else decode(self._codecs[name], value)

        return self._convert(given, load)

    def receive(self, data: Raw, notes: Raw) -> dict[str, Any]:
        """Arguments from what a program sent that didn't know their annotations."""
        values, noted = self.load(data, lambda _, value: value), {} if notes == NULL else _split(notes)

        def read(name: str, value: object) -> Any:
            codec = self._codecs[name]
            return codec.receive(value, noted.get(name, NULL), codec.parse) if isinstance(value, Raw) else value

        return self._convert(values, read)

    @property
    def _has_data_as_receiver(self) -> bool:
        return not self.is_of_class and self._owner is not None and methods.is_data(self._owner)

    def _find_receiver(self, name: str) -> object:
        receivers = methods.receivers_in(self._namespace, self._owner)
        if name not in receivers:
            raise Unstorable(f"the top level of its module has no `{name}` with that method")
        return receivers[name]

    def _require(self, given: Mapping[str, Any], *names: str) -> None:
        for name in names:
            if name and name not in given:
                raise InvalidInput(
                    f'{self._name} needs the argument `{name}`. Give it in the input, as {{"{name}": ...}}.'
                )
