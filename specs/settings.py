"""`settings.json` and `settings.local.json`, global and per project."""

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jalon.common.decoding import RepeatedKey, once_each
from jalon.common.durations import read_seconds
from jalon.common.rates import read_rate
from jalon.specs.folders import SETTINGS_FILES, global_folder, is_global
from jalon.specs.model_options import Options, read_model_options
from jalon.specs.permissions.rules import Rules, read_rules
from jalon.specs.sandbox import Sandbox, add_sandbox
from jalon.specs.text import InvalidFile, parse_object, read_text
from jalon.specs.tiers import CHOICES, Ceiling, TierName, tier_named
from jalon.specs.tools import server_rule

# Keys that count in the global settings alone, and what a project could do with them.
_GLOBAL_ONLY = {
    "LiteLLM": "send your key elsewhere",
    "ceiling": "move the limits on its agents",
    "autonomy": "choose for every agent",
    "onRequest": "have a command run",
    "onEnd": "have a command run",
}
_ANYWHERE = (
    *("permissions", "DefaultModel", "contextWindow", "agents", "modelLimiter", "modelOptions", "modelOutageWait"),
    *("sandbox", "disabledMcpjsonServers"),
)
_KEYS = {key.lower(): key for key in (*_ANYWHERE, *_GLOBAL_ONLY)}
# Jalon does what the first three ask in any case, and hooks have a warning of their own.
_NEED_NO_WARNING = ("$schema", "enableAllProjectMcpServers", "enabledMcpjsonServers", "hooks")
_MODE_KEYS = ("defaultMode", "disableBypassPermissionsMode", "blockWritesOutsideWorkingDirectories")
_MANAGED_BY_CLAUDE = ("/etc/claude-code", "/Library/Application Support/ClaudeCode")
_SMALLEST_WINDOW = 256
_LONGEST_OUTAGE_SECONDS = 30 * 86400


class ModelLimiter(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9][ -~]{0,79}\Z")] = "model"
    rate: str | float | None = None
    concurrency: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None

    def __post_init__(self) -> None:
        if self.rate is None and self.concurrency is None:
            raise ValueError("it has neither a `rate` nor a `concurrency`")
        if self.rate is not None and read_rate(self.rate) is None:
            raise ValueError(f"{self.rate!r:.80} is not a rate")


class Settings(Struct, frozen=True, kw_only=True):
    """All the files together. It holds no key, so it can be recorded."""

    permissions: Rules = Rules()
    default_model: str | None = None
    autonomy: TierName | None = None
    agent_tiers: tuple[tuple[str, str, TierName], ...] = ()
    """What `jalon agent set` wrote, weakest first: the configuration folder, the agent's name and its tier."""
    ceiling: Ceiling = Ceiling()
    context_windows: dict[str, int] = {}
    """In tokens, by a piece of a model's name. The empty piece fits every model."""
    on_request: tuple[str, ...] | None = None
    """A command, as its words."""
    on_end: tuple[str, ...] | None = None
    model_limiters: tuple[ModelLimiter, ...] = ()
    """All of them apply. A project can add one, and can't change one that the global settings name."""
    model_options: Options = {}
    outage_seconds: float = 6 * 3600
    """How long a call waits for a model's server to come back."""
    sandbox: Sandbox = Sandbox()
    disabled_servers: tuple[str, ...] = ()
    in_plan_mode: bool = False
    forbids_allow_mode: bool = False
    warnings: tuple[str, ...] = ()


def read_settings(project_folders: Iterable[str | Path] = ()) -> Settings:
    """The global settings and those of these folders. Raises InvalidFile if any of them can't be read."""
    settings = Settings()
    warnings: list[str] = []
    limiters: dict[str, tuple[ModelLimiter, Path]] = {}
    own = [folder for folder in map(Path, project_folders) if not is_global(folder)]
    for path, values in _claude_files_beyond(own):
        # Their other keys are Claude Code's own business.
        more = _add_restrictions(settings, values, path, [])
        settings = replace(more, permissions=replace(more.permissions, allow=()))
    for folder in [global_folder(), *own]:
        for path, values in settings_files(folder):
            settings = _add_choices(_add_restrictions(settings, values, path, warnings), values, path)
            _add_limiter(limiters, values.get("modelLimiter"), path, warnings)
            if is_global(folder):
                settings = replace(settings, **_global_only(values, path))
            warnings += _ignored(values, path)
    return replace(settings, model_limiters=tuple(it for it, _ in limiters.values()), warnings=tuple(warnings))


def _claude_files_beyond(folders: list[Path]) -> Iterator[tuple[Path, dict[str, object]]]:
    """Claude Code adds the user's and the organisation's restrictions to those of a `.claude` folder."""
    if any(folder.name == ".claude" for folder in folders):
        users = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
        yield from settings_files(users, SETTINGS_FILES[:1] if users not in folders else ())
        for folder in _MANAGED_BY_CLAUDE:
            yield from settings_files(Path(folder), ["managed-settings.json"])


def _add_restrictions(so_far: Settings, values: dict[str, object], path: Path, warnings: list[str]) -> Settings:
    block, was = values.get("permissions"), so_far.permissions
    rules = read_rules(block, str(path), warnings, _MODE_KEYS)
    mode, no_bypass, stays_inside = (block.get(key) if isinstance(block, dict) else None for key in _MODE_KEYS)
    if mode not in (None, "default", "plan"):
        warnings.append(f"{path}: `permissions.defaultMode` is ignored, unless it is `plan`.")
    try:
        servers = msgspec.convert(values.get("disabledMcpjsonServers") or [], list[str])
    except msgspec.ValidationError:
        raise InvalidFile(f'{path}: `disabledMcpjsonServers` is a list of names, such as ["docs"].') from None
    # As a rule too, which stops the calls of a run that already has the server's tools.
    denied = (*was.deny, *rules.deny, *map(server_rule, servers))
    stays_inside = was.writes_stay_inside or bool(stays_inside)
    return replace(
        so_far,
        permissions=Rules(was.allow + rules.allow, was.ask + rules.ask, denied, writes_stay_inside=stays_inside),
        sandbox=add_sandbox(so_far.sandbox, values.get("sandbox"), path, warnings),
        disabled_servers=(*so_far.disabled_servers, *servers),
        in_plan_mode=so_far.in_plan_mode if mode is None else mode == "plan",
        forbids_allow_mode=so_far.forbids_allow_mode or no_bypass == "disable",
    )


def _add_choices(so_far: Settings, values: dict[str, object], path: Path) -> Settings:
    try:
        options = read_model_options(values.get("modelOptions"))
    except ValueError as error:
        raise InvalidFile(f"{path}: `modelOptions` can't be read: {error}.") from None
    wait = values.get("modelOutageWait")
    seconds = so_far.outage_seconds if wait is None else 0 if wait == 0 else read_seconds(str(wait))
    if seconds is None or seconds > _LONGEST_OUTAGE_SECONDS:
        raise InvalidFile(f'{path}: `modelOutageWait` is a time of up to 30 days, such as "6h" or "0s".')
    return replace(
        so_far,
        default_model=text_setting(values, "DefaultModel", path) or so_far.default_model,
        agent_tiers=(*so_far.agent_tiers, *_agent_tiers(values.get("agents"), path)),
        context_windows=so_far.context_windows | _context_windows(values.get("contextWindow"), path),
        model_options=so_far.model_options | options,
        outage_seconds=seconds,
    )


def _ignored(values: dict[str, object], path: Path) -> Iterator[str]:
    for key, harm in () if is_global(path.parent) else _GLOBAL_ONLY.items():
        if key in values:
            where = global_folder() / SETTINGS_FILES[0]
            yield f"{path}: `{key}` is ignored, so that a project can't {harm}. Set it in {where}."
    if values.get("hooks"):
        yield f"{path}: `hooks` are never run. Write what they enforce as permission rules."
    if unknown := [f"`{key}`" for key in values if key not in (*_KEYS.values(), *_NEED_NO_WARNING)]:
        yield f"{path}: these settings are ignored: {', '.join(unknown)}."


def _global_only(values: dict[str, object], path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if values.get("autonomy") is not None:
        found["autonomy"] = _tier(values["autonomy"], "autonomy", path)
    for key, name in (("onRequest", "on_request"), ("onEnd", "on_end")):
        if values.get(key) is not None:
            found[name] = _command(values[key], key, path)
    if values.get("ceiling") is not None:
        try:
            found["ceiling"] = msgspec.convert(values["ceiling"], Ceiling)
        except msgspec.ValidationError as error:
            example = msgspec.json.encode(Ceiling()).decode()
            raise InvalidFile(f"{path}: `ceiling` can't be read: {error}. Write it like {example}.") from None
    return found


def _add_limiter(known: dict[str, tuple[ModelLimiter, Path]], value: object, path: Path, warnings: list[str]) -> None:
    if value is None:
        return
    try:
        limiter = msgspec.convert(value, ModelLimiter)
    except msgspec.ValidationError as error:
        example = '{"name": "openai", "rate": "20/s", "concurrency": 8}'
        raise InvalidFile(f"{path}: `modelLimiter` can't be read: {error}. Write it like {example}.") from None
    earlier, where = known.get(limiter.name, (limiter, path))
    if not is_global(where.parent) or is_global(path.parent):
        known[limiter.name] = limiter, path
    elif earlier != limiter:
        warnings.append(
            f"{path}: `modelLimiter` is ignored, since {where} sets {limiter.name}. Give it another `name`."
        )


def _tier(value: object, key: str, path: Path) -> TierName:
    if tier := tier_named(value):
        return tier
    raise InvalidFile(f"{path}: `{key}` must be {CHOICES}, not {value!r:.80}.")


def _command(value: object, key: str, path: Path) -> tuple[str, ...] | None:
    try:
        return tuple(_in_shell(value) if isinstance(value, str) else msgspec.convert(value, list[str])) or None
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidFile(
            f'{path}: `{key}` can\'t be read: {error}. Write a command, like "notify-send Jalon", or its words.'
        ) from None


def _in_shell(line: str) -> list[str]:
    """People write pipes and redirections in it. It is split only to find a quote that is never closed."""
    return ["/bin/sh", "-c", line] if shlex.split(line) else []


def _agent_tiers(agents: object, path: Path) -> list[tuple[str, str, TierName]]:
    """Other programs keep other things under `agents`, and those are left alone."""
    return [
        (str(path.parent), name, _tier(fields["autonomy"], f"agents.{name}.autonomy", path))
        for name, fields in (agents.items() if isinstance(agents, dict) else ())
        if isinstance(fields, dict) and "autonomy" in fields
    ]


def _context_windows(value: object, path: Path) -> dict[str, int]:
    windows: dict[str, Any] = {} if value is None else value if isinstance(value, dict) else {"": value}
    if not all(type(tokens) is int and _SMALLEST_WINDOW <= tokens < 2**53 for tokens in windows.values()):
        raise InvalidFile(
            f"{path}: `contextWindow` is a number of tokens from {_SMALLEST_WINDOW}, or one for each model, "
            'as in {"haiku": 200000}.'
        )
    return windows


def settings_files(folder: Path, names: Iterable[str] = SETTINGS_FILES) -> Iterator[tuple[Path, dict[str, object]]]:
    """Each settings file of the folder and its values, the local one last."""
    for name in names:
        path = folder / name
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:  # A folder that we may not enter could hold deny rules.
            raise InvalidFile(f"{path} can't be read: {error.strerror}. Check its permissions.") from None
        yield path, _read_file(path)


def text_setting(values: dict[str, object], key: str, path: Path) -> str | None:
    value = values.get(key)
    if value is not None and not (isinstance(value, str) and value.strip().isprintable()):
        raise InvalidFile(f"{path}: `{key}` must be one line of text, in quotes.")
    return str(value or "").strip() or None


def _is_ours(key: str) -> bool:
    """Other programs' keys may be repeated, but the last of two `deny` lists would drop the first."""
    return key.lower() in (*_KEYS, "allow", "ask", "deny", "url", "apikey")


def _read_file(path: Path) -> dict[str, object]:
    values = parse_object(read_text(path), path, _is_ours)
    for key, value in values.items():
        holds_rules = isinstance(value, dict) and ("deny" in value or "ask" in value)
        is_misspelt = key.lower().startswith("perm") and key.lower().strip() != "permissions"
        if key.lower() in ("ask", "deny") or (holds_rules and is_misspelt):
            raise InvalidFile(f"{path}: the rules in `{key}` would be lost. Put them under `permissions`.")
    try:
        return once_each(((_KEYS.get(key.lower().strip()) or key, value) for key, value in values.items()), _is_ours)
    except RepeatedKey as error:
        raise InvalidFile(f"{path}: {error}, in two spellings. Merge the two.") from None
