"""Turns LangGraph's `interrupt` into a request. The code that called it then runs again, and is given the answer.

An answer is given only to an `interrupt` with the value that the person saw.
"""

import asyncio
import dataclasses
import inspect
import itertools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Annotated, Any, Final, TypeVar

import msgspec
from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt

import jalon
from jalon.integrations import _agents
from jalon.integrations._langchain_messages import plain

T = TypeVar("T")


@dataclasses.dataclass
class Attempt:
    """One run of a node's or a tool's code."""

    # The values that were asked about, with the answers that this run has yet to take.
    answers: list[tuple[object, object]]
    has_called_graph: bool = False
    tasks: list[Any] = dataclasses.field(default_factory=list)

    async def finish(self, work: Awaitable[T]) -> T:
        """As in LangGraph, a `@task` that nobody awaits still runs to its end."""
        try:
            result = await work
        except Exception:
            await self._await_tasks()
            raise
        await self._await_tasks()
        return result

    async def _await_tasks(self) -> None:
        if self.tasks:
            await asyncio.gather(*map(asyncio.wrap_future, self.tasks), return_exceptions=True)


ATTEMPT: Final[ContextVar[Attempt]] = ContextVar("jalon attempt")


async def until_answered(session: _agents.Session, work: Callable[[], Awaitable[T]]) -> T:
    answers: list[tuple[object, object]] = []
    while True:
        token = ATTEMPT.set(attempt := Attempt(list(answers)))
        try:
            return await attempt.finish(work())
        except GraphInterrupt as interruption:
            asked = interruption.args[0][0]
            # LangGraph takes null for no answer, so that is asked for again.
            if (answer := await _answer(session, asked)) is not None:
                answers.append((plain(asked.value), answer))
        finally:
            ATTEMPT.reset(token)


class _StaysEmpty(list[Any]):
    def append(self, answer: object) -> None:
        pass


def with_answers(scratchpad: Any) -> Any:
    """A copy of a node's scratchpad that keeps no answers by position, since a node's tools share it."""
    return dataclasses.replace(scratchpad, resume=_StaysEmpty(), interrupt_counter=int, get_null_resume=_take_answer)


def _take_answer(consume: bool = False) -> object:
    frame, answers = inspect.currentframe(), ATTEMPT.get().answers
    # `interrupt` has no other way to show its value before it takes an answer.
    while frame and frame.f_code is not interrupt.__code__:
        frame = frame.f_back
    if frame is None or not answers:
        return None
    value = plain(frame.f_locals["value"])
    for at, (asked, _) in enumerate(answers):
        if asked == value:
            return answers.pop(at)[1]
    jalon.log(
        "interrupt was given another value than the one that was answered, so it asks again. "
        "If that value differs each time, work it out in an earlier node."
    )
    return None


async def _answer(session: _agents.Session, asked: Interrupt[Any]) -> object:
    """The human-in-the-loop middleware's interrupts are approvals, and any other is a question."""

    async def decide(number: int, action: dict[str, Any]) -> dict[str, str]:
        denial = await session.approve(str(number), action["name"], action["args"])
        return {"type": "reject", "message": denial} if denial else {"type": "approve"}

    match asked.value:
        case {"action_requests": list(actions), "review_configs": list(configs)} if all(map(_is_yes_or_no, configs)):
            return {"decisions": list(await asyncio.gather(*itertools.starmap(decide, enumerate(actions))))}
        case {"type": "tool_approval", "name": str(), "args": dict()} if _allows_yes_and_no(asked.response_schema):
            return await decide(0, asked.value)
    schema = asked.response_schema if isinstance(asked.response_schema, dict) else None
    kind = Annotated[Any, msgspec.Meta(extra_json_schema=schema)] if schema else Any
    return await session.keyed("question", jalon.ask(plain(asked.value), kind))


def _is_yes_or_no(config: dict[str, Any]) -> bool:
    return {"approve", "reject"} <= set(config["allowed_decisions"])


def _allows_yes_and_no(schema: Any) -> bool:
    return {"approve", "reject"} <= set((schema or {}).get("discriminator", {}).get("mapping", ()))
