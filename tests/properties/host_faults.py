"""What the process around a simulated engine does to it: busy locks, slow commits and no threads."""

import itertools
import math
import threading
from contextlib import contextmanager
from unittest import mock

from jalon.statemachine.testing.crashable import _SteadyWriter

_LATE_TURNS = 3


class SimulatedWriter(_SteadyWriter):
    """With no `manners`, each commit goes to a thread that is done at once.

    Otherwise a run that is alone commits on the event loop. Where the manner is "late" it finds the lock taken, and
    the thread that it turns to is done only some turns of the loop later.
    """

    # By the real clock, this would make a simulation go another way each time.
    _turn_ends_at = property(lambda self: math.inf, lambda self, _: None)

    def __init__(self, store, manners, counts):
        super().__init__(store)
        self.on_take = lambda: None
        self._manners, self._counts = manners and itertools.cycle(manners), counts
        self._is_late = False
        self._writing, store.writing = store.writing, self._write

    def _is_alone(self):
        return bool(self._manners) and len(self._on_loss) <= 1

    def _commit_next(self):
        if self._next.must_sync:
            self.on_take()
        self._is_late = bool(self._manners) and next(self._manners) == "late"
        return super()._commit_next()

    def _commit_in_thread(self, batch, turns=_LATE_TURNS):
        if self._is_late and turns and not self.is_closed:
            self._loop.call_soon(self._commit_in_thread, batch, turns - 1)
        else:
            super()._commit_in_thread(batch)

    async def close(self):
        # A real thread would finish what it has first.
        await self.flush()
        await super().close()

    @contextmanager
    def _write(self, *, wait=True):
        if self._is_late and not wait:
            raise BlockingIOError
        self._counts["commits on the loop"] += not wait
        with self._writing(wait=wait):
            yield


@contextmanager
def refusing_threads(count, counts):
    """The next `count` threads can't be started."""
    start, left = threading.Thread.start, iter(range(count))

    def limited(thread):
        if next(left, None) is not None:
            counts["refused threads"] += 1
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", limited):
        yield
