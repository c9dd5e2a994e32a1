"""Schedules of faults: plain lines of text, and the Hypothesis strategy that draws them.

A fault is placed by a step, and not by a count from the run's start, so that taking one out leaves the others where
they were. That is what lets a failing schedule shrink to the fewest.
"""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Final, NamedTuple

from jalon.common.wording import missing_extra
from jalon.statemachine.core.errors import InvalidInput

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

DELAY: Final = "delay"
KINDS: Final = ("crash", "stop", "takeover", "failed write", "cancel")
_AT_A_POINT: Final = re.compile(r"(?P<kind>[a-z ]+?) at (?:step (?P<step>[0-9]{1,9}), )?point (?P<size>[0-9]{1,9})")
_DELAYED: Final = re.compile(rf"(?P<kind>{DELAY}) step (?P<step>[0-9]{{1,9}}) by (?P<size>[0-9]{{1,2}})")
# The simplest comes first, since shrinking moves towards it.
_USUAL: Final = ("crash",) * 4 + (DELAY,) * 3 + ("stop", "takeover", "failed write")
_MOST_FAULTS: Final = 12
_LONGEST_DELAY: Final = 4


class Fault(NamedTuple):
    """It falls once `size` points have passed since `step` started, or since the last fault if that came later.

    It is dropped if the next step starts first, unless it names no step. A delay instead starts its step late.
    """

    kind: str
    step: int | None
    size: int

    def __str__(self) -> str:
        if self.kind == DELAY:
            return f"{DELAY} step {self.step} by {self.size}"
        return f"{self.kind} at {f'step {self.step}, ' * (self.step is not None)}point {self.size}"


def read_schedule(schedule: Sequence[str], kinds: Collection[str]) -> list[Fault]:
    example = "['crash at step 1, point 2', 'delay step 2 by 1']"
    if not isinstance(schedule, list | tuple):
        raise InvalidInput(f"A schedule is a list that faults() has drawn, such as {example}, not {schedule!r:.80}.")
    found = []
    for line in schedule:
        match = isinstance(line, str) and (_DELAYED.fullmatch(line) or _AT_A_POINT.fullmatch(line))
        if not match or (match.re is _AT_A_POINT and match["kind"] not in kinds):
            raise InvalidInput(f"{line!r:.80} is not a fault. Write them as in {example}, with: {', '.join(kinds)}.")
        found.append(Fault(match["kind"], int(match["step"]) if match["step"] else None, int(match["size"])))
    return found


def draw_schedules(
    kinds: Sequence[str], steps: "SearchStrategy[int | None]", points: "SearchStrategy[int]", least: int, most: int
) -> "SearchStrategy[list[str]]":
    """A kind that is listed more often is drawn more often."""
    from hypothesis import strategies as st

    def make(kind: str, step: int | None, size: int) -> Fault:
        return Fault(kind, step or 1, 1 + size % _LONGEST_DELAY) if kind == DELAY else Fault(kind, step, size)

    drawn = st.lists(st.builds(make, st.sampled_from(kinds), steps, points), min_size=least, max_size=most)
    return drawn.map(lambda faults: [str(fault) for fault in sorted(faults, key=lambda fault: fault.step or 0)])


def _mostly_low(*limits: int) -> list[int]:
    """The numbers from 0 to each limit, repeated so that each such range is drawn about as often."""
    return sorted(number for limit in limits for number in range(limit + 1) for _ in range(limits[-1] // limit))


def faults(*, cancel: bool = False, steps: int | None = None) -> "SearchStrategy[list[str]]":
    """Return a Hypothesis strategy that generates schedules of faults for `run_with_faults`.

    The faults are crashes, stops, takeovers, failed writes, and delays that change the order in which branches end.
    This needs the `hypothesis` extra.

    Args:
        cancel: Also generate cancellations.
        steps: About how many steps the run has. Without it, most faults are placed in the first few steps.
    """
    try:
        from hypothesis import strategies as st
    except ImportError as error:
        raise InvalidInput(missing_extra("jalon.testing.faults", "hypothesis", error)) from None
    if steps is not None and (type(steps) is not int or not 0 <= steps < 10**9):
        raise InvalidInput(f"steps is about how many steps the run has, such as 40, not {steps!r:.80}.")
    # One draw each, with no `one_of`: Hypothesis takes an item out of a list only if that is five draws at most.
    anywhere = st.sampled_from(_mostly_low(2, 5, 30)) if steps is None else st.integers(0, steps)
    points = st.sampled_from(_mostly_low(2, 5, 24))
    return draw_schedules(_USUAL + ("cancel",) * 2 * bool(cancel), anywhere, points, 0, _MOST_FAULTS)
