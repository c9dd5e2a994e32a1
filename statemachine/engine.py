"""The public engine: the core's, with what is built on it."""

from typing import Any

from jalon.journal.errors import JalonError
from jalon.statemachine.audit import diagram, fork, places, replay
from jalon.statemachine.audit.fork import Repeat
from jalon.statemachine.audit.places import Moment, Place
from jalon.statemachine.audit.replay import Replayed
from jalon.statemachine.core import engine as core
from jalon.statemachine.core.declared import Machine
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.history import fold
from jalon.statemachine.core.runs import Run


class Engine(core.Engine):
    __doc__ = core.Engine.__doc__

    async def checkpoints(self, id: str, *, all: bool = False) -> list[Place]:
        """The entries of a run that are worth a look or a fork, or `all` of them."""
        return list(places.list_places((await places.read_whole(self._host, id)).entries, every_entry=all))

    async def inspect_at(self, id: str, seq: int) -> Moment:
        """A run's states, data and open requests as they stood at an entry. Runs none of its code."""
        return await places.moment(self._host, id, seq)

    async def replay(self, id: str, *, as_resume: bool = False) -> Replayed:
        """Run today's code against a run's journal, with no effect and no write.

        It enters finished children and past states too, unless it goes `as_resume` would.
        """
        return await replay.replay(self._host, id, as_resume=as_resume)

    async def unfinished(self) -> list[str]:
        """The ids of the runs that a resume could go on with, stopped and failed ones included, oldest first."""
        return await replay.unfinished(self._host)

    async def replay_all(self, *, as_resume: bool = False) -> dict[str, Replayed | JalonError]:
        """Replay every unfinished run. One whose code or entries can't be loaded gives the error that says why."""
        return await replay.replay_all(self._host, as_resume=as_resume)

    async def fork_effects(self, id: str, *, at: int) -> list[Repeat]:
        """The effects that a fork at this entry may repeat."""
        return await fork.repeats(self._host, id, at)

    async def fork(self, id: str, *, at: int, fork_id: str | None = None) -> Run[Any]:
        """Record a new run that is a copy of this one up to an entry. Nothing runs until it is resumed."""
        await fork.fork(self._host, id, at, fork_id := self._id(fork_id))
        return await self.inspect(fork_id)

    async def diagram(self, subject: str | Machine[Any]) -> str:
        """Mermaid text for a machine's table, or for the way that the run with this id took."""
        if isinstance(subject, Machine):
            return diagram.of_table(subject.table)
        if not isinstance(subject, str):
            raise InvalidInput(f"A diagram is of a jalon.Machine or of a run's id, not of {subject!r}.")
        return diagram.of_run(fold((await places.read_whole(self._host, subject)).entries))
