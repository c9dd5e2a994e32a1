"""Functions, tools, agents, strategies and skills: first all their clauses, so that any may call any, then bodies."""

from typing import Final, cast

from msgspec.structs import replace

from jalon.specs.language import compiled as c
from jalon.specs.language.check_statements import Body, Ends
from jalon.specs.language.expressions import Type
from jalon.specs.language.faults import listed, suggest
from jalon.specs.language.modules import UNKNOWN, Module, a, kind_of, name_of
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope

CAPABILITIES: Final = (
    *("network", "network_local", "filesystem_read", "filesystem_write", "process", "external_api"),
    *("secret_read", "human_approval", "memory_read", "memory_write"),
)
# The kinds that may have each clause, where not all may.
_OWNERS: Final = {
    "uses": ("function", "agent", "strategy", "skill"),
    "memory": ("tool", "agent", "strategy", "skill"),
    "do": ("function", "strategy", "skill"),
    "requires": ("tool",),
    "secrets": ("tool",),
    "human": ("tool",),
    "responsibility": ("agent",),
    "callable_by": ("agent",),
    "on_failure": ("skill",),
}
_WRITTEN: Final = {"human": "human.approve", "on_failure": "on failure"}


def check_routines(module: Module) -> None:
    lines = module.lines("routine")
    scopes = {ref: Scope(module, line.unread_words()) for ref, line in lines}
    for ref, line in lines:
        module.program.routines[ref] = _Clauses(scopes[ref], ref, line).routine()
    for ref, line in lines:
        module.program.routines[ref] = _with_body(scopes[ref], ref, line)


class _Clauses:
    def __init__(self, scope: Scope, ref: str, line: Line) -> None:
        self._scope = scope
        self._module = scope.module
        self._report = scope.module.report
        self._ref = ref
        self._kind = kind_of(ref)
        self._line = line

    def routine(self) -> c.Routine:
        module, line = self._module, self._line
        self._set_aside_misplaced()
        gives = module.once(line.all("gives"), "`gives`")
        description = module.once(line.all("description"), "`description`")
        return c.Routine(
            kind=cast(c.Kind, self._kind),
            name=name_of(self._ref),
            file=module.file,
            line=line.number,
            description=description.parts[0].text if description else "",
            takes=self._takes(),
            gives=module.type(gives.parts[0]) if gives else None,
            uses=tuple(dict.fromkeys(filter(None, map(self._used, self._listed("uses"))))),
            scopes=tuple(dict.fromkeys(filter(None, map(self._memory_scope, line.all("memory"))))),
            requires=tuple(dict.fromkeys(map(self._capability, self._listed("requires")))),
            secrets=tuple(dict.fromkeys(word.text for word in self._listed("secrets"))),
            responsibility=self._responsibility() if self._kind == "agent" else "",
            callable_by=tuple(dict.fromkeys(filter(None, map(self._caller, line.all("callable_by"))))),
        )

    def _set_aside_misplaced(self) -> None:
        for line in list(self._line.held):
            if self._kind not in _OWNERS.get(line.kind, (self._kind,)):
                self._line.held.remove(line)
                clause = _WRITTEN.get(line.kind, line.kind)
                hint = f"It belongs to {listed(_OWNERS[line.kind])}."
                if line.kind == "human" and self._kind != "agent":
                    hint = "Put it under `do`."
                is_effect = self._kind == "function" and line.kind in ("memory", "requires", "secrets", "human")
                message = f"{a(self._kind).capitalize()} can't have `{clause}` among its clauses."
                self._report(line, "FunctionNotPure" if is_effect else "ClauseNotAllowed", message, hint)

    def _listed(self, kind: str) -> list[Node]:
        return [part for line in self._line.all(kind) for part in line.parts]

    def _takes(self) -> dict[str, Type]:
        for name, type in (parameter.parts for parameter in self._listed("takes")):
            self._scope.bind(name, self._module.type(type))
        return dict(self._scope.types)

    def _find(self, space: str, name: Node, kind: str | None = None, **advice: str) -> str | None:
        """A clause that names nothing may have meant anything, so no more is held against this routine."""
        if not (ref := self._module.find(space, name, **advice)):
            self._module.build.damaged.add(self._ref)
        elif kind and kind != kind_of(ref):
            message = f"`{name.text}` is {a(kind_of(ref))}, not {a(kind)}."
            self._report(name, "ReferenceKindMismatch", message, "Correct the kind, or the name.")
        return ref

    def _used(self, used: Node) -> str | None:
        *kinds, name = used.parts
        return self._find("routine", name, kinds[0].text if kinds else None)

    def _memory_scope(self, line: Line) -> c.Scope | None:
        ref = self._find("memory", line.parts[0])
        return c.Scope(memory=ref, access=cast(c.Access, line.parts[1].text)) if ref else None

    def _capability(self, word: Node) -> str:
        if word.text not in CAPABILITIES:
            hint = suggest(word.text, CAPABILITIES, f"The capabilities are {listed(CAPABILITIES, 'and')}.")
            self._report(word, "UnknownCapability", f"There is no capability `{word.text}`.", hint)
        return word.text

    def _responsibility(self) -> str:
        line = self._module.once(self._line.all("responsibility"), "`responsibility`")
        text = line.parts[0].text if line else ""
        if not text.strip() and not self._line.damaged:
            hint = 'Say what it answers for: `responsibility "..."`.'
            self._report(line or self._line, "MissingClause", "An agent needs a responsibility.", hint)
        return text

    def _caller(self, line: Line) -> str | None:
        kind, (*path, name) = line.parts[0].text, line.parts[1].parts
        module = ".".join(word.text for word in path)
        if module in ("", self._module.name):
            advice = f"A caller in another module is named with it, and not imported: `a.b.{name.text}`."
            return self._find("routine", name, kind, advice=advice)
        # That module imports this one, so it may not be part of what is being compiled.
        return f"{kind}:{module}/{name.text}"


def _with_body(scope: Scope, ref: str, line: Line) -> c.Routine:
    module, body = scope.module, Body(scope, ref)
    routine = module.program.routines[ref]
    if routine.kind in ("agent", "function"):
        for used in (part for clause in line.all("uses") for part in clause.parts):
            if used.parts[-1].text in module.visible["routine"]:
                body.authority.target(used.parts[-1])
    if gate := module.once(line.all("human"), "A tool's approval"):
        return replace(routine, gate=body.human(gate))
    if routine.kind not in _OWNERS["do"]:
        return routine
    if recovery := module.once(line.all("on_failure"), "`on failure`"):
        routine = replace(routine, on_failure=_recovery(module, body, ref, recovery))
    if not (do := module.once(line.all("do"), "`do`")):
        if not any(it.damaged for it in line.walk()) and not module.root.damaged:
            message = f"The {routine.kind} `{routine.name}` has no body."
            module.report(line, "MissingClause", message, "Add `do`, with its statements under it.")
        return routine
    block, ends = body.block(do.held)
    if routine.gives and ends == Ends.NO and not line.damaged:
        message = f"`{routine.name}` can reach its end without giving its result."
        hint = "End every path with `give` or `stop`. An `if` with no `else`, or a loop, may be skipped."
        module.report(do.held[-1], "MissingGive", message, hint)
    return replace(routine, body=block)


def _recovery(module: Module, body: Body, ref: str, line: Line) -> c.Recovery:
    family = cast(c.Family, line.parts[0].text)
    action = module.once([it for it in line.held if it.kind != "unread"], "What to do on a failure")
    if not action or action.kind == "stop" or not (target := body.authority.target(action.parts[0])):
        return c.Recovery(family=family)
    skill, fallback = module.program.routines[ref], module.program.routines[target]
    problems = [
        f"takes `{name}` as {type}, and `{skill.name}` doesn't"
        for name, type in fallback.takes.items()
        if _differ(type, skill.takes.get(name))
    ]
    if _differ(fallback.gives, skill.gives):
        problems.append(f"gives {fallback.gives or 'nothing'}, and `{skill.name}` gives {skill.gives or 'nothing'}")
    if target == ref:
        problems.append("is the skill that has just failed")
    if problems and not {ref, target} & module.build.damaged:
        hint = "A fallback is another routine, which gets the skill's arguments by name and gives the same type."
        module.report(action.parts[0], "IncompatibleFallback", f"`{fallback.name}` {problems[0]}.", hint)
    return c.Recovery(family=family, fallback=target)


def _differ(one: Type | None, other: Type | None) -> bool:
    return one != other and UNKNOWN not in (one, other)
