"""Making outside text storable: a lone surrogate can be neither journaled nor sent."""

import json
import re
from typing import Any

_SURROGATE = re.compile("[\ud800-\udfff]")


def storable(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def storable_json(value: object) -> Any:
    """A copy that passes through JSON unchanged. NaN and infinity raise ValueError."""
    return json.loads(storable(json.dumps(value, ensure_ascii=False, allow_nan=False)))


def json_in(text: str) -> bytes:
    """Models put JSON in a code fence, whatever they are told."""
    fenced = None if text.lstrip().startswith(("{", "[", '"')) else re.search(r"```\w*\s(.*)```", text, re.DOTALL)
    return (fenced[1] if fenced else text).encode()
