"""What a front end uses to create, run and inspect other runs. The rest of what it needs is in `frontend`."""

from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine.claims import refuse_if_owned
from jalon.statemachine.core.engine.control import cancel, request_cancel, stop
from jalon.statemachine.core.engine.creation import (
    RESERVED_US,
    check_name,
    describe_run,
    inherit_initiator,
    new_id,
    require_workflow,
)
from jalon.statemachine.core.engine.dispatch import LocalDispatcher
from jalon.statemachine.core.engine.engine import Engine
from jalon.statemachine.core.engine.host import Host, current_host
from jalon.statemachine.core.engine.inbox import answer
from jalon.statemachine.core.engine.loading import AnyWorkflow, target_of
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run, require_unended
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.tags import read_tags
from jalon.statemachine.core.errors import RunOwned
from jalon.statemachine.core.runtime.permit_batch import Permit
from jalon.statemachine.core.runtime.permits import PATIENCE_US
from jalon.statemachine.core.state.decisions import INTERRUPTED, Purpose, stopped
from jalon.statemachine.core.views.run import Run, RunSummary, cost_of, describe_approvers, history_of

__all__ = [
    "INTERRUPTED", "PATIENCE_US", "RESERVED_US", "AnyWorkflow", "ClaimOptions", "Clock", "Engine", "Host",
    "LocalDispatcher", "Permit", "Purpose", "Run", "RunOwned", "RunSummary", "answer", "cancel", "check_name",
    "cost_of", "current_host", "describe_approvers", "describe_run", "fold_snapshot", "history_of", "inherit_initiator",
    "new_id", "read_tags", "refuse_if_owned", "request_cancel", "require_run", "require_unended", "require_workflow",
    "stop", "stopped", "target_of",
]  # fmt: skip
