"""More fields for the requests to a model, from an agent's header, the settings or the command line."""

import json
from typing import Any

Options = dict[str, Any]

# Jalon writes these, in one protocol or another.
_RESERVED = ("model", "messages", "input", "contents", "system", "instructions", "systemInstruction", "tools", "stream")
_MOST_CHARACTERS = 20_000


def read_model_options(given: object) -> Options:
    """Raises ValueError, with the cause. A null stays, to take away a weaker source's option."""
    if given is None:
        return {}
    if not isinstance(given, dict) or not all(isinstance(name, str) and name for name in given):
        raise ValueError('it gives each option its value, as in {"reasoning_effort": "high"}')
    if taken := [name for name in given if name in _RESERVED]:
        raise ValueError(f"Jalon sets `{taken[0]}` itself; leave it out")
    try:
        data = json.dumps(given, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"it must be plain JSON ({error})") from None
    if len(data) > _MOST_CHARACTERS:
        raise ValueError(f"it is over the limit of {_MOST_CHARACTERS:,} characters")
    return dict(json.loads(data))
