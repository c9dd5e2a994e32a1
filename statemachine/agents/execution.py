"""One execution of an agent, as its tier shapes it: the plan gate before, and the critic after."""

import functools
from typing import Final

from jalon.journal.errors import JalonError
from jalon.statemachine.agents import judges, prompts
from jalon.statemachine.agents.conversation import Brief, Conversation
from jalon.statemachine.agents.facts import Facts
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.setup import timeout_of
from jalon.statemachine.agents.speaking import Chosen, Speaker, model_of
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import Call, Rejected, Step, StepFailed, Workflow, approve, log, records

LAUNCHES: Final = "max_agent_invocations"
MAX_REPLANS: Final = 3
MAX_RETRIES: Final = 2


class VerificationFailed(JalonError):
    pass


def converse(role: Role, speaker: Speaker, brief: Brief) -> Conversation:
    return Conversation(role, speaker, brief, functools.partial(_delegate, speaker.model))


def _delegate(parents_model: Chosen, role: Role, task: str) -> Call[str]:
    async def sub_agent(task: str) -> str:
        limit_time(role)
        model, facts = await model_of(role, parents_model), Facts(role.agent.warnings)
        await facts.note(model=model.name)
        conversation = converse(role, Speaker(role, model, facts), Brief(task))
        await begin(conversation)
        # A parent's result is checked with its sub-agents' work in it, so a tier that they inherit adds no critic.
        return await finish(conversation, facts, is_verified=role.is_verified and role.agent.name in role.setup.tiers)

    call = Workflow(sub_agent, name=role.agent.name)(task)
    call.counts_toward = LAUNCHES
    return call


def limit_time(role: Role) -> None:
    if (timeout_us := timeout_of(role.agent)) is not None:
        frontend.limit_time(timeout_us)


async def begin(conversation: Conversation, *notes: str) -> None:
    """Open it, with the plan that `planning: always` asks for and nobody approves."""
    if conversation.role.agent.planning != "always":
        return await conversation.open(*notes)
    await conversation.open(*notes, prompts.PLAN_UNASKED)
    conversation.allowance.steps += 1
    await conversation.reply_to(None)
    return await conversation.add(prompts.CARRY_IT_OUT)


async def pass_the_gate(conversation: Conversation, *notes: str) -> None:
    """Open it, and let it only read until a person approves its plan. Raises Rejected."""
    role, shown = conversation.role, {"agent": conversation.role.agent.name, "task": conversation.brief.objective}
    conversation.reminder = prompts.PLAN_FIRST
    await conversation.open(*notes)
    for replans in range(MAX_REPLANS + 1):
        plan = await conversation.work(role.reading_only())
        try:
            approval = await approve(shown | {"plan": plan})
            break
        except Rejected as denial:
            if not (denial.comment or "").strip() or replans == MAX_REPLANS:
                raise
            conversation.kept.append(prompts.PLAN_DENIED.format(comment=denial.comment))
            await conversation.add(f"{conversation.kept[-1]}\n\n{prompts.PLAN_AGAIN}")
            await conversation.allowance.renew()
    conversation.reminder = None
    conversation.kept.append(prompts.approved_plan(plan, approval.comment))
    await conversation.add(prompts.plan_approved(approval.comment))
    await conversation.allowance.renew()


async def finish(conversation: Conversation, facts: Facts, *, is_verified: bool) -> str:
    """Work up to a result. One that the critic keeps refusing is kept, and raises StepFailed."""
    allowance, retries = conversation.allowance, 0
    while True:
        result = await conversation.work()
        if conversation.pause:
            return result
        result = await conversation.fitted(result)
        await facts.note(cutShort=allowance.cut_short)
        faults = await _criticise(conversation, result, facts) if is_verified else ""
        if not faults:
            if allowance.cut_short or not await conversation.listen():
                return result
        elif retries < MAX_RETRIES and not allowance.cut_short:
            retries += 1
            await conversation.add(prompts.CORRECTIONS.format(faults=faults))
        else:
            await facts.note(verification="failed", result=result)
            await _fail_until_resumed(faults + (f"\nIts result was: {result}" if conversation.role.parents else ""))
            await facts.note(verification=None, result=None, cutShort=None)
            retries = 0
            await conversation.add(prompts.CORRECTIONS.format(faults=faults))
            await allowance.renew()


async def _criticise(conversation: Conversation, result: str, facts: Facts) -> str:
    """What is wrong with the result. A critic that is out of reach finds nothing, and passes nothing."""
    try:
        critique, why = await judges.criticise(conversation.speaker, conversation.task, result), "can't be read"
    except StepFailed as failure:
        critique, why = None, f"can't be reached: {failure.message}"
    if critique is None:
        await facts.note(verification="skipped", warning=f"the result is not verified, since the critic {why}")
        return ""
    if critique.faults:
        log(f"the critic asks for corrections:\n{critique.faults}")
    await facts.note(verification=None if critique.faults else "passed", warning=None)
    return critique.faults


def _fail_until_resumed(faults: str) -> Call[None]:
    """A step, since a resume retries the step that ended a run: then the agent gets more tries."""

    async def refuse() -> None:
        record = frontend.last_recorded()
        if isinstance(record, records.StepRecord) and record.failure is None:
            raise VerificationFailed(f"the result still needs these corrections:\n{faults}")

    return Step(refuse, effect="none", name="verification")()
