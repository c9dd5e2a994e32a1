"""Starting an agent, from the command line or with `jalon.agent`."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from jalon.journal.codec import JSON, Codec
from jalon.journal.entries import Target
from jalon.journal.errors import Unstorable
from jalon.specs.agent import AGENT_FILE, PermissionMode
from jalon.specs.project import load_agent
from jalon.statemachine.agents import outside
from jalon.statemachine.agents.conversation import LAUNCHES, Conversation, Output, choose_model, limit_time
from jalon.statemachine.agents.prompts import DEFAULT_TASK
from jalon.statemachine.agents.role import Role
from jalon.statemachine.agents.setup import named_model, read_setup, timeout_of
from jalon.statemachine.core import toolkit
from jalon.statemachine.core.answers import schema_problem
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.recorded import log
from jalon.statemachine.core.requests import answer_codec
from jalon.statemachine.core.workflows import Workflow, WorkflowCall


async def _lead(file: str, task: str, model: str | None, mode: PermissionMode | None, output: Output | None) -> Any:
    setup = await read_setup(file, model)
    role = Role(setup, setup.agent, (), mode or setup.agent.permission_mode)
    limit_time(role)
    for warning in setup.warnings:
        log(f"warning: {warning}")
    await toolkit.expect(setup.project.named_by(setup.agent))
    if role.sub_agents:
        log(f"may start {', '.join(role.sub_agents)}")
    chosen = await choose_model(setup.model)
    if setup.model is None:
        log(f"warning: no model is named, so it takes the server's first, {chosen}. Set DefaultModel, or use --model.")
    return await Conversation(role, chosen, output).hold(task)


def _workflow(codec: Codec | None) -> Workflow[..., Any]:
    async def lead(
        file: str,
        task: str,
        model: str | None = None,
        permission_mode: PermissionMode | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Any:
        output = None if schema is None else Output(schema, codec.read if codec else functools.partial(_read, schema))
        return await _lead(file, task, model, permission_mode, output)

    lead.__annotations__["return"] = codec.annotation if codec else Any
    return Workflow(lead)


def _read(schema: dict[str, Any], data: bytes) -> object:
    value = JSON.load(data)
    if problem := schema_problem(value, schema):
        raise Unstorable(problem)
    return value


# What a run's target names. Stored runs rely on this name, and on these arguments.
lead = _workflow(None)
TARGET = Target("agent", "lead", module=__name__)


def _call(workflow: Workflow[..., Any], name: str, **given: object) -> WorkflowCall[Any]:
    call = workflow.call({key: value for key, value in given.items() if value is not None})
    call.name, call.target, call.counts_toward = name, TARGET, LAUNCHES
    return call


def _check_mode(mode: str | None) -> None:
    if mode is not None and mode not in get_args(PermissionMode):
        raise InvalidInput(f"The permission mode is wait, deny or allow, not {mode!r}.")


def from_python(
    path: str | os.PathLike[str], output: Any, model: str | None, permission_mode: str | None
) -> Callable[..., WorkflowCall[Any]]:
    _check_mode(permission_mode)
    file = Path(path)
    # From the path, not the file: workflow code must build the same call after the file has changed.
    name = file.parent.name or file.stem if file.name == AGENT_FILE else file.name.removesuffix(".md")
    codec = None if output is str else answer_codec(output)
    workflow, schema = (_workflow(codec), JSON.load(codec.schema)) if codec else (lead, None)

    def call(task: str = DEFAULT_TASK) -> WorkflowCall[Any]:
        return _call(
            workflow, name, file=os.fspath(path), task=task, model=model, permission_mode=permission_mode, schema=schema
        )

    return call


def from_command_line(file: str, task: str | None, model: str | None, permission_mode: str | None) -> WorkflowCall[Any]:
    """Checks what it can first, so that a mistake is told at once and records nothing."""
    _check_mode(permission_mode)
    agent, project = load_agent(file)
    timeout_of(agent)
    project.read_settings()
    model = outside.anchored(model, os.getcwd())
    outside.check_model(named_model(agent, project, model))
    call = _call(
        lead, agent.name, file=agent.path, task=task or DEFAULT_TASK, model=model, permission_mode=permission_mode
    )
    call.cwd = project.working_directory
    return call
