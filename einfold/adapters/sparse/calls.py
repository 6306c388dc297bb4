"""What `einsum` and a `Contraction` do when an operand is sparse."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from einfold.adapters.arrays import as_array
from einfold.adapters.sparse.fast_paths import CupyArrays, ScipyArrays, offer_fast_path
from einfold.adapters.templates import order_for, promoted_by, with_constants
from einfold.engine.arguments import template_of
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors
from einfold.engine.operands import (
    Kind,
    is_foreign,
    is_sparse,
    kind_of,
    leading_kind,
    require_plain,
)
from einfold.engine.sparse.arrays import TORCH, SparseArray, read_sparse, unshared, write_sparse
from einfold.engine.sparse.executable import contract_sparse
from einfold.engine.template import Template
from einfold.errors import ArgumentError, TraceError
from einfold.executor.devices import current, device_of, is_cupy
from einfold.executor.sparse.entries import Entries
from einfold.lazy import loading
from einfold.planner.semiring import SEMIRINGS, Semiring

if TYPE_CHECKING:
    from einfold.program.sparse import SparseCall


def contract(template: Template, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
    kind = leading_kind([out, *(x.data if type(x) is SparseArray else x for x in operands)])
    if kind is Kind.TRACED:
        return _contract_traced(template, operands, out, factors)
    given = template  # A call tries the fast paths of no other.
    template, operands = as_einsum(template, operands)
    if kind is Kind.DASK and out is None:
        return _contract_lazily(template, operands, factors)
    if kind is Kind.JAX and out is None:
        raise ArgumentError("a JAX array cannot go with a sparse operand; give it as a NumPy array")
    semiring = SEMIRINGS[template.options.semiring]
    arrays = read_operands(operands, semiring)
    result = contract_arrays(template, arrays, out, factors)
    is_dense = type(result) is np.ndarray or is_cupy(result)
    if template is given and out is None and not factors and is_dense:
        with current(device_of(result)):
            library = CupyArrays() if is_cupy(result) else ScipyArrays()
            offer_fast_path(template, operands, bare(arrays), library)
    return in_library(result, semiring) if isinstance(result, SparseArray) else result


def _contract_lazily(template: Template, operands: Sequence[Any], factors: Factors | None) -> Any:
    with loading():
        from einfold.adapters.dask import Dask

    arrays = read_operands(operands, SEMIRINGS[template.options.semiring], _unless_lazy)
    template = promoted_by(factors, template, arrays) if factors else template
    result = Dask().contract_sparse(template, arrays)
    return result * factors[0] if factors else result


def _unless_lazy(value: Any, owner: str) -> Any:
    return value if kind_of(value) is Kind.DASK else as_array(value, owner)


def _contract_traced(
    template: Template, operands: Sequence[Any], out: Any, factors: Factors | None
) -> Any:
    """A sparse result is a `SparseArray` whose values are traced."""
    if out is not None or template.options.is_watched:
        raise TraceError("einsum takes none of out, executor and progress with a traced value")
    function, inputs, pattern = as_function(template, operands, factors)
    (result,) = function(*inputs)
    return result if pattern is None else pattern.with_values(result)


def as_function(
    template: Template, operands: Sequence[Any], factors: Factors | None
) -> "SparseCall":
    """The call as a function that can be differentiated."""
    with loading():
        from einfold.program.sparse import sparse_call

    template, operands = as_einsum(template, operands)
    arrays = read_operands(operands, SEMIRINGS[template.options.semiring], _as_input, True)
    return sparse_call(template, arrays, factors)


def _as_input(value: Any, owner: str) -> Any:
    return value if is_foreign(value) else as_array(value, owner)


def contract_arrays(
    template: Template, arrays: Sequence[Any], out: Any, factors: Factors | None
) -> Any:
    """For what `read_operands` gives. A sparse result is a `SparseArray` on memory of its own."""
    if out is not None:
        if is_sparse(out):
            raise ArgumentError("out must be a dense array; leave it out to get a sparse result")
        require_plain(out, "out")
    result = contract_sparse(template, bare(arrays), out, factors)
    if type(result) is not Entries:
        return result
    sparse = [x for x in arrays if isinstance(x, SparseArray)]
    return replace(sparse[0], entries=unshared(result, [x.entries for x in sparse]))


def as_einsum(template: Template, operands: Sequence[Any]) -> tuple[Template, Sequence[Any]]:
    """What was compiled for dense operands or for shapes is ordered again."""
    if not isinstance(template, Compiled):
        return template, operands
    order_for(template, operands)
    plain = template_of(template.equation, template.dtype, template.options)
    return plain, with_constants(template, operands)


def read_operands(
    operands: Sequence[Any],
    semiring: Semiring,
    dense: Callable[[Any, str], Any] = as_array,
    is_tracked: bool = False,
) -> list[Any]:
    """Each sparse operand as a `SparseArray`, and the others as `dense` gives them. If it
    `is_tracked`, the values of a tensor stay a tensor, which autograd can follow."""
    read: dict[int, Any] = {}
    for at, operand in enumerate(operands):
        if id(operand) in read:
            continue
        if not is_sparse(operand):
            read[id(operand)] = dense(operand, f"operand {at}")
        elif kind_of(operand) is Kind.TORCH:
            reader = tensor_layouts().read_tracked if is_tracked else tensor_layouts().read_tensor
            read[id(operand)] = reader(operand, f"operand {at}")
        else:
            read[id(operand)] = read_sparse(operand, f"operand {at}", semiring)
    return [read[id(operand)] for operand in operands]


def bare(arrays: Sequence[Any]) -> list[Any]:
    return [x.entries if isinstance(x, SparseArray) else x for x in arrays]


def in_library(array: SparseArray, semiring: Semiring) -> Any:
    write = tensor_layouts().write_tensor if array.library == TORCH else write_sparse
    return write(array, semiring)


def tensor_layouts() -> Any:
    with loading():
        from einfold.adapters.torch import layouts

    return layouts
