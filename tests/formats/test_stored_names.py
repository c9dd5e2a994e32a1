"""The names that each format stores, as its release spelt them. More may be added, but none renamed or removed.

A key is a tag, or the way from a tag to something with none. Its value lists the fields there, or the allowed words.
"""

import importlib
import pkgutil

import pytest
from msgspec import inspect

import jalon
from jalon.journal.format.entries import decode_entry
from jalon.statemachine.core.failures import capture
from jalon.statemachine.core.state.compaction import _decode_summary

ENTRIES = {
    "request_answered": "id digest verdict by user value comment claimed_roles at",
    "request_answered.verdict": "applied approved denied fail replied retry",
    "signal_sent": "name value by at",
    "stop_requested": "by at",
    "cancel_requested": "by at",
    "run_created": (
        "workflow target cwd input digest nonce source name limits timeout_us parent key_id reserved_until batch "
        "pass_of fork_of user at"
    ),
    "run_created.target": "kind name file module root needs",
    "run_forked": "at",
    "run_claimed": "epoch pid source source_changed alone lifts limits deadline at",
    "owner_lapsed": "owner at",
    "run_parked": "wake_at at",
    "machine_started": "path name digest input counts_toward at",
    "transitioned": "path trigger state result failure cause at",
    "transitioned.state": "done error pending running waiting",
    "transitioned.failure": "reason message type classes step note trace by at comment final",
    "transitioned.failure.reason": (
        "budget cancelled crashing diverged expired failed interrupted rejected stopped timeout"
    ),
    "transitioned.cause": "position branch handled",
    "failure_lifted": "path position at",
    "step_started": "path position name effect key digest input attempt counts_toward at",
    "step_started.effect": "idempotent none once",
    "step_refused": "path position name key digest input failure at",
    "step_finished": "path position result reconciled tokens at",
    "attempt_failed": "path position failure retry_at tokens may_have_applied at",
    "attempt_voided": "path position why at",
    "request_opened": "path position id kind subject digest schema deadline note approvers at",
    "request_opened.kind": "approval doubt question",
    "request_opened.approvers": "role other_than new",
    "request_announced": "id at",
    "request_closed": "id how at",
    "request_closed.how": "expired withdrawn",
    "signal_awaited": "path position name schema deadline at",
    "signal_received": "path position number at",
    "signal_discarded": "path position number why at",
    "value_completed": "path position value at",
    "timer_set": "path position deadline at",
    "deadline_passed": "path position at",
    "value_recorded": "path position name value note at",
    "patch_applied": "path position name at",
    "message_logged": "path position message in_step at",
    "statements_counted": "path position total at",
    "progress_reported": "value at",
    "group_opened": "path position kind size names at",
    "group_opened.kind": "errands gather parallel race",
    "group_decided": "path position branch at",
    "cancel_delivered": "path position at",
    "state_entered": "path position state changes trigger lingering at",
    "history_summed": "nonce summary at",
}
SUMMARY = {
    "summary": (
        "root stray_requests unsettled unread_signals request_count signal_count signals limits deadline claim "
        "source_changed stop cancel wake_at deaths lone_deaths worked_at"
    ),
    "MachineRecord": (
        "path name digest input counts_toward state has_outcome result failure cause operations patches logged "
        "cleans_up errand_of cancelled_at started_at changed_at running_us checkpoint changes spent irrevocable "
        "statements"
    ),
    "StepRecord": "intent status result tokens failure failures retry_at doubt lapsed_at",
    "StepRecord.status": "done failed lifted open ready",
    "RequestRecord": "opened answer closed completed is_announced",
    "SignalRecord": "awaited number completed expired",
    "TimerRecord": "deadline expired",
    "StateRecord": "position state trigger number patches",
    "GroupRecord": "opened branches decided",
}
ADDED_ENTRIES_2 = {
    "run_created": "notes notes_digest tags is_unchecked priority starts_at debounce initiator row",
    "run_created.target": "version",
    "run_created.row": "batch line key",
    "input_replaced": "start_id input digest starts_at notes notes_digest is_unchecked at",
    "input_checked": "input notes at",
    "run_claimed": "version served",
    "resume_requested": "by limits deadline at",
    "run_woken": "at",
    "machine_started": "notes_digest key after_us",
    "transitioned": "notes",
    "transitioned.failure": "fields",
    "failure_lifted": "branch",
    "step_started": "notes_digest",
    "step_finished": "notes",
    "step_saved": "path position value notes at",
    "turn_recorded": (
        "path position agent messages conversation input_tokens output_tokens excerpts model provider "
        "cache_read_tokens cache_write_tokens at"
    ),
    "turn_recorded.excerpts": "path position start end is_quoted",
    "cost_recorded": "path step amount unpriced is_limited at",
    "model_changed": "model options by at",
    "limiter_awaited": "path position name limiters at",
    "request_opened": "notes_digest",
    "request_answered": "notes verified",
    "signal_sent": "notes key",
    "value_completed": "notes",
    "status_set": "path value at",
    "group_opened.kind": "embed",
    "keyed_call_ended": "path position branch is_cancelled after_us at",
    "embed_ended": "path position has_failed after_us at",
    "state_entered": "notes",
}
ADDED_SUMMARY_2 = {
    "summary": (
        "served version checked_input status is_resume_requested replaced_input has_awaited_limiter unpriced "
        "model_change"
    ),
    "MachineRecord": "notes_digest notes note_changes awaited key after_us",
    "StepRecord": "notes saved run_status",
    "RequestRecord": "notes",
    "SignalRecord": "notes",
    "GroupRecord": "endings ended",
    "GroupRecord.endings": "branch calls_before is_cancelled after_us",
}
# Each is stored as `jalon:Name`. Left out: those of `jalon.testing`, and private ones that never leave their module.
EXCEPTIONS = (
    "JalonError JournalError InvalidJournal Unreachable KeyNeeded OwnershipLost Unstorable RunPruned "
    "McpError McpNotSent McpOutcomeUnknown NotStarted BadDecision NodeFailed Cut ToolFailure "
    "ModelError Retryable EmptyReply AccessDenied UnknownModel ContextTooLong ReplyTooLong RequestRefused "
    "InvalidEndpoint ScriptExhausted "
    "InvalidFile NoEndpoint NoHeader RepeatedKey Faults Unreadable Misspelt ValueFault BadRow BadValue AmbiguousValue "
    "InvalidInput UnknownRun Refused RunOwned NotApplied OutcomeUnknown GaveUp Cancelled Unwind "
    "OperationFailed StepFailed Rejected Expired "
    "OutputDoesNotFit VerificationFailed RowsFailed UnknownSchedule CommandFailed TooManyRuns "
    "Fault Lasting BusinessFault AuthorityFault ProviderFault HandlerFault Stopped _Lost "
    "NotServed NoThread NoSandbox StaleReasoning Unavailable"
)


def members(kind):
    """The structs and sets of words that a type is made of."""
    match kind:
        case inspect.StructType() | inspect.LiteralType():
            return [kind]
        case inspect.UnionType(types=types):
            return [member for each in types for member in members(each)]
        case inspect.DictType(value_type=inner) | inspect.CollectionType(item_type=inner):
            return members(inner)
    return []


def readable_by(decode):
    """By stored tag, the structs that a decoder accepts at any depth. Going by that leaves class names free."""
    top = members(inspect.type_info(decode.__self__.type))
    found, left = {kind.tag or "summary": kind for kind in top}, list(top)
    while left:
        for kind in (kind for field in left.pop().fields for kind in members(field.type)):
            if getattr(kind, "tag", None) and kind.tag not in found:
                found[kind.tag] = kind
                left.append(kind)
    return found


def follow(kinds, key):
    tag, *way = key.split(".")
    assert tag in kinds, f"Nothing is read by the tag {tag}."
    kind = kinds[tag]
    assert kind.tag_field == (kind.tag and "type")
    for name in way:
        [kind] = (member for field in kind.fields if field.encode_name == name for member in members(field.type))
    return kind


def joined(*pins):
    return {key: " ".join(each.get(key, "") for each in pins) for pinned in pins for key in pinned}


@pytest.mark.parametrize(
    ("decode", "pinned"),
    [
        pytest.param(decode_entry, ENTRIES, id="entries-1"),
        pytest.param(_decode_summary, SUMMARY, id="summary-1"),
        pytest.param(decode_entry, joined(ENTRIES, ADDED_ENTRIES_2), id="entries-2"),
        pytest.param(_decode_summary, joined(SUMMARY, ADDED_SUMMARY_2), id="summary-2"),
    ],
)
def test_every_stored_tag_field_and_word_is_still_read(decode, pinned):
    kinds = readable_by(decode)
    for key, text in pinned.items():
        kind, names = follow(kinds, key), set(text.split())
        if isinstance(kind, inspect.LiteralType):
            assert names <= set(kind.values), key
        else:
            assert names <= {field.encode_name for field in kind.fields}, key
            # What a release wrote lacks any later field, so that needs a default.
            assert {field.encode_name for field in kind.fields if field.required} <= names, key
            if kind.array_like:
                assert [field.encode_name for field in kind.fields][: len(names)] == text.split(), key


def test_every_stored_name_of_an_exception_still_belongs_to_a_class():
    """A replay tells what was raised by these names. The classes may be in any module."""
    modules = [it.name for it in pkgutil.walk_packages(jalon.__path__, "jalon.") if not it.name.endswith("__main__")]
    values = [value for name in modules for value in vars(importlib.import_module(name)).values()]
    kinds = {it for it in values if isinstance(it, type) and issubclass(it, BaseException)}
    errors = [kind.__new__(kind) for kind in kinds if kind.__module__.startswith("jalon.")]
    stored = {capture(error, step="step").classes[0] for error in errors}
    assert {f"jalon:{name}" for name in EXCEPTIONS.split()} - stored == set()


async def test_a_built_in_run_records_the_module_that_a_format_1_worker_imports(world):
    async with world.engine() as engine:
        schedule = await engine.schedules.add("nightly", engine.schedules.shell("true"), "every 1d")
        shell = await engine.start(engine.schedules.shell("true"))
        created = [(await engine.logs(id))[0].entry for id in (schedule["id"], shell.id)]
    prefix = "jalon.statemachine.schedules"
    assert [entry.target.module for entry in created] == [f"{prefix}.firing", f"{prefix}.shell"]
