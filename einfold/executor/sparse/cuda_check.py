"""Checking a sparse operand's indices on a GPU.

The host must wait for the answer, but the GPU need not wait for the host. The kernels that use the
indices can be queued behind the check at once, and do nothing if it has failed.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from einfold.errors import DeviceError
from einfold.executor.cuda.definitions import constant_definitions
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.fast_paths import address_of
from einfold.executor.cuda.libraries import call_driver, driver
from einfold.executor.cuda.source import Source
from einfold.executor.sparse.cuda_launches import THREADS, index_type, launch_of, packed
from einfold.executor.sparse.entries import Entries
from einfold.native.words import WORD
from einfold.planner.arithmetic import divide_up

_INDICES_PER_THREAD = 8


class Guard(NamedTuple):
    """A kernel returns at once if the word at the address `flag` holds the number of its check."""

    flag: int = 0
    check: int = 0


class _Flags:
    """Two words, in which a check that fails writes its number. One call has them at a time.

    They are never cleared, since an earlier call's kernels may have yet to read theirs."""

    def __init__(self, device: Device) -> None:
        self.checks, self.on_device = 0, device.upload(bytes(WORD))
        self.pinned = device.cupy.cuda.alloc_pinned_memory(WORD)
        self.on_host = ctypes.c_int64.from_address(self.pinned.ptr)
        self.on_host.value = 0
        self.event = call_driver("cuEventCreate", driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        device.context.destroy_with(self, "cuEventDestroy", self.event)


@cache
def _idle_flags(device: Device) -> list[_Flags]:
    return []


class RangeCheck:
    """It serves entries that are as many as `like`, and are compressed and indexed as they are."""

    def __init__(self, like: Entries, device: Device) -> None:
        most = max(map(len, like.indices)) + 1
        threads = divide_up(most, THREADS * _INDICES_PER_THREAD) * THREADS
        self._launch = launch_of(_source(len(like.shape), like.index_bytes), threads, device)
        axis = -1 if like.compressed is None else like.compressed
        self._sizes = packed([len(like.values), threads, axis, *like.shape])
        self._device, self._idle = device, _idle_flags(device)

    def passes(
        self, stream: int, indices: Sequence[int], then: Callable[[Guard], None] | None = None
    ) -> bool:
        """It waits for the stream as far as the check, but not for what `then` queues."""
        if call_driver("cuStreamIsCapturing", stream):
            raise DeviceError("a CUDA graph cannot hold a sparse call, which checks its indices")
        try:
            flags = self._idle.pop()
        except IndexError:
            flags = _Flags(self._device)
        flags.checks += 1
        guard = Guard(flags.on_device.ptr, flags.checks)
        self._launch(stream, packed([*guard, flags.pinned.ptr, *indices]) + self._sizes)
        call_driver("cuEventRecord", flags.event, stream)
        try:
            if then:
                then(guard)
        finally:
            call_driver("cuEventSynchronize", flags.event)
        if has_failed := flags.on_host.value == flags.checks:
            call_driver("cuStreamSynchronize", stream)  # Its kernels must read the flag as it is.
        self._idle.append(flags)
        return not has_failed


def are_in_range(entries: Entries, device: Device) -> bool:
    if not entries.shape:
        return True
    with device.current() as stream:
        indices = list(map(address_of, entries.indices))
        return RangeCheck(entries, device).passes(stream.ptr, indices)


@cache
def _source(axes: int, index_bytes: int) -> Source:
    constants = constant_definitions({"THREADS": THREADS, "AXES": axes})
    return Source("sparse_check.cu", f"{index_type(index_bytes)}\n{constants}")
