"""Waiting at limiters, for an attempt of a step or for a workflow. A wait takes no position, so no replay needs it."""

from typing import Any, Final

from jalon.journal.errors import JournalError
from jalon.journal.format.entries import LimiterAwaited
from jalon.journal.limiters.records import Kind, Ticket, lane_id, name_of
from jalon.statemachine.core.errors import Cancelled, InvalidInput
from jalon.statemachine.core.operations.limiter import Limiters
from jalon.statemachine.core.operations.start_order import LimitedWorkflow, StartOrder
from jalon.statemachine.core.runtime.permit_batch import Permit
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state.history import History

# The position at which a machine waits before its code begins.
_BEFORE_START: Final = -1


class Admission:
    """One request for permits. Call its methods while the scope is `awaiting_io`."""

    permit: Permit

    def __init__(self, scope: Scope, limiters: Limiters, values: dict[str, Any], name: str, position: int) -> None:
        self._scope, self._limiters, self._name, self._position = scope, limiters, name, position
        self._permits = scope.execution.services.permits
        try:
            self.buckets = limiters.buckets(values)
        except InvalidInput as error:
            # A replay doesn't ask for the key again, so the code must not be able to catch this and take another way.
            raise scope.refuse(str(error)) from None
        for bucket in scope.held_buckets.intersection(self.buckets):
            raise scope.refuse(
                f"{name} needs a permit of the limiter {name_of(bucket)}, and a workflow that called it holds one, so "
                "they could wait for each other for ever. Give one of them another limiter, then resume."
            )

    def request(self, kind: Kind, *, number: int = 0, proxies: list[Ticket] | None = None) -> None:
        scope, execution = self._scope, self._scope.execution
        place = f"{scope.path}:{self._position}" if kind == "step" else scope.path
        ticket = Ticket(execution.id, place, lane_id(kind, self.buckets), scope.history.created.priority, number)
        ticket.owner, execution.is_limited = execution.lease.owner, True
        self._permits.declare(self._limiters.declarations)
        self.permit = self._permits.request(
            ticket,
            gives_way=execution.gives_way,
            has_rate=bool(self._limiters.shortest_period_us),
            proxies=proxies or (),
        )

    async def is_granted(self) -> bool:
        try:
            await self.permit.answered
        except JournalError as error:
            self._scope.crash(error)
            raise self._scope.unwind() from None
        return self.permit.is_held

    async def wait(self, *, settles: bool) -> None:
        """Wait for the permits. What `settles` an earlier attempt waits even in a stopped or cancelled scope."""
        scope, permit, scheduler = self._scope, self.permit, self._scope.scheduler
        scope.check_may_settle() if settles else scope.check_may_go_on()
        if not (scope.record.awaited and scope.record.awaited.position == self._position):
            scope.execution.append(LimiterAwaited(scope.path, self._position, self._name, self._limiters.names))

        def on_change() -> None:
            if permit.is_held and scope.wait:
                scope.wait.end()
            scheduler.short_waits.discard(permit)
            scheduler.notify()

        permit.on_change = on_change
        if not permit.is_long:
            scheduler.short_waits.add(permit)
        # A workflow gives its group's slot back, since the one that holds the permit may need a slot to end.
        topic = ("limiter", scope.path) if self._position == _BEFORE_START else None
        try:
            with scheduler.awaiting_io.paused():
                while not permit.is_held:
                    await scope.suspend(topic, None, settles=settles)
        finally:
            scheduler.short_waits.discard(permit)

    def begin(self) -> None:
        self._permits.begin(self.permit, None if self._position == _BEFORE_START else self._limiters.shortest_period_us)

    def pause(self, duration_us: int) -> None:
        self._permits.pause(self.permit, duration_us)

    def end(self) -> None:
        """Give the permits back. If the run is only leaving memory and has not used them, it keeps its place."""
        root, execution = self._scope.root, self._scope.execution
        is_leaving = root.stop_level and (not root.fault or execution.crash)
        is_paused = root.fault and self._position == _BEFORE_START and root.fault.is_stop_of_batch
        if self.permit.begun_at is None and (is_leaving or is_paused):
            execution.parked_at.add(self.permit.ticket.place)
            self._permits.park(self.permit, _origin_of(root.history))
        else:
            self._permits.release(self.permit)


def _origin_of(history: History) -> str:
    """Runs of one origin are resumed by the same processes, or by none."""
    created = history.created
    return created.batch or f"{created.workflow[:100]} {history.version} {history.served or created.target.file[-200:]}"


async def admit_workflow(scope: Scope, workflow: LimitedWorkflow, limiters: Limiters, values: dict[str, Any]) -> None:
    """Wait until the workflow may go on. Its permits come back in the commit that ends it, so nothing releases them."""
    execution, record = scope.execution, scope.record
    if execution.is_verifying or scope.stop_level:
        return
    has_begun = bool(record.operations)
    if not has_begun:
        scope.check_may_go_on()
    admission = Admission(scope, limiters, values, record.name, _BEFORE_START)
    with scope.scheduler.awaiting_io:
        if scope.parent:
            execution.lease.has_limited_child = True
            admission.request("child")
        else:
            order = execution.services.cache.get(StartOrder, StartOrder)
            async with order.turn_of(scope, workflow) as (number, earlier):
                admission.request("run", number=number, proxies=earlier)
        try:
            if not await admission.is_granted():
                try:
                    await admission.wait(settles=has_begun and scope.must_cancel)
                except Cancelled:
                    if not has_begun:
                        raise
                    # A cancelled workflow that has begun must still clean up.
                    await admission.wait(settles=True)
                scope.wake()
        except BaseException:
            admission.end()
            raise
    admission.begin()
    scope.held_buckets |= {bucket for bucket in admission.buckets if name_of(bucket) in limiters.with_concurrency}
