"""Threads for compiling and for choosing kernels. They exist only while there is work."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock, Thread, main_thread
from typing import Any


class Background:
    """A queue of jobs. Once the main thread has ended, those that have not begun are cancelled.

    The threads are not daemons, because NVRTC crashes if the process exits while it compiles.
    """

    def __init__(self, name: str, most_threads: int) -> None:
        self._name, self._most_threads = name, most_threads
        self._jobs: deque[tuple[Future[Any], Callable[[], object]]] = deque()
        self._threads = 0
        self._lock = Lock()

    def submit(self, job: Callable[[], object]) -> "Future[Any]":
        future: Future[Any] = Future()
        with self._lock:
            if self._threads < self._most_threads:
                try:
                    Thread(target=self._work, name=self._name, daemon=False).start()
                except RuntimeError:  # The interpreter is shutting down, or has no more threads.
                    future.cancel()
                    return future
                self._threads += 1
            self._jobs.append((future, job))
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                future, job = self._jobs.popleft()
            if not main_thread().is_alive():
                future.cancel()
                continue
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
