"""Python scripts as real processes, forked from one that has paid for the imports, which are most of a command's time.

Each has its own pid, streams, folder and environment, dies of real signals and ends through the interpreter's own exit.
All share one hash seed and find Jalon loaded, so a test of start-up needs `subprocess`.
"""

import atexit
import gc
import importlib
import io
import json
import os
import runpy
import selectors
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

# What commands import only once they need it.
LOADED = [
    "httpx2",
    "jalon.journal.postgres.database",
    "jalon.journal.sqlite.database",
    "jalon.journal.maintenance.sqlite",
    "jalon.specs.language.loading",
    "jalon.statemachine.agents.launch",
    "jalon.statemachine.strategies.launch",
    "jalon.statemachine.workers.worker",
    "jsonschema",
    "tenacity",
    "transitions",
    "yaml",
]


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(("PYTHON", "LANG", "LC_", "TZ"))}


class Forker:
    def __init__(self, *more_modules):
        self._more_modules = more_modules

    def __enter__(self):
        self._line, theirs = socket.socketpair()
        self._started_with = _read_at_start(os.environ)
        with theirs:
            self._process = subprocess.Popen([sys.executable, "-P", __file__, *self._more_modules], stdin=theirs)
        return self

    def __exit__(self, *_):
        self._line.close()
        self._process.wait()

    def can_start(self, env, options):
        """Whether a fork would be like a new interpreter given this environment and these options of `Popen`."""
        return _read_at_start(env) == self._started_with and options.keys() <= {"stdin", "stdout", "stderr"}

    def start(self, command, *, cwd, env, stdin, stdout, stderr):
        with ExitStack() as sent:
            ours, theirs = socket.socketpair()
            pipes = []

            def descriptor(stream, inherited):
                pipes.append(None)
                if stream == subprocess.PIPE:
                    reading, writing = os.pipe()
                    sent.callback(os.close, writing)
                    pipes[-1] = os.fdopen(reading)
                    return writing
                if stream == subprocess.DEVNULL:
                    return sent.enter_context(open(os.devnull, "r+")).fileno()
                return inherited if stream is None else stream if isinstance(stream, int) else stream.fileno()

            assert stdin != subprocess.PIPE
            streams = [descriptor(stream, number) for number, stream in enumerate((stdin, stdout, stderr))]
            socket.send_fds(self._line, [b"."], [sent.enter_context(theirs).fileno(), *streams])
        ours.sendall(json.dumps([command, os.fspath(cwd), env]).encode() + b"\n")
        return Forked(command, ours, *pipes[1:])


class Forked:
    """As much of `Popen` as the tests use. Its parent sends the pid over `line`, and in the end the exit code."""

    def __init__(self, args, line, stdout, stderr):
        self.args, self.stdout, self.stderr, self._line = args, stdout, stderr, line
        self.returncode = None
        self.pid = self._receive(None)

    def _receive(self, timeout):
        self._line.settimeout(timeout)
        number = self._line.recv(4)
        assert number, "the forking process has died"
        return int.from_bytes(number, signed=True)

    def wait(self, timeout=None):
        if self.returncode is None:
            self.returncode = self._receive(timeout)
            self._line.close()
        return self.returncode

    def poll(self):
        with suppress(BlockingIOError):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=90):
        deadline = time.monotonic() + timeout
        read = {pipe: bytearray() for pipe in (self.stdout, self.stderr) if pipe and not pipe.closed}
        with selectors.DefaultSelector() as selector:
            for pipe in read:
                selector.register(pipe, selectors.EVENT_READ)
            while selector.get_map():
                assert time.monotonic() < deadline, f"{self.args} still has its output open after {timeout} s"
                for key, _ in selector.select(1):
                    read[key.fileobj] += (data := os.read(key.fd, 65536))
                    if not data:
                        selector.unregister(key.fileobj).fileobj.close()
        self.wait(timeout)
        return tuple(read[pipe].decode() if pipe in read else None for pipe in (self.stdout, self.stderr))


def _serve():
    """Returns only in a script's process, with what that is to run."""
    orders = socket.socket(fileno=os.dup(0))
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if not os.fork():
            orders.close()
            return _watch(socket.socket(fileno=descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    sys.exit()


def _watch(line, streams):
    with line.makefile() as text:
        order = json.loads(text.readline())
    if pid := os.fork():
        try:
            for stream in streams:
                os.close(stream)
            line.sendall(pid.to_bytes(4))
            line.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
        finally:
            os._exit(0)
    line.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    return order


def _become(command, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        # The old ones remember what kind of file they were opened on.
        old = getattr(sys, name)
        file = os.fdopen(number, old.mode + "b", 0 if number and old.write_through else -1, closefd=False)
        by_line = name == "stderr" or file.isatty()
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, old.write_through)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.argv[:] = command
    sys.path.insert(0, os.path.dirname(script := os.path.abspath(command[0])))
    runpy.run_path(script, run_name="__main__")


def _load():
    bare, kept = set(sys.modules), {}
    # The first to be registered is the last to run.
    atexit.register(lambda: [sys.modules.pop(name, None) for name in kept])
    import typer

    from jalon.cli.app import build

    # Typer imports more when it first parses a line.
    typer.main.get_command(build()).make_context("jalon", ["workflows"])
    for name in [*LOADED, *sys.argv[1:]]:
        importlib.import_module(name)
    # Collecting these modules, or taking them apart at exit, would copy every page in every fork.
    # A frozen cycle is never freed, and the exit passes over what is not in `sys.modules`.
    kept.update((name, module) for name, module in sys.modules.items() if name not in bare)
    kept[""] = kept
    gc.freeze()


if __name__ == "__main__":
    _load()
    _become(*_serve())
