"""Jalon: workflows and agents that can be killed anywhere and picked up where they stood."""

from jalon.journal.errors import JalonError, JournalError
from jalon.journal.format.pruned import RunPruned
from jalon.journal.values.registry import register_type
from jalon.statemachine.agents.entry import agent
from jalon.statemachine.client import Client
from jalon.statemachine.core.engine.creation import start
from jalon.statemachine.core.errors import (
    Cancelled,
    Expired,
    InvalidInput,
    NotApplied,
    OutcomeUnknown,
    Refused,
    Rejected,
    StepFailed,
    UnknownRun,
)
from jalon.statemachine.core.operations.declared import Machine
from jalon.statemachine.core.operations.embed import embed, keyed
from jalon.statemachine.core.operations.groups import gather, parallel, race
from jalon.statemachine.core.operations.limiter import Limiter
from jalon.statemachine.core.operations.reporting import log, logger, status
from jalon.statemachine.core.operations.requests import Approval, approve, ask
from jalon.statemachine.core.operations.retry import Retry
from jalon.statemachine.core.operations.step import Step, step
from jalon.statemachine.core.operations.values import now, patched, uuid
from jalon.statemachine.core.operations.waits import signal, sleep
from jalon.statemachine.core.operations.workflow import workflow
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.context import current
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.views.run import Request, Run
from jalon.statemachine.engine import Engine, run
from jalon.statemachine.notifications.on_event import RunEvent
from jalon.statemachine.strategies.entry import program

__all__ = [
    "Approval", "Call", "Cancelled", "Client", "Engine", "Expired", "InvalidInput", "JalonError", "JournalError",
    "Limiter", "Limits", "Machine", "NotApplied", "OutcomeUnknown", "Refused", "Rejected", "Request", "Retry", "Run",
    "RunEvent", "RunPruned", "Step", "StepFailed", "UnknownRun", "agent", "approve", "ask", "current", "embed",
    "gather", "keyed", "log", "logger", "now", "parallel", "patched", "program", "race", "register_type", "run",
    "signal", "sleep", "start", "status", "step", "uuid", "workflow",
]  # fmt: skip
