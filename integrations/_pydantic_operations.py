"""Makes a step of each of Pydantic AI's durable operations: model calls, tool calls and the rest."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal

from pydantic_ai import ModelRetry
from pydantic_ai import durable_exec as durable
from pydantic_ai import messages as parts
from pydantic_ai.exceptions import ToolFailed, UserError

import jalon
from jalon.integrations import _agents, _turns
from jalon.integrations._pydantic_messages import reply_of
from jalon.integrations._pydantic_runs import RUN

_TIMED_OUT: Final = re.compile(r"Timed out after \S+ seconds\.")
_Operation = durable.DurableOperation[Any, Any, Any]


@dataclasses.dataclass
class Backend(durable.DurableOperationBackend[Any]):
    agent: str
    effects: _agents.Effects

    def bind(self, operation: _Operation) -> Any:
        return _BoundOperation(self.agent, self.effects, operation)

    def config_for_tool(
        self, operation: _Operation, *, tool: object, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        is_function = getattr(operation.operation_id, "toolset_kind", None) == "function"
        return False if is_function and self.effects.get(tool_name) == "embedded" else {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return jalon.current().attempt


@dataclasses.dataclass
class _BoundOperation:
    agent: str
    effects: _agents.Effects
    operation: _Operation

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        session, id = _agents.current_session(), self.operation.operation_id
        if session is None:
            return await self.operation.handler(params)
        if isinstance(id, durable.ToolsetCallToolId):
            payload = await self._call_tool(session, params)
        elif isinstance(id, durable.ModelRequestId | durable.ModelCompactMessagesId):
            payload = await self._call_model(session, params)
        else:
            payload = await self._call_other(session, params)
        return self.operation.result_codec.load(payload)

    async def _perform(self, params: Any) -> Any:
        with durable.durable_unit_scope():
            return self.operation.result_codec.dump(await self.operation.handler(params))

    async def _call_model(self, session: _agents.Session, params: Any) -> object:
        async def ask() -> tuple[object, _turns.Reply]:
            with durable.durable_unit_scope():
                result = await self.operation.handler(params)
            reply = reply_of(result if isinstance(result, parts.ModelResponse) else result.response)
            return _without_nulls(self.operation.result_codec.dump(result)), reply

        messages = getattr(params, "request_context", params).messages
        return await session.call_model(self.agent, RUN.get().prompts.convert(messages), ask)

    async def _call_tool(self, session: _agents.Session, params: Any) -> object:
        name, function = params.ctx.tool_name or params.name, function_of(getattr(params, "tool", None))
        if isinstance(function, jalon.Step):
            return await _call_step(function, params.tool_args)

        async def body() -> object:
            payload = await self._perform(params)
            # The tool may have done its work, or be at it still, and the model would call it again.
            if effect == "once" and payload["kind"] == "model_retry" and _TIMED_OUT.fullmatch(payload["message"]):
                raise jalon.OutcomeUnknown(payload["message"])
            said = {field for field, value in payload.items() if value is not None}
            is_plain = payload["kind"] == "tool_return" and said <= {"kind", "result"}
            return (
                payload["result"]
                if is_plain and not _agents.is_outcome(payload["result"])
                else {_agents.OUTCOME: payload}
            )

        if (effect := self.effects.get(name) or self.effects.get(params.name, "once")) == "embedded":
            raise UserError(f"Only a function can be embedded, and {name} is not one. Give it another effect.")
        step = _agents.make_step(name, effect, "max_tool_calls", _agents.result_schema(function))
        result = await session.run_tool(step, _arguments(params), body, params.ctx.deps, params.ctx.usage)
        return result[_agents.OUTCOME] if _agents.is_outcome(result) else {"kind": "tool_return", "result": result}

    async def _call_other(self, session: _agents.Session, params: Any) -> object:
        """Listing tools and the like have no effect. A capability's own operation may have any."""
        id = self.operation.operation_id
        name = durable.JournalOperationNamer("").operation_name(id).removeprefix("__").removeprefix("capability__")
        effect = self.effects.get(name, "once" if isinstance(id, durable.CapabilityOperationId) else "none")
        ctx = getattr(params, "ctx", None) or getattr(params, "run_context", None)

        key = f"{name} {ctx.tool_call_id}" if ctx and ctx.tool_call_id else name
        return await session.run_step(key, _agents.make_step(name, effect), {}, lambda: self._perform(params))


def _without_nulls(payload: Any) -> dict[str, Any]:
    """Most of a response's fields are unset, and come back as their defaults."""
    usage = {name: count for name, count in payload.get("usage", {}).items() if count}
    return {name: it for name, it in (payload | {"usage": usage}).items() if it is not None and it != {}}


async def _call_step(step: jalon.Step[..., Any], arguments: dict[str, Any]) -> object:
    try:
        return {"kind": "tool_return", "result": await _agents.as_coroutine_function(step, step.name)(**arguments)}
    except jalon.StepFailed as failed:
        for kind in (ModelRetry, ToolFailed):
            if failed.matches(kind):
                raise kind(failed.message) from failed
        raise


def _arguments(params: Any) -> object:
    """As the model wrote them. Validation may fill in a default that differs each time, such as a new id."""
    replies = (each for each in reversed(params.ctx.messages) if isinstance(each, parts.ModelResponse))
    reply = next(replies, None)
    calls = [it for it in (reply.tool_calls if reply else ()) if it.tool_call_id == params.ctx.tool_call_id]
    written = _turns.read_arguments(calls[0].args) if len(calls) == 1 else None
    return {name: _turns.as_json(it) for name, it in params.tool_args.items() if written is None or name in written}


def function_of(tool: Any) -> Callable[..., Any] | None:
    """The function behind a tool, if it has one."""
    return getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)
