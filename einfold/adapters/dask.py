"""Dask's arrays. The result is a lazy Dask array, whose blocks einfold contracts."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import count
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from einfold.adapters.arrays import as_array, as_arrays
from einfold.adapters.library import Library, run_plainly
from einfold.adapters.templates import network_for, order_for
from einfold.engine.arguments import template_of
from einfold.engine.ordering import Ordered
from einfold.engine.sparse.arrays import SparseArray
from einfold.engine.sparse.executable import contract_sparse
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.executor.backend import Array
from einfold.options import DEFAULTS, Options
from einfold.planner.bind import Network, bind
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.order.paths import path_from_tree
from einfold.planner.parse import Equation
from einfold.planner.sparse.steps import is_result_sparse, require_plain_network
from einfold.program.functions import Function


class Dask(Library):
    def contract(self, template: Template, operands: Sequence[Any]) -> Any:
        if template.options.is_watched:
            raise ArgumentError("executor and progress do not apply to a lazy result of Dask")
        ordered = order_for(template, operands)
        network = ordered.network
        options = template.options._replace(optimize=path_from_tree(ordered.tree), casting="safe")
        arrays = [_lazy(x).astype(network.dtype) for x in operands]
        if network.is_plain and not network.writes_diagonal and not network.is_empty:
            return _step_by_step(ordered, options, arrays)
        # Windows reach across blocks, so only labels that they leave alone stay in blocks.
        whole = {label for window in network.windows for label in (window.axis, *window.labels)}
        whole.update(at for at, name in enumerate(network.names) if name in options.sizes)
        once = {label for label in network.output if network.output.count(label) == 1}
        return _blockwise(network, options, arrays, once.difference(whole, network.spread))

    def contract_sparse(self, template: Template, operands: Sequence[Any]) -> Any:
        """Each task gets the sparse operands whole, so only the other labels stay in blocks."""
        network, options = network_for(template, operands), template.options
        counts = [len(x.data) if isinstance(x, SparseArray) else None for x in operands]
        require_plain_network(network)
        if is_result_sparse(network, counts) or network.equation.groups or options.is_watched:
            raise ArgumentError(
                "with a sparse operand, a lazy call must have a dense result, and can have no "
                "split axes, executor or progress; compute the Dask operands first"
            )
        sparse = [x for x, count in zip(network.operands, counts) if count is not None]
        whole = {label for x in sparse for label in x.axes}
        whole.update(label for label in network.output if network.output.count(label) > 1)
        whole.update(at for at, name in enumerate(network.names) if name in options.sizes)
        if not isinstance(options.optimize, str):  # A saved plan would not fit a block.
            path = path_from_tree(order_for(template, operands).tree)
            options = options._replace(optimize=path)
        arrays = [x if isinstance(x, SparseArray) else _lazy(x) for x in operands]
        return _blockwise(network, options, arrays, set(range(len(network.sizes))) - whole)

    def apply(self, name: str, function: Function, operands: Sequence[Any]) -> Any:
        """The function runs as one task, which gets its operands whole."""
        (form,) = function.compiled_for(operands).graph.results
        task = dask.delayed(partial(_run_whole, function))(*operands)
        return da.from_delayed(task, form.shape, form.dtype)

    def own(self, array: Any) -> Any:
        return _lazy(array).copy()

    def reshape(self, array: Any, shape: tuple[int, ...], order: str = "K") -> Any:
        """Dask reshapes an empty array only if it is one block."""
        return (_lazy(array).rechunk(-1) if 0 in shape else array).reshape(shape)

    def gather(self, array: Any, indices: Any, axis: int) -> Any:
        is_along_one_axis = indices.size == indices.shape[axis] > 0
        return da.take(array, indices.ravel(), axis) if is_along_one_axis else None


def _lazy(array: Any) -> Any:
    """An array that is in memory already is one block, until it meets another's blocks."""
    return array if isinstance(array, da.Array) else da.from_array(array, -1)


def _step_by_step(ordered: Ordered, options: Options, arrays: Sequence[Any]) -> Any:
    """One pair at a time, so that the tasks multiply with the blocks of a step's labels only."""
    network, dtype = ordered.network, working_dtype(ordered.network.dtype)
    options = options._replace(optimize="auto", sizes=DEFAULTS.sizes)
    tensors = {at: (x, network.operands[at].axes) for at, x in enumerate(arrays)}
    for step in ordered.pairings:
        inputs, terms = zip(*map(tensors.pop, step.inputs))
        kept = network.kept if step is ordered.pairings[-1] else step.kept
        shapes, dtypes = [x.shape for x in inputs], [dtype] * len(inputs)
        pair = bind(Equation(terms, kept), shapes, dtypes, None, options)
        own = options if step is ordered.pairings[-1] else options._replace(order="any")
        tensors[step.result] = _blockwise(pair, own, inputs, range(len(pair.sizes))), kept
    ((result, _),) = tensors.values()
    with_every_axis = tuple(None if length == 1 else slice(None) for length in network.shape)
    return result[with_every_axis].astype(network.dtype)


def _blockwise(
    network: Network, options: Options, arrays: Sequence[Any], blocked: Collection[int]
) -> Any:
    """A task for each combination of the blocks of the `blocked` labels. It gets the other axes
    whole. Each summed label in blocks becomes an axis of partial sums, which is then reduced."""
    spare = count(len(network.sizes))
    arguments, metas = list[Any](), []
    for array, operand in zip(arrays, network.operands):
        if isinstance(array, SparseArray):
            arguments += [dask.delayed(array, traverse=False), None]
            continue
        metas.append(array._meta)
        index = [
            label if label in blocked and length == network.sizes[label] else next(spare)
            for label, length in zip(operand.axes, operand.shape)
        ]
        # The axes of a diagonal need the same blocks, and Dask aligns only those of two arrays.
        chunks = [array.chunks[index.index(label)] if label in blocked else -1 for label in index]
        arguments += [array.rechunk(tuple(chunks)), index]
    output = [label if label in blocked else next(spare) for label in network.output]
    summed = [label for label in blocked if label not in output]
    dtype, rank = network.dtype, len(output) + len(summed)
    like = next((x for x in metas if not isinstance(x, np.ndarray | np.generic)), np.empty(0))
    partial_sums = da.blockwise(
        partial(_contract_blocks, network.equation, dtype, options, len(summed)),
        (*output, *summed),
        *arguments,
        token="einsum",
        new_axes={n: size for n, size in zip(output, network.shape) if n not in blocked},
        adjust_chunks=dict.fromkeys(summed, 1),
        concatenate=True,
        meta=meta_from_array(like, rank, dtype),
    )
    if not summed:
        return partial_sums
    add = partial(_add_up, Options(semiring=options.semiring))
    axes, meta = tuple(range(len(output), rank)), meta_from_array(like, len(output), dtype)
    return da.reduction(partial_sums, add, add, axes, dtype=dtype, meta=meta)


def _contract_blocks(
    equation: Equation, dtype: DType, options: Options, new_axes: int, *blocks: Any
) -> Array:
    """The result has `new_axes` more axes of length 1 at its end."""
    template = template_of(equation, dtype, options)
    if any(isinstance(block, SparseArray) for block in blocks):
        arrays = [
            x.entries if isinstance(x, SparseArray) else as_array(x, "a block") for x in blocks
        ]
        result = contract_sparse(template, arrays, is_dense=True)
    else:
        result = template.contract(as_arrays(blocks))
    if not hasattr(result, "ndim"):  # It is one Python object.
        result = np.array(result, dtype)
    return result[(..., *[None] * new_axes)]


def _add_up(options: Options, sums: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    labels = tuple(range(sums.ndim))
    equation = Equation((labels,), tuple(label for label in labels if label not in axis))
    return _contract_blocks(equation, sums.dtype, options, len(axis) * keepdims, sums)


def _run_whole(function: Function, *operands: Any) -> Array:
    return run_plainly(function, operands)[0]
