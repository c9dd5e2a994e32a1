"""What the running code knows about itself."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

from jalon.journal.format.entries import Effect
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.scope import Scope


class StepContext:
    """What `jalon.current()` gives. `key` is the same for every attempt of one step of one run."""

    def __init__(self, scope: Scope, position: int, name: str, key: str, attempt: int, effect: Effect) -> None:
        self.run_id = scope.execution.id
        self.key = key
        self.attempt = attempt
        self.resources = scope.execution.host.resources
        self.name = name
        self.effect = effect
        self.scope = scope
        self.position = position
        self.offloaded: set[asyncio.Future[Any]] = set()
        self.thread = threading.get_ident()
        # A front end that hands the step secrets takes them out of what it logs.
        self.redact: Callable[[str], str] = str


def current() -> StepContext:
    """Inside a step: its `run_id`, `key`, `attempt` and `resources`."""
    running = RUNNING.get()
    if not isinstance(running, StepContext):
        raise InvalidInput("jalon.current() describes the running step, so it can only be called inside one.")
    return running


# The machine whose code is running, or the step.
RUNNING: Final[ContextVar["Scope | StepContext | None"]] = ContextVar("jalon", default=None)
