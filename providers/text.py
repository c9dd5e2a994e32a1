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
