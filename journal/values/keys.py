"""The keys by which a record is read from JSON, and how to find a key that reading would ignore."""

from contextlib import suppress
from typing import Any

from jalon.journal.values.canonical import class_name, fields_of, is_model, plain
from jalon.journal.values.registry import registered


def input_keys(kind: Any) -> dict[str, list[tuple[str | int, ...]]]:
    """For each field of a pydantic model or dataclass, the paths at which its validation looks for it."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    found = {}
    for name, field in kind.__pydantic_fields__.items():
        alias = field.validation_alias if config.get("validate_by_alias", True) else None
        choices = getattr(alias, "choices", [alias] if alias else [])
        paths = [tuple(getattr(choice, "path", [choice])) for choice in choices]
        is_by_name = not paths or config.get("validate_by_name") or config.get("populate_by_name")
        found[name] = [*paths, (name,)] if is_by_name else paths
    return found


def find_unknown_key(given: Any, kept: Any, where: str = "$") -> str | None:
    """Return the path of a key in `given` that left no trace in `kept`, which was read from it."""
    if given is kept or not isinstance(given, dict | list) or registered(type(kept)):
        return None
    if getattr(kept, "__pydantic_root_model__", False):
        return find_unknown_key(given, kept.root, where)
    if isinstance(given, list):
        pairs = enumerate(zip(given, kept, strict=False)) if isinstance(kept, list | tuple) else ()
        return next(filter(None, (find_unknown_key(*pair, f"{where}[{index}]") for index, pair in pairs)), None)
    parts = _by_key(kept)
    for key, item in given.items() if parts is not None else ():
        assert parts is not None
        if key not in parts and not (isinstance(kept, dict) and len(kept) == len(given)):
            return f"{where}.{key}"
        if found := find_unknown_key(item, parts.get(key), f"{where}.{key}"):
            return found
    return None


def _by_key(kept: Any) -> dict[Any, Any] | None:
    kind: type = type(kept)
    if isinstance(kept, dict):
        return kept | {str(plain(key, otherwise=class_name)): it for key, it in kept.items() if type(key) is not str}
    if hasattr(kind, "__pydantic_fields__"):
        return _pydantic_by_key(kept)
    if (fields := fields_of(kind)) is None:
        names = getattr(kind, "_fields", None) or [it.name for it in getattr(kind, "__attrs_attrs__", ())]
        return {name: getattr(kept, name, None) for name in names} or None
    tag = getattr(getattr(kind, "__struct_config__", None), "tag_field", None)
    return {tag: None} | {field.key: getattr(kept, field.attribute, None) for field in fields}


def _pydantic_by_key(kept: Any) -> dict[Any, Any]:
    kind = type(kept)
    parts = dict.fromkeys(getattr(kept, "model_extra", None) or ())
    if is_model(kind):
        # A model may be given back the extra keys that it writes, such as those of computed fields.
        own = {key for name, field in kind.model_fields.items() for key in (name, field.serialization_alias)}
        with suppress(Exception):
            parts |= dict.fromkeys(plain(kept).keys() - own)
    for name, paths in input_keys(kind).items():
        parts |= {path[0]: getattr(kept, name, None) if len(path) == 1 else None for path in paths}
    return parts
