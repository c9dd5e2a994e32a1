"""Exporting a run as a folder that verifies alone."""

import dataclasses
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jalon.common.files import PRIVATE, sync
from jalon.journal.errors import KeyNeeded
from jalon.journal.format.chain import chain_of
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.base import Maintenance
from jalon.journal.maintenance.chain_check import Finding
from jalon.journal.values.canonical import digest
from jalon.statemachine.audit.bundle_files import REQUESTS, Files, bundle_files
from jalon.statemachine.audit.bundle_manifest import BUNDLE_FORMAT, MANIFEST, Manifest, check_files, read_manifest
from jalon.statemachine.audit.verify import check_run
from jalon.statemachine.core.engine.lookup import require_run
from jalon.statemachine.core.errors import InvalidInput, Refused


@dataclasses.dataclass(frozen=True)
class Bundle:
    """`head` is the run's, and covers its entries. `seal` covers every file as well."""

    id: str
    folder: Path
    head: str
    seal: str
    files: list[str]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"folder": str(self.folder)}


def export(maintenance: Maintenance, run_id: str, folder: Path, now: int) -> Bundle:
    """Export a run as it stands. One that doesn't verify is refused, since a fresh seal would vouch for it."""
    # Not `reading`: an owner that exits just after the snapshot began would go into the report as a crash.
    row, (links, finding) = maintenance.store.at_one_instant(
        lambda _: (require_run(maintenance.store, run_id), check_run(maintenance, run_id, allow_plain=True))
    )
    if finding and finding.kind == "key":
        raise KeyNeeded(finding.message)
    if finding:
        raise Refused(f"{finding.message} Nothing was exported. `jalon logs --json` prints the entries, unchecked.")
    files = bundle_files(run_id, links, is_owned=row.is_owned, now=now)
    digests = {name: digest(content) for name, content in files.items()}
    manifest = Manifest(BUNDLE_FORMAT, run_id, row.seq, row.head.hex(), row.key_id, digests)
    manifest = manifest.sealed(chain_of(run_id, row.key_id))
    files[MANIFEST] = manifest.encode()
    try:
        _write(folder, files, _own_files(folder, links))
    except OSError as error:
        raise InvalidInput(f"Can't export to {folder}: {error.strerror}. Check the folder, or name another.") from None
    return Bundle(run_id, folder, manifest.head, manifest.seal, list(files))


def _own_files(folder: Path, links: Sequence[ChainedEntry]) -> list[str]:
    """What may be replaced there: an untouched export of this very chain, of which the new one says no less."""
    if not folder.exists() or not any(folder.iterdir()):
        return []
    earlier = read_manifest(folder)
    if (
        isinstance(earlier, Finding)
        or not any(link.hash.hex() == earlier.head for link in links)
        or check_files(folder, earlier)
    ):
        raise InvalidInput(
            f"{folder} holds something other than an untouched export of this run, and was left as it is. "
            "Name a new or empty folder."
        )
    return list(earlier.files)


def _write(folder: Path, files: Files, replaced: Sequence[str]) -> None:
    """All is on disk before anything takes its name, so that a full disk spoils no earlier export."""
    assert all((folder / name).resolve().is_relative_to(folder) for name in files)
    is_new = not folder.exists()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as drafts:
            paths = {folder / name: Path(drafts, str(number)) for number, name in enumerate(files)}
            for draft, content in zip(paths.values(), files.values(), strict=True):
                draft.touch(PRIVATE)
                draft.write_bytes(content)
                sync(draft)
            folders = {folder / REQUESTS, *(path.parent for path in paths)}
            for inner in sorted(folders):
                inner.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path, draft in paths.items():
                os.replace(draft, path)
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise
    for name in set(replaced) - files.keys():
        (folder / name).unlink()
    for changed in (*folders, folder.parent) if is_new else folders:
        sync(changed)
