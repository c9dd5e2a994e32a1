"""Reading a text or JSON file that a user wrote, with errors that say how to correct it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jalon.common.decoding import RepeatedKey, parse_strictly

MAX_FILE_BYTES = 1_000_000


class InvalidFile(Exception):
    """Its message names the file, the line where one is known, the cause and the next step."""


def read_text(path: Path) -> str:
    """Its text, with any byte-order mark dropped and `\\n` for every line end."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise InvalidFile(f"{path} is not a file. Give the path of one.")
        if size > MAX_FILE_BYTES:
            raise InvalidFile(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Shorten it.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidFile(f"{path} can't be read: {error.strerror}. Check its path and permissions.") from None
    except UnicodeDecodeError:
        raise InvalidFile(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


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
