"""What the bodies of executables share: their interface, and how they lay out a result."""

from collections.abc import Sequence
from enum import Enum
from math import prod

import numpy as np

from einfold.errors import OutOfMemoryError, ShapeError
from einfold.executor.backend import Array, ArrayForm, Backend, FastPath, dense_form
from einfold.executor.devices import Device
from einfold.executor.stored import StoredArray
from einfold.planner.bind import MOST_AXES, Network
from einfold.planner.dtypes import DType
from einfold.planner.lowering import Strides
from einfold.planner.plan import Plan
from einfold.planner.render import format_bytes


class Delivery(Enum):
    """How the result gets to the caller, which decides what counts as working memory."""

    NEW = "a new array"
    IN_PLACE = "the last step writes `out`"
    IN_PIECES = "no step can write `out`, but it can take each piece as that is finished"
    AT_THE_END = "`out` overlaps an operand or repeats elements, so it takes a finished result"
    FROM_HOST = "the operands and the result are on the host, and the backend is not"


class Body:
    """The arithmetic of an executable: whole, sliced, normalised, or none at all."""

    device: Device
    """Where `run` wants the operands."""
    writes_out = False
    """Whether `run` takes the caller's `out`."""
    nbytes = 0
    """About how much host memory it holds, once it is loaded."""

    def run(self, arrays: Sequence[Array], out: Array | None, factors: Array | None) -> Array:
        """The result as an array. `factors` are as in `Runner.run`, with a beta of 0 unless there
        is an `out`."""
        raise NotImplementedError

    def describe(self) -> Plan:
        raise NotImplementedError

    def load(self) -> None:
        """Get its kernels ready."""

    def fast_path(self, forms: Sequence[ArrayForm], result: ArrayForm | None) -> FastPath | None:
        """As `Executable.fast_path_for`."""
        return None


def new_form(network: Network, dtype: DType, order: str, chosen: Strides) -> ArrayForm:
    """The form of a new result. `chosen` are the lowering's strides, which count for `"any"`."""
    if order != "any":
        return dense_form(network.shape, dtype, order)
    strides = tuple(chosen.get(label, 1) * dtype.itemsize for label in network.output)
    return ArrayForm(network.shape, strides, dtype)


def require_room(backend: Backend, network: Network, working_bytes: int) -> None:
    """Refuse, before any work, a contraction that could never fit the device."""
    if len(network.output) > MOST_AXES:
        raise ShapeError(
            f"the result has {len(network.output)} axes; an array can have {MOST_AXES}"
        )
    result_bytes = prod(network.shape) * network.dtype.itemsize
    if result_bytes + working_bytes > backend.capacity:
        raise OutOfMemoryError(
            f"the result needs {format_bytes(result_bytes)} and the steps "
            f"{format_bytes(working_bytes)}, but the device has {format_bytes(backend.capacity)}"
        )


def clear(out: Array, network: Network, factors: Array | None) -> None:
    """Give `out` the value that it has where the sum has no terms."""
    plain = np.asarray(out) if isinstance(out, np.ndarray) else out  # Not a subclass.
    if factors is None or factors[1] == 0:
        plain.fill(network.semiring.zero or 0)
    elif isinstance(out, StoredArray):
        out.update(lambda piece, _: clear(piece, network, factors))
    elif factors[1] != 1:
        with np.errstate(all="ignore"):
            np.multiply(plain, factors[1], out=plain, casting="unsafe")


def zeros(backend: Backend, network: Network, dtype: DType, order: str) -> Array:
    """A result that is filled with the semiring's zero."""
    require_room(backend, network, 0)
    order, zero = "F" if order == "F" else "C", network.semiring.zero
    if zero:
        return backend.arrays.full(network.shape, zero, dtype, order)
    return backend.arrays.zeros(network.shape, dtype, order)
