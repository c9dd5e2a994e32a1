"""A run's agents, model calls and tool calls, as OpenTelemetry's conventions for generative AI describe them."""

import os
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import msgspec

from jalon.journal.format import entries as e
from jalon.statemachine.audit.spans import Span
from jalon.statemachine.audit.story import Story

Facts = dict[str, Any]

_SCRIPTED: Final = "scripted"
# By the prefix of a model's name. With none, it is reached by OpenAI's protocol, which is all that is known of it.
_PREFIXES: Final = {
    "anthropic": "anthropic",
    "google": "gcp.gemini",
    "openai-responses": "openai",
    _SCRIPTED: _SCRIPTED,
}
# Other frameworks' names for providers, where the conventions have another.
_PROVIDERS: Final = {
    **dict.fromkeys(["google", "google-gla", "google_genai"], "gcp.gemini"),
    **dict.fromkeys(["google-vertex", "google-cloud", "google_vertexai"], "gcp.vertex_ai"),
    **dict.fromkeys(["bedrock", "bedrock_converse"], "aws.bedrock"),
    **dict.fromkeys(["azure", "azure_openai"], "azure.ai.openai"),
    **dict.fromkeys(["mistral", "mistralai"], "mistral_ai"),
    "xai": "x_ai",
}
# The fields of a reply's `usage`, which a turn has too.
_COUNTS: Final = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class Operation(NamedTuple):
    """A span's name and attributes. Only a call to a model `is_client`. An attribute that is None is not known."""

    name: str
    facts: Facts
    is_client: bool = False


class Conventions:
    def __init__(self, story: Story) -> None:
        self._named = {machine.path: machine.about.get("model") for machine in (story.run.root, *story.run.agents)}
        self._models: dict[int, str | None] = {}
        self._own: dict[int, Operation | None] = {}
        self._conversing: set[int] = set()
        for span in story.spans:
            above = self._models[span.parent.seq] if span.parent else None
            self._models[span.seq] = (self._model_named_by(span) if span.kind == "machine" else None) or above
            own = self._own[span.seq] = self._describe(span)
            if span.turns or (own and own.is_client):
                self._conversing.update(each.seq for each in _lineage(span))

    def operation_of(self, span: Span) -> Operation | None:
        return self._own[span.seq]

    def calls_within(self, step: Span) -> Iterator[tuple[int, Operation]]:
        """Those of a step that is more than one call to a model, such as a graph's node, each with its entry."""
        for seq, turn in () if _is_one_call(step) else step.turns:
            yield seq, _inference(turn.agent, None, _read_turn(turn))

    def may_quote_messages(self, span: Span) -> bool:
        """Whether its error may hold what was said to a model or by one."""
        return span.seq in self._conversing or (_is_tool_call(span) and span.owner.seq in self._conversing)

    def _model_named_by(self, machine: Span) -> str | None:
        """An agent notes its model, and a program has it among its options."""
        if named := self._named.get(machine.path):
            return named
        given = msgspec.json.decode(getattr(machine.entry, "input", e.NULL))
        is_program = isinstance(given, dict) and given.keys() - {"program"} == {"file", "entry", "inputs", "options"}
        return _find(given, str, "options.model") if is_program else None

    def _describe(self, span: Span) -> Operation | None:
        model = self._models[span.seq]
        if span.kind == "machine" and (self._named.get(span.path) or _is_launched_agent(span)):
            facts = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": span.name}
            return Operation(f"invoke_agent {span.name}", facts | (_requested(model) if model else {}))
        if _is_tool_call(span):
            facts = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": span.name}
            return Operation(f"execute_tool {span.name}", facts | {"gen_ai.tool.type": "function"})
        if not _is_one_call(span):
            return None
        if span.turns:
            turn = span.turns[0][1]
            return _inference(turn.agent, None, _read_turn(turn))
        told = _read_result(span.result)
        model = told["asked"] or model
        # A program's decisions may come from a Python or Node file, which is no model.
        if span.name == "decide" and _is_launched_agent(span.owner) and not (model or span.tokens):
            return None
        return _inference(span.owner.name if model else None, model, told)


def _lineage(span: Span | None) -> Iterator[Span]:
    while span:
        yield span
        span = span.parent


def _is_launched_agent(machine: Span) -> bool:
    return isinstance(machine.entry, e.MachineStarted) and machine.entry.counts_toward == "max_agent_invocations"


def _is_tool_call(span: Span) -> bool:
    return isinstance(span.entry, e.StepStarted) and span.entry.counts_toward == "max_tool_calls"


def _is_one_call(step: Span) -> bool:
    return step.is_model_call and len(step.turns) <= 1


def _read_turn(turn: e.TurnRecorded) -> Facts:
    return {"answered": turn.model or None, "provider": turn.provider} | {name: getattr(turn, name) for name in _COUNTS}


def _requested(model: str) -> Facts:
    prefix, colon, name = model.partition(":")
    if not colon or prefix not in _PREFIXES:
        return {"gen_ai.provider.name": "openai", "gen_ai.request.model": model}
    name = os.path.basename(name) if prefix == _SCRIPTED else name
    return {"gen_ai.provider.name": _PREFIXES[prefix], "gen_ai.request.model": name}


def _inference(agent: str | None, model: str | None, told: Facts) -> Operation:
    provider = told.get("provider") or "unknown"
    facts = _requested(model) if model else {"gen_ai.provider.name": _PROVIDERS.get(provider, provider)}
    operation = "generate_content" if facts["gen_ai.provider.name"].startswith("gcp.") else "chat"
    facts |= {
        "gen_ai.operation.name": operation,
        "gen_ai.agent.name": agent,
        "gen_ai.response.model": told.get("answered"),
        "gen_ai.usage.input_tokens": told["input_tokens"],
        "gen_ai.usage.output_tokens": told["output_tokens"],
        "gen_ai.usage.cache_read.input_tokens": told["cache_read_tokens"] or None,
        "gen_ai.usage.cache_write.input_tokens": told["cache_write_tokens"] or None,
        # The earlier name of the same count, which the SDK's own constants still have.
        "gen_ai.usage.cache_creation.input_tokens": told["cache_write_tokens"] or None,
        "jalon.cost": told.get("cost"),
    }
    name = facts.get("gen_ai.request.model") or told.get("answered")
    return Operation(f"{operation} {name}" if name else operation, facts, is_client=True)


def _read_result(result: msgspec.Raw) -> Facts:
    reply = msgspec.json.decode(result)
    told = {"asked": _find(reply, str, "model"), "cost": _find(reply, float, "usage.cost")}
    return told | {name: _find(reply, int, f"usage.{name}") for name in _COUNTS}


def _find(value: Any, kind: type, place: str) -> Any:
    """The value at the end of this way through dicts, if it is of this kind."""
    for key in place.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) is kind else None
