"""Which workflow or step is running in the current task or thread."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final

from jalon.journal.format.entries import StepStarted
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.scope import Scope


class StepContext:
    """What `jalon.current()` returns. `key` is the same for every attempt of one step of one run."""

    # A front end that hands secrets to the step sets this, to take them out of what the step logs.
    redact: Callable[[str], str] = str

    def __init__(self, scope: Scope, intent: StepStarted) -> None:
        execution = scope.execution
        self.run_id = execution.id
        self.key = intent.key
        self.attempt = intent.attempt
        self.resources = execution.services.resources
        self.name = intent.name
        self.effect = intent.effect
        self.scope = scope
        self.threads = execution.threads
        self.position = intent.position
        self.thread = threading.get_ident()
        # What it has handed to executors and is still running there.
        self.offloaded: set[asyncio.Future[Any]] | None = None


RUNNING: Final[ContextVar[Scope | StepContext | None]] = ContextVar("jalon", default=None)


def current() -> StepContext:
    """Inside a step: its `run_id`, `key`, `attempt` and `resources`."""
    running = RUNNING.get()
    if not isinstance(running, StepContext):
        raise InvalidInput("jalon.current() describes the running step, so it can only be called inside one.")
    return running


def current_scope() -> Scope:
    """The scope whose code, or whose step, is running."""
    running = RUNNING.get()
    assert running is not None, "only a run's code has a scope"
    return running.scope if isinstance(running, StepContext) else running
