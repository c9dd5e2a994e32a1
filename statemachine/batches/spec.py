"""What a pass was asked to do. It is the pass's recorded input, so its fields keep their names."""

from hashlib import sha256
from typing import Any, Final

import msgspec
from msgspec import Struct

from jalon.common.rates import RATE_ADVICE, read_rate
from jalon.journal.format.entries import LimitValues, Target
from jalon.specs.tables import Options
from jalon.specs.text import InvalidFile
from jalon.statemachine.core.frontend import InvalidInput

MAX_CONCURRENCY: Final = 1024


class Job(Struct, frozen=True, omit_defaults=True):
    """What runs on each row. An agent has a `task` with `{column}`s in it, and arguments that are `fixed`."""

    target: Target
    name: str
    cwd: str | None = None
    fixed: dict[str, Any] = {}
    task: str | None = None


class PassSpec(Struct, frozen=True, omit_defaults=True):
    batch: str
    job: Job
    # Empty if a program gave the rows.
    file: str
    key: str | None = None
    encoding: str | None = None
    out: str | None = None
    concurrency: int = 16
    gap_us: int = 0
    max_failures: int | None = None
    retry_failed: bool = False
    rerun_changed: bool = False
    skip_invalid: bool = False
    # For the pass, and for each row that it starts.
    tags: dict[str, str] = {}
    priority: int = 0
    # For each row. The bound on the whole batch's cost is among the pass's own limits, so a resume can raise it.
    limits: LimitValues = {}
    # How to read the file, beside `encoding`: the other fields of `tables.Options`.
    options: dict[str, Any] = {}
    # From 2, punctuation in a header is ignored. That may fill more arguments, so a batch keeps the one it began with.
    naming: int = 1
    # What checking the rows found.
    warnings: tuple[str, ...] = ()

    @property
    def scheme(self) -> str:
        """Starts every row's key, so that even pruned rows show which workflow, key and naming the batch has."""
        key = "".join(filter(str.isalnum, self.key or "")).casefold()
        return "r" * (self.naming > 1) + short_digest(f"{self.job.name} {key}", 4)

    @property
    def source(self) -> str:
        return self.file or "The input"

    def __post_init__(self) -> None:
        if not isinstance(self.key, str | None):
            raise InvalidInput(f"The key is a column's name, not {self.key!r}.")
        if type(self.concurrency) is not int or not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise InvalidInput(f"The concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {self.concurrency!r}.")
        if self.max_failures is not None and (type(self.max_failures) is not int or self.max_failures < 1):
            raise InvalidInput(f"The most failures to stop at must be 1 or more, not {self.max_failures!r}.")


def read_options(**given: Any) -> dict[str, Any]:
    try:
        return dict(msgspec.to_builtins(Options(**{name: it for name, it in given.items() if it is not None})))
    except InvalidFile as error:
        raise InvalidInput(str(error)) from None


def short_digest(text: str, length: int) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def batch_id(name: str) -> str:
    return f"row_{short_digest(name, 10)}"


def gap_between_rows(rate: str | float | None) -> int:
    """Microseconds, from rows a second or from text such as `10/s`."""
    if rate is None:
        return 0
    if (window := read_rate(rate)) is None:
        raise InvalidInput(f"{rate!r} is not a rate. {RATE_ADVICE}")
    return round(window[1] / window[0])
