"""Whether a tool may be called now, by this caller, and with what."""

from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec

from jalon.providers.programs.handlers import misfit
from jalon.providers.programs.vault import Vault
from jalon.specs.hosting.manifest import Binding, Contract, Manifest, MemoryGrant, PythonHandler, Resource
from jalon.specs.language.compiled import Routine
from jalon.specs.text import InvalidFile
from jalon.statemachine.strategies.faults import AuthorityFault, Lasting, fault
from jalon.statemachine.strategies.stage import Frame, Stage, load_function

_READS: Final = frozenset({"filesystem_read", "memory_read", "secret_read", "human_approval"})


class Permit(NamedTuple):
    """`request_fields` is the part of the handler's request that says what it may use.

    `is_undeclared`: neither the tool nor its binding says whether it has effects.
    """

    binding: Binding
    contract: Contract
    folder: Path
    vault: Vault
    request_fields: dict[str, Any]
    functions: dict[str, Callable[..., Any]]
    is_undeclared: bool


def _refusal(code: str, message: str, *, lasts: bool = False) -> Exception:
    """It `lasts` if no change to the run's files would lift it."""
    return fault(code, message, AuthorityFault, *[Lasting] * lasts)


def permit(stage: Stage, ref: str, caller: Frame) -> Permit:
    """What the tool may use when this caller calls it. Raises AuthorityFault if the call is not allowed."""
    try:
        return _permit(stage, ref, caller)
    except InvalidFile as error:
        raise _refusal("HostFileInvalid", str(error)) from None


def _permit(stage: Stage, ref: str, caller: Frame) -> Permit:
    tool, manifest, vault = stage.program.routines[ref], stage.manifest(), stage.vault()
    if (binding := manifest.bindings.get(ref)) is None:
        file = stage.options.manifest
        advice = f"Add it to {file}, then resume" if file else "Start a new run with --manifest"
        if strays := get_close_matches(ref, manifest.bindings.keys() - stage.program.routines.keys(), n=1, cutoff=0.8):
            advice = f"Is {strays[0]} meant for it? {advice}"
        raise _refusal("ToolBindingMissing", f"No handler is bound to {ref}. {advice}", lasts=not file)
    _check_binding(tool, binding)
    if caller.agent:
        _check_agent(tool, caller.agent, stage.program.routines[caller.agent], manifest)
    for handle in tool.secrets:
        if why := vault.why_missing(handle):
            message = f"It needs the secret {handle}, and {why}"
            raise _refusal("SecretNotResolved", message, lasts=not stage.options.secrets)
    resources = _resources(tool, ref, stage.resources())
    limits = {name: getattr(binding, name) for name in ("timeout_ms", "max_payload_bytes")}
    for resource in resources.values():
        limits = {name: min(limit, getattr(resource.limits, name) or limit) for name, limit in limits.items()}
    request_fields = {
        "grants": binding.grants,
        "memory_accesses": [{"ref": scope.memory, "access": scope.access} for scope in tool.scopes],
        "resource_bindings": [{"resource_ref": name, **msgspec.to_builtins(it)} for name, it in resources.items()],
        "secret_handles": tool.secrets,
        "limits": limits,
    }
    contract = _contract(tool, binding)
    functions = _functions(tool, binding, contract, manifest)
    declares_reads = tool.scopes or {"filesystem_read", "memory_read"}.intersection(tool.requires)
    is_undeclared = not (binding.effect_contract or declares_reads)
    return Permit(binding, contract, manifest.folder, vault, request_fields, functions, is_undeclared)


def _check_binding(tool: Routine, binding: Binding) -> None:
    advice = "in the manifest, then resume"
    if missing := [capability for capability in tool.requires if capability not in binding.grants]:
        raise _refusal("ToolCapabilityNotGranted", f"It requires {', '.join(missing)}. Add that to `grants` {advice}")
    for scope in tool.scopes:
        if MemoryGrant(scope.memory, scope.access) not in binding.memories:
            message = f"It must {scope.access} {scope.memory}. Add it to `memories` {advice}"
            raise _refusal("ToolMemoryNotGranted", message)
    if missing := [handle for handle in tool.secrets if handle not in binding.secrets]:
        raise _refusal("ToolSecretNotGranted", f"It needs {', '.join(missing)}. Add that to `secrets` {advice}")


def _check_agent(tool: Routine, ref: str, agent: Routine, manifest: Manifest) -> None:
    for scope in tool.scopes:
        if scope not in agent.scopes:
            line = f"memory {scope.memory.rpartition('/')[2]} {scope.access}"
            message = f"It runs under {agent.name}, which doesn't declare `{line}`"
            raise _refusal("AgentMemoryScopeMissing", message, lasts=True)
    if missing := [handle for handle in tool.secrets if handle not in manifest.agent_secret_scopes.get(ref, ())]:
        message = f"It runs under {ref}, whose `agent_secret_scopes` in the manifest lack {', '.join(missing)}"
        raise _refusal("AgentSecretScopeMissing", message)


def _resources(tool: Routine, ref: str, bound: dict[str, Resource]) -> dict[str, Resource]:
    for scope in tool.scopes:
        if scope.memory in bound and f"memory.{scope.access}" not in bound[scope.memory].grants:
            message = f"The resource binding of {scope.memory} doesn't grant memory.{scope.access}"
            raise _refusal("ResourceAccessNotGranted", message)
    own = {name: bound[name] for name in (*(scope.memory for scope in tool.scopes), ref) if name in bound}
    for name, resource in own.items():
        if missing := [handle for handle in resource.secrets if handle not in tool.secrets]:
            raise _refusal("ToolSecretNotGranted", f"{name} needs {', '.join(missing)}, which the tool doesn't declare")
    return own


def _contract(tool: Routine, binding: Binding) -> Contract:
    if binding.effect_contract:
        return binding.effect_contract
    if set(tool.requires) <= _READS and all(scope.access == "read" for scope in tool.scopes):
        return Contract("none")
    advice = (
        """Give its binding an `effect_contract`: {"kind": "external_write"}, or {"kind": "none"} if it only reads"""
    )
    raise _refusal("ToolEffectContractMissing", f"It may have effects. {advice}")


def _functions(tool: Routine, binding: Binding, contract: Contract, manifest: Manifest) -> dict[str, Any]:
    """A Python handler's, by operation."""
    handler, functions = binding.handler, {}
    if not isinstance(handler, PythonHandler):
        return {}
    if contract.retry_mode == "reconcile" and not handler.reconcile:
        raise InvalidFile(f'The handler of {tool.name} needs "reconcile": "file.py:name", for its retry_mode')
    for operation, target in (("invoke", handler.target), ("reconcile", handler.reconcile)):
        if target:
            file, _, name = target.rpartition(":")
            functions[operation] = load_function(manifest.folder / file, name)
            if problem := misfit(functions[operation], list(tool.takes)):
                raise InvalidFile(f"In {file}, {problem}")
    return functions
