"""What a model with no tools is asked about an agent's work, and how its answer is read."""

from collections.abc import Sequence
from typing import Final, TypeVar

import msgspec
from msgspec import Struct

from jalon.providers.models.errors import Retryable
from jalon.providers.models.messages import Message
from jalon.providers.text import json_in
from jalon.statemachine.agents import prompts
from jalon.statemachine.agents.digests import digest, shortened
from jalon.statemachine.agents.speaking import Speaker
from jalon.statemachine.core.frontend import Retry

T = TypeVar("T")

# Fewer than the agent's own: its result is ready, and only waits for an opinion.
_CRITIC_RETRY: Final = Retry(2, wait=0.5, jitter=0.25, on=Retryable)
_RECENT_WORK_CHARACTERS: Final = 40_000
# What models write in place of an empty list.
_NOTHING: Final = ("", "none", "n/a")


class Critique(Struct, frozen=True):
    passed: bool | None = None
    corrections: list[str] | str | None = None

    def __post_init__(self) -> None:
        if self.passed is None and self.corrections is None:
            raise ValueError("it holds no verdict")

    @property
    def faults(self) -> str:
        """Empty if the result passes. One that needs corrections doesn't, whatever `passed` says."""
        listed = [self.corrections] if isinstance(self.corrections, str) else self.corrections or []
        text = "\n".join(f"- {correction}" for correction in listed if correction.strip(" .\n").lower() not in _NOTHING)
        return text or "- The critic gave no reason." * (self.passed is False)


class Verdict(Struct, frozen=True, omit_defaults=True):
    """Models leave out what doesn't apply, or give null for it."""

    complete: bool | None = None
    blocked: bool | None = None
    reason: str | None = None
    follow_up: str | None = None

    def __post_init__(self) -> None:
        if self.complete is None and self.blocked is None:
            raise ValueError("it holds no verdict")


class Frequency(Struct, frozen=True):
    """How often a task says to repeat it. `words` is the part of the task that says so."""

    every: str | None = None
    cron: str | None = None
    tz: str | None = None
    words: str | None = None


async def criticise(speaker: Speaker, task: str, result: str) -> Critique | None:
    """None if its answer can't be read. Raises StepFailed if it can't be reached."""

    def brief(room: int) -> str:
        return prompts.sections({"Task": task, "Result": shortened(result, room)})

    return _read(await speaker.consult("critic", prompts.CRITIC, brief, _CRITIC_RETRY), Critique)


async def verify(speaker: Speaker, objective: str, work: Sequence[Message]) -> Verdict:
    """An answer that can't be read leaves the goal unfinished."""

    def brief(room: int) -> str:
        recent = digest(work, min(room, _RECENT_WORK_CHARACTERS))
        return prompts.sections({"Objective": objective, "Recent work": recent})

    verdict = _read(await speaker.consult("verifier", prompts.VERIFIER, brief), Verdict)
    return verdict or Verdict(False, reason="The verifier's answer could not be read.")


async def read_frequency(speaker: Speaker, task: str) -> Frequency | None:
    return _read(await speaker.consult("interval", prompts.INTERVAL, lambda room: shortened(task, room)), Frequency)


def _read(text: str, kind: type[T]) -> T | None:
    data = json_in(text)
    try:
        return msgspec.json.decode(data[data.find(b"{") : data.rfind(b"}") + 1], type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None
