"""`jalon.agent`. The rest of the package is imported only when it is called."""

import os
from collections.abc import Callable
from typing import Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

from jalon.statemachine.core.frontend import Call

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Mode = Literal["wait", "deny", "allow"]
Tier = Literal["assisted", "supervised", "bounded_autonomous", "long_autonomous"]


class AgentFunction(Generic[T_co]):
    """What `jalon.agent` returns. Calling it with a task builds a durable call."""

    def __init__(self, build: Callable[[str | None], Call[T_co]]) -> None:
        self._build = build

    def __call__(self, task: str | None = None) -> Call[T_co]:
        return self._build(task)


class _Options(TypedDict, total=False):
    model: str | None
    permission_mode: Mode | None
    autonomy: Tier | None
    plan: bool | None
    max_rounds: int | None
    model_options: dict[str, Any] | None
    check: str | None


@overload
def agent(path: str | os.PathLike[str], **options: Unpack[_Options]) -> AgentFunction[str]: ...
@overload
def agent(path: str | os.PathLike[str], *, output: type[T], **options: Unpack[_Options]) -> AgentFunction[T]: ...
def agent(
    path: str | os.PathLike[str],
    *,
    output: Any = str,
    model: str | None = None,
    permission_mode: Mode | None = None,
    autonomy: Tier | None = None,
    plan: bool | None = None,
    max_rounds: int | None = None,
    model_options: dict[str, Any] | None = None,
    check: str | None = None,
) -> Any:
    """Return a function that runs the agent in a Markdown file. Calling it with a task returns a `Call`.

    Args:
        path: The agent's file. A relative path starts from the run's working directory.
        output: The type of the agent's answer. An answer that doesn't fit is sent back to the model, at most twice.
        model: The model to use, as for `jalon run --model`.
        permission_mode: What happens to tool calls that need approval: `"wait"`, `"deny"` or `"allow"`.
        autonomy: The tier: `"assisted"`, `"supervised"`, `"bounded_autonomous"` or `"long_autonomous"`.
        plan: Whether the agent needs an approved plan. By default this follows the tier, if someone chose one.
        max_rounds: The most rounds of a `/goal` or a `/loop`.
        model_options: Options to add to each request to the model.
        check: A command that must succeed before a `/goal` is complete.
    """
    from jalon.statemachine.agents.launch import from_python

    options = {"model": model, "permission_mode": permission_mode, "autonomy": autonomy, "max_rounds": max_rounds}
    return AgentFunction(from_python(path, output, plan=plan, model_options=model_options, check=check, **options))
