"""Child processes, for work that must be stoppable or would hold the interpreter's lock."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

from einfold.server.worker import LENGTH_BYTES, frame

_Value = TypeVar("_Value")
_OnProgress = Callable[[Any], Awaitable[None]]
_TASKS_PER_WORKER = 100  # Then it is replaced, which gives back whatever its caches hold.


class WorkerDiedError(Exception):
    """The process ended in mid-task, most likely because the system ran out of memory."""


class _Worker:
    """One child process, and the server's end of its channel."""

    def __init__(
        self,
        process: subprocess.Popen[bytes],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self.process, self.reader, self.writer = process, reader, writer
        self.tasks = 0

    @classmethod
    async def start(cls) -> Self:
        """Start a new interpreter, since neither threads nor CUDA would survive a fork."""
        ours, theirs = socket.socketpair()
        environment = {k: v for k, v in os.environ.items() if k.upper() != "EINFOLD_TOKENS"}
        with theirs:
            streams = await asyncio.open_connection(sock=ours)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "einfold.server.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the server, which then stops its workers.
            )
        return cls(process, *streams)

    async def answer(self, on_progress: _OnProgress | None) -> tuple[str, Any]:
        while True:
            try:
                length = int.from_bytes(await self.reader.readexactly(LENGTH_BYTES))
                kind, value = pickle.loads(await self.reader.readexactly(length))
            except (asyncio.IncompleteReadError, ConnectionError):
                raise WorkerDiedError from None
            if kind != "progress":
                return kind, value
            if on_progress:
                await on_progress(value)

    def stop(self) -> None:
        self.process.kill()
        self.writer.close()
        asyncio.get_running_loop().run_in_executor(None, self.process.wait)


class Workers:
    """Processes that are started when needed and used again. Callers bound how many run."""

    def __init__(self) -> None:
        self._idle: list[_Worker] = []

    async def run(
        self,
        function: Callable[..., _Value],
        *arguments: Any,
        timeout: float | None = None,
        on_progress: _OnProgress | None = None,
        reuse: bool = True,
    ) -> _Value:
        """Call a module's function in a process, which cancelling or the timeout kills.

        With `on_progress`, the function gets one more argument, to send its reports to.
        """
        self._drop_dead()
        worker = self._idle.pop() if self._idle else await _Worker.start()
        is_idle = False
        try:
            if not worker.tasks:
                await worker.answer(None)  # Starting up does not count against the timeout.
            worker.tasks += 1
            worker.writer.writelines(frame((function, arguments, on_progress is not None)))
            async with asyncio.timeout(timeout):
                kind, value = await worker.answer(on_progress)
            is_idle = True
        finally:
            if is_idle and reuse and worker.tasks < _TASKS_PER_WORKER:
                self._idle.append(worker)
            else:
                worker.stop()
        if kind == "error":
            raise value
        result: _Value = value
        return result

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()

    def _drop_dead(self) -> None:
        for worker in [each for each in self._idle if each.reader.at_eof()]:
            self._idle.remove(worker)
            worker.stop()
