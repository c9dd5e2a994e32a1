"""Programs that run other programs."""

import re
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from jalon.specs.shell.line import ANY_WORD, Word, Words, unknown

MAX_LAYERS = 32
SHELLS = frozenset({"ash", "bash", "dash", "fish", "ksh", "sh", "zsh"})
FIND_RUNS = ("-exec", "-execdir", "-ok", "-okdir")
FIND_ACTIONS = (*FIND_RUNS, "-delete", "-fls", "-fprint", "-fprint0", "-fprintf")


class Wrapper(NamedTuple):
    flags: str = ""
    """Options known to take no value."""
    valued: str = ""
    """Options known to take one. After any other option, the next word is tried as value and as program."""
    operands: int = 0
    """Words between the options and the program."""


WRAPPERS = {
    "builtin": Wrapper(),
    "busybox": Wrapper(),
    "caffeinate": Wrapper("-d -i -s"),
    "chroot": Wrapper(operands=1),
    "chrt": Wrapper(operands=1),
    "command": Wrapper("-p"),
    "doas": Wrapper("-n"),
    "env": Wrapper("-i -0 -v", "-u -C"),
    "exec": Wrapper("-c -l"),
    "flock": Wrapper("-n -s -x", operands=1),
    "git": Wrapper("-p -P --no-pager --paginate --bare", "-C -c --git-dir --work-tree"),
    "ionice": Wrapper("-t"),
    "nice": Wrapper(valued="-n"),
    "nohup": Wrapper(),
    "npx": Wrapper("-y --yes"),
    "setsid": Wrapper("-f -w"),
    "stdbuf": Wrapper(),
    "strace": Wrapper("-f"),
    "sudo": Wrapper("-E -H -n -i -s -b", "-u -g -D"),
    "taskset": Wrapper("-c", operands=1),
    "time": Wrapper("-p -v"),
    "timeout": Wrapper("-v --foreground --preserve-status", "-k -s", operands=1),
    "uvx": Wrapper(),
    "watch": Wrapper("-d -t -x", "-n"),
    "xargs": Wrapper("-0 -r -t -p -x", "-I -L -P -a -d -n"),
}
_RUNNERS = frozenset({"bundle", "conda", "hatch", "npm", "pdm", "pipenv", "pipx", "pnpm", "poetry", "uv"})

# These change nothing about what the program does, with these options. `time -o FILE` would write a file.
_DURATION = r"[0-9.]+[smhd]?"
_HARMLESS = re.compile(
    rf"timeout (?:(?:-v|--verbose|--foreground|--preserve-status|(?:-k ?|--kill-after[= ]){_DURATION}"
    rf"|(?:-s ?|--signal[= ])\w+) )*(?:-- )?{_DURATION} "
    r"|time (?:-p )?(?:-- )?|nice (?:(?:-n ?|--adjustment[= ]|-)-?\d+ )?(?:-- )?|nohup (?:-- )?"
)


def without_harmless_wrapper(words: Words) -> Words | None:
    """The command that `timeout`, `time`, `nice` or `nohup` runs, when there is no doubt about it."""
    plain = takewhile(lambda word: word.is_literal and " " not in word.text, words[:16])
    match = _HARMLESS.match("".join(f"{word.text} " for word in plain))
    inner = words[match[0].count(" ") :] if match else ()
    return inner if inner and not inner[0].text.startswith("-") else None


def layers(words: Words) -> list[Words]:
    """The command and every command that it may run through wrappers, erring towards too many."""
    found = [words] if words else []
    for layer in found:
        inners = list(islice(_wrapped(layer), MAX_LAYERS))
        if len(found) + len(inners) > MAX_LAYERS:
            return [*found, (ANY_WORD,)]
        found += [inner for inner in inners if inner and inner not in found]
    return found


def _wrapped(words: Words) -> Iterator[Words]:
    program, arguments = words[0].program, words[1:]
    if program == "find":
        for index, word in enumerate(arguments):
            if word.text in FIND_RUNS:
                run = takewhile(lambda word: word.text not in (";", "+"), arguments[index + 1 :])
                yield tuple(Word(word.shape.replace("{}", unknown()), word.source) for word in run)
    elif program in _RUNNERS and arguments and arguments[0].text in ("run", "exec"):
        yield from after_options(arguments[1:], Wrapper())
    elif program in WRAPPERS and not (program == "command" and arguments and arguments[0].text in ("-v", "-V")):
        for inner in after_options(arguments, WRAPPERS[program]):
            if program == "git":
                yield (words[0], *inner)
            else:
                yield (*inner, ANY_WORD) if program == "xargs" else inner


def after_options(arguments: Words, wrapper: Wrapper) -> Iterator[Words]:
    """Each tail of `arguments` that may start at the program or sub-command."""
    operands, option = wrapper.operands, ""
    for index, word in enumerate(arguments):
        text = word.text
        previous, option = option, ""
        if previous in wrapper.valued.split() or text == "!" or re.match(r"\w+=", text):
            continue
        if text.startswith("-"):
            if re.fullmatch(r"-[A-Za-z0]*[A-Za-z]|--[a-z][a-z-]*", text) and text not in wrapper.flags.split():
                option = text
        elif operands and not previous:
            operands -= 1
        else:
            yield arguments[index:]
            if not previous:
                return
            if operands:
                yield from after_options(arguments[index + 1 :], Wrapper())


def scripts(words: Words) -> list[str]:
    """The text that this command hands to a shell, as `sh -c` and `eval` do."""
    program, texts = words[0].program, [word.text for word in words[1:]]
    if program == "eval":
        return [" ".join(texts).removeprefix("-- ")]
    if program == "watch":
        tails = islice(after_options(words[1:], WRAPPERS[program]), MAX_LAYERS)
        return [" ".join(word.text for word in tail) for tail in tails]
    if program in ("trap", "alias"):
        return [re.sub(r"^[\w-]+=", "", text) for text in texts]
    if program in SHELLS or program in ("su", "runuser", "flock", "script", "env"):
        option = r"(?:-[iv]*S|--split-string=?)(.*)" if program == "env" else r"-[a-z]*c[a-z]*|--command=?(.*)"
        for index, text in enumerate(texts):
            if match := re.fullmatch(option, text, re.DOTALL):
                rest = [match[1], *texts[index + 1 :]] if match[1] else texts[index + 1 :]
                if program == "env":
                    return [" ".join(["env", *rest])]
                return [text for text in rest if not text.startswith(("-", "+"))]
    return []
