"""A run's state as a fold over its entries. Live runs, resumes and readers all take this one path."""

from bisect import insort
from collections.abc import Callable, Iterable
from typing import Any, Final, TypeVar, get_args

from msgspec import Raw

from jalon.journal.format import entries as e
from jalon.journal.values import diff
from jalon.statemachine.core.state import compaction, records
from jalon.statemachine.core.state.money import COST, to_nanos

R = TypeVar("R")


class History(records.RunState, eq=False):
    """A run's state, and the rules by which entries change it.

    Each `_on_…` method is the rule for the kinds of entry that its `entry` parameter is annotated with.
    """

    def apply(self, entry: e.Entry) -> None:
        _RULES[type(entry)](self, entry)

    def open_requests(self) -> list[records.RequestRecord]:
        return [request for request in self.requests.values() if request.is_open]

    def apply_new(self, entries: Iterable[e.Entry], now: int) -> list[e.Entry]:
        """For a run with no owner: date and apply each entry as it is made, and return them to be stored."""
        applied = []
        for entry in entries:
            entry.at = now
            self.apply(entry)
            applied.append(entry)
        return applied

    def unmet_signal_waits(self) -> list[e.SignalAwaited]:
        waits = (wait for wait in records.walk(self.root) if isinstance(wait, records.SignalRecord))
        return [wait.awaited for wait in waits if wait.number is None and not wait.expired]

    def has_other_source(self, digest: str) -> bool:
        # Whoever starts a run by name has no source to record.
        return digest != (self.claim or self.created).source and not (self.created.is_unchecked and not self.claim)

    @property
    def began_on_format_1(self) -> bool:
        return self.created.notes_digest is None

    def has_same_notes(self, recorded: str, now: str) -> bool:
        """Whether a call's `notes_digest` is the recorded one, as far as the journal can tell."""
        return recorded == now or (not recorded and self.began_on_format_1)

    def _operation(self, entry: e.Placed, kind: type[R]) -> R:
        self.worked_at = entry.at
        operation = self.machines[entry.path].operations[entry.position]
        assert isinstance(operation, kind)
        return operation

    def _on_claimed(self, entry: e.RunClaimed) -> None:
        self.claim = entry
        self.wake_at = None
        self.source_changed |= entry.source_changed
        self.limits |= entry.limits
        self.deadline = entry.deadline or self.deadline
        self.served = entry.served or self.served
        self.version = self.version if entry.version is None else entry.version
        self.is_resume_requested = False
        if entry.lifts:
            self.stop = None
            self.deaths = self.lone_deaths = 0

    def _on_resume_requested(self, entry: e.ResumeRequested) -> None:
        self.limits |= entry.limits
        self.deadline = entry.deadline or self.deadline
        self.stop, self.is_resume_requested = None, True
        self.deaths = self.lone_deaths = 0

    def _on_input_replaced(self, entry: e.InputReplaced) -> None:
        self.replaced_input = entry
        self.take_replaced_input()

    def _on_input_checked(self, entry: e.InputChecked) -> None:
        self.checked_input = entry

    def _on_status_set(self, entry: e.StatusSet) -> None:
        self.status = entry.value

    def _on_owner_lapsed(self, entry: e.OwnerLapsed) -> None:
        for step in self.unsettled.values():
            if step.status == "open" and step.doubt is None and step.lapsed_at is None:
                step.lapsed_at = entry.at

    def _on_parked(self, entry: e.RunParked) -> None:
        self.wake_at = entry.wake_at

    def _on_woken(self, entry: e.RunWoken) -> None:
        self.wake_at = entry.at

    def _on_limiter_awaited(self, entry: e.LimiterAwaited) -> None:
        self.machines[entry.path].awaited, self.has_awaited_limiter = entry, True

    def _on_cost_recorded(self, entry: e.CostRecorded) -> None:
        _charge(self.machines[entry.path], to_nanos(entry.amount))
        if entry.unpriced:
            self.unpriced[entry.unpriced] = entry.is_limited

    def _on_model_changed(self, entry: e.ModelChanged) -> None:
        was = self.model_change or entry
        self.model_change = e.ModelChanged(entry.model or was.model, was.options | entry.options, entry.by)
        # A call that waits for the old model to come back can go to the new one at once.
        for step in records.walk(self.root):
            if isinstance(step, records.StepRecord) and step.retry_at and step.intent.effect == "none":
                step.retry_at = min(step.retry_at, entry.at)

    def _on_machine_started(self, entry: e.MachineStarted) -> None:
        machine = records.MachineRecord(entry.path, entry.name, entry.digest, entry.input, entry.counts_toward)
        machine.state, machine.notes_digest = "running", entry.notes_digest
        machine.started_at = machine.changed_at = self.worked_at = entry.at
        machine.cleans_up = self.cancel is not None
        self.machines[entry.path] = machine
        parent_path, _, place = entry.path.rpartition("/")
        position, _, branch = place.partition(".")
        parent = self.machines[parent_path or e.ROOT]
        operations = parent.operations
        if branch:
            group = operations[int(position)]
            assert isinstance(group, records.GroupRecord)
            group.branches[int(branch)] = machine
            machine.inline_in = parent.shown_name if group.is_inline(machine) else None
            machine.key, machine.after_us = entry.key, entry.after_us
        else:
            operations[int(position)] = machine

    def _on_transitioned(self, entry: e.Transitioned) -> None:
        machine = self.machines[entry.path]
        died = entry.failure is not None and entry.failure.reason == "interrupted"
        if not died:
            self.worked_at = entry.at
        machine.running_us = machine.running_time(max(self.worked_at, machine.changed_at))
        machine.changed_at = self.worked_at
        machine.state, machine.result, machine.notes = entry.state, entry.result, entry.notes
        if machine.visit and entry.state == "done":
            # A declared machine's result is its data, which is not stored a second time.
            machine.result = Raw(diff.rebuild(machine.changes))
            machine.notes = machine.notes_at(machine.visit.position)
        if entry.state != "waiting":
            machine.awaited = None
        machine.failure, machine.cause = entry.failure, entry.cause
        machine.has_outcome = entry.trigger in ("finish", "fail", "cancel")
        if machine is self.root:
            self.is_final = e.is_final(entry)
            if entry.trigger == "start":
                machine.started_at = entry.at
            if died:
                self.deaths += 1
                self.lone_deaths += bool(self.claim and self.claim.alone)

    def _on_failure_lifted(self, entry: e.FailureLifted) -> None:
        machine = self.machines[entry.path]
        machine.has_outcome = False
        if machine.failure and machine.failure.reason == "timeout" and machine is not self.root:
            machine.started_at = entry.at
        if entry.position is None:
            _reopen_failed_embed(machine.operations.get(machine.last_position))
            return
        while machine.last_position > entry.position:
            self._void(machine, machine.operations.popitem()[1])
        match machine.operations[entry.position]:
            case records.StepRecord() as step:
                step.status, step.failures = "lifted", 0
            case records.GroupRecord() as embed if entry.branch is not None:
                at = embed.ending_of(entry.branch)
                while len(embed.branches) > embed.endings[at].calls_before:
                    self._void(machine, embed.branches.popitem()[1])
                embed.endings, embed.ended = embed.endings[:at], None
            case records.GroupRecord() as group if group.opened.kind != "race":
                group.decided = None

    def _void(self, machine: records.MachineRecord, operation: records.Operation) -> None:
        for voided in records.walk(operation):
            if isinstance(voided, records.MachineRecord):
                del self.machines[voided.path]
                _charge(machine, voided.spent.get(COST, 0))
            elif isinstance(voided, records.SignalRecord) and voided.number is not None:
                insort(self.unread_signals[voided.awaited.name], voided.number)

    def _on_step_started(self, entry: e.StepStarted) -> None:
        self.worked_at = entry.at
        machine = self.machines[entry.path]
        operations, machine.awaited = machine.operations, None
        step = operations.get(entry.position)
        if isinstance(step, records.StepRecord):
            step.intent, step.status, step.retry_at, step.doubt = entry, "open", None, None
            step.lapsed_at = None
        else:
            step = operations[entry.position] = records.StepRecord(entry)
        if entry.effect != "none":
            self.unsettled[entry.key] = step

    def _on_step_refused(self, entry: e.StepRefused) -> None:
        never = e.StepStarted(entry.path, entry.position, entry.name, "none", entry.key, entry.digest, entry.input, 0)
        self.machines[entry.path].operations.setdefault(entry.position, records.StepRecord(never))
        step = self._settle(entry)
        step.status, step.failure = "failed", entry.failure

    def _settle(self, entry: e.Placed) -> records.StepRecord:
        step = self._operation(entry, records.StepRecord)
        step.doubt = step.lapsed_at = None
        self.unsettled.pop(step.intent.key, None)
        return step

    def _on_step_finished(self, entry: e.StepFinished) -> None:
        step = self._settle(entry)
        step.status, step.result, step.notes = "done", entry.result, entry.notes
        step.saved = None
        step.tokens += entry.tokens
        self.deaths = self.lone_deaths = 0

    def _on_step_saved(self, entry: e.StepSaved) -> None:
        step = self._operation(entry, records.StepRecord)
        # A step that saves the same thing each time before it kills its process has made no progress.
        if step.saved is None or step.saved.value != entry.value:
            self.deaths = self.lone_deaths = 0
        step.saved = entry

    def _on_attempt_failed(self, entry: e.AttemptFailed) -> None:
        step = self._settle(entry)
        step.status = "failed" if entry.retry_at is None else "ready"
        step.failure, step.retry_at, step.run_status = entry.failure, entry.retry_at, self.status
        step.failures += 1
        step.tokens += entry.tokens
        if entry.may_have_applied:
            self.unsettled[step.intent.key] = step
        self.deaths = self.lone_deaths = 0

    def _on_attempt_voided(self, entry: e.AttemptVoided) -> None:
        self._settle(entry).status = "ready"

    def _on_request_opened(self, entry: e.RequestOpened) -> None:
        request = self.requests[entry.id] = records.RequestRecord(entry)
        self.request_count += 1
        if entry.kind == "doubt":
            step = self._operation(entry, records.StepRecord)
            step.status, step.doubt = "open", request
            self.unsettled[step.intent.key] = step
        else:
            self.machines[entry.path].operations[entry.position] = request

    def _on_request_announced(self, entry: e.RequestAnnounced) -> None:
        if request := self.requests.get(entry.id):
            request.is_announced = True

    def _on_request_answered(self, entry: e.RequestAnswered) -> None:
        # The request may have been withdrawn and compacted away while its answer was in the inbox.
        if request := self.requests.get(entry.id):
            request.answer = entry
        self._wake_for(entry)

    def _on_request_closed(self, entry: e.RequestClosed) -> None:
        self.requests[entry.id].closed = entry

    def _wake_for(self, message: e.Message) -> None:
        self.wake_at = min(self.wake_at or message.at, message.at)

    def _on_signal_sent(self, entry: e.SignalSent) -> None:
        self.unread_signals[entry.name].append(self.signal_count)
        self.signals[self.signal_count] = entry
        self.signal_count += 1
        self._wake_for(entry)

    def _on_signal_awaited(self, entry: e.SignalAwaited) -> None:
        self.machines[entry.path].operations[entry.position] = records.SignalRecord(entry)

    def _on_signal_read(self, entry: e.SignalReceived | e.SignalDiscarded) -> None:
        if isinstance(entry, e.SignalReceived):
            self._operation(entry, records.SignalRecord).number = entry.number
        self.unread_signals[self.signals[entry.number].name].remove(entry.number)

    def _on_value_completed(self, entry: e.ValueCompleted) -> None:
        wait = self.machines[entry.path].operations[entry.position]
        assert isinstance(wait, records.RequestRecord | records.SignalRecord)
        wait.completed, wait.notes = entry.value, entry.notes

    def _on_timer_set(self, entry: e.TimerSet) -> None:
        self.machines[entry.path].operations[entry.position] = records.TimerRecord(entry.deadline)

    def _on_deadline_passed(self, entry: e.DeadlinePassed) -> None:
        wait = self.machines[entry.path].operations[entry.position]
        assert isinstance(wait, records.TimerRecord | records.SignalRecord)
        wait.expired = True

    def _on_value_recorded(self, entry: e.ValueRecorded) -> None:
        self.machines[entry.path].operations[entry.position] = entry

    def _on_patch_applied(self, entry: e.PatchApplied) -> None:
        machine = self.machines[entry.path]
        machine.patches.add(entry.name)
        if machine.visit:
            machine.visit.patches.add(entry.name)

    def _on_message_logged(self, entry: e.MessageLogged) -> None:
        if not entry.in_step:
            logged, place = self.machines[entry.path].logged, f"{entry.position} {entry.message}"
            logged[place] = logged.get(place, 0) + 1

    def _on_statements_counted(self, entry: e.StatementsCounted) -> None:
        self.machines[entry.path].statements = entry.total

    def _on_progress_reported(self, entry: e.ProgressReported) -> None:
        self.progress = entry.value
        self.worked_at = entry.at
        self.deaths = self.lone_deaths = 0

    def _on_group_opened(self, entry: e.GroupOpened) -> None:
        self.machines[entry.path].operations[entry.position] = records.GroupRecord(entry)

    def _on_group_decided(self, entry: e.GroupDecided) -> None:
        self._operation(entry, records.GroupRecord).decided = entry.branch

    def _on_keyed_call_ended(self, entry: e.KeyedCallEnded) -> None:
        embed = self._operation(entry, records.GroupRecord)
        embed.endings.append(records.KeyedEnding(entry.branch, len(embed.branches), entry.is_cancelled, entry.after_us))

    def _on_embed_ended(self, entry: e.EmbedEnded) -> None:
        self._operation(entry, records.GroupRecord).ended = entry

    def _on_turn_recorded(self, entry: e.TurnRecorded) -> None:
        """Only those who show a conversation read it."""

    def _on_stop_requested(self, entry: e.StopRequested) -> None:
        self.stop = entry

    def _on_cancel_requested(self, entry: e.CancelRequested) -> None:
        self.cancel = self.cancel or entry
        # Its clean-up must run, even in a run that was stopped.
        self.stop = None
        self._wake_for(entry)

    def _on_cancel_delivered(self, entry: e.CancelDelivered) -> None:
        self.machines[entry.path].cancelled_at = entry.position

    def _on_state_entered(self, entry: e.StateEntered) -> None:
        machine = self.machines[entry.path]
        number = machine.visit.number + 1 if machine.visit else 0
        if self.compact:
            compaction.drop_left_state(self, entry)
        machine.operations[entry.position] = records.StateRecord(entry.position, entry.state, entry.trigger, number)
        machine.checkpoint, machine.patches, machine.logged = entry.position, set(), {}
        machine.changes.append(entry.changes)
        if entry.notes != e.NULL:
            machine.note_changes[entry.position] = entry.notes
        self.worked_at = entry.at
        self.deaths = self.lone_deaths = 0

    def _on_summed(self, entry: e.HistorySummed) -> None:
        self.summary_bytes = len(entry.summary)
        # No run that has entered a state is pending: the entries before the summary were left out.
        if self.root.state == "pending":
            compaction.restore(self, entry)
        elif self.compact:
            compaction.drop_unreachable(self)

    def _on_forked(self, entry: e.RunForked) -> None:
        """The time between the original's entry and the fork counts toward no time-out."""
        for machine in self.machines.values():
            if not machine.has_outcome:
                machine.running_us = machine.running_time(max(self.worked_at, machine.changed_at))
                machine.started_at = machine.changed_at = entry.at
        for request in self.requests.values():
            request.is_announced = False
        # What a step saved is about the original's attempts, which had another key.
        for step in records.walk(self.root):
            if isinstance(step, records.StepRecord):
                step.saved = None
        self.stop = self.claim = self.deadline = None
        self.deaths = self.lone_deaths = 0
        self.worked_at = entry.at


def _reopen_failed_embed(embed: records.Operation | None) -> None:
    """Its own code raised, and may have been mended. The calls that it cancelled on its way out can go on."""
    if isinstance(embed, records.GroupRecord) and embed.ended and embed.ended.has_failed:
        embed.ended, endings = None, embed.endings
        while endings and endings[-1].is_cancelled and endings[-1].calls_before == len(embed.branches):
            endings.pop()


def _charge(machine: records.MachineRecord, nanos: int) -> None:
    if nanos:
        machine.spent[COST] = machine.spent.get(COST, 0) + nanos


_RULES: Final[dict[type, Callable[[History, Any], None]]] = {
    kind: rule
    for name, rule in vars(History).items()
    if name.startswith("_on_")
    for kind in get_args(rule.__annotations__["entry"]) or [rule.__annotations__["entry"]]
}


def fold(entries: list[e.Entry], *, compact: bool = False) -> History:
    created = entries[0]
    assert isinstance(created, e.RunCreated)
    root = records.MachineRecord(e.ROOT, created.workflow, created.digest, created.input)
    root.started_at = root.changed_at = created.at
    root.notes_digest = created.notes_digest or ""
    history = History(created, root, {e.ROOT: root}, compact, limits=dict(created.limits), worked_at=created.at)
    code = created.target.needs or created.target
    history.served, history.version = code.served_name, code.version
    for entry in entries[1:]:
        _RULES[type(entry)](history, entry)
    return history
