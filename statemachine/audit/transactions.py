"""The transactions of upkeep, made again if their connection is lost. What they call must change only the journal."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from jalon.journal.maintenance.base import Maintenance

T = TypeVar("T")


def read(maintenance: "Maintenance", query: Callable[[], T]) -> T:
    results: list[T] = []

    def attempt() -> None:
        with maintenance.reading():
            results[:] = [query()]

    maintenance.db.retry_transaction(attempt)
    return results[0]


def write(maintenance: "Maintenance", work: Callable[[], T]) -> T:
    """Gives the result of the attempt that was committed."""
    results: list[T] = []
    maintenance.commit(lambda: results.append(work()))
    return results[-1]
