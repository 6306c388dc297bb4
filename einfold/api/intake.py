"""Operands as a backend reads them: in place if it can, or else as a converted copy."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.executor.views import view_by_strides, viewer
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import DType, is_rounded_first
from einfold.planner.lowering import Tensor, dense_strides, label_strides
from einfold.planner.slicing.split import axes_of

_MOST_CAST = 4096  # Elements. A shortcut may cast an operand and then decline another.


class Intake(NamedTuple):
    """How one operand reaches the backend."""

    tensor: Tensor
    select: Callable[[Array], Array] | None
    """Gives a view of what is to be copied, in the copy's order. None means in place."""
    promoted: DType
    copied_bytes: int

    def apply(self, array: Array) -> Array:
        """The array whose address goes with `tensor`."""
        if self.select is None:
            return array
        view = self.select(array)
        if is_rounded_first(view.dtype, self.promoted, self.tensor.dtype):
            view = convert(view, self.promoted, copy=False)
        return convert(view, self.tensor.dtype, order="C")


def convert(array: Array, dtype: DType, **how: Any) -> Array:
    """`astype`, as silent about overflow as `numpy.einsum` is."""
    if array.dtype == dtype:  # Nothing can overflow, and silencing takes longer than making a view.
        return array.astype(dtype, **how)
    with np.errstate(all="ignore"):
        return array.astype(dtype, **how)


def form_of(array: Array) -> ArrayForm:
    return ArrayForm(array.shape, array.strides, array.dtype)


def cast_form(form: ArrayForm, axes: Labels, intake: Intake) -> ArrayForm | None:
    """The form that `astype` gives a small operand, if that is the copy that `intake` makes."""
    dtype = intake.tensor.dtype
    is_silent = form.dtype != dtype and np.can_cast(form.dtype, dtype)
    if prod(form.shape) > _MOST_CAST or not is_silent:
        return None
    order = sorted(range(len(axes)), key=lambda axis: -abs(form.strides[axis]))
    dense = dense_strides(order, form.shape)
    strides = [dense[axis] for axis in range(len(axes))]
    if 1 in form.shape or label_strides(axes, form.shape, strides) != intake.tensor.strides:
        return None
    return ArrayForm(form.shape, tuple(n * dtype.itemsize for n in strides), dtype)


def is_aligned(array: Array) -> bool:
    return bool(getattr(array.flags, "aligned", True))  # CuPy has no such flag.


def is_addressable(form: ArrayForm, dtype: DType) -> bool:
    """Whether a kernel for `dtype` can step through the array in whole elements."""
    return form.dtype == dtype and not any(stride % dtype.itemsize for stride in form.strides)


def plan_intake(
    network: Network, position: int, form: ArrayForm, aligned: bool, backend: Backend
) -> Intake:
    """Decide how a backend gets the operand at `position`."""
    axes, storage = network.operands[position].axes, backend.storage_dtype(network.dtype)
    in_bytes = label_strides(axes, form.shape, form.strides)
    strides = {label: stride // form.dtype.itemsize for label, stride in in_bytes.items()}
    if aligned and storage == network.dtype and is_addressable(form, storage):
        return Intake(Tensor(position, strides, storage), None, network.dtype, 0)

    count = prod([network.sizes[label] for label in axes_of(in_bytes)])
    span = 1 + sum(stride * (network.sizes[label] - 1) for label, stride in strides.items())
    runs_forward = is_addressable(form, form.dtype) and min(strides.values(), default=0) >= 0
    if backend.device is None and runs_forward and span < count:
        # Overlapping windows: convert the memory under them once, and keep the strides.
        select = partial(view_by_strides, strides={0: 1}, sizes=[span])
        return Intake(
            Tensor(position, strides, storage), select, network.dtype, span * storage.itemsize
        )
    return plan_copy(network, position, form, storage)


def plan_copy(network: Network, position: int, form: ArrayForm, storage: DType) -> Intake:
    """An operand as a copy without gaps. A label of stride 0 keeps it."""
    axes = network.operands[position].axes
    in_bytes = label_strides(axes, form.shape, form.strides)
    layout = axes_of(in_bytes)
    count = prod([network.sizes[label] for label in layout])
    strides = dict.fromkeys(in_bytes, 0) | dense_strides(layout, network.sizes)
    return Intake(
        Tensor(position, strides, storage),
        viewer(axes, layout),
        network.dtype,
        count * storage.itemsize,
    )
