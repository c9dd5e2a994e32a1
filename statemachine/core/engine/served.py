"""The workflows that one engine serves, by name and version."""

import re
from collections.abc import Iterable, Iterator
from types import ModuleType

from jalon.journal.format.entries import SERVED, RunCreated, Target
from jalon.journal.queries.served import ServedCode
from jalon.statemachine.core.engine.loading import AnyWorkflow, source_digest
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.operations.workflow import Workflow

Servable = AnyWorkflow | ModuleType


class Served:
    def __init__(self, given: object = ()) -> None:
        # Each name's versions are in order, with the newest last.
        self._by_name: dict[str, dict[str, AnyWorkflow]] = {}
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        for workflow in sorted((found for each in listed for found in _workflows_in(each)), key=_by_version):
            known = self._by_name.setdefault(workflow.name, {}).setdefault(workflow.version, workflow)
            if known.fn != workflow.fn:
                places = " and ".join(f"{it.fn.__module__}.{it.fn.__qualname__}" for it in (known, workflow))
                raise InvalidInput(
                    f"Two workflows to serve are named {workflow.name}: {places}. Give one of them another name= "
                    "or version=."
                )

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def __iter__(self) -> Iterator[AnyWorkflow]:
        return (workflow for versions in self._by_name.values() for workflow in versions.values())

    def find(self, name: str, version: str | None) -> AnyWorkflow | None:
        """A run with no version takes the code that has none if that is served, and otherwise the newest."""
        versions = self._by_name.get(name, {})
        if version or version in versions:
            return versions.get(version or "")
        return next(reversed(versions.values()), None)

    def target_of(self, workflow: AnyWorkflow) -> Target | None:
        """What a run of this workflow records, if it is served."""
        is_served = workflow.version in self._by_name.get(workflow.name, ())
        return Target(SERVED, workflow.name, version=workflow.version) if is_served else None

    def describe(self) -> list[ServedCode]:
        return [ServedCode(it.name, it.version, source_digest(it)) for it in self]


def is_servable(created: RunCreated) -> bool:
    """Whether an engine that serves its workflow's name takes the run. A batch's row goes the way of its batch."""
    return created.target.kind == SERVED or (created.target.kind == "python" and not created.batch)


def _workflows_in(given: object) -> list[AnyWorkflow]:
    if isinstance(given, Workflow):
        return [given]
    if not isinstance(given, ModuleType):
        raise InvalidInput(
            f"serve is a list of workflows, machines and modules, as in [checkout], not of {given!r:.80}."
        )
    if found := [value for value in vars(given).values() if isinstance(value, Workflow)]:
        return found
    raise InvalidInput(f"The module {given.__name__} has no workflow to serve. Name the module that defines them.")


def _by_version(workflow: AnyWorkflow) -> list[str | int]:
    """Numbers are compared as numbers, so 10 comes after 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", workflow.version))]
