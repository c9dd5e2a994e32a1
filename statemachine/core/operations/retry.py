"""Retry policies. Tenacity computes each wait; the journal keeps the count and the wake time."""

import dataclasses
from typing import Final

from jalon.common.times import SECOND
from jalon.statemachine.core.clock import Duration, to_microseconds
from jalon.statemachine.core.errors import InvalidInput, NotApplied

_DAY_SECONDS: Final = 86400
_DAY_US: Final = _DAY_SECONDS * SECOND


@dataclasses.dataclass(frozen=True)
class Retry:
    """A retry policy, for the `retries` option of a step.

    If the error has a `retry_after` attribute, in seconds, Jalon waits at least that long, up to a day.

    Attributes:
        retries: The most attempts to make after the first.
        wait: The wait before the first retry.
        factor: Each later wait is this many times longer than the one before.
        max_wait: The longest wait.
        jitter: A random time of up to this much is added to each wait.
        on: The exception class or classes to retry. `NotApplied` is always included.
    """

    retries: int = 3
    _: dataclasses.KW_ONLY
    wait: Duration = 0.25
    factor: float = 2
    max_wait: Duration = "1h"
    jitter: Duration = 0
    on: type[BaseException] | tuple[type[BaseException], ...] = Exception

    def __post_init__(self) -> None:
        if type(self.retries) is not int or self.retries < 0:
            raise InvalidInput(f"retries must be a whole number from 0 or a jalon.Retry, not {self.retries!r}.")
        for duration in (self.wait, self.max_wait, self.jitter):
            to_microseconds(duration)

    def wait_after(self, failures: int, error: BaseException) -> int | None:
        """Microseconds to wait after this many failures, the last being `error`; None to give up."""
        if not self.retries:
            return None
        import tenacity

        longest_us = max(to_microseconds(self.max_wait), to_microseconds(self.wait))
        growing = tenacity.wait_exponential(to_microseconds(self.wait) / SECOND, longest_us / SECOND, self.factor)
        policy = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.retries + 1),
            retry=tenacity.retry_if_exception_type(self.on) | tenacity.retry_if_exception_type(NotApplied),
            wait=growing + tenacity.wait_random(0, to_microseconds(self.jitter) / SECOND),
        )
        state = tenacity.RetryCallState(policy, None, (), {})
        state.attempt_number = failures
        state.set_exception((type(error), error, None))
        if not policy.retry(state) or policy.stop(state):
            return None
        return max(min(to_microseconds(policy.wait(state)), longest_us), retry_after_us(error))


def retry_after_us(error: object) -> int:
    """The wait that an error asks for, up to a day. It is 0 if it asks for none, or for one that can't be read."""
    asked = getattr(error, "retry_after", None)
    try:
        return min(to_microseconds(min(asked, _DAY_SECONDS) if isinstance(asked, int | float) else asked or 0), _DAY_US)
    except InvalidInput:
        return 0
