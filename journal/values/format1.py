"""The rule by which format 1 chose the form of an argument to digest. Paused runs rely on it, so never change it."""

import math
from datetime import datetime
from typing import Any, Final

from jalon.journal.values.canonical import fields_of, is_equal, is_model, plain

_JSON_TYPES: Final = frozenset({str, int, float, list, dict})


def seems_changed(given: Any, kept: Any) -> bool:
    """Whether `kept`, read from the JSON of `given`, differs from it by more than plain data becoming a record."""
    if isinstance(given, datetime) and isinstance(kept, datetime):
        return given.tzinfo != kept.tzinfo
    if is_equal(given, kept):
        return False
    if isinstance(given, float) and not math.isfinite(given):
        return True
    if (pairs := _pair_parts(given, kept)) is not None:
        return any(seems_changed(*pair) for pair in pairs)
    if type(given) in _JSON_TYPES and type(kept) not in (str, bytes, int, float, list, dict):
        return _lacks_a_key(given, plain(kept))
    return True


def _pair_parts(given: Any, kept: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(given, list | tuple) and isinstance(kept, list | tuple):
        is_paired = len(given) == len(kept) and type(given) in (list, type(kept))
        return list(zip(given, kept, strict=True)) if is_paired else None
    if isinstance(given, dict) and isinstance(kept, dict):
        is_paired = len(given) == len(kept)
        return list(zip([*given, *given.values()], [*kept, *kept.values()], strict=True)) if is_paired else None
    kind: type = type(given)
    if type(given) is not type(kept):
        return None
    if is_model(kind):
        return [(dict(given), dict(kept))]
    fields = fields_of(kind)
    return None if fields is None else [(getattr(given, f.attribute), getattr(kept, f.attribute)) for f in fields]


def _lacks_a_key(given: Any, kept: Any) -> bool:
    if isinstance(given, dict) and isinstance(kept, dict):
        return any(key not in kept or _lacks_a_key(item, kept[key]) for key, item in given.items())
    return isinstance(given, list) and isinstance(kept, list) and any(map(_lacks_a_key, given, kept))
