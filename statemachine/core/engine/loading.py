"""Finding a workflow's code: from the command line, or from what its run recorded."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Final, TypeVar, cast

from msgspec.structs import replace

from jalon.journal.format.entries import SERVED, RunCreated, Target
from jalon.statemachine.core.engine import projects, relocation
from jalon.statemachine.core.errors import InvalidInput, NotServed
from jalon.statemachine.core.failures import capture, is_interrupt
from jalon.statemachine.core.operations.step import Step
from jalon.statemachine.core.operations.workflow import DEFINED, Workflow

T = TypeVar("T")
AnyWorkflow = Workflow[..., Any]

IMPORTING: Final[ContextVar[bool]] = ContextVar("jalon importing", default=False)
MOVED: Final = "Put it back, then resume. If its project has moved, give the new folder to `jalon resume --root DIR`."
# The front ends' own workflows, as `module:name` by `Target.kind`. The module that a run recorded may have moved.
BUILT_IN: Final[dict[str, str]] = {}


class _FromSource(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode misses an edit of the same size within the same second.
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@functools.lru_cache(maxsize=256)
def target_of(workflow: AnyWorkflow) -> Target:
    namespace = workflow.namespace
    file, spec = namespace.get("__file__"), namespace.get("__spec__")
    if not file:
        return Target("python", workflow.fn.__qualname__, version=workflow.version)
    place = _place(Path(file), workflow.fn.__qualname__, spec.name if spec else "")
    return replace(place, version=workflow.version)


def _place(file: Path, name: str, module: str) -> Target:
    """The module's name and the folder that it is imported from."""
    file = Path(os.path.abspath(file))
    stem = file.parent if file.name == "__init__.py" else file.with_suffix("")
    parts = module.split(".")
    if list(stem.parts[-len(parts) :]) != parts:
        parts = [stem.name]
        while (stem.parents[len(parts) - 1] / "__init__.py").exists():
            parts.insert(0, stem.parents[len(parts) - 1].name)
    return Target("python", name, str(file), ".".join(parts), str(stem.parents[len(parts) - 1]))


@functools.lru_cache(maxsize=256)
def source_digest(workflow: AnyWorkflow) -> str:
    """Digest a workflow's file, with the files under its folder that it imports modules, steps or workflows from."""
    file = Path(workflow.namespace.get("__file__") or "").absolute()
    if not file.is_file():
        return ""
    values = list(workflow.namespace.values())
    modules = (sys.modules.get(v.fn.__module__) if isinstance(v, (Step, Workflow)) else v for v in values)
    names = {getattr(module, "__file__", None) or "" for module in modules if isinstance(module, ModuleType)}
    others = (other for other in map(Path, names) if other.is_relative_to(file.parent))
    files = {file, *(other for other in others if "site-packages" not in other.parts and other.is_file())}
    return sha256(b"".join(each.read_bytes() for each in sorted(files))).hexdigest()


def import_place(place: str, name: str) -> tuple[ModuleType, Target]:
    """Import `flow.py` or `package.module`, and return it with the target of its `name`."""
    if place.endswith(".py") or os.sep in place or Path(place).is_file():
        file = Path(os.path.expanduser(place))
        if not file.is_file():
            raise InvalidInput(f"There is no file {file.absolute()}. A target is flow.py:name or module:name.")
        if file.suffix != ".py":
            raise InvalidInput(f"{file} is not a Python file. A target is flow.py:name or module:name.")
        target = _place(file, name, "")
        module = _import(target)
    else:
        projects.add_to_path(os.getcwd())
        module = _guarded(place, lambda: _import_by_name(place))
        if not getattr(module, "__file__", None):
            raise InvalidInput(f"{place} is not a module with a file. A target is flow.py:name or module:name.")
        target = _place(Path(str(module.__file__)), name, module.__name__)
    return module, target


def resolve(reference: str) -> tuple[AnyWorkflow, Target]:
    """Load `flow.py:name` or `package.module:name`. The name may be left out if there is only one."""
    place, _, name = reference.rpartition(":") if ":" in reference else (reference, "", "")
    module, target = import_place(place, name)
    workflows = [key for key, value in vars(module).items() if isinstance(value, Workflow)]
    name = name or (workflows[0] if len(workflows) == 1 else "")
    found = _attribute(module, name)
    if isinstance(found, Workflow):
        return found, replace(target, name=name, version=found.version)
    if not name:
        problem = f"Name the workflow to run, as in {place}:NAME"
    elif found is None:
        problem = f"{place} has no workflow named {name}"
    elif isinstance(found, Step):
        problem = f"{name} is a step, not a workflow: await it from a function with @jalon.workflow"
    else:
        problem = f"{name} is not a workflow: decorate an async function with @jalon.workflow"
    raise InvalidInput(f"{problem}. Workflows in {place}: {', '.join(workflows) or 'none'}.")


def _import_by_name(name: str) -> ModuleType:
    try:
        return importlib.import_module(name or "?")
    except ModuleNotFoundError as error:
        if error.name and not f"{name or '?'}.".startswith(f"{error.name}."):
            raise
        raise InvalidInput(
            f"There is no file or module {name!r} in {os.getcwd()}. A target is flow.py:name or module:name."
        ) from None


def loaded(target: Target) -> AnyWorkflow | None:
    """The workflow, if this process has it already. Runs no code."""
    if target.kind in BUILT_IN:
        module, _, name = BUILT_IN[target.kind].partition(":")
        return getattr(sys.modules.get(module), name, None)
    found = _attribute(_loaded_module(target), target.name)
    return found if isinstance(found, Workflow) else DEFINED.get((target.file, target.name))


def imported(name: str, version: str | None) -> AnyWorkflow | None:
    """The workflow that this process has imported under a name and version, if there is just one."""
    named = (it for (_, qualname), it in list(DEFINED.items()) if it.name == name and "<locals>" not in qualname)
    found = [it for it in named if it.version == (version or "")]
    return found[0] if len(found) == 1 else None


def not_served(name: str, version: str | None) -> NotServed:
    what = f"{name} version {version}" if version else name
    return NotServed(f"The run is left to a process that serves {what}, as in jalon.Engine(serve=[...]).")


def load_version(target: Target, name: str, version: str | None) -> AnyWorkflow:
    """Load a run's workflow. The version that it began on may by now be another function of the same file."""
    workflow = load_workflow(target)
    if version and target.kind == "python" and workflow.version != version:
        others = (it for it in workflow.namespace.values() if isinstance(it, Workflow))
        return next((it for it in others if (it.name, it.version) == (name, version)), workflow)
    return workflow


def refuse_other_project(created: RunCreated) -> None:
    """Code that is not this program's own expects the working directory that its run recorded."""
    target = relocation.current.target(created.target.needs or created.target)
    if not target.file or loaded(target) or projects.is_on_own_path(target.root):
        return
    folder = relocation.current.path(created.cwd)
    if Path(target.file).is_file() and os.path.realpath(folder) != os.getcwd():
        raise InvalidInput(f"It is another project's, and works in {folder}. {projects.ELSEWHERE}")


def load_workflow(target: Target) -> AnyWorkflow:
    if target.needs:
        load_workflow(target.needs)
    if target.kind in BUILT_IN:
        return cast(AnyWorkflow, pkgutil.resolve_name(BUILT_IN[target.kind]))
    if target.kind == SERVED:
        raise not_served(target.name, target.version)
    target = relocation.current.target(target)
    if (workflow := loaded(target)) is None:
        if not target.file:
            raise InvalidInput(
                f"The workflow {target.name} was not defined in a file. Resume it from a program that defines it."
            )
        if Path(target.file).is_file():
            module = _import(target)
        elif "." in target.module and importlib.util.find_spec(target.module.split(".")[0]):
            # An installed package, in a new environment.
            module = _guarded(target.module, lambda: importlib.import_module(target.module))
        else:
            raise InvalidInput(f"The run's code was in {target.file}, which is gone. {MOVED}")
        found = _attribute(module, target.name)
        workflow = found if isinstance(found, Workflow) else loaded(target)
    if workflow is None:
        advice = "Restore it under that name, then resume"
        if "<locals>" in target.name:
            advice = "It was defined inside a function, so resume it from the program that defines it"
        raise InvalidInput(f"{target.file} has no workflow {target.name}. {advice}.")
    return workflow


def _attribute(module: object, name: str) -> object:
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)


def _private_name(target: Target) -> str:
    """For a file whose own name is taken by another module, such as a user's `queue.py`."""
    return f"{Path(target.file).stem}@{sha256(target.file.encode()).hexdigest()[:8]}"


def _loaded_module(target: Target) -> ModuleType | None:
    for name in ("__main__", target.module, _private_name(target)):
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and os.path.abspath(file) == target.file:
            return sys.modules[name]
    return None


def _import(target: Target) -> ModuleType:
    if module := _loaded_module(target):
        return module
    projects.add_to_path(os.getcwd())
    projects.add_to_path(target.root, target.file)
    if target.module != Path(target.file).stem:
        return _guarded(target.file, lambda: importlib.import_module(target.module))
    is_taken = target.module in sys.modules or target.module in sys.stdlib_module_names
    return _execute(target, _private_name(target) if is_taken else target.module)


def import_plug_in(file: str) -> ModuleType:
    """Load a file that only adds to a run, without letting it or its neighbours shadow any module."""
    target = Target("python", "", os.path.abspath(file))
    if module := _loaded_module(target):
        return module
    projects.add_to_path(os.path.dirname(target.file), target.file, first=False)
    return _execute(target, _private_name(target))


def _execute(target: Target, name: str) -> ModuleType:
    loader = _FromSource(name, target.file)
    spec = importlib.util.spec_from_file_location(name, target.file, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        _guarded(target.file, lambda: loader.exec_module(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _guarded(what: str, do_import: Callable[[], T]) -> T:
    token = IMPORTING.set(True)
    try:
        return do_import()
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise InvalidInput(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}\n  {line}") from None
    except BaseException as error:
        if is_interrupt(error):
            raise
        failure = capture(error)
        if isinstance(error, InvalidInput) and not failure.trace:
            raise
        lines = "".join("\n  " + frame.replace("\n", "\n    ") for frame in failure.trace)
        hint = ""
        if isinstance(error, SystemExit) or "event loop" in failure.message:
            hint = '\nPut what the script runs under `if __name__ == "__main__":`.'
        raise InvalidInput(f"Importing {what} raised {failure.type}: {failure.message}{lines}{hint}") from None
    finally:
        IMPORTING.reset(token)
