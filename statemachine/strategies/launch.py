"""Starting a program: from the command line, from `jalon.program`, or by one of its triggers."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import msgspec

from jalon.journal.errors import Unstorable
from jalon.journal.format.entries import ROOT, Failure, Target
from jalon.journal.values.canonical import plain, to_json
from jalon.journal.values.codec import JSON, Codec
from jalon.specs.hosting.manifest import Manifest, find_ignored
from jalon.specs.hosting.options import Options, ParallelLimits
from jalon.specs.language.compiled import VERSION, Program, Trigger
from jalon.specs.language.evaluate import evaluate
from jalon.specs.language.loading import list_roots, load_program, warn_of_roots
from jalon.specs.language.values import ValueFault, conform_arguments
from jalon.specs.text import InvalidFile
from jalon.statemachine import models
from jalon.statemachine.core import frontend
from jalon.statemachine.core.frontend import InvalidInput, Workflow, WorkflowCall
from jalon.statemachine.strategies.interpreter import Interpreter
from jalon.statemachine.strategies.stage import Stage

_TEXT: Final = Codec(str)
_ENTRIES: Final = ("strategy", "skill", "function")
_PROVIDERS: Final = (".py", ".mjs", ".js")
_ADVICE: Final = {
    "human_decisions": 'Write them like {"/:2": "approved", "/0.1:0": "rejected"}, by each request\'s approval_ref.',
    "parallel_limits": f"The limits are {', '.join(ParallelLimits.__struct_encode_fields__)}.",
}


def _encode(program: Program) -> str:
    """As text, since a program may nest deeper than a value may."""
    return msgspec.json.encode(program).decode()


@functools.lru_cache(maxsize=8)
def decode(recorded: str) -> Program:
    return msgspec.json.decode(recorded, type=Program)


def roots_of(options: Options, folder: Path) -> list[Path]:
    return [folder / os.path.expanduser(root) for root in list_roots(options.source_root) if root]


def _load(file: str, options: Options, folder: Path) -> Program:
    return load_program(folder / os.path.expanduser(file), source_root=roots_of(options, folder))


def _host_warnings(file: str, stage: Stage) -> list[str]:
    """What the host has given that a run won't act on. Raises InvalidFile."""
    given = stage.options
    found = find_ignored(stage.program, stage.path, given.manifest, given.secrets, given.resource_bindings)
    return found + warn_of_roots(file, given.source_root)


async def _main(
    file: str, entry: str | None, inputs: dict[str, Any], options: Options, program: str | None = None
) -> Any:
    folder = Path(frontend.local_path(frontend.run_folder()))
    if program is None:

        async def compile_it() -> tuple[str, str]:
            return _encode(_load(file, options, folder)), f"compiled {file} ({VERSION})"

        program = await frontend.find_out("program", _TEXT, compile_it)
    stage = Stage(decode(program), options, folder)
    ref = find_entry(stage.program, entry)
    checked = check_inputs(stage.program, ref, inputs)
    if not frontend.is_replay():
        _apply_host_files(file, stage)
    return await Interpreter(stage).run_entry(ref, checked)


def _apply_host_files(file: str, stage: Stage) -> None:
    try:
        manifest, ignored = stage.check_files(), _host_warnings(file, stage)
    except InvalidFile as error:
        raise frontend.halt(Failure("failed", str(error).rstrip("."), "HostFileInvalid", note="Then resume")) from None
    # A line of the log takes no position and is recorded once, so a resume adds only those that are new.
    for warning in (*stage.program.warnings, *ignored):
        frontend.log(f"warning: {warning}")
    _keep_within_limits(stage, manifest)


def _keep_within_limits(stage: Stage, manifest: Manifest) -> None:
    machine, given = frontend.machine_record(), stage.options.parallel_limits
    frontend.add_limits(stage.program.limits, "The program sets it: change that, and start a new run")
    frontend.add_limits(manifest.run_limits, f"Raise it in {stage.options.manifest}, then resume")
    limits = _host_limits(given)
    if machine.path == ROOT:
        frontend.assume_host_limits(limits)
    elif frontend.next_position() > machine.last_position:
        # They are for a whole run, so whoever started the workflow must have set any that the program asks for.
        usual = _host_limits(ParallelLimits())
        for name, limit in limits.items():
            if usual[name] != limit < frontend.host_limit(name):
                message = f"{machine.name} asks for {name}={limit}, which only its whole run can be held to"
                note = f"Set it with: resume --limit {name}={limit}"
                raise frontend.halt(Failure("failed", message, "HostLimitNotInForce", note=note))


def _host_limits(given: ParallelLimits) -> dict[str, int]:
    return {
        "max_branches": given.max_branches,
        "max_external_calls": given.max_external_calls,
        "max_group_entries": given.max_journal_entries,
        "max_group_bytes": given.max_checkpoint_bytes,
    }


# What a run's target names. Stored runs rely on this name, and on these arguments.
main = Workflow(_main)
TARGET: Final = Target("program", "main", module=__name__)


def find_entry(program: Program, entry: str | None) -> str:
    """From a reference or a name or, with neither, the one strategy that nothing else in its module uses."""
    routines = {ref: routine for ref, routine in program.routines.items() if routine.kind in _ENTRIES}
    own = {ref: routine for ref, routine in routines.items() if ref.partition(":")[2].startswith(f"{program.module}/")}
    strategies = [ref for ref, routine in own.items() if routine.kind == "strategy"]
    if entry is None:
        used = {other for ref, routine in program.routines.items() for other in routine.uses if other != ref}
        found = [ref for ref in strategies if ref not in used]
    else:
        found = [entry] if entry in routines else [ref for ref, routine in own.items() if routine.name == entry]
    if len(found) == 1:
        return found[0]
    problem = "Name the strategy to run, with --entry" if entry is None else f"No strategy or skill is named {entry!r}"
    if imported := [ref for ref, routine in routines.items() if routine.name == entry]:
        raise InvalidInput(f"{entry} is in another module than {program.module}. Name it as {' or '.join(imported)}.")
    names = ", ".join(own[ref].name for ref in strategies or own) or "none"
    raise InvalidInput(f"{problem}. Those of {program.module}: {names}.")


def check_inputs(program: Program, ref: str, inputs: object) -> dict[str, Any]:
    routine = program.routines[ref]
    try:
        return conform_arguments(program, routine.takes, inputs, f"the inputs of {routine.name}")
    except ValueFault as error:
        raise InvalidInput(f"EntryInputInvalid: {error.message}") from None


def _as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_options(given: Mapping[str, object]) -> Options:
    """From values by the names of its fields; None is for one that was not given."""
    values = {name: _as_text(value) for name, value in given.items() if value is not None}
    if isinstance(roots := values.get("source_root"), Sequence) and not isinstance(roots, str | bytes):
        # One root is recorded in one way however it is given, so that a paused run sees the same arguments.
        texts = [_as_text(root) for root in roots]
        values["source_root"] = texts[0] if len(texts) == 1 else texts or None
    try:
        options = msgspec.convert(values, Options)
    except msgspec.ValidationError as error:
        advice = next((f" {it}" for name, it in _ADVICE.items() if f"$.{name}" in str(error)), "")
        raise InvalidInput(f"That option can't be used: {error}.{advice}") from None
    if options.model and options.agent_decision_provider:
        raise InvalidInput("A model and a decision provider can't both decide. Give one of them.")
    if options.agent_decision_provider and not options.agent_decision_provider.endswith(_PROVIDERS):
        raise InvalidInput(f"A decision provider is a .py or .mjs file, not {options.agent_decision_provider!r}.")
    return options


class LoadedProgram:
    """A program that is compiled and checked, so that a mistake is told at once and records nothing."""

    def __init__(self, file: str, options: Options) -> None:
        self._file, self._options, self._folder = file, options, Path.cwd()
        self.program = _load(file, options, self._folder)
        self.recorded = _encode(self.program)
        stage = Stage(self.program, options, self._folder)
        stage.check_files()
        self.warnings = [*self.program.warnings, *_host_warnings(file, stage)]
        if options.model:
            models.check_model(models.anchored(options.model, str(self._folder)))

    def call(self, entry: str | None, inputs: object, *, checked: bool = True) -> WorkflowCall[Any]:
        """A batch checks the inputs itself, row by row."""
        ref = find_entry(self.program, entry)
        inputs = check_inputs(self.program, ref, inputs) if checked else inputs
        given = {"file": self._file, "entry": ref, "inputs": inputs}
        call = main.call(given | {"options": self._options, "program": self.recorded})
        call.name, call.target = self.program.routines[ref].name, TARGET
        call.cwd = frontend.recorded_path(str(self._folder))
        return call

    def call_on(self, trigger: Trigger, payload: object = None) -> WorkflowCall[Any]:
        """`payload` is the JSON body of the request that fires it, if one does."""
        inputs = {name: evaluate(self.program, given, {}, lambda: None) for name, given in trigger.arguments.items()}
        for name, keys in trigger.payload.items():
            inputs[name] = payload
            for key in keys:
                if not isinstance(inputs[name], dict) or key not in inputs[name]:
                    raise InvalidInput(f"The body must be a JSON object with `{'.'.join(keys)}` in it.")
                inputs[name] = inputs[name][key]
        return self.call(trigger.runs, inputs)


class LazyCall(WorkflowCall[Any]):
    """Reads no file unless it starts a run: workflow code must build the same call after the source has changed."""

    def __init__(self, file: str, entry: str | None, inputs: object, options: Options) -> None:
        try:
            data = JSON.load(to_json(plain({} if inputs is None else inputs), sort_keys=False))
        except Unstorable as error:
            raise InvalidInput(f"The inputs of {file} are not JSON: {error}.") from None
        super().__init__(main, {"file": file, "entry": entry, "inputs": data, "options": options})
        self.name, self.target = (entry or Path(file).stem).rpartition("/")[2], TARGET

    def compiled(self, *, checked: bool = True) -> WorkflowCall[Any]:
        try:
            loaded = LoadedProgram(self.given["file"], self.given["options"])
        except InvalidFile as error:
            raise InvalidInput(str(error)) from None
        return loaded.call(self.given["entry"], self.given["inputs"], checked=checked)

    @functools.cached_property
    def more_input(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.compiled().given


def for_each_row(call: WorkflowCall[Any]) -> WorkflowCall[Any]:
    """With all that a batch records of a program: everything but its inputs."""
    if call.given["inputs"]:
        raise InvalidInput("In a batch a program's inputs are the columns. Give it none of its own.")
    return call.compiled(checked=False) if isinstance(call, LazyCall) else call
