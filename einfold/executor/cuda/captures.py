"""What the callers' own CUDA graphs need of einfold, kept for exactly as long as they live."""

from collections.abc import Callable, Iterable
from ctypes import CDLL, c_size_t, c_void_p, cast
from threading import Lock
from typing import Any

from einfold.executor.cuda.libraries import call_driver, driver

_SEMAPHORE_BYTES = 64  # No platform's `sem_t` is larger.


class Capture:
    """The kernels, constants and workspaces that one captured graph reads.

    The driver reports the end of the graph, and of every executable graph made from it, from a
    thread of its own. It posts a semaphore, because Python may be gone by then.
    """

    def __init__(self, graph: Any) -> None:
        self._libc = libc = CDLL(None)
        self._kept: dict[int, object] = {}
        self._workspaces: dict[int, tuple[int, Any]] = {}
        libc.malloc.restype = c_void_p
        self._ended = c_void_p(libc.malloc(c_size_t(_SEMAPHORE_BYTES)))
        libc.sem_init(self._ended, 0, 0)
        post = cast(libc.sem_post, c_void_p).value
        flags = driver().CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        watcher = call_driver("cuUserObjectCreate", self._ended.value, post, 1, flags)
        flags = driver().CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        call_driver("cuGraphRetainUserObject", graph, watcher, 1, flags)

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
        _, identifier, graph, *_ = call_driver("cuStreamGetCaptureInfo", stream)
        number = int(identifier)
        if number not in self._by_number:
            self.drop_ended()
        with self._lock:
            if number not in self._by_number:
                self._by_number[number] = Capture(graph)
            return self._by_number[number]

    def drop_ended(self) -> None:
        with self._lock:
            before = self._by_number  # Freed outside the lock.
            self._by_number = {n: each for n, each in before.items() if not each.close_if_ended()}
