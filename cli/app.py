"""The commands, put together."""

import gc
import importlib
import sys
from typing import Annotated, Any, Final

import typer
from typer.core import TyperGroup

from jalon.cli.context import Db, as_command

# Each module's commands, in the order of the help. Loading them all would add a fifth to every command's start.
MODULES: Final = {
    "running": ("run", "resume"),
    "batches": ("batch",),
    "working": ("worker",),
    "schedules": ("schedule",),
    "serving": ("ui",),
    "tokens": ("token",),
    "watching": ("workflows", "workflow", "logs", "result", "requests", "limiters"),
    "answering": ("approve", "reply", "resolve", "signal", "stop", "cancel", "tell", "side"),
    "agents": ("check", "permit", "agent"),
    "changes": ("changes", "undo"),
    "programs": ("compile",),
    "history": ("checkpoints", "replay", "fork", "diagram"),
    "maintenance": ("verify", "export", "prune", "backup", "migrate"),
}
# What other tools call them, which no likeness of spelling would find.
_MEANT: Final = {
    **dict.fromkeys(("runs", "list", "ls", "ps"), "workflows"),
    **dict.fromkeys(("status", "show", "inspect"), "workflow ID"),
    **dict.fromkeys(("deny", "reject"), "approve ID rN --deny"),
    **dict.fromkeys(("serve", "dashboard"), "ui"),
}


class _Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """With each one's whole first sentence, which would otherwise be cut at the end of the line."""
        for command in self.commands.values():
            command.short_help = command.get_short_help_str(limit=sys.maxsize)
        super().format_commands(ctx, formatter)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in _MEANT:
            ctx.fail(f"No such command {args[0]!r}. Did you mean `jalon {_MEANT[args[0]]}`?")
        return super().resolve_command(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"jalon {metadata.version('jalon')}")
        raise typer.Exit


def _before_any_command(
    db: Db = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run workflows that survive a crash, follow them, and answer what they ask.

    ID is a run's id, a unique piece of it, its --name, or `last`.

    Exit codes: 0 done; 1 error or refusal; 2 bad usage or input; 3 parked; 130 stopped or cancelled.
    """
    gc.freeze()
    gc.enable()


def build(command: str = "") -> typer.Typer:
    """With every command, unless `command` is one: then only with those of its module."""
    app = typer.Typer(
        cls=_Commands,
        callback=_before_any_command,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for module in [module for module, commands in MODULES.items() if command in commands] or MODULES:
        app.add_typer(importlib.import_module(f"{__package__}.{module}").commands)
    return app


def run() -> None:
    with as_command():
        build(*sys.argv[1:2])(prog_name="jalon")
