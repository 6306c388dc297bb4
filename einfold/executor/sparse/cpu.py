"""Sparse steps on the CPU: which kernel runs one, and how the workers share it."""

from collections.abc import Sequence
from math import prod

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.cpu.records import HEADER_BYTES, bytes_of
from einfold.executor.host import cache_bytes
from einfold.executor.sparse.addresses import AddressedGather
from einfold.executor.sparse.entries import Entries
from einfold.executor.sparse.jobs import SharedKernel, family_names, workers_and_tasks
from einfold.executor.sparse.records import (
    DOT,
    ROWS,
    SCATTER,
    STRIDED_TILE,
    Sampling,
    Sweep,
    Variant,
)
from einfold.native.store import ObjectFile
from einfold.native.words import WORD
from einfold.planner.arithmetic import divide_up
from einfold.planner.dtypes import DType
from einfold.planner.semiring import Semiring
from einfold.planner.sparse.loops import Gather

_ENTRY_CYCLES = 4  # Beside one for each column.
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 256, 4096
# A chunk's own result must be cleared and added up. It pays if each element gets so many terms.
_TERMS_PER_PARTIAL_SUM = 4
_LEAST_PART_ENTRIES, _MOST_PARTS = 2048, 256
_FEWEST_OWNED_COLUMNS = 8  # With fewer, skipping another worker's entry costs as much as adding it.


class CpuGather:
    """It serves entries that are as many as `like`, and are compressed and indexed as they are."""

    def __init__(
        self, gather: Gather, like: Entries, dtypes: Sequence[DType], semiring: Semiring
    ) -> None:
        """`dtypes` are the factors', and then the result's. Only float32 may differ from that."""
        self._semiring, count, dtype = semiring, len(like.values), dtypes[-1]
        variant = _variant_of(gather, like, dtypes, semiring)
        loops = [
            word
            for size, strides in (gather.columns, *gather.axes, *gather.outer)
            for word in (size, *(n * own.itemsize for n, own in zip(strides, dtypes)))
        ]
        positions = prod(loop.size for loop in gather.outer)
        visits = count + (0 if like.compressed is None else like.shape[like.compressed])
        share = workers_and_tasks(visits * positions * (gather.columns.size + _ENTRY_CYCLES))
        sweep = _sweep_of(gather, variant, count, dtype.itemsize, *share)
        self._sweep = sweep._replace(outer_end=HEADER_BYTES + bytes_of(Sweep) + len(loops) * WORD)
        units = sweep.chunks * sweep.blocks * positions // sweep.summed_positions
        code = ObjectFile("einfold.executor.sparse.gather_kernel", variant.names())
        self._kernel = SharedKernel(code, [*self._sweep, *loops], units, *share)

    def run(self, entries: Entries, factors: Sequence[Array], result: Array) -> bool:
        """Returns False if it stopped at an index that is out of range."""
        return self._run(_addresses(entries.values, *factors), _addresses(*entries.indices), result)

    def by_address(self, like: Entries) -> AddressedGather:
        return lambda _, inputs, indices, result: self._run(inputs, indices, result)

    def _run(self, inputs: Sequence[int], indices: Sequence[int], result: Array) -> bool:
        sweep, sums = self._sweep, result
        if sweep.part_bytes:
            sums = np.empty((sweep.chunks, result.size), result.dtype)
        if sweep.adds:
            sums.fill(self._semiring.zero)
        has_stopped = self._kernel.run([0, *inputs, sums.ctypes.data, *indices])
        if sweep.part_bytes:
            with np.errstate(all="ignore"):
                getattr(np, self._semiring.add).reduce(sums, 0, sums.dtype, result.reshape(-1))
        return not has_stopped


def sampled_product(
    wanted: Entries, left: Entries, right: Entries, terms: int, semiring: Semiring
) -> tuple[Array, Array]:
    """At each wanted entry, the product of two matrices, and whether it has a term. The rows of all
    three are compressed, and the whole product has so many `terms`."""
    (rows, columns), dtype = wanted.shape, wanted.values.dtype
    workers, tasks = workers_and_tasks((rows + terms) * _ENTRY_CYCLES)
    sums, has_term = (
        np.full(len(wanted.values), semiring.zero, dtype),
        np.zeros(len(wanted.values), np.int64),
    )
    matrices = wanted._replace(values=sums), left, right
    index = np.result_type(*(array for matrix in matrices for array in matrix.indices))
    arrays = [
        x for m in matrices for x in (m.values, *(n.astype(index, copy=False) for n in m.indices))
    ]
    marks = np.full((workers, columns), -1, np.int64)
    names = (*family_names(dtype, semiring), str(index.itemsize))
    code = ObjectFile("einfold.executor.sparse.sample_kernel", names)
    slots = [*_addresses(*arrays), *Sampling(has_term.ctypes.data, marks.ctypes.data, columns)]
    SharedKernel(code, [], rows, workers, tasks).run(slots)
    return sums, has_term != 0


def _addresses(*arrays: Array) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _variant_of(
    gather: Gather, like: Entries, dtypes: Sequence[DType], semiring: Semiring
) -> Variant:
    columns, dtype = gather.columns, dtypes[-1]
    is_moved = any(loop.strides[-1] for n, loop in enumerate(gather.axes) if n != like.compressed)
    has_rows = like.compressed is not None and not is_moved and not gather.is_sampled
    method = DOT if columns.is_summed else SCATTER
    method = ROWS if has_rows and (method == SCATTER or columns.size == 1) else method
    # Without masks, part of a vector of narrow integers takes a long time to compile.
    has_vectors = gather.is_contiguous and dtype.itemsize >= 4 and any(columns.strides)
    kind = "contiguous" if has_vectors else "strided"
    if columns.size == 1:
        kind = "unit" if all(set(loop.strides) <= {0, 1} for loop in gather.axes) else "none"
    return Variant(
        *family_names(dtype, semiring),
        method,
        kind,
        like.index_bytes,
        len(gather.axes),
        -1 if like.compressed is None else like.compressed,
        int(gather.is_sampled),
        sum((own != dtype) << at for at, own in enumerate(dtypes)),
        gather.moves,
    )


def _sweep_of(
    gather: Gather, variant: Variant, count: int, itemsize: int, workers: int, tasks: int
) -> Sweep:
    """Cut the work into enough units for so many tasks, where they can write apart."""
    columns, block = gather.columns, _block_columns(gather, variant, itemsize)
    blocks = divide_up(columns.size, block)
    summed = prod(loop.size for loop in gather.outer if loop.is_summed)
    others = blocks * prod(loop.size for loop in gather.outer) // summed
    sweep = Sweep(count, divide_up(tasks, others), blocks, block, summed, 0, True, 0, 0)
    by_row = variant.compressed >= 0 and not gather.axes[variant.compressed].is_summed
    if gather.is_sampled or by_row:
        is_once = summed == 1 and (gather.is_sampled or variant.method == ROWS)
        return sweep._replace(adds=not is_once)
    rows = [loop for loop in gather.axes if not loop.is_summed]
    elements = prod(x.size for x in (*rows, columns, *gather.outer) if not x.is_summed)
    # Partial results also keep a long sum accurate, so their number ignores the workers'.
    least = max(prod(loop.size for loop in rows) * _TERMS_PER_PARTIAL_SUM, _LEAST_PART_ENTRIES)
    is_narrow = columns.size < _FEWEST_OWNED_COLUMNS
    parts = min(count // least, _MOST_PARTS, max(count // elements, 2 * is_narrow))
    if parts > 1:
        return sweep._replace(chunks=parts, part_bytes=elements * itemsize)
    if others < workers and not is_narrow:
        reach = 1 + sum((loop.size - 1) * loop.strides[-1] for loop in rows)
        chunks = divide_up(workers, others)
        return sweep._replace(chunks=chunks, owned_bytes=divide_up(reach, chunks) * itemsize)
    return sweep._replace(chunks=1)


def _block_columns(gather: Gather, variant: Variant, itemsize: int) -> int:
    """Few enough that the rows which the entries pick stay in the cache, if that is possible."""
    if gather.columns.is_summed:
        return gather.columns.size
    if variant.columns == "strided":
        return STRIDED_TILE
    rows = sum(
        prod(loop.size for loop in gather.axes if loop.strides[at])
        for at, stride in enumerate(gather.columns.strides)
        if stride
    )
    fitting = cache_bytes() // 2 // rows // _LEAST_BLOCK_BYTES * _LEAST_BLOCK_BYTES
    return min(fitting or _MOST_BLOCK_BYTES, _MOST_BLOCK_BYTES) // itemsize
