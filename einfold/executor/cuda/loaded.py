"""A launch list with its kernels loaded, and how a call starts them."""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from threading import get_ident
from typing import Any

from einfold.executor.cuda.borrowed import SharedWorkspace
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.graphs import MOST_HELD_BYTES, Replay, Replays, replay_bytes
from einfold.executor.cuda.launches import bind_address_writer, bind_launches
from einfold.lazy import lazy
from einfold.planner.cuda.launch_list import LaunchList
from einfold.planner.cuda.merging import Merged

_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.
_MOST_UNGRAPHED = 4  # With new addresses a graph takes two calls of the driver, so it saves little.


class LoadedLaunches:
    """Any number of threads and streams may share it. No two streams share a workspace."""

    def __init__(self, launch_list: LaunchList, unaligned: Container[int], device: Device) -> None:
        """The addresses in the `unaligned` slots may be off a vector's boundary."""
        self._launch_list, self._device = launch_list, device
        self._general_count = device.functions.general_count
        self._launches, self._is_provisional = bind_launches(launch_list, unaligned, device)
        self._replays = Replays()
        self._has_run = False
        is_alone = len(launch_list.launches) == 1 and not replay_bytes(launch_list)
        self._only_launch = self._launches[0] if is_alone else None
        kernels = [type(launch.kernel) for launch in launch_list.launches]
        self._reads_table = launch_list.graphed and Merged in kernels

    def is_outdated(self) -> bool:
        """Whether a kernel that it lacked may have been compiled since."""
        return self._is_provisional and self._general_count != self._device.functions.general_count

    def drop_graphs(self) -> None:
        self._replays.clear()

    def start(
        self, stream: Any, addresses: list[int], arrays: Iterable[object], factors: bytes
    ) -> None:
        """Queue a call. `addresses` are the operands' and the result's, and `arrays` are those
        among them that the caller may not know of, such as constants. The stream is CuPy's, or a
        `LendingStream`."""
        launch_list, handle = self._launch_list, stream.ptr
        lend = getattr(stream, "lend", None)
        if handle and stream.is_capturing():  # The caller's own graph takes the launches.
            capture = self._device.captures.of(handle)
            capture.keep((self, *arrays))
            nbytes, allocate = replay_bytes(launch_list), self._device.allocate
            workspace = lend(nbytes) if lend else capture.workspace(handle, nbytes, allocate)
        elif self._only_launch:
            addresses.append(0)
            self._only_launch(handle, addresses, factors)
            return
        elif launch_list.graphed > (_MOST_UNGRAPHED if lend else 0) and self._has_run:
            self._replay(handle, addresses, factors, lend, type(stream) is SharedWorkspace)
            return
        else:
            # The allocator hands this memory out again only to later work on the same stream.
            workspace = (lend or self._device.allocate)(replay_bytes(launch_list))
        self._has_run = True
        addresses.append(workspace.ptr)
        if self._reads_table:
            self._write_table(
                handle, table := workspace.ptr + launch_list.workspace_bytes, addresses
            )
            addresses.append(table)
        for launch in self._launches:
            launch(handle, addresses, factors)

    def _replay(
        self, stream: int, addresses: list[int], factors: bytes, lend: Any, is_shared: bool
    ) -> None:
        key: Hashable = (stream, get_ident() if stream == _PER_THREAD_STREAM else 0)
        if (replay := self._replays.get(key)) is None:
            launch_list, device = self._launch_list, self._device
            hold = device.allocate_unpooled if lend else device.allocate
            is_borrowed = (nbytes := replay_bytes(launch_list)) > MOST_HELD_BYTES or is_shared
            workspace = (lend if lend and is_borrowed else hold)(nbytes)
            if is_borrowed:
                # An allocator tends to give the same block again, so the graph is that block's.
                key, nbytes = (key, workspace.ptr), 8 * launch_list.slots
            if (replay := self._replays.get(key)) is None:
                held = hold(nbytes) if is_borrowed else workspace
                parts = launch_list, self._launches, self._write_table, device.context
                replay = Replay(*parts, workspace.ptr, held, nbytes)
                device.replays.keep(self._replays, key, replay)
        replay.run(stream, addresses, factors)

    @lazy
    def _write_table(self) -> Callable[[int, int, Sequence[int]], None]:
        return bind_address_writer(self._launch_list.slots, self._device)
