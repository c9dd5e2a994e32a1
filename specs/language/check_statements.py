"""The body of a routine, checked and compiled."""

from enum import IntEnum
from typing import Any, Final, get_args

from msgspec import UNSET

from jalon.specs.language import compiled as c
from jalon.specs.language import expressions as x
from jalon.specs.language.check_calls import Authority, check_arguments
from jalon.specs.language.check_composites import Typer
from jalon.specs.language.check_expressions import AT_FAULT, MISMATCH
from jalon.specs.language.faults import listed, suggest
from jalon.specs.language.modules import UNKNOWN, name_of
from jalon.specs.language.options import options_of
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope

MAX_TIMEOUT_MS: Final = 3650 * 86_400_000

_POLICY: Final = "InvalidApprovalPolicy"
_BOUND: Final = "InvalidParallelBound"
_EFFECTS: Final = {"parallel": "use `parallel`", "show": "show", "ask": "ask", "human": "wait for a person"}


class Ends(IntEnum):
    """Whether every path reaches `give` or `stop`. Nothing is held against a block that only perhaps does."""

    NO = 0
    PERHAPS = 1
    YES = 2


class Body:
    def __init__(self, scope: Scope, ref: str) -> None:
        self._scope = scope
        self._module = scope.module
        self._report = scope.module.report
        self._routine = scope.module.program.routines[ref]
        self._damaged = ref in scope.module.build.damaged
        self._typer = Typer(scope)
        self.authority = Authority(scope.module, ref)

    def block(self, lines: list[Line]) -> tuple[c.Block, Ends]:
        statements, ends, told = [], Ends.NO, False
        with self._scope.block():
            for first, *rest in _chains(lines):
                if ends == Ends.YES and not told and first.kind not in ("unread", "else", "else_if"):
                    told, hint = True, "Every path before it ends in `give` or `stop`. Remove it, or move it up."
                    self._report(first, "UnreachableStatement", "This statement can never run.", hint)
                if first.kind in ("if", "else_if", "else", "unread"):
                    statement, last = self._if([first, *rest])
                else:
                    statement, last = self._statement(first)
                statements.append(statement)
                ends = max(ends, last)
        return tuple(statements), ends

    def _statement(self, line: Line) -> tuple[c.Statement, Ends]:
        typer, number, parts = self._typer, line.number, line.parts
        if line.kind in _EFFECTS:
            self.authority.allows_effects(line, _EFFECTS[line.kind])
        # Lines wrongly indented under this one were not read.
        unsure = Ends.PERHAPS if line.damaged else Ends.NO
        match line.kind:
            case "give":
                return c.Give(line=number, value=self._given(line)), Ends.YES
            case "stop":
                return c.Stop(line=number), Ends.YES
            case "bind":
                type = self._module.type(parts[1])
                value = typer.check(parts[2], type, f"`{parts[0].text}`")
                return c.Bind(line=number, name=self._scope.bind(parts[0], type), value=value), unsure
            case "match":
                return self._match(line)
            case "for":
                items, type = typer.inside(parts[1], "List", "What follows `in`")
                with self._scope.block():
                    each = self._scope.bind(parts[0], type)
                    return c.For(line=number, each=each, items=items, body=self.block(line.held)[0]), unsure
            case "while":
                condition = typer.check(parts[0], x.BOOLEAN, "A condition")
                ends = Ends.PERHAPS if condition == x.Constant(True) else unsure
                return c.While(line=number, condition=condition, body=self.block(line.held)[0]), ends
            case "human":
                return self.human(line), unsure
            case "call":
                return self._call(line), unsure
            case "parallel":
                return self._parallel(line), unsure
        return self._interaction(line), unsure

    def _given(self, line: Line) -> x.Expression | None:
        name, gives = self._routine.name, self._routine.gives
        if line.parts and (gives or self._damaged):
            return self._typer.check(line.parts[0], gives or UNKNOWN, f"What `{name}` gives", "InvalidGiveValue")
        if line.parts:
            return self._undeclared(line.parts[0])
        if gives and gives != UNKNOWN and not line.held:
            self._report(line, "InvalidGiveValue", f"`{name}` must give {gives}.", "Write the value after `give`.")
        return None

    def _undeclared(self, given: Node) -> x.Expression:
        """No caller can take it with `into`, but it may be the result of a run."""
        value, type = self._typer.infer(given)
        message = f"`{self._routine.name}` doesn't declare that it gives a value."
        hint = f"Add `gives {type}` to it, or write `give` alone."
        if type != UNKNOWN and self._routine.kind in ("strategy", "skill"):
            self._report.warn(given, "UndeclaredGive", message, hint)
        elif type != UNKNOWN:
            self._report(given, "InvalidGiveValue", message, hint)
        return value

    def _if(self, chain: list[Line]) -> tuple[c.Statement, Ends]:
        branches: list[c.Branch] = []
        otherwise: c.Block = ()
        endings = [] if chain[-1].kind in ("else", "unread") else [Ends.NO]
        if orphan := chain[0].kind in ("else", "else_if"):
            hint = "Put it right after the block of an `if`, and in line with that `if`."
            self._report(chain[0], "AstError", "This `else` follows no `if`.", hint)
        for line in chain:
            with self._scope.block():
                condition, unwraps = self._test(line.parts) if line.parts else (None, None)
                # What an unread line holds may be cases, or unread too and of any depth.
                is_block = any(it.kind not in ("case", "unread") for it in line.held)
                body, ends = self.block(line.held) if is_block else ((), Ends.PERHAPS)
            endings.append(ends)
            if condition:
                branches.append(c.Branch(condition=condition, body=body, unwraps=unwraps))
            else:
                otherwise = body
        unsure = orphan or any(line.kind == "unread" for line in chain)
        made = c.If(line=chain[0].number, branches=tuple(branches), otherwise=otherwise)
        return made, Ends.PERHAPS if unsure else min(endings)

    def _test(self, parts: list[Node]) -> tuple[x.Expression, str | None]:
        if len(parts) == 1:
            return self._typer.check(parts[0], x.BOOLEAN, "A condition"), None
        optional, type = self._typer.inside(parts[0], "Optional", "What follows `present`")
        return optional, self._scope.bind(parts[1], type)

    def _match(self, line: Line) -> tuple[c.Statement, Ends]:
        subject, type = self._typer.infer(line.parts[0])
        members = self._module.program.enums.get(type.name)
        if members is None and type != UNKNOWN:
            self._report(line.parts[0], MISMATCH, f"`match` needs an enum, and this is {type}.", "Use `if`.")
        cases: dict[str, c.Block] = {}
        endings = [Ends.PERHAPS if line.damaged else Ends.YES]
        whole = not line.damaged
        for case in line.all("case"):
            name = case.parts[1].text
            if members is None or not self._is_member(case, type):
                whole = False
            elif name in cases:
                whole = False
                self._module.repeated(case, f"`{type}.{name}` already has a case.")
            cases[name], ends = self.block(case.held)
            endings.append(ends)
        if whole and (missing := [f"{type}.{name}" for name in members or () if name not in cases]):
            message = f"This `match` has no case for {listed(missing)}."
            self._report(line, "NonExhaustiveMatch", message, f"Add `case {missing[0]}`: every member needs one.")
            whole = False
        return c.Match(line=line.number, subject=subject, cases=cases), min(
            *endings, Ends.YES if whole else Ends.PERHAPS
        )

    def _is_member(self, case: Line, type: x.Type) -> bool:
        enum, name = case.parts
        # A value can come from a module whose enum this one never imported.
        if self._module.visible["type"].get(enum.text, type.name if enum.text == str(type) else "") == type.name:
            return self._typer.member(type.name, name)[1] != UNKNOWN
        self._report(enum, MISMATCH, f"This `match` is on {type}.", f"Write `case {type}.{name.text}`.")
        return False

    def _call(self, line: Line) -> c.Call:
        ref, options = self.authority.target(line.parts[0]), options_of(self._module, line)
        arguments = check_arguments(self._typer, line, ref)
        into = options.get("into")
        name = self._scope.bind(into.parts[0], self._result(ref, into)) if into else None
        return c.Call(line=line.number, target=ref or "", arguments=arguments, into=name)

    def _result(self, ref: str | None, into: Line) -> x.Type:
        gives = self._module.program.routines[ref].gives if ref else None
        if ref and not gives and ref not in self._module.build.damaged:
            hint = f"Remove this line, or add `gives` to `{name_of(ref)}`."
            self._report(into, "InvalidResultBinding", f"`{name_of(ref)}` gives nothing.", hint)
        return gives or UNKNOWN

    def _parallel(self, line: Line) -> c.Parallel:
        is_function = self._routine.kind == "function"
        ref = self._module.find("routine", line.parts[0]) if is_function else self.authority.target(line.parts[0])
        options, name, into = options_of(self._module, line), "", None
        each = options.get("each")
        items, type = self._typer.inside(each.parts[1], "List", "What follows `in`") if each else AT_FAULT
        arguments = {}
        if each:
            with self._scope.block():
                name = self._scope.bind(each.parts[0], type)
                arguments = check_arguments(self._typer, line, ref)
        at_once, most = (self._positive(options, it, _BOUND) for it in ("max_concurrency", "max_items"))
        if at_once and most and at_once > most:
            message = f"`max_concurrency` is {at_once}, above `max_items`, which is {most}."
            self._report(options["max_concurrency"], _BOUND, message, f"Lower it to {most} or less.")
        if "into" in options:
            result = self._result(ref, options["into"])
            into = self._scope.bind(options["into"].parts[0], result if result == UNKNOWN else x.Type("List", result))
        return c.Parallel(
            line=line.number,
            target=ref or "",
            each=name,
            items=items,
            arguments=arguments,
            max_concurrency=at_once or 1,
            max_items=most or 1,
            into=into,
        )

    def _positive(self, options: dict[str, Line], name: str, code: str, **most: int) -> int | None:
        return self._typer.positive(options[name].parts[-1], f"`{name}`", code, **most) if name in options else None

    def _interaction(self, line: Line) -> c.Statement:
        options = options_of(self._module, line)
        name = "message" if line.kind == "show" else "prompt"
        text = self._typer.check(options[name].parts[-1], x.TEXT, f"A {name}") if name in options else AT_FAULT[0]
        if line.kind == "show":
            return c.Show(line=line.number, message=text)
        into = self._scope.bind(options["into"].parts[0], x.TEXT) if "into" in options else ""
        return c.Ask(line=line.number, prompt=text, into=into)

    def human(self, line: Line) -> c.Human:
        options = options_of(self._module, line)
        return c.Human(
            line=line.number,
            verb="approve" if line.parts[0].text == "approve" else "review",
            context=self._typer.infer(options["context"].parts[-1])[0] if "context" in options else None,
            role=self._role(options["role"].parts[-1]) if "role" in options else None,
            timeout_ms=self._positive(options, "timeout_ms", _POLICY, most=MAX_TIMEOUT_MS),
            distinct_from=self._distinct(options["distinct_from"].parts[-1]) if "distinct_from" in options else None,
            into=self._scope.bind(options["into"].parts[0], x.APPROVAL) if "into" in options else None,
            on_rejected=self._instead(options.get("on rejected")),
            on_expired=self._instead(options.get("on expired")),
        )

    def _role(self, node: Node) -> str | None:
        role = self._typer.constant(node, x.TEXT, "A role", _POLICY)
        if role is not UNSET and not (role.strip() and role.isprintable()):
            self._report(node, _POLICY, "A role must be visible text on one line.", 'Name it, as in "finance".')
        return None if role is UNSET else str(role)

    def _distinct(self, node: Node) -> Any:
        allowed = get_args(c.DistinctFrom)
        is_bare = node.data == "word" and node.text not in self._module.visible["define"]
        value = node.text if is_bare else self._typer.constant(node, x.TEXT, "`distinct_from`", _POLICY)
        if value is not UNSET and value not in allowed:
            hint = suggest(value, allowed, "Write one of these.")
            self._report(node, _POLICY, f"`distinct_from` must be {listed(allowed)}.", hint)
        return value

    def _instead(self, line: Line | None) -> c.Block | None:
        if line is None:
            return None
        block, ends = self.block(line.held)
        if ends == Ends.NO:
            message = "This block can reach its end, and what follows it needs the approval."
            self._report(line, "MissingGive", message, "End every path through it with `give` or `stop`.")
        return block


def _chains(lines: list[Line]) -> list[list[Line]]:
    """Each statement's lines: one, or an `if` with its `else`s."""
    chains: list[list[Line]] = []
    for line in lines:
        if line.kind in ("else_if", "else") and chains and chains[-1][-1].kind in ("if", "else_if", "unread"):
            chains[-1].append(line)
        else:
            chains.append([line])
    return chains
