"""A function's arguments and result as the journal sees them: by name, and by their annotations."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, Final

import msgspec
from msgspec import Raw

from jalon.journal.canonical import SCALARS, digest, is_default, plain, to_json
from jalon.journal.codec import Codec, object_schema
from jalon.journal.errors import Unstorable
from jalon.statemachine.core.errors import InvalidInput

_WHOLE_INPUT_BYTES: Final = 512
_PREVIEW_BYTES: Final = 160
_BY_NAME: Final = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_split = msgspec.json.Decoder(dict[str, Raw]).decode


class Arguments(msgspec.Struct, gc=False):
    """Copies of a call's arguments. `shown` is their JSON, or the start of it as a string if they are large."""

    values: dict[str, Any]
    digest: str
    shown: Raw


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


class Signature:
    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn = fn
        self._name = name
        self._signature = inspect.signature(fn)
        self._parameters = self._signature.parameters
        self._takes_names = all(parameter.kind in _BY_NAME for parameter in self._parameters.values())
        is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in self._parameters.values())
        # Signature.bind is a fifth of the cost of replaying a step, and the commonest call doesn't need it.
        self._names = tuple(self._parameters) if is_plain else ()
        self._defaults = {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}
        self._required = len(self._names) - len(self._defaults) if is_plain else -1

    @functools.cached_property
    def _codecs(self) -> dict[str, Codec]:
        """Made at the first call, since an annotation may name a class that is defined further down."""
        try:
            hints = typing.get_type_hints(self._fn, include_extras=True)
        except NameError as error:
            raise InvalidInput(
                f"The annotations of {self._name} can't be read: {error}. "
                "Define or import that type at the top level of its module."
            ) from None
        codecs = {}
        for name in (*self._parameters, "return"):
            try:
                codecs[name] = Codec(self._whole_annotation(name, hints.get(name, Any)))
            except Unstorable as error:
                raise InvalidInput(f"The annotation of `{name}` in {self._name} can't be used: {error}") from None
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

    def schema(self) -> dict[str, Any]:
        """JSON Schema of the arguments, as an object by name."""
        codecs = {name: self._codecs[name] for name in self._parameters}
        required = [name for name, parameter in self._parameters.items() if _is_required(parameter)]
        return object_schema(codecs) | {"required": required}

    def parameters(self) -> dict[str, tuple[Any, bool]]:
        """Each one's annotation, and whether it is required."""
        return {name: (self._codecs[name].annotation, _is_required(p)) for name, p in self._parameters.items()}

    def digest(self, values: Mapping[str, Any]) -> str:
        """Of arguments that were just loaded, and so need no copy."""
        return digest(self.to_json(self.without_defaults(values), whole=False))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if not kwargs and 0 <= self._required <= len(args) <= len(self._names):
            return dict(zip(self._names, args))  # noqa: B905 - the keyword would double the cost
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None

    def check_same_arguments(self, other: Callable[..., Any]) -> None:
        """Refuse now a `reconcile` that would only turn out not to fit after a crash."""
        bound = self._bound({name: {} for name in self._parameters})
        try:
            inspect.signature(other).bind(*bound.args, **bound.kwargs)
        except TypeError as error:
            raise InvalidInput(f"{other.__name__} must take the same arguments as {self._name}: {error}.") from None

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

    def _convert(self, given: Mapping[str, Any], how: Callable[[Codec, Any], Any]) -> dict[str, Any]:
        codecs, values = self._codecs, {}
        for name, value in given.items():
            try:
                values[name] = how(codecs[name], value)
            except Unstorable as error:
                raise InvalidInput(f"The argument `{name}` of {self._name} doesn't fit: {error}.") from None
        return values

    def without_defaults(self, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self._defaults
        return {n: value for n, value in values.items() if n not in defaults or not is_default(value, defaults[n])}

    def prepare(self, given: Mapping[str, Any]) -> Arguments:
        """Check and copy arguments. Defaults stay out of the digest, so that adding one changes nothing."""
        if self._defaults:
            given = self.without_defaults(given)
        if self._takes_as_they_are.issuperset(zip(given, map(type, given.values()))):  # noqa: B905 - as in bind
            values = dict(given)
        else:
            values = self._convert(given, Codec.copy)
        data = self.to_json(self.without_defaults(values) if self._defaults else values, whole=False)
        if len(data) <= _WHOLE_INPUT_BYTES:
            return Arguments(values, digest(data), Raw(data))
        return Arguments(values, digest(data), Raw(to_json(data[:_PREVIEW_BYTES].decode(errors="ignore") + "…")))

    def to_json(self, values: dict[str, Any], *, whole: bool) -> bytes:
        try:
            if SCALARS.issuperset(map(type, values.values())):
                return to_json(values)
            return to_json({name: plain(value, defaults=whole) for name, value in values.items()})
        except Unstorable as error:
            raise InvalidInput(f"The arguments of {self._name} can't be stored: {error}.") from None

    def store(self, given: Mapping[str, Any]) -> Raw:
        """A run's input, whole."""
        stored = self._convert(given, lambda codec, value: codec.store(value)[0])
        return Raw(msgspec.json.encode(stored))

    def load(self, data: bytes | Raw, decode: Callable[[Codec, Raw], Any] = Codec.load) -> dict[str, Any]:
        """Arguments from a JSON object of them by name."""
        given = _split(data)
        for name in given:
            if name not in self._parameters:
                names = ", ".join(self._parameters) or "none"
                raise InvalidInput(f"{self._name} has no argument `{name}`. Its arguments are: {names}.")
        for name, parameter in self._parameters.items():
            if name not in given and _is_required(parameter):
                raise InvalidInput(
                    f'{self._name} needs the argument `{name}`. Give it in the input, as {{"{name}": ...}}.'
                )
        return self._convert(given, decode)
