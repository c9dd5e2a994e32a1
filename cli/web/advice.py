"""The engine's errors advise a person at a shell. A caller of the API gets the same advice in its own terms."""

import re
from typing import Final

_ENDINGS: Final = {
    r"jalon workflows --all": "GET /api/runs",
    r"jalon schedule list": "GET /api/schedules",
    r"Give more of the id\.": "Give a whole id, or a name.",
    r"`jalon approve`\.": "`approve`.",
    r"`jalon reply`\.": "`text` or `value`.",
    r"`jalon resolve`\.": "`applied`, `retry` or `fail`.",
    r"say so with --role\.": "list it in `roles`.",
    r"with --as NAME\.": "with their name as `by`.",
    r"jalon cancel .+ --no-clean-up": '{"cleanUp": false}',
    r" Follow it with: jalon workflow .+ --watch": "",
}


def for_the_api(message: str) -> str:
    for ending, instead in _ENDINGS.items():
        message = re.sub(f"{ending}$", instead, message)
    return message
