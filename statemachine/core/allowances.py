"""Budgets for an interpreter: the limits in its own files, and its statements."""

from collections.abc import Mapping

from jalon.journal import entries as e
from jalon.statemachine.core.budgets import Budget
from jalon.statemachine.core.machine import Machine


def add_limits(machine: Machine, limits: Mapping[str, int], advice: str) -> None:
    """They hold beside those in force, so the lowest wins. `advice` says how to go on once one is reached."""
    if limits:
        machine.keep_within(Budget(machine.record, limits, None, advice))


def count_statements(machine: Machine, total: int) -> None:
    """Charge to max_steps those of a machine's `total` statements that are new. With no such limit, nothing is kept."""
    new = total - machine.record.statements
    lefts = [left for _, budget in machine.budgets if (left := budget.left("max_steps")) is not None]
    if new <= 0 or not lefts or machine.run.replay or machine.position <= machine.record.last_position:
        return
    machine.begin()
    if charged := max(min(new, *lefts), 0):
        machine.run.append(e.StatementsCounted(machine.path, machine.position, machine.record.statements + charged))
        for _, budget in machine.budgets:
            budget.spent["max_steps"] += charged
    if charged < new:
        # None is left, so this is refused.
        machine.begin("max_steps")
