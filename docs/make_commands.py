"""Write commands.md from the commands' own help. `make docs` runs it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from jalon.cli.app import build

PAGE = Path(__file__).with_name("commands.md")
HEAD = """\
# Commands

Generated from `jalon COMMAND --help` by `make docs`. [The command line](cli.md) has what they share: ids, exit codes,
JSON, and `--db`, which every command that uses a journal takes.
"""


def _leaves(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for inner, each in getattr(command, "commands", {}).items():
        yield from _leaves(f"{name} {inner}", each)


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def _code_cell(text: str) -> str:
    # Between backticks, the site would show the backslash that GitHub needs before a bar.
    return f"<code>{_cell(text)}</code>" if "|" in text else f"`{text}`"


def _rows(command: Any) -> Iterator[tuple[str, str]]:
    for parameter in command.params:
        if parameter.hidden or "--db" in parameter.opts:
            continue
        flags = ", ".join([*parameter.opts, *parameter.secondary_opts]) if parameter.opts[0].startswith("-") else ""
        has_default = type(parameter.default) in (int, str) and "Default" not in (parameter.help or "")
        default = f" Default: {parameter.default}." if has_default else ""
        value = (parameter.metavar or "") + ("..." if parameter.nargs == -1 else "")
        if not flags and not parameter.required:
            value = f"[{value.strip('[]')}]"
        yield f"{flags} {value}".strip(), f"{parameter.help or ''}{default}"


def render() -> str:
    parts = [HEAD]
    first_with: dict[tuple[str, str], str] = {}
    for name, command in _leaves("jalon", typer.main.get_command(build())):
        paragraphs = [" ".join(paragraph.split()) for paragraph in command.help.split("\n\n")]
        examples = [each.removeprefix("Example: ") for each in paragraphs if each.startswith("Example: ")]
        parts += [f"## `{name}`\n", *(f"{each}\n" for each in paragraphs if not each.startswith("Example: "))]
        parts.append("".join(f"    {example}\n" for example in examples))
        rows = list(_rows(command))
        # A program's flags are many, and the same wherever they are taken.
        shared = [row for row in rows if row[1].startswith(".tb:") and first_with.setdefault(row, name) != name]
        lines = [f"| {_code_cell(flag)} | {_cell(text)} |\n" for flag, text in rows if (flag, text) not in shared]
        if shared:
            flags = ", ".join(f"`{flag.split()[0]}`" for flag, _ in shared)
            lines.append(f"| {flags} | As for `{first_with[shared[0]]}`. |\n")
        parts += ["| Takes | Meaning |\n|---|---|\n" + "".join(lines)] if lines else []
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render())
