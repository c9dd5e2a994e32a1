"""What a front end uses to create, run and inspect other runs. The rest of what it needs is in `frontend`."""

from jalon.statemachine.core.engine.control import cancel, request_cancel, stop
from jalon.statemachine.core.engine.creation import check_name, describe_run, new_id, require_workflow
from jalon.statemachine.core.engine.host import Host, current_host
from jalon.statemachine.core.engine.lookup import fold_snapshot, require_run, require_unended
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.views.run import Run, RunSummary, history_of

__all__ = [
    "ClaimOptions", "Host", "Run", "RunSummary", "cancel", "check_name", "current_host", "describe_run",
    "fold_snapshot", "history_of", "new_id", "request_cancel", "require_run", "require_unended", "require_workflow",
    "stop",
]  # fmt: skip
