"""Reading, comparing and copying the whole state of a value, without trusting its `==` or its constructor."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType
from typing import Any, Final, NamedTuple
from uuid import UUID

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import SCALARS, fields_of, is_model
from jalon.journal.values.registry import registered
from jalon.journal.values.sets import UNSORTED, in_order, make_set, needs_order

MISSING: Final[Any] = object()
FIELDS_SET: Final = "__pydantic_fields_set__"
EXTRA: Final = "__pydantic_extra__"
_PRIVATE: Final = "__pydantic_private__"
# Values of these types hold nothing that their JSON lacks, so `==` does show that one came back whole.
_FLAT: Final = SCALARS | {float, bytes, date, timedelta, Decimal, UUID}
_TEXT: Final = frozenset({str})


class Layout(NamedTuple):
    """The attributes of a record, which is a dataclass, a Struct, an attrs class or a pydantic model."""

    fields: frozenset[str]
    required: frozenset[str]
    # The fields that its JSON holds and that its constructor takes. The rest of its state is "hidden".
    shown: frozenset[str]
    slots: Mapping[str, MemberDescriptorType]
    # These are not state, since they are computed again on demand.
    cached: frozenset[str]


def _find_layout(kind: Any) -> Layout | None:
    hidden = []
    if is_model(kind):
        fields = {name: field.is_required() for name, field in kind.model_fields.items()}
        hidden = [name for name, field in kind.model_fields.items() if field.exclude]
    elif (declared := fields_of(kind)) is not None:
        fields = {field.attribute: field.required for field in declared}
        hidden = [f.name for f in dataclasses.fields(kind) if not f.init] if dataclasses.is_dataclass(kind) else []
    elif hasattr(kind, "__attrs_attrs__"):
        fields = {field.name: False for field in kind.__attrs_attrs__}
    else:
        return None
    members = [item for base in reversed(kind.__mro__) for item in vars(base).items()]
    return Layout(
        frozenset(fields),
        frozenset(name for name, is_required in fields.items() if is_required),
        frozenset(fields).difference(hidden),
        {name: it for name, it in members if isinstance(it, MemberDescriptorType)},
        frozenset(["__orig_class__", *(name for name, it in members if isinstance(it, functools.cached_property))]),
    )


layout_of: Final[Callable[[Any], Layout | None]] = functools.cache(_find_layout)


def record_layout(kind: type) -> Layout | None:
    """Like `layout_of`, but None for a registered model, which is stored by the program's own conversion."""
    return None if registered(kind) else layout_of(kind)


def attributes(record: Any, layout: Layout) -> dict[str, Any]:
    found = {name: item for name, item in getattr(record, "__dict__", {}).items() if name not in layout.cached}
    for name, slot in layout.slots.items():
        with suppress(AttributeError):
            found[name] = slot.__get__(record)
    private = found.pop(_PRIVATE, None)
    return found | private if private else found


def set_attribute(record: Any, layout: Layout, name: str, item: Any) -> None:
    """Set an attribute, bypassing `frozen`, properties and validation. MISSING removes it."""
    if slot := layout.slots.get(name):
        slot.__delete__(record) if item is MISSING else slot.__set__(record, item)
        return
    is_private = name in getattr(type(record), "__private_attributes__", ())
    holder = getattr(record, _PRIVATE) if is_private else vars(record)
    holder[name] = item
    if item is MISSING:
        del holder[name]


def shallow_copy(record: Any, layout: Layout) -> Any:
    made = copy.copy(record) if isinstance(record, msgspec.Struct) else object.__new__(type(record))
    if hasattr(record, "__dict__"):
        vars(made).update(vars(record))
    for name, slot in layout.slots.items():
        with suppress(AttributeError):
            item = slot.__get__(record)
            slot.__set__(made, copy.copy(item) if name == _PRIVATE else item)
    return made


def assemble(kind: Any, layout: Layout, fields: dict[str, Any]) -> Any:
    """Build a record with exactly these fields, whatever its validation would make of them."""
    if missing := layout.required - fields.keys():
        raise Unstorable(f"the {kind.__qualname__} lacks its field `{min(missing)}`")
    fields = {name: item for name, item in fields.items() if name in layout.fields}
    try:
        # The constructor supplies defaults and any other state. It gets copies of the fields, since it may change them.
        made = (kind.model_construct if is_model(kind) else kind)(**clone(fields))
    except Exception:
        if issubclass(kind, msgspec.Struct) or is_model(kind):
            raise
        made = object.__new__(kind)
        fields = _dataclass_defaults(kind, fields) | fields
    for name, item in fields.items():
        set_attribute(made, layout, name, item)
    return made


def _dataclass_defaults(kind: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    lacking = [f for f in dataclasses.fields(kind) if f.name not in given] if dataclasses.is_dataclass(kind) else []
    found = {f.name: f.default if f.default_factory is dataclasses.MISSING else f.default_factory() for f in lacking}
    return {name: item for name, item in found.items() if item is not dataclasses.MISSING}


def clone(value: Any, *, sorts: bool = False, shares: bool = False, made: dict[int, Any] | None = None) -> Any:
    """Make a deep copy. Its sets are sorted sets with `sorts`, and otherwise ordinary ones.

    It keeps the original of any object that can't be copied and, with `shares`, of any that isn't data.
    """
    kind: Any = type(value)
    if kind in _FLAT:
        return value
    made = {} if made is None else made
    if id(value) in made:
        return made[id(value)]
    again = functools.partial(clone, sorts=sorts, shares=shares, made=made)
    if kind in UNSORTED:
        items = list(map(again, value))
        return make_set(UNSORTED[kind], items) if sorts else UNSORTED[kind](items)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, map(again, value))
    twin: Any
    if isinstance(value, list):
        twin = made[id(value)] = copy.copy(value)
        twin[:] = map(again, value)
    elif isinstance(value, dict):
        twin = made[id(value)] = copy.copy(value)
        for key, item in value.items():
            if type(item) not in _FLAT:
                twin[key] = again(item)
    elif layout := layout_of(kind):
        twin = made[id(value)] = shallow_copy(value, layout)
        for name, item in attributes(value, layout).items():
            if type(item) not in _FLAT:
                set_attribute(twin, layout, name, set(item) if name == FIELDS_SET else again(item))
    elif kind.__name__ == "ValidatorIterator":
        raise Unstorable("a model's Iterable field can be read only once. Make it a list")
    else:
        twin = value if shares else _copy_object(value, made)
    return twin


def _copy_object(value: Any, made: dict[int, Any]) -> Any:
    count = len(made)
    try:
        return copy.deepcopy(value, made)
    except Exception:  # A client or a lock in a private attribute.
        # The half-made parts must not be reused as copies.
        while len(made) > count:
            made.popitem()
        return value


def is_unchanged(given: Any, kept: Any) -> bool:
    """The quick check for the commonest values: True only if `kept` is certain to hold all of `given`."""
    kind: Any = type(given)
    if kind is not type(kept):
        return kind is int and type(kept) is float and given == kept
    if kind in _FLAT:
        return bool(given == kept)
    if kind is list or kind is tuple:
        if len(given) != len(kept):
            return False
        pairs: Any = zip(given, kept)  # noqa: B905 - the keyword would double the cost
    else:
        if kind is not dict:
            if (layout := layout_of(kind)) is None:
                return _is_unchanged_leaf(given, kept)
            if not layout.slots:
                given, kept = given.__dict__, kept.__dict__
            elif FIELDS_SET in layout.slots:
                return False
            else:
                given, kept = attributes(given, layout), attributes(kept, layout)
            if not layout.shown.issuperset(given):
                return False
        elif not _TEXT.issuperset(map(type, given)) and not is_unchanged(list(given), list(kept)):
            return False
        if given.keys() != kept.keys():
            return False
        pairs = zip(given.values(), map(kept.get, given))  # noqa: B905 - as above
    for ours, theirs in pairs:
        # Comparing scalars here saves a call for each.
        if not (ours == theirs if type(ours) is type(theirs) and type(ours) in _FLAT else is_unchanged(ours, theirs)):
            return False
    return True


def _is_unchanged_leaf(given: Any, kept: Any) -> bool:
    if type(given) in (datetime, time):
        return (given.tzinfo is None or type(given.tzinfo) is timezone) and not given.fold and given == kept
    if type(given) in (set, frozenset):
        return not needs_order(given) and given == kept
    return isinstance(given, Enum | PurePath) and given == kept


def is_alike(one: Any, other: Any, assumed: dict[tuple[int, int], object] | None = None) -> bool:
    """Whether two objects have the same visible state. `assumed` holds the ids of pairs that are taken to be alike."""
    assumed = {} if assumed is None else assumed
    if one is other or (id(one), id(other)) in assumed:
        return True
    kind: Any = type(one)
    if kind is not type(other) or isinstance(one, type):
        return False
    if kind in SCALARS or kind in (float, bytes):
        return repr(one) == repr(other) if kind is float else bool(one == other)
    # The objects are kept too, so that no other objects can be given their ids.
    assumed[id(one), id(other)] = one, other
    ours, theirs = _parts(one), _parts(other)
    return len(ours) == len(theirs) and all(map(is_alike, ours, theirs, itertools.repeat(assumed)))


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    if kind in (list, tuple, dict):
        return list(value.items() if kind is dict else value)
    if kind in UNSORTED:
        return in_order(value)
    if kind is FunctionType:
        return [id(value.__code__)]
    try:
        # Python's own account of an object's state, which `copy` uses too.
        account = value.__reduce_ex__(4)
    except Exception:
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in account]
