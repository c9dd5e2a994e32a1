"""The agent that a run starts with: its set-up, its task's commands, its gate, and then one execution or rounds."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any, Final

from jalon.journal.format.entries import ValueRecorded
from jalon.journal.queries import scheduled
from jalon.journal.values.codec import JSON, Codec
from jalon.providers.models.messages import Message
from jalon.providers.text import json_in
from jalon.specs.agent import PermissionMode
from jalon.specs.model_options import Options
from jalon.specs.orders import Order
from jalon.specs.tiers import DEFAULT_TIER, TierName
from jalon.statemachine import models
from jalon.statemachine.agents import execution, prompts
from jalon.statemachine.agents.conversation import Brief, Output
from jalon.statemachine.agents.digests import digest
from jalon.statemachine.agents.facts import Facts
from jalon.statemachine.agents.notices import left_running
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.rounds import Course, Rounds
from jalon.statemachine.agents.setup import read_setup
from jalon.statemachine.agents.speaking import OWN_VOICE, Chosen, Speaker, choose_model, model_of
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import InvalidInput, StepFailed, WorkflowCall, log, records

_RECAP_CHARACTERS: Final = 12_000


@dataclasses.dataclass
class Lead:
    order: Order
    output: Output | None
    plan: bool | None
    max_rounds: int | None
    background: str | None
    call_of: Callable[..., WorkflowCall[Any]]
    model_options: Options
    check: str | None
    earlier: list[Message]

    async def lead(
        self, file: str, model: str | None, mode: PermissionMode | None, autonomy: TierName | None, delegates: list[str]
    ) -> Any:
        setup = await read_setup(file, model, self.order.skill)
        file, model = setup.agent.path, models.anchored(model, frontend.run_folder())
        given: dict[str, Any] = {
            "file": file,
            "model": model,
            "permission_mode": mode,
            "autonomy": autonomy,
            "plan": self.plan,
        }
        given |= {"model_options": self.model_options or None, "check": self.check}
        models.hide_keys_of([setup.model, models.changed_model(), *(each.model for each in setup.project.agents)])
        setup = setup.moved(frontend.local_path)
        tier = autonomy or setup.tiers.get(setup.agent.name) or setup.default_tier
        role = Role(setup, setup.agent, (), mode or setup.agent.permission_mode, self.call_of, given, tier)
        role, chosen = await self._take_place(role.reading_only() if self.order.is_side else role, delegates)
        facts = Facts(setup.warnings)
        speaker = Speaker(role, chosen, facts, Counter(OWN_VOICE for it in self.earlier if it.role == "assistant"))
        if self.order.is_loop and (made := await self._schedule(role, speaker)):
            return made
        text = await self._work(role, speaker, facts)
        return self.output.read(json_in(text)) if self.output else text

    async def _take_place(self, role: Role, delegates: list[str]) -> tuple[Role, Chosen]:
        setup, line = role.setup, [role]
        for name in delegates:
            if name not in role.sub_agents:
                raise InvalidInput(f"{role.agent.name} no longer has the sub-agent {name}, which this run is for.")
            line.append(role := role.delegate(role.sub_agents[name]))
        execution.limit_time(role)
        for warning in setup.warnings:
            log(f"warning: {warning}")
        await frontend.remember(records.EXPECTED, Codec(list[str]), list(setup.project.named_by(role.agent)))
        if role.sub_agents:
            log(f"may start {', '.join(role.sub_agents)}")
        chosen = await choose_model(setup.model, line[0], self.model_options)
        if setup.model is None:
            advice = "Set DefaultModel, or use --model."
            log(f"warning: no model is named, so it takes the server's first, {chosen.name}. {advice}")
        for each in line[1:]:
            chosen = await model_of(each, chosen)
        return role, chosen

    async def _schedule(self, role: Role, speaker: Speaker) -> str | None:
        from jalon.statemachine.agents.scheduling import schedule_loop

        if self.output and self.order.interval:
            raise InvalidInput("A loop with an interval makes a schedule, and has no result to fit `output`.")
        return None if self.output else await schedule_loop(role, speaker, self.order, self.max_rounds)

    async def _work(self, role: Role, speaker: Speaker, facts: Facts) -> str:
        order, notes = self.order, [self.background] if self.background else []
        await facts.note(
            model=speaker.model.name,
            permissionMode=role.mode,
            autonomy=role.tier or DEFAULT_TIER,
            verification=None if role.is_verified or order.is_goal else "skipped",
        )
        check = self.check if order.is_goal else None
        if self.check and not check:
            await facts.warn(f"the check `{self.check}` is not run, since this task doesn't start with /goal")
        skill = next((skill for skill in role.setup.project.skills if skill.name == order.skill), None)
        if schedule := _schedule_of_this_run():
            from jalon.statemachine.agents.scheduling import recall

            role, notes = dataclasses.replace(role, schedule=schedule), [*notes, *await recall(schedule)]
        objective = prompts.skill_text(skill, order.text, role) if skill else order.text
        recap = prompts.RECAP.format(work=digest(self.earlier, _RECAP_CHARACTERS)) if self.earlier else ""
        brief = Brief(objective, self.output, True, self.earlier, recap, left_running(self.earlier))
        conversation = execution.converse(role, speaker, brief)
        if is_gated := role.has_gate(self.plan):
            await execution.pass_the_gate(conversation, *notes)
        if not (order.is_goal or order.is_loop):
            if not is_gated:
                await execution.begin(conversation, *notes)
            return await execution.finish(conversation, facts, is_verified=role.is_verified)
        rounds = Rounds(dataclasses.replace(role, paces=not order.is_goal), speaker.model, brief, notes, check)
        try:
            background, files = conversation.notices.background, conversation.seen.news
            start = Course(conversation.kept, dict(speaker.replies), background=background, files=files)
            course = await rounds.run(start, self.max_rounds)
        except StepFailed as failure:
            if failure.matches(execution.VerificationFailed):
                await facts.note(verification="failed", result=_kept_result())
            raise
        await facts.warn(*course.warnings)
        await facts.note(**course.facts, rounds=str(course.rounds))
        return course.result


def _schedule_of_this_run() -> str | None:
    """Only for an agent that is the whole run."""
    created = frontend.run_history().created
    is_scheduled = created.target.kind == "agent" and scheduled.is_schedule(created.parent or "")
    return created.name if is_scheduled else None


def _kept_result() -> str | None:
    """That of a loop's last round, which its critic refused."""
    recorded = (each for each in records.walk(frontend.machine_record()) if isinstance(each, ValueRecorded))
    results = [JSON.load(each.value).get("result") for each in recorded if each.name == records.ABOUT]
    return next(filter(None, reversed(results)), None)
