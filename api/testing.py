"""Test workflows with a clock that you advance, scripted answers, and a crash at every point."""

from jalon.statemachine.testing.engine import Engine
from jalon.statemachine.testing.script import Script
from jalon.statemachine.testing.sweep import SweepFailed, SweepReport, crash_sweep

__all__ = ["Engine", "Script", "SweepFailed", "SweepReport", "crash_sweep"]
