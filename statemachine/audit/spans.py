"""A run's entries as stretches of time and the instants between them, for a timeline or a trace."""

from typing import Literal

from msgspec import Raw, Struct

from jalon.journal.format import entries as e
from jalon.statemachine.core.views.run import label_of

Kind = Literal["machine", "step", "request", "signal", "sleep", "backoff"]
MarkKind = Literal["crash", "resume", "park", "stop", "cancel", "fork", "state"]
_Place = tuple[str, int]


class Span(Struct, eq=False):
    """A machine, one attempt at a step, or a wait. `entry` began it, and `end` is None while it lasts."""

    kind: Kind
    name: str
    seq: int
    entry: e.Entry
    start: int
    parent: "Span | None"
    path: str
    end: int | None = None
    end_seq: int | None = None
    outcome: str = ""
    error: str | None = None
    result: Raw = e.NULL
    tokens: int = 0
    cost: float = 0
    # The class of the error or, if it has none, its reason.
    error_type: str = ""
    # The calls to a model that a step recorded, each with the number of its entry.
    turns: tuple[tuple[int, e.TurnRecorded], ...] = ()
    by: str = ""
    # A machine that only carries one of its parent's calls, such as an agent's tool call.
    is_inline: bool = False

    @property
    def is_model_call(self) -> bool:
        return isinstance(self.entry, e.StepStarted) and self.entry.counts_toward == "max_provider_calls"

    @property
    def has_failed(self) -> bool:
        """A tool's failure is a result like any other to the engine, since the model is told of it."""
        is_tool = isinstance(self.entry, e.StepStarted) and self.entry.counts_toward == "max_tool_calls"
        return bool(self.error) or (is_tool and bytes(memoryview(self.result)[:8]) == b'"Error: ')

    @property
    def shown_outcome(self) -> str:
        return "failed" if self.outcome == "done" and self.has_failed else self.outcome

    @property
    def is_bare(self) -> bool:
        """A branch that is a single call, and no workflow."""
        return isinstance(self.entry, e.MachineStarted) and not self.entry.digest

    @property
    def owner(self) -> "Span":
        """The machine that people see it in."""
        span = self
        while span.parent and (span.kind != "machine" or span.is_inline):
            span = span.parent
        return span


class Mark(Struct, frozen=True):
    kind: MarkKind
    text: str
    seq: int
    at: int
    path: str = e.ROOT


class Tracer:
    """Is told a run's entries in order, from the first. Spans come parents first."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.marks: list[Mark] = []
        self._seq = self._worked_at = 0
        self._machines: dict[str, Span] = {}
        self._latest: dict[_Place, Span] = {}
        self._steps: dict[_Place, Span] = {}
        self._requests: dict[str, Span] = {}
        self._inline_groups: set[str] = set()
        # What is under way, by machine and by the entry that began it.
        self._open: dict[str, dict[int, Span]] = {}
        self._is_held = self._was_claimed = False

    def tell(self, entry: e.Entry) -> None:
        self._seq += 1
        if isinstance(entry, e.Placed):
            self._worked_at = entry.at
            self._of_operation(entry)
            return
        self._of_owner(entry)
        self._of_machine(entry)
        if isinstance(entry, e.RequestAnswered | e.RequestClosed):
            self._of_answer(entry)
        elif isinstance(entry, e.CostRecorded):
            self._of_cost(entry)

    def note_death(self) -> None:
        """The owner is gone. Nothing says when, so it is put at the last thing that it recorded."""
        if self._is_held:
            self._is_held = False
            self.marks.append(Mark("crash", "Its process died", self._seq, self._worked_at))
            for span in [span for spans in self._open.values() for span in spans.values() if span.kind == "step"]:
                self._close(span, self._worked_at, "cut short")

    def _mark(self, kind: MarkKind, text: str, entry: e.Entry) -> None:
        self.marks.append(Mark(kind, text, self._seq, entry.at, getattr(entry, "path", e.ROOT)))

    def _of_owner(self, entry: e.Entry) -> None:
        match entry:
            case e.Transitioned(failure=e.Failure(reason="interrupted")):
                self.note_death()
                return
            case e.RunClaimed():
                self.note_death()
                if self._was_claimed:
                    changed = ", with changed source" if entry.source_changed else ""
                    self._mark("resume", f"Resumed by process {entry.pid}{changed}", entry)
                self._is_held = self._was_claimed = True
            case e.RunParked():
                if self._is_held:
                    self._mark("park", "Parked", entry)
                self._is_held = False
            case e.Transitioned(path=e.ROOT, state="done" | "error"):
                self._is_held = False
            case e.RunForked():
                self._mark("fork", "Forked: what comes before is a copy", entry)
                self._is_held = False
            case e.StopRequested():
                self._mark("stop", f"Stopped by {entry.by}", entry)
            case e.CancelRequested():
                self._mark("cancel", f"Cancelled by {entry.by}", entry)
        # Anyone may record a message, whether the owner lives or not.
        if not isinstance(entry, e.Message):
            self._worked_at = entry.at

    def _of_machine(self, entry: e.Entry) -> None:
        match entry:
            case e.RunCreated():
                self._machines[e.ROOT] = self._begin("machine", entry.workflow, entry, e.ROOT, None)
            case e.MachineStarted():
                if replaced := self._machines.get(entry.path):
                    self._close_machine(replaced, entry.at, "void")
                above, _, place = entry.path.rpartition("/")
                span = self._begin("machine", entry.name, entry, entry.path, self._machines[above or e.ROOT])
                is_in_inline_group = "." in place and f"{above}/{place.partition('.')[0]}" in self._inline_groups
                span.is_inline = is_in_inline_group and not entry.digest
                self._machines[entry.path] = span
            case e.Transitioned(state="done"):
                self._close_machine(self._machines[entry.path], entry.at, "done").result = entry.result
            case e.Transitioned(failure=e.Failure() as failure) if failure.reason != "interrupted":
                span, label = self._machines[entry.path], label_of("error", failure.reason)
                self._close_machine(span, entry.at, label, for_good=entry.trigger != "halt")
                span.error, span.error_type = failure.describe() or label, failure.type or failure.reason
            case e.Transitioned(state="running" | "waiting"):
                span = self._machines[entry.path]
                span.end = span.end_seq = span.error = None
                span.outcome = span.error_type = ""

    def _close_machine(self, machine: Span, at: int, outcome: str, *, for_good: bool = True) -> Span:
        is_left = for_good or outcome == "cancelled"
        for span in list(self._open.get(machine.path, {}).values()):
            # A request outlives its machine's failure, and has entries of its own to close it.
            if span.kind == "step" or (is_left and span.kind != "request"):
                self._close(span, at, "cut short")
        return self._close(machine, at, outcome)

    def _of_operation(self, entry: e.Placed) -> None:
        place = (entry.path, entry.position)
        match entry:
            case e.StepStarted():
                self._steps[place] = self._follow("step", entry.name, entry)
            case e.StepRefused():
                step = self._close(self._follow("step", entry.name, entry), entry.at, "refused")
                step.error, step.error_type = entry.failure.message, entry.failure.type or entry.failure.reason
            case e.TurnRecorded() if place in self._steps:
                self._steps[place].turns += ((self._seq, entry),)
            case e.StepFinished():
                step = self._settle(entry, "took effect" if entry.reconciled else "done")
                step.result, step.tokens = entry.result, entry.tokens
            case e.AttemptFailed():
                step = self._settle(entry, "failed")
                step.error, step.tokens = entry.failure.describe(), entry.tokens
                step.error_type = entry.failure.type or entry.failure.reason
                if entry.retry_at is not None:
                    self._follow("backoff", f"wait to retry {step.name}", entry)
            case e.AttemptVoided():
                self._settle(entry, "had no effect")
            case e.RequestOpened():
                name, machine = f"{entry.kind} {entry.id}", self._machines[entry.path]
                self._requests[entry.id] = self._begin("request", name, entry, entry.path, machine)
            case e.SignalAwaited():
                self._follow("signal", f"signal {entry.name}", entry)
            case e.TimerSet():
                self._follow("sleep", "sleep", entry)
            case e.SignalReceived():
                self._close(self._latest[place], entry.at, "received")
            case e.DeadlinePassed():
                wait = self._latest[place]
                self._close(wait, entry.at, "done" if wait.kind == "sleep" else "expired")
            case e.GroupOpened(kind="errands" | "embed"):
                self._inline_groups.add(f"{entry.path.rstrip('/')}/{entry.position}")
            case e.StateEntered():
                self._mark("state", entry.state, entry)

    def _of_answer(self, entry: e.RequestAnswered | e.RequestClosed) -> None:
        span = self._requests[entry.id]
        if span.end is None and isinstance(entry, e.RequestAnswered):
            self._close(span, entry.at, entry.verdict)
            span.by, span.result = entry.by, entry.value
        elif span.end is None and isinstance(entry, e.RequestClosed):
            self._close(span, entry.at, entry.how)

    def _of_cost(self, entry: e.CostRecorded) -> None:
        """It has no position, but a machine has one step at a time."""
        for span in self._open.get(entry.path, {}).values():
            if span.kind == "step" and span.name == entry.step:
                span.cost += entry.amount

    def _follow(self, kind: Kind, name: str, entry: e.Placed) -> Span:
        """Begin what comes next at a position, which ends what was there."""
        place = (entry.path, entry.position)
        if (before := self._latest.get(place)) and before.end is None:
            self._close(before, entry.at, "done" if before.kind == "backoff" else "cut short")
        span = self._latest[place] = self._begin(kind, name, entry, entry.path, self._machines[entry.path])
        return span

    def _settle(self, entry: e.Placed, outcome: str) -> Span:
        """An attempt that was cut short keeps its end: only its outcome is learnt later."""
        step = self._steps[entry.path, entry.position]
        is_news_of_the_past = step.end is not None and outcome != "done"
        return self._close(step, step.end or 0 if is_news_of_the_past else entry.at, outcome)

    def _begin(self, kind: Kind, name: str, entry: e.Entry, path: str, parent: Span | None) -> Span:
        span = Span(kind, name, self._seq, entry, entry.at, parent, path)
        self.spans.append(span)
        if kind != "machine":
            self._open.setdefault(path, {})[span.seq] = span
        # A fork is created after the entries that it copies.
        self.spans[0].start = min(self.spans[0].start, span.start)
        return span

    def _close(self, span: Span, at: int, outcome: str) -> Span:
        span.end, span.end_seq, span.outcome = max(at, span.start), self._seq, outcome
        self._open.get(span.path, {}).pop(span.seq, None)
        return span
