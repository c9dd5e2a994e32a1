"""What a tool changes in the run's `deps` or `context`, kept with its result, since a replay won't run the tool.

Only fields of plain data are followed. A connection or a client has nothing that could be stored.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import pathlib
import typing
import uuid
from typing import Any, Final

import pydantic

import jalon
from jalon.integrations import _turns

# By field: the digest of its value before the tool ran, and its value afterwards as JSON.
Changes = dict[str, list[str]]
# A field's value as JSON. One that can't be changed in place is kept as it is, with its class.
Held = bytes | tuple[type, object]

_SCALARS: Final = (
    *(type(None), str, bytes, int, float, enum.Enum, decimal.Decimal, uuid.UUID, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta),
)
# The name of the one field of a context that is itself a dict, a list or a set.
_WHOLE: Final = ""
_ANY: Final[pydantic.TypeAdapter[Any]] = pydantic.TypeAdapter(Any)


def snapshot(context: object) -> dict[str, Held]:
    held: dict[str, Held] = {}
    for name, value in _fields(context).items():
        if isinstance(value, _SCALARS):
            held[name] = type(value), value
        elif written := _write(context, name, value):
            held[name] = written
    return held


def since(before: dict[str, Held], context: object) -> Changes:
    changes = {}
    for name, held in snapshot(context).items():
        if held == before.get(name):
            continue
        written = _written(context, name, held)
        try:
            comes_back = _adapter(context, name).validate_json(written) == _fields(context)[name]
        except ValueError:
            comes_back = False
        if comes_back:
            changes[name] = [_turns.digest(_written(context, name, before.get(name, b""))), written.decode()]
        else:
            jalon.log(f"A resume will lose this change to the context's {name or 'items'}. Annotate it with its type.")
    return changes


def restore(context: object, changes: Changes, restored: set[str]) -> None:
    """`restored` has the digests of what the run has restored so far, since tools may have run side by side."""
    for name, (before, written) in changes.items():
        # A context that outlives the run has the change already, and may have later ones.
        if (present := _digest_now(context, name)) != before and f"{name} {present}" not in restored:
            continue
        value, held = _adapter(context, name).validate_json(written), _fields(context).get(name)
        if isinstance(held, list) and isinstance(value, list):
            held[:] = value
        elif isinstance(held, dict | set) and isinstance(value, dict | set):
            held.clear()
            held.update(value)
        else:
            setattr(context, name, value)
        restored.add(f"{name} {_digest_now(context, name)}")


def _digest_now(context: object, name: str) -> str:
    fields = _fields(context)
    return _turns.digest(_write(context, name, fields[name]) if name in fields else b"")


def _written(context: object, name: str, held: Held) -> bytes:
    return held if isinstance(held, bytes) else _write(context, name, held[1])


def _write(context: object, name: str, value: object) -> bytes:
    """Empty for a value that is not followed."""
    try:
        return _adapter(context, name).dump_json(value, by_alias=True, warnings=False) if _is_plain(value) else b""
    except (ValueError, RuntimeError):
        # It holds itself, or isn't text, or another tool's thread is changing it.
        return b""


def _fields(context: Any) -> dict[str, Any]:
    if isinstance(context, dict | list | set):
        return {_WHOLE: context}
    if dataclasses.is_dataclass(context):
        return {field.name: getattr(context, field.name, None) for field in dataclasses.fields(context)}
    return dict(getattr(context, "__dict__", {}))


def _is_plain(value: Any) -> bool:
    if isinstance(value, _SCALARS):
        return True
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return (isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value)) and _is_plain(_fields(value))


def _adapter(context: object, name: str) -> pydantic.TypeAdapter[Any]:
    return _adapter_of_class(typing.cast(Any, type(context)), name)


@functools.lru_cache(maxsize=4096)
def _adapter_of_class(kind: type, name: str) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(typing.get_type_hints(kind)[name])
    except (LookupError, NameError, TypeError, pydantic.PydanticUserError):
        return _ANY
