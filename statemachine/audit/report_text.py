"""A run's text in Markdown: always as code, where no link, tag or heading in it takes effect."""

import re
from typing import Final

import msgspec

# Controls but for tab and newline, and the marks that break lines or reorder text.
_HIDDEN: Final = re.compile("[^\t\n -~\xa0-\U0010ffff]|[\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def _visible(text: str) -> str:
    return _HIDDEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(text: str) -> str:
    """Within a line."""
    text = _visible(text).replace("\n", "\\n") or " "
    ticks, pad = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{pad}{text}{pad}{ticks}"


def block(value: msgspec.Raw, most_characters: int | None = None) -> str:
    """A stored value on lines of its own: text bare, anything else as JSON."""
    is_text = bytes(value).lstrip().startswith(b'"')
    text = msgspec.json.decode(value, type=str) if is_text else msgspec.json.format(bytes(value)).decode()
    if most_characters is not None and len(text) > most_characters:
        text = f"{text[:most_characters]}\n… ({len(text) - most_characters:,} more characters)"
    fence = _ticks(text, 3)
    return f"{fence}{'text' if is_text else 'json'}\n{_visible(text)}\n{fence}\n"
