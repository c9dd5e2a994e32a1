"""Everything that is known about a run at one point in its journal."""

from collections import defaultdict

from msgspec import Raw, Struct, field

from jalon.journal.format import entries as e
from jalon.statemachine.core.state.records import MachineRecord, RequestRecord, StepRecord


class StoredState(Struct, kw_only=True, eq=False):
    """The fields that a summary stores unchanged. Their names are part of the journal's format."""

    request_count: int = 0
    signal_count: int = 0
    signals: dict[int, e.SignalSent] = {}
    limits: dict[str, int] = {}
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


class RunState(StoredState, eq=False):
    """With `compact`, it drops the states that declared machines have left. An owner's must, to bound its memory."""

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
