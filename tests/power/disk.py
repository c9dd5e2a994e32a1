"""A folder that stands for a disk: after a power cut it holds what was synced, and perhaps pieces of the rest."""

import ctypes
import shutil
import struct
import subprocess
from pathlib import Path

NEVER = 2**60
_SECTOR_BYTES = 512
_SWITCH = struct.Struct("q")


def build_shim(folder):
    library, source = folder / "shim.so", Path(__file__).with_name("shim.c")
    subprocess.run(["gcc", "-Wall", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


class Disk:
    """Processes started with `environment` have their fsyncs on `root` recorded. See shim.c."""

    def __init__(self, folder, shim):
        folder = folder.resolve()
        self.root, self.switch = folder / "disk", folder / "switch"
        self._synced, self._rebuilt = folder / "synced", folder / "rebuilt"
        self._shim = ctypes.CDLL(str(shim))
        self.root.mkdir()
        self.environment = {
            "LD_PRELOAD": str(shim),
            "POWER_DISK": str(self.root),
            "POWER_SYNCED": str(self._synced),
            "POWER_SWITCH": str(self.switch),
        }

    def power_on(self, moments=NEVER):
        """All that is there now is durable. Each fsync passes two moments, and after the last it kills its caller."""
        shutil.rmtree(self._synced, ignore_errors=True)
        self._synced.mkdir()
        for identity, path in self._present().items():
            if path.is_dir():
                lines = [f"{kind} {inner} {name}\n" for kind, inner, name in self._names_in(path)]
                (self._synced / identity).write_text("".join(lines))
            else:
                shutil.copyfile(path, self._synced / identity)
        self.switch.write_bytes(_SWITCH.pack(moments))

    @property
    def has_power(self):
        return _SWITCH.unpack(self.switch.read_bytes())[0] > 0

    def lose_unsynced(self, tearing=None):
        """Call it once no process is left. Given a Random as `tearing`, some unsynced sectors and names survive."""
        self._rebuild(self._identify(self.root), self._rebuilt, self._present() if tearing else {}, tearing)
        shutil.rmtree(self.root)
        self._rebuilt.rename(self.root)

    def _rebuild(self, identity, folder, unsynced, rng):
        folder.mkdir()
        names = [line.split(" ", 2) for line in self._synced_bytes(identity).decode().splitlines()]
        if identity in unsynced and rng.random() < 0.5:
            names = self._names_in(unsynced[identity])
        for kind, inner, name in names:
            if kind == "folder":
                self._rebuild(inner, folder / name, unsynced, rng)
            elif inner in unsynced:
                (folder / name).write_bytes(_tear(self._synced_bytes(inner), unsynced[inner].read_bytes(), rng))
            else:
                (folder / name).write_bytes(self._synced_bytes(inner))

    def _synced_bytes(self, identity):
        copy = self._synced / identity
        return copy.read_bytes() if copy.exists() else b""

    def _present(self):
        return {self._identify(path): path for path in (self.root, *self.root.rglob("*"))}

    def _names_in(self, folder):
        return [("folder" if path.is_dir() else "file", self._identify(path), path.name) for path in folder.iterdir()]

    def _identify(self, path):
        identity = ctypes.create_string_buffer(300)
        assert self._shim.identify(bytes(path), identity) == 0, path
        return identity.value.decode()


def _tear(synced, latest, rng):
    """With either length, and each sector from either version."""
    size = len(rng.choice([synced, latest]))
    torn, common = bytearray(synced[:size].ljust(size, b"\0")), min(size, len(latest))
    for start in range(0, common, _SECTOR_BYTES):
        if rng.random() < 0.7:
            end = min(start + _SECTOR_BYTES, common)
            torn[start:end] = latest[start:end]
    return torn
