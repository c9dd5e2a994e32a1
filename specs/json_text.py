"""Reading JSON that a person wrote. A repeated key is an error, since either value could be the one meant."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jalon.specs.errors import InvalidFile


class RepeatedKey(ValueError):
    pass


def _every_key(key: str) -> bool:
    return True


def once_each(pairs: Iterable[tuple[str, Any]], matters: Callable[[str], bool] = _every_key) -> dict[str, Any]:
    """Raises RepeatedKey. A key that doesn't matter keeps its last value."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and matters(key):
            raise RepeatedKey(f"the key {key!r} is given twice in one object")
        values[key] = value
    return values


def parse_object(text: str | bytes, path: Path, matters: Callable[[str], bool] = _every_key) -> dict[str, Any]:
    """The object that a file's content holds, or InvalidFile."""
    try:
        document = json.loads(text, object_pairs_hook=lambda pairs: once_each(pairs, matters))
    except RepeatedKey as error:
        raise InvalidFile(f"{path}: {error}. Merge the two, or keep one.") from None
    except UnicodeDecodeError:
        raise InvalidFile(f"{path}: it is not UTF-8. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidFile(f"{path}: it is empty. Write {{}} for no entries.") from None
        raise InvalidFile(
            f"{path}:{error.lineno}: this is not valid JSON: {error.msg} (column {error.colno}). "
            "Write straight double quotes, no comments and no trailing commas."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidFile(f"{path}: it is nested too deeply or holds too long a number. Simplify it.") from None
    if not isinstance(document, dict):
        raise InvalidFile(f"{path}: it holds no JSON object. Put its entries between {{ and }}, by name.")
    return document


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes(), path)
    except OSError as error:
        raise InvalidFile(f"{path}: {error.strerror}. Check the path.") from None
