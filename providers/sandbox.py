"""Running a command under bubblewrap, where it can write only in the project."""

import fcntl
import functools
import glob
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jalon.specs.folders import CONFIG_FOLDER_NAMES
from jalon.specs.sandbox import Sandbox
from jalon.specs.text import InvalidFile

# /run and /tmp are new and empty, since a socket there would lead out of the sandbox.
_BASE = (
    *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp", "--tmpfs", "/run"),
    *("--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL", "--die-with-parent", "--setenv", "TMPDIR", "/tmp"),
)
_CONFIG_NAMES = (*CONFIG_FOLDER_NAMES, ".mcp.json")
# Git runs what these say, outside the sandbox.
_OF_GIT = ("config", "config.worktree", "hooks", "commondir")
# It tells a placeholder from a folder of the user's, and keeps `git clean` and `git stash` away from it.
_MARK = "# Jalon's sandbox made this folder for the time of a command. If none is running, it can be deleted.\n*\n"


class NoSandbox(InvalidFile):
    """The settings ask for a sandbox that this machine can't give."""


def require_bubblewrap() -> str:
    """Its path, once it is known to work here."""
    if (program := shutil.which("bwrap")) is None:
        raise NoSandbox(
            "The settings enable the sandbox, and bwrap is not installed. "
            "Install bubblewrap, which needs Linux, or turn the sandbox off."
        )
    return _tried(program)


@functools.cache
def _tried(program: str) -> str:
    tried = subprocess.run([program, *_BASE, "--unshare-net", "true"], capture_output=True, text=True, errors="replace")
    if tried.returncode:
        raise NoSandbox(
            f"The settings enable the sandbox, and bwrap doesn't work here: {tried.stderr.strip()[:300]}. "
            "Allow user namespaces, or turn the sandbox off."
        )
    return program


@dataclass(frozen=True)
class Confinement:
    """`protected` is never written, even inside `root`."""

    settings: Sandbox
    root: Path
    protected: Sequence[str]

    @contextmanager
    def around(self, argv: Sequence[str], cwd: Path) -> Iterator[list[str]]:
        """The command line that runs `argv` confined. It must have ended by the end of the block."""
        program, root = require_bubblewrap(), Path(os.path.realpath(self.root))
        with _placeholders(root):
            network = ["--ro-bind-try", *[os.path.realpath("/etc/resolv.conf")] * 2]
            options = [*_BASE, *(network if self.settings.has_network else ["--unshare-net"]), *self._mounts(root)]
            yield [program, *options, "--chdir", os.path.realpath(cwd), "--", *argv]

    def tidy(self) -> None:
        """Remove the placeholders that a killed process has left."""
        with _placeholders(Path(os.path.realpath(self.root))):
            pass

    def _mounts(self, root: Path) -> Iterator[str]:
        writable = [root, *self._find(self.settings.writable)]
        kept: list[str | Path] = [*self.protected, *(root / name for name in _CONFIG_NAMES)]
        for git in (root / ".git", *(it for it in writable if it.name == ".git")):
            # In a worktree it is a file, which names the real one.
            kept += [git] if git.is_file() else (it / name for it in _git_folders(git) for name in _OF_GIT)
        read_only = {Path(os.path.realpath(it)) for it in kept if os.path.exists(it)}
        read_only.update(self._find(self.settings.read_only))
        # A mount point can't be renamed. Any other folder could, and a protected file would go with it.
        above = {it for path in read_only for it in path.parents if any(map(it.is_relative_to, writable))}
        for path in sorted({*writable, *above} | read_only):
            yield from ("--ro-bind" if any(map(path.is_relative_to, read_only)) else "--bind", str(path), str(path))
        for path in self._find(self.settings.hidden):
            yield from ("--tmpfs", str(path)) if path.is_dir() else ("--ro-bind", os.devnull, str(path))

    def _find(self, patterns: Sequence[str]) -> list[Path]:
        written = (os.path.expanduser(pattern.removesuffix("/**")) for pattern in patterns)
        found = (glob.glob(it, root_dir=self.root, recursive=True, include_hidden=True) for it in written)
        return [Path(os.path.realpath(self.root / path)) for paths in found for path in paths]


def _git_folders(git: Path) -> Iterator[Path]:
    """With those of its submodules and worktrees."""
    yield git
    for kind in ("modules", "worktrees"):
        for folder, below, files in os.walk(git / kind):
            if "HEAD" in files:
                below.clear()
                yield from _git_folders(Path(folder))


@contextmanager
def _placeholders(root: Path) -> Iterator[None]:
    """Only what exists can be mounted read-only, so folders stand for the configuration that doesn't."""
    with ExitStack() as stack:
        stack.callback(os.close, folder := os.open(root, os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_SH)
        for name in _CONFIG_NAMES:
            with suppress(FileExistsError, PermissionError):
                (root / name).mkdir()
                (root / name / ".gitignore").write_text(_MARK)
        try:
            yield
        finally:
            # Removing one would unmount it for any other command, so that is left to the last.
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for name in _CONFIG_NAMES:
                    with suppress(OSError):
                        if (mark := root / name / ".gitignore").read_bytes() == _MARK.encode():
                            mark.unlink()
                            mark.parent.rmdir()
