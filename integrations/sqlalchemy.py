"""Steps that are transactions in your own database, and so happen exactly once.

The step's key and its result are written in the same transaction as its work, under a primary key. An attempt that
finds the key there returns that result. One that overlaps another waits on the key until the other has ended.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Coroutine, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Concatenate, Final, ParamSpec, Protocol, TypeVar, overload

import jalon

try:
    import sqlalchemy as sa
    from sqlalchemy.dialects import postgresql, sqlite
    from sqlalchemy.ext.asyncio import AsyncEngine
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.sqlalchemy needs the sqlalchemy extra ({error}). "
        "Install it with: pip install 'jalon[sqlalchemy]'"
    ) from None

__all__ = ["metadata", "transaction"]

P = ParamSpec("P")
T = TypeVar("T")
AnyEngine = sa.Engine | AsyncEngine

metadata: Final = sa.MetaData()
_STEPS: Final = sa.Table(
    "jalon_steps",
    metadata,
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("run_id", sa.Text, nullable=False),
    sa.Column("result", sa.Text),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
)
_INSERTS: Final[dict[str, Callable[[sa.Table], Any]]] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
# About two minutes, which is enough for a database to restart.
_UNTIL_KNOWN: Final = jalon.Retry(12, max_wait="15s", on=jalon.OutcomeUnknown)
_has_table: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /) -> Callable[P, jalon.Call[T]]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], T], /) -> Callable[P, jalon.Call[T]]: ...


def transaction(
    engine: AnyEngine | Callable[[Any], AnyEngine],
    *,
    retries: int | jalon.Retry | None = None,
    timeout: float | str | timedelta | None = None,
    name: str | None = None,
    raises: Sequence[type[Exception]] = (),
) -> _Decorator:
    """Make a step of a function whose first argument is a connection in a transaction. Callers leave that one out.

    `engine` is a SQLAlchemy engine, or a function that finds one in the Jalon engine's resources. If the function
    raises, the transaction is rolled back and the step fails. The other options are those of `jalon.step`.
    """
    if not (isinstance(engine, AnyEngine) or callable(engine)):
        raise jalon.InvalidInput(
            f"transaction takes a SQLAlchemy engine, or a function that finds one, not {engine!r}."
        )

    def decorate(fn: Callable[..., Any]) -> Any:
        @functools.wraps(fn)
        def in_thread(*args: Any, **kwargs: Any) -> Any:
            found = _find(engine)
            # A step's plain function may hand back a coroutine, which is then awaited on the event loop.
            return (_transact_async if isinstance(found, AsyncEngine) else _transact)(found, fn, args, kwargs)

        @functools.wraps(fn)
        async def on_loop(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(found := _find(engine), AsyncEngine):
                raise jalon.InvalidInput(f"{fn.__name__} is async, so it needs an AsyncEngine. Or make it a plain def.")
            return await _transact_async(found, fn, args, kwargs)

        body: Any = on_loop if inspect.iscoroutinefunction(fn) else in_thread
        body.__signature__ = _without_connection(fn)
        policy = _UNTIL_KNOWN if retries is None else retries
        return jalon.step(effect="idempotent", retries=policy, timeout=timeout, name=name, raises=raises)(body)

    return decorate


def _without_connection(fn: Callable[..., Any]) -> inspect.Signature:
    signature = inspect.signature(fn)
    parameters = list(signature.parameters.values())
    first = parameters[0] if parameters else None
    if first is None or first.name in ("self", "cls") or first.kind > first.POSITIONAL_OR_KEYWORD:
        raise jalon.InvalidInput(
            f"{fn.__name__} must be a function whose first argument is the connection, as in "
            "def reserve(connection, item: str)."
        )
    return signature.replace(parameters=parameters[1:])


def _find(engine: AnyEngine | Callable[[Any], AnyEngine]) -> Any:
    # Even this may be all that keeps a later attempt from learning what an earlier one did.
    with _Attempt().classifying():
        found = engine if isinstance(engine, AnyEngine) else engine(jalon.current().resources)
        if not isinstance(found, AnyEngine):
            raise jalon.InvalidInput(f"transaction needs a SQLAlchemy Engine or AsyncEngine, and found {found!r:.80}.")
        if found.dialect.name not in _INSERTS:
            raise jalon.InvalidInput(f"transaction works on PostgreSQL and SQLite, not on {found.dialect.name}.")
        return found


def _transact(engine: sa.Engine, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    attempt = _Attempt()
    with attempt.classifying(), engine.connect() as connection:
        _ensure_table(connection)
        with connection.begin():
            if attempt.take_key(connection):
                attempt.keep(connection, fn(connection, *args, **kwargs))
    return attempt.result


async def _transact_async(engine: AsyncEngine, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    attempt = _Attempt()
    with attempt.classifying():
        async with engine.connect() as connection:
            await connection.run_sync(_ensure_table)
            async with connection.begin():
                if await connection.run_sync(attempt.take_key):
                    is_async = inspect.iscoroutinefunction(fn)
                    work = fn(connection, *args, **kwargs) if is_async else connection.run_sync(fn, *args, **kwargs)
                    await connection.run_sync(attempt.keep, await work)
    return attempt.result


def _ensure_table(connection: sa.Connection) -> None:
    if connection.engine not in _has_table:
        try:
            with connection.begin():
                _STEPS.create(connection, checkfirst=True)
        except sa.exc.DBAPIError:
            # Another process may have created it at the same moment.
            with connection.begin():
                if not sa.inspect(connection).has_table(_STEPS.name):
                    raise
        _has_table.add(connection.engine)


class _Attempt:
    """One attempt's bookkeeping in the user's database, and what an error at each stage says about the effect."""

    def __init__(self) -> None:
        self._step = jalon.current()
        self._is_ours = _STEPS.c.key == self._step.key
        self._has_key = self._is_kept = self._may_have_committed = False
        self.result: Any = None

    def take_key(self, connection: sa.Connection) -> bool:
        """Return False, with the result set, if an earlier attempt has committed."""
        step = self._step
        if _commits_each_statement(connection):
            raise jalon.InvalidInput(f"{step.name} needs a transaction, and its engine is in AUTOCOMMIT. Use another.")
        insert = _INSERTS[connection.dialect.name](_STEPS).on_conflict_do_nothing()
        row = {"key": step.key, "run_id": step.run_id, "created_at": datetime.now(UTC)}
        if connection.execute(insert.values(row).execution_options(preserve_rowcount=True)).rowcount:
            self._has_key = True
            sa.event.listen(connection, "commit", self._note_commit)
            return True
        stored = connection.execute(sa.select(_STEPS.c.result).where(self._is_ours)).scalar_one()
        if stored is None:
            raise jalon.OutcomeUnknown(
                f"{step.name} committed a part of its work by itself. It must leave that to Jalon."
            )
        self.result = step.decode_result(stored)
        return False

    def _note_commit(self, _: object) -> None:
        self._may_have_committed = True

    def keep(self, connection: sa.Connection, result: object) -> None:
        stored = self._step.encode_result(result)
        connection.execute(sa.update(_STEPS).where(self._is_ours).values(result=stored))
        self.result, self._is_kept = result, True

    @contextlib.contextmanager
    def classifying(self) -> Iterator[None]:
        """An error may fail the step only if nothing can have been committed."""
        try:
            yield
        except jalon.OutcomeUnknown:
            raise
        except Exception as error:
            # A deferred constraint is checked at the commit, and its refusal is certain.
            is_refused = isinstance(error, sa.exc.IntegrityError) and self._is_kept
            if (self._may_have_committed and not is_refused) or (self._step.attempt > 1 and not self._has_key):
                raise jalon.OutcomeUnknown(f"The transaction may have been committed: {error}") from error
            raise


def _commits_each_statement(connection: sa.Connection) -> bool:
    driver: Any = connection.connection.dbapi_connection
    # SQLAlchemy's own recipe for SQLite turns the driver's transactions off, and sends BEGIN itself.
    has_begun = getattr(connection.connection.driver_connection, "in_transaction", False)
    return connection.dialect.detect_autocommit_setting(driver) and not has_begun
