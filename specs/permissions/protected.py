"""What only a person may approve: an agent changing its own rules or record, or answering a request."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from jalon.specs.folders import CONFIG_ENTRIES, CONFIG_FOLDER_NAMES
from jalon.specs.permissions.paths import Where, below, forms, locate
from jalon.specs.shell.line import Command, Line, Word, Words
from jalon.specs.shell.wrappers import FIND_ACTIONS, SHELLS, WRAPPERS, Wrapper, after_options, scripts

ANSWERING_COMMANDS = ("approve", "reply", "resolve", "signal", "tell", "ui", "undo")
# Git, shells, editors and package managers run what these say. Claude Code protects the same ones.
_RUN_BY_OTHERS = frozenset(
    {".git", ".gitconfig", ".gitmodules", ".husky", ".pre-commit-config.yaml", ".vscode", ".idea", ".ripgreprc"}
    | {"lefthook.yml", "lefthook.yaml", ".lefthook.yml", ".lefthook.yaml", ".devcontainer", ".devcontainer.json"}
    | {".bashrc", ".bash_profile", ".bash_login", ".bash_aliases", ".bash_logout", ".profile", ".envrc"}
    | {".zshrc", ".zprofile", ".zshenv", ".zlogin", ".zlogout", "pyrightconfig.json", ".mcp.json", ".claude.json"}
    | {".npmrc", ".yarn", ".yarnrc", ".yarnrc.yml", ".pnp.cjs", ".pnp.loader.mjs", ".pnpmfile.cjs", ".cargo"}
    | {"bunfig.toml", ".bunfig.toml", ".bazelrc", ".bazelversion", ".bazeliskrc", ".mvn"}
    | {"gradle-wrapper.properties", "maven-wrapper.properties"}
)
_CONFIGURING_COMMANDS = (
    ("agent", "new"),
    ("agent", "set"),
    # A schedule's runs are under no agent's rules, and outlive this one.
    *(("schedule", verb) for verb in ("add", "update", "pause", "resume", "remove", "run")),
)
# A side run has the permission mode of the run that it is beside.
_LENDING_COMMANDS = ("side",)
_JOURNAL_SUFFIXES = ("", "-wal", "-shm", "-journal", ".locks")
_JALON = re.compile(r"(?:-[a-z]*m)?jalon(?:\.cli(?:\.\w+)?|[@=].*)?")
# A run that it starts in `allow` mode would do what this one must ask for, a loop makes a schedule, and decisions
# answer requests. A goal's check is a command that no rule judges.
_OUTGROWS_THIS_RUN = re.compile(
    r"--permission-mode|--human-decisions|--check|--loop|(?:--task=|.*\s)?/loop\s", re.DOTALL
)
_INTERPRETER = re.compile(r"python[\d.]*|node|deno|bun|perl|ruby|php|[gm]?awk|sqlite3|source|\.")
_PRINTERS = frozenset({"echo", "printf", "grep", "egrep", "fgrep", "rg", "man", "which"})
_READERS = _PRINTERS | {
    *("[", "basename", "cat", "cd", "cmp", "cut", "diff", "dirname", "du", "file", "head", "jalon", "jq"),
    *("less", "ls", "md5sum", "nl", "pushd", "readlink", "realpath", "sha256sum", "stat", "tail", "test", "wc"),
}
_GIT_READERS = ("add", "blame", "check-ignore", "commit", "diff", "grep", "log", "ls-files", "show", "status")
_COPIERS = ("cp", "install", "ln", "mv", "rsync")
_REACH_INTO_FOLDERS = ("chgrp", "chmod", "chown", "mv", "rm")


def protected_paths(where: Where) -> list[str]:
    """Those of the configuration and the journal."""
    paths = [*where.config_folders, *where.config_files]
    # An entry may be a link to somewhere else, such as `agents` kept in a shared folder.
    paths += [os.path.join(folder, entry) for folder in where.config_folders for entry in CONFIG_ENTRIES]
    for journal in forms(where.journal) if where.journal else ():
        paths += [journal + suffix for suffix in _JOURNAL_SUFFIXES]
    return paths


class Protected:
    def __init__(self, where: Where) -> None:
        self._where = where
        self._paths = {tuple(_parts(form)) for path in protected_paths(where) for form in forms(path)}
        self._roots = forms(where.project_root)

    def holds(self, path: str, *, is_glob: bool = False, or_above: bool = False) -> bool:
        """Whether a path is protected; with `or_above`, also whether it is a folder that holds such a one."""
        for form in forms(path):
            inside = next((found for root in self._roots if (found := below(root, form)) is not None), form)
            # Any folder of these names: the next run could take its rules from there.
            if any(_names(part, name, is_glob) for part in _parts(inside) for name in CONFIG_FOLDER_NAMES):
                return True
            parts = _parts(form)
            for protected in self._paths:
                if (or_above or len(parts) >= len(protected)) and all(
                    _names(part, name, is_glob) for part, name in zip(parts, protected, strict=False)
                ):
                    return True
        return False

    def is_run_by_others(self, path: str) -> bool:
        for form in forms(path):
            inside = next((found for root in self._roots if (found := below(root, form)) is not None), form)
            if _RUN_BY_OTHERS.intersection(_parts(inside)) or "/.config/git/" in f"/{inside.lower()}/":
                return True
        return False

    def is_written_by(self, line: Line) -> bool:
        """As far as its words show. A program is taken to write what it names unless it is known not to."""
        written = [(redirect.target, redirect.routes, False) for redirect in line.redirects if redirect.writes]
        for command in line.commands:
            written += [(word, command.routes, or_above) for word, or_above in _written(command)]
        if not all(word.is_known for word, _, _ in written):
            # As in `d=.jalon; rm -r $d` or `ls .jalon/* | xargs rm`: the value may come from any other word.
            for command in line.commands:
                named = [part for word in (*command.assignments, *command.words[1:]) for part in _values(word)]
                written += [(word, command.routes, False) for word in named]
        return any(
            self.holds(place.path, is_glob=place.is_glob, or_above=or_above and place.is_known)
            for word, routes, or_above in set(written)
            for place in locate(word, routes, self._where)
        )


def answers_a_request(line: Line) -> bool:
    """Whether the line runs such a `jalon` command, whatever starts it."""
    for command in line.commands:
        words = command.words
        if not words or words[0].program in _PRINTERS:
            continue
        for index, word in enumerate(words):
            is_named = _JALON.fullmatch(word.program)
            if is_named and any(_OUTGROWS_THIS_RUN.match(later.text) for later in words[index:]):
                return True
            if is_named or (index == 0 and not word.is_literal):
                for first, *rest in after_options(words[index + 1 : index + 32], Wrapper()):
                    if (
                        first.text in (*ANSWERING_COMMANDS, *_LENDING_COMMANDS)
                        or (first.text, rest[0].text if rest else "") in _CONFIGURING_COMMANDS
                        or (is_named and not first.is_literal and _starts_jalon(words[:index]))
                    ):
                        return True
    return False


def _starts_jalon(before: Words) -> bool:
    return not before or bool(_INTERPRETER.fullmatch(before[0].program))


def _written(command: Command) -> Iterator[tuple[Word, bool]]:
    """Each word that may name something written, and whether all that is under it may be written too."""
    if not command.words or _only_reads(command.words):
        return
    program, arguments = command.words[0].program, list(command.words[1:])
    if program in SHELLS or _INTERPRETER.fullmatch(program):
        if arguments and re.search(r"\.(py|sh|bash|[cm]?js|ts|rb|pl)$", arguments[0].text):
            del arguments[0]  # Running a skill's script doesn't change it.
        for code in [*(word.text for word in arguments), command.stdin or ""]:
            pieces = re.findall(r"[\w.~/-]+", code)
            yield from ((Word(piece, piece), False) for piece in pieces if "." in piece)
    operands = [word for word in arguments if not word.text.startswith("-")]
    names_target = any(re.match(r"-[a-zA-Z]*t|--target", word.text) for word in arguments)
    if program in _COPIERS and len(operands) > 1 and operands[-1] is arguments[-1] and not names_target:
        *arguments, target = arguments
        yield target, False
        for source in operands[:-1]:
            name = source.shape.rstrip("/").rpartition("/")[2]
            yield Word(f"{target.shape}/{name}", target.source), False
        if program == "cp" and not any(re.match(r"-[a-zA-Z]*[ls]|--(sym|link)", word.text) for word in arguments):
            return
    for word in filter(lambda word: word.shape, arguments):
        yield word, program in _REACH_INTO_FOLDERS and word in operands
        yield from ((value, False) for value in _values(word)[1:])


def _only_reads(words: Words) -> bool:
    program, texts = words[0].program, [word.text for word in words[1:]]
    if program == "find":
        return not set(texts) & set(FIND_ACTIONS)
    if program == "sed":
        return not any(re.match(r"-[a-zA-Z]*i|--i|.*\b[wW] ", text) for text in texts)
    if program == "git":
        *_, last = [(), *after_options(words[1:32], WRAPPERS["git"])]
        return bool(last) and last[0].text in _GIT_READERS and not any(t.startswith("--output") for t in texts)
    if program in WRAPPERS or scripts(words):
        # The command inside is judged by itself; the wrapper's own options can still name a file.
        return not any(re.match(r"-[oCD]|--(output|chdir)", text) for text in texts[:3])
    return program in _READERS and not (program == "jalon" and any(t.startswith("--out") for t in texts))


def _values(word: Word) -> list[Word]:
    """The word, and the path that it may hold as `of=PATH`, `--output=PATH` or `-oPATH`."""
    value = re.fullmatch(r"(?:[\w-]+=|-[a-zA-Z]+(?=[./~]))(.+)", word.shape, re.DOTALL)
    return [word, Word(value[1], word.source)] if value else [word]


def _parts(path: str) -> list[str]:
    return [part for part in path.lower().split("/") if part]


def _names(part: str, name: str, is_glob: bool) -> bool:
    # The shell's wildcards don't match a leading dot.
    return part == name or (is_glob and name.startswith(".") == part.startswith(".") and fnmatchcase(name, part))
