"""From sources to a checked program, module by module, each after those that it imports."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from jalon.specs.language.check_data import check_data
from jalon.specs.language.check_routines import check_routines
from jalon.specs.language.check_triggers import run_limits, triggers_of
from jalon.specs.language.compiled import VERSION, Program
from jalon.specs.language.faults import Fault, in_order, suggest
from jalon.specs.language.modules import SPACES, Build, Module, a, kind_of, name_of
from jalon.specs.language.outline import Line
from jalon.specs.language.sources import Source, Sources


def check(path: Path, roots: Sequence[Path], warnings: list[str]) -> Program:
    found: list[Fault] = []
    sources = Sources(path, roots, found)
    build = Build(Program(version=VERSION, module=sources.entry.name))
    modules: dict[Source, Module] = {}
    for source in sources.ordered:
        module = modules[source] = Module(source, sources.relative(source), build)
        for line in source.root.all("import"):
            other = source.imported.get(line.parts[-1].text)
            _import(module, line, modules[other] if other else None)
        _declare(module)
        check_data(module)
        check_routines(module)
        _tighten(module, run_limits(module))
        triggers = triggers_of(module)
    warned = [(fault, it.file) for it in modules.values() for fault in it.report.warnings]
    warnings += (f"{fault.as_line()} {fault.hint}" for fault, _ in warned)
    if found:
        raise in_order(found)
    memories = tuple(ref for it in modules.values() for ref, _ in it.lines("memory"))
    # A compiled program holds no path that depends on where its sources were.
    kept = tuple(f"{replace(fault, file=file).as_line()} {fault.hint}" for fault, file in warned)
    return replace(build.program, limits=module.limits, memories=memories, triggers=triggers, warnings=kept)


def _tighten(module: Module, limits: dict[str, int]) -> None:
    module.limits |= {name: min(limit, module.limits.get(name, limit)) for name, limit in limits.items()}


def _import(module: Module, line: Line, other: Module | None) -> None:
    kind = SPACES.get(line.parts[0].text, line.parts[0].text)
    for name in line.parts[1:-1]:
        if other and (ref := f"{kind}:{other.name}/{name.text}") in other.declared:
            if module.visible[SPACES.get(kind, "routine")].get(name.text) != ref:
                module.add(kind, name, ref)
            if kind not in SPACES:
                _tighten(module, other.limits)
            continue
        module.excused.add(name.text)
        if other and name.text not in other.excused:
            alike = [name_of(ref) for ref in other.declared if kind_of(ref) == kind]
            hint = suggest(name.text, alike, "Import it from the module that declares it.")
            if kinds := [kind_of(ref) for ref in other.declared if name_of(ref) == name.text]:
                hint = f"It is {a(kinds[0])}. Write `import {kinds[0]} {name.text}`."
            module.report(name, "UnknownReference", f"`{other.name}` declares no {kind} `{name.text}`.", hint)


def _declare(module: Module) -> None:
    for line in module.root.held:
        if line.kind == "routine":
            kind, name = line.parts[0].text, line.parts[1]
        elif line.kind in SPACES:
            kind, name = SPACES[line.kind], line.parts[0]
        else:
            continue
        ref = f"{kind}:{module.name}/{name.text}"
        if module.add(kind, name, ref):
            module.declared[ref] = line
            if line.damaged or any(it.damaged for it in line.held if it.kind != "do"):
                module.build.damaged.add(ref)
