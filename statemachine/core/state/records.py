"""What the journal says of a run, of each machine in it (a workflow or a branch), and of each of their operations.

A summary stores these as they are, so their names and fields are part of the journal's format.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Final, Literal

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from jalon.journal.format import entries as e
from jalon.journal.values.diff import rebuild
from jalon.statemachine.core.text import excerpt

# The recorded value that lists the child workflows that a machine means to start.
EXPECTED: Final = "expected"
# The recorded value that has facts to show beside a machine.
ABOUT: Final = "about"
INLINE_GROUPS: Final = ("errands", "embed")
# In place of None, which msgspec can't read in a union with Raw.
_NOTHING: Final = Raw()


class _Record(Struct, eq=False, omit_defaults=True):
    pass


class RequestRecord(_Record, tag="RequestRecord"):
    opened: e.RequestOpened
    answer: e.RequestAnswered | None = None
    closed: e.RequestClosed | None = None
    completed: Raw = _NOTHING
    is_announced: bool = False
    notes: Raw = e.NULL

    @property
    def is_open(self) -> bool:
        return self.answer is None and self.closed is None


class StepRecord(_Record, tag="StepRecord", gc=False):
    """`open`: an intent with no outcome. `ready`: free to be tried, after `retry_at` if that is set.
    `lifted`: it failed, and a resume wants it tried again."""

    intent: e.StepStarted
    status: Literal["open", "ready", "lifted", "done", "failed"] = "open"
    result: Raw = e.NULL
    tokens: int = 0
    failure: e.Failure | None = None
    failures: int = 0
    retry_at: int | None = None
    doubt: RequestRecord | None = None
    # When the run was taken from the owner of its open attempt, which may still be running it.
    lapsed_at: int | None = None
    notes: Raw = e.NULL
    saved: e.StepSaved | None = None
    # The run's status when the step last failed.
    run_status: Raw = e.NULL


class SignalRecord(_Record, tag="SignalRecord"):
    awaited: e.SignalAwaited
    number: int | None = None
    completed: Raw = _NOTHING
    expired: bool = False
    notes: Raw = e.NULL


class TimerRecord(_Record, tag="TimerRecord"):
    deadline: int
    expired: bool = False


class StateRecord(_Record, tag="StateRecord"):
    """One visit to a state of a declared machine. `number` counts the transitions that led to it."""

    position: int
    state: str
    trigger: str
    number: int
    patches: set[str] = set()


class KeyedEnding(_Record, gc=False):
    """`calls_before` counts the calls that the embedded code had asked for by then."""

    branch: int
    calls_before: int
    is_cancelled: bool = False
    after_us: int = 0


class GroupRecord(_Record, tag="GroupRecord"):
    opened: e.GroupOpened
    branches: dict[int, "MachineRecord"] = {}
    decided: int | None = None
    # For an embed: how its code has ended each call, in order, and how the code itself has ended.
    endings: list[KeyedEnding] = []
    ended: e.EmbedEnded | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended is not None

    def is_inline(self, branch: "MachineRecord") -> bool:
        """Whether a branch's calls are shown as its parent's own. A child workflow, which has a digest, is not."""
        return self.opened.kind in INLINE_GROUPS and not branch.digest

    def ending_of(self, branch: int) -> int:
        """The place of a keyed call among the endings."""
        return next(at for at, ending in enumerate(self.endings) if ending.branch == branch)


class MachineRecord(_Record, tag="MachineRecord"):
    """`has_outcome`: it finished, failed or was cancelled, so its code is not entered again."""

    path: str
    name: str
    digest: str = ""
    input: Raw = e.NULL
    counts_toward: str = ""
    state: e.State = "pending"
    has_outcome: bool = False
    result: Raw = e.NULL
    failure: e.Failure | None = None
    cause: e.Cause | None = None
    operations: dict[int, "Operation"] = {}
    patches: set[str] = set()
    # How often each line was logged, by position and text.
    logged: dict[str, int] = {}
    # Started after a cancellation, to clean up: that cancellation is not for it.
    cleans_up: bool = False
    # For an inline branch: the name of the machine that its calls are shown under.
    inline_in: str | None = field(default=None, name="errand_of")
    cancelled_at: int | None = None
    started_at: int = 0
    changed_at: int = 0
    running_us: int = 0
    # For a declared machine: the position of its last checkpoint, and the changes that give its data there.
    checkpoint: int | None = None
    changes: list[Raw] = []
    # The money that it has spent, what its compacted states used of the other limits, and the first thing they did
    # that can't be undone.
    spent: dict[str, int] = {}
    irrevocable: str = ""
    statements: int = 0
    # The digest of its input's notes, and its result's notes.
    notes_digest: str = ""
    notes: Raw = e.NULL
    # For a declared machine: the changes to its data's notes, by the position of the checkpoint that made them.
    note_changes: dict[int, Raw] = {}
    # Set while it waits at a limiter.
    awaited: e.LimiterAwaited | None = None
    # For a call of embedded code.
    key: str = ""
    after_us: int = 0

    @property
    def visit(self) -> StateRecord | None:
        """The state that a declared machine is in."""
        found = None if self.checkpoint is None else self.operations[self.checkpoint]
        return found if isinstance(found, StateRecord) else None

    def notes_at(self, checkpoint: int) -> Raw:
        """The notes of a declared machine's data at that checkpoint."""
        made = [change for position, change in self.note_changes.items() if position <= checkpoint]
        return Raw(rebuild(made)) if made else e.NULL

    def running_time(self, now: int) -> int:
        return self.running_us + (now - self.changed_at if self.state == "running" else 0)

    def is_entered(self, *, is_stopped: bool) -> bool:
        """Whether a resume runs its code. An abandoned one runs only in a stopped scope, to settle its open intents."""
        return not self.has_outcome or (is_stopped and self.failure is not None and self.failure.reason == "cancelled")

    @property
    def shown_name(self) -> str:
        return self.inline_in or self.name

    @property
    def last_position(self) -> int:
        return next(reversed(self.operations), -1)


Operation = (
    StepRecord
    | RequestRecord
    | SignalRecord
    | TimerRecord
    | e.ValueRecorded
    | StateRecord
    | GroupRecord
    | MachineRecord
)


def walk(operation: Operation) -> Iterator[Operation]:
    """An operation and all that is under it, parents first and in order."""
    stack = [operation]
    while stack:
        yield (top := stack.pop())
        if isinstance(top, MachineRecord):
            stack.extend(reversed(top.operations.values()))
        elif isinstance(top, GroupRecord):
            stack.extend(reversed(top.branches.values()))


def holds_slot(operation: Operation) -> bool:
    """Whether it was left running, asleep or at a step's limiter, rather than ended or waiting for something else."""
    match operation:
        case MachineRecord(operations=operations):
            last = operations.get(operation.last_position)
            if operation.awaited:
                return operation.awaited.position >= 0
            return not operation.has_outcome and (last is None or _has_ended(last) or holds_slot(last))
        case GroupRecord(branches=branches):
            return any(map(holds_slot, branches.values()))
        case StepRecord():
            return operation.doubt is None
        case SignalRecord():
            return operation.number is not None or operation.expired
    return not isinstance(operation, RequestRecord)


def unread_answers(operation: Operation | None) -> Iterator[e.RequestAnswered]:
    """The answers that it was left waiting for, and has now had."""
    match operation:
        case MachineRecord(has_outcome=False):
            yield from unread_answers(operation.operations.get(operation.last_position))
        case GroupRecord(branches=branches):
            yield from (answer for branch in branches.values() for answer in unread_answers(branch))
        case RequestRecord(answer=e.RequestAnswered() as answer):
            yield answer


def _has_ended(operation: Operation) -> bool:
    if isinstance(operation, GroupRecord):
        return all(branch.has_outcome for branch in operation.branches.values())
    return isinstance(operation, MachineRecord) and operation.has_outcome


def child_path(parent: str, position: int, branch: int | None = None) -> str:
    place = position if branch is None else f"{position}.{branch}"
    return f"/{place}" if parent == e.ROOT else f"{parent}/{place}"


def describe(operation: Operation) -> str:
    match operation:
        case StepRecord(intent=intent):
            return f"step {intent.name}({excerpt(intent.input)})"
        case MachineRecord():
            return f"workflow {operation.name}({excerpt(operation.input)})"
        case RequestRecord(opened=opened):
            wanted = opened.approvers or e.Approvers()
            conditions = describe_conditions(wanted.role, bool(wanted.other_than), wanted.new)
            return f"{opened.kind} of {excerpt(opened.subject)}{conditions}"
        case SignalRecord(awaited=awaited):
            return f"signal {awaited.name!r}"
        case GroupRecord(opened=opened):
            return describe_group(opened.kind, opened.size, opened.names)
        case e.ValueRecorded(name=name):
            return f"jalon.{name}()"
        case StateRecord(state=state, trigger=trigger):
            return f"the state {state!r}" + (f", entered by {trigger!r}" if trigger else "")
    return "jalon.sleep()"


def describe_conditions(role: str, not_initiator: bool, not_previous: bool) -> str:
    """Who may give an approval, as code says it."""
    ruled_out = "_and_".join(["initiator"] * not_initiator + ["previous"] * not_previous)
    return (f", role={role!r}" if role else "") + (f", distinct_from={ruled_out!r}" if ruled_out else "")


def describe_group(kind: str, size: int, names: tuple[str, ...]) -> str:
    if kind == "embed":
        return "jalon.embed()"
    what = f"{size} calls" if kind == "errands" else f"jalon.{kind} of {size}"
    return f"{what} ({', '.join(names[:8])}{', …' if len(names) > 8 else ''})"


class StoredState(Struct, kw_only=True, eq=False):
    """The fields that a summary stores unchanged. Their names are part of the journal's format."""

    request_count: int = 0
    signal_count: int = 0
    signals: dict[int, e.SignalSent] = {}
    limits: e.LimitValues = {}
    deadline: int | None = None
    claim: e.RunClaimed | None = None
    source_changed: bool = False
    stop: e.StopRequested | None = None
    cancel: e.CancelRequested | None = None
    wake_at: int | None = None
    # How often its process has died since its last outcome, and how often with no other run to blame.
    deaths: int = 0
    lone_deaths: int = 0
    # When an owner last wrote, which is the best guess at when a dead one died.
    worked_at: int = 0
    # The name that an engine must serve to run it, and the version. They are as in `Target`.
    served: str | None = None
    version: str | None = ""
    checked_input: e.InputChecked | None = None
    status: Raw = e.NULL
    # Someone has asked for a resume, and no claim has followed yet.
    is_resume_requested: bool = False
    replaced_input: e.InputReplaced | None = None
    has_awaited_limiter: bool = False
    # What it has used at an unknown price, and whether a `max_cost` was in force.
    unpriced: dict[str, bool] = {}
    # All the changes so far, merged.
    model_change: e.ModelChanged | None = None


class RunState(StoredState, eq=False):
    """With `compact`, it drops the states that declared machines have left. An owner needs that, to bound memory."""

    created: e.RunCreated
    root: MachineRecord
    machines: dict[str, MachineRecord]
    compact: bool = False
    requests: dict[str, RequestRecord] = {}
    unread_signals: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # The steps that have an effect, an intent and no outcome, by key.
    unsettled: dict[str, StepRecord] = {}
    is_final: bool = False
    progress: Raw = e.NULL
    summary_bytes: int = 0

    def take_replaced_input(self) -> None:
        """From now on, the run looks as if it had been created with the input that came last."""
        if new := self.replaced_input:
            fields = ("input", "digest", "starts_at", "notes", "notes_digest", "is_unchecked")
            self.created = replace(self.created, **{name: getattr(new, name) for name in fields})
            self.root.input, self.root.digest, self.root.notes_digest = new.input, new.digest, new.notes_digest or ""
