"""Test workflows with a clock that you advance, scripted answers, and crashes and other faults."""

from jalon.statemachine.testing.engine import Engine
from jalon.statemachine.testing.faults import faults
from jalon.statemachine.testing.judging import RecoveryFailed
from jalon.statemachine.testing.recovering import run_with_faults
from jalon.statemachine.testing.script import Script
from jalon.statemachine.testing.sweep import SweepFailed, SweepReport, crash_sweep

__all__ = [
    "Engine",
    "RecoveryFailed",
    "Script",
    "SweepFailed",
    "SweepReport",
    "crash_sweep",
    "faults",
    "run_with_faults",
]
