"""What to tell someone whose line can't be read: the habit that they brought, or else the form of that line."""

from typing import Final

from lark import Token

_ONE_CASE_EACH: Final = "Write `case Enum.member`, once for every member: there is no catch-all."
_IMPORT: Final = "import KIND A, B from a.b"
_EACH: Final = "each item in items"
_PRESENT: Final = "`if present value as name` stands alone. Put `else` after its block, or another `if` inside it."

# By a line's rule and first word. None stands for any other word.
_FORMS: Final[dict[str, dict[str | None, str]]] = {
    "declaration": {
        "module": "module shop.returns",
        "import": _IMPORT,
        "limits": "limits run",
        "define": "define Name as Type = value",
    },
    "field": {None: "name is Type"},
    "limit": {None: "name as 100"},
    "clause": {
        "description": 'description "..."',
        "responsibility": 'responsibility "..."',
        "takes": "takes a as Type, b as Type",
        "gives": "gives Type",
        "requires": "requires network, process",
        "secrets": "secrets A, B",
        "callable_by": "callable_by strategy Name",
        "memory": "memory Name read",
        "human": "human.approve",
    },
    "trigger_clause": {"runs": "runs strategy Name", "with": "with name as value"},
    "statement": {
        "bind": "bind name as Type = value",
        "for": "for item in items",
        "give": "give value",
        "human": "human.approve",
    },
    "option": {"with": "with name as value", "into": "into name", "each": _EACH},
}
# First words that other languages have, or that belong to another line.
_FIRST_WORDS: Final = {
    "declaration": {
        "from": f"Write `{_IMPORT}`.",
        **dict.fromkeys(["def", "fn", "func"], "Write `function Name`, with `takes`, `gives` and `do` under it."),
        **dict.fromkeys(["class", "struct", "record", "interface"], "Write `type Name`, with its fields under it."),
        **dict.fromkeys(["const", "let"], "Write `define Name as Type = value`."),
    },
    "clause": {"returns": "Write `gives`."},
    "statement": {
        "elif": "Write `else if`.",
        "return": "Write `give`.",
        "pass": "Write `give` to end the routine, or leave the block out.",
        "print": 'Write `show`, with `with message as "..."` under it.',
        "call": "A call is the routine's name, alone on its line.",
        **dict.fromkeys(["let", "var", "const", "set"], "Write `bind`."),
        **dict.fromkeys(["break", "continue"], "A loop ends early only by `give` or `stop`. Skip a turn with `if`."),
        **dict.fromkeys(["try", "catch", "except"], "Only a skill recovers, with its clause `on failure`."),
        **dict.fromkeys(["raise", "throw"], "Write `stop`, which ends the run."),
    },
    "case": dict.fromkeys(["else", "default"], _ONE_CASE_EACH),
    "option": {"for": f"Under `parallel`, write `{_EACH}`."},
}
# Lines that end after one word, and hold the rest.
_ALONE: Final = {
    "show": '`show` stands alone on its line. Put `with message as "..."` under it.',
    "ask": '`ask` stands alone on its line. Put `with prompt as "..."` and `into name` under it.',
    "stop": "`stop` stands alone on its line. To say why, `show` it first.",
}
_AFTER_A_VALUE: Final = {
    "[": "A list has no index. Go through it with `for`, or with `[x for x in list if ...]`.",
    "{": "A record is written `record Type { field as value }`.",
    "is": "Write `==` to compare.",
    "if": "`if` is a statement. To choose a value, call a function that gives one or the other.",
    "in": "Write `[x for x in list if x == value] != []` to look for a value.",
    "then": "Remove it, and put the block under this line.",
    "..": "There are no ranges. Write a list, or count by recursion.",
}
_NUMBER: Final = "A number is written like `1000`, `0.5` or `1e6`."


def for_first_word(tokens: list[Token], rule: str) -> str | None:
    first, second = tokens[:2]
    if rule == "statement" and (second == "=" or (second in "+-*/" and tokens[2:3] == ["="])):
        return "Write `bind name as Type = value`, with a new name: a name never changes its value."
    if rule == "option" and second in ("as", "=") and first.type == "LOWER":
        return f"Write `with {first} as ...`."
    return _FIRST_WORDS.get(rule, {}).get(first)


def for_habit(tokens: list[Token], index: int, rule: str, accepted: set[str]) -> str | None:
    """`accepted` has the words and signs that could stand at `index`, and the types of the other tokens that could."""
    first, before, token = tokens[0], tokens[index - 1], tokens[index]
    # A Text that reads like a sign is none.
    word = "" if token.type in ("TEXT", "PIECE") else str(token)
    if rule == "case":
        return _ONE_CASE_EACH
    if rule == "statement" and index == 1 and accepted == {"$END"}:
        call = "A call stands alone on its line. Put `with name as value` and `into name` under it."
        return call if first.type == "UPPER" else _ALONE.get(first)
    if rule == "statement" and first in ("if", "else") and "present" in tokens[1:index]:
        return _PRESENT
    if "of" in accepted and (word in ("<", "[", "(") or token.type == "UPPER") and before in ("List", "Optional"):
        return f"Write `{before} of Text`, say."
    if word == "=" and "as" in accepted:
        return "Write `as` and a type before it." if first in ("bind", "define") and index == 2 else "Write `as`."
    if "OPEN_TEMPLATE" in accepted or "or" in accepted:
        return _in_an_expression(tokens, index, word, accepted)
    if word == "//":
        return "A comment starts with `#`."
    if rule == "declaration" and word == "(":
        return "Its parameters go under it, as `takes a as Type`."
    if rule == "option" and word == "failure":
        return "`on failure` is a skill's clause. Put it in line with that skill's `do`."
    if token.type == "LOWER" and accepted == {"UPPER"} and word[0] != "_":
        return f"Write `{word[0].upper()}{word[1:]}`."
    return _NUMBER if before == "." and tokens[index - 2].type == "INT" else None


def _in_an_expression(tokens: list[Token], index: int, word: str, accepted: set[str]) -> str | None:
    before, token = tokens[index - 1], tokens[index]
    if word == "=":
        return "Write `==` to compare."
    if "OPEN_TEMPLATE" in accepted:
        signs = {"-": "There is no unary minus. Write `0 - x`.", ".": _NUMBER, "{": _AFTER_A_VALUE["{"]}
        return "Write `!=`." if (before, word) == ("<", ">") else signs.get(word)
    if word == "(" and tokens[index - 2] == ".":
        return "Values have no methods. Use a built-in, or call a function as a statement."
    if before.type in ("INT", "FLOAT") and token.type in ("LOWER", "UPPER") and token.start_pos == before.end_pos:
        return _NUMBER
    return _AFTER_A_VALUE.get(word)


def form_of(tokens: list[Token], index: int, rule: str) -> str | None:
    """How this line is written, unless it goes wrong between brackets, of which that says nothing."""
    if any(token in ("(", "[", "{") for token in tokens[:index] if token.type not in ("TEXT", "PIECE")):
        return None
    # `uses memory M read` is another way to write `memory M read`.
    first = tokens[1] if tokens[:2] == ["uses", "memory"] else tokens[0]
    forms = _FORMS.get(rule, {})
    if not (form := forms.get(first) or forms.get(None)):
        return None
    return f"Write it as `{form}`{', one to a line' if tokens[index] == ',' and ',' not in form else ''}."
