"""`tensordot` and `transpose`: einsum for callers who count axes, as other libraries do."""

from typing import Any

import numpy as np

from einfold.adapters.dispatch import is_quantized
from einfold.adapters.registry import functions
from einfold.adapters.traceable import is_traced, record
from einfold.api.einsum import einsum
from einfold.engine.axes import letters, pair_axes, read_order
from einfold.engine.operands import as_plain, is_foreign, is_sparse, read_form


def tensordot(a: Any, b: Any, axes: Any = 2, **options: Any) -> Any:
    """Sum products over paired axes, as `numpy.tensordot` does. It takes `einsum`'s options."""
    if is_traced():
        return record("tensordot", a, b, axes, **options)
    if type(a) is np.ndarray and type(b) is np.ndarray:
        a_shape, b_shape = a.shape, b.shape
    else:
        a = a if is_foreign(a) or is_quantized(a) or is_sparse(a) else as_plain(a, "operand 0")
        b = b if is_foreign(b) or is_quantized(b) or is_sparse(b) else as_plain(b, "operand 1")
        # A Python number with units has no shape.
        a_shape, b_shape = getattr(a, "shape", ()), getattr(b, "shape", ())
    equation = pair_axes(len(a_shape), len(b_shape), axes).equation_for(a_shape, b_shape)
    result = einsum(equation, a, b, **options)
    return np.asarray(result) if isinstance(result, np.generic) else result


def transpose(a: Any, axes: Any = None) -> Any:
    """A view with its axes permuted, as `numpy.transpose` gives."""
    if is_traced():
        return record("transpose", a, axes)
    if type(a) is np.ndarray:
        try:
            return a.transpose(axes)
        except (TypeError, ValueError):
            pass  # What follows names the mistake.
    if not isinstance(a, np.ndarray) and (is_foreign(a) or is_sparse(a)):
        rank = len(read_form(a).shape)
        return einsum(f"{letters(range(rank))}->{letters(read_order(axes, rank))}", a)
    array = a if isinstance(a, np.ndarray) else as_plain(a, "the operand")  # A subclass stays one.
    return array.transpose(tuple(read_order(axes, array.ndim)))


functions.update(tensordot=tensordot, transpose=transpose)
