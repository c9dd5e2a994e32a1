"""Every kind of journal entry. These fields are the stored format: add to them, never rename them.

Times are microseconds since 1970, UTC. A `path` names a machine: `/` is the run itself, `/2` the child
awaited at its position 2, and `/2.5` branch 5 of a group there.

`notes` go with the value beside them, and hold what its JSON doesn't (see values/notes.py). A `notes_digest` does
the same for a digest. The first release wrote neither.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, Final, Literal

import msgspec
from msgspec import Raw, Struct

ROOT: Final = "/"
NULL: Final = Raw(b"null")
# The kind of target that has only a name. Its runs are left to the engines that serve that name.
SERVED: Final = "served"
# Who stopped a row, when its whole batch was stopped.
BY_BATCH: Final = "its batch"

State = Literal["pending", "running", "waiting", "done", "error"]
Reason = Literal[
    "failed", "rejected", "expired", "stopped", "cancelled", "timeout", "budget", "diverged", "crashing", "interrupted"
]
Effect = Literal["none", "idempotent", "once"]
RequestKind = Literal["approval", "question", "doubt"]
GroupKind = Literal["parallel", "gather", "race", "errands", "embed"]
Verdict = Literal["approved", "denied", "replied", "applied", "retry", "fail"]
# Whole numbers, except that `max_cost` may be a fraction.
LimitValues = dict[str, Any]

# No resume undoes a person's refusal, a missed deadline or a cancellation.
FINAL_REASONS: Final = frozenset({"rejected", "expired", "cancelled"})


class Target(Struct, frozen=True, omit_defaults=True):
    """Tells another process where to find a run's code."""

    kind: str
    name: str
    file: str = ""
    module: str = ""
    root: str = ""
    # Other code that must be loaded before the run is claimed.
    needs: "Target | None" = None
    # Empty for a workflow that has no version. None leaves the choice to the run's first owner.
    version: str | None = ""

    @property
    def served_name(self) -> str | None:
        """The name that an engine must serve to run this, if there is one."""
        code = self.needs or self
        return code.name if code.kind == SERVED else None

    def describe(self) -> str:
        return self.name if self.kind == SERVED else f"{self.file}:{self.name}"


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error stored as data, so that it can be read without the exception classes that were raised."""

    reason: Reason
    message: str
    type: str = ""
    classes: tuple[str, ...] = ()
    step: str = ""
    note: str = ""
    trace: tuple[str, ...] = ()
    by: str = ""
    at: int = 0
    comment: str | None = None
    # The code ended the run on purpose.
    final: bool = False
    # The JSON of the exception's fields, if its step declares it in `raises`.
    fields: str = ""

    @property
    def stands(self) -> bool:
        """Whether the failure is permanent, so that no resume may retry it."""
        return self.final or self.reason in FINAL_REASONS

    @property
    def is_stop_of_batch(self) -> bool:
        """Its rows go on together with the next pass, so they keep their order at a workflow's limiter."""
        return self.reason == "stopped" and self.by == BY_BATCH

    def describe(self) -> str:
        text = ": ".join(part for part in (self.type, self.message) if part)
        if self.step:
            text = f"{self.step} failed: {text}"
        if self.trace:
            text += f" ({self.trace[-1].splitlines()[0]})"
        return f"{text}. {self.note}" if self.note else text


class Cause(Struct, frozen=True, omit_defaults=True):
    """The operation whose failure ended a machine."""

    position: int
    branch: int | None = None
    # True when the code caught that failure, and its handler then raised an error of its own.
    handled: bool = False


class Excerpt(Struct, frozen=True, array_like=True):
    """Some bytes of a step's recorded result. If they are quoted, they are a JSON string."""

    path: str
    position: int
    start: int
    end: int
    is_quoted: bool


class BatchRow(Struct, frozen=True, array_like=True):
    """Where a run's row was when the run began. `key` is the text of its key column, if the batch has one."""

    batch: str
    line: int
    key: str


class Entry(Struct, kw_only=True, omit_defaults=True, gc=False):
    at: int = 0


class RunCreated(Entry, tag="run_created"):
    workflow: str
    target: Target
    cwd: str
    input: Raw
    digest: str
    nonce: str
    source: str
    name: str | None = None
    limits: LimitValues = {}
    timeout_us: int | None = None
    parent: str | None = None
    key_id: str = ""
    # Until this time, workers leave the run to the command that created it, which is about to run it.
    reserved_until: int | None = None
    # `batch` is set if the run handles one row of a batch, and `pass_of` if it drives a pass over the whole batch.
    batch: str | None = None
    pass_of: str | None = None
    # The run that this one was forked from, and the last entry that was copied.
    fork_of: tuple[str, int] | None = None
    # The system account that created the run.
    user: str = ""
    notes: Raw = NULL
    # None if the first release began the run. In such a run, a call with no `notes_digest` may still have had notes.
    notes_digest: str | None = None
    tags: dict[str, str] = {}
    # The run was started by name, so nothing has yet checked its input against the workflow.
    is_unchecked: bool = False
    priority: int = 0
    # The run is not ready before this time.
    starts_at: int | None = None
    # Until it starts, another start of its workflow with this key replaces its input.
    debounce: str | None = None
    # Who the run was started for, if that is not the system account in `user`.
    initiator: str = ""
    row: BatchRow | None = None

    @property
    def started_for(self) -> str:
        return self.initiator or self.user

    @property
    def stops_with(self) -> list[str]:
        """The other runs whose stop reaches this one: for a batch's row, its pass."""
        return [self.parent] if self.batch and self.parent else []


class InputReplaced(Entry, tag="input_replaced"):
    """A later start with the run's debounce key came before the run began. The fields are those of `RunCreated`."""

    # The id that the later start would have given to a run of its own.
    start_id: str
    input: Raw
    digest: str
    starts_at: int | None
    notes: Raw = NULL
    notes_digest: str | None = None
    is_unchecked: bool = False


class InputChecked(Entry, tag="input_checked"):
    """The workflow has accepted the input of a run that was started by name.

    `input` is what it read, with any defaults filled in. It is left out if that is just what was sent.
    """

    input: Raw = NULL
    notes: Raw = NULL


class RunForked(Entry, tag="run_forked"):
    """The entries before this one are copies from the run in `fork_of`. Those after it are this run's own."""


class RunClaimed(Entry, tag="run_claimed"):
    """A process is about to run the code. `lifts` marks a `resume`, which overrides a stop."""

    epoch: int
    pid: int
    source: str
    source_changed: bool = False
    alone: bool = False
    lifts: bool = False
    limits: LimitValues = {}
    deadline: int | None = None
    # The version that this claim chose, for a run that had left the choice open.
    version: str | None = None
    # From this claim on, the run is left to the engines that serve this name.
    served: str | None = None


class ResumeRequested(Entry, tag="resume_requested"):
    """A `resume` by a process that doesn't serve the run's workflow. It lifts a stop, as a claim that `lifts` does."""

    by: str
    limits: LimitValues = {}
    deadline: int | None = None


class OwnerLapsed(Entry, tag="owner_lapsed"):
    """The run was taken from an unresponsive owner, which may still be executing the steps that it had started."""

    owner: str


class RunParked(Entry, tag="run_parked"):
    wake_at: int | None = None


class RunWoken(Entry, tag="run_woken"):
    """A parked run's turn has come at a limiter."""


class MachineStarted(Entry, tag="machine_started"):
    """A child machine went from `pending` to `running`."""

    path: str
    name: str
    digest: str = ""
    input: Raw = NULL
    counts_toward: str = ""
    notes_digest: str = ""
    # For a call of embedded code. `after_us` is as in `KeyedCallEnded`.
    key: str = ""
    after_us: int = 0


class Transitioned(Entry, tag="transitioned"):
    path: str
    trigger: str
    state: State
    result: Raw = NULL
    failure: Failure | None = None
    cause: Cause | None = None
    notes: Raw = NULL


class FailureLifted(Entry, tag="failure_lifted"):
    """A resume reopened a failed machine. With a `position`, that operation is retried and later ones are dropped.

    In an embed, `branch` is the call to retry, and what the code did after it failed is dropped too.
    """

    path: str
    position: int | None = None
    branch: int | None = None


class Placed(Entry):
    """An entry about the operation at one position of one machine."""

    path: str
    position: int


class StepStarted(Placed, tag="step_started"):
    """The intent to run a step. It is on disk before the step's code starts."""

    name: str
    effect: Effect
    key: str
    digest: str
    input: Raw
    attempt: int = 1
    # The name of a limit that this step counts against, in addition to max_steps.
    counts_toward: str = ""
    notes_digest: str = ""


class StepRefused(Placed, tag="step_refused"):
    """An attempt of the step was due, but the step was no longer authorised to make it."""

    name: str
    key: str
    digest: str
    input: Raw
    failure: Failure


class StepFinished(Placed, tag="step_finished"):
    result: Raw
    reconciled: bool = False
    tokens: int = 0
    notes: Raw = NULL


class StepSaved(Placed, tag="step_saved"):
    """A running step saved a value for its next attempt and its reconcile."""

    value: Raw
    notes: Raw = NULL


class TurnRecorded(Placed, tag="turn_recorded"):
    """A step has called a model. `messages` are those that the call added to the agent's conversation.

    `excerpts` has, by a message's index, where its text is to be found.
    """

    agent: str
    messages: Raw
    conversation: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    excerpts: dict[int, Excerpt] = {}
    model: str = ""
    provider: str = ""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0


class CostRecorded(Entry, tag="cost_recorded"):
    """A running step of the machine at `path` has spent money, or has used `unpriced`, whose price is not known."""

    path: str
    step: str
    amount: float
    unpriced: str = ""
    # A `max_cost` was in force, and can't count what is unpriced.
    is_limited: bool = False


class ModelChanged(Entry, tag="model_changed"):
    """From here on, the run's agents call this model, or their own if it is None, and add these options."""

    model: str | None
    options: dict[str, Any]
    by: str


class LimiterAwaited(Placed, tag="limiter_awaited"):
    """An attempt must wait for a permit or, at position -1, the machine itself must. It takes no position."""

    name: str
    limiters: tuple[str, ...]


class AttemptFailed(Placed, tag="attempt_failed"):
    """An attempt failed, and with no `retry_at` so has the step. Only a later attempt settles `may_have_applied`."""

    failure: Failure
    retry_at: int | None = None
    tokens: int = 0
    may_have_applied: bool = False


class AttemptVoided(Placed, tag="attempt_voided"):
    """The attempt is known to have had no effect, so it doesn't count against the retries."""

    why: str


class Approvers(Struct, frozen=True, omit_defaults=True):
    """An approver must claim `role`, not be named `other_than` and, if `new`, not have approved yet in this run."""

    role: str = ""
    other_than: str = ""
    new: bool = False


class RequestOpened(Placed, tag="request_opened"):
    id: str
    kind: RequestKind
    subject: Raw
    digest: str
    schema: Raw = NULL
    deadline: int | None = None
    note: str = ""
    approvers: Approvers | None = None
    notes_digest: str = ""


class RequestAnnounced(Entry, tag="request_announced"):
    """The request was handed to the process that runs the `onRequest` command."""

    id: str


class RequestAnswered(Entry, tag="request_answered"):
    """`by` and `claimed_roles` are only claims, unless a token `verified` them. `user` is the system account."""

    id: str
    digest: str
    verdict: Verdict
    by: str
    user: str
    value: Raw = NULL
    comment: str | None = None
    claimed_roles: tuple[str, ...] = ()
    notes: Raw = NULL
    verified: bool = False


class RequestClosed(Entry, tag="request_closed"):
    id: str
    how: Literal["expired", "withdrawn"]


class SignalSent(Entry, tag="signal_sent"):
    name: str
    value: Raw
    by: str
    notes: Raw = NULL
    # A run accepts only one signal with each key.
    key: str | None = None


class SignalAwaited(Placed, tag="signal_awaited"):
    name: str
    schema: Raw = NULL
    deadline: int | None = None


class SignalReceived(Placed, tag="signal_received"):
    """`number` counts the run's signals from 0."""

    number: int


class SignalDiscarded(Placed, tag="signal_discarded"):
    number: int
    why: str


class ValueCompleted(Placed, tag="value_completed"):
    """The value that the workflow received for an answer or a signal, after its type filled in defaults."""

    value: Raw
    notes: Raw = NULL


class TimerSet(Placed, tag="timer_set"):
    deadline: int


class DeadlinePassed(Placed, tag="deadline_passed"):
    """A sleep is over, or the wait for a signal has expired."""


class ValueRecorded(Placed, tag="value_recorded"):
    name: str
    value: Raw
    note: str = ""


class PatchApplied(Placed, tag="patch_applied"):
    name: str


class MessageLogged(Placed, tag="message_logged"):
    message: str
    in_step: bool = False


class StatusSet(Entry, tag="status_set"):
    """`value` is the run's whole status, after the machine at `path` changed a part of it."""

    path: str
    value: Raw


class StatementsCounted(Placed, tag="statements_counted"):
    """An interpreter has run `total` statements in this machine. They count toward max_steps."""

    total: int


class ProgressReported(Entry, tag="progress_reported"):
    """Reports how far a long step has got. Only the latest report counts, and replay ignores them all."""

    value: Raw


class GroupOpened(Placed, tag="group_opened"):
    """`names` has one name per branch, or a single one that they all share."""

    kind: GroupKind
    size: int
    names: tuple[str, ...]


class GroupDecided(Placed, tag="group_decided"):
    """Names the branch that won a race, or whose error ended a group."""

    branch: int


class KeyedCallEnded(Placed, tag="keyed_call_ended"):
    """Embedded code took a call's outcome, or cancelled the call. A replay keeps the order of these.

    `after_us` is set if the code acted after a wait of its own, and says how long it had been running by then.
    """

    branch: int
    is_cancelled: bool = False
    after_us: int = 0


class EmbedEnded(Placed, tag="embed_ended"):
    """Embedded code returned or raised. The calls that it had left open count as cancelled."""

    has_failed: bool = False
    after_us: int = 0


class StateEntered(Placed, tag="state_entered"):
    """A checkpoint of a declared machine. `changes` is the diff from the previous state's data to this one's.

    Replay needs nothing earlier in the machine, except the operations at the positions in `lingering`.
    """

    state: str
    changes: Raw
    trigger: str = ""
    lingering: tuple[int, ...] = ()
    # A diff as well, present if the data's notes differ from those of the previous state.
    notes: Raw = NULL


class HistorySummed(Entry, tag="history_summed"):
    """A snapshot of the state that the earlier entries fold to, so a reader can start here. It adds no new facts."""

    nonce: str
    summary: Raw


class StopRequested(Entry, tag="stop_requested"):
    by: str


class CancelRequested(Entry, tag="cancel_requested"):
    by: str


class CancelDelivered(Placed, tag="cancel_delivered"):
    pass


# The entries that a process may send to a run that it doesn't own.
Message = RequestAnswered | SignalSent | StopRequested | CancelRequested

# Every class above that has a tag is decoded, so a new kind of entry needs no registration.
_KINDS: Final = [kind for base in (Entry, Placed) for kind in base.__subclasses__() if kind.__struct_config__.tag]

encode_entry = msgspec.json.Encoder().encode
decode_entry: Callable[[bytes | str], Entry] = msgspec.json.Decoder(functools.reduce(operator.or_, _KINDS)).decode
decode_message = msgspec.json.Decoder(Message).decode

APPLICATION_ID: Final = int.from_bytes(b"JALN")
# Raise it when a journal gains something that an earlier release can't read, and migrate both stores' schemas.
FORMAT_VERSION: Final = 2


def is_final(moved: Transitioned) -> bool:
    """Whether nothing can follow this transition."""
    if moved.failure is None:
        return moved.state == "done"
    return moved.trigger != "halt" and moved.failure.stands


def is_ending(entry: Entry) -> bool:
    """Whether the entry leaves its run done, or in an error that it won't recover from by itself."""
    if not isinstance(entry, Transitioned) or entry.path != ROOT:
        return False
    return entry.failure.reason != "interrupted" if entry.failure else entry.state == "done"
