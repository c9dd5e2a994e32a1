"""Calling a tool's handler that is a Python function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jalon.providers.programs.vault import Vault

_CONTEXT = "context"


def call_function(fn: Callable[..., Any], request: Mapping[str, Any], vault: Vault) -> Any:
    """It gets the tool's arguments by name and, if it asks for `context`, the rest of what a process would."""
    arguments = request["arguments"]
    if _CONTEXT in arguments or _CONTEXT not in inspect.signature(fn).parameters:
        return fn(**arguments)
    return fn(**arguments, context={**request, "secrets": vault.values(request["secret_handles"])})


def misfit(fn: Callable[..., Any], parameters: list[str]) -> str | None:
    """Why it can't be called for a tool with these parameters. Known beforehand, this is no doubtful effect."""
    signature = inspect.signature(fn)
    try:
        signature.bind(**dict.fromkeys([*parameters, *{_CONTEXT} & signature.parameters.keys()]))
    except TypeError as error:
        return f"{fn.__name__} must take ({', '.join(parameters)}): {error}"
    return None
