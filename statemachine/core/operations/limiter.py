"""`jalon.Limiter`, and how a step's or a workflow's arguments choose the keys that it waits at."""

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any, Final

from jalon.common.rates import RATE_ADVICE, read_rate
from jalon.common.signatures import signature_of
from jalon.journal.limiters.records import BATCH_PREFIX, Settings, bucket_id
from jalon.journal.values.canonical import digest, plain, to_json
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.signature import Signature
from jalon.statemachine.core.runtime.permit_batch import Declaration
from jalon.statemachine.core.text import as_line

# All the names and keys of one call go into one entry of an index, which PostgreSQL bounds.
_MAX_BYTES: Final = 80
_MAX_TOGETHER: Final = 12
_STARTED_AT: Final = time.monotonic()
DECLARED: Final[dict[str, Declaration]] = {}


class Limiter:
    """Limits the attempts of steps, or the runs of workflows, across all runs and processes that share a journal.

    Pass it as the `limiter` of a step, a workflow or a machine. It needs a `rate`, a `concurrency` or both.

    Args:
        name: Identifies the limiter. Declaring one name with different settings in a process raises `InvalidInput`.
        rate: How many may start in any window of time, such as `"20/s"` or `"5/10s"`.
        concurrency: How many may run at once.
        by: An argument's name, or a function of the arguments. The limits then apply to each of its values separately.
    """

    def __init__(
        self,
        name: str,
        *,
        rate: str | float | None = None,
        concurrency: int | None = None,
        by: str | Callable[..., object] | None = None,
    ) -> None:
        if not (by is None or callable(by) or (isinstance(by, str) and by.isidentifier())):
            raise InvalidInput(f"by is an argument's name or a function of the arguments, not {by!r:.80}.")
        settings = read_settings(name, rate, concurrency, "a function" if callable(by) else by or "")
        self.name, self._by = settings.name, by
        self._declaration = DECLARED.setdefault(settings.name, Declaration(settings, _STARTED_AT))
        if (known := self._declaration.settings) != settings:
            raise InvalidInput(
                f"The limiter {name} is declared with two settings: {known.describe()}, and {settings.describe()}. "
                "Declare it once and import it, or give one another name."
            )

    def __repr__(self) -> str:
        return f"<limiter {self.name}: {self._declaration.settings.describe()}>"


class ConfiguredLimiter(Limiter):
    """One from a file of settings, which may be edited while the process lives. The latest to be read wins."""

    def __init__(self, name: str, rate: str | float | None, concurrency: int | None) -> None:
        self.name, self._by = name, None
        self._declaration = Declaration(read_settings(name, rate, concurrency, ""), time.monotonic())


def read_settings(name: object, rate: object, concurrency: object, keyed_by: str) -> Settings:
    line = as_line(name, _MAX_BYTES) if isinstance(name, str) else None
    if line is None or len(line.encode()) > _MAX_BYTES or not line.strip():
        raise InvalidInput(f"A limiter's name is a line of up to {_MAX_BYTES} bytes, not {name!r:.100}.")
    if line.startswith(BATCH_PREFIX):
        raise InvalidInput(
            f"The names that start with {BATCH_PREFIX} are for batches. Give the limiter {line} another."
        )
    if rate is None and concurrency is None:
        raise InvalidInput(f'The limiter {line} limits nothing. Give it a rate="20/s", a concurrency=8, or both.')
    if concurrency is not None and (type(concurrency) is not int or not 1 <= concurrency < 2**53):
        raise InvalidInput(f"The concurrency of the limiter {line} is a whole number from 1, not {concurrency!r:.80}.")
    if (window := (0, 0) if rate is None else read_rate(rate)) is None:
        raise InvalidInput(f"The rate of the limiter {line} can't be {rate!r:.80}. {RATE_ADVICE}")
    return Settings(line, concurrency or 0, *window, keyed_by)


LimiterOption = Limiter | Sequence[Limiter] | None


class Limiters:
    """Those of one step or workflow. They are checked against its arguments when it is declared."""

    def __init__(self, given: LimiterOption, signature: Signature, owner: str) -> None:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(each, Limiter) for each in listed):
            raise InvalidInput(f"The limiter of {owner} is a jalon.Limiter or a list of them, not {given!r:.80}.")
        limiters = {each.name: each for each in listed if isinstance(each, Limiter)}
        if len(limiters) > _MAX_TOGETHER:
            raise InvalidInput(f"{owner} has {len(limiters)} limiters, which is past the limit of {_MAX_TOGETHER}.")
        self.names = tuple(limiters)
        self.declarations = [each._declaration for each in limiters.values()]
        self.with_concurrency = {each.settings.name for each in self.declarations if each.settings.concurrency}
        self.shortest_period_us = min(
            (it.settings.period_us for it in self.declarations if it.settings.rate), default=0
        )
        self._keys = {name: _key_finder(each, signature, owner) for name, each in limiters.items()}
        self._owner = owner

    @classmethod
    def of(cls, given: LimiterOption, signature: Signature, owner: str) -> "Limiters | None":
        return None if given in (None, [], ()) else cls(given, signature, owner)

    def buckets(self, values: dict[str, Any]) -> list[str]:
        """Raises InvalidInput if a key can't be found."""
        found = []
        for name, find_key in self._keys.items():
            try:
                found.append(bucket_id(name, _as_key(find_key(values)) if find_key else ""))
            except Exception as error:
                raise InvalidInput(
                    f"The limiter {name} can't find its key in the arguments of {self._owner}: "
                    f"{type(error).__name__}: {error}. Correct its `by`, then resume."
                ) from None
        return found


def _key_finder(limiter: Limiter, signature: Signature, owner: str) -> Callable[[dict[str, Any]], object] | None:
    by, names = limiter._by, signature.names
    if by is None:
        return None
    if isinstance(by, str):
        if by not in names:
            raise InvalidInput(
                f"The limiter {limiter.name} goes by `{by}`, and {owner} has no such argument. "
                f"Its arguments are: {', '.join(names) or 'none'}."
            )
        return lambda values: signature.with_defaults(values)[by]
    if wanted := _named_parameters(by, names):
        return lambda values: by(**{name: it for name, it in signature.with_defaults(values).items() if name in wanted})
    signature.check_same_arguments(by, f"The `by` of the limiter {limiter.name}")
    return lambda values: signature.invoke(by, values)


def _named_parameters(by: Callable[..., object], names: Sequence[str]) -> list[str]:
    """The arguments that a function asks for by name, if those are all that it needs. It then suits several steps."""
    try:
        parameters = signature_of(by).parameters
        kinds = {each.kind for each in parameters.values()}
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
        wanted = [name for name in names if takes_any or name in parameters]
        signature_of(by).bind(**dict.fromkeys(wanted))
    except (TypeError, ValueError):
        return []
    return wanted


def _as_key(value: Any) -> str:
    """Keys are shown to people, so a secret one is a digest, as is one that is no short line of text."""
    if hasattr(value, "get_secret_value"):
        return digest(to_json(plain(value.get_secret_value())))
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("it is an async function")
    line = as_line(value, _MAX_BYTES) or as_line(text := to_json(plain(value)).decode(), _MAX_BYTES)
    return line if line and len(line.encode()) <= _MAX_BYTES else digest((line or text).encode())
