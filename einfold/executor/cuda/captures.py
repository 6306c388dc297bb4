"""What the callers' own CUDA graphs need of einfold, kept for exactly as long as they live."""

from collections.abc import Callable, Iterable
from ctypes import CDLL, byref, c_int, c_size_t, c_ulonglong, c_void_p
from threading import Lock
from typing import Any

from einfold.executor.cuda.libraries import call_driver

_SEMAPHORE_BYTES = 64  # No platform's `sem_t` is larger.
_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1


class Capture:
    """The kernels, constants and workspaces that one captured graph reads.

    The driver reports the end of the graph, and of every executable graph made from it, from a
    thread of its own. It posts a semaphore, because Python may be gone by then.
    """

    def __init__(self, graph: c_void_p) -> None:
        self._libc = libc = CDLL(None)
        self._kept: dict[int, object] = {}
        self._workspaces: dict[int, tuple[int, Any]] = {}
        libc.malloc.restype = c_void_p
        self._ended, watcher = c_void_p(libc.malloc(c_size_t(_SEMAPHORE_BYTES))), c_void_p()
        libc.sem_init(self._ended, 0, 0)
        call_driver(
            "cuUserObjectCreate", byref(watcher), self._ended, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
        )
        call_driver("cuGraphRetainUserObject", graph, watcher, 1, _MOVE_REFERENCE)

    def keep(self, things: Iterable[object]) -> None:
        self._kept.update({id(thing): thing for thing in things})

    def workspace(self, stream: int, nbytes: int, allocate: Callable[[int], Any]) -> Any:
        """Returns the workspace of a stream, whose calls run one after another and share it."""
        held_bytes, memory = self._workspaces.get(stream, (-1, None))
        if held_bytes < nbytes:
            memory = allocate(nbytes)
            self._workspaces[stream] = nbytes, memory
            self.keep([memory])
        return memory

    def close_if_ended(self) -> bool:
        if self._libc.sem_trywait(self._ended):
            return False
        self._libc.free(self._ended)
        return True


class Captures:
    """The captures on one GPU whose graphs may still run."""

    def __init__(self) -> None:
        self._by_number: dict[int, Capture] = {}
        self._lock = Lock()

    def of(self, stream: int) -> Capture:
        """The capture that a stream is in now."""
        status, number, graph = c_int(), c_ulonglong(), c_void_p()
        outputs = byref(status), byref(number), byref(graph), None, None
        call_driver("cuStreamGetCaptureInfo_v2", c_void_p(stream), *outputs)
        if number.value not in self._by_number:
            self.drop_ended()
        with self._lock:
            if number.value not in self._by_number:
                self._by_number[number.value] = Capture(graph)
            return self._by_number[number.value]

    def drop_ended(self) -> None:
        with self._lock:
            before = self._by_number  # Freed outside the lock.
            self._by_number = {n: each for n, each in before.items() if not each.close_if_ended()}
