"""Which classes a stored value may hold. A class name in the journal can only select one that the code names."""

import functools
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from types import ModuleType, NoneType
from typing import Any, Final, get_args, get_origin
from uuid import UUID

from msgspec import Raw, UnsetType

from jalon.journal.errors import Unstorable
from jalon.journal.values import hints, scalars
from jalon.journal.values.canonical import SCALARS, cannot_store, is_for_pydantic, is_model
from jalon.journal.values.conversions import BUILT_IN, conversion_of, stored_class
from jalon.journal.values.objects import layout_of
from jalon.journal.values.registry import REGISTERED, registered
from jalon.journal.values.shapes import Part, Shape, is_pydantic_dataclass

_STORABLE: Final = (NoneType, int, str, bytearray, UUID, Path, deque, OrderedDict, Counter, defaultdict, Raw, UnsetType)
# These are types of pydantic's core schemas. It wraps the schema of a bare `type` in "custom-error".
_SINGLE_OBJECTS: Final = ("callable", "is-subclass", "is-instance", "custom-error", "model", "dataclass")


class ClassScope:
    """Finds classes among those in an annotation, their subclasses, and those at the top level of their modules."""

    def __init__(self, annotation: Any, namespace: Mapping[str, Any], outer: "ClassScope | None" = None) -> None:
        self._annotation = annotation
        self._namespace = namespace
        self._outer = outer
        self._found: dict[tuple[str, str], type] = {}
        self._inner: dict[type, ClassScope] = {}

    @functools.cached_property
    def _named(self) -> dict[type, None]:
        found: dict[type, None] = {}
        _collect(self._annotation, found, set())
        return found

    def within(self, kind: type) -> "ClassScope":
        """Return the scope in which to look for the classes of a record's fields."""
        if kind in self._named:
            return self
        return self._inner.setdefault(kind, ClassScope(kind, {}, self))

    def find(self, name: str, module: str) -> type:
        if (name, module) not in self._found:
            # A class that was defined in a function may have been moved to the top level since.
            alike = self._called(name) or self._called(name.rpartition("<locals>.")[2])
            if not alike:
                raise Unstorable(
                    f"its annotation doesn't name the class {name}. "
                    "Name it there, and define or import it at the top level of the module"
                )
            # Any module will do: a script is `__main__` when it starts a run, but has its file's name in a resume.
            self._found[name, module] = min(alike, key=lambda kind: kind.__module__ != module)
        return self._found[name, module]

    def _called(self, name: str) -> list[type]:
        named = (kind for kind in self._candidates(name) if kind.__qualname__ == name)
        return [kind for kind in named if layout_of(kind) or conversion_of(kind)]

    def _candidates(self, name: str) -> Iterator[type]:
        yield from (*self._named, *REGISTERED, *BUILT_IN)
        namespaces = {id(self._namespace): self._namespace}
        for kind in self._named:
            if layout_of(kind) or (scalars.base_of(kind) is None and kind.__module__ not in sys.stdlib_module_names):
                yield from _subclasses(kind)
                module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
                namespaces[id(module)] = module
        for value in [value for namespace in namespaces.values() for value in namespace.values()]:
            found = vars(value).get(name) if isinstance(value, ModuleType) else value
            if isinstance(found, type):
                yield found
        if self._outer:
            yield from self._outer._candidates(name)


def _subclasses(kind: type) -> Iterator[type]:
    # The newest comes first, in case a class has been defined again.
    children: list[type] = [] if kind in (object, Any) else type.__subclasses__(kind)
    for child in reversed(children):
        if stored_class(child) is child or registered(child):
            yield child
        yield from _subclasses(child)


def _collect(annotation: Any, found: dict[type, None], seen: set[int]) -> None:
    if id(annotation) in seen:
        return
    seen.add(id(annotation))
    inner = [get_origin(annotation), *get_args(annotation)]
    inner += [getattr(annotation, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    if isinstance(annotation, type):
        found[annotation] = found[stored_class(annotation)] = None
        if is_model(annotation):
            inner = [field.annotation for field in annotation.model_fields.values()]  # type: ignore[attr-defined]
        elif layout_of(annotation) or issubclass(annotation, dict | tuple):
            with suppress(Unstorable):
                inner = list(hints.of_class(annotation).values())
    elif isinstance(annotation, Enum):
        inner = [type(annotation)]
    for each in inner:
        _collect(each, found, seen)


def check_storable(shape: Shape) -> None:
    """Refuse an annotation that names a class whose values can never be stored."""
    for part in shape.walk(_is_always_stored):
        kind = part.kind
        if part.form == "leaf":
            _check_class(kind)
        if part.form == "mapping" and ((key := part.members[0]).form in ("items", "fields") or is_model(key.kind)):
            raise Unstorable(f"a {key.kind.__name__} can't be the key of a stored dict. Use text or a number")
        if (is_model(kind) or is_pydantic_dataclass(kind)) and not registered(kind):
            _check_schema(getattr(kind, "__pydantic_core_schema__", None))


def _is_always_stored(kind: Any, part: Part) -> bool:
    """Whether a field is required or defaults to an object. A union or a collection may never hold its class."""
    if part.required:
        return True
    layout, config = layout_of(kind), getattr(kind, "__struct_config__", None)
    is_hidden = part.attribute.startswith("_") or (layout and part.attribute not in layout.shown)
    if is_hidden or (config and config.omit_defaults):
        return False
    return part.shape.form in ("leaf", "fields") and type(part.default) not in (*SCALARS, UnsetType)


def _is_filled_by_default(field: dict[str, Any]) -> bool:
    """Whether an optional field of a model defaults to an object that is stored, judging by its schema."""
    schema = field.get("schema")
    if not isinstance(schema, dict) or schema.get("type") != "default" or "serialization" in schema:
        return False
    is_object = "default_factory" in schema or type(schema.get("default")) not in SCALARS
    is_single = schema["schema"]["type"] in _SINGLE_OBJECTS
    is_hidden = field.get("serialization_exclude") or field.get("serialization_exclude_if")
    return is_object and is_single and not is_hidden


def _check_class(kind: type) -> None:
    # A Protocol or an abstract class may stand for something that can be stored.
    if getattr(kind, "_is_protocol", False) or any(issubclass(known, kind) for known in _STORABLE):
        return
    # Pydantic's metaclass is a subclass of `type`.
    for it in () if kind is type else (kind, *_subclasses(kind)):
        if (
            layout_of(it)
            or registered(it)
            or is_for_pydantic(it)
            or scalars.base_of(it)
            or issubclass(it, PurePath | Enum)
        ):
            return
    raise cannot_store(kind)


def _check_schema(schema: Any) -> None:
    """Refuse a model that always holds an arbitrary type for which it has no serializer."""
    if isinstance(schema, list | tuple):
        for part in schema:
            _check_schema(part)
    elif isinstance(schema, dict) and "serialization" not in schema and schema.get("type") != "default":
        if schema.get("type") == "generator":
            raise Unstorable("a model's Iterable field can be read only once. Make it a list")
        if schema.get("type") in ("callable", "is-subclass"):
            raise Unstorable(
                "a model's field can't hold a class or a function, unless it has a serializer. Give a name"
            )
        if schema.get("type") == "is-instance" and isinstance(schema["cls"], type):
            _check_class(schema["cls"])
        if schema.get("type") in ("model-field", "dataclass-field") and _is_filled_by_default(schema):
            _check_schema(schema["schema"]["schema"])
        for key, part in schema.items():
            if key not in ("python_schema", "strict_schema", "metadata"):
                _check_schema(part)
