"""The variables that a line can see."""

from collections.abc import Iterator, Set
from contextlib import contextmanager

from jalon.specs.language.expressions import Type
from jalon.specs.language.faults import suggest
from jalon.specs.language.modules import UNKNOWN, Module, a, kind_of, name_of
from jalon.specs.language.parsing import Node


class Scope:
    """`excused` has the words of lines that can't be read, any of which they may have bound."""

    def __init__(self, module: Module, excused: Set[str] = frozenset()) -> None:
        self.module = module
        self.types: dict[str, Type] = {}
        self._excused = excused
        self._lines: dict[str, int] = {}
        self._reported: set[str] = set()

    def bind(self, word: Node, type: Type) -> str:
        name, report = word.text, self.module.report
        if name in ("true", "false", "not"):
            report(word, "AstError", f"`{name}` can't name a value.", "Choose another name.")
        elif name in self.types or name in self.module.visible["define"]:
            where = f"bound at line {self._lines[name]}" if name in self.types else "a `define`"
            hint = "Choose another name: a name never changes its value, and can't hide another."
            report(word, "DuplicateDefinition", f"`{name}` is already {where}.", hint)
            type = type if self.types.get(name) == type else UNKNOWN
        self.types[name] = type
        self._lines[name] = word.span[0]
        return name

    @contextmanager
    def block(self) -> Iterator[None]:
        before = len(self.types)
        yield
        while len(self.types) > before:
            self.types.popitem()

    def missing(self, word: Node) -> None:
        name, module = word.text, self.module
        if name in self._excused or name in self._reported or name in module.excused:
            return
        self._reported.add(name)
        known = [*self.types, *module.visible["define"], "true", "false"]
        hint = suggest(name, known, "Bind it before this line, with `takes`, `bind` or `into`.")
        if name in self._lines:
            hint = f"The `{name}` of line {self._lines[name]} ends with its block."
        elif name in module.visible["routine"]:
            hint = f"`{name}` is {a(kind_of(module.visible['routine'][name]))}. Call it on a line of its own."
        elif name in module.visible["type"]:
            hint = f"`{name}` is a type. Name a value of it."
        elif enums := [ref for ref in module.visible["type"].values() if name in module.program.enums.get(ref, ())]:
            hint = f"Write `{name_of(enums[0])}.{name}`."
        elif name in ("null", "none", "None", "nil"):
            hint = "An absent value is written `none(Text)`, with its type."
        module.report(word, "UnknownReference", f"There is no value named `{name}` here.", hint)
