"""Calls between routines. Strategies, skills, agents and branches are child machines; functions and tools aren't."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, Final

from msgspec.structs import replace

from jalon.journal.format.entries import ROOT
from jalon.journal.values.codec import Codec
from jalon.specs.language import compiled as c
from jalon.specs.language.values import ValueFault, as_text
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import Call, Expired, Rejected, StepFailed, Workflow, log
from jalon.statemachine.strategies import humans
from jalon.statemachine.strategies.agents import AgentInvocation
from jalon.statemachine.strategies.faults import FAMILIES, BusinessFault, Fault, Lasting, Stopped, fault
from jalon.statemachine.strategies.flow import Flow, Meter
from jalon.statemachine.strategies.stage import Frame, Stage
from jalon.statemachine.strategies.tools import ToolInvocation

Values = dict[str, Any]

# A message is an entry, so a loop of them must reach its bound sooner than one that only computes.
_WEIGHT_OF_A_MESSAGE: Final = 100
_STATEMENTS_PER_TURN: Final = 2048
_FLAG: Final = Codec(bool)
_GOES_ON: Final = object()


def _is_a(error: Fault | StepFailed, kind: type[Fault]) -> bool:
    return error.matches(kind) if isinstance(error, StepFailed) else isinstance(error, kind)


class Interpreter:
    """Runs the routines of one machine. In a parallel group, it holds back `show` messages until the group ends."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._routines = stage.program.routines
        self._meter = Meter()
        self._shown: list[str] = []
        self._last_turn = 0

    async def run_entry(self, ref: str, inputs: Values) -> Any:
        """A lasting fault ends the program's own run for good. A workflow's run may yet be given code to catch it."""
        try:
            return await self.run(Frame(ref), inputs)
        except (Fault, StepFailed) as error:
            # A fallback that a doubt has held back runs at the resume.
            if frontend.machine_record().path != ROOT or not _is_a(error, Lasting) or frontend.has_doubts():
                raise
            raise StepFailed(replace(frontend.capture(error), final=True)) from error

    async def run(self, frame: Frame, inputs: Values, caller: Frame | None = None) -> Any:
        routine = self._routines[frame.ref]
        try:
            if routine.kind == "agent":
                use = functools.partial(self._call, frame)
                value = await AgentInvocation(self._stage, frame.ref, inputs, use).perform()
            elif routine.kind == "tool":
                assert caller
                value = await self._call(caller, frame.ref, inputs)
            elif routine.on_failure:
                value = await self._recovering(frame, inputs, routine.on_failure)
            else:
                value = await self._body(frame, inputs, routine.body)
        except Fault:
            self._meter.charge()
            raise
        self._meter.charge()
        return {"value": value, "shown": self._shown} if frame.in_group else value

    async def _recovering(self, frame: Frame, inputs: Values, recovery: c.Recovery) -> Any:
        routine = self._routines[frame.ref]
        family = FAMILIES[recovery.family]
        try:
            return await self._body(frame, inputs, routine.body)
        except (Fault, StepFailed) as error:
            if not _is_a(error, family):
                raise
            # The fallback might repeat what another branch of the skill has left in doubt.
            if not await frontend.remember("recovers", _FLAG, not frontend.has_doubts()):
                raise
            why = str(error) if isinstance(error, StepFailed) else f"{type(error).__name__}: {error}"
        if recovery.fallback is None:
            raise fault("explicit_stop", f"{routine.name} stops on a {recovery.family} failure: {why}", Stopped)
        fallback = self._routines[recovery.fallback]
        log(f"falls back on {fallback.name}: {why}")
        return await self._call(frame, recovery.fallback, {name: inputs[name] for name in fallback.takes})

    async def _body(self, frame: Frame, inputs: Values, block: c.Block, *, at_the_end: object = None) -> Any:
        routine = self._routines[frame.ref]
        flow = Flow(self._stage.program, inputs, self._meter, routine.line)
        statements = flow.walk(block)
        try:
            while statement := next(statements, None):
                await self._let_others_run()
                match statement:
                    case c.Give():
                        return None if statement.value is None else flow.value(statement.value)
                    case c.Stop():
                        raise fault("explicit_stop", f"{routine.name} stopped at {routine.file}:{flow.line}", Stopped)
                    case c.Show():
                        self._show(frame, as_text(flow.value(statement.message)))
                    case c.Call():
                        value = await self._call(frame, statement.target, flow.values(statement.arguments))
                        flow.names[statement.into or ""] = value
                    case c.Parallel():
                        flow.names[statement.into or ""] = await self._parallel(frame, flow, statement)
                    case c.Ask():
                        prompt = flow.value(statement.prompt)
                        self._meter.charge()
                        flow.names[statement.into] = await frontend.ask(prompt)
                    case c.Human():
                        if (instead := await self._human(frame, flow, statement, inputs)) is not None:
                            statements = flow.walk(instead)
        except ValueFault as error:
            message = f"{error.message.rstrip('.')}, in {routine.name} at {routine.file}:{flow.line}"
            raise fault(error.code, message, BusinessFault) from None
        return at_the_end

    async def _let_others_run(self) -> None:
        if self._meter.total - self._last_turn > _STATEMENTS_PER_TURN:
            self._last_turn = self._meter.total
            await asyncio.sleep(0)

    def _show(self, frame: Frame, message: str) -> None:
        self._meter.charge()
        self._meter.weigh(_WEIGHT_OF_A_MESSAGE)
        self._pass_on(frame, [message])

    def _pass_on(self, frame: Frame, messages: list[str]) -> None:
        if frame.in_group:
            self._shown += messages
        else:
            for message in messages:
                log(message)

    async def _human(self, frame: Frame, flow: Flow, human: c.Human, inputs: Values) -> c.Block | None:
        """Gives the block that takes over, if it is not approved and there is one."""
        routine = self._routines[frame.ref]
        context = {} if human.context is None else {"context": flow.value(human.context)}
        if routine.kind == "tool":
            subject = {"tool": frame.ref, "arguments": inputs, **context}
        else:
            subject = context.get("context", {routine.kind: frame.ref, "inputs": inputs})
        self._meter.charge()
        try:
            flow.names[human.into or ""] = await humans.sign_off(self._stage, human, subject)
        except (Rejected, Expired) as error:
            if (block := human.on_rejected if isinstance(error, Rejected) else human.on_expired) is None:
                raise
        else:
            return None
        flow.names[human.into or ""] = await humans.last_approval()
        return block

    def _enter(self, caller: Frame, ref: str, *, in_group: bool = False) -> Frame:
        routine, most = self._routines[ref], self._stage.options.parallel_limits.max_depth
        if caller.depth >= most:
            message = f"{routine.name} would be call {most + 1} deep, past maxDepth"
            raise fault("InvocationDepthLimitExceeded", message, Lasting)
        agent = ref if routine.kind == "agent" else caller.agent
        return Frame(ref, caller.depth + 1, agent, caller.in_group or in_group)

    async def _call(self, caller: Frame, ref: str, arguments: Values) -> Any:
        routine = self._routines[ref]
        if routine.kind == "function":
            return await self._body(self._enter(caller, ref), arguments, routine.body)
        if routine.gate:
            instead = await self._body(caller._replace(ref=ref), arguments, (routine.gate,), at_the_end=_GOES_ON)
            if instead is not _GOES_ON:
                return instead
        self._meter.charge()
        if routine.kind == "tool":
            return await ToolInvocation(self._stage, ref, caller).perform(arguments)
        frame = self._enter(caller, ref)
        return self._take(caller, frame, await self._child(caller, frame)(arguments))

    def _child(self, caller: Frame, frame: Frame) -> Callable[[Values], Call[Any]]:
        stage, routine = self._stage, self._routines[frame.ref]

        async def child(inputs: Values) -> Any:
            return await Interpreter(stage).run(frame, inputs, caller._replace(in_group=frame.in_group))

        workflow = Workflow(child, name=routine.name)

        def call(inputs: Values) -> Call[Any]:
            made = workflow(inputs)
            made.counts_toward = "max_agent_invocations" if routine.kind == "agent" else ""
            return made

        return call

    def _take(self, caller: Frame, frame: Frame, result: Any) -> Any:
        if not frame.in_group:
            return result
        self._pass_on(caller, result["shown"])
        return result["value"]

    async def _parallel(self, caller: Frame, flow: Flow, group: c.Parallel) -> list[Any]:
        host, items = self._stage.options.parallel_limits, flow.value(group.items)
        if len(items) > (most := min(group.max_items, host.max_items)):
            routine = self._routines[caller.ref]
            whose = "max_items" if most == group.max_items else "the host's maxItems"
            message = f"The group at {routine.file}:{group.line} got {len(items):,} items, and {whose} is {most:,}"
            raise fault("ParallelItemLimitExceeded", message, Lasting)
        arguments = []
        for item in items:
            flow.names[group.each] = item
            arguments.append(flow.values(group.arguments))
        if not arguments:
            return []
        frame = self._enter(caller, group.target, in_group=True)
        self._meter.charge()
        concurrency = min(group.max_concurrency, host.max_concurrency)
        results = await frontend.parallel(self._child(caller, frame), arguments, concurrency)
        return [self._take(caller, frame, result) for result in results]
