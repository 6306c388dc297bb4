"""A program recorded as a CUDA graph, which the host starts with one call."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from threading import Lock
from time import monotonic
from typing import Any

import cupy

from einfold.executor.cuda.libraries import call_driver, driver, driver_error
from einfold.planner.cuda.program import Program

_GRAPHS_KEPT = 256
_CAPTURE_RELAXED = 2  # Other threads, and cuBLAS's first call, may allocate meanwhile.
_SET_DEPENDENCIES = 1


class Replay:
    """A program's graph and workspace, for use on one stream.

    The graph's kernels find the operands and the result through a table after the workspace,
    which is rewritten, in stream order, whenever a call brings other addresses.
    """

    def __init__(
        self,
        program: Program,
        launches: Sequence[Callable[[int, Sequence[int]], None]],
        write_table: Callable[[int, int, Sequence[int]], None],
        memory: Any,
    ) -> None:
        self.nbytes = program.workspace_bytes
        self.last_run = monotonic()
        self._program = program
        self._launches = launches
        self._tail = launches[program.graphed :]
        self._write_table = write_table
        self._memory = memory
        self._table = memory.ptr + program.workspace_bytes
        self._slots = [
            *(~(self._table + 8 * slot) for slot in range(program.slots - 1)),
            memory.ptr,
            self._table,
        ]
        self._written: list[int] = []
        self._graph: c_void_p | None = None
        self._lock = Lock()

    def run(self, stream: int, addresses: list[int], recorded: bool = True) -> None:
        """`addresses` are the operands' and the result's. Unless `recorded`, launch one by one."""
        addresses += self._slots[-2:]
        with self._lock:
            if addresses != self._written:
                self._written = []
                self._write_table(stream, self._table, addresses[:-1])
                self._written = addresses
            if recorded and (
                status := driver().cuGraphLaunch(self._graph or self._record(), c_void_p(stream))
            ):
                raise driver_error("cuGraphLaunch", status)
            for launch in self._tail if recorded else self._launches:
                launch(stream, addresses)
        self.last_run = monotonic()

    def _record(self) -> c_void_p:
        stream = cupy.cuda.Stream(non_blocking=True)
        handle, template, graph = c_void_p(stream.ptr), c_void_p(), c_void_p()
        call_driver("cuStreamBeginCapture_v2", handle, _CAPTURE_RELAXED)
        try:
            ends: list[list[int]] = []  # The last nodes of each launch. cuBLAS may add several.
            for launch, enqueue in zip(
                self._program.launches[: self._program.graphed], self._launches
            ):
                _continue_from(handle, [node for earlier in launch.after for node in ends[earlier]])
                enqueue(stream.ptr, self._slots)
                ends.append(_last_nodes(handle))
            awaited = {n for launch in self._program.launches[: len(ends)] for n in launch.after}
            _continue_from(
                handle, [n for at, nodes in enumerate(ends) if at not in awaited for n in nodes]
            )
        finally:
            status = driver().cuStreamEndCapture(handle, byref(template))
        if status:
            raise driver_error("cuStreamEndCapture", status)
        try:
            call_driver("cuGraphInstantiateWithFlags", byref(graph), template, c_size_t(0))
        finally:
            driver().cuGraphDestroy(template)
        weakref.finalize(self, driver().cuGraphExecDestroy, graph).atexit = False
        self._graph = graph
        return graph


def _continue_from(stream: c_void_p, nodes: Sequence[int]) -> None:
    """Make the next launch that is recorded depend on these nodes alone."""
    array = (c_void_p * len(nodes))(*nodes) if nodes else None
    call_driver(
        "cuStreamUpdateCaptureDependencies", stream, array, c_size_t(len(nodes)), _SET_DEPENDENCIES
    )


def _last_nodes(stream: c_void_p) -> list[int]:
    status, nodes, count = c_int(), POINTER(c_void_p)(), c_size_t()
    call_driver(
        "cuStreamGetCaptureInfo_v2", stream, byref(status), None, None, byref(nodes), byref(count)
    )
    return list(nodes[: count.value])


class Replays(dict[Hashable, Replay]):
    """One runner's replays, by stream. Unlike a plain dict, it can be referred to weakly."""


class Graphs:
    """Keeps the replays on one GPU within a number and a budget of memory.

    Runners own their replays, so that dropping a contraction frees its workspaces.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._owners: weakref.WeakKeyDictionary[Replay, tuple[Any, Hashable]]
        self._owners = weakref.WeakKeyDictionary()
        self._lock = Lock()

    def keep(self, replays: Replays, key: Hashable, replay: Replay) -> bool:
        """Put a replay among its owner's, unless it alone is over the budget. Its steps then
        dwarf the time that it takes to launch them."""
        if replay.nbytes > self._most_bytes:
            return False
        self.shrink(_GRAPHS_KEPT - 1, self._most_bytes - replay.nbytes)
        with self._lock:
            replays[key] = replay
            self._owners[replay] = (weakref.ref(replays), key)
        return True

    def shrink(self, most: int = 0, most_bytes: int = 0) -> bool:
        """Drop the replays that ran longest ago, and say whether there were any to drop."""
        with self._lock:
            kept = sorted(self._owners, key=lambda replay: -replay.last_run)
            count, total = len(kept), sum(replay.nbytes for replay in kept)
            while len(kept) > most or total > most_bytes:
                total -= kept[-1].nbytes
                owner, key = self._owners.pop(kept.pop())
                (owner() or {}).pop(key, None)
            return len(kept) < count
