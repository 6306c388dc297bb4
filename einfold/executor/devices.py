"""Where arrays live, and moving them between the host and a GPU."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from einfold.errors import DeviceError
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.stored import StoredArray
from einfold.planner.lowering import dense_strides

Device = int | None
"""The number of a GPU, or None for the host."""


def is_cupy(value: Any) -> bool:
    """Whether this is a CuPy array, found out without importing CuPy."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def device_of(array: Array) -> Device:
    return None if isinstance(array, np.ndarray | StoredArray) else int(array.device.id)


def common_device(arrays: Sequence[Array]) -> Device:
    """The device of all the arrays, host scalars apart."""
    holders = {
        device_of(array): position
        for position, array in enumerate(arrays)
        if array.ndim or not isinstance(array, np.ndarray)
    }
    if len(holders) > 1:
        places = (f"operand {at} is on {name_of(device)}" for device, at in holders.items())
        raise DeviceError(f"the operands must be on one device, but {' and '.join(places)}")
    return next(iter(holders), None)


def name_of(device: Device) -> str:
    return "the host" if device is None else f"GPU {device}"


def current(device: Device) -> AbstractContextManager[Any]:
    """A context in which CuPy allocates and computes on `device`, if that is a GPU."""
    return nullcontext() if device is None else sys.modules["cupy"].cuda.Device(device)


def move(array: Array, device: Device) -> Array:
    """The array on `device`, with its axes in the same order in memory."""
    home = device_of(array)
    if home == device:
        return array
    if home is not None and device is not None:
        raise DeviceError(
            f"an operand is on {name_of(home)}, "
            f"but the contraction was compiled for {name_of(device)}"
        )
    order = slowest_first(array.strides)
    dense = array.transpose(order)
    if device is None:
        dense = dense.get()
    else:
        with current(device):
            native = np.asarray(dense, dense.dtype.newbyteorder("="), "C")
            dense = sys.modules["cupy"].asarray(native)
    return dense.transpose([order.index(axis) for axis in range(array.ndim)])


def moved_form(form: ArrayForm) -> ArrayForm:
    """The form that an array has after `move` has taken it elsewhere."""
    dense = dense_strides(slowest_first(form.strides), form.shape)
    strides = tuple(dense[axis] * form.dtype.itemsize for axis in range(len(form.shape)))
    return ArrayForm(form.shape, strides, form.dtype.newbyteorder("="))


def slowest_first(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
