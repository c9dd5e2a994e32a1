"""Runs one embed: a group whose branches are the keyed calls of some code, added as the code asks for them.

Outcomes are handed to the code one at a time, each once the code is idle, and each is recorded as the code takes or
cancels it. So the code goes the same way again if it is given the same outcomes in that order. A resume does just
that, and starts nothing until the code has caught up with the journal.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any, Final

from jalon.common.times import SECOND
from jalon.journal.format import entries as e
from jalon.statemachine.core.errors import Cancelled, InvalidInput, OperationFailed, StepFailed, Unwind
from jalon.statemachine.core.operations.branching import BranchRunner
from jalon.statemachine.core.operations.embedded_code import PENDING, EmbeddedCode, KeyedCall, Raised
from jalon.statemachine.core.runtime.activity import watching
from jalon.statemachine.core.runtime.raises import as_declared
from jalon.statemachine.core.runtime.scheduler import BusyWait, Slots, StopLevel, Wait
from jalon.statemachine.core.runtime.scope import Scope
from jalon.statemachine.core.state import decisions
from jalon.statemachine.core.state.budgets import UNLIMITED
from jalon.statemachine.core.state.records import GroupRecord

# Code that polls is never idle, and is taken to be so after this many turns of the loop.
_MOST_TURNS: Final = 1000
_POLLING_SECONDS: Final = 0.001
# How long the code's own threads and short timers can keep its run from parking.
_LINGER_SECONDS: Final = 2.0
# How long idle code has to do what the journal says comes next, since it may be waiting for a socket. It has less if
# it has asked for something else.
PATIENCE_SECONDS = 5.0
_PATIENCE_WITH_NEW_KEY: Final = 0.2
_PATIENCE_WITH_THREADS: Final = 12


class Embedding(BranchRunner):
    def __init__(self, parent: Scope, record: GroupRecord) -> None:
        super().__init__(parent, record, Slots(UNLIMITED, lambda: None))
        self._code = EmbeddedCode(parent, record)
        self._time = parent.scheduler.loop.time
        # The calls that have a branch and that the code has yet to take or cancel.
        self._calls: dict[int, KeyedCall] = {}
        # Those whose outcomes can be handed over, in the order in which they ended.
        self._ready: deque[KeyedCall] = deque()
        self._wait: Wait | None = None

        # What is left to replay.
        self._endings = deque(record.endings)
        self._unasked = dict.fromkeys(record.branches)
        self._first_unasked, self._recorded_count = 0, len(record.branches)
        self._left = {ending.branch for ending in record.endings if ending.is_cancelled}
        if record.has_ended:
            self._left |= record.branches.keys() - {ending.branch for ending in record.endings}
        self._held: list[KeyedCall] = []
        self._is_live = not (record.branches or record.has_ended)

        self._began_at = self._progressed_at = self._time()
        # The code has been idle since it was last given an outcome, so a timer or a socket has woken it.
        self._was_idle = False

    async def run(self, coroutine: Coroutine[Any, Any, Any]) -> object:
        code, parent = self._code, self._parent
        with watching(parent.scheduler.loop):
            parent.is_catching_up = not self._is_live
            code.start(coroutine)
            try:
                await self._drive()
                error = self._conclude()
                await code.close()
            finally:
                parent.is_catching_up = False
                code.cancel()
        if error:
            raise error
        return code.result

    @property
    def _is_stopping(self) -> bool:
        """Whether nothing new may start, and the code may be given no new outcome."""
        parent = self._parent
        return bool(parent.stop_level or parent.unwinding or parent.must_cancel or self._execution.is_verifying)

    async def _drive(self) -> None:
        """Return once the code has ended, or must be stopped and has no call left running."""
        code, turns = self._code, 0
        while True:
            self._read_news()
            if code.has_run and turns < _MOST_TURNS:
                code.has_run, turns = False, turns + 1
                if not self._execution.is_verifying:
                    self._execution.recorder.writer.expect_more()
                await asyncio.sleep(0)
            elif self._is_over():
                return
            elif await self._replay() if not self._is_live else self._hand_over():
                turns = 0
            elif code.has_run:
                await self._rest(BusyWait(self._parent), _POLLING_SECONDS, wakes_with_code=False)
            else:
                turns = 0
                await self._await_change()

    def _is_over(self) -> bool:
        parent, code = self._parent, self._code
        if parent.mistake:
            return True
        # A stopped scope replays only to reach an open intent.
        has_nothing_to_settle = parent.stop_level and not parent.history.unsettled
        if parent.is_halted or parent.unwinding or has_nothing_to_settle or self._has_lost_next_outcome():
            return not self._has_running_call()
        if self._record.has_ended:
            return code.has_ended and not self._endings
        if not self._is_live:
            return False
        return not self._has_running_call() if self._is_stopping else code.has_ended

    def _has_lost_next_outcome(self) -> bool:
        """Whether a stopping replay's next call has ended with no outcome, as one does that diverges."""
        ending = self._endings[0] if self._endings else None
        if ending is None or not self._is_stopping or ending.is_cancelled or ending.branch in self._live:
            return False
        return (keyed := self._calls.get(ending.branch)) is not None and keyed.outcome is PENDING

    def _has_running_call(self) -> bool:
        return any(map(self._is_wanted, self._live))

    def _conclude(self) -> BaseException | None:
        """Record the end, if the code has come to it. Return what to raise."""
        parent, code, record = self._parent, self._code, self._record
        if parent.is_halted or parent.unwinding or (self._is_stopping and not (record.has_ended and code.has_ended)):
            if parent.mistake and self._execution.is_verifying:
                return parent.mistake
            return Cancelled() if parent.must_cancel and not parent.stop_level else parent.unwind()
        error = parent.mistake or code.error
        if not record.has_ended:
            self._execution.append(e.EmbedEnded(parent.path, self._position, error is not None, self._lateness_us()))
            for index in record.branches.keys() - {ending.branch for ending in record.endings}:
                self._leave(index)
        return error

    # What the code does.

    def _read_news(self) -> None:
        while self._code.news:
            what, keyed = self._code.news.popleft()
            self._progressed_at = self._time()
            if what == "asked":
                self._on_asked(keyed)
            elif self._is_live and keyed.index in self._calls and not (self._is_stopping and what == "cancelled"):
                self._record_ending(keyed)

    def _on_asked(self, keyed: KeyedCall) -> None:
        if (index := keyed.index) is None:
            self._begin(keyed) if self._is_live else self._held.append(keyed)
            return
        self._calls[index] = keyed
        del self._unasked[index]
        while self._first_unasked < self._recorded_count and self._first_unasked not in self._unasked:
            self._first_unasked += 1
        if keyed.was_taken:
            self._start(index, keyed.call, context=keyed.context)
        elif index in self._left:
            self._leave(index)
        self._note_replay()

    def _begin(self, keyed: KeyedCall) -> None:
        """Start a call that has no recorded ending, and record it first if it is new."""
        if keyed.index is None:
            if self._is_stopping or self._parent.mistake:
                return
            index = len(self._record.branches)
            try:
                self._record_start(index, keyed.call, keyed.key, self._lateness_us())
            except Unwind:
                return
            except InvalidInput as error:
                self._parent.refuse(str(error))
                return
            keyed.index, self._calls[index] = index, keyed
        if keyed.is_cancelled and not self._is_stopping:
            self._record_ending(keyed)
        elif branch := self._start(keyed.index, keyed.call, context=keyed.context):
            # Answers that came while the run was parked reach the code in the order of their times.
            branch.racing = True

    def _record_ending(self, keyed: KeyedCall) -> None:
        assert keyed.index is not None
        after_us = self._lateness_us() if keyed.is_cancelled else 0
        self._execution.append(
            e.KeyedCallEnded(self._parent.path, self._position, keyed.index, keyed.is_cancelled, after_us)
        )
        if keyed.is_cancelled:
            self._leave(keyed.index)
        del self._calls[keyed.index]

    def _lateness_us(self) -> int:
        """For what the code did after a wait of its own: how long a replay may need to get there."""
        return round((self._time() - self._began_at) * SECOND) if self._was_idle else 0

    def _leave(self, index: int) -> None:
        """Treat a call as a race's loser. It starts nothing new, and an effect that it has begun is still settled."""
        self._left.add(index)
        execution, record, keyed = self._execution, self._record.branches[index], self._calls.get(index)
        if branch := self._live.get(index):
            branch.stop(StopLevel.ABANDON)
        elif keyed and execution.is_auditing:
            self._start(index, keyed.call, context=keyed.context)
        elif keyed and not execution.is_verifying and self._has_intent(record, self._open_intents()):
            self._start(index, keyed.call, StopLevel.DRAIN, keyed.context)
        execution.extend(decisions.leave_behind(record))

    # What the calls do.

    def _is_wanted(self, index: int) -> bool:
        return index not in self._left

    def _on_outcome(self, index: int, outcome: object) -> None:
        if index in self._left:
            return
        keyed = self._calls[index]
        if isinstance(outcome, OperationFailed):
            error: Exception = outcome
            if isinstance(outcome, StepFailed) and outcome.failure.fields:
                try:
                    error = as_declared(self._parent, outcome, keyed.call.raises)
                except Unwind:
                    return
            outcome = Raised(error)
        keyed.outcome = outcome
        if not keyed.was_taken:
            self._ready.append(keyed)

    def _on_end(self) -> None:
        if self._wait:
            self._wait.interrupt()

    def _hand_over(self) -> bool:
        while self._ready and not self._is_stopping:
            keyed = self._ready.popleft()
            if not keyed.is_cancelled:
                assert keyed.index is not None
                if isinstance(keyed.outcome, Raised):
                    self._execution.extend(decisions.withdraw(self._record.branches[keyed.index]))
                keyed.hand_over()
                self._was_idle = False
                return True
        return False

    # Replay.

    async def _replay(self) -> bool:
        """Take the next recorded step, if the code and the calls are ready for it."""
        if self._parent.is_halted or self._parent.unwinding:
            return False
        if not self._endings:
            return not (self._unasked or self._record.has_ended) and await self._go_live()
        ending = self._endings[0]
        if self._first_unasked < ending.calls_before:
            return False
        keyed = self._calls[ending.branch]
        if not (keyed.is_cancelled if ending.is_cancelled else keyed.outcome is not PENDING):
            return False
        self._endings.popleft()
        del self._calls[ending.branch]
        self._progressed_at, self._was_idle = self._time(), ending.is_cancelled
        self._note_replay()
        if not ending.is_cancelled:
            keyed.hand_over()
        return True

    def _note_replay(self) -> None:
        self._parent.is_catching_up = bool(self._endings or self._unasked or self._record.has_ended)

    async def _go_live(self) -> bool:
        for keyed in list(self._calls.values()):
            self._begin(keyed)
        self._is_live = True
        # Those check their records first. A new key that was recorded beside a divergence would outlast its repair.
        await asyncio.sleep(0)
        held, self._held = self._held, []
        for keyed in held:
            self._begin(keyed)
        return True

    def _missing(self) -> tuple[str, int] | None:
        """What the replay needs the code to do, and how far into its run the code did that when it was live."""
        branches, ending = self._record.branches, self._endings[0] if self._endings else None
        if self._first_unasked < (ending.calls_before if ending else 0 if self._record.has_ended else len(branches)):
            branch = branches[self._first_unasked]
            return f"a call of {branch.name} with the key {branch.key!r}, but the code no longer asks for it", (
                branch.after_us
            )
        if ending is None:
            return "its end, but the code now goes on", self._record.ended.after_us if self._record.ended else 0
        if ending.is_cancelled:
            key = branches[ending.branch].key
            return f"the call with the key {key!r} as cancelled, but the code no longer cancels it", ending.after_us
        return None

    def _check_patience(self) -> float | None:
        """Diverge if the code has had its time to catch up. Otherwise return the seconds that it has left."""
        code, parent = self._code, self._parent
        if parent.is_halted or parent.unwinding or (missing := self._missing()) is None:
            return None
        # With no call of ours to wait for, it can only be at work on something of its own.
        if not (code.awaited or code.has_ended):
            return None
        new = [keyed for keyed in self._held if not keyed.is_cancelled]
        factor = _PATIENCE_WITH_THREADS if code.threads else _PATIENCE_WITH_NEW_KEY if new else 1
        patience = 0 if code.has_ended and not missing[1] else PATIENCE_SECONDS * factor + 2 * missing[1] / SECOND
        if (left := self._progressed_at + patience - self._time()) > 0:
            return left
        instead = f". It asks for {new[0].call.describe()} with the key {new[0].key!r}" if new else ""
        where = f"In the embed at position {self._position} of {parent.record.name} ({parent.path})"
        parent.diverge_from(f"{where} the journal has {missing[0]}{instead}")
        return 0

    # Waiting.

    async def _await_change(self) -> None:
        """The run may park only while the code is idle and waits for a call."""
        code, parent, now = self._code, self._parent, self._time()
        self._was_idle |= not code.threads
        if self._is_stopping and self._has_running_call() and (self._is_live or parent.is_halted):
            await self._rest(Wait(parent), None)
        elif not self._is_live:
            await self._rest(BusyWait(parent), self._check_patience())
        elif not self._has_running_call():
            await self._rest(BusyWait(parent), None)
        elif (left := min(self._progressed_at + _LINGER_SECONDS, UNLIMITED if code.threads else code.timer_at)) > now:
            await self._rest(BusyWait(parent), left - now)
        else:
            await self._rest(Wait(parent), None)

    async def _rest(self, wait: Wait, seconds: float | None, *, wakes_with_code: bool = True) -> None:
        parent = self._parent
        timer = None if seconds is None else parent.scheduler.loop.call_later(seconds, wait.interrupt)
        parent.wait = self._wait = wait
        self._code.on_run = wait.end if wakes_with_code else None
        try:
            await wait.suspend()
        finally:
            parent.wait = self._wait = self._code.on_run = None
            if timer:
                timer.cancel()
