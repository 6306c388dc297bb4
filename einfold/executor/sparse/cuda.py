"""A gather on a GPU. The kernels are the `sparse` templates in `executor/cuda/kernels`."""

from collections.abc import Sequence
from functools import partial
from math import gcd, prod
from typing import Any

from einfold.executor.backend import Array
from einfold.executor.cuda.definitions import arithmetic, constant_definitions, stored_type
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.fast_paths import address_of
from einfold.executor.cuda.libraries import call_driver
from einfold.executor.cuda.source import Source
from einfold.executor.sparse.addresses import AddressedGather, Memory
from einfold.executor.sparse.cuda_check import Guard, RangeCheck
from einfold.executor.sparse.cuda_launches import (
    THREADS,
    Launch,
    index_type,
    launch_of,
    packed,
)
from einfold.executor.sparse.entries import Entries, sort_keys
from einfold.native.words import WORD
from einfold.planner.arithmetic import divide_up, round_up
from einfold.planner.cuda.loops import VECTOR_BYTES, WARP
from einfold.planner.cuda.types import number_of
from einfold.planner.dtypes import DType
from einfold.planner.semiring import Semiring
from einfold.planner.sparse.loops import Gather, Loop

_RESIDENT_BLOCKS = 4  # That leaves a thread 64 registers.
_UNROLL = 4  # Entries that a thread waits for at once.
_CHUNK, _RUN = 128, 128  # sparse_rows.cu explains them.
_UNGUARDED = Guard()


class CudaGather:
    """It serves entries that are as many as `like`, and are compressed and indexed as they are."""

    def __init__(
        self, gather: Gather, like: Entries, dtype: DType, semiring: Semiring, device: Device
    ) -> None:
        self._device, self._is_sampled = device, gather.is_sampled
        self._kept = [axis for axis, loop in enumerate(gather.axes) if not loop.is_summed]
        self._has_rows = self._kept == [like.compressed]
        loops, listed = (gather.columns, *gather.outer), like._replace(compressed=None)
        self._dots = self._rows = None
        # Threads that share an entry read its columns together, as a thread by itself could not.
        if gather.is_sampled or (gather.columns.size > 1 and all(x.is_summed for x in loops)):
            self._dots = _Kernels(gather, listed, None, dtype, semiring, device)
            axes = tuple(Loop(size, strides[-1:]) for size, strides in gather.axes)
            gather = Gather(axes, Loop(1, (0,)), (), False)
        elif gather.columns.is_summed or not gather.is_contiguous:
            outer = tuple(sorted(loops, key=lambda loop: not loop.is_summed))
            none = Loop(1, (0,) * len(gather.moves))
            gather = gather._replace(columns=none, outer=tuple(x for x in outer if x.size > 1))
        if not self._is_sampled:
            rows, like = prod(like.shape[n] for n in self._kept), like if self._has_rows else listed
            self._rows = _Kernels(gather, like, rows, dtype, semiring, device)

    def run(self, entries: Entries, factors: Sequence[Array], result: Array) -> bool:
        """The indices must be in range, so it returns True."""
        with self._device.current() as stream:
            if not self._has_rows or self._is_sampled:
                entries = entries.expanded()
            if self._dots:
                values = result if self._is_sampled else entries.arrays.empty_like(entries.values)
                arrays = entries.values, *factors, values, *entries.expanded().indices
                self._dots.run(stream.ptr, [*map(address_of, arrays), 0])
                entries, factors = entries._replace(values=values), ()
            if self._rows:
                entries, pointers = self._by_row(entries)
                arrays = entries.values, *factors, result, *entries.indices, pointers
                scratch = self._device.allocate(self._rows.scratch_bytes)
                self._rows.run(stream.ptr, list(map(address_of, arrays)), scratch.ptr)
        return True

    def by_address(self, like: Entries) -> AddressedGather | None:
        """None unless one template does all the work, on the entries as they are."""
        if self._dots or not ((kernels := self._rows) and self._has_rows):
            return None
        check, context = RangeCheck(like, self._device), self._device.context.handle
        axis, scratch_length = self._kept[0], divide_up(kernels.scratch_bytes, like.values.itemsize)

        def run(memory: Memory, inputs: Sequence[int], indices: Sequence[int], result: Any) -> bool:
            call_driver("cuCtxSetCurrent", context)
            stream, scratch = memory.stream(), memory.empty((scratch_length,), result)
            addresses = [*inputs, memory.address(result), *indices, indices[axis]]
            gather = partial(kernels.run, stream, addresses, memory.address(scratch))
            return check.passes(stream, indices, gather)

        return run

    def _by_row(self, entries: Entries) -> tuple[Entries, Array]:
        """The entries in the order of the result's rows, and the pointers to those."""
        if self._has_rows:
            return entries, entries.indices[self._kept[0]]
        xp = entries.arrays
        keys = sort_keys(rows := entries.on_axes(self._kept))
        if self._kept and not (keys[1:] >= keys[:-1]).all():
            order = xp.argsort(keys, kind="stable")
            entries, keys = entries.take(order), keys[order]
        pointers = xp.searchsorted(keys, xp.arange(prod(rows.shape) + 1, dtype=keys.dtype))
        return entries, pointers.astype(f"i{entries.index_bytes}", copy=False)


class _Kernels:
    """The template for a result with so many `rows`, or without any that for a sampled one."""

    def __init__(
        self,
        gather: Gather,
        like: Entries,
        rows: int | None,
        dtype: DType,
        semiring: Semiring,
        device: Device,
    ) -> None:
        self._gather, self._rows, self._device = gather, rows, device
        self._dtype, self._semiring = dtype, semiring
        self._count, self._chunks = len(like.values), divide_up(len(like.values), _CHUNK)
        self._compressed, self._index_bytes = like.compressed, like.index_bytes
        self._launches: dict[int, list[tuple[Launch, bytes]]] = {}  # By the bytes of a vector.
        columns = gather.columns
        self._with_columns = [at for at, stride in enumerate(columns.strides) if stride]
        strides = [
            x.strides[at] for x in (*gather.axes, *gather.outer) for at in self._with_columns
        ]
        most = VECTOR_BYTES // max(dtype.itemsize, 4) if gather.is_contiguous else 1
        self._most_bytes = gcd(most, columns.size, *strides) * dtype.itemsize
        self._summed = prod(loop.size for loop in gather.outer if loop.is_summed)
        self._kept = prod(loop.size for loop in gather.outer) // self._summed
        self._sums_bytes = round_up(self._chunks * self._kept * columns.size * dtype.itemsize, WORD)
        self.scratch_bytes = self._sums_bytes + self._chunks * WORD

    def run(
        self, stream: int, addresses: Sequence[int], scratch: int = 0, guard: Guard = _UNGUARDED
    ) -> None:
        """The addresses are those of the values, the tensors, the indices, and the rows' pointers,
        if it has rows. It then needs `scratch_bytes` too."""
        nbytes = gcd(self._most_bytes, *[addresses[1 + at] for at in self._with_columns])
        if nbytes not in self._launches:
            self._launches[nbytes] = self._bind(nbytes // self._dtype.itemsize)
        head = packed([*addresses, scratch, scratch + self._sums_bytes, *guard])
        for launch, rest in self._launches[nbytes]:
            launch(stream, head + rest)

    def _bind(self, width: int) -> list[tuple[Launch, bytes]]:
        """Each stage's launch, and those of its arguments that are no addresses."""
        gather, chunks = self._gather, self._chunks
        vectors, spare = gather.columns.size // width, Loop(1, (0,) * len(gather.moves))
        if self._rows is None:  # Each thread gets at least two vectors.
            vectors, items = min(1 << max(vectors.bit_length() - 2, 0), WARP), [self._count]
        else:
            items = [chunks + self._rows, *[chunks] * 2 * (chunks > 2)]
        loops = (gather.columns, *gather.axes, spare, *gather.outer, spare)
        words = [word for size, strides in loops for word in (size, *strides)]
        launches = []
        for stage, threads in enumerate(each * vectors * self._kept for each in items if each):
            source = self._source(width, stage, max(threads, self._summed) >= 2**31)
            counts = self._rows or 0, chunks, vectors, threads, self._summed
            launches.append((launch_of(source, threads, self._device), packed([*counts, *words])))
        return launches

    def _source(self, width: int, stage: int, is_large: bool) -> Source:
        gather, value = self._gather, number_of(self._dtype)
        summed = sum(loop.is_summed for loop in gather.outer)
        constants = {
            "THREADS": THREADS,
            "RESIDENT_BLOCKS": _RESIDENT_BLOCKS,
            "UNROLL": max(_UNROLL // max(len(gather.moves) - 1, 1), 1),
            "CHUNK": _CHUNK,
            "RUN": _RUN,
            "STAGE": stage,
            "WIDTH": width,
            "FACTORS": len(gather.moves) - 1,
            "AXES": len(gather.axes),
            "COMPRESSED": -1 if self._compressed is None else self._compressed,
            "SUMMED_LOOPS": summed,
            "KEPT_LOOPS": len(gather.outer) - summed,
        }
        lines = [
            arithmetic(value, self._semiring),
            f"using Stored = {stored_type(value, value)};",
            index_type(self._index_bytes),
            f"using Count = unsigned {'long long' if is_large else 'int'};",
            f"#define MOVES {', '.join(f'{bits}ull' for bits in gather.moves)}",
            constant_definitions(constants),
        ]
        return Source(
            "sparse_dots.cu" if self._rows is None else "sparse_rows.cu", "\n".join(lines)
        )
