"""Checking and shortening text and JSON, to store or to show."""

import re
from typing import Final
from uuid import UUID

from msgspec import Raw

_MAX_MESSAGE_CHARACTERS: Final = 4000
_NOT_IN_A_LINE: Final = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def as_line(given: object, most: int) -> str | None:
    """Return a short line of text, or an id as one. None for anything else."""
    is_id = isinstance(given, UUID) or (type(given) is int and given.bit_length() < 256)
    text = str(given) if is_id else given
    if isinstance(text, str) and 0 < len(text) <= most and not _NOT_IN_A_LINE.search(text):
        # A member of a string enum becomes its value.
        return str.__str__(text)
    return None


def storable_text(text: str, limit: int = _MAX_MESSAGE_CHARACTERS) -> str:
    cut = text if len(text) <= limit else f"{text[:limit]}… ({len(text):,} characters)"
    return cut.encode(errors="backslashreplace").decode()


def excerpts_apart(one: Raw | bytes, other: Raw | bytes, lead: int = 200) -> tuple[str, str]:
    """Excerpts of two values, from a little before where they first differ."""
    same = next((at for at, (a, b) in enumerate(zip(bytes(one), bytes(other), strict=False)) if a != b), 0)
    start = max(same - lead, 0)
    cut = "…" if start else ""
    return cut + excerpt(bytes(one)[start:]), cut + excerpt(bytes(other)[start:])


def excerpt(data: Raw | bytes, limit: int = 512) -> str:
    text = bytes(memoryview(data)[:limit]).decode(errors="ignore")
    return text if len(data) <= limit else f"{text}…"
