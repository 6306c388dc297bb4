"""An einsum with sparse operands as a function of their indices, their values and the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.arguments import template_of
from einfold.engine.factors import Factors, dtype_for
from einfold.engine.sparse.arrays import SparseArray, unshared
from einfold.engine.sparse.executable import contract_sparse
from einfold.engine.sparse.preparation import split
from einfold.engine.sparse.results import merged
from einfold.engine.template import Template
from einfold.executor.sparse.checks import require_in_range
from einfold.executor.sparse.entries import Entries, coalesced, spread
from einfold.options import DEFAULTS, ByLabel
from einfold.planner.bind import Labels, Network, Shape, bind
from einfold.planner.dtypes import DType
from einfold.planner.parse import Equation
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.sparse.steps import is_result_sparse, require_plain_network
from einfold.program.functions import Function
from einfold.program.primitives.contracting import stored_options
from einfold.program.primitives.shapes import reshape
from einfold.program.primitives.sparse import Pattern, SparseEinsum
from einfold.program.promotion import astype
from einfold.program.tracer import Tracer, as_tracer, form_of


class SparseCall(NamedTuple):
    function: Function
    inputs: list[Any]
    pattern: SparseArray | None
    """If the result is sparse, its indices. The function then gives its values."""


def sparse_call(template: Template, arrays: Sequence[Any], factors: Factors | None) -> SparseCall:
    """The dense arrays, and the values of each `SparseArray`, may be any library's or traced."""
    given = [x.data if isinstance(x, SparseArray) else x for x in arrays]
    dtypes, options = [form_of(x).dtype for x in given], template.options
    shapes = [x.shape if isinstance(x, SparseArray) else form_of(x).shape for x in arrays]
    network = bind(template.equation, shapes, dtypes, template.dtype, options)
    require_plain_network(network)
    dtype, is_fixed = network.dtype, template.dtype is not None
    dtype = dtype_for(factors, dtype, is_fixed, options) if factors else dtype
    sizes, terms, patterns, sparse = list(network.sizes), [], [], {}

    def new_label(size: int) -> int:
        sizes.append(size)
        return len(sizes) - 1

    for at, (array, operand) in enumerate(zip(arrays, network.operands)):
        # An axis that broadcasts gets a label of its own, so that every label has one size.
        term = tuple(
            n if sizes[n] == m else new_label(m) for n, m in zip(operand.axes, operand.shape)
        )
        if isinstance(array, SparseArray):
            sparse[at] = split(network, at, _indices_of(array, f"operand {at}"))
            patterns.append(Pattern(new_label(len(given[at])), term, sparse[at].compressed))
            term = (patterns[-1].entry,)
        terms.append(term)
    lists, output, shape, result = list(sparse.values()), network.output, network.merged_shape, None
    if is_result_sparse(network, [0 if at in sparse else None for at in range(len(arrays))]):
        is_own = len(lists) == 1 and sorted(patterns[0].labels) == sorted({*output}) == sorted(
            output
        )
        if is_own and network.semiring == SUM_PRODUCT:
            found = lists[0].on_axes([patterns[0].labels.index(label) for label in output])
        else:
            lists.append(found := _support(network, sparse))
            patterns.append(Pattern(new_label(len(found.values)), output, found.compressed))
        output, shape = (patterns[-1].entry,), (len(found.values),)
        result = replace(arrays[min(sparse)], entries=unshared(merged(network, found), lists))
    named = dict(stored_options(options)).items()
    stored = ByLabel(each for each in named if isinstance(each[1], str | int | float))
    primitive = SparseEinsum(
        tuple(patterns), tuple(terms), output, tuple(sizes), options.semiring, stored
    )
    alpha = factors[0] if factors else 1
    function = Function(_applied, (primitive, dtype, network.conjugated, alpha, shape))
    return SparseCall(function, [*(n for x in lists for n in x.indices), *given], result)


def _applied(
    primitive: SparseEinsum,
    dtype: DType,
    conjugated: Labels,
    alpha: complex,
    shape: Shape,
    *inputs: Any,
) -> list[Tracer]:
    count, operands = primitive.ignored_tangents, []
    for at, (given, term) in enumerate(zip(inputs[count:], primitive.terms)):
        operand = reshape(astype(as_tracer(given), dtype), [primitive.sizes[n] for n in term])
        operands.append(operand.conj() if at in conjugated else operand)
    result = reshape(primitive(*inputs[:count], *operands), shape)
    return [result if alpha == 1 else result * alpha]


def _indices_of(array: SparseArray, owner: str) -> Entries:
    """The entries with the value True. The primitive checks the indices that it gets, but these may
    be computed with before that."""
    like = array.entries.indices[0] if array.shape else np.empty(0)  # It gives the device.
    entries = array.entries._replace(values=np.ones_like(like, bool, shape=(len(array.data),)))
    require_in_range(entries, owner)
    return entries


def _support(network: Network, sparse: dict[int, Entries]) -> Entries:
    """An entry for each element of the result that has a term."""
    labels = tuple(dict.fromkeys(network.output))
    equation = Equation(tuple(network.operands[at].axes for at in sparse), labels)
    found = contract_sparse(template_of(equation, None, DEFAULTS), list(sparse.values()))
    found = spread(coalesced(found), tuple(network.sizes[label] for label in labels))
    return found.on_axes([labels.index(label) for label in network.output])
