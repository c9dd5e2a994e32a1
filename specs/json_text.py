"""Reading a JSON file that a person wrote, with errors that say how to correct it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jalon.common.decoding import RepeatedKey, parse_strictly
from jalon.specs.errors import InvalidFile


def parse_object(text: str | bytes, path: Path, matters: Callable[[str], bool] | None = None) -> dict[str, Any]:
    """The object that a file's content holds, or InvalidFile."""
    try:
        document = parse_strictly(text, matters)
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
