"""The engine: all that can be done to runs, from Python as from the command line."""

from collections.abc import AsyncIterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Final, Self, TypeVar, get_args

from jalon.common.accounts import system_user
from jalon.journal.errors import JalonError
from jalon.journal.format import entries as e
from jalon.journal.journal import Journal
from jalon.journal.location import Address, locate
from jalon.journal.store.reader import Reader
from jalon.journal.store.store import Store
from jalon.journal.values.codec import notes_to_send
from jalon.statemachine.core.clock import Clock, Duration, optional_microseconds
from jalon.statemachine.core.engine import control, creation, inbox
from jalon.statemachine.core.engine.dispatch import recover
from jalon.statemachine.core.engine.feed import Feed
from jalon.statemachine.core.engine.following import Chunk, Follower
from jalon.statemachine.core.engine.host import Host
from jalon.statemachine.core.engine.inbox import SignalChecker
from jalon.statemachine.core.engine.loading import IMPORTING
from jalon.statemachine.core.engine.lookup import read_id, require_run, require_unended
from jalon.statemachine.core.engine.owner import ClaimOptions
from jalon.statemachine.core.engine.tags import Tags
from jalon.statemachine.core.errors import InvalidInput, NotServed
from jalon.statemachine.core.runtime.call import Call
from jalon.statemachine.core.state.budgets import Limits
from jalon.statemachine.core.state.decisions import Purpose
from jalon.statemachine.core.state.history import fold
from jalon.statemachine.core.text import as_line
from jalon.statemachine.core.views.limiters import LimiterStatus, list_limiters
from jalon.statemachine.core.views.run import Request, Run, is_answerable

T = TypeVar("T")

_NOT_GIVEN: Final = object()
_MAX_KEY_CHARACTERS: Final = 256


class Engine:
    """Runs workflows on one journal: `db`, else $JALON_DB, else `journal.db` in $JALON_HOME.

    `db` is a file's path or a PostgreSQL URL. Use it with `async with`. Steps find `resources` in `jalon.current()`;
    they are never recorded.
    """

    def __init__(self, db: Address | None = None, *, resources: Any = None, clock: Clock | None = None) -> None:
        self.location = locate(db)
        self._resources = {} if resources is None else resources
        self._clock = clock or Clock()
        self._open_host: Host | None = None
        self._signals = SignalChecker()

    async def __aenter__(self) -> Self:
        refuse_while_importing()
        if self._open_host:
            raise InvalidInput("This engine is already open. Enter it once, and share it.")
        self._open_host = await self._make_host()
        return self

    async def _make_host(self) -> Host:
        return Host(await Journal.open(self.location), self._clock, self._resources)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error:
            self.drain()
        try:
            await self._host.close(is_interrupted=not isinstance(error, Exception | None))
        finally:
            self._host.release()
            self._open_host = None

    @property
    def _host(self) -> Host:
        if self._open_host is None:
            raise InvalidInput("The engine is not open. Use it as `async with jalon.Engine(...) as engine:`.")
        return self._open_host

    def _options(self, purpose: Purpose, wait: bool, timeout: Duration | None, limits: Limits | None) -> ClaimOptions:
        return ClaimOptions(purpose, wait, True, optional_microseconds(timeout), creation.read_limits(limits))

    async def run(
        self,
        call: Call[T],
        *,
        id: str | None = None,
        name: str | None = None,
        timeout: Duration | None = None,
        limits: Limits | None = None,
        tags: Tags | None = None,
        priority: int = 0,
        initiator: str | None = None,
        wait: bool = False,
    ) -> Run[T]:
        """Run a workflow until it ends or parks; with `wait`, stay through its waits instead of parking.

        A known `id` with the same input continues or returns that run. Cancelling this call stops the run.
        `initiator` is the person whom `distinct_from="initiator"` rules out. By default it is the system account.
        """
        host, root = self._host, creation.require_workflow(call)
        created = creation.describe_run(
            root, host.now(), name=name, timeout=timeout, limits=limits, tags=tags, served=host.served
        )
        created.priority, created.initiator = creation.read_priority(priority), creation.read_initiator(initiator)
        options = self._options("run", wait, None, limits)
        return await host.run_until_parked(host.submit(self._id(id), options, root.workflow, created=created))

    async def start(
        self,
        call: Call[T] | str,
        input: Mapping[str, Any] | None = None,
        *,
        id: str | None = None,
        name: str | None = None,
        timeout: Duration | None = None,
        limits: Limits | None = None,
        tags: Tags | None = None,
        version: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
        debounce: creation.Debounce | None = None,
        initiator: str | None = None,
    ) -> Run[T]:
        """Record a `pending` run, for a serving engine, a worker or `resume`. A known `id` gives that run.

        `call` is a call of a workflow, or the name of a served one. A name comes with its arguments in `input`, and
        takes the `version` that was served last unless one is given.

        A higher `priority` goes first, and a `delay` starts it later. Starts with one `debounce` key make one run, with
        the last input, once they have been quiet for its duration. `initiator` is as for `run`.
        """
        host, workflow = self._host, None
        terms: dict[str, Any] = {"name": name, "timeout": timeout, "limits": limits, "tags": tags}
        if isinstance(call, str):
            created = creation.describe_by_name(call, input, host.now(), version=version, **terms)
        else:
            root = creation.require_workflow(call)
            if input is not None or version is not None:
                raise InvalidInput("A call has its input and its version. Give those only with a workflow's name.")
            created, workflow = creation.describe_run(root, host.now(), served=host.served, **terms), root.workflow
        run_id = self._id(id)
        creation.Turn.read(priority, delay, debounce).apply(created)
        created.initiator = creation.read_initiator(initiator)
        lease = await host.create(run_id, created, workflow, own=False)
        # A debounced start may have joined another run, which has more than this one entry.
        if lease and lease.seq == 1:
            return Run(run_id, fold([created]), lease.head, is_owned=False, now=host.now())
        return await self.inspect(lease.run_id if lease else run_id)

    async def result(self, id: str, timeout: Duration | None = None) -> Any:
        """Wait for a run to end, whoever runs it, and return its result. Raises as `Run.result`, or TimeoutError."""
        return await self._follower.result(id, optional_microseconds(timeout))

    async def stream(self, id: str, after: int = 0) -> AsyncIterator[Chunk]:
        """Yield what the run's steps emit, from past the offset `after`, until the run ends or parks."""
        async for page in self._follower.pages(id, after):
            for chunk in page:
                yield chunk

    @property
    def _follower(self) -> Follower:
        return self._host.cache.get(Follower, lambda: Follower(self._host))

    def _id(self, given: str | None) -> str:
        if given is None:
            return creation.new_id(self._clock.now())
        creation.check_name("id", given)
        return given

    async def resume(
        self,
        id: str,
        *,
        timeout: Duration | None = None,
        limits: Limits | None = None,
        wait: bool = False,
        lift: bool = True,
    ) -> Run[Any]:
        """Go on with a run: take new limits and, unless `lift` is false, lift its stop and retry its failures.

        A run that is left to other engines, which serve its workflow, is made ready for them, and returned at once.
        """
        options = self._options("resume" if lift else "run", wait, timeout, limits)
        try:
            return await self._host.resume(id, options)
        except NotServed:
            if not lift and (limits or timeout is not None):
                raise
        return await (control.request_resume(self._host, id, options) if lift else self.inspect(id))

    async def resumable(self, ids: Sequence[str] | None = None) -> list[str]:
        """The ids of the runs (among `ids`) that are interrupted or ready. A batch's pass stands for its rows."""
        return await control.recoverable(self._host, ids)

    async def resume_all(
        self, ids: Sequence[str] | None = None, *, wait: bool = False
    ) -> dict[str, Run[Any] | JalonError]:
        """Continue the runs (among `ids`) that are interrupted or ready. Retries no failure, lifts no stop.

        Gives each by its id or, if it is another project's or can't be loaded, the error that says why.
        """
        return await recover(self._host, await self.resumable(ids), stays=wait)

    def drain(self) -> None:
        """Start nothing more: each run finishes its running steps and is left ready for its next owner."""
        self._host.drain()

    async def stop(self, id: str) -> Run[Any]:
        """Halt a run until it is resumed. A second stop doesn't wait for the running steps."""
        return await control.stop(self._host, id)

    async def cancel(self, id: str, *, clean_up: bool = True, by: str | None = None) -> Run[Any]:
        """End a run for good. If nobody owns it, its clean-up steps run here, unless `clean_up` is false.

        Those of a served run are left to an engine that serves it. It is recorded under the name `by`.
        """
        return await control.cancel(self._host, id, clean_up=clean_up, by=by)

    async def approve(
        self,
        id: str,
        *requests: str,
        deny: bool = False,
        comment: str | None = None,
        by: str | None = None,
        roles: Sequence[str] = (),
    ) -> list[str]:
        """Approve or deny requests, given as ids or ranges: all of them, or none if one refuses.

        Like `reply` and `resolve`, it gives the ids of those that did not have this answer already.
        """
        return await self._answer(id, requests, "denied" if deny else "approved", None, by, comment, roles)

    async def reply(
        self, id: str, request: str, value: object, *, comment: str | None = None, by: str | None = None
    ) -> list[str]:
        """Answer a question. The value must fit the type that it asked for."""
        return await self._answer(id, [request], "replied", value, by, comment)

    async def resolve(
        self,
        id: str,
        *requests: str,
        applied: object = _NOT_GIVEN,
        retry: bool = False,
        fail: bool = False,
        comment: str | None = None,
        by: str | None = None,
    ) -> list[str]:
        """Settle a doubt: the step was `applied` with this result, may `retry`, or is to `fail`."""
        if (applied is not _NOT_GIVEN) + retry + fail != 1:
            raise InvalidInput("Resolve a doubt in exactly one way: applied (with its result), retry or fail.")
        return await self._answer(
            id, requests, "retry" if retry else "fail" if fail else "applied", applied, by, comment
        )

    async def _answer(
        self,
        id: str,
        requests: Sequence[str],
        verdict: e.Verdict,
        value: object,
        by: str | None,
        comment: str | None,
        roles: Sequence[str] = (),
    ) -> list[str]:
        ids = inbox.expand(requests)
        answered = await self._host.send(
            lambda store: inbox.answer(
                store, self._time_to_answer(store, [id]), {id: ids}, verdict, value, by=by, comment=comment, roles=roles
            ),
            # A value is checked against its schema.
            is_brief=len(ids) == 1 and verdict in ("approved", "denied"),
        )
        return answered[id]

    def _time_to_answer(self, store: Store, run_ids: list[str]) -> int:
        """An owner may have let a deadline pass already, by a clock that is ahead of ours."""
        return max(store.coordinator.inbox_watermark(list(map(read_id, run_ids))), self._clock.now())

    async def answer_all(
        self,
        requests: Sequence[Request],
        verdict: e.Verdict,
        value: object = None,
        *,
        comment: str | None = None,
        by: str | None = None,
        roles: Sequence[str] = (),
    ) -> dict[str, list[str]]:
        """Give listed requests of any runs one verdict, if each still shows what was listed: all, or none.

        The verdict is `approved`, `denied`, `replied` or `applied` (with `value`), `retry` or `fail`.
        """
        if verdict not in get_args(e.Verdict):
            raise InvalidInput(f"The verdict is one of {', '.join(get_args(e.Verdict))}, not {verdict!r}.")

        def job(store: Store) -> dict[str, list[str]]:
            now = self._time_to_answer(store, [request.run for request in requests])
            addressed = inbox.as_seen(store, requests)
            return inbox.answer(store, now, addressed, verdict, value, by=by, comment=comment, roles=roles)

        return await self._host.send(job)

    async def signal(self, id: str, name: str, value: object = None, *, key: str | None = None) -> bool:
        """Send an event to a run. It is kept until the run waits for it.

        Return False if it was dropped because the run has already had a signal with this `key`.
        """
        return await self._signal(id, name, value, key, system_user())

    async def _signal(self, id: str, name: str, value: object, key: str | None, by: str) -> bool:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InvalidInput(f"A signal's name is a line of text, not {name!r}.")
        if key is not None and (key := as_line(given := key, _MAX_KEY_CHARACTERS)) is None:
            raise InvalidInput(f"A signal's key is a line of 1 to {_MAX_KEY_CHARACTERS} characters, not {given!r:.80}.")
        data = inbox.encode(value)
        notes, has_schema = notes_to_send(value)

        def is_repeat(reader: Reader) -> bool:
            return key is not None and reader.has_signal_key(require_run(reader, id).id, key)

        def send(store: Store) -> bool:
            now = self._time_to_answer(store, [id])
            # This comes first, since the signal that it repeats may have ended the run.
            if is_repeat(store):
                return False
            store.post(require_unended(store, id), [e.SignalSent(name, data, by, notes, key, at=now)])
            return True

        def check(reader: Reader) -> None:
            if not is_repeat(reader):
                self._signals.check(reader, id, name, data)

        if has_schema:
            await self._host.read(check)
        return await self._host.send(send, is_brief=True)

    async def inspect(self, id: str) -> Run[Any]:
        """Where a run stands. Runs none of its code."""
        return await self._host.inspect(id)

    async def requests(self, id: str | None = None) -> list[Request]:
        """The open requests of one run, or of all, oldest first."""
        rows = await self._host.read(lambda reader: reader.open_requests(id))
        now = self._clock.now()
        return [Request.of(row.run_id, row.opened) for row in rows if is_answerable(row.opened, now)]

    async def limiters(self) -> list[LimiterStatus]:
        """Each limiter that has been used on this journal, with its settings, its permits in use and its waiters."""
        return await self._host.read(lambda reader: list_limiters(reader, self._clock.now()))

    def logs(self, id: str, agent: str | None = None) -> Feed:
        """What happened in a run, or in the machines with that name or under that path.

        Await it for the events so far, or iterate with `async for` until the run is `done` or in `error`.
        """
        return Feed(self._host, id, agent)


def refuse_while_importing() -> None:
    if IMPORTING.get():
        raise InvalidInput('A run was started on import. Put that line under `if __name__ == "__main__":`.')
