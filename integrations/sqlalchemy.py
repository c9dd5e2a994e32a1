"""Steps that are transactions in your own database, and so happen exactly once.

The step's key and its result are written in the same transaction as its work, under a primary key. An attempt that
finds the key there returns that result. One that overlaps another waits on the key until the other has ended.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Concatenate, Final, ParamSpec, Protocol, TypeVar, overload

import jalon

try:
    import sqlalchemy as sa
    from sqlalchemy.dialects import postgresql, sqlite
    from sqlalchemy.ext.asyncio import AsyncEngine
    from sqlalchemy.util import await_
except ImportError as error:
    raise ImportError(
        f"jalon.integrations.sqlalchemy needs the sqlalchemy extra ({error}). "
        "Install it with: pip install 'jalon[sqlalchemy]'"
    ) from None

__all__ = ["metadata", "transaction"]

P = ParamSpec("P")
T = TypeVar("T")
AnyEngine = sa.Engine | AsyncEngine
_Work = Callable[[sa.Connection], object]

metadata: Final = sa.MetaData()
"""The SQLAlchemy metadata of the table `jalon_steps`, for your own migrations.

Without a migration, Jalon creates that table in your database at first use.
"""
_STEPS: Final = sa.Table(
    "jalon_steps",
    metadata,
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("run_id", sa.Text, nullable=False),
    sa.Column("result", sa.Text),
    # No attempt with this number or a lower one may commit.
    sa.Column("failed_attempt", sa.Integer),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
)
_INSERTS: Final[dict[str, Callable[[sa.Table], Any]]] = {"postgresql": postgresql.insert, "sqlite": sqlite.insert}
# About two minutes, which is enough for a database to restart.
_UNTIL_KNOWN: Final = jalon.Retry(12, max_wait="15s", on=jalon.OutcomeUnknown)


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
    """Decorate a function to make it a step whose changes to your database commit exactly once.

    The function's first argument is a connection in a transaction, and callers leave that argument out. If the function
    raises, the transaction is rolled back and the step fails.

    `engine` is a SQLAlchemy engine, or a function that receives the Jalon engine's resources and returns one. The other
    options are those of `jalon.step`, except that an attempt with an unknown outcome is retried even without `retries`.
    """
    if not (isinstance(engine, AnyEngine) or callable(engine)):
        # Not the value itself, which may be a URL with a password.
        raise jalon.InvalidInput(
            f"transaction takes a SQLAlchemy engine, or a function that finds one, not a {type(engine).__name__}."
        )

    def decorate(fn: Callable[..., Any]) -> Any:
        if not inspect.isroutine(fn):
            raise jalon.InvalidInput("Write @transaction(engine), with its engine, above a function.")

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
        policy = _retrying_unknown(retries, has_timeout=timeout is not None)
        return jalon.step(effect="idempotent", retries=policy, timeout=timeout, name=name, raises=raises)(body)

    return decorate


def _retrying_unknown(retries: int | jalon.Retry | None, *, has_timeout: bool) -> jalon.Retry:
    """Only another attempt can find out what became of one that lost its connection or timed out."""
    given = retries if isinstance(retries, jalon.Retry) else jalon.Retry(0 if retries is None else retries)
    policy = given if given.retries else _UNTIL_KNOWN
    errors = policy.on if isinstance(policy.on, tuple) else (policy.on,)
    return dataclasses.replace(policy, on=(*errors, jalon.OutcomeUnknown, *([TimeoutError] if has_timeout else [])))


def _without_connection(fn: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        import annotationlib

        # An annotation may name a class that is defined further down.
        signature = inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
    else:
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
            raise jalon.InvalidInput(
                f"transaction needs a SQLAlchemy Engine or AsyncEngine, not a {type(found).__name__}."
            )
        if found.dialect.name not in _INSERTS:
            raise jalon.InvalidInput(f"transaction works on PostgreSQL and SQLite, not on {found.dialect.name}.")
        return found


def _transact(engine: sa.Engine, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    attempt = _Attempt()
    with attempt.classifying(), engine.connect() as connection:
        return attempt.run(connection, lambda _: fn(connection, *args, **kwargs))


async def _transact_async(engine: AsyncEngine, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def work(blocking: sa.Connection) -> object:
        if inspect.iscoroutinefunction(fn):
            return await_(fn(connection, *args, **kwargs))
        return fn(blocking, *args, **kwargs)

    attempt = _Attempt()
    with attempt.classifying():
        async with engine.connect() as connection:
            return await connection.run_sync(attempt.run, work)


class _Attempt:
    """One attempt's bookkeeping in the user's database, and what an error at each stage says about the effect."""

    def __init__(self) -> None:
        self._step = jalon.current()
        self._is_ours = _STEPS.c.key == self._step.key
        self._has_taken_key = self._is_committing = False
        # An earlier attempt may have committed, or may still be about to.
        self._is_unknown = self._step.attempt > 1

    @contextlib.contextmanager
    def classifying(self) -> Iterator[None]:
        """An error may fail the step only if no attempt has committed, and none can."""
        try:
            yield
        except Exception as error:
            if self._is_unknown and not isinstance(error, jalon.OutcomeUnknown):
                raise jalon.OutcomeUnknown(f"The transaction may have been committed: {error}") from error
            raise

    def run(self, connection: sa.Connection, work: _Work) -> Any:
        try:
            try:
                return self._commit(connection, work)
            except sa.exc.DBAPIError:
                if self._has_taken_key:
                    raise
            # The work has not begun. The table may be missing, or the pool's connection may have been dead.
            _ensure_table(connection)
            return self._commit(connection, work)
        except Exception:
            is_commit_lost = self._is_committing and connection.invalidated
            if is_commit_lost or not (self._is_unknown and self._has_taken_key):
                raise
            # The rollback freed the key. An earlier attempt that is still alive must not commit a step that has failed.
            with _transaction(connection):
                if not self._take_key(connection):
                    return self._stored_result(connection)
                self._update(connection, failed_attempt=self._step.attempt)
            self._is_unknown = False
            raise

    def _commit(self, connection: sa.Connection, work: _Work) -> Any:
        with _transaction(connection):
            if _commits_each_statement(connection):
                raise jalon.InvalidInput(
                    f"{self._step.name} needs a transaction, and its engine is in AUTOCOMMIT. Give it another engine."
                )
            if not self._take_key(connection):
                return self._stored_result(connection)
            self._has_taken_key = True
            sa.event.listen(connection, "commit", self._refuse_commit)
            try:
                result = work(connection)
            finally:
                sa.event.remove(connection, "commit", self._refuse_commit)
            self._update(connection, result=self._step.encode_result(result))
            self._is_committing = self._is_unknown = True
        return result

    def _take_key(self, connection: sa.Connection) -> bool:
        """Wait for any attempt that holds the key. Return False if one has committed, or a later one has failed."""
        step = self._step
        row = {"key": step.key, "run_id": step.run_id, "created_at": datetime.now(UTC)}
        insert = _INSERTS[connection.dialect.name](_STEPS).values(row)
        upsert = insert.on_conflict_do_update(
            index_elements=["key"], set_={"failed_attempt": None}, where=_STEPS.c.failed_attempt < step.attempt
        )
        return bool(connection.execute(upsert.execution_options(preserve_rowcount=True)).rowcount)

    def _stored_result(self, connection: sa.Connection) -> Any:
        name, query = self._step.name, sa.select(_STEPS.c.result, _STEPS.c.failed_attempt).where(self._is_ours)
        result, failed_attempt = connection.execute(query).one()
        if failed_attempt is not None:
            raise jalon.Refused(f"{name} was not run, since {_STEPS.name} says that attempt {failed_attempt} failed.")
        if result is None:
            raise jalon.OutcomeUnknown(f"{name} committed a part of its work by itself. It must leave that to Jalon.")
        return self._step.decode_result(result)

    def _update(self, connection: sa.Connection, **values: object) -> None:
        # SQLite goes on in a new transaction after a statement such as INSERT OR ROLLBACK has ended ours.
        if not connection.execute(sa.update(_STEPS).where(self._is_ours).values(values)).rowcount:
            raise jalon.InvalidInput(f"{self._step.name} went on after its transaction was rolled back. It must raise.")

    def _refuse_commit(self, _: sa.Connection) -> None:
        raise jalon.InvalidInput(f"{self._step.name} must not commit. Its transaction is committed when it returns.")


@contextlib.contextmanager
def _transaction(connection: sa.Connection) -> Iterator[None]:
    try:
        with connection.begin():
            yield
    except Exception:
        # SQLAlchemy sends no ROLLBACK after a commit that failed, and the transaction may still be open.
        if not (connection.invalidated or connection.closed):
            connection.connection.rollback()
        raise


def _ensure_table(connection: sa.Connection) -> None:
    try:
        with _transaction(connection):
            _STEPS.create(connection, checkfirst=True)
    except sa.exc.DBAPIError:
        # Another process may have created it at the same moment.
        with _transaction(connection):
            if not sa.inspect(connection).has_table(_STEPS.name, connection.schema_for_object(_STEPS)):
                raise


def _commits_each_statement(connection: sa.Connection) -> bool:
    pooled: Any = connection.connection
    if connection.dialect.name != "sqlite":
        return connection.dialect.detect_autocommit_setting(pooled.dbapi_connection)
    # Settings don't tell, since a listener may send BEGIN. So see whether an empty write leaves a transaction open.
    connection.execute(sa.delete(_STEPS).where(sa.false()))
    return not pooled.driver_connection.in_transaction
