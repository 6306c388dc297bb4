"""A semiring's sums of NumPy and CuPy arrays."""

from types import ModuleType

import numpy as np

from einfold.executor.backend import Array
from einfold.executor.stored import StoredArray
from einfold.planner.dtypes import working_dtype
from einfold.planner.semiring import Semiring


def add_up(semiring: Semiring, array: Array, axis: int, arrays: ModuleType = np) -> Array:
    """The sum along an axis that is not empty."""
    if semiring.add == "add":
        return array.sum(axis, dtype=array.dtype)
    if semiring.add != "logaddexp":
        return array.max(axis) if semiring.add == "maximum" else array.min(axis)
    largest = array.max(axis, keepdims=True)
    shift = arrays.where(arrays.isfinite(largest), largest, 0)
    return arrays.log(arrays.exp(array - shift).sum(axis)) + shift.squeeze(axis)


def combine(target: Array, product: Array, factors: Array, spare: Array | None = None) -> None:
    """Make the target `alpha * product + beta * target`, rounded once to its dtype. It overwrites
    the product, and may overwrite `spare`, which is like it."""
    alpha, beta = factors
    if isinstance(target, StoredArray):
        whole = np.broadcast_to(product, target.shape)
        target.update(lambda piece, at: combine(piece, whole[at].copy(), factors), reads=beta != 0)
        return
    if alpha != 1:
        product *= alpha
    if beta == 0:
        target[...] = product
    elif np.can_cast(factors.dtype, target.dtype):
        if beta != 1:
            target *= beta
        target += product
    else:
        if spare is None or not np.can_cast(target.dtype, spare.dtype):
            spare = target.astype(np.result_type(working_dtype(target.dtype), factors.dtype))
        else:
            spare[...] = target
        if beta != 1:
            spare *= beta
        spare += product
        target[...] = spare
