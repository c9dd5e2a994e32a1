"""What the names of one module stand for, and the program that its declarations are added to."""

from typing import Any, Final

from jalon.specs.language import expressions as x
from jalon.specs.language.compiled import Program
from jalon.specs.language.evaluate import evaluate
from jalon.specs.language.faults import MAX_LEVELS, Located, suggest
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node
from jalon.specs.language.sources import Source
from jalon.specs.language.values import ValueFault, measure

# The type of whatever is at fault. It fits everywhere, so that one fault is reported once.
UNKNOWN: Final = x.Type("?")
SIMPLE_TYPES: Final = {type.name: type for type in (x.TEXT, x.BOOLEAN, x.INT, x.FLOAT, x.DATE, x.APPROVAL)}
WRAPPERS: Final = ("List", "Optional")
# A type and a tool may share a name. Two things that can be called may not.
SPACES: Final = {"record": "type", "enum": "type"} | {it: it for it in ("type", "define", "memory", "trigger")}

_MOST_CONSTANT_SIZE: Final = 8_000_000
_SIZE_OF_A_TURN: Final = 40
_OTHER_NAMES: Final = {
    "string": "Text",
    "str": "Text",
    "bool": "Boolean",
    "integer": "Int",
    "number": "Float",
    "array": "List",
    "datetime": "Date",
}


class Build:
    """What the modules of a program share. `damaged` has the references of declarations known only in part."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.damaged: set[str] = set()
        self.constant_types: dict[str, x.Type] = {}
        self.defaulted: set[tuple[str, str]] = set()
        self._room = _MOST_CONSTANT_SIZE

    def fold(self, expression: x.Expression) -> Any:
        """The value of an expression that names no variable. Raises ValueFault."""
        value = evaluate(self.program, expression, {}, lambda: self._take(_SIZE_OF_A_TURN))
        self._take(measure(value, "The value"))
        return value

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise ValueFault("ValueTooLarge", "The program's constants are too large, taken together")


class Module:
    """`declared` has its own declarations, and `visible` adds the imported ones, by space and then name."""

    def __init__(self, source: Source, file: str, build: Build) -> None:
        self.name = source.name
        self.file = file
        self.root = source.root
        self.report = source.report
        self.build = build
        self.program = build.program
        self.limits: dict[str, int] = {}
        self.declared: dict[str, Line] = {}
        self.visible: dict[str, dict[str, str]] = {space: {} for space in (*SPACES.values(), "routine")}
        self.excused = {word for line in self.root.all("unread") for word in line.words}
        self._redeclared: set[str] = set()

    def add(self, kind: str, name: Node, ref: str) -> bool:
        names = self.visible[SPACES.get(kind, "routine")]
        if SPACES.get(kind) == "type" and (name.text in SIMPLE_TYPES or name.text in WRAPPERS):
            self.report(name, "DuplicateDefinition", f"`{name.text}` is a built-in type.", "Choose another name.")
            self._redeclared.add(name.text)
        elif other := names.get(name.text):
            where = f"declared at line {self.declared[other].number}" if other in self.declared else "imported"
            self.report(name, "DuplicateDefinition", f"`{name.text}` is already {where}.", "Rename or remove one.")
        else:
            names[name.text] = ref
            return True
        return False

    def lines(self, kind: str) -> list[tuple[str, Line]]:
        return [(ref, line) for ref, line in self.declared.items() if line.kind == kind]

    def find(self, space: str, name: Node, advice: str = "Declare it in this module, or import it.") -> str | None:
        """Its reference. If it has none, that is reported."""
        text = name.text
        if (ref := self.visible[space].get(text)) or text in self.excused:
            return ref
        wanted = "function, tool, agent, strategy or skill" if space == "routine" else space
        known = [*self.visible[space], *((*SIMPLE_TYPES, *WRAPPERS) if space == "type" else ())]
        hint = suggest(_OTHER_NAMES.get(text.lower(), text), known, advice)
        if others := [names[text] for names in self.visible.values() if text in names]:
            hint = f"`{text}` is {a(kind_of(others[0]))}."
        code = "UnknownTypeReference" if space == "type" else "UnknownReference"
        self.report(name, code, f"There is no {wanted} named `{text}`.", hint)
        return None

    def type(self, node: Node) -> x.Type:
        *wrappers, last = node.parts or [node]
        if len(wrappers) > MAX_LEVELS:
            self.report.too_deep(node, "This type")
            return UNKNOWN
        for word in wrappers:
            if word.text not in WRAPPERS:
                hint = suggest(word.text, WRAPPERS, "Only `List` and `Optional` take `of`.")
                self.report(word, "UnknownTypeReference", f"There is no type `{word.text} of`.", hint)
                return UNKNOWN
        if last.text in WRAPPERS:
            self.report(last, "UnknownTypeReference", f"{last.text} of what?", f"Write `{last.text} of Text`, say.")
            return UNKNOWN
        if last.text in self._redeclared:
            return UNKNOWN
        if not (type := SIMPLE_TYPES.get(last.text)):
            if not (ref := self.find("type", last)):
                return UNKNOWN
            type = x.Type(ref)
        for word in reversed(wrappers):
            type = x.Type(word.text, type)
        return type

    def once(self, lines: list[Line], what: str) -> Line | None:
        """The first, when there should be no other."""
        for line in lines[1:]:
            self.repeated(line, f"{what} is already given at line {lines[0].number}.")
        return lines[0] if lines else None

    def repeated(self, at: Located, message: str) -> None:
        self.report(at, "DuplicateDefinition", message, "Keep one of them.")


def kind_of(ref: str) -> str:
    return ref.partition(":")[0]


def name_of(ref: str) -> str:
    return ref.rpartition("/")[2]


def a(noun: str) -> str:
    return f"{'an' if noun[0].lower() in 'aeiou' else 'a'} {noun}"
