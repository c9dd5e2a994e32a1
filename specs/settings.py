"""`settings.json` and `settings.local.json`, global and per project."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from jalon.specs.errors import InvalidFile
from jalon.specs.folders import SETTINGS_FILES, global_folder, is_global
from jalon.specs.permissions.rules import Rules, read_rules
from jalon.specs.text import read_text

_KEYS = {key.lower(): key for key in ("permissions", "DefaultModel", "LiteLLM")}


class Settings(Struct, frozen=True, kw_only=True):
    """All the files together. It holds no key, so it can be recorded."""

    permissions: Rules = Rules()
    default_model: str | None = None
    files: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def read_settings(project_folders: Iterable[str | Path] = ()) -> Settings:
    """The global settings and those of these folders. Raises InvalidFile if any of them can't be read."""
    rules, files = [], []
    warnings: list[str] = []
    model = None
    for folder in [global_folder(), *(f for f in map(Path, project_folders) if not is_global(f))]:
        for path, values in settings_files(folder):
            files.append(str(path))
            rules.append(read_rules(values.get("permissions"), str(path), warnings))
            model = text_setting(values, "DefaultModel", path) or model
            if "LiteLLM" in values and not is_global(folder):
                warnings.append(
                    f"{path}: `LiteLLM` is ignored, so that a project can't send your key elsewhere."
                    f" Set it in {global_folder() / SETTINGS_FILES[0]}."
                )
            if values.get("hooks"):
                warnings.append(f"{path}: `hooks` are never run. Write what they enforce as permission rules.")
    permissions = Rules(
        allow=tuple(rule for each in rules for rule in each.allow),
        ask=tuple(rule for each in rules for rule in each.ask),
        deny=tuple(rule for each in rules for rule in each.deny),
    )
    return Settings(permissions=permissions, default_model=model, files=tuple(files), warnings=tuple(warnings))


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


def _read_file(path: Path) -> dict[str, object]:
    def once_each(pairs: list[tuple[str, object]]) -> dict[str, object]:
        # JSON readers keep the last of two `deny` lists and drop the first.
        for key, times in Counter(key for key, _ in pairs).items():
            if times > 1 and key.lower() in (*_KEYS, "allow", "ask", "deny", "url", "apikey"):
                raise InvalidFile(f"{path}: `{key}` is given twice. Merge the two.")
        return dict(pairs)

    try:
        values = json.loads(read_text(path), object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise InvalidFile(
            f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. JSON has double quotes, no comments"
            " and no comma before a closing bracket; a file with no settings holds `{}`."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidFile(f"{path}: it is nested too deeply or holds too long a number. Simplify it.") from None
    if not isinstance(values, dict):
        raise InvalidFile(f'{path}: settings must be a JSON object, such as {{"permissions": {{}}}}.')
    for key, value in values.items():
        holds_rules = isinstance(value, dict) and ("deny" in value or "ask" in value)
        is_misspelt = key.lower().startswith("perm") and key.lower().strip() != "permissions"
        if key.lower() in ("ask", "deny") or (holds_rules and is_misspelt):
            raise InvalidFile(f"{path}: the rules in `{key}` would be lost. Put them under `permissions`.")
    return once_each([(_KEYS.get(key.lower().strip()) or key, value) for key, value in values.items()])
