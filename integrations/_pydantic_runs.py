"""A check in front of `Agent.iter`, by which every run of a Pydantic AI agent starts.

An agent without the Durable capability would be paid again at each resume. Outside a workflow, calls are passed on.
"""

import dataclasses
import datetime
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Final, cast

from pydantic_ai import Agent, RunContext
from pydantic_ai import messages as parts
from pydantic_ai._utils import override_now_utc
from pydantic_ai.capabilities import AbstractCapability

import jalon
from jalon.integrations import _agents, _turns
from jalon.integrations._pydantic_messages import Prompts, reply_of


@dataclasses.dataclass
class _Run:
    """Its id and time go into its messages. They must not vary, or no step could be given those."""

    run_id: str
    # When the run began, or the latest response came.
    time: datetime.datetime
    prompts: Prompts = dataclasses.field(default_factory=Prompts)

    def now(self) -> datetime.datetime:
        return self.time if _agents.where() == "embedded" else datetime.datetime.now(datetime.UTC)


RUN: Final[ContextVar[_Run]] = ContextVar("jalon agent run")


def checked(start_run: Any, durability: Any) -> Any:
    @asynccontextmanager
    async def recorded(session: _agents.Session, *args: Any, **options: Any) -> AsyncIterator[Any]:
        own = session.child("stamps")
        id, time = await own.keyed("id", jalon.uuid()), await own.keyed("time", jalon.now())
        token = RUN.set(state := _Run(str(id), time))
        try:
            with override_now_utc(state.now):
                async with start_run(*args, **options) as agent_run:
                    yield agent_run
        finally:
            RUN.reset(token)

    @functools.wraps(start_run)
    def iter(agent: Agent[Any, Any], *args: Any, **options: Any) -> Any:
        if (place := _agents.where()) == "outside":
            return start_run(agent, *args, **options)
        if place == "step":
            counted = [*(options.get("capabilities") or ()), _Counted()]
            return start_run(agent, *args, **options | {"capabilities": counted})
        if durability.from_agent(agent) is None:
            raise jalon.InvalidInput(
                f"The agent {agent.name or 'with no name'} was called outside any step, so each resume would pay for "
                "it again. Give it capabilities=[Durable()]."
            )
        return recorded(cast(_agents.Session, _agents.current_session()), agent, *args, **options)

    return iter


class _Counted(AbstractCapability[Any]):
    """An agent that a step calls has no steps of its own, and that step is charged for it."""

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: parts.ModelResponse
    ) -> parts.ModelResponse:
        added = _turns.added_by(Prompts().convert(request_context.messages), is_first=ctx.run_step <= 1)
        _turns.record((ctx.agent and ctx.agent.name) or "agent", ctx.run_id or "", added, reply_of(response))
        return response
