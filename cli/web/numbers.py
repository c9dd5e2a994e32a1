"""Text in which no number is broken across lines, where it would read as two."""

import re
from typing import Final

from markupsafe import Markup, escape

from jalon.cli.terminal import safe

_NUMBER: Final = re.compile(r"(\d(?:[\d.,\u00a0\u202f]| (?=\d{3}\b)){0,28}\d)")


def whole_numbers(text: str) -> Markup:
    parts = enumerate(map(escape, map(safe, _NUMBER.split(text))))
    return Markup("".join(f'<span class="whole">{part}</span>' if at % 2 else part for at, part in parts))
