"""A bundle's manifest: the digest of each of its files, under one seal."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from jalon.journal.format.chain import Chain
from jalon.journal.maintenance.chain_check import Finding

MANIFEST: Final = "manifest.json"
BUNDLE_FORMAT: Final = 1


class Manifest(Struct, frozen=True, rename="camel"):
    """Digests, and not a second rendering, so that neither a time zone nor a release's wording matters."""

    format: int
    run: str
    entries: int
    head: str
    key_id: str
    files: dict[str, str]
    seal: str = ""

    def encode(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=2).encode() + b"\n"

    def sealed(self, chain: Chain) -> "Manifest":
        unsealed = msgspec.structs.replace(self, seal="")
        return msgspec.structs.replace(self, seal=chain.seal("bundle", unsealed.encode()).hex())


def file_finding(name: str, what: str) -> Finding:
    return Finding("edited", f"The bundle's file {name} {what}.", file=name)


def _missing(name: str) -> Finding:
    return Finding("missing", f"The bundle's file {name} is missing.", file=name)


def read_manifest(folder: Path) -> Manifest | Finding:
    if not (folder / MANIFEST).is_file():
        return _missing(MANIFEST)
    data = (folder / MANIFEST).read_bytes()
    try:
        version = msgspec.json.decode(data, type=dict[str, object]).get("format")
        if version != BUNDLE_FORMAT:
            return file_finding(MANIFEST, f"has the format {version!r:.20}: it was edited, or needs a later Jalon")
        manifest = msgspec.json.decode(data, type=Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        return file_finding(MANIFEST, f"was edited: it can't be read ({error})")
    return manifest if manifest.encode() == data else file_finding(MANIFEST, "was edited")


def check_files(folder: Path, manifest: Manifest) -> Finding | None:
    """The folder has the files listed and no other. Only what is found in it is opened, never a listed path."""
    found = dict(_walk(folder, ""))
    for name, expected in manifest.files.items():
        if name not in found:
            return _missing(name)
        if not found[name]:
            return file_finding(name, "was replaced by something that is not a file")
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                return file_finding(name, f"was edited: it doesn't match its digest in {MANIFEST}")
    if extra := sorted(found.keys() - manifest.files.keys() - {MANIFEST}):
        return Finding("inserted", f"The file {extra[0]} is no part of the bundle.", file=extra[0])
    return None


def _walk(folder: Path, prefix: str) -> Iterator[tuple[str, bool]]:
    """Each name that is no folder, and whether it is a plain file. Links are not followed."""
    with os.scandir(folder) as items:
        for item in items:
            if item.is_dir(follow_symlinks=False):
                yield from _walk(Path(item.path), f"{prefix}{item.name}/")
            else:
                yield prefix + item.name, item.is_file(follow_symlinks=False)
