"""A run's entries, put in words."""

import dataclasses
from datetime import datetime
from typing import Any, Final

from msgspec import Raw
from msgspec.structs import replace

from jalon.common.times import SECOND, to_datetime
from jalon.common.wording import local_time
from jalon.journal.format import entries as e
from jalon.journal.values.canonical import encode
from jalon.journal.values.codec import JSON
from jalon.statemachine.core.state.history import History, fold
from jalon.statemachine.core.state.money import show_amount
from jalon.statemachine.core.state.records import MachineRecord, StepRecord, describe_group
from jalon.statemachine.core.text import excerpt
from jalon.statemachine.core.views.run import label_of

_EXCERPT_BYTES: Final = 160
_DATA_FIELDS: Final = ("input", "result", "subject", "value")
_NOTES: Final = ("notes", "notes_digest", "note_changes", "fields")
# Their keys are the user's, and may be called anything.
_USERS_OWN: Final = (*_DATA_FIELDS, "changes", "completed", "schema", "unread_signals", "tags", "status")
_MASK: Final = Raw(b'"**********"')
_SECRET_IN_SCHEMA: Final = b'"format":"password"'
# The kinds of front end whose data holds other runs' input, with its notes.
HOLDS_INPUTS: Final[set[str]] = set()


@dataclasses.dataclass(frozen=True)
class Event:
    """One entry. `agent` names the machine at `path`; `what` happened, and `detail` has the data involved."""

    seq: int
    at: datetime
    path: str
    agent: str
    what: str
    detail: str
    entry: e.Entry
    # What to show in the place of an entry whose JSON has a secret in it.
    _masked: e.Entry | None = dataclasses.field(default=None, repr=False)
    # It only keeps an embed's calls in order, and the call's own entries tell a person the rest.
    is_bookkeeping: bool = False

    @property
    def text(self) -> str:
        return f"{self.what}: {self.detail}" if self.detail else self.what

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = _without_notes(JSON.load(e.encode_entry(self._masked or self.entry)))
        shown = {"seq": self.seq, "at": self.at.isoformat(), "path": self.path, "agent": self.agent}
        return shown | {"type": stored["type"], "text": self.text, "entry": stored}

    def concerns(self, agent: str) -> bool:
        """`agent` is a machine's name, or a path, which takes in the machines under it."""
        return concerns(self.path, self.agent, agent)


def holds_secret(opened: e.RequestOpened) -> bool:
    """Whether an answer to it may have a secret in it, as it was typed."""
    return _SECRET_IN_SCHEMA in bytes(opened.schema)


def concerns(path: str, name: str, wanted: str) -> bool:
    return wanted in (name, path) or path.startswith(f"{wanted.rstrip('/')}/")


def _without_notes(stored: Any, but: tuple[str, ...] = _USERS_OWN) -> Any:
    """Notes are for the codec, and may hold a secret that the JSON masks. A summary has them in its records."""
    if isinstance(stored, list):
        return [_without_notes(item, but) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if "op" in stored and stored.get("at", [])[-1:] == ["notes"]:
        # A change to the notes of another run's input.
        return stored | {"value": JSON.load(_MASK)}
    return {key: it if key in but else _without_notes(it, but) for key, it in stored.items() if key not in _NOTES}


class EventFormatter:
    """Turns a run's entries into events. Give them to `tell` or `skip` in order, from the first."""

    history: History

    def __init__(self, *, compact: bool = False) -> None:
        self.seq = 0
        self._compact = compact

    def skip(self, entry: e.Entry) -> None:
        """Take an entry in without putting it in words."""
        self.seq += 1
        if isinstance(entry, e.RunCreated):
            self.history = fold([entry], compact=self._compact)
        else:
            self.history.apply(entry)

    def machine_of(self, entry: e.Entry) -> tuple[str, MachineRecord]:
        """The path that an entry is about, and the machine to name for it. The entry must have been taken in."""
        path: str = getattr(entry, "path", e.ROOT)
        if isinstance(entry, (e.RequestAnswered, e.RequestClosed)) and entry.id in self.history.requests:
            path = self.history.requests[entry.id].opened.path
        return path, self.history.machines.get(path, self.history.root)

    def tell(self, entry: e.Entry) -> Event:
        left = self.history.machines[entry.path].visit if isinstance(entry, e.StateEntered) else None
        claim = self.history.claim if isinstance(entry, e.RunClaimed) else None
        self.skip(entry)
        path, machine = self.machine_of(entry)
        what = self._of_run(entry) or self._of_step(entry) or _of_wait(entry) or _of_code(entry)
        if claim and claim.alone and isinstance(entry, e.RunClaimed) and claim.epoch == entry.epoch and not entry.alone:
            what = f"process {entry.pid} has other runs too"
        if left:
            what = f"{left.state} → {what}"
        if machine.inline_in and isinstance(entry, e.MachineStarted | e.Transitioned):
            what = f"{machine.name} call {what}"
        masked = self._mask(entry)
        data = next((getattr(masked or entry, field) for field in _DATA_FIELDS if hasattr(entry, field)), e.NULL)
        detail = "" if data == e.NULL else excerpt(data, _EXCERPT_BYTES)
        at, is_bookkeeping = to_datetime(entry.at), _is_bookkeeping(entry, machine)
        return Event(self.seq, at, path, machine.shown_name, what, detail, entry, masked, is_bookkeeping)

    def _mask(self, entry: e.Entry) -> e.Entry | None:
        if self.history.created.target.kind in HOLDS_INPUTS:
            held = {name: data for name in _USERS_OWN if isinstance(data := getattr(entry, name, None), Raw)}
            return replace(entry, **{name: Raw(encode(_without_notes(JSON.load(it), ()))) for name, it in held.items()})
        if isinstance(entry, e.RequestAnswered) and entry.notes == e.NULL and entry.value != e.NULL:
            # It is stored as it was typed. The entry that takes it in shows all but the secret.
            request = self.history.requests.get(entry.id)
            if request and holds_secret(request.opened):
                return replace(entry, value=_MASK)
        return None

    def _of_run(self, entry: e.Entry) -> str | None:
        match entry:
            case e.RunCreated():
                fork = " as a fork of {} at entry {}".format(*entry.fork_of) if entry.fork_of else ""
                return f"created{fork}{_until(entry.starts_at)}"
            case e.InputReplaced():
                return "input replaced by a later start" + _until(entry.starts_at)
            case e.RunWoken():
                return "its turn has come at a limiter"
            case e.InputChecked():
                return "input checked"
            case e.ResumeRequested():
                return f"resume requested by {entry.by}"
            case e.ModelChanged():
                options = f", with the options {encode(entry.options).decode()}" if entry.options else ""
                return f"model {f'changed to {entry.model}' if entry.model else 'kept'} by {entry.by}{options}"
            case e.RunForked():
                return "forked: the entries above are copies"
            case e.StateEntered():
                return f"{entry.state} ({entry.trigger})" if entry.trigger else f"starts in {entry.state}"
            case e.HistorySummed():
                return "history summed up, for resumes to start from"
            case e.OwnerLapsed():
                return f"taken from {entry.owner}, whose lease had run out"
            case e.RunClaimed():
                changed = "; the source differs from the last time" if entry.source_changed else ""
                return f"taken up by process {entry.pid}{changed}"
            case e.RunParked():
                return "parked" + (f" until {local_time(entry.wake_at)}" if entry.wake_at else "")
            case e.MachineStarted():
                return f"running, with the key {entry.key}" if entry.key else "running"
            case e.Transitioned(failure=e.Failure() as failure):
                return ": ".join(filter(None, (label_of("error", failure.reason), failure.describe())))
            case e.Transitioned():
                return entry.state
            case e.StepRefused():
                return f"{entry.name} was refused: {entry.failure.message}"
            case e.FailureLifted():
                return "failure lifted, to be tried again"
            case e.StopRequested():
                return f"stop requested by {entry.by}"
            case e.CancelRequested():
                return f"cancellation requested by {entry.by}"
        return None

    def _of_step(self, entry: e.Entry) -> str | None:
        if not isinstance(entry, e.StepStarted | e.StepSaved | e.StepFinished | e.AttemptFailed | e.AttemptVoided):
            return None
        step = self.history.machines[entry.path].operations[entry.position]
        assert isinstance(step, StepRecord)
        intent = step.intent
        match entry:
            case e.StepStarted():
                again = f" (attempt {entry.attempt})" if entry.attempt > 1 else ""
                return f"{intent.name} started{again}"
            case e.StepSaved():
                return f"{intent.name} saved"
            case e.StepFinished(reconciled=True):
                return f"{intent.name} was found to have taken effect"
            case e.StepFinished():
                return f"{intent.name} done in {(entry.at - intent.at) / SECOND:.2f} s"
            case e.AttemptFailed():
                retry = f"; retry at {local_time(entry.retry_at)}" if entry.retry_at else ""
                return entry.failure.describe() + retry
        return f"{intent.name} had no effect: {entry.why}"


def _is_bookkeeping(entry: e.Entry, machine: MachineRecord) -> bool:
    if isinstance(entry, e.KeyedCallEnded):
        return not entry.is_cancelled
    is_routine = isinstance(entry, e.MachineStarted) or (isinstance(entry, e.Transitioned) and not entry.failure)
    return is_routine and bool(machine.inline_in and machine.key)


def _until(starts_at: int | None) -> str:
    return f", to start at {local_time(starts_at)}" if starts_at else ""


def _standing(answer: e.RequestAnswered) -> str:
    """What follows the name of whoever answered. A name may hold any text, so a claim is told from a fact here."""
    roles = ", ".join(answer.claimed_roles)
    if answer.verified:
        return f" (verified{f', as {roles}' if roles else ''})"
    could_mislead = "verified" in answer.by.casefold()
    return (f", claiming to be {roles}" if roles else "") + (", a name that is only claimed" if could_mislead else "")


def _of_wait(entry: e.Entry) -> str | None:
    match entry:
        case e.RequestOpened():
            return f"{entry.id} opened ({entry.kind})"
        case e.RequestAnnounced():
            return f"{entry.id} handed to onRequest"
        case e.RequestAnswered():
            comment = f" ({entry.comment})" if entry.comment else ""
            return f"{entry.id} answered by {entry.by}{_standing(entry)}: {entry.verdict}{comment}"
        case e.RequestClosed():
            return f"{entry.id} {entry.how}"
        case e.SignalSent():
            return f"signal {entry.name} sent by {entry.by}" + (f" with the key {entry.key}" if entry.key else "")
        case e.SignalAwaited():
            return f"waits for the signal {entry.name}"
        case e.SignalReceived():
            return "signal received"
        case e.SignalDiscarded():
            return f"signal discarded: {entry.why}"
        case e.ValueCompleted():
            return "defaults filled in"
        case e.LimiterAwaited():
            return f"{entry.name} waits for the limiter {' and '.join(entry.limiters)}"
        case e.TimerSet():
            return f"sleeps until {local_time(entry.deadline)}"
        case e.DeadlinePassed():
            return "deadline passed"
    return None


def _of_code(entry: e.Entry) -> str:
    match entry:
        case e.MessageLogged():
            return entry.message
        case e.ValueRecorded():
            return entry.note or entry.name
        case e.StatementsCounted():
            return f"{entry.total:,} statements so far"
        case e.CostRecorded() if entry.unpriced:
            return f"no price is known for {entry.unpriced}, so it adds nothing to the run's cost"
        case e.CostRecorded():
            return f"{entry.step} spent {show_amount(entry.amount)}"
        case e.StatusSet():
            return "status"
        case e.ProgressReported():
            return "progress"
        case e.PatchApplied():
            return f"patch {entry.name} applies"
        case e.GroupOpened():
            return describe_group(entry.kind, entry.size, entry.names)
        case e.GroupDecided():
            return f"branch {entry.branch} ended the group"
        case e.KeyedCallEnded():
            return (
                f"the embedded code {'cancelled' if entry.is_cancelled else 'took the outcome of'} call {entry.branch}"
            )
        case e.EmbedEnded():
            return f"the embedded code {'raised' if entry.has_failed else 'returned'}"
        case e.TurnRecorded():
            return f"{entry.agent} used {entry.input_tokens + entry.output_tokens:,} tokens"
    assert isinstance(entry, e.CancelDelivered)
    return "cancellation raised"
