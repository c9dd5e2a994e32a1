"""Who may call what, and with which arguments."""

from jalon.specs.language.check_composites import Typer
from jalon.specs.language.compiled import Routine
from jalon.specs.language.expressions import Expression
from jalon.specs.language.faults import Located, listed, suggest
from jalon.specs.language.modules import UNKNOWN, Module, a, kind_of, name_of
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node


class Authority:
    """Of one routine. Each target is checked at its first mention."""

    def __init__(self, module: Module, ref: str) -> None:
        self._module = module
        self._ref = ref
        self._caller = module.program.routines[ref]
        self._checked: set[str] = set()

    def target(self, name: Node) -> str | None:
        ref = self._module.find("routine", name)
        if ref and ref not in self._checked and kind_of(ref) != "function":
            self._checked.add(ref)
            if self.allows_effects(name, f"call the {kind_of(ref)} `{name.text}`"):
                self._check(name, ref, self._module.program.routines[ref])
        return ref

    def allows_effects(self, at: Located, what: str) -> bool:
        if self._caller.kind == "function":
            hint = f"A function only computes. Make `{self._caller.name}` a skill, or leave this to its caller."
            self._module.report(at, "FunctionNotPure", f"A function can't {what}.", hint)
        return self._caller.kind != "function"

    def _check(self, at: Node, ref: str, target: Routine) -> None:
        caller, report, damaged = self._caller, self._module.report, self._module.build.damaged
        if self._ref in damaged:
            return
        if ref not in caller.uses:
            message = f"`{caller.name}` calls `{target.name}` without declaring it."
            hint = f"Add `uses {target.name}` to the {caller.kind} `{caller.name}`."
            if caller.kind == "tool":
                hint = "Call it from a skill."
            report(at, "CapabilityNotDeclaredInUses", message, hint)
        if target.callable_by and self._ref not in target.callable_by and ref not in damaged:
            allowed = listed((_as_written(it, ref) for it in target.callable_by), "and")
            name = caller.name if target.file == caller.file else f"{self._module.name}.{caller.name}"
            hint = f"Add `callable_by {caller.kind} {name}` to the agent, at {target.file}:{target.line}."
            if caller.kind not in ("strategy", "agent"):
                hint = f"`callable_by` can't name {a(caller.kind)}. Call the agent from a strategy."
            report(at, "AgentCallerNotAllowed", f"The agent `{target.name}` can be called only by {allowed}.", hint)
        for scope in target.scopes if target.kind == "tool" else ():
            if scope not in caller.scopes:
                memory = name_of(scope.memory)
                message = f"`{target.name}` {scope.access}s the memory `{memory}`, and `{caller.name}` may not."
                hint = f"Add `memory {memory} {scope.access}` to the {caller.kind} `{caller.name}`."
                if any(scope.memory == held.memory for held in caller.scopes):
                    hint += " Neither `read` nor `write` implies the other."
                report(at, "OwnerMemoryScopeMissing", message, hint)


def _as_written(caller: str, agent: str) -> str:
    """With its module where that is not the agent's, since the mistake may be in that."""
    module, own = (ref.partition(":")[2].partition("/")[0] for ref in (caller, agent))
    return name_of(caller) if module == own else f"{module}.{name_of(caller)}"


def bound_lines(module: Module, lines: list[Line], ref: str | None) -> dict[str, Line]:
    """The `with` lines, by parameter. Those that repeat one or name none are reported."""
    given: dict[str, Line] = {}
    target = module.program.routines[ref] if ref and ref not in module.build.damaged else None
    for line in lines:
        name = line.parts[0]
        if given.setdefault(name.text, line) is not line:
            module.report(name, "DuplicateCallArgument", f"`{name.text}` is given twice.", "Keep one of them.")
        elif target and name.text not in target.takes:
            hint = suggest(name.text, target.takes, f"It takes {listed(target.takes, 'and')}.")
            module.report(name, "UnknownCallArgument", f"`{target.name}` has no parameter `{name.text}`.", hint)
    return given


def report_missing(module: Module, at: Node, holder: Line, ref: str | None, given: dict[str, Line]) -> None:
    if not ref or ref in module.build.damaged or holder.damaged or any(line.held for line in given.values()):
        return
    target = module.program.routines[ref]
    missing = [name for name in target.takes if name not in given]
    # A misspelt name is one fault, not an unknown argument and a missing one.
    if missing and given.keys() <= target.takes.keys():
        message = f"`{target.name}` needs {listed(missing, 'and')}."
        hint = f"Add `with {missing[0]} as ...`, with a value of type {target.takes[missing[0]]}."
        module.report(at, "MissingExplicitCallArgument", message, hint)


def check_arguments(typer: Typer, call: Line, ref: str | None) -> dict[str, Expression]:
    """In the order of the target's parameters, which is also the order in which they are evaluated."""
    module = typer.module
    takes = module.program.routines[ref].takes if ref else {}
    given = bound_lines(module, call.all("with"), ref)
    report_missing(module, call.parts[0], call, ref, given)
    checked = {name: typer.check(it.parts[1], takes.get(name, UNKNOWN), f"`{name}`") for name, it in given.items()}
    return {name: checked[name] for name in takes if name in checked}
