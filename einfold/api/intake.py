"""Operands as a backend reads them: in place if it can, or else as a converted copy."""

from math import prod
from typing import NamedTuple

from einfold.executor.backend import Array, ArrayForm
from einfold.executor.views import viewer
from einfold.planner.bind import Labels, Network
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Tensor, dense_strides, label_strides, layout_of


class Intake(NamedTuple):
    """How one operand reaches the backend."""

    tensor: Tensor
    axes: Labels
    copied: Labels | None
    """The layout of the copy, if there is one. It holds only the elements that are read."""
    promoted: DType
    copied_bytes: int

    def apply(self, array: Array) -> Array:
        """The array whose address goes with `tensor`."""
        if self.copied is None:
            return array
        view = viewer(self.axes, self.copied)(array)
        if self.promoted != self.tensor.dtype:  # Rounded to half precision before it is widened.
            view = view.astype(self.promoted, copy=False)
        return view.astype(self.tensor.dtype, order="C")


def form_of(array: Array) -> ArrayForm:
    return ArrayForm(array.shape, array.strides, array.dtype)


def is_aligned(array: Array) -> bool:
    return bool(getattr(array.flags, "aligned", True))  # CuPy has no such flag.


def is_addressable(form: ArrayForm, dtype: DType) -> bool:
    """Whether a kernel for `dtype` can step through the array in whole elements."""
    return form.dtype == dtype and not any(stride % dtype.itemsize for stride in form.strides)


def plan_intake(
    network: Network, position: int, form: ArrayForm, aligned: bool, storage: DType
) -> Intake:
    """Decide how a backend that reads `storage` gets the operand at `position`."""
    axes = network.operands[position].axes
    strides = label_strides(axes, form.shape, form.strides)
    if aligned and storage == network.dtype and is_addressable(form, storage):
        strides = {label: stride // storage.itemsize for label, stride in strides.items()}
        return Intake(Tensor(position, strides, storage), axes, None, network.dtype, 0)
    layout = tuple(label for label in layout_of(strides) if strides[label])
    strides = dict.fromkeys(strides, 0) | dense_strides(layout, network.sizes)
    nbytes = prod([network.sizes[label] for label in layout]) * storage.itemsize
    return Intake(Tensor(position, strides, storage), axes, layout, network.dtype, nbytes)
