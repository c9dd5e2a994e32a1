"""Verifying an exported bundle, with no journal."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from jalon.journal.format.chain import chain_of
from jalon.journal.format.entries import RunCreated
from jalon.journal.lease import ChainedEntry
from jalon.journal.maintenance.chain_check import ChainEnd, Finding, StoredEntry
from jalon.journal.values.canonical import digest
from jalon.statemachine.audit.bundle_files import ENTRIES, REQUESTS, EntryLine, fact_files
from jalon.statemachine.audit.bundle_manifest import MANIFEST, Manifest, check_files, file_finding, read_manifest
from jalon.statemachine.audit.verify_entries import Verification, check_entries, locate_head, parse_head
from jalon.statemachine.core.errors import InvalidInput


def is_bundle(folder: Path) -> bool:
    """Either file will do, so that a bundle that has lost the other is found broken."""
    try:
        return (folder / ENTRIES).exists() or (folder / MANIFEST).exists()
    except OSError:
        return False


def verify_bundle(folder: Path, *, head: str | None, allow_plain: bool) -> Verification:
    kept = parse_head(head)
    if not is_bundle(folder):
        raise InvalidInput(f"{folder} is not a bundle: it has no {MANIFEST}. Name a folder made by `jalon export`.")
    outcome = Verification(f"Bundle {folder}", runs=1)
    try:
        finding = _check(folder, kept, outcome, allow_plain=allow_plain)
    except OSError as error:
        raise InvalidInput(f"Can't read {error.filename}: {error.strerror}. Check its permissions.") from None
    outcome.findings += [finding] if finding else []
    return outcome


def _check(folder: Path, kept: bytes | None, outcome: Verification, *, allow_plain: bool) -> Finding | None:
    manifest = read_manifest(folder)
    if isinstance(manifest, Finding):
        return manifest
    outcome.subject += f" of run {manifest.run}"
    of_files = check_files(folder, manifest)
    links = _check_entries(folder, manifest, allow_plain=allow_plain)
    if isinstance(links, Finding):
        # The digests need no key, so damage shows even to someone who lacks it.
        return of_files if of_files and links.kind == "key" else links
    if finding := of_files or _check_manifest(manifest, links) or _check_facts(manifest, links):
        return finding
    outcome.entries, outcome.head = len(links), manifest.head
    if kept and kept.hex() == manifest.seal:
        outcome.notes.append("The head given is the bundle's seal, which covers every file.")
    elif place := locate_head(kept, manifest.run, links):
        outcome.notes += [place, "A run's head covers its entries, requests and result; the seal covers every file."]
    elif kept:
        message = "The bundle doesn't contain the head given: it was rewritten, or the head is later or another run's."
        return Finding("head", message, manifest.run)
    return None


def _check_entries(folder: Path, manifest: Manifest, *, allow_plain: bool) -> list[ChainedEntry] | Finding:
    if not (folder / ENTRIES).is_file():
        return Finding("missing", f"The bundle's file {ENTRIES} is missing.", file=ENTRIES)
    try:
        end = ChainEnd(manifest.entries, bytes.fromhex(manifest.head), manifest.key_id)
    except ValueError:
        return file_finding(MANIFEST, "was edited: its head is no hash")
    stored = []
    for number, text in enumerate((folder / ENTRIES).read_bytes().splitlines(), 1):
        try:
            line = msgspec.json.decode(text, type=EntryLine)
            stored.append(StoredEntry(line.seq, line.body.encode(), bytes.fromhex(line.hash)))
        except (ValueError, RecursionError, msgspec.DecodeError):
            return file_finding(ENTRIES, f"was edited: line {number} can't be read")
    return check_entries(manifest.run, stored, end, allow_plain=allow_plain) or file_finding(ENTRIES, "was emptied")


def _check_manifest(manifest: Manifest, links: Sequence[ChainedEntry]) -> Finding | None:
    created = links[0].entry
    assert isinstance(created, RunCreated)
    if (manifest.entries, manifest.head, manifest.key_id) != (len(links), links[-1].hash.hex(), created.key_id):
        return file_finding(MANIFEST, f"doesn't describe the chain in {ENTRIES}: one of them was rewritten")
    if manifest.sealed(chain_of(manifest.run, created.key_id)) != manifest:
        return file_finding(MANIFEST, "was edited: it doesn't match its seal")
    return None


def _check_facts(manifest: Manifest, links: Sequence[ChainedEntry]) -> Finding | None:
    """A plain seal can be made again by anyone, so these files are tied to the chain as well."""
    expected = {name: digest(content) for name, content in fact_files(manifest.run, links).items()}
    for name in (*expected, *(name for name in manifest.files if name.startswith(f"{REQUESTS}/"))):
        if manifest.files.get(name) != expected.get(name):
            return file_finding(name, "is not what the entries give")
    return None
