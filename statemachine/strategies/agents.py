"""One invocation of an agent: its provider decides, step by step, what it calls and when it answers."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, Final, cast

from jalon.journal.errors import Unstorable
from jalon.journal.values.canonical import plain, to_json
from jalon.journal.values.codec import JSON
from jalon.providers.models.errors import ModelError
from jalon.providers.programs.decisions import BadDecision, Decision, Mode, check_reply, describe_capability
from jalon.providers.programs.model import ModelProvider
from jalon.providers.programs.node import NodeFailed, NodeProvider
from jalon.specs.language.compiled import Human
from jalon.specs.language.values import ValueFault, conform, conform_arguments
from jalon.specs.settings import read_settings
from jalon.statemachine import models
from jalon.statemachine.core.frontend import Call, Step, StepFailed, current, run_cache
from jalon.statemachine.strategies import humans
from jalon.statemachine.strategies.faults import Fault, Lasting, ProviderFault, fault, guarded
from jalon.statemachine.strategies.stage import Stage, load_function

Use = Callable[[str, dict[str, Any]], Awaitable[Any]]

PROVIDER_TIMEOUT: Final = "10m"
_MAX_MISFITS: Final = 2
_FAILED: Final = "AgentDecisionProviderFailed"


def _tokens(outcome: Decision | BaseException) -> int:
    if isinstance(outcome, Decision):
        return outcome.tokens
    return outcome.usage.total_tokens if isinstance(outcome, ModelError) else 0


def _needs_a_provider(code: str, problem: str) -> Exception:
    message = f"{problem.rstrip('.')}. Start a new run with --agent-decision-provider or --model"
    return fault(code, message, ProviderFault, Lasting)


class AgentInvocation:
    """Its steps take no observation as an argument: the journal has each once, and a replay gathers them again."""

    def __init__(self, stage: Stage, ref: str, inputs: dict[str, Any], use: Use) -> None:
        self._stage, self._ref, self._inputs, self._use = stage, ref, inputs, use
        self._agent = stage.program.routines[ref]
        self._past: list[tuple[Decision, Any]] = []

    def _ask(self, index: int, mode: Mode) -> Call[Decision]:
        model, file = self._stage.options.model, self._stage.options.agent_decision_provider or ""
        ask: Step[[int, Mode], Decision] = Step(
            self._ask_model if model else self._ask_python if file.endswith(".py") else self._ask_node,
            effect="none",
            timeout=None if model else PROVIDER_TIMEOUT,
            name="decide",
            counts_toward="max_provider_calls",
            tokens=_tokens,
            **(models.step_options() if model else {}),
        )
        return ask(index, mode)

    async def perform(self) -> Any:
        options, agent = self._stage.options, self._agent
        if not (options.model or options.agent_decision_provider):
            return await self._pass_on()
        for index in range(1, options.max_agent_steps + 1):
            # A model is given its tools at once, since a summary would only cost it a call.
            decision = await self._decide(index, "summary" if agent.uses and not options.model else "capabilities")
            if decision.action == "request_capabilities":
                decision = await self._decide(index, "capabilities")
            if decision.action == "answer_directly":
                return decision.result
            self._past.append((decision, await self._act_on(decision)))
        decision = await self._decide(options.max_agent_steps + 1, "finalization")
        if decision.action == "cannot_complete":
            message = f"{agent.name} has no result after {options.max_agent_steps} steps. {decision.reason}"
            raise fault("AgentStepLimitExceeded", message.strip(), ProviderFault, Lasting)
        return decision.result

    async def _act_on(self, decision: Decision) -> Any:
        if decision.target_ref:
            return await self._use(decision.target_ref, decision.arguments)
        subject = {"agent": self._ref, "reason": decision.reason, "inputs": self._inputs}
        return await humans.sign_off(self._stage, Human(verb="review", line=self._agent.line), subject)

    async def _pass_on(self) -> Any:
        """With no provider, it calls its one capability with its own inputs."""
        program, agent = self._stage.program, self._agent
        if len(agent.uses) != 1:
            raise _needs_a_provider("AgentDecisionProviderMissing", f"Nothing decides for {agent.name}")
        used = program.routines[agent.uses[0]]
        given = {name: value for name, value in self._inputs.items() if name in used.takes}
        if len(used.takes) == len(self._inputs) == 1:
            given = dict(zip(used.takes, self._inputs.values(), strict=True))
        try:
            arguments = conform_arguments(program, used.takes, given, f"the arguments of {used.name}")
        except ValueFault as error:
            raise _needs_a_provider("AgentArgumentsInvalid", error.message) from None
        value = await self._use(agent.uses[0], arguments)
        try:
            return agent.gives and conform(program, agent.gives, value, f"the result of {agent.name}")
        except ValueFault as error:
            raise _needs_a_provider("AgentResultInvalid", error.message) from None

    async def _decide(self, index: int, mode: Mode) -> Decision:
        try:
            while (decision := await self._ask(index, mode)).action == "misfit":
                self._past.append((decision, None))
        except StepFailed as error:
            if error.matches(Fault):
                raise
            raise fault(_FAILED, f"For {self._agent.name}: {error.type}: {error.message}", ProviderFault) from error
        return decision

    def _request(self, step: int, mode: Mode) -> Any:
        """A copy, which the provider may change."""
        agent = self._agent
        observations = [
            {"step_index": index, "action": it.action, "target_ref": it.target_ref, "arguments": it.arguments}
            | {"value": value}
            for index, (it, value) in enumerate(self._past, 1)
        ]
        request = {
            "mode": mode,
            "run_id": current().run_id,
            "agent_ref": self._ref,
            "agent_name": agent.name,
            "description": agent.description,
            "responsibility": agent.responsibility,
            "inputs": self._inputs,
            "step_index": step,
            "capability_refs": agent.uses,
            "observations": observations,
        }
        if mode == "capabilities":
            request["capabilities"] = [describe_capability(self._stage.program, ref) for ref in agent.uses]
        return JSON.load(to_json(request, sort_keys=False))

    def _checked(self, reply: object, mode: Mode) -> Decision:
        """In the step, so that a resume asks again."""
        vault = self._stage.vault()
        try:
            data = vault.redact(JSON.load(to_json(plain(reply), sort_keys=False)))
            return check_reply(self._stage.program, self._agent, mode, data)
        except Unstorable as error:
            message = vault.redact(f"Its reply is not JSON: {error}")
            raise fault("AgentDecisionInvalid", message, ProviderFault) from None
        except BadDecision as error:
            raise fault(error.code, str(error), ProviderFault) from None

    def _failure(self, error: BaseException) -> Exception:
        said = str(error) if isinstance(error, NodeFailed) else f"{type(error).__name__}: {error}"
        return fault(_FAILED, self._stage.vault().redact(f"For {self._agent.name}: {said}"), ProviderFault)

    def _ask_python(self, step: int, mode: Mode) -> Decision:
        stage, request = self._stage, self._request(step, mode)
        current().redact = stage.vault().redact
        decide = load_function(stage.path(stage.options.agent_decision_provider or ""), "decide")
        return cast(Decision, guarded(lambda: decide(request), lambda reply: self._checked(reply, mode), self._failure))

    async def _ask_node(self, step: int, mode: Mode) -> Decision:
        stage = self._stage
        file = stage.path(stage.options.agent_decision_provider or "")
        node = run_cache().get(
            (file, stage.options.secrets),
            lambda: NodeProvider(file, cwd=stage.folder, env=stage.vault().hidden.environment()),
        )
        try:
            return self._checked(await node.decide(self._request(step, mode)), mode)
        except NodeFailed as error:
            raise self._failure(error) from None

    async def _ask_model(self, step: int, mode: Mode) -> Decision:
        name, _ = await models.choose(models.anchored(self._stage.options.model, str(self._stage.folder)))
        send = functools.partial(models.send, name, read_settings().model_options)
        provider = ModelProvider(self._stage.program, self._agent, self._inputs)
        decision = await provider.decide(send, mode, self._past)
        if decision.action == "misfit" and sum(it.action == "misfit" for it, _ in self._past) >= _MAX_MISFITS:
            code, _, message = decision.reason.partition(": ")
            raise fault(code, message, ProviderFault)
        return decision
