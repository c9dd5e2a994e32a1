"""Goals and self-paced loops: machines with a checkpoint after each execution of the agent.

Stored runs rely on their states, and on the fields of `Course`.
"""

from dataclasses import dataclass
from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from jalon.providers.models.messages import Message
from jalon.statemachine.agents import judges, prompts, steering
from jalon.statemachine.agents.checking import run_check
from jalon.statemachine.agents.conversation import Brief
from jalon.statemachine.agents.digests import shortened
from jalon.statemachine.agents.execution import begin, converse, finish
from jalon.statemachine.agents.facts import Facts, warnings_of_sub_agents
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.speaking import Chosen, Speaker
from jalon.statemachine.core.frontend import Machine, Workflow, add_limits, ask, log, run_history, sleep

ROUNDS: Final = "max_rounds"
DEFAULT_ROUNDS: Final = 20
# A checkpoint holds no more of the past than this, so a late round resumes as fast as an early one.
_ROUNDS_RECALLED: Final = 3
_FILES_RECALLED: Final = 500
_REPORT_CHARACTERS: Final = 6000


class Course(Struct, frozen=True, omit_defaults=True):
    """`recent` has the last rounds' reports, each with what the agent was told next."""

    kept: list[str]
    replies: dict[str, int]
    rounds: int = 0
    recent: list[tuple[str, str]] = []
    question: str = ""
    sleep_seconds: float = 0
    result: str = ""
    facts: dict[str, str] = {}
    background: dict[str, str] = {}
    failed_check: str = ""
    # Those of the sub-agents, whose own records a checkpoint drops.
    warnings: list[str] = []
    files: dict[str, str] = {}


class _Round(Struct, frozen=True, omit_defaults=True):
    """`heard` is what people said during it."""

    report: str
    heard: list[str]
    replies: dict[str, int]
    facts: dict[str, str]
    verdict: judges.Verdict | None = None
    sleep_seconds: float = 0
    background: dict[str, str] = {}
    failed_check: str = ""
    warnings: list[str] = []
    files: dict[str, str] = {}


@dataclass
class Rounds:
    """A role that `paces` itself makes a loop, and any other a goal. `notes` are for the first round."""

    role: Role
    model: Chosen
    brief: Brief
    notes: list[str]
    check: str | None = None

    async def run(self, start: Course, max_rounds: int | None) -> Course:
        most = run_history().limits.get(ROUNDS, max_rounds or DEFAULT_ROUNDS)
        add_limits({ROUNDS: most}, f"Raise it with: resume --limit {ROUNDS}=N")
        name, rest = ("loop", "sleeping") if self.role.paces else ("goal", steering.BLOCKED)
        rows = [("go on", "working", "working"), ("rest", "working", rest), ("go on", rest, "working")]
        machine = Machine(name, data=Course, initial="working", transitions=[*rows, ("end", "working", "complete")])
        machine.state(name="working")(self._work)
        machine.state(name=rest)(self._sleep if self.role.paces else self._ask)
        return await machine(start)

    async def _work(self, course: Course) -> tuple[str, Course]:
        async def one_round(round: int) -> _Round:
            return await self._execute(course)

        number = course.rounds + 1
        call = Workflow(one_round, name=self.role.agent.name)(number)
        call.counts_toward = ROUNDS
        done = await call
        verdict = done.verdict or judges.Verdict(complete=not done.sleep_seconds)
        status = "blocked" if verdict.blocked else "complete" if verdict.complete else "not complete"
        log(f"round {number}: {status}" + (f": {verdict.reason}" if verdict.reason else ""))
        # What was said while the verifier thought may change everything.
        late = await steering.listen()
        course = replace(course, kept=[*course.kept, *done.heard, *late], replies=done.replies, rounds=number)
        course = replace(course, background=done.background, failed_check=done.failed_check, warnings=done.warnings)
        files = [*(it for it in course.files.items() if it[0] not in done.files), *done.files.items()]
        course = replace(course, files=dict(files[-_FILES_RECALLED:]))
        if status == "complete" and not late:
            return "end", replace(course, recent=[], result=done.report, facts=done.facts)
        told = prompts.NEXT_ROUND if self.role.paces else prompts.follow_up(verdict.reason, verdict.follow_up)
        recent = [*course.recent, (shortened(done.report, _REPORT_CHARACTERS), shortened(told, _REPORT_CHARACTERS))]
        course = replace(course, recent=recent[-_ROUNDS_RECALLED:], sleep_seconds=done.sleep_seconds)
        if late or not (verdict.blocked or done.sleep_seconds):
            return "go on", _with_news(course, late)
        need = "\n\n".join(filter(None, (verdict.reason, verdict.follow_up))) or recent[-1][0]
        return "rest", replace(course, question=need if verdict.blocked else "")

    async def _execute(self, course: Course) -> _Round:
        role, facts = self.role, Facts(course.warnings)
        await facts.note(model=self.model.name)
        brief = self.brief._replace(background=course.background, files=course.files)
        brief = brief._replace(earlier=()) if course.rounds else brief
        conversation = converse(role, Speaker(role, self.model, facts, course.replies), brief)
        conversation.kept = list(course.kept)
        conversation.reminder = prompts.LOOP if role.paces else prompts.GOAL
        conversation.reminder += prompts.CHECKED.format(command=self.check) if self.check else ""
        if course.rounds or course.kept:
            pairs = ((Message("assistant", report), Message("user", told)) for report, told in course.recent)
            earlier = [message for pair in pairs for message in pair]
            if course.failed_check:
                earlier[-1] = Message("user", f"{course.failed_check}\n\n{earlier[-1].text}")
            await conversation.open(*self.notes, earlier=earlier)
        else:
            await begin(conversation, *self.notes)
        # A goal's verifier is its verification.
        report = await finish(conversation, facts, is_verified=role.paces and role.is_verified)
        speaker, heard = conversation.speaker, conversation.kept[len(course.kept) :]
        done = _Round(report, heard, dict(speaker.replies), facts.shown, background=conversation.notices.background)
        done = replace(done, warnings=list(dict.fromkeys([*course.warnings, *warnings_of_sub_agents()])))
        done = replace(done, files=conversation.seen.news)
        if role.paces:
            return replace(done, sleep_seconds=conversation.pause.seconds if conversation.pause else 0)
        checked = await run_check(role, self.check) if self.check else None
        evidence = [Message("user", checked.report)] if checked else []
        verdict = await judges.verify(speaker, conversation.task, conversation.recent_work + evidence)
        if checked and not checked.has_passed:
            verdict = replace(verdict, complete=False, reason="The check failed.") if verdict.complete else verdict
            done = replace(done, failed_check=checked.report)
        return replace(
            done, replies=dict(speaker.replies), facts=facts.shown | {"verification": "passed"}, verdict=verdict
        )

    async def _ask(self, course: Course) -> tuple[str, Course]:
        question = ask(course.question)
        question.name = self.role.agent.name
        answer, told = await steering.unless_told(question)
        said = told or prompts.ANSWERED.format(question=course.question, answer=answer)
        return "go on", _with_news(replace(course, kept=[*course.kept, said], question=""), [said])

    async def _sleep(self, course: Course) -> tuple[str, Course]:
        _, told = await steering.unless_told(sleep(course.sleep_seconds))
        said = [told] if told else []
        return "go on", _with_news(replace(course, kept=[*course.kept, *said], sleep_seconds=0), said)


def _with_news(course: Course, said: list[str]) -> Course:
    """What a person has just said is also the last thing that the agent reads."""
    *earlier, (report, told) = course.recent
    return replace(course, recent=[*earlier, (report, "\n\n".join(said) or told)])
