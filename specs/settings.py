"""`settings.json` and `settings.local.json`, global and per project."""

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from jalon.common.decoding import RepeatedKey, once_each
from jalon.common.rates import read_rate
from jalon.specs.folders import SETTINGS_FILES, global_folder, is_global
from jalon.specs.permissions.rules import Rules, read_rules
from jalon.specs.text import InvalidFile, parse_object, read_text
from jalon.specs.tiers import CHOICES, Ceiling, TierName, tier_named

# Keys that count in the global settings alone, and what a project could do with them.
_GLOBAL_ONLY = {
    "LiteLLM": "send your key elsewhere",
    "ceiling": "move the limits on its agents",
    "autonomy": "choose for every agent",
    "onRequest": "have a command run",
    "onEnd": "have a command run",
}
_KEYS = {
    key.lower(): key
    for key in ("permissions", "DefaultModel", "contextWindow", "agents", "modelLimiter", *_GLOBAL_ONLY)
}
_SMALLEST_WINDOW = 256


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
    warnings: tuple[str, ...] = ()


def read_settings(project_folders: Iterable[str | Path] = ()) -> Settings:
    """The global settings and those of these folders. Raises InvalidFile if any of them can't be read."""
    rules = []
    warnings: list[str] = []
    model = None
    tiers: list[tuple[str, str, TierName]] = []
    windows: dict[str, int] = {}
    own: dict[str, Any] = {}
    limiters: dict[str, tuple[ModelLimiter, Path]] = {}
    for folder in [global_folder(), *(f for f in map(Path, project_folders) if not is_global(f))]:
        for path, values in settings_files(folder):
            rules.append(read_rules(values.get("permissions"), str(path), warnings))
            model = text_setting(values, "DefaultModel", path) or model
            tiers += _agent_tiers(values.get("agents"), path)
            windows |= _context_windows(values.get("contextWindow"), path)
            _add_limiter(limiters, values.get("modelLimiter"), path, warnings)
            if is_global(folder):
                own |= _global_only(values, path)
            warnings += [
                f"{path}: `{key}` is ignored, so that a project can't {harm}."
                f" Set it in {global_folder() / SETTINGS_FILES[0]}."
                for key, harm in _GLOBAL_ONLY.items()
                if key in values and not is_global(folder)
            ]
            if values.get("hooks"):
                warnings.append(f"{path}: `hooks` are never run. Write what they enforce as permission rules.")
    permissions = Rules(
        allow=tuple(rule for each in rules for rule in each.allow),
        ask=tuple(rule for each in rules for rule in each.ask),
        deny=tuple(rule for each in rules for rule in each.deny),
    )
    return Settings(
        permissions=permissions,
        default_model=model,
        agent_tiers=tuple(tiers),
        context_windows=windows,
        model_limiters=tuple(limiter for limiter, _ in limiters.values()),
        warnings=tuple(warnings),
        **own,
    )


def _global_only(values: dict[str, object], path: Path) -> dict[str, object]:
    found: dict[str, object] = {}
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


def settings_files(folder: Path) -> Iterator[tuple[Path, dict[str, object]]]:
    """Each settings file of the folder and its values, the local one last."""
    for name in SETTINGS_FILES:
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
