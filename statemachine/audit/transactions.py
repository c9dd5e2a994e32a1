"""The transactions of upkeep, made again if their connection is lost. What they call must change only the journal."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from jalon.journal.keeper import Keeper

T = TypeVar("T")


def read(keeper: "Keeper", query: Callable[[], T]) -> T:
    results: list[T] = []

    def attempt() -> None:
        with keeper.reading():
            results[:] = [query()]

    keeper.db.see_through(attempt)
    return results[0]


def write(keeper: "Keeper", work: Callable[[], T]) -> T:
    """Gives the result of the attempt that was committed."""
    results: list[T] = []
    keeper.commit(lambda: results.append(work()))
    return results[-1]
