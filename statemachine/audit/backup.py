"""Copying a journal while its runs are live."""

import dataclasses
import errno
import os
from pathlib import Path
from typing import Any

from jalon.common.files import PRIVATE, open_draft, sync
from jalon.journal.maintenance.base import Maintenance
from jalon.statemachine.core.errors import InvalidInput


@dataclasses.dataclass(frozen=True)
class Backup:
    file: Path
    runs: int
    size_bytes: int

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.file), "runs": self.runs, "sizeBytes": self.size_bytes}


def back_up(maintenance: Maintenance, file: Path, *, replace: bool) -> Backup:
    """The copy takes its name only when it is whole and on disk."""
    try:
        if why := maintenance.why_not_copy_to(file):
            raise InvalidInput(f"Can't back up to {file}: {why}. Name another file.")
        if file.exists() and not replace:
            raise FileExistsError
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_draft(file, PRIVATE) as empty:
            runs = maintenance.copy_to(draft := Path(empty.name))
            sync(draft)
            (os.replace if replace else _name_if_free)(draft, file)
        sync(file.parent)
        return Backup(file, runs, file.stat().st_size)
    except OSError as error:
        if isinstance(error, FileExistsError) and file.exists():
            raise InvalidInput(f"{file} exists already. Name another file, or give --replace.") from None
        raise InvalidInput(f"Can't back up to {file}: {error.strerror}. Check its folder, or name another.") from None


def _name_if_free(draft: Path, file: Path) -> None:
    try:
        os.link(draft, file)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # A file system without hard links, as on many removable disks: reserve the name first.
        file.touch(mode=PRIVATE, exist_ok=False)
        os.replace(draft, file)
