"""Making a value fit its annotation: JSON that was read, or what the program itself has made."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import GenericAlias
from typing import Any, Final, NoReturn

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values import scalars
from jalon.journal.values.canonical import SCALARS, class_name, encode, explain, fields_of, is_model, plain, to_json
from jalon.journal.values.conversions import state_of, stored_class
from jalon.journal.values.keys import find_unknown_key
from jalon.journal.values.objects import MISSING, layout_of, set_attribute, shallow_copy
from jalon.journal.values.registry import registered
from jalon.journal.values.shapes import Shape, decode_foreign, is_pydantic_check, is_pydantic_dataclass

_Convert = Callable[[Shape, Any, str], Any]
_JSON_SCALARS: Final = SCALARS | {float}


class Ambiguous(Exception):
    """Several members of a union could be read from the same JSON."""


def is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str for key in value) and all(map(is_json, value.values()))
    return all(map(is_json, value)) if type(value) is list else type(value) in _JSON_SCALARS


def _decode(shape: Shape, value: Any, where: str, *, strict: bool = True) -> Any:
    try:
        if is_pydantic_check(shape.kind):
            return decode_foreign(shape.kind, msgspec.json.decode(encode(value)))
        return msgspec.json.decode(encode(value), type=shape.annotation, dec_hook=decode_foreign, strict=strict)
    except Exception as error:  # A user's validator may raise anything.
        message = str(explain(error))
        if "`$" not in message and where != "$":
            message += " - at `$`"
        raise Unstorable(message.replace("`$", f"`{where}")) from None


def _refuse(shape: Shape, value: Any, where: str) -> NoReturn:
    expected = shape.annotation.__name__ if isinstance(shape.annotation, type) else shape.annotation
    raise Unstorable(f"Expected `{expected}`, got `{class_name(value)}` - at `{where}`")


def _try_members(
    members: Iterable[Shape], convert: _Convert, value: Any, where: str, problems: dict[str, None]
) -> Iterator[Any]:
    for member in members:
        try:
            yield convert(member, value, where)
        except Unstorable as error:
            problems[f"as {getattr(member.kind, '__name__', member.kind)}, {error}"] = None


def _refuse_members(shape: Shape, value: Any, where: str, problems: Iterable[str]) -> NoReturn:
    raise Unstorable(f"the {class_name(value)} at `{where}` fits no member of its union ({'; '.join(problems):.600})")


def _only_member(shape: Shape, value: Any) -> Shape | None:
    """Return the X of `X | None`, so that errors can speak of X instead of a union."""
    others = [member for member in shape.members if member.kind is not type(None)]
    return others[0] if len(others) == 1 and value is not None else None


def _from_parts(shape: Shape, value: Any, where: str, convert: _Convert, convert_key: _Convert) -> Any:
    """Build a collection or a record from a list or dict of its parts."""
    for meta in shape.constraints if isinstance(value, list | tuple | set | frozenset | dict) else ():
        if len(value) < (meta.min_length or 0) or (meta.max_length is not None and len(value) > meta.max_length):
            raise Unstorable(f"Expected a length that fits {meta!r} - at `{where}`")
    if shape.form == "mapping" and isinstance(value, dict):
        keys, items = shape.members
        made = {}
        for key, item in value.items():
            made[convert_key(keys, key, f"{where}.{key} (a key)")] = convert(items, item, f"{where}.{key}")
        if len(made) < len(value):
            raise Unstorable("two keys of a dict are the same once written as text")
        return made
    if shape.form == "items" and isinstance(value, list | tuple | set | frozenset):
        shapes = shape.members if shape.is_fixed_tuple else shape.members * len(value)
        if len(shapes) != len(value):
            raise Unstorable(f"Expected {len(shapes)} items, got {len(value)} - at `{where}`")
        places = (f"{where}[{index}]" for index in range(len(value)))
        return _construct(shape.collection, where, list(map(convert, shapes, value, places)))
    return _from_fields(shape, value, where, convert) if shape.form == "fields" else _refuse(shape, value, where)


def _from_fields(shape: Shape, value: Any, where: str, convert: _Convert) -> Any:
    names = [*shape.tag, *(part.key for part in shape.parts)]
    if shape.is_array and isinstance(value, list | tuple) and len(value) <= len(names):
        value = dict(zip(names, value, strict=False))
    if not isinstance(value, dict):
        _refuse(shape, value, where)
    for key, tag in shape.tag.items():
        if value.get(key, tag) != tag:
            raise Unstorable(f"Expected the {key} {tag!r} - at `{where}`")
    for part in shape.parts:
        if part.required and part.key not in value:
            raise Unstorable(f"Object missing required field `{part.key}` - at `{where}`")
    # Scalars are read first, so that a wrong tag rules out a union's member before its nested fields are read.
    parts = sorted((p for p in shape.parts if p.key in value), key=lambda p: isinstance(value[p.key], dict | list))
    fields = {part.attribute: convert(part.shape, value[part.key], f"{where}.{part.key}") for part in parts}
    if shape.is_typed_dict:
        return {key: fields[key] for key in value if key in fields}
    if (layout := layout_of(shape.kind)) is None:
        return _construct(shape.kind, where, **fields)
    record = _construct(shape.kind, where, **{name: item for name, item in fields.items() if name in layout.shown})
    for name in fields.keys() - layout.shown:
        set_attribute(record, layout, name, fields[name])
    return record


def _construct(make: Any, where: str, /, *args: Any, **fields: Any) -> Any:
    try:
        return make(*args, **fields)
    except Exception as error:
        raise Unstorable(f"{explain(error)} - at `{where}`") from None


def _choose(shape: Shape, value: Any, where: str) -> Any:
    """Find the member of an enum or a Literal that a value means, where msgspec can't."""
    for choice in shape.choices:
        if choice is value or (is_json(value) and to_json(plain(choice)) == to_json(value)):
            return choice
    raise Unstorable(f"Invalid enum value {value!r:.80} - at `{where}`")


@dataclasses.dataclass(frozen=True)
class JsonReader:
    """Reads parsed JSON. Of a union it takes the member that is of the value's own type, or else the first that fits.

    Unless `strict`, `"3"` may stand for 3. With `only_one` it raises Ambiguous where it would have to choose.
    """

    strict: bool = True
    only_one: bool = False

    def read(self, shape: Shape, value: Any, where: str = "$") -> Any:
        if shape.form == "any":
            return value
        if is_pydantic_dataclass(shape.kind):
            return _construct(sys.modules["pydantic"].TypeAdapter(shape.kind).validate_json, where, to_json(value))
        if shape.form == "leaf" or (shape.decoder and not shape.has_pydantic_dataclass):
            return _decode(shape, value, where, strict=self.strict)
        if shape.form == "union":
            only = _only_member(shape, value)
            return self.read(only, value, where) if only else self._read_union(shape, value, where)
        if shape.form == "choice":
            return _choose(shape, value, where)
        return _from_parts(shape, value, where, self.read, JsonReader(False, self.only_one).read)

    def _read_union(self, shape: Shape, value: Any, where: str) -> Any:
        own = [member for member in shape.members if member.kind is type(value) and type(value) in _JSON_SCALARS]
        problems: dict[str, None] = {}
        for found in _try_members(own, self.read, value, where, problems):
            return found
        fitting: list[Any] = []
        lossy: list[Any] = []
        for reader in dict.fromkeys([JsonReader(True, self.only_one), self]):
            for found in _try_members(shape.members, reader.read, value, where, problems):
                # A record whose fields all have defaults can be read from any object.
                (lossy if find_unknown_key(value, found) else fitting).append(found)
                if fitting and not self.only_one:
                    return fitting[0]
        if self.only_one and len(fitting) != 1:
            raise Ambiguous
        return (fitting or lossy or _refuse_members(shape, value, where, problems))[0]


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Checks a value that the program made, and converts any part that isn't yet of the annotated type.

    It returns the same object if no part needs that. A value `to_store` is also simplified: under `float`, a subclass
    of float becomes a float, and under `Any` a tuple becomes a list.
    """

    to_store: bool

    def fit(self, shape: Shape, value: Any, where: str = "$") -> Any:
        if shape.form == "any":
            return self._fit_anything(shape, value, where) if self.to_store else value
        if shape.form == "union":
            only = _only_member(shape, value)
            return self.fit(only, value, where) if only else self._fit_union(shape, value, where)
        if shape.form == "choice":
            if type(value) is shape.kind:
                return value
            return self._fit_scalar(shape, value, where) if shape.decoder else _choose(shape, value, where)
        if shape.form == "leaf":
            return self._fit_leaf(shape, value, where)
        if layout_of(shape.kind) and isinstance(value, shape.kind):
            return self._fit_record(shape if type(value) is shape.kind else shape.of(type(value)), value, where)
        if layout_of(shape.kind) and is_json(value):
            return self._keeping_keys(value, JsonReader().read(shape, value, where), where)
        if isinstance(value, set | frozenset) and shape.collection in (list, tuple):
            if not isinstance(value, shape.kind):
                _refuse(shape, value, where)
            shape = shape.of(GenericAlias(set, shape.members[0].annotation))
        made = self._keeping_keys(value, _from_parts(shape, value, where, self.fit, self.fit), where)
        return self._unless_same(value, made, where, may_stay=bool(shape.collection) and isinstance(value, shape.kind))

    def _keeping_keys(self, value: Any, made: Any, where: str) -> Any:
        if unknown := find_unknown_key(value, made, where):
            raise Unstorable(f"`{unknown}` is not a field of its annotation, and would be dropped")
        return made

    def _unless_same(self, value: Any, made: Any, where: str, *, may_stay: bool = False) -> Any:
        if stored_class(type(value)) is not type(made) and (self.to_store or not may_stay):
            if state_of(value):
                raise Unstorable(
                    f"the attributes of the {class_name(value)} at `{where}` would be lost. Use a dataclass"
                )
            return made
        if isinstance(made, set | frozenset):
            return value if {*map(id, value)} == {*map(id, made)} else made
        ours, theirs = ([*it, *it.values()] if isinstance(it, dict) else it for it in (value, made))
        return value if list(map(id, ours)) == list(map(id, theirs)) else made

    def _fit_record(self, shape: Shape, record: Any, where: str) -> Any:
        layout, made = layout_of(type(record)), record
        assert layout
        fields = fields_of(shape.kind) or ()
        for part in () if is_pydantic_dataclass(shape.kind) else shape.parts:
            item = getattr(record, part.attribute, MISSING)
            # `note: str = None` is common, though it should say `str | None`.
            if item is None and any(it.attribute == part.attribute and it.default is None for it in fields):
                continue
            if item is not MISSING and (fitted := self.fit(part.shape, item, f"{where}.{part.key}")) is not item:
                made = shallow_copy(record, layout) if made is record else made
                set_attribute(made, layout, part.attribute, fitted)
        return made

    def _fit_union(self, shape: Shape, value: Any, where: str) -> Any:
        kind, base = stored_class(type(value)), scalars.base_of(type(value))

        def distance(member: Shape) -> int:
            named = dict if member.is_typed_dict else member.kind
            return 0 if named is kind else 1 if named is base or named in type(value).__mro__ else 2

        problems: dict[str, None] = {}
        converted = []
        for found in _try_members(sorted(shape.members, key=distance), self.fit, value, where, problems):
            if found is value:
                return value
            converted.append(found)
        return (converted or _refuse_members(shape, value, where, problems))[0]

    def _fit_leaf(self, shape: Shape, value: Any, where: str) -> Any:
        kind = shape.kind
        # A Protocol can't be used with isinstance, and says nothing about a value's state.
        if getattr(kind, "_is_protocol", False):
            return self.fit(shape.of(Any), value, where)
        if scalars.base_of(kind) is not kind and isinstance(value, kind):
            return value
        if is_model(kind) and stored_class(kind) is stored_class(type(value)):
            # This is, for example, a `Page` given for a `Page[Item]`.
            _decode(shape, value, where)
            return value
        if is_model(kind) and isinstance(value, dict | list) and not is_json(value):
            # Going through JSON would lose which fields of the nested models were set.
            with suppress(Exception):
                return self._keeping_keys(value, kind.model_validate(value), where)
        return self._fit_scalar(shape, value, where)

    def _fit_scalar(self, shape: Shape, value: Any, where: str) -> Any:
        simple = self._simplified(value)
        plain(simple)  # A NaN would be written as null: name it, rather than the null.
        made = _decode(shape, simple, where)
        if type(made) is type(simple):
            is_instance = isinstance(value, type(made)) and not isinstance(value, Enum)
            return (
                value if is_instance and (not self.to_store or state_of(value) or registered(type(value))) else simple
            )
        if type(made) in _JSON_SCALARS or type(made) in (bytes, bytearray):
            if made != simple:
                _refuse_change(value, made, where)
        elif not (is_json(simple) or isinstance(simple, dict) or scalars.base_of(type(made)) is type(simple)):
            _refuse_change(value, made, where)
        return self._keeping_keys(value, made, where)

    def _simplified(self, value: Any) -> Any:
        base = None if registered(type(value)) else scalars.base_of(type(value))
        return value if base is None or base is type(value) else scalars.to_base(value, base)

    def _fit_anything(self, shape: Shape, value: Any, where: str) -> Any:
        if type(value) in SCALARS or registered(type(value)) or isinstance(value, set | frozenset):
            return value
        if layout_of(type(value)):
            return value
        if isinstance(value, dict):
            made = _from_parts(shape.of(dict), value, where, self.fit, self.fit)
            plain(dict.fromkeys(made))  # Refuses keys that JSON can't show, or can't tell apart.
        elif isinstance(value, list | tuple):
            made = _from_parts(shape.of(list), value, where, self.fit, self.fit)
        elif type(simple := self._simplified(value)) in _JSON_SCALARS:
            return self._fit_scalar(shape, value, where)
        else:
            # This may be a date or a Decimal in a database's row. Its note will name the class.
            return value if simple is value or state_of(value) else simple
        return self._unless_same(value, made, where)


def _refuse_change(value: Any, made: Any, where: str) -> NoReturn:
    name = type(value).__qualname__
    raise Unstorable(f"the {name} at `{where}` would come back as {class_name(made)}. Name {name} in the annotation")
