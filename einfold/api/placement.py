"""Where arrays live, which backend that implies, and moving them when the two differ."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from einfold.errors import DeviceError, ShapeError
from einfold.executor.backend import Array, Backend, get_backend
from einfold.planner.dtypes import DType, is_numpy_only

Device = int | None
"""The number of a GPU, or None for the host."""


def is_cupy(value: Any) -> bool:
    """Whether this is a CuPy array, found out without importing CuPy."""
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_tensor(value: Any) -> bool:
    """Whether this is a tensor of PyTorch, found out without importing that."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_arrays(operands: Sequence[Any]) -> list[Array]:
    """Each operand as a plain NumPy or CuPy array."""
    arrays = list(operands)
    for position, operand in enumerate(operands):
        if type(operand) is np.ndarray or is_cupy(operand):
            continue
        if is_tensor(operand):
            from einfold.api.pytorch.memory import to_array

            arrays[position] = to_array(operand)
        else:
            try:
                arrays[position] = np.asarray(operand)
            except ValueError as error:
                raise ShapeError(f"operand {position} is not an array: {error}") from None
    return arrays


def device_of(array: Array) -> Device:
    return None if isinstance(array, np.ndarray) else int(array.device.id)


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


def choose_backend(name: str, device: Device, *dtypes: DType) -> Backend:
    """The backend for operands on `device`, given their dtypes and the result's."""
    if any(map(is_numpy_only, dtypes)):
        return get_backend("numpy")
    if name == "auto":
        name = "cpu" if device is None else "cuda"
    if name != "cuda":
        return get_backend(name)
    from einfold.executor.cuda.backend import current_device

    return get_backend(name, current_device() if device is None else device)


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
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dense = array.transpose(order)
    if device is None:
        dense = dense.get()
    else:
        with current(device):
            native = np.asarray(dense, dense.dtype.newbyteorder("="), "C")
            dense = sys.modules["cupy"].asarray(native)
    return dense.transpose([order.index(axis) for axis in range(array.ndim)])
