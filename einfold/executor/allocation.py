"""New arrays on a backend's device."""

from math import prod

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend
from einfold.lazy import loading
from einfold.planner.cpu.machine import BYTES_WORTH_RECYCLING


def allocate(backend: Backend, form: ArrayForm) -> Array:
    """An uninitialised array of a form that has no gaps."""
    if backend.device is not None:
        order = sorted(range(len(form.shape)), key=lambda axis: -form.strides[axis])
        array = backend.arrays.empty([form.shape[axis] for axis in order], form.dtype)
        return array.transpose([order.index(axis) for axis in range(len(order))])
    if backend.name == "cpu" and prod(form.shape) * form.dtype.itemsize >= BYTES_WORTH_RECYCLING:
        with loading():
            from einfold.executor.cpu.loader import runtime

        return runtime().recycled(form)
    return np.ndarray(form.shape, form.dtype, strides=form.strides)
