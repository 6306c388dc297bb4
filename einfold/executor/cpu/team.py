"""Lending the kernels another library's OpenMP threads. `runtime.team` says why."""

import ctypes
from collections.abc import Callable
from threading import get_ident

from einfold.executor.cpu.loader import runtime

_PARALLEL, _THREAD_NUMBER, _CALLER, _SIZE = range(4)  # The fields of the runtime's record.


class Team:
    """A context in which the calling thread's contractions run on those threads. If a second thread
    enters it meanwhile, the first goes back to einfold's own workers."""

    def __init__(self, library: str, size: Callable[[], int]) -> None:
        """`library` is the path of a loaded library. If that has no OpenMP, this does nothing."""
        address = ctypes.CFUNCTYPE(ctypes.c_void_p)(runtime().address("team_record"))()
        self._record, self._size = (ctypes.c_uint64 * 4).from_address(address), size
        loaded = ctypes.CDLL(library)
        for field, name in ((_THREAD_NUMBER, "omp_get_thread_num"), (_PARALLEL, "GOMP_parallel")):
            self._record[field] = ctypes.cast(getattr(loaded, name, 0), ctypes.c_void_p).value or 0

    def __enter__(self) -> None:
        self._record[_SIZE], self._record[_CALLER] = self._size(), get_ident()

    def __exit__(self, *_: object) -> None:
        self._record[_CALLER] = 0
