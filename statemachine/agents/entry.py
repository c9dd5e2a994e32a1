"""`jalon.agent`. The rest of the package is imported only when it is called."""

import os
from typing import Any, Literal, Protocol, TypeVar, overload

from jalon.statemachine.core.calls import Call

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Mode = Literal["wait", "deny", "allow"]


class Agent(Protocol[T_co]):
    def __call__(self, task: str = ...) -> Call[T_co]: ...


@overload
def agent(
    path: str | os.PathLike[str], *, model: str | None = None, permission_mode: Mode | None = None
) -> Agent[str]: ...
@overload
def agent(
    path: str | os.PathLike[str], *, output: type[T], model: str | None = None, permission_mode: Mode | None = None
) -> Agent[T]: ...
def agent(
    path: str | os.PathLike[str], *, output: Any = str, model: str | None = None, permission_mode: Mode | None = None
) -> Any:
    """The agent in a Markdown file. Calling it with a task builds a durable call, like a workflow's.

    With `output`, its answer is of that type; one that doesn't fit goes back to the model, twice at most.
    """
    from jalon.statemachine.agents.launch import from_python

    return from_python(path, output, model, permission_mode)
