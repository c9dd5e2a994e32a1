"""Limits, and what a machine's subtree has spent of them."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Final

from jalon.common.times import earliest
from jalon.journal.format.entries import Failure, LimitValues
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.money import COST, Money, read_amount, to_nanos
from jalon.statemachine.core.state.records import MachineRecord, Operation, StepRecord, walk

UNLIMITED: Final = 2**53
# What each attempt of a step asks for. No limit has this name, but `max_cost` refuses it once the money is spent.
ATTEMPTS: Final = "attempts"
# Likewise for `max_tokens`, and a step that may call a model any number of times.
USES_TOKENS: Final = "uses_tokens"
HOST_LIMITS: Final = {
    "max_branches": 1024,
    "max_external_calls": 16,
    "max_group_entries": UNLIMITED,
    "max_group_bytes": UNLIMITED,
}

_CODES: Final = {
    "max_steps": "StepBudgetExceeded",
    "max_tool_calls": "ToolCallBudgetExceeded",
    "max_agent_invocations": "AgentInvocationBudgetExceeded",
    "max_provider_calls": "AgentDecisionProviderBudgetExceeded",
    "max_tokens": "TokenBudgetExceeded",
    "max_cost": "CostBudgetExceeded",
    "max_run_ms": "RunTimeBudgetExceeded",
    "max_branches": "ParallelBranchLimitExceeded",
    "max_group_entries": "ParallelJournalLimitExceeded",
    "max_group_bytes": "ParallelCheckpointLimitExceeded",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits on a workflow and everything that it calls.

    Give them to `@jalon.workflow`, or when you start or resume a run. The last four apply to a whole run, so a workflow
    can't declare them.

    Attributes:
        max_steps: Steps. A retried step counts once.
        max_tool_calls: Agents' calls to tools.
        max_agent_invocations: Launches of agents.
        max_provider_calls: Calls to models and to programs' decision providers.
        max_tokens: Tokens. This is checked before each model call, so calls in progress can exceed it.
        max_cost: Money. This is checked before each attempt of a step, so attempts in progress can exceed it.
        max_run_ms: Milliseconds, not counting time spent waiting.
        max_rounds: Rounds of an agent's goal or loop.
        max_branches: Live branches, including nested ones. The default is 1,024.
        max_external_calls: Steps in progress at once. Further steps wait their turn. The default is 16, which a wider
            group raises.
        max_group_entries: The journal entries of one group.
        max_group_bytes: The size of one group's journal entries.
    """

    max_steps: int | None = None
    max_tool_calls: int | None = None
    max_agent_invocations: int | None = None
    max_provider_calls: int | None = None
    max_tokens: int | None = None
    max_cost: Money | None = None
    max_run_ms: int | None = None
    max_rounds: int | None = None
    max_branches: int | None = None
    max_external_calls: int | None = None
    max_group_entries: int | None = None
    max_group_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.as_dict().items():
            least = int(name in HOST_LIMITS)
            if name != COST and (type(value) is not int or not least <= value < UNLIMITED):
                raise InvalidInput(f"The limit {name} must be a whole number from {least}, not {value!r}.")

    def as_dict(self) -> LimitValues:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | {COST: read_amount(given[COST], "The limit max_cost")} if COST in given else given


LIMIT_NAMES: Final = tuple(field.name for field in dataclasses.fields(Limits))


class Budget:
    """What one machine may spend. It is counted from the journal, so a restart refunds nothing."""

    def __init__(
        self, record: MachineRecord, limits: Mapping[str, float], deadline: int | None, advice: str = ""
    ) -> None:
        self._record = record
        self._limits = limits
        self._advice = advice
        self.deadline = deadline
        self.is_timed = deadline is not None or "max_run_ms" in limits
        self.spent = count_spending(record)

    def refusal(self, names: tuple[str, ...]) -> Failure | None:
        """Why one more unit of each of `names` can't be had, if it can't."""
        # Tokens are known only afterwards: a call to a model is refused once they are all spent.
        for name in (*names, "max_tokens") if "max_provider_calls" in names or USES_TOKENS in names else names:
            if name in self._limits and self.spent[name] >= self._limits[name]:
                return exceeded(self._record, name, self._limits[name], self._advice)
        if COST in self._limits and ATTEMPTS in names and self.spent[COST] >= to_nanos(self._limits[COST]):
            return exceeded(self._record, COST, self._limits[COST], self._advice)
        return None

    def bounds(self, name: str) -> bool:
        return name in self._limits

    def left(self, name: str) -> int | None:
        return int(self._limits[name]) - self.spent[name] if name in self._limits else None

    def runs_out_at(self, now: int) -> int | None:
        if "max_run_ms" not in self._limits or self._record.state != "running":
            return self.deadline
        left = int(self._limits["max_run_ms"]) * 1000 - self._record.running_time(now)
        return earliest(self.deadline, now + left)

    def time_failure(self, now: int) -> Failure:
        if self.deadline is None or now < self.deadline:
            return exceeded(self._record, "max_run_ms", self._limits["max_run_ms"], self._advice)
        return Failure(
            "timeout",
            f"{self._record.name} ran past its time-out",
            type="TimeoutError",
            classes=("builtins:TimeoutError", "builtins:Exception"),
            note="Give it more time with: resume --timeout 30m" if self._record.path == "/" else "",
        )


def count_spending(top: Operation) -> Counter[str]:
    spent: Counter[str] = Counter()
    for operation in walk(top):
        add_spending(operation, spent)
    return spent


def add_spending(operation: Operation, spent: Counter[str] | defaultdict[str, int]) -> None:
    """Add what this operation has spent, without the operations under it."""
    if isinstance(operation, StepRecord) and operation.intent.attempt:
        spent["max_steps"] += 1
        spent[operation.intent.counts_toward] += 1
        spent["max_tokens"] += operation.tokens
    elif isinstance(operation, MachineRecord):
        spent[operation.counts_toward] += 1
        spent["max_steps"] += operation.statements
        for limit, count in operation.spent.items():
            spent[limit] += count


def exceeded(machine: MachineRecord, name: str, limit: float, advice: str = "") -> Failure:
    where = f"with: resume --limit {name}=N" if machine.path == "/" else "where it is declared, then resume"
    message = f"{machine.name} reached its limit {name}={str(limit).removesuffix('.0')}"
    return Failure("budget", message, type=_CODES.get(name, "BudgetExceeded"), note=advice or f"Raise it {where}")
