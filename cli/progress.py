"""Live progress of a run in the foreground, read from its journal like anyone else's view of it."""

import asyncio
import dataclasses
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Final

from rich.status import Status
from rich.text import Text

from jalon.cli import display
from jalon.cli.context import context
from jalon.cli.prompting import Prompt
from jalon.cli.terminal import console, line, log
from jalon.common.wording import duration
from jalon.journal.errors import JalonError
from jalon.journal.format import entries as e
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state.money import show_amount
from jalon.statemachine.core.state.records import StepRecord
from jalon.statemachine.core.views.events import Event
from jalon.statemachine.core.views.run import Request, cost_of
from jalon.statemachine.engine import Engine

_REFRESH_SECONDS: Final = 0.1
# Between two bars where there is no terminal to redraw one.
_BAR_SECONDS: Final = 2.0
_MOST_ROUTINE_LINES: Final = 30
_HOW_TO_ANSWER: Final = "This command waits, so answer from another shell. With --no-wait it would park and exit."
_ROUTINE: Final = (e.StepStarted, e.StepFinished, e.MachineStarted, e.Transitioned, e.StateEntered, e.LimiterAwaited)
_SILENT: Final = (
    *(e.RunCreated, e.RunParked, e.GroupDecided, e.DeadlinePassed, e.KeyedCallEnded, e.EmbedEnded, e.TurnRecorded),
    *(e.PatchApplied, e.HistorySummed, e.ProgressReported, e.StatementsCounted, e.RunWoken),
)


class Progress:
    """With `stays`, the run won't park, so each request is shown as soon as it is seen.

    With `may_ask`, and a terminal, its answer is taken there. Otherwise it is shown with the commands that answer it.
    """

    def __init__(self, engine: Engine, run_id: str, *, stays: bool, may_ask: bool) -> None:
        self._prompt = Prompt(engine, run_id) if stays and may_ask else None
        self._asked: set[str] = set()
        self._run_id = run_id
        self._feed = engine.logs(run_id)
        self._stays = stays
        self._shown_requests: set[str] = set()
        self._has_begun = False
        self._steps = 0
        self._is_live = self._has_told_of_waits = False
        self._bar_due = 0.0
        self._started = time.monotonic()

    async def skip_the_past(self) -> None:
        with suppress(JalonError):
            await self._feed.skip_the_past()

    async def _new_events(self) -> list[Event]:
        # The run may not exist yet, and whatever else is wrong is for the run itself to report.
        with suppress(JalonError):
            return await self._feed
        return []

    async def show_until(self, ended: "asyncio.Future[object]") -> None:
        output, prompt = console(stderr=True), self._prompt
        with ExitStack() as stack:
            status = stack.enter_context(output.status("")) if output.is_terminal and not output.no_color else None
            self._is_live = status is not None
            if prompt:
                stack.callback(prompt.close)
            events: list[Event] = []
            while True:
                await asyncio.wait([ended], timeout=_REFRESH_SECONDS)
                is_last = ended.done()
                events += await self._new_events()
                if prompt and prompt.request:
                    await prompt.poll(self._feed.formatter.history) if not is_last else prompt.close()
                    # Lines wait meanwhile, or they would break into what is being typed.
                    if prompt.request:
                        continue
                    if status and not is_last:
                        status.start()
                log(*self._lines(events, is_last))
                events = []
                if is_last:
                    return
                if self._has_begun:
                    self._show_requests(status)
                if status and self._has_begun:
                    status.update(self._status())

    def _show_requests(self, status: Status | None) -> None:
        history, prompt = self._feed.formatter.history, self._prompt
        for request in history.open_requests() if self._stays else ():
            if prompt and prompt.is_usable and (id := request.opened.id) not in self._asked:
                self._asked.add(id)
                if status:
                    status.stop()
                prompt.ask(Request.of(self._run_id, request.opened), history)
                return
            if not (prompt and prompt.is_usable) and (opened := request.opened).id not in self._shown_requests:
                self._shown_requests.add(opened.id)
                asker = history.machines.get(opened.path, history.root).shown_name
                log(*display.request_lines(Request.of(self._run_id, opened), asker))
        if self._shown_requests and not self._has_told_of_waits:
            self._has_told_of_waits = True
            log(line(_HOW_TO_ANSWER))

    def _lines(self, events: list[Event], is_last: bool) -> Iterator[Text]:
        if not events:
            return
        if not self._has_begun:
            self._has_begun = True
            yield line("Run ", (self._run_id, "bold"), "  ", (context.command("workflow", self._run_id), "dim"))
        self._steps += sum(isinstance(event.entry, e.StepFinished) for event in events)
        routine = 0
        for event in filter(self._is_worth_a_line, events):
            is_routine = isinstance(event.entry, _ROUTINE) and not getattr(event.entry, "failure", None)
            routine += is_routine
            if not is_routine or routine <= _MOST_ROUTINE_LINES:
                yield display.event_line(self._with_subject(event))
        if routine > _MOST_ROUTINE_LINES:
            yield line((f"… and {routine - _MOST_ROUTINE_LINES:,} more; {self._steps:,} steps so far", "dim"))
        if not is_last and any(isinstance(event.entry, e.ProgressReported) for event in events):
            yield from self._batch_lines()

    def _batch_lines(self) -> Iterator[Text]:
        history = self._feed.formatter.history
        if not self._is_live and time.monotonic() >= self._bar_due and (bar := display.batch_bar(history)):
            self._bar_due = time.monotonic() + _BAR_SECONDS
            yield bar
        tally = JSON.load(history.progress)
        if self._stays and not self._has_told_of_waits and tally["counts"]["waiting"] > tally.get("queued", 0):
            self._has_told_of_waits = True
            yield line("Some rows wait. See what they ask with: ", (context.command("requests", self._run_id), "cyan"))
            yield line(_HOW_TO_ANSWER)

    def _with_subject(self, event: Event) -> Event:
        """Name the command or the path of an agent's tool call."""
        machine = self._feed.formatter.history.machines.get(event.path)
        is_of_step = machine and isinstance(event.entry, e.StepStarted | e.StepFinished)
        step = machine.operations.get(getattr(event.entry, "position", -1)) if machine and is_of_step else None
        if not isinstance(step, StepRecord) or step.intent.counts_toward != "max_tool_calls":
            return event
        from jalon.providers.tools.catalog import describe_call

        given, name = JSON.load(step.intent.input), step.intent.name
        arguments = given.get("arguments") if isinstance(given, dict) else None
        named = describe_call(name, arguments) if isinstance(arguments, dict) else name
        return dataclasses.replace(event, what=event.what.replace(name, named, 1))

    def _is_worth_a_line(self, event: Event) -> bool:
        if self._feed.formatter.history.created.pass_of:
            return isinstance(event.entry, e.MessageLogged)
        machine = self._feed.formatter.history.machines.get(event.path)
        match event.entry:
            case e.RunClaimed(source_changed=source_changed):
                return source_changed
            case e.CostRecorded(unpriced=unpriced):
                return bool(unpriced)
            case e.ValueRecorded(note=note):
                return bool(note)
            case e.StepStarted(position=position):
                step = machine.operations.get(position) if machine else None
                return isinstance(step, StepRecord) and step.status == "open"
            case e.MachineStarted() | e.Transitioned(trigger="finish" | "fail"):
                # A branch around a single call says nothing that the call doesn't.
                return event.path != e.ROOT and machine is not None and bool(machine.digest)
            case e.Transitioned():
                return False
        return not isinstance(event.entry, _SILENT)

    def _status(self) -> Text:
        history = self._feed.formatter.history
        if bar := display.batch_bar(history):
            return bar
        asked = len(history.open_requests())
        parts = [history.root.state, f"{self._steps:,} steps", duration(time.monotonic() - self._started)]
        parts += [f"{show_amount(spent)} spent"] if (spent := cost_of(history)) else []
        parts += [f"in {history.root.visit.state}"] if history.root.visit else []
        return line(" · ".join(parts + ([f"{asked} to answer"] if asked else [])), ("  Ctrl-C stops it", "dim"))
