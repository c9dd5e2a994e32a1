"""A value's canonical JSON form, whose digest is the same in every process and under every hash seed."""

import dataclasses
import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from hashlib import sha256
from pathlib import PurePath
from typing import Any, Final, NamedTuple
from uuid import UUID

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.values import scalars
from jalon.journal.values.registry import REGISTERED, registered

MAX_DEPTH: Final = 200
MAX_BYTES: Final = 32 * 1024 * 1024
TOO_DEEP: Final = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"

SCALARS: Final = frozenset({str, int, bool, type(None)})
_CONTAINERS: Final = (dict, list, tuple, set, frozenset, deque)
_WRITTEN_AS_TEXT: Final = frozenset({bytes, date, datetime, time, timedelta, Decimal, UUID})
_NO_DEFAULT: Final = object()
# The modules whose classes pydantic can store and msgspec can't.
_FOR_PYDANTIC: Final = ("pydantic", "ipaddress", "fractions", "zoneinfo")
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_encode_in_order = msgspec.json.Encoder().encode


class Field(NamedTuple):
    attribute: str
    key: str
    default: object
    required: bool


def is_model(kind: object) -> bool:
    """Whether this is a pydantic model. Pydantic isn't imported here: a program with models has imported it already."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def is_for_pydantic(kind: type) -> bool:
    is_known = kind.__module__.startswith(_FOR_PYDANTIC) or hasattr(kind, "__get_pydantic_core_schema__")
    return is_known and "pydantic" in sys.modules


def _default(value: object, factory: Any, missing: object) -> object:
    if value is not missing:
        return value
    # Any other factory may be a counter or read a clock, so it has no fixed default.
    is_pure = factory in (list, dict, set, frozenset, tuple) or (
        isinstance(factory, type) and fields_of(factory) is not None
    )
    return factory() if is_pure else _NO_DEFAULT


def _has_no_default(field: "dataclasses.Field[Any]") -> bool:
    return field.init and field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


@functools.cache
def fields_of(kind: type) -> tuple[Field, ...] | None:
    """The fields of a Struct or dataclass; None for any other type."""
    if issubclass(kind, msgspec.Struct):
        return tuple(
            Field(f.name, f.encode_name, _default(f.default, f.default_factory, msgspec.NODEFAULT), f.required)
            for f in msgspec.structs.fields(kind)
        )
    if dataclasses.is_dataclass(kind):
        return tuple(
            Field(f.name, f.name, _default(f.default, f.default_factory, dataclasses.MISSING), _has_no_default(f))
            for f in dataclasses.fields(kind)
        )
    return None


def cannot_store(kind: type) -> Unstorable:
    return Unstorable(
        f"{kind.__qualname__} objects can't be stored. Use plain data, a dataclass, a Struct or a pydantic model, "
        "or teach Jalon the type with jalon.register_type. Hand clients to steps through Engine(resources=...)"
    )


def encode_foreign(value: Any) -> object:
    """msgspec's hook for the types that it doesn't know."""
    kind = type(value)
    if value is None or kind is bool:
        # msgspec calls the hook for these only when they are keys.
        return _key_text(value)
    if known := registered(kind):
        return REGISTERED[known].encode(value)
    if isinstance(value, PurePath):
        return str(value)
    if kind is deque:
        return list(value)
    if is_model(kind):
        return _dump_model(value, ("json",), None, round_trip=True)
    if base := scalars.base_of(kind):
        return scalars.to_base(value, base)
    if is_for_pydantic(kind):
        return _by_pydantic(value)
    raise cannot_store(kind)


def _by_pydantic(value: Any) -> object:
    # Pydantic would consume an iterator.
    if not isinstance(value, Iterator):
        with suppress(Exception):
            return sys.modules["pydantic_core"].to_jsonable_python(value)
        with suppress(Exception):
            return sys.modules["pydantic"].TypeAdapter(type(value)).dump_python(value, mode="json")
    raise cannot_store(type(value))


def class_name(value: object) -> str:
    return (value if isinstance(value, type) else type(value)).__name__


def _dump_model(model: Any, modes: tuple[str, ...], finish: Callable[[Any], Any] | None, **options: bool) -> Any:
    """Dump a model, field by field if pydantic can't dump it whole, as when it holds a registered type."""
    dump = functools.partial(model.model_dump, by_alias=True, warnings=False, **options)
    by_itself = finish or functools.partial(plain, otherwise=_by_pydantic)
    finish = finish or (lambda dumped: dumped)
    is_root = model.__pydantic_root_model__
    for mode in modes if is_root else modes[:1]:
        with suppress(Exception):
            return finish(dump(mode=mode))
    if is_root:
        return by_itself(model.root)
    fields, parts = type(model).model_fields, {}
    for name, item in ({n: it for n, it in vars(model).items() if n in fields} | (model.model_extra or {})).items():
        for mode in modes:
            with suppress(Exception):
                parts.update(finish(dump(mode=mode, include={name})))
                break
        else:
            parts[getattr(fields.get(name), "serialization_alias", None) or name] = by_itself(item)
    return parts


def is_equal(one: object, other: object) -> bool:
    try:
        return bool(one == other)
    except (TypeError, ValueError, RecursionError):  # An `==` that gives an array, or follows a cycle.
        return one is other


def is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and is_equal(value, default)


def plain(
    value: Any, *, defaults: bool = True, depth: int = 0, otherwise: Callable[[Any], object] | None = None
) -> Any:
    """Convert a value to JSON types, with sets sorted. `defaults=False` leaves out fields at their default.

    `otherwise` supplies what to show for an object that has no such form. With it, a NaN is shown as text.
    """
    kind: type = type(value)
    if kind in SCALARS:
        return value
    if kind is float:
        if math.isfinite(value):
            return value
        if otherwise:
            return repr(value)
        raise Unstorable(f"JSON has no {value} (NaN or infinity). Use None, or a Decimal")
    if not isinstance(value, _CONTAINERS):
        if (fields := fields_of(kind)) is None:
            return _plain_object(value, defaults, depth, otherwise)
        value = _as_dict(value, fields, defaults)
    if depth >= MAX_DEPTH:
        raise Unstorable(TOO_DEEP)
    # These are loops because a comprehension would cost a second stack frame at each of up to 200 levels.
    if isinstance(value, dict):
        pairs = {}
        for key, item in value.items():
            if type(item) not in SCALARS:
                item = plain(item, defaults=defaults, depth=depth + 1, otherwise=otherwise)
            pairs[key if type(key) is str else _key_text(key)] = item
        if len(pairs) < len(value):
            raise Unstorable("two keys of a dict are the same once written as text")
        return pairs
    items = []
    for item in value:
        if type(item) not in SCALARS:
            item = plain(item, defaults=defaults, depth=depth + 1, otherwise=otherwise)
        items.append(item)
    return sorted(items, key=to_json) if isinstance(value, set | frozenset) else items


def _plain_object(value: Any, defaults: bool, depth: int, otherwise: Callable[[Any], object] | None) -> Any:
    kind = type(value)
    if kind in _WRITTEN_AS_TEXT:
        return msgspec.to_builtins(value)
    again = functools.partial(plain, defaults=defaults, depth=depth, otherwise=otherwise or _by_pydantic)
    if known := registered(kind):
        return again(REGISTERED[known].encode(value), depth=depth + 1)
    if is_model(kind):
        return _dump_model(value, ("python", "json"), again, exclude_defaults=not defaults)
    try:
        simple = msgspec.to_builtins(value, enc_hook=encode_foreign)
    except Unstorable:
        if otherwise is None:
            raise
        return otherwise(value)
    return plain(simple, otherwise=otherwise) if type(simple) is float else simple


def _as_dict(record: Any, fields: tuple[Field, ...], defaults: bool) -> dict[str, object]:
    config = getattr(record, "__struct_config__", None)
    pairs = {config.tag_field: config.tag} if config and config.tag is not None else {}
    for field in fields:
        item = getattr(record, field.attribute)
        if item is not msgspec.UNSET and (defaults or not is_default(item, field.default)):
            pairs[field.key] = item
    return pairs


def _key_text(key: object) -> str:
    text = plain(key)
    if isinstance(text, list | dict):
        raise Unstorable(f"a {type(key).__name__} can't be the key of a stored dict. Use text or a number")
    return text if isinstance(text, str) else to_json(text).decode()


def explain(error: Exception) -> Unstorable:
    """Put what an encoder raised in the user's terms."""
    if isinstance(error, UnicodeEncodeError):
        return Unstorable("its text holds a lone surrogate, which is not valid Unicode")
    if isinstance(error, RecursionError):
        return Unstorable(TOO_DEEP)
    if (pydantic := sys.modules.get("pydantic")) and isinstance(error, pydantic.ValidationError):
        # Pydantic's own message quotes the input, which may hold secrets.
        problems = (f"{'.'.join(map(str, (error.title, *it['loc'])))}: {it['msg']}" for it in error.errors())
        return Unstorable("; ".join(problems))
    is_plain = isinstance(error, ValueError | TypeError | msgspec.MsgspecError)
    return Unstorable(str(error) if is_plain else f"its validation raised {error!r}")


def check_size(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise Unstorable(
            f"it takes {len(data) / 2**20:.1f} MiB, and the limit is {MAX_BYTES // 2**20} MiB. "
            "Write it to a file and pass the path"
        )
    return data


def to_json(plain_value: object, *, sort_keys: bool = True) -> bytes:
    try:
        return check_size((_encode_sorted if sort_keys else _encode_in_order)(plain_value))
    except (ValueError, RecursionError) as error:
        raise explain(error) from None


_encode = msgspec.json.Encoder(enc_hook=encode_foreign).encode


def encode(value: object) -> bytes:
    """Return the JSON that the journal shows for a value. Unlike `plain`, it writes a NaN as null."""
    try:
        data = check_size(_encode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise explain(error) from None
    if len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        plain(value, otherwise=class_name)
    return data


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def only_adds_defaults(shown: Any, whole: Any, lean: Any) -> bool:
    """Whether a value differs from the recorded `shown` only by new fields that are at their default.

    `whole` is the value, and `lean` is the value without its defaults. A field that was shown is always compared.
    """
    if isinstance(shown, dict) and isinstance(whole, dict):
        return lean.keys() <= shown.keys() <= whole.keys() and all(
            only_adds_defaults(item, whole[key], lean.get(key, whole[key])) for key, item in shown.items()
        )
    if isinstance(shown, list) and isinstance(whole, list):
        return len(shown) == len(whole) and all(map(only_adds_defaults, shown, whole, lean))
    return is_default(whole, shown)
