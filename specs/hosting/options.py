"""How a program is to be run. Runs record this, so its fields keep their names."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from jalon.specs.hosting.manifest import Count


class ParallelLimits(Struct, frozen=True, omit_defaults=True, rename="camel", forbid_unknown_fields=True):
    max_branches: Count = 1024
    max_external_calls: Count = 16
    max_depth: Annotated[int, Meta(ge=1, le=64)] = 64
    max_concurrency: Count = 1024
    max_items: Count = 1024
    max_journal_entries: Count = 100_000
    max_checkpoint_bytes: Count = 16 * 2**20


Decisions = dict[Annotated[str, Meta(pattern=r"^/[0-9./]*:[0-9]+$")], Literal["approved", "rejected"]]


class Options(Struct, frozen=True, omit_defaults=True):
    """Paths are as they were given, from the run's working directory."""

    manifest: str | None = None
    secrets: str | None = None
    resource_bindings: str | None = None
    agent_decision_provider: str | None = None
    model: str | None = None
    max_agent_steps: Count = 8
    parallel_limits: ParallelLimits = ParallelLimits()
    human_decisions: Decisions = {}
    initiator: str | None = None
    # One root is a text, as in runs that could have no more.
    source_root: str | tuple[str, ...] | None = None
