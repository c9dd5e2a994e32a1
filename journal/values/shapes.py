"""An annotation, taken apart into those of its items, fields or members."""

import collections.abc as abc
import dataclasses
import functools
import os
import sys
import types
import typing
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeVar, get_args, get_origin

import msgspec

from jalon.common.decoding import decode_model_or_path
from jalon.journal.errors import Unstorable
from jalon.journal.values import hints, scalars, waivers
from jalon.journal.values.canonical import cannot_store, explain, fields_of, is_for_pydantic, is_model
from jalon.journal.values.registry import REGISTERED, registered

Form = Literal["any", "union", "choice", "items", "mapping", "fields", "leaf"]

# The concrete class that a value is loaded as, for each of these annotations.
_COLLECTIONS: Final[dict[object, type]] = {
    **{kind: kind for kind in (list, tuple, set, frozenset, dict)},
    **dict.fromkeys((abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence), list),
    **dict.fromkeys((abc.Set, abc.MutableSet), set),
    **dict.fromkeys((abc.Mapping, abc.MutableMapping), dict),
}
_SAYING_NOTHING: Final = (Any, object, typing.Self, typing.NoReturn, typing.Never, abc.Hashable)
_KEY_MARKERS: Final = ("Required", "NotRequired", "ReadOnly")
_WRAPPERS: Final = ("Annotated", "Final", *_KEY_MARKERS)


class Part(NamedTuple):
    """A field. `key` is its name in JSON."""

    attribute: str
    key: str
    shape: "Shape"
    required: bool
    default: object


def decode_foreign(kind: Any, value: Any) -> object:
    """msgspec's hook for the types that it doesn't know."""
    kind = get_origin(kind) or kind
    if kind is object:
        return value
    if known := registered(kind):
        return REGISTERED[known].decode(value)
    try:
        if waivers.IS_WAIVED.get() and (is_model(kind) or is_for_pydantic(kind)):
            return waivers.lenient_validator(kind).validate_json(msgspec.json.encode(value))
        if is_model(kind) or issubclass(kind, PurePath):
            return decode_model_or_path(kind, value)
        if is_for_pydantic(kind):
            return sys.modules["pydantic"].TypeAdapter(kind).validate_json(msgspec.json.encode(value))
    except ValueError as error:
        # It is explained here, since msgspec keeps only the text of what its hook raises.
        raise explain(error) from None
    if kind is os.PathLike:
        return Path(value)
    if base := scalars.base_of(kind):
        return scalars.from_base(kind, msgspec.convert(value, base))
    raise cannot_store(kind)


def is_pydantic_dataclass(kind: object) -> bool:
    return dataclasses.is_dataclass(kind) and hasattr(kind, "__pydantic_validator__")


def is_pydantic_check(kind: Any) -> bool:
    """Whether this only validates values of another class, as `EmailStr` does. msgspec would insist on instances."""
    is_bare = isinstance(kind, type) and kind.__bases__ == (object,) and "__init__" not in vars(kind)
    return is_bare and kind.__module__.startswith("pydantic.")


def _is_typed_dict(kind: object) -> bool:
    # typing.is_typeddict doesn't know those of typing_extensions.
    return isinstance(kind, type) and issubclass(kind, dict) and hasattr(kind, "__required_keys__")


def _fill_in(annotation: Any, variables: dict[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return variables.get(annotation, annotation)
    is_open = variables and get_origin(annotation) and getattr(annotation, "__parameters__", ())
    return annotation[tuple(variables.get(it, it) for it in annotation.__parameters__)] if is_open else annotation


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    """Return the type that an annotation comes down to, and the extras that `Annotated` adds to it."""
    extras: list[Any] = []
    while True:
        origin, args = get_origin(annotation), get_args(annotation)
        if origin is Annotated or (not isinstance(origin, type) and getattr(origin, "_name", "") in _WRAPPERS):
            annotation, extras = args[0], [*extras, *args[1:]]
        elif type(alias := origin or annotation).__name__ == "TypeAliasType":
            module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
            value = hints.evaluate(alias.__value__, module, {alias.__name__: alias})
            annotation = _fill_in(value, dict(zip(alias.__type_params__, args, strict=False)))
        elif isinstance(annotation, TypeVar):
            annotation = annotation.__bound__ or Any
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        else:
            return {id(None): types.NoneType, id(typing.LiteralString): str}.get(id(annotation), annotation), extras


class Shape:
    """A parsed annotation. `kind` is the class that it names, and `known` lets a recursive type find its own shape."""

    def __init__(self, annotation: Any, known: dict[str, list["Shape"]] | None = None) -> None:
        self.annotation = annotation
        bare, extras = _unwrap(annotation)
        self.constraints = [extra for extra in extras if isinstance(extra, msgspec.Meta)]
        self.kind: Any = get_origin(bare) or bare
        self.args = get_args(bare)
        self.collection = _COLLECTIONS.get(self.kind) if isinstance(self.kind, type) else None
        self.is_named_tuple = isinstance(self.kind, type) and issubclass(self.kind, tuple) and not self.collection
        self.is_named_tuple &= hasattr(self.kind, "_fields")
        self.is_typed_dict = _is_typed_dict(self.kind)
        self.form = self._find_form()
        self._known = {} if known is None else known

    def _find_form(self) -> Form:
        kind = self.kind
        if kind is typing.Union or kind is types.UnionType:
            return "union"
        if any(kind is vague for vague in _SAYING_NOTHING):
            return "any"
        if kind is Literal or (isinstance(kind, type) and issubclass(kind, Enum)):
            return "choice"
        if not isinstance(kind, type):
            raise Unstorable(f"{self.annotation!r} is not a type. Name a class, or leave the annotation out")
        if self.collection:
            return "mapping" if self.collection is dict else "items"
        is_record = fields_of(kind) is not None or hasattr(kind, "__attrs_attrs__")
        return "fields" if is_record or self.is_named_tuple or self.is_typed_dict else "leaf"

    def of(self, annotation: Any) -> "Shape":
        # Annotations are also compared by their text, since `A | B` equals `B | A` but is read in another order.
        alike = self._known.setdefault(repr(annotation), [])
        found = next((shape for shape in alike if shape.annotation == annotation), None)
        if found is None:
            alike.append(found := Shape(annotation, self._known))
        return found

    @functools.cached_property
    def decoder(self) -> msgspec.json.Decoder[Any] | None:
        """msgspec's decoder, or None if msgspec can't read this annotation, as with a union of records."""
        if not any(shape.kind is abc.Iterable or is_pydantic_check(shape.kind) for shape in self.walk()):
            with suppress(TypeError, NameError, ValueError):
                return msgspec.json.Decoder(self.annotation, dec_hook=decode_foreign)
        return None

    @functools.cached_property
    def has_pydantic_dataclass(self) -> bool:
        """Whether it holds a pydantic dataclass, which msgspec would read without its validators and aliases."""
        return any(is_pydantic_dataclass(shape.kind) for shape in self.walk())

    @functools.cached_property
    def members(self) -> list["Shape"]:
        """The members of a union, the items of a collection, or the keys and values of a mapping."""
        if self.form not in ("union", "items", "mapping"):
            return []
        args = [arg for arg in self.args if arg is not ...] or [Any] * (2 if self.form == "mapping" else 1)
        return [self.of(arg) for arg in args]

    @property
    def is_fixed_tuple(self) -> bool:
        return self.kind is tuple and bool(self.args) and self.args[-1] is not ...

    @property
    def is_array(self) -> bool:
        """Whether it is a record whose JSON lists its fields in order."""
        return self.is_named_tuple or getattr(getattr(self.kind, "__struct_config__", None), "array_like", False)

    @property
    def tag(self) -> dict[str, object]:
        """The key and value that mark the JSON of a tagged Struct."""
        config = getattr(self.kind, "__struct_config__", None)
        return {config.tag_field: config.tag} if config and config.tag is not None else {}

    @property
    def choices(self) -> tuple[Any, ...]:
        return self.args if self.kind is Literal else tuple(self.kind)

    @functools.cached_property
    def parts(self) -> list[Part]:
        kind = self.kind
        if self.form != "fields":
            return []
        annotations = hints.of_class(kind)
        fields: list[tuple[str, str, bool, object]]
        if self.is_typed_dict:
            fields = [(name, name, _is_required_key(kind, name, it), None) for name, it in annotations.items()]
            annotations = {name: _without_key_markers(it) for name, it in annotations.items()}
        elif self.is_named_tuple:
            defaults = kind._field_defaults
            fields = [(name, name, name not in defaults, defaults.get(name)) for name in kind._fields]
        elif hasattr(kind, "__attrs_attrs__"):
            nothing = sys.modules["attr"].NOTHING
            fields = [(it.name, it.name, it.default is nothing, it.default) for it in kind.__attrs_attrs__]
        else:
            fields = [(it.attribute, it.key, it.required, it.default) for it in fields_of(kind) or ()]
        variables = dict(zip(getattr(kind, "__parameters__", ()), self.args, strict=False))
        return [
            Part(name, key, self.of(_fill_in(annotations.get(name, Any), variables)), required, default)
            for name, key, required, default in fields
        ]

    def walk(self, follows: abc.Callable[[Any, Part], bool] = lambda kind, part: True) -> Iterator["Shape"]:
        """Yield this shape and every shape in it, except for a pydantic model's fields, which pydantic handles."""
        seen, left = set(), [self]
        while left:
            if (shape := left.pop()) not in seen:
                seen.add(shape)
                yield shape
                left += [*shape.members, *(part.shape for part in shape.parts if follows(shape.kind, part))]


def _is_required_key(kind: Any, name: str, annotation: Any) -> bool:
    # `__required_keys__` misses these two under `from __future__ import annotations`.
    marker = getattr(get_origin(annotation), "_name", "")
    return marker == "Required" or (marker != "NotRequired" and name in kind.__required_keys__)


def _without_key_markers(annotation: Any) -> Any:
    """Remove `Required` and the like, which msgspec understands only inside their TypedDict."""
    is_marked = getattr(get_origin(annotation), "_name", "") in _KEY_MARKERS
    return _without_key_markers(get_args(annotation)[0]) if is_marked else annotation


@functools.cache
def shape_of(kind: type) -> Shape:
    return Shape(kind)
