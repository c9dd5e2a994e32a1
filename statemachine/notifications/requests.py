"""An open request as programs get it: the same from the command line, over HTTP and in `onRequest`."""

import shlex
from collections.abc import Callable
from typing import Any, Final

from jalon.statemachine.core.views.run import Request

# Writes a command line, from its verb, a run's id and the rest.
Command = Callable[[str, str, str], str]

_WAYS: Final = {
    "approval": ("approve", ["", " --deny"]),
    "question": ("reply", [" TEXT"]),
    "doubt": ("resolve", [" --applied JSON", " --retry", " --fail"]),
}


def answer_commands(request: Request, command: Command) -> list[str]:
    verb, ways = _WAYS[request.kind]
    if request.role:
        ways = [f" --role {shlex.quote(request.role)}", *ways[1:]]
    return [command(verb, request.run, f"{request.id}{way}") for way in ways]


def request_json(request: Request, command: Command) -> dict[str, Any]:
    return request.to_json() | {"command": answer_commands(request, command)[0]}
