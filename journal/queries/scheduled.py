"""Finding schedules, and the runs that they started (their slots), by the prefix of their ids.

Each range's bounds end in a letter or a digit, so that it means the same under any collation.
"""

import re
from typing import Final

from jalon.journal.rows import RunRow
from jalon.journal.store.reader import Reader

# Schedules are stored as runs of this workflow. No function can have this name.
SCHEDULE: Final = "jalon.schedule"


def schedule_id(key: str, generation: int) -> str:
    return f"schedule_{key}_{generation:06}"


def is_schedule(run_id: str) -> bool:
    return bool(re.fullmatch(r"schedule_[0-9a-f]{12}_[0-9]{6}", run_id))


def slot_id(key: str, generation: int, number: int) -> str:
    return f"slot_{key}_{generation:06}_{number:08}"


def unended_schedules(reader: Reader) -> list[RunRow]:
    clause = "WHERE id > 'schedule' AND id < 'schedulf' AND workflow = ? AND state <> 'done'"
    return [row for row in reader.select_runs(clause, (SCHEDULE,)) if not row.final]


def latest_schedule(reader: Reader, key: str) -> RunRow | None:
    return next(iter(_newest(reader, f"schedule_{key}_", 1)), None)


def latest_slots(reader: Reader, key: str, limit: int) -> list[RunRow]:
    return _newest(reader, f"slot_{key}_", limit)


def _newest(reader: Reader, prefix: str, limit: int) -> list[RunRow]:
    return reader.select_runs("WHERE id > ? AND id < ? ORDER BY id DESC LIMIT ?", (f"{prefix}0", f"{prefix}a", limit))


def busy_slots(reader: Reader) -> list[RunRow]:
    """List the scheduled runs that are pending, running or owned. A parked one uses no resources, and is left out."""
    started = "SELECT number FROM runs WHERE batch IS NULL AND state IN ('pending', 'running')"
    held = "SELECT number FROM runs WHERE batch IS NULL AND owner IS NOT NULL AND state = 'waiting'"
    return reader.select_runs(f"WHERE number IN ({started} UNION {held}) AND substr(id, 1, 5) = 'slot_'")
