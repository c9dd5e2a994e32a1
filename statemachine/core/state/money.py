"""Amounts of money. They are summed as whole billionths, so that 5,000 times 0.002 is exactly 10."""

import math
from decimal import Decimal
from numbers import Real
from typing import Final

from jalon.statemachine.core.errors import InvalidInput

Money = float | Decimal

# The limit, and the name under which a machine's spending is kept.
COST: Final = "max_cost"
_NANOS: Final = 10**9
_MOST: Final = 10**15


def read_amount(given: object, what: str) -> float:
    is_number = isinstance(given, (float, Decimal, Real)) and not isinstance(given, bool)
    try:
        amount = float(given) if is_number else math.nan  # type: ignore[arg-type]
    except (OverflowError, ValueError):
        amount = math.nan
    if not 0 <= amount < _MOST:
        raise InvalidInput(f"{what} must be a finite number from 0, such as 0.002, not {given!r:.80}.")
    return amount


def to_nanos(amount: float) -> int:
    return round(Decimal(repr(amount)) * _NANOS)


def from_nanos(nanos: int) -> float:
    return nanos / _NANOS


def show_amount(amount: float) -> str:
    """With two decimals, or as many as it takes to show a small one."""
    whole, _, fraction = f"{amount:,.{2 if amount >= 100 else 4 if amount >= 0.01 else 9}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"
