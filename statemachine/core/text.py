"""Shortening text and JSON, to store or to show."""

from typing import Final

from msgspec import Raw

_MAX_MESSAGE_CHARACTERS: Final = 4000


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
