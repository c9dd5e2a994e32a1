"""Every kind of journal entry. These fields are the stored format: add to them, never rename them.

Times are microseconds since 1970, UTC. A `path` names a machine: `/` is the run itself, `/2` the child
awaited at its position 2, and `/2.5` branch 5 of a group there.

`notes` go with the value beside them, and hold what its JSON doesn't (see values/notes.py). A `notes_digest` does
the same for a digest. The first release wrote neither.
"""

from typing import Final, Literal

import msgspec
from msgspec import Raw, Struct

ROOT: Final = "/"
NULL: Final = Raw(b"null")

State = Literal["pending", "running", "waiting", "done", "error"]
Reason = Literal[
    "failed",
    "rejected",
    "expired",
    "stopped",
    "cancelled",
    "timeout",
    "budget",
    "diverged",
    "crashing",
    "interrupted",
]
Effect = Literal["none", "idempotent", "once"]
RequestKind = Literal["approval", "question", "doubt"]
GroupKind = Literal["parallel", "gather", "race", "errands"]
Verdict = Literal["approved", "denied", "replied", "applied", "retry", "fail"]

# No resume undoes a person's refusal, a missed deadline or a cancellation.
FINAL_REASONS: Final = frozenset({"rejected", "expired", "cancelled"})


class Target(Struct, frozen=True, omit_defaults=True):
    """Where another process finds a run's code."""

    kind: str
    name: str
    file: str = ""
    module: str = ""
    root: str = ""
    # Code that must load too, before the run is taken up.
    needs: "Target | None" = None


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error as data, so that reading it needs none of the classes that were raised."""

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

    @property
    def stands(self) -> bool:
        """Whether no resume may lift it."""
        return self.final or self.reason in FINAL_REASONS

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
    # True when a handler of that failure had a slip of its own.
    handled: bool = False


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
    limits: dict[str, int] = {}
    timeout_us: int | None = None
    parent: str | None = None
    key_id: str = ""
    # Until then workers leave it to the command that recorded it, which is about to run it.
    reserved_until: int | None = None
    # The batch that it is a row of, or a pass over.
    batch: str | None = None
    pass_of: str | None = None
    # The run that this one is a fork of, and the last entry that it has a copy of.
    fork_of: tuple[str, int] | None = None
    # The system account that recorded it.
    user: str = ""
    notes: Raw = NULL
    # None in a run that the first release began: there, a call with no `notes_digest` may have had notes.
    notes_digest: str | None = None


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
    limits: dict[str, int] = {}
    deadline: int | None = None


class OwnerLapsed(Entry, tag="owner_lapsed"):
    """The run was taken from an owner that had fallen silent, and that may still be running its steps in flight."""

    owner: str


class RunParked(Entry, tag="run_parked"):
    wake_at: int | None = None


class MachineStarted(Entry, tag="machine_started"):
    """A child machine went from `pending` to `running`."""

    path: str
    name: str
    digest: str = ""
    input: Raw = NULL
    counts_toward: str = ""
    notes_digest: str = ""


class Transitioned(Entry, tag="transitioned"):
    path: str
    trigger: str
    state: State
    result: Raw = NULL
    failure: Failure | None = None
    cause: Cause | None = None
    notes: Raw = NULL


class FailureLifted(Entry, tag="failure_lifted"):
    """A resume reopened a machine. With a `position`, that operation is retried and later ones are void."""

    path: str
    position: int | None = None


class Placed(Entry):
    """An entry about the operation at one position of one machine."""

    path: str
    position: int


class StepStarted(Placed, tag="step_started"):
    """The intent: on disk before the step's code runs."""

    name: str
    effect: Effect
    key: str
    digest: str
    input: Raw
    attempt: int = 1
    # A limit that it uses a unit of, beside max_steps.
    counts_toward: str = ""
    notes_digest: str = ""


class StepRefused(Placed, tag="step_refused"):
    """The step was due an attempt, and no longer had the authority for one."""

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


class AttemptFailed(Placed, tag="attempt_failed"):
    """With no `retry_at`, the step has failed. If it `may_have_applied`, only a later attempt can settle it."""

    failure: Failure
    retry_at: int | None = None
    tokens: int = 0
    may_have_applied: bool = False


class AttemptVoided(Placed, tag="attempt_voided"):
    """The attempt is known to have had no effect, and uses up no retry."""

    why: str


class Approvers(Struct, frozen=True, omit_defaults=True):
    """Who may approve: someone who claims `role`, isn't named `other_than` and, if `new`, has yet to in this run."""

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
    """It was handed to the process that runs the `onRequest` command."""

    id: str


class RequestAnswered(Entry, tag="request_answered"):
    """`by` and `claimed_roles` are only claimed; `user` is the system account that claimed them."""

    id: str
    digest: str
    verdict: Verdict
    by: str
    user: str
    value: Raw = NULL
    comment: str | None = None
    claimed_roles: tuple[str, ...] = ()
    notes: Raw = NULL


class RequestClosed(Entry, tag="request_closed"):
    id: str
    how: Literal["expired", "withdrawn"]


class SignalSent(Entry, tag="signal_sent"):
    name: str
    value: Raw
    by: str
    notes: Raw = NULL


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
    """An answer or a signal as the workflow got it, where its type filled in defaults."""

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


class StatementsCounted(Placed, tag="statements_counted"):
    """An interpreter has run `total` statements in this machine. They count toward max_steps."""

    total: int


class ProgressReported(Entry, tag="progress_reported"):
    """How far a long step has got. Only the latest counts, and no replay reads it."""

    value: Raw


class GroupOpened(Placed, tag="group_opened"):
    """`names` has one name per branch, or a single one that they all share."""

    kind: GroupKind
    size: int
    names: tuple[str, ...]


class GroupDecided(Placed, tag="group_decided"):
    """The branch that won a race, or whose error ended a group."""

    branch: int


class StateEntered(Placed, tag="state_entered"):
    """A declared machine's checkpoint. `changes` turn the data of the one before into that of this state.

    Nothing earlier in the machine matters any more, but for the positions in `lingering`.
    """

    state: str
    changes: Raw
    trigger: str = ""
    lingering: tuple[int, ...] = ()
    # Changes too, if the data's notes are not those of the state before.
    notes: Raw = NULL


class HistorySummed(Entry, tag="history_summed"):
    """All that still matters of the earlier entries, so that a reader can start here. It adds nothing to them."""

    nonce: str
    summary: Raw


class StopRequested(Entry, tag="stop_requested"):
    by: str


class CancelRequested(Entry, tag="cancel_requested"):
    by: str


class CancelDelivered(Placed, tag="cancel_delivered"):
    pass


# What others may send to a run that they don't own.
Message = RequestAnswered | SignalSent | StopRequested | CancelRequested

_AnyEntry = (
    Message
    | RunCreated
    | RunForked
    | RunClaimed
    | OwnerLapsed
    | RunParked
    | MachineStarted
    | Transitioned
    | FailureLifted
    | StepStarted
    | StepRefused
    | StepFinished
    | AttemptFailed
    | AttemptVoided
    | RequestOpened
    | RequestAnnounced
    | RequestClosed
    | SignalAwaited
    | SignalReceived
    | SignalDiscarded
    | ValueCompleted
    | TimerSet
    | DeadlinePassed
    | ValueRecorded
    | PatchApplied
    | MessageLogged
    | StatementsCounted
    | ProgressReported
    | GroupOpened
    | GroupDecided
    | CancelDelivered
    | StateEntered
    | HistorySummed
)

encode_entry = msgspec.json.Encoder().encode
decode_entry = msgspec.json.Decoder(_AnyEntry).decode
decode_message = msgspec.json.Decoder(Message).decode

APPLICATION_ID: Final = int.from_bytes(b"JALN")
# The number of migrations that each store's schema has.
FORMAT_VERSION: Final = 1
