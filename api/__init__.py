"""Jalon: workflows and agents that can be killed anywhere and picked up where they stood."""

from jalon.journal.errors import JalonError, JournalError
from jalon.journal.pruned import RunPruned
from jalon.journal.values.registry import register_type
from jalon.statemachine.agents.entry import agent
from jalon.statemachine.core.budgets import Limits
from jalon.statemachine.core.calls import Call
from jalon.statemachine.core.creation import start
from jalon.statemachine.core.declared import Machine
from jalon.statemachine.core.errors import Cancelled, InvalidInput, NotApplied, OutcomeUnknown, Refused
from jalon.statemachine.core.failures import Expired, Rejected, StepFailed
from jalon.statemachine.core.flights import current
from jalon.statemachine.core.groups import gather, parallel, race
from jalon.statemachine.core.recorded import log, now, patched, uuid
from jalon.statemachine.core.requests import Approval, approve, ask
from jalon.statemachine.core.retry import Retry
from jalon.statemachine.core.runs import Request, Run
from jalon.statemachine.core.steps import step
from jalon.statemachine.core.waits import signal, sleep
from jalon.statemachine.core.workflows import workflow
from jalon.statemachine.engine import Engine, run
from jalon.statemachine.strategies.entry import program

__all__ = [
    "Approval",
    "Call",
    "Cancelled",
    "Engine",
    "Expired",
    "InvalidInput",
    "JalonError",
    "JournalError",
    "Limits",
    "Machine",
    "NotApplied",
    "OutcomeUnknown",
    "Refused",
    "Rejected",
    "Request",
    "Retry",
    "Run",
    "RunPruned",
    "StepFailed",
    "agent",
    "approve",
    "ask",
    "current",
    "gather",
    "log",
    "now",
    "parallel",
    "patched",
    "program",
    "race",
    "register_type",
    "run",
    "signal",
    "sleep",
    "start",
    "step",
    "uuid",
    "workflow",
]
