"""A `.mjs` decision provider. One Node process serves a run's requests, side by side."""

import asyncio
import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from jalon.providers.processes import NotStarted, supervised

_BRIDGE: Final = Path(__file__).with_name("node_bridge.mjs")
_LONGEST_LINE: Final = 64 * 2**20


class NodeFailed(Exception):
    pass


class NodeProvider:
    def __init__(self, file: Path, *, cwd: Path, env: Mapping[str, str]) -> None:
        self._file, self._cwd, self._env = file, cwd, env
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._starting = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._listening: asyncio.Task[None] | None = None

    async def decide(self, request: Mapping[str, Any]) -> Any:
        async with self._starting:
            if self._listening is None or self._listening.done():
                await self._start()
        assert self._process and self._process.stdin
        number = next(self._numbers)
        coming = self._asked[number] = asyncio.get_running_loop().create_future()
        self._process.stdin.write(json.dumps({"id": number, "request": request}).encode() + b"\n")
        try:
            answer = await coming
        finally:
            del self._asked[number]
        if "error" in answer:
            raise NodeFailed(answer["error"])
        return answer["reply"]

    async def _start(self) -> None:
        try:
            command = supervised(["node", str(_BRIDGE), str(self._file)], cwd=self._cwd, env=self._env, lock_path=None)
        except NotStarted as error:
            raise NodeFailed(f"A .mjs provider needs Node.js. {error}") from None
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            *command, cwd=self._cwd, env=self._env, stdin=pipe, stdout=pipe, limit=_LONGEST_LINE, start_new_session=True
        )
        self._listening = asyncio.create_task(self._listen(self._process))

    async def _listen(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        try:
            async for line in process.stdout:
                answer = json.loads(line)
                self._settle(answer["id"], answer)
            problem = f"Node exited with {await process.wait()} before it replied"
        except (ValueError, RecursionError, KeyError, TypeError):
            await _end(process)
            problem = "Node's output holds something other than a reply, or one that is too large"
        for number in self._asked:
            self._settle(number, {"error": problem})

    def _settle(self, number: int, answer: dict[str, Any]) -> None:
        if (coming := self._asked.get(number)) and not coming.done():
            coming.set_result(answer)

    async def aclose(self) -> None:
        if self._process and self._listening:
            await _end(self._process)
            await self._listening


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
    await process.wait()
