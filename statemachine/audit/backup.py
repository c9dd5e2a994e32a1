"""Copying a journal while its runs are live."""

import dataclasses
import errno
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jalon.journal.files import sync
from jalon.statemachine.core.errors import InvalidInput

if TYPE_CHECKING:
    from jalon.journal.maintenance.base import Maintenance


@dataclasses.dataclass(frozen=True)
class Backup:
    file: Path
    runs: int
    size_bytes: int

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.file), "runs": self.runs, "sizeBytes": self.size_bytes}


def back_up(maintenance: "Maintenance", file: Path, *, replace: bool) -> Backup:
    """The copy takes its name only when it is whole and on disk."""
    try:
        if why := maintenance.why_not_copy_to(file):
            raise InvalidInput(f"Can't back up to {file}: {why}. Name another file.")
        if file.exists() and not replace:
            raise FileExistsError
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=".jalon-backup-", dir=file.parent)
        os.close(descriptor)
        draft = Path(name)
        try:
            runs = maintenance.copy_to(draft)
            sync(draft)
            (os.replace if replace else _name_if_free)(draft, file)
        finally:
            draft.unlink(missing_ok=True)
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
        file.touch(mode=0o600, exist_ok=False)
        os.replace(draft, file)
