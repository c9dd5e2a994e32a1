"""The lines under a statement: `into`, `with context as ...`, `max_items 20` and their like."""

from typing import Final

from jalon.specs.language.faults import listed, suggest
from jalon.specs.language.modules import Module
from jalon.specs.language.outline import Line

# For each statement, the options that it needs and those that it may have.
_OPTIONS: Final[dict[str, tuple[tuple[str, ...], tuple[str, ...]]]] = {
    "call": ((), ("with", "into")),
    "parallel": (("each", "max_concurrency", "max_items"), ("with", "into")),
    "show": (("message",), ()),
    "ask": (("prompt", "into"), ()),
    "human": ((), ("context", "into", "role", "timeout_ms", "distinct_from", "on rejected", "on expired")),
}
_EXAMPLES: Final = {
    "each": "each item in items",
    "max_concurrency": "max_concurrency 4",
    "max_items": "max_items 100",
    "message": 'with message as "..."',
    "prompt": 'with prompt as "..."',
    "into": "into answer",
}


def options_of(module: Module, statement: Line) -> dict[str, Line]:
    """By name, but for a call's arguments. The value of each is the last of its parts."""
    needed, optional = _OPTIONS[statement.kind]
    allowed, what = (*needed, *optional), "A call" if statement.kind == "call" else f"`{statement.kind}`"
    options: dict[str, Line] = {}
    clean = not statement.damaged
    for line in statement.held:
        if line.kind == "unread" or (line.kind == "with" and "with" in allowed):
            continue
        name = line.parts[0].text if line.kind in ("with", "setting") else line.kind.replace("_", " ")
        if name not in allowed or (line.kind == "with" and name in ("into", "each")):
            clean = False
            hint = suggest(name, set(allowed) - {name}, f"It takes {listed(allowed, 'and')}.")
            if line.kind == "setting" and "with" in allowed:
                hint = f"An argument is written `with {name} as ...`."
            module.report(line, "UnknownOption", f"{what} has no `{name}`.", hint)
            line.kind = "unread"
        elif (first := options.setdefault(name, line)) is not line:
            module.repeated(line, f"`{name}` is already given at line {first.number}.")
    if clean and (missing := [name for name in needed if name not in options]):
        hint = f"Add {listed([_EXAMPLES[name] for name in missing], 'and')} under it."
        module.report(statement, "MissingOption", f"{what} needs {listed(missing, 'and')}.", hint)
    return options
