"""PyTorch's sparse tensors as entries, and entries as such tensors."""

from math import prod
from typing import Any

import numpy as np
import torch

from einfold.adapters.torch.memory import as_torch_would, to_array, to_tensor
from einfold.adapters.torch.stored_values import values_of, with_values
from einfold.engine.sparse.arrays import FORMATS, TORCH, SparseArray
from einfold.executor.sparse.checks import entries_of, require_in_range
from einfold.executor.sparse.entries import (
    Entries,
    coalesced,
    concatenated,
    regrouped,
    sort_keys,
    spread,
)
from einfold.planner.semiring import SUM_PRODUCT, Semiring

_COMPRESSED = {torch.sparse_csr: 0, torch.sparse_bsr: 0, torch.sparse_csc: 1, torch.sparse_bsc: 1}


def read_tensor(tensor: Any, owner: str) -> SparseArray:
    """Each element of a block, or of a dense axis, is an entry, in the order of the values."""
    # Under `torch.func`, even the parts of a constant would come wrapped, and have no memory.
    with torch._C._DisableFuncTorch(), as_torch_would([tensor]):
        tensor, axis = tensor.detach(), _COMPRESSED.get(tensor.layout)
        if axis is None:
            values, indices = tensor._values(), to_array(tensor._indices())
            numbers = to_array(values.reshape(-1))
            shape = tensor.shape[: tensor.sparse_dim()]
            entries = entries_of(shape, _filler(numbers, len(values)), tuple(indices), None, owner)
        else:
            numbers = to_array(tensor.values().reshape(-1))
            entries = _compressed(tensor, numbers, axis, owner)
        if entries.shape != tensor.shape:
            entries = _with_blocks(entries, tensor, owner)
    name = "coo" if axis is None else FORMATS[axis]
    return SparseArray(entries._replace(values=numbers), TORCH, name)


def read_tracked(tensor: Any, owner: str) -> SparseArray:
    """`read_tensor`, but the values are a tensor, from which gradients reach the sparse one."""
    if not tensor.requires_grad:
        return read_tensor(tensor, owner)
    if tensor.layout is torch.sparse_coo and not tensor.is_coalesced():
        with as_torch_would([tensor]):  # PyTorch would add up wrong indices without a word.
            require_in_range(read_tensor(tensor, owner).entries, owner)
        tensor = tensor.coalesce()
    return read_tensor(tensor, owner).with_values(values_of(tensor).reshape(-1))


def _compressed(tensor: Any, numbers: Any, axis: int, owner: str) -> Entries:
    """One entry for each block, with the axes of the batch first. Its value means nothing."""
    held = (
        (tensor.row_indices(), tensor.ccol_indices())
        if axis
        else (tensor.crow_indices(), tensor.col_indices())
    )
    batch, count = held[0].shape[:-1], held[1 - axis].shape[-1]
    sides = tensor.shape[len(batch) : len(batch) + 2]
    shape = tuple(side // length for side, length in zip(sides, _block_of(tensor)))
    filler = _filler(numbers, count)
    matrices = [
        entries_of(shape, filler, indices, axis, owner)
        for indices in zip(*(to_array(x.reshape(prod(batch), x.shape[-1])) for x in held))
    ]
    if not batch:
        return matrices[0]
    for matrix in matrices:
        require_in_range(matrix, owner)
    none = Entries(shape, filler[:0], (np.empty_like(filler, np.int64, shape=(0,)),) * 2)
    every = concatenated([none, *(matrix.expanded() for matrix in matrices)])
    members = every.arrays.arange(len(every.values)) // max(count, 1)
    every = Entries((prod(batch), *shape), every.values, (members, *every.indices))
    return regrouped(every, (1, 1, 1), (*batch, *shape), (len(batch), 1, 1))


def _with_blocks(entries: Entries, tensor: Any, owner: str) -> Entries:
    """From an entry for each block to one for each of its elements."""
    require_in_range(entries, owner)
    rank, is_blocked = len(entries.shape), tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    inner = (*(_block_of(tensor) if is_blocked else ()), *tensor.shape[rank:])
    zeros = entries.arrays.zeros(len(entries.values), np.int64)
    indices = (*entries.expanded().indices, *[zeros] * len(inner))
    entries = Entries((*entries.shape, *[1] * len(inner)), entries.values, indices)
    entries = spread(entries, (*entries.shape[:rank], *inner))
    counts = [1] * tensor.ndim
    if is_blocked:
        axes = (*range(rank - 1), rank, rank - 1, *range(rank + 1, len(entries.shape)))
        entries, counts[rank - 2 : rank] = entries.on_axes(axes), [2, 2]
    return regrouped(entries, counts, tuple(tensor.shape), [1] * tensor.ndim)


def _filler(numbers: Any, count: int) -> Any:
    """So many values for entries of which only the indices matter."""
    return np.empty_like(numbers, shape=(count,))  # For a CuPy array it gives one.


def _block_of(tensor: Any) -> tuple[int, ...]:
    if tensor.layout not in (torch.sparse_bsr, torch.sparse_bsc):
        return 1, 1
    end = tensor.values().ndim - tensor.dense_dim()
    return tuple(tensor.values().shape[end - 2 : end])


def write_tensor(array: SparseArray, semiring: Semiring) -> Any:
    with as_torch_would([]) if array.entries.arrays is np else _on_device_of(array):
        entries = _in_order(array, semiring)
        return _tensor_of(entries, to_tensor(entries.values))


def write_tracked(pattern: SparseArray, values: Any) -> Any:
    """A tensor with the pattern's indices and format, from which gradients reach the values."""
    entries = _in_order(pattern, SUM_PRODUCT)
    if entries.values is not pattern.data:  # They were out of order, or had duplicates.
        given = pattern.entries.on_axes((1, 0)) if entries.compressed == 1 else pattern.entries
        places = entries.arrays.unique(sort_keys(given), return_inverse=True)[1]
        values = values.new_zeros(len(entries.values)).index_add(0, to_tensor(places), values)
    return with_values(_tensor_of(entries, values.detach()), values)


def _in_order(array: SparseArray, semiring: Semiring) -> Entries:
    """The entries as PyTorch wants them in the array's format: sorted, and each only once."""
    if len(array.shape) != 2 or array.format == "coo":
        return coalesced(array.entries, semiring).expanded()
    axis = FORMATS.index(array.format)
    entries = coalesced(array.entries.on_axes((axis, 1 - axis)), semiring)
    return entries.compressed_along(0).on_axes((axis, 1 - axis))


def _tensor_of(entries: Entries, values: Any) -> Any:
    """A sparse tensor with the indices of entries that are `_in_order`, and these values."""
    indices, axis = list(map(to_tensor, entries.indices)), entries.compressed
    if axis is None:
        stacked = torch.stack(indices).long()
        return torch.sparse_coo_tensor(
            stacked, values, entries.shape, check_invariants=False, is_coalesced=True
        )
    build = torch.sparse_csc_tensor if axis else torch.sparse_csr_tensor
    return build(indices[axis], indices[1 - axis], values, entries.shape, check_invariants=False)


def _on_device_of(array: SparseArray) -> Any:
    return as_torch_would([torch.empty(0, device=array.entries.values.device.id)])
