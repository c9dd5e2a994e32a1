"""What people type after a flag: JSON, a file of it, limits or tags."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from jalon.common.decoding import RepeatedKey, parse_strictly
from jalon.journal.values.canonical import MAX_BYTES, TOO_DEEP
from jalon.statemachine.core.engine import tags
from jalon.statemachine.core.errors import InvalidInput
from jalon.statemachine.core.state.budgets import LIMIT_NAMES, Limits
from jalon.statemachine.core.state.money import read_amount


def read_json(given: str, what: str) -> msgspec.Raw:
    """JSON from the command line, from `@FILE`, or from `@-`, as it was written: no number is rounded."""
    if given.startswith("@"):
        return parse_json(read_file(given[1:]), given[1:])
    is_file = len(given) < 255 and "\0" not in given and Path(given).is_file()
    hint = f" For a file, write @{given}." if is_file else " Text needs double quotes."
    return parse_json(given, what, hint)


def parse_json(text: str, source: str, hint: str = "") -> msgspec.Raw:
    try:
        parse_strictly(text)
        return msgspec.Raw(msgspec.json.format(text.encode(), indent=-1))
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"{source} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}.{hint}"
        ) from None
    except RepeatedKey as error:
        raise InvalidInput(f"{source}: {error}. Keep one.") from None
    except RecursionError:
        raise InvalidInput(f"{source} can't be stored: {TOO_DEEP}.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise InvalidInput(f"{source} is not valid JSON: {error}.") from None


def read_file(name: str) -> str:
    try:
        with open(sys.stdin.fileno() if name == "-" else os.path.expanduser(name), "rb", closefd=name != "-") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidInput(f"{name} is over the limit of {MAX_BYTES // 2**20} MiB. Pass its path to a step.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"Can't read {name}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{name} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def read_arguments(given: str | None) -> msgspec.Raw:
    data = read_json("{}" if given is None else given, "--input")
    if not bytes(data).startswith(b"{"):
        raise InvalidInput("""--input is a JSON object of arguments by name, as in '{"count": 3}'.""")
    return data


def read_model_options(settings: Sequence[str] | None) -> dict[str, Any] | None:
    """A value that is a plain word needs no quotes."""
    options = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not (name and equals and value):
            raise InvalidInput(f"--model-option is NAME=JSON, as in reasoning_effort=high, not {setting!r:.80}.")
        is_word = re.fullmatch(r"[A-Za-z][\w.-]*", value) and value not in ("true", "false", "null")
        options[name] = value if is_word else json.loads(bytes(parse_json(value, f"--model-option {name}")))
    return options or None


def read_limits(settings: Sequence[str] | None) -> Limits | None:
    limits: dict[str, Any] = {}
    for setting in settings or ():
        name, _, value = setting.partition("=")
        name = name.strip().replace("-", "_")
        if name == "max_cost":
            limits[name] = read_cost(value, "--limit max_cost")
        elif name in LIMIT_NAMES and value.strip().isdecimal() and len(value) <= 15:
            limits[name] = int(value)
        else:
            raise InvalidInput(
                f"--limit {setting} is not NAME=N, with a whole number and one of: {', '.join(LIMIT_NAMES)}."
            )
    return Limits(**limits) if limits else None


def read_cost(given: str, flag: str) -> float:
    try:
        return read_amount(float(given), flag)
    except ValueError:
        raise InvalidInput(f"{flag} is a plain number from 0, such as 12.50, not {given!r:.80}.") from None


def read_debounce(given: str | None) -> tuple[str, str] | None:
    if given is None:
        return None
    key, _, quiet = given.rpartition("=")
    if not key:
        raise InvalidInput(f"--debounce takes KEY=DURATION, as in page-7=30s, not {given!r:.80}.")
    return key, quiet


def read_tags(settings: Sequence[str] | None, flag: str = "--tag") -> dict[str, str]:
    given: dict[str, str] = {}
    for setting in settings or ():
        name, has_value, value = setting.partition("=")
        if not has_value:
            raise InvalidInput(f"{flag} takes NAME=VALUE, as in customer=c1, not {setting!r:.80}.")
        if given.setdefault(name, value) != value:
            raise InvalidInput(f"{flag} gives {name!r:.80} two values, and a run has one for each tag. Keep one.")
    return tags.read_tags(given)
