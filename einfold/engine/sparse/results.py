"""From what the last step of a sparse call gives to the call's result."""

from itertools import accumulate
from types import ModuleType
from typing import Any

import numpy as np

from einfold.engine.arguments import template_of
from einfold.engine.factors import Factors, as_array
from einfold.executor.backend import Array
from einfold.executor.sparse.entries import Entries, regrouped
from einfold.options import DEFAULTS, Options
from einfold.planner.bind import Network, counts_of
from einfold.planner.dtypes import require_cast, working_dtype
from einfold.planner.parse import Equation, Groups


def empty_sum(network: Network, is_sparse: bool, xp: ModuleType) -> Any:
    """What the steps would give for a network with a label of size 0."""
    shape, dtype = tuple(network.sizes[n] for n in network.kept), working_dtype(network.dtype)
    if not is_sparse:
        return xp.full(shape, network.semiring.zero, dtype)
    return Entries(shape, xp.empty(0, dtype), (xp.empty(0, np.int64),) * len(shape))


def dense_result(
    network: Network, options: Options, array: Array, out: Any, factors: Factors | None
) -> Any:
    labels = tuple(dict.fromkeys(network.output))
    array = array.reshape([network.sizes[label] for label in labels])
    order = "F" if options.order == "F" else "C"
    is_laid_out = array.flags[f"{order}_CONTIGUOUS"] or options.order == "any"
    is_whole = labels == network.output and network.merged_shape == array.shape
    if is_laid_out and is_whole and out is None and not factors:
        with np.errstate(all="ignore"):
            array = array.astype(network.dtype, copy=False)
        return array[()] if isinstance(array, np.ndarray) and not array.ndim else array
    if out is not None:
        require_cast(network.dtype, out.dtype, options.casting, "the result")
    groups = _groups_of(network)
    equation = Equation((labels,), network.output, ((), groups) if groups else ())
    own = DEFAULTS._replace(order=order, casting="unsafe", semiring=options.semiring)
    return template_of(equation, network.dtype, own).contract([array], out, factors)


def sparse_result(network: Network, entries: Entries, factors: Factors | None) -> Entries:
    values = entries.values
    with np.errstate(all="ignore"):
        values = values * as_array(factors, network.dtype)[0] if factors else values
        entries = entries._replace(values=values.astype(network.dtype, copy=False))
    labels = network.kept
    if missing := tuple(n for n in dict.fromkeys(network.output) if n not in labels):
        dtype = entries.indices[0].dtype if labels else np.int64
        indices = (*entries.indices, *[entries.arrays.zeros(len(values), dtype)] * len(missing))
        entries = entries._replace(shape=(*entries.shape, *[1] * len(missing)), indices=indices)
    entries = entries.on_axes([(*labels, *missing).index(n) for n in network.output])
    return merged(network, entries)


def merged(network: Network, entries: Entries) -> Entries:
    """The result with one axis for each group."""
    if not _groups_of(network):
        return entries
    counts = counts_of(network.equation, -1, len(network.output))
    return regrouped(entries, counts, network.merged_shape, [1] * len(counts))


def _groups_of(network: Network) -> Groups:
    """The output's groups, once its ellipsis has become labels."""
    counts = counts_of(network.equation, -1, len(network.output))
    ends = accumulate(counts)
    return tuple((end - count, end) for count, end in zip(counts, ends) if count != 1)
