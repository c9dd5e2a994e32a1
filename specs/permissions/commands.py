"""`Bash(…)` patterns against the commands of a line."""

import re
from fnmatch import fnmatchcase

from jalon.specs.permissions.paths import Where, below, forms, locate
from jalon.specs.permissions.rules import fits
from jalon.specs.shell.line import Command, Words
from jalon.specs.shell.wrappers import FIND_ACTIONS, without_harmless_wrapper

HARMLESS_VARIABLES = frozenset(
    {"CI", "COLUMNS", "DEBUG", "FORCE_COLOR", "LANG", "LC_ALL", "NODE_ENV", "NO_COLOR", "TERM", "TZ"}
    | {"PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED", "RUST_BACKTRACE", "RUST_LOG"}
)
_OPERATOR = re.compile(r"[|&;<>]")
_UNDER_A_VARIABLE = re.compile(r"\$\{[A-Za-z]\w*\}/[^$]+")

# Arguments with which each filter opens no file. They are joined by NULs, which no word holds.
_COUNTS = r"(?:(?:-[qv]|-\d+|(?:-[nc]\0?|--(?:lines|bytes)[=\0])[+-]?\d+[kKMG]?)\0)*"
_GREP_OPTIONS = (
    r"(?:(?:-[EFGPHabchilLnoqsvwxz]+|-\d+|-[EFGPinovw]*[ABCm]\0?\d+|--colou?r(?:=\w+)?"
    r"|--(?:(?:after-|before-)?context|max-count)=\d+|--(?:count|ignore-case|invert-match|line-buffered"
    r"|line-number|only-matching|quiet|extended-regexp|fixed-strings|word-regexp))\0)*"
)
_FILTERS = {
    "head": _COUNTS,
    "tail": _COUNTS,
    "wc": r"(?:(?:-[clmwL]+|--(?:bytes|chars|lines|words))\0)*",
    "grep": rf"{_GREP_OPTIONS}(?:(?:-e\0[^\0]*\0{_GREP_OPTIONS})+|(?!-)[^\0]*\0{_GREP_OPTIONS}|--\0[^\0]*\0)",
}


def restricts_command(pattern: str, command: Command) -> bool:
    """Whether a deny or ask pattern fits, however the command is quoted and wherever its program is."""
    patterns = {pattern, " ".join(re.sub(r"""['"]""", "", pattern).split())}
    return any(fits(one, spelling) for spelling in _spellings(command) for one in patterns)


def might_restrict_command(pattern: str, command: Command) -> bool:
    """Whether it could fit once the shell has filled in what we don't know, as in `git $ACTION`."""
    if command.is_guess or not command.words or _OPERATOR.search(pattern):
        return False
    program, *arguments = command.words
    if program.is_glob or not (program.is_known or _UNDER_A_VARIABLE.fullmatch(program.text)):
        return True
    fixed = pattern.removesuffix(":*").partition("*")[0]
    known = program.program
    for word, wanted in zip(arguments, [*fixed.split()[1:], *[""] * len(arguments)], strict=False):
        if not word.is_known:
            known += f" {word.known_start}"
            return fixed.startswith(known) or ("*" in pattern and known.startswith(fixed))
        if word.is_glob and word.text != "*" and fnmatchcase(wanted, word.text):
            return fixed.startswith(f"{known} ")
        known += f" {word.text}"
    return False


def restricts_line(pattern: str, line: str) -> bool:
    """For a pattern that has operators in it, such as `curl * | sh`, which no single command could fit."""
    if not _OPERATOR.search(pattern):
        return False
    text = f";{_tighten(line)};"
    whole = _tighten(re.sub(r"[ :]\*$", "", pattern))
    return any(fits(f"*;{whole}{end}*", text) for end in (";", " *;", "|", ">"))


def permits_command(pattern: str, command: Command) -> bool:
    """Whether an allow pattern covers the command as written, or under its harmless wrappers."""
    risky = tuple(word for word in command.assignments if not _is_harmless(word.assigns, command))
    # A star doesn't cover these: the rule has to spell them out.
    if not all(word.assigns and re.search(rf"(^| ){re.escape(word.assigns)}", pattern) for word in risky):
        return False
    stack = _harmless_layers(command.words)
    if stack[-1] and not stack[-1][0].is_literal and not pattern.startswith(stack[-1][0].source):
        return False
    if not set(_side_effects(stack[-1])) <= set(pattern.removesuffix(":*").split()):
        return False
    for words in {(*prefix, *layer) for layer in stack for prefix in (risky, command.assignments)}:
        # A blank inside a word must not pass for the one between two words of the rule.
        unquoted = " ".join(word.text.replace(" ", "\0") for word in words)
        if fits(pattern, unquoted) or fits(pattern, " ".join(word.source for word in words)):
            return True
    return False


def needs_no_rule(command: Command, where: Where) -> bool:
    """`cd` inside the project, a filter that reads only its pipe, and setting a local variable."""
    if not all(_is_harmless(word.assigns, command) for word in command.assignments):
        return False
    if not command.words:
        return bool(command.assignments)
    if not all(word.is_literal for word in command.words):
        return False
    program, *arguments = (word.text for word in command.words)
    if program == "cd" and len(arguments) == 1 and not arguments[0].startswith("-"):
        roots = forms(where.project_root)
        return all(
            place.is_known and not place.is_glob and any(below(root, form) is not None for root in roots)
            for place in locate(command.words[1], command.routes, where)
            for form in forms(place.path)
        )
    if command.reads_pipe and program in _FILTERS:
        return bool(re.fullmatch(_FILTERS[program], "".join(f"{argument}\0" for argument in arguments)))
    return False


def _is_harmless(assigns: str | None, command: Command) -> bool:
    name = (assigns or "").removesuffix("=")
    # A loop's `f` is not exported. A name with an underscore may already be, as `http_proxy` is.
    return name in HARMLESS_VARIABLES or (not command.words and bool(re.fullmatch(r"[a-z][a-z0-9]*", name)))


def _harmless_layers(words: Words) -> list[Words]:
    stack = [words]
    while len(stack) < 8 and (inner := without_harmless_wrapper(stack[-1])):
        stack.append(inner)
    return stack


def _side_effects(words: Words) -> list[str]:
    """The options, given or possibly given, with which a harmless program writes, runs or assigns."""
    program = words[0].program if words else ""
    if program == "printf":
        return ["-v"] if words[1:] and (words[1].text.startswith("-v") or not words[1].known_start) else []
    options = {"find": FIND_ACTIONS, "test": ("-v",)}.get(program, ())
    if any(not word.is_known for word in words):
        return list(options)
    return [
        option
        for option in options
        if any(fnmatchcase(option, word.text) for word in words if word.is_glob or word.text == option)
    ]


def _spellings(command: Command) -> set[str]:
    assignments = [word.text for word in command.assignments]
    texts = [word.text for word in command.words]
    spellings = [[*assignments, *texts], texts, [word.source for word in command.words]]
    if texts:
        spellings.append([command.words[0].program, *texts[1:]])
    return {" ".join(spelling) for spelling in spellings}


def _tighten(text: str) -> str:
    text = " ".join(re.sub(r"&&|\|\||[\n()]", ";", text).split())
    return re.sub(r" ?([|&;<>]) ?", r"\1", text)
