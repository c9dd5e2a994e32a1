"""What one execution of an agent may use: its steps, and the ceiling on steps, tool calls and its own time."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

from jalon.common.times import SECOND
from jalon.journal.values.codec import Codec
from jalon.statemachine.agents.occasions import occasion
from jalon.statemachine.agents.role import Role
from jalon.statemachine.core.frontend import clock_us, machine_record, remember

_MICROSECONDS: Final = Codec(int)


class Allowance:
    """`cut_short` names the bound that was reached, once one is."""

    def __init__(self, role: Role) -> None:
        self._ceiling = role.setup.ceiling
        self._own_steps = role.steps
        self._excluded_us = 0
        self.steps = self._tool_calls = 0
        self.cut_short: str | None = None

    async def renew(self) -> None:
        """For another execution in the same machine, which a person has asked for."""
        self.steps, self._tool_calls, self.cut_short = 0, 0, None
        self._excluded_us = await _record_running_us()

    def take_tool_calls(self, wanted: int) -> int:
        granted = min(wanted, self._ceiling.tool_calls - self._tool_calls)
        self._tool_calls += granted
        return granted

    @asynccontextmanager
    async def excluding_sub_agents(self) -> AsyncIterator[None]:
        """Don't count the time spent in this block, which belongs to the agent's sub-agents."""
        before = await _record_running_us()
        yield
        self._excluded_us += await _record_running_us() - before

    async def is_spent(self) -> bool:
        self.cut_short = await occasion("cut short", self._bound_reached)
        return self.cut_short is not None

    def _bound_reached(self) -> str | None:
        ceiling = self._ceiling
        if self.steps >= min(self._own_steps, ceiling.steps):
            is_own = self._own_steps <= ceiling.steps
            return f"its {self._own_steps} steps" if is_own else f"the ceiling of {ceiling.steps} steps"
        if self._tool_calls >= ceiling.tool_calls:
            return f"the ceiling of {ceiling.tool_calls} tool calls"
        if _running_us() - self._excluded_us >= ceiling.seconds * SECOND:
            return f"the ceiling of {ceiling.seconds:g} seconds"
        return None


def _running_us() -> int:
    """The core counts neither waits nor downtime."""
    return machine_record().running_time(clock_us())


async def _record_running_us() -> int:
    return await remember("time at work", _MICROSECONDS, _running_us())
