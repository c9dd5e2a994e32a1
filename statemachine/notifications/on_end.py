"""`onEnd`: running a command for each run that ends.

The commit that ends a run also lists that end as unannounced. It is taken off the list once the helper process has it.
An end that a kill left there is handed over by another process, marked as a possible repeat.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Final

from jalon.common.times import SECOND
from jalon.journal.errors import JalonError
from jalon.journal.queries import endings
from jalon.journal.queries.scheduled import is_schedule
from jalon.journal.store.reader import Reader
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.state.history import fold
from jalon.statemachine.core.views.run import Run
from jalon.statemachine.notifications.commands import RunnerProcess, chosen_command

# An end that has been listed for this long is taken to have been left by a process that died.
LOST_AFTER_US: Final = 10 * SECOND
_SETTINGS_SECONDS: Final = 1.0
_LOOK_SECONDS: Final = 2.0
_KEYS: Final = ("id", "name", "workflow", "state", "label", "reason", "result", "error", "tags", "status")


class EndAnnouncer:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._command: Sequence[str] | None = None
        self._read_at = self._looked_at = -math.inf
        self._in_hand: set[tuple[str, int]] = set()
        host.journal.keep_endings(self._is_wanted)
        host.housekeeping.append(self.look_for_lost)

    def _is_wanted(self) -> bool:
        if time.monotonic() > self._read_at + _SETTINGS_SECONDS:
            self._command, self._read_at = chosen_command("on_end"), time.monotonic()
        return self._command is not None

    def announce(self, run_id: str, seq: int) -> None:
        if self._command:
            self._start(run_id, seq, may_repeat=False)
            self.look_for_lost()

    def look_for_lost(self) -> None:
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            if self._is_wanted():
                self._host.in_background(self._announce_lost())

    async def _announce_lost(self) -> None:
        before = self._host.now() - LOST_AFTER_US
        with suppress(JalonError):
            for run_id, seq in await self._host.read(lambda reader: endings.recorded_before(reader, before)):
                self._start(run_id, seq, may_repeat=True)

    def _start(self, run_id: str, seq: int, *, may_repeat: bool) -> None:
        if self._command and (run_id, seq) not in self._in_hand:
            self._in_hand.add((run_id, seq))
            self._host.in_background(self._hand_over(run_id, seq, self._command, may_repeat))

    async def _hand_over(self, run_id: str, seq: int, command: Sequence[str], may_repeat: bool) -> None:
        host = self._host
        # After an error it stays listed, and is tried again.
        with suppress(JalonError):
            notice = None if is_schedule(run_id) else await host.read(lambda reader: _notice(reader, run_id, seq))
            runner = host.cache.get(RunnerProcess, RunnerProcess)
            if not notice or await runner.take(f"{run_id} end", command, notice | {"mayRepeat": may_repeat}):
                await host.transact(lambda store: endings.remove(store, run_id, seq))
        self._in_hand.discard((run_id, seq))


def _notice(reader: Reader, run_id: str, seq: int) -> dict[str, Any]:
    """The run as it ended. One that failed may have been resumed since."""
    row = require_run(reader, run_id)
    entries = reader.recent(row).entries if row.seq == seq else reader.entries(run_id)[:seq]
    shown = Run(run_id, fold(entries, compact=True), b"", is_owned=False, now=entries[-1].at).to_json()
    return {key: shown[key] for key in _KEYS}
