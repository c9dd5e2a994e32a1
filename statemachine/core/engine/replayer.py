"""Runs a workflow's code only to compare it with a run's history. Nothing is started, and nothing is recorded."""

import asyncio

from jalon.journal.format.chain import Chain
from jalon.journal.format.entries import Entry
from jalon.journal.lease import Lease
from jalon.statemachine.core.clock import Clock
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.loading import AnyWorkflow
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.execution import Execution, Mode, Recorder
from jalon.statemachine.core.runtime.scheduler import StopLevel
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.history import History


class _FrozenClock(Clock):
    """It stands before every deadline, since those that passed are in the history."""

    def now(self) -> int:
        return 0


class _NoRecorder(Recorder):
    """It has no writer, so that no mistake of ours can reach the journal."""

    def __init__(self, run_id: str, history: History) -> None:
        self.lease = Lease(run_id, 0, 0, b"", Chain())
        self.history = history
        self.clock = _FrozenClock()

    def append(self, entry: Entry) -> None:
        pass


async def find_divergence(host: Host, run_id: str, history: History, workflow: AnyWorkflow, mode: Mode) -> str | None:
    """Describe both sides of the first difference between the code and the history, if there is one."""
    # Each place where a cancellation was raised is recorded. One that has yet to be raised is not history.
    history.cancel = None
    try:
        call = workflow.recall(history)
    except InvalidInput as error:
        return f"The run's recorded input no longer fits its workflow. {error}".rstrip(".")
    execution = Execution(host, _NoRecorder(run_id, history), mode)
    root = Scope(execution, None, history.root)
    try:
        await _watch(root, asyncio.create_task(call.run_as_root(root)))
    finally:
        root.stop(StopLevel.HALT)
        await execution.cache.aclose()
    if execution.crash:
        raise execution.crash
    return root.fault.message if root.fault else None


async def _watch(root: Scope, code: "asyncio.Task[None]") -> None:
    """Only latches are waited for. One that is still shut when every task is idle was never opened."""
    scheduler, changed = root.scheduler, asyncio.Event()
    scheduler.notify = changed.set
    # Code that catches every Unwind is suspended for ever, and counted as a stuck thread.
    while (root.busy or scheduler.waits.listeners or not root.closed) and not scheduler.has_only_threads:
        changed.clear()
        if root.busy or root.task is not code:
            await changed.wait()
        elif scheduler.waits.first():
            scheduler.waits.wake_first()
        else:
            for scope in [scope for scope in root.subtree() if scope.wait]:
                scope.stop(StopLevel.DRAIN)
