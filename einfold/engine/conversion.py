"""Operands as a backend reads them: in place if it can, or else as a converted copy."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.ordering import Ordered
from einfold.errors import OptionError
from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.executor.views import view_by_strides, viewer
from einfold.planner.bind import Network
from einfold.planner.dtypes import DType, is_rounded_first
from einfold.planner.lowering import Tensor, axes_of, dense_strides, label_strides
from einfold.planner.semiring import Semiring


class Input(NamedTuple):
    """How one operand reaches the backend."""

    tensor: Tensor
    select: Callable[[Array], Array] | None
    """Gives a view of what is to be copied, in the copy's order. None means in place."""
    promoted: DType
    copied_bytes: int
    conjugates: bool = False
    """Whether the copy is conjugated."""

    def apply(self, array: Array) -> Array:
        """The array whose address goes with `tensor`."""
        if self.select is None:
            return array
        view = self.select(array)
        if is_rounded_first(view.dtype, self.promoted, self.tensor.dtype):
            view = convert(view, self.promoted, copy=False)
        copy = convert(view, self.tensor.dtype, order="C")
        return np.conjugate(copy, out=copy) if self.conjugates else copy


def convert(array: Array, dtype: DType, **how: Any) -> Array:
    """`astype`, as silent about overflow as `numpy.einsum` is."""
    if array.dtype == dtype:  # Nothing can overflow, and silencing takes longer than making a view.
        return array.astype(dtype, **how)
    with np.errstate(all="ignore"):
        return array.astype(dtype, **how)


def is_addressable(form: ArrayForm, dtype: DType) -> bool:
    """Whether a kernel for `dtype` can step through the array in whole elements."""
    return form.dtype == dtype and not any(stride % dtype.itemsize for stride in form.strides)


def plan_input(
    network: Network,
    position: int,
    form: ArrayForm,
    aligned: bool,
    backend: Backend,
    may_convert: bool = False,
) -> Input:
    """Decide how a backend gets the operand at `position`. If it `may_convert`, the kernels read
    another dtype in place where they can."""
    axes, storage = network.operands[position].axes, backend.storage_dtype(network.dtype)
    in_bytes = label_strides(axes, form.shape, form.strides)
    strides = {label: stride // form.dtype.itemsize for label, stride in in_bytes.items()}
    conjugates = position in network.conjugated
    is_readable = form.dtype == storage == network.dtype or (
        may_convert and backend.converts(form.dtype, network.dtype)
    )
    is_whole = aligned and is_addressable(form, form.dtype)
    if is_readable and is_whole and (backend.scales_and_conjugates or not conjugates):
        return Input(Tensor(position, strides, form.dtype, conjugates), None, network.dtype, 0)

    count = prod([network.sizes[label] for label in axes_of(in_bytes)])
    span = 1 + sum(stride * (network.sizes[label] - 1) for label, stride in strides.items())
    runs_forward = is_addressable(form, form.dtype) and min(strides.values(), default=0) >= 0
    if backend.device is None and runs_forward and span < count:
        # Overlapping windows: convert the memory under them once, and keep the strides.
        select = partial(view_by_strides, strides={0: 1}, sizes=[span])
        return Input(
            Tensor(position, strides, storage),
            select,
            network.dtype,
            span * storage.itemsize,
            conjugates,
        )
    return plan_copy(network, position, form, storage)


def plan_copy(network: Network, position: int, form: ArrayForm, storage: DType) -> Input:
    """An operand as a copy without gaps. A label of stride 0 keeps it."""
    axes = network.operands[position].axes
    in_bytes = label_strides(axes, form.shape, form.strides)
    layout = axes_of(in_bytes)
    count = prod([network.sizes[label] for label in layout])
    strides = dict.fromkeys(in_bytes, 0) | dense_strides(layout, network.sizes)
    return Input(
        Tensor(position, strides, storage),
        viewer(axes, layout),
        network.dtype,
        count * storage.itemsize,
        position in network.conjugated,
    )


def require_domain(ordered: Ordered, arrays: Mapping[int, Array]) -> None:
    """Raise if an operand, given by its position, has a value that the semiring does not take."""
    network = ordered.network
    if not network.semiring.takes_no_negatives or network.is_empty or ordered.rearranges:
        return
    for position, array in arrays.items():
        require_no_negatives(array, position, network.semiring)


def require_no_negatives(array: Array, position: int, semiring: Semiring) -> None:
    stored = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    with np.errstate(all="ignore"):
        least = stored.min()  # It allocates nothing, but a NaN hides the other values from it.
        if not least >= 0 and (least < 0 or (stored < 0).any()):
            raise OptionError(
                f"semiring {semiring.name!r} takes no negative values, "
                f"but operand {position} has one"
            )
