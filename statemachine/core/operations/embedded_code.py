"""The side of an embed that runs in the embedded code's own tasks. It records nothing, and only leaves `news`."""

import asyncio
import contextvars
from collections import Counter, deque
from collections.abc import Coroutine
from typing import Any, Final, Literal

from msgspec import Struct

from jalon.journal.values import waivers
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.runtime.activity import EMBEDDED, Activity
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.runtime.scope import GRACE_SECONDS, Scope
from jalon.statemachine.core.runtime.suspension import never_free, suspend_task
from jalon.statemachine.core.state.records import GroupRecord

PENDING: Final = object()
_MOST_CALLS_AFTER_END: Final = 1000


class KeyedCall(Struct, eq=False):
    """`index` is its branch, once it has one. `outcome` is its result, or the exception to raise."""

    key: str
    call: Call[Any]
    context: contextvars.Context
    woken: "asyncio.Future[None]"
    index: int | None
    outcome: object = PENDING
    # The journal says that the code took its outcome.
    was_taken: bool = False
    is_handed_over: bool = False
    is_cancelled: bool = False

    def hand_over(self) -> None:
        self.is_handed_over = True
        if not self.woken.done():
            self.woken.set_result(None)


class EmbeddedCode(Activity):
    _task: "asyncio.Task[None]"

    def __init__(self, scope: Scope, record: GroupRecord) -> None:
        super().__init__()
        self.scope = scope
        self.news: deque[tuple[Literal["asked", "took", "cancelled"], KeyedCall]] = deque()
        # The calls that the code is awaiting, by key.
        self.awaited: dict[str, KeyedCall] = {}
        self.result: object = None
        self.error: BaseException | None = None
        self._recorded: dict[tuple[str, int], int] = {}
        uses: Counter[str] = Counter()
        for index, branch in record.branches.items():
            self._recorded[branch.key, uses[branch.key]] = index
            uses[branch.key] += 1
        self._taken = {ending.branch for ending in record.endings if not ending.is_cancelled}
        self._uses: Counter[str] = Counter()
        self._is_over = False
        self._calls_after_end = 0

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        context = contextvars.copy_context()
        context.run(EMBEDDED.set, self)
        self._task = self.scope.scheduler.loop.create_task(self._run(coroutine), context=context)
        self._task.add_done_callback(lambda _: coroutine.close(), context=context)

    async def _run(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        try:
            self.result = await coroutine
        except asyncio.CancelledError:
            self.error = InvalidInput("The embedded code ended with a CancelledError of its own. Catch it there.")
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error

    async def ask(self, key: str, call: Call[Any]) -> Any:
        if self._is_over:
            self._calls_after_end += 1
            # Code that swallows every cancellation must not hold the event loop.
            await (suspend_task() if self._calls_after_end > _MOST_CALLS_AFTER_END else asyncio.sleep(0))
            raise asyncio.CancelledError
        keyed = self.awaited[key] = self._prepare(key, call)
        self._tell("asked", keyed)
        try:
            await self._await_outcome(keyed)
        except asyncio.CancelledError:
            keyed.is_cancelled = True
            self._tell("cancelled", keyed)
            raise
        finally:
            del self.awaited[key]
        # Only now is it certain that the code gets the outcome, and no cancellation in its place.
        self._tell("took", keyed)
        if isinstance(keyed.outcome, Raised):
            raise keyed.outcome.error
        return keyed.outcome

    def _prepare(self, key: str, call: Call[Any]) -> KeyedCall:
        if key in self.awaited:
            self.note_run()
            raise self.scope.refuse(
                f"Two calls with the key {key!r} are in flight at once, so a replay could not tell them apart. "
                "Give each a key of its own."
            )
        index = self._recorded.get((key, self._uses[key]))
        try:
            call.prepare()
        except InvalidInput:
            if index is None:
                raise
            waivers.under(waivers.WAS_ACCEPTED, call.prepare)
        self._uses[key] += 1
        context = contextvars.copy_context()
        context.run(EMBEDDED.set, None)
        woken = self.scope.scheduler.loop.create_future()
        return KeyedCall(key, call, context, woken, index, was_taken=index in self._taken)

    async def _await_outcome(self, keyed: KeyedCall) -> None:
        while not keyed.is_handed_over:
            try:
                await keyed.woken
            except asyncio.CancelledError:
                # The call ended in time when it was live, so a time-out that fires during the replay must not count.
                if self._is_over or not keyed.was_taken:
                    raise
                keyed.woken = self.scope.scheduler.loop.create_future()

    def _tell(self, what: Literal["asked", "took", "cancelled"], keyed: KeyedCall) -> None:
        self.news.append((what, keyed))
        self.note_run()

    def cancel(self) -> None:
        """From now on, every keyed call raises asyncio's CancelledError."""
        if not self._is_over:
            self._is_over = True
            self._task.cancel()
            for keyed in self.awaited.values():
                keyed.woken.cancel()

    async def close(self) -> None:
        """Cancel the code, and give it some time to close what it has opened."""
        self.cancel()
        with self.scope.scheduler.awaiting_io:
            for _ in range(2):
                if not self._task.done():
                    await asyncio.wait([self._task], timeout=GRACE_SECONDS)
                    self._task.cancel()
            # The last cancellation takes effect at the next turn.
            if not self._task.done() and (await asyncio.wait([self._task], timeout=0))[1]:
                never_free(self._task)


class Raised(Struct):
    """Tells a failure from a result that is an exception, as a nested embed's may be."""

    error: BaseException
