"""A program on a GPU: its kernels, loaded when first needed, and how a call starts them."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any

import cupy

from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cuda.compiler import Compilation
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.fast_paths import (
    address_of,
    any_fast_path,
    out_fast_path,
    pair_fast_path,
)
from einfold.executor.cuda.graphs import Replay, Replays
from einfold.executor.cuda.launches import (
    ALIGNED,
    Enqueue,
    Variant,
    bind_address_writer,
    bind_program,
    program_sources,
)
from einfold.executor.cuda.source import Source, fits_32_bits
from einfold.lazy import lazy
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.loops import VECTOR_BYTES, count
from einfold.planner.cuda.program import Program
from einfold.planner.cuda.tiled import Tiled

# A kernel takes about 0.1 s of one core to compile, and the general one adds up 1e11 terms a
# second. So it stands in if that saves waiting for more than a few, until it has added up about
# as many terms as it could have while all cores compiled them.
_MOST_KERNELS_AWAITED = 4
_GENERAL_TERMS_PER_KERNEL = 2 * 10**9
_LAUNCH_BYTES = 16384  # Of host memory, with its source and its arguments.
_PER_THREAD_STREAM = 2  # One handle for a different stream in each thread.


class CudaRunner:
    """Safe for any number of threads and streams: each call, or stream, has its own workspace."""

    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._device = device
        self.nbytes = _LAUNCH_BYTES * len(program.launches)
        self._variants: dict[Variant, list[Enqueue]] = {}
        self._replays = Replays()
        self._has_run = False
        self._unaligned = ALIGNED
        self._general_calls_left = 0
        self._awaited: tuple[list[Source], Compilation] | None = None

    def run(self, operands: Sequence[Array], result: Array) -> None:
        addresses = [*map(address_of, operands), address_of(result)]
        # Slices start at all kinds of offsets, and should not each need kernels of their own.
        variant = self._unaligned.union(
            slot for slot, address in enumerate(addresses) if address % VECTOR_BYTES
        )
        if variant != self._unaligned:
            self._unaligned = variant
            self._replays.clear()
        is_first, self._has_run = not (self._has_run or self._variants), True
        with self._device.current():
            stream = cupy.cuda.get_current_stream()
            if not is_first:
                self._start(stream, addresses, variant)
                return
            self._general_calls_left = self._affordable_general_calls(variant)
            first: Variant = "general" if self._general_calls_left else variant
            if self._program.graphed:  # There may be no second call to record for.
                self._new_replay(first).run(stream.ptr, addresses, recorded=False)
            else:
                self._enqueue(first, stream, addresses)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath:
        if is_out:
            return out_fast_path(operands, constants, result, self._start, self._device)
        # Before any run this is `compile`, whose caller expects to wait for the compiler now.
        if not self._has_run or len(self._program.launches) == 1:
            with self._device.current():
                self._launches(ALIGNED)
        program = self._program
        is_one_kernel = len(program.launches) == 1 and not program.workspace_bytes
        if is_one_kernel and len(operands) == 2 and not constants:
            return pair_fast_path(operands, result, self._launches(ALIGNED)[0], self._device)
        return any_fast_path(operands, constants, result, self._start, self._device)

    def _start(self, stream: Any, addresses: list[int], variant: Variant = ALIGNED) -> None:
        if self._general_calls_left and self._general_stands_in(variant, stream):
            variant = "general"
        self._enqueue(variant, stream, addresses)

    def _general_stands_in(self, variant: Variant, stream: Any) -> bool:
        """Whether the kernels, which a second call orders, are still not worth waiting for."""
        if stream.ptr and stream.is_capturing():  # Nothing can be loaded meanwhile.
            return True
        functions = self._device.functions
        if (awaited := self._awaited) is None:
            sources = self._sources(variant)
            awaited = self._awaited = sources, functions.start(sources)
        calls_left = self._general_calls_left = max(self._general_calls_left - 1, 0)
        if calls_left and not awaited[1].is_done():
            return True
        with self._device.current():
            functions.get(*awaited)
            self._launches(variant)
        self._general_calls_left, self._awaited = 0, None
        self._replays.clear()
        return False

    def _enqueue(self, variant: Variant, stream: Any, addresses: list[int]) -> None:
        program, handle = self._program, stream.ptr
        if not program.graphed:
            launches = self._variants.get(variant) or self._launches(variant)
            # CuPy's pool hands this memory out again only to later work on the same stream.
            workspace = self._device.allocate(program.workspace_bytes)
            addresses.append(workspace.ptr)
            for launch in launches:
                launch(handle, addresses)
        elif handle and stream.is_capturing():  # The caller's own graph takes the launches.
            self._new_replay(variant).run(handle, addresses, recorded=False)
        else:
            key = (variant, handle, get_ident() if handle == _PER_THREAD_STREAM else 0)
            replay, is_kept = self._replays.get(key), True
            if replay is None:
                replay = self._new_replay(variant)
                is_kept = self._device.graphs.keep(self._replays, key, replay)
            replay.run(handle, addresses, is_kept)

    def _launches(self, variant: Variant) -> list[Enqueue]:
        if variant not in self._variants:
            self._variants[variant] = bind_program(self._program, variant, self._device)
        return self._variants[variant]

    def _new_replay(self, variant: Variant) -> Replay:
        program = self._program
        launches, write_table = self._launches(variant), self._write_table
        memory = self._device.allocate(program.workspace_bytes + 8 * program.slots)
        return Replay(program, launches, write_table, memory)

    @lazy
    def _write_table(self) -> Any:
        return bind_address_writer(self._program.slots, self._device)

    def _sources(self, variant: Variant) -> list[Source]:
        return list(filter(None, program_sources(self._program, variant)))

    def _affordable_general_calls(self, variant: Variant) -> int:
        steps = [n.kernel for n in self._program.launches if isinstance(n.kernel, Direct | Tiled)]
        if len(steps) <= _MOST_KERNELS_AWAITED or not all(map(fits_32_bits, steps)):
            return 0
        missing = self._device.functions.count_uncompiled(self._sources(variant))
        terms = sum(count(step.loops) for step in steps)
        return missing * _GENERAL_TERMS_PER_KERNEL // terms * (missing > _MOST_KERNELS_AWAITED)
