"""Autonomy tiers: the four things that they change, and the ceiling that none of them moves."""

from typing import Final, Literal, NamedTuple

from msgspec import Struct

TierName = Literal["assisted", "supervised", "bounded_autonomous", "long_autonomous"]


class Tier(NamedTuple):
    has_gate: bool
    is_verified: bool
    is_persistent: bool
    steps: int


TIERS: Final[dict[TierName, Tier]] = {
    "assisted": Tier(has_gate=True, is_verified=False, is_persistent=False, steps=100),
    "supervised": Tier(has_gate=True, is_verified=True, is_persistent=True, steps=200),
    "bounded_autonomous": Tier(has_gate=False, is_verified=True, is_persistent=True, steps=300),
    "long_autonomous": Tier(has_gate=False, is_verified=True, is_persistent=True, steps=500),
}
DEFAULT_TIER: Final[TierName] = "assisted"
CHOICES: Final = "assisted, supervised, bounded_autonomous or long_autonomous"


class Ceiling(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """On one execution of one agent. `seconds` leaves out its waits for people and sub-agents."""

    steps: int = 100
    tool_calls: int = 200
    seconds: float = 1200

    def __post_init__(self) -> None:
        if not all(0 < value < 2**53 for value in (self.steps, self.tool_calls, self.seconds)):
            raise ValueError("each must be above 0")


def tier_named(text: object) -> TierName | None:
    name = str(text).strip().lower().replace("-", "_")
    return next((tier for tier in TIERS if tier == name), None)
