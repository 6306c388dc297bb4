"""A launch list recorded as a CUDA graph, which the host starts with one call."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from time import monotonic
from typing import Any

from einfold.cache import MIB
from einfold.executor.cuda.context import Context
from einfold.executor.cuda.factors import NO_FACTORS
from einfold.executor.cuda.libraries import (
    call_driver,
    driver,
    driver_error,
    new_stream,
    relaxed_capture,
)
from einfold.planner.cuda.launch_list import LaunchList

MOST_HELD_BYTES = 32 * MIB
"""A larger workspace goes back to the allocator after each call."""

_CACHE_BYTES = 256 * MIB  # For all the graphs on one GPU, with their workspaces.
_GRAPH_BYTES, _NODE_BYTES = 2**18, 2**13  # What the driver takes for a graph, generously.


def replay_bytes(launch_list: LaunchList) -> int:
    """The size of a launch list's workspace with the table of addresses that a graph needs."""
    return launch_list.workspace_bytes + 8 * launch_list.slots * bool(launch_list.graphed)


class Replay:
    """A launch list on a workspace at one address. From its second run on, it is a graph.

    The graph's kernels find the operands and the result through a table, which is
    rewritten, in stream order, whenever a call brings other addresses.
    """

    def __init__(
        self,
        launch_list: LaunchList,
        launches: Sequence[Callable[[int, Sequence[int], bytes], None]],
        write_table: Callable[[int, int, Sequence[int]], None],
        context: Context,
        workspace: int,
        held: Any,
        held_bytes: int,
    ) -> None:
        """The `held` memory ends with the table. It starts with the workspace, if that is kept."""
        self.nbytes = _GRAPH_BYTES + _NODE_BYTES * launch_list.graphed + held_bytes
        self.last_run = monotonic()
        self._launch_list = launch_list
        self._launches = launches
        self._tail = launches[launch_list.graphed :]
        self._write_table = write_table
        self._context = context
        self._held = held
        self._table = held.ptr + held_bytes - 8 * launch_list.slots
        self._last_slots = [workspace, self._table]
        self._written: list[int] = []
        self._graph: Any = None
        self._lock = Lock()

    def run(self, stream: int, addresses: list[int], factors: bytes) -> None:
        """`addresses` are the operands' and the result's."""
        addresses += self._last_slots
        with self._lock:
            has_run = bool(self._written)
            if addresses != self._written:
                self._written = []
                self._write_table(stream, self._table, addresses[:-1])
                self._written = addresses
            if has_run and (
                status := driver().cuGraphLaunch(self._graph or self._record(), stream)[0]
            ):
                raise driver_error("cuGraphLaunch", status)
            for launch in self._tail if has_run else self._launches:
                launch(stream, addresses, factors)
        self.last_run = monotonic()

    def _record(self) -> Any:
        graphed = self._launch_list.launches[: self._launch_list.graphed]
        slots = [~(self._table + 8 * slot) for slot in range(self._launch_list.slots - 1)]
        slots += self._last_slots
        self._graph = record(
            self,
            self._context,
            [launch.after for launch in graphed],
            lambda at, stream: self._launches[at](stream, slots, NO_FACTORS),
        )
        return self._graph


def record(
    owner: object,
    context: Context,
    after: Sequence[Sequence[int]],
    enqueue: Callable[[int, int], None],
) -> Any:
    """An executable graph that lasts as long as its owner. `enqueue(number, stream)` queues a
    launch, which waits only for the earlier ones that `after` lists for it."""
    with context.outside_capture():
        stream = new_stream()
        try:
            call_driver("cuStreamBeginCapture", stream, relaxed_capture())
            _enqueue_with_dependencies(stream, after, enqueue)
        finally:
            status, template = driver().cuStreamEndCapture(stream)
            driver().cuStreamDestroy(stream)
        if status:
            raise driver_error("cuStreamEndCapture", status)
        try:
            graph = call_driver("cuGraphInstantiate", template, 0)
        finally:
            driver().cuGraphDestroy(template)
    context.destroy_with(owner, "cuGraphExecDestroy", graph)
    return graph


def _enqueue_with_dependencies(
    stream: Any, after: Sequence[Sequence[int]], enqueue: Callable[[int, int], None]
) -> None:
    ends: list[list[Any]] = []  # The last nodes of each launch. cuBLAS may add several.
    for at, awaits in enumerate(after):
        _continue_from(stream, [node for earlier in awaits for node in ends[earlier]])
        enqueue(at, int(stream))
        ends.append(call_driver("cuStreamGetCaptureInfo", stream)[3])
    awaited = {earlier for awaits in after for earlier in awaits}
    _continue_from(
        stream, [node for at, nodes in enumerate(ends) if at not in awaited for node in nodes]
    )


def _continue_from(stream: Any, nodes: list[Any]) -> None:
    """Make the next launch that is recorded depend on these nodes alone."""
    mode = driver().CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    edges = [None] * (driver().CUDA_VERSION >= 13000)  # CUDA 12 has no such argument.
    call_driver("cuStreamUpdateCaptureDependencies", stream, nodes, *edges, len(nodes), mode)


class Replays(dict[Hashable, Replay]):
    """One loaded launch list's replays. Unlike a plain dict, it can be referred to weakly."""


class ReplayCache:
    """It keeps the replays on one GPU within a budget of bytes.

    Loaded launch lists own their replays, so that dropping a contraction frees its workspaces.
    """

    def __init__(self) -> None:
        self._owners: weakref.WeakKeyDictionary[Replay, tuple[Any, Hashable]]
        self._owners = weakref.WeakKeyDictionary()
        self._lock = Lock()

    def keep(self, replays: Replays, key: Hashable, replay: Replay) -> None:
        """Put a replay among its owner's, at the expense of those that ran longest ago."""
        self._shrink(max(_CACHE_BYTES - replay.nbytes, 0))
        with self._lock:
            replays[key] = replay
            self._owners[replay] = (weakref.ref(replays), key)

    def clear(self) -> None:
        self._shrink(0)

    def _shrink(self, most_bytes: int) -> None:
        with self._lock:
            kept = sorted(self._owners, key=lambda replay: replay.last_run)
            total = sum(replay.nbytes for replay in kept)
            for replay in kept:
                if total <= most_bytes:
                    break
                total -= replay.nbytes
                owner, key = self._owners.pop(replay)
                (owner() or {}).pop(key, None)
