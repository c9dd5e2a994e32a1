"""Custom tools: the steps that a project defines in `tools/*.py`."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

from jalon.providers.models.messages import ToolDefinition
from jalon.specs.tools import BUILT_IN_TOOLS
from jalon.statemachine.core.frontend import InvalidInput, Step, import_plug_in

AnyStep = Step[..., Any]


def custom_tools(files: Sequence[str], warnings: list[str]) -> dict[str, AnyStep]:
    """By name; a later file's replaces an earlier one's. What can't be used is a warning."""
    tools = {}
    for file in files:
        try:
            module = import_plug_in(file)
        except InvalidInput as error:
            warnings.append(str(error))
            continue
        steps = [value for name, value in vars(module).items() if isinstance(value, Step) and name[0] != "_"]
        if not steps:
            warnings.append(f"{file} defines no tool. Decorate its functions with @jalon.step.")
        for step in steps:
            if problem := _problem(step):
                warnings.append(f"{file}: the tool {step.name} is left out: {problem}")
            else:
                tools[step.name] = step
    return tools


def _problem(step: AnyStep) -> str | None:
    if step.name in (*BUILT_IN_TOOLS, "Task", "NextRound") or step.name.startswith("mcp__"):
        return "that name is taken. Rename it."
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", step.name):
        return "models take names of up to 64 ASCII letters, digits, `_` and `-`. Rename it."
    try:
        step.signature.schema()
    except InvalidInput as error:
        return str(error)
    return None


def define(step: AnyStep) -> ToolDefinition:
    return ToolDefinition(step.name, inspect.getdoc(step.fn) or "", step.signature.schema())
