"""The fast paths of a call. On a small contraction the host's time here is all the time there is.

Each path makes the result's array after the launch, while the GPU is already at work. Each leaves
a `DeviceError` to the general path, which gives a new thread its context or else raises it again.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import compress
from math import prod
from operator import attrgetter, call, contains, is_not, or_
from typing import Any
from weakref import ref

from einfold.errors import DeviceError
from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cuda.borrowed import ByAddress, LendingStream
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.factors import NO_FACTORS
from einfold.planner.cuda.loops import VECTOR_BYTES

_MANY_OPERANDS = 12  # From here on, checking them takes longer than the launch.

Start = Callable[[Any, list[int], Iterable[object], bytes], None]
"""It takes the stream, a list of the operands' and the result's addresses, the constants, and
the packed factors."""

address_of = attrgetter("data.ptr")
_shape_of = attrgetter("shape")
_form_of = attrgetter("shape", "strides", "dtype")


def pair_fast_path(
    operands: Sequence[ArrayForm], result: ArrayForm, start: Start, device: Device
) -> FastPath:
    """The path for two operands and no constants."""
    (left_shape, left_strides, left_dtype), (right_shape, right_strides, right_dtype) = operands
    shape, strides, dtype = result
    nbytes = prod(shape) * dtype.itemsize
    number, cupy, allocate = device.number, device.cupy, device.allocate
    ndarray = cupy.ndarray
    current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

    def contract(arrays: tuple[Any, ...], out: Any, factors: bytes = NO_FACTORS) -> Any:
        if len(arrays) != 2 or out is not None:
            return None
        left, right = arrays
        if not (
            type(left) is type(right) is ndarray
            and left.shape == left_shape
            and right.shape == right_shape
            and left.strides == left_strides
            and right.strides == right_strides
            and (left.dtype is left_dtype or left.dtype == left_dtype)
            and (right.dtype is right_dtype or right.dtype == right_dtype)
            and left.data.device_id == right.data.device_id == current_device() == number
        ):
            return None
        memory = allocate(nbytes)
        first, second = left.data.ptr, right.data.ptr
        if (first | second) % VECTOR_BYTES:
            return None
        try:
            start(current_stream(number), [first, second, memory.ptr], (), factors)
        except DeviceError:
            return None
        return ndarray(shape, dtype, memory, strides)

    return contract


def any_fast_path(
    operands: Sequence[ArrayForm],
    constants: Sequence[Array],
    result: ArrayForm,
    start: Start,
    device: Device,
) -> FastPath:
    """The path for any number of operands."""
    forms, fixed = list(map(tuple, operands)), list(map(address_of, constants))
    shape, strides, dtype = result
    nbytes = prod(shape) * dtype.itemsize
    number, cupy, allocate = device.number, device.cupy, device.allocate
    ndarray = cupy.ndarray
    current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
    is_long, shapes = len(forms) >= _MANY_OPERANDS, [form.shape for form in operands]
    address_if_fit = partial(_address_if_fit, ndarray, number)
    # The last call's operands, weakly, and their addresses. It is replaced whole, never changed.
    known: tuple[list[Callable[[], Any]], list[int]] = ([type(None)] * len(forms), [0] * len(forms))

    def addresses_if_fit(arrays: tuple[Any, ...]) -> list[int] | None:
        """An array's memory is fixed for life, so one that fitted before is safe to read again."""
        nonlocal known
        references, addresses = known
        changed = list(compress(range(len(arrays)), map(is_not, map(call, references), arrays)))
        if changed:
            references, addresses = references.copy(), addresses.copy()
            for at in changed:
                addresses[at] = address_if_fit(arrays[at], forms[at])
                if addresses[at] % VECTOR_BYTES:
                    return None
                references[at] = ref(arrays[at])
            known = references, addresses
        return addresses

    def contract(arrays: tuple[Any, ...], out: Any, factors: bytes = NO_FACTORS) -> Any:
        if len(arrays) != len(forms) or out is not None or current_device() != number:
            return None
        if is_long:
            addresses = addresses_if_fit(arrays) if set(map(type, arrays)) == {ndarray} else None
        else:
            addresses = list(map(address_if_fit, arrays, forms))
        if addresses is None or (not is_long and reduce(or_, addresses, 0) % VECTOR_BYTES):
            return None
        memory = allocate(nbytes)
        try:
            start(current_stream(number), [*addresses, *fixed, memory.ptr], constants, factors)
        except DeviceError:
            return None
        if is_long and list(map(_shape_of, arrays)) != shapes:  # Only these can be set in place.
            return None
        return ndarray(shape, dtype, memory, strides)

    return contract


def out_fast_path(
    operands: Sequence[ArrayForm],
    constants: Sequence[Array],
    out: ArrayForm,
    start: Start,
    device: Device,
) -> FastPath:
    """The path for calls that bring `out`. It declines if their memory may overlap."""
    forms, fixed = list(map(tuple, (*operands, out))), list(map(address_of, constants))
    number, cupy = device.number, device.cupy
    address_if_fit = partial(_address_if_fit, cupy.ndarray, number)
    current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream
    first, last = _byte_bounds(out)
    # For each operand, the distances from its address to that of `out` at which the two meet.
    clashes = [range(low - last, high - first + 1) for low, high in map(_byte_bounds, operands)]

    def contract(arrays: tuple[Any, ...], given: Any, factors: bytes = NO_FACTORS) -> Any:
        if len(arrays) != len(operands) or given is None or current_device() != number:
            return None
        *addresses, target = map(address_if_fit, (*arrays, given), forms)
        if reduce(or_, addresses, target) % VECTOR_BYTES:
            return None
        if any(map(contains, clashes, map(target.__sub__, addresses))):
            return None
        try:
            start(current_stream(number), [*addresses, *fixed, target], constants, factors)
        except DeviceError:
            return None
        return given

    return contract


def by_address(constants: Sequence[Array], result: ArrayForm, start: Start) -> ByAddress:
    """The path for callers who check the operands and allocate the result themselves. The other
    paths carry it as their attribute of this name."""
    fixed = list(map(address_of, constants))

    def start_with_constants(stream: LendingStream, addresses: list[int]) -> None:
        addresses[-1:-1] = fixed
        start(stream, addresses, constants, NO_FACTORS)

    return ByAddress(result, start_with_constants)


def _address_if_fit(ndarray: Any, device: int, array: Any, form: tuple[Any, ...]) -> int:
    """Returns an odd number if the array does not fit, which fails the check of alignment."""
    if type(array) is not ndarray or _form_of(array) != form:
        return 1
    data = array.data
    address: int = data.ptr if data.device_id == device else 1
    return address


def _byte_bounds(form: ArrayForm) -> tuple[int, int]:
    """An array's first and last byte, from its address."""
    spans = [(length - 1) * stride for length, stride in zip(form.shape, form.strides)]
    first, last = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
    return first, last + form.dtype.itemsize - 1
