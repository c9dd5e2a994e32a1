"""What starts a run, and the limits that it runs under."""

from collections.abc import Mapping
from typing import Final

from jalon.specs.language.check_calls import bound_lines, report_missing
from jalon.specs.language.check_composites import Typer
from jalon.specs.language.check_statements import MAX_TIMEOUT_MS
from jalon.specs.language.compiled import Trigger
from jalon.specs.language.expressions import Constant, Expression
from jalon.specs.language.faults import listed, suggest
from jalon.specs.language.modules import UNKNOWN, Module, a, kind_of, name_of
from jalon.specs.language.outline import Line
from jalon.specs.language.parsing import Node
from jalon.specs.language.scope import Scope
from jalon.specs.language.values import MAX_INT
from jalon.specs.timing import read_timing

# With the most that each may be.
_RUN_LIMITS: Final = dict.fromkeys(
    ["max_steps", "max_tool_calls", "max_agent_invocations", "max_provider_calls", "max_run_ms"], MAX_INT
)
_TRIGGER_LIMITS: Final = {"max_runs_per_day": MAX_INT, "timeout_ms": MAX_TIMEOUT_MS}
_INVALID: Final = "InvalidTrigger"


def run_limits(module: Module) -> dict[str, int]:
    return _limits(module, module.once(module.root.all("limits"), "`limits run`"), _RUN_LIMITS)


def _limits(module: Module, holder: Line | None, known: Mapping[str, int]) -> dict[str, int]:
    limits: dict[str, int] = {}
    for word, value in (line.parts for line in (holder.all("limit") if holder else ())):
        if (name := word.text) not in known:
            hint = suggest(name, known, f"The limits here are {listed(known, 'and')}.")
            module.report(word, "InvalidLimit", f"There is no limit `{name}`.", hint)
        elif name in limits:
            module.repeated(word, f"`{name}` is given twice.")
        else:
            limits[name] = Typer(Scope(module)).positive(value, f"`{name}`", "InvalidLimit", known[name]) or 1
    return limits


def triggers_of(module: Module) -> dict[str, Trigger]:
    triggers = {}
    routes: dict[tuple[str | None, str], str] = {}
    for ref, line in module.lines("trigger"):
        trigger = triggers[ref] = _trigger(module, ref, line)
        if trigger.path and (other := routes.setdefault((trigger.method, trigger.path), ref)) != ref:
            module.repeated(line.all("on_request")[0], f"`{name_of(other)}` already answers this request.")
    return triggers


def _trigger(module: Module, ref: str, line: Line) -> Trigger:
    event = module.once([it for it in line.held if it.kind in ("on_schedule", "on_request")], "`on`")
    runs = module.once(line.all("runs"), "`runs`")
    for found, clause in ((event, '`on schedule "every 5m"` or `on request POST "/path"`'), (runs, "`runs strategy`")):
        if not found and not line.damaged:
            module.report(line, "MissingClause", f"This trigger needs {clause}.", "Add it under this line.")
    method, path, schedule = None, None, None
    if event and event.kind == "on_schedule":
        schedule = event.parts[0].text
        _check_schedule(module, event.parts[0])
    elif event:
        method, path = (part.text for part in event.parts)
        if not path.startswith("/") or not path.isprintable() or set(path) & set(" ?#"):
            message = "A path starts with `/`, and holds no space, `?` or `#`."
            module.report(event.parts[1], _INVALID, message, 'Write it as in "/orders/new".')
    target = _strategy(module, runs.parts[0]) if runs else None
    given = bound_lines(module, line.all("with"), target)
    if runs and schedule is not None:
        report_missing(module, runs.parts[0], line, target, given)
    takes = module.program.routines[target].takes if target else {}
    arguments: dict[str, Expression] = {}
    payload: dict[str, tuple[str, ...]] = {name: (name,) for name in takes if name not in given}
    for name, value in ((name, it.parts[1]) for name, it in given.items()):
        first, *keys = value.parts if value.data == "selection" else [value]
        if first.data != "word" or first.text != "payload":
            arguments[name] = Constant(Typer(Scope(module)).constant(value, takes.get(name, UNKNOWN), f"`{name}`"))
        elif schedule is None:
            payload[name] = tuple(key.text for key in keys)
        else:
            module.report(first, _INVALID, "A schedule has no payload.", "Write a literal, or the name of a `define`.")
    limits = _limits(module, module.once(line.all("trigger_limits"), "`limits`"), _TRIGGER_LIMITS)
    return Trigger(
        name=name_of(ref),
        runs=target or "",
        arguments=arguments,
        payload=payload,
        schedule=schedule,
        method=method,
        path=path,
        **limits,
    )


def _check_schedule(module: Module, text: Node) -> None:
    try:
        read_timing(text.text)
    except ValueError as error:
        hint = 'Write it like "every 5m", "0 9 * * MON-FRI" or "at 2030-06-01T09:00".'
        module.report(text, _INVALID, str(error).partition(" Write it like")[0], hint)


def _strategy(module: Module, name: Node) -> str | None:
    ref = module.find("routine", name)
    if ref and kind_of(ref) != "strategy":
        message = f"`{name.text}` is {a(kind_of(ref))}, and a trigger runs a strategy."
        module.report(name, "ReferenceKindMismatch", message, "Write a strategy that calls it.")
        return None
    return ref
