"""A value's plain form, whose digest is the same in every process and under every hash seed."""

import dataclasses
import functools
import math
import sys
from hashlib import sha256
from pathlib import PurePath
from typing import Any, Final, NamedTuple

import msgspec

from jalon.journal.errors import Unstorable

MAX_DEPTH: Final = 200
MAX_BYTES: Final = 32 * 1024 * 1024
TOO_DEEP: Final = f"it is nested more than {MAX_DEPTH} levels deep, which is the limit"

SCALARS: Final = frozenset({str, int, bool, type(None)})
_CONTAINERS: Final = (dict, list, tuple, set, frozenset)
_NO_DEFAULT: Final = object()
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_encode_in_order = msgspec.json.Encoder().encode


class Field(NamedTuple):
    attribute: str
    key: str
    default: object
    required: bool


def is_model(kind: object) -> bool:
    """Pydantic is never imported here: a program that has models has imported it already."""
    pydantic = sys.modules.get("pydantic")
    return pydantic is not None and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)


def _default(value: object, factory: Any, missing: object) -> object:
    if value is not missing:
        return value
    # Any other factory may count, or read a clock.
    is_pure = factory in (list, dict, set, frozenset, tuple) or (
        isinstance(factory, type) and fields_of(factory) is not None
    )
    return factory() if is_pure else _NO_DEFAULT


def _has_no_default(field: "dataclasses.Field[Any]") -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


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


def encode_foreign(value: Any) -> object:
    """msgspec's hook for the types that it doesn't know."""
    if isinstance(value, PurePath):
        return str(value)
    if is_model(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    if type(value).__module__.startswith("pydantic"):
        return sys.modules["pydantic_core"].to_jsonable_python(value)
    raise Unstorable(
        f"{type(value).__qualname__} objects can't be stored. Use plain data, a dataclass, a Struct or a "
        "pydantic model, and hand clients to steps through Engine(resources=...)"
    )


def is_default(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default


def plain(value: Any, *, defaults: bool = True, depth: int = 0) -> Any:
    """The value as JSON types, with sets sorted. `defaults=False` leaves out fields at their default."""
    kind: type = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Unstorable(f"JSON has no {value} (NaN or infinity). Use None, or a Decimal")
        return float(value)
    if not isinstance(value, _CONTAINERS):
        if is_model(kind):
            dumped = value.model_dump(by_alias=True, exclude_defaults=not defaults)
            return plain(dumped, defaults=defaults, depth=depth)
        if (fields := fields_of(kind)) is None:
            return msgspec.to_builtins(value, enc_hook=encode_foreign)
        value = _as_dict(value, fields, defaults)
    if depth >= MAX_DEPTH:
        raise Unstorable(TOO_DEEP)
    # Loops, since a comprehension would cost a second stack frame at each of up to 200 levels.
    if isinstance(value, dict):
        pairs = {}
        for key, item in value.items():
            text = key if type(key) is str else _key_text(key)
            pairs[text] = item if type(item) in SCALARS else plain(item, defaults=defaults, depth=depth + 1)
        if len(pairs) < len(value):
            raise Unstorable("two keys of a dict are the same once written as text")
        return pairs
    items = []
    for item in value:
        items.append(item if type(item) in SCALARS else plain(item, defaults=defaults, depth=depth + 1))
    return sorted(items, key=to_json) if isinstance(value, set | frozenset) else items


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


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def only_adds_defaults(shown: Any, whole: Any, lean: Any) -> bool:
    """Whether a value (`whole`; `lean` without its defaults) is `shown` but for new fields at their default.

    A default that changed does not pass: the field was shown, so it is compared.
    """
    if isinstance(shown, dict) and isinstance(whole, dict):
        return lean.keys() <= shown.keys() <= whole.keys() and all(
            only_adds_defaults(item, whole[key], lean.get(key, whole[key])) for key, item in shown.items()
        )
    if isinstance(shown, list) and isinstance(whole, list):
        return len(shown) == len(whole) and all(map(only_adds_defaults, shown, whole, lean))
    return is_default(whole, shown)
