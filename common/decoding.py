"""Reading JSON more strictly than `json` does, and into more types than msgspec knows."""

import json
from collections.abc import Callable, Iterable
from pathlib import PurePath
from typing import Any

import msgspec


class RepeatedKey(ValueError):
    """An object gives one key twice, and either value could be the one that was meant."""


def once_each(pairs: Iterable[tuple[str, Any]], matters: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """Make a dict, or raise RepeatedKey. A key for which `matters` is false may repeat, and keeps its last value."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and (matters is None or matters(key)):
            raise RepeatedKey(f"the key {key!r} is given twice in one object")
        values[key] = value
    return values


def parse_strictly(text: str | bytes, matters: Callable[[str], bool] | None = None) -> Any:
    return json.loads(text, object_pairs_hook=lambda pairs: once_each(pairs, matters))


def decode_model_or_path(kind: Any, value: Any) -> object:
    """A msgspec hook for pydantic models and paths. It leaves the value of any other type as it is."""
    if hasattr(kind, "model_validate_json"):
        return kind.model_validate_json(msgspec.json.encode(value))
    return kind(value) if issubclass(kind, PurePath) else value
