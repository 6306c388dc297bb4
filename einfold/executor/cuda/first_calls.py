"""The path of calls whose shapes have not recurred yet. It plans each afresh, and keeps nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import attrgetter
from time import perf_counter
from typing import Any

from einfold.cache import on_release
from einfold.errors import DeviceError, ShapeError
from einfold.executor.backend import ArrayForm, FastPath
from einfold.executor.cuda.borrowed import ByAddress, LendingStream
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.factors import NO_FACTORS
from einfold.executor.cuda.first_plan import (
    CUBLAS,
    FirstLaunch,
    FirstPlan,
    KernelKey,
    Target,
    first_plan,
)
from einfold.executor.cuda.functions import Function
from einfold.executor.cuda.launches import launcher, pack_addresses, pack_arguments
from einfold.executor.cuda.source import Source, family_of, general_source
from einfold.log import is_logged, log
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.loops import Loop
from einfold.planner.cuda.types import NUMBERS, Rounding, Types, number_of
from einfold.planner.dtypes import DType

# A call that recurs is quicker from an executable, which takes about this long per launch to build.
# So it gets one once it has taken as long here, on the host and the GPU: after 16 calls at most.
_BUILDING_MICROSECONDS, _HOST_MICROSECONDS = 800, 50
_MOST_CALLS_COUNTED = 2**15  # Each takes about 100 bytes.
_RESULTS_THAT_FIT = 8  # Of a larger result, the engine must see whether there is room for it.

_form_of = attrgetter("shape", "strides")
_Start = Callable[[int, Sequence[int]], None]


class FirstCalls:
    """The first calls on one GPU. Any number of threads may share it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._target = Target(device.gpu, device.capacity // _RESULTS_THAT_FIT)
        self._kernels: dict[KernelKey, tuple[Function, Source]] = {}
        self._spent: dict[int, float] = {}
        """By a hash of the call, its microseconds so far."""
        on_release(self._spent.clear)

    def path(self, pattern: bytes, requested: DType | None, precision: str) -> FastPath:
        return partial(self._contract, pattern, requested, Rounding.of(precision))

    def _contract(
        self,
        pattern: bytes,
        requested: DType | None,
        rounding: Rounding,
        arrays: Sequence[Any],
        out: Any,
    ) -> Any:
        """The result of CuPy arrays, or None if the call should get an executable."""
        device, cupy, dtype = self._device, self._device.cupy, arrays[0].dtype
        if out is not None:
            return None
        for array in arrays:
            is_here = type(array) is cupy.ndarray and array.data.device_id == device.number
            if not is_here or array.dtype != dtype:
                return None
        forms = tuple(map(_form_of, arrays))
        key = hash((pattern, forms, dtype, rounding))
        spent = self._spent.get(key, 0.0)
        if spent >= _BUILDING_MICROSECONDS or (requested is not None and requested != dtype):
            return None
        stream = cupy.cuda.get_current_stream(device.number)
        if cupy.cuda.runtime.getDevice() != device.number or (stream.ptr and stream.is_capturing()):
            return None
        if len(self._spent) >= _MOST_CALLS_COUNTED:
            self._spent.clear()

        if (plan := self._plan(pattern, forms, dtype, rounding)) is None:
            self._spent[key] = _BUILDING_MICROSECONDS
            return None
        shape, strides, workspace_bytes, microseconds, launches = plan
        self._spent[key] = spent + _HOST_MICROSECONDS + microseconds / len(launches)
        starts = [start for launch in launches if (start := self._bind(launch))]
        if len(starts) < len(launches):
            return None

        result = device.allocate(prod(shape) * dtype.itemsize)
        workspace = device.allocate(workspace_bytes) if workspace_bytes else result
        slots = [*[array.data.ptr for array in arrays], result.ptr, workspace.ptr]
        try:
            for start in starts:
                start(stream.ptr, slots)
        except DeviceError:  # The engine gives a new thread its context, or else raises it again.
            return None
        return cupy.ndarray(shape, dtype, result, strides)

    def by_address(
        self, pattern: bytes, precision: str, forms: Sequence[ArrayForm]
    ) -> ByAddress | None:
        """The same plan for a caller that keeps it. The operands have one dtype."""
        dtype, axes = forms[0].dtype, tuple(map(_form_of, forms))
        if (plan := self._plan(pattern, axes, dtype, Rounding.of(precision))) is None:
            return None
        shape, strides, workspace_bytes, microseconds, launches = plan
        starts = [start for launch in launches if (start := self._bind(launch))]
        if len(starts) < len(launches):
            return None

        def start_all(stream: LendingStream, addresses: list[int]) -> None:
            if workspace_bytes:
                workspace = stream.lend(workspace_bytes)
                addresses.append(workspace.ptr)
            for start in starts:
                start(stream.ptr, addresses)

        return ByAddress(ArrayForm(shape, strides, dtype), start_all, microseconds / len(launches))

    def _plan(
        self, pattern: bytes, forms: Sequence[Any], dtype: DType, rounding: Rounding
    ) -> FirstPlan | None:
        began = perf_counter()
        try:
            plan = first_plan(pattern, forms, number_of(dtype).code, rounding, self._target)
        except ShapeError:
            return None  # The engine will raise it, with the labels' own names.
        if plan is not None and is_logged():
            shapes = [form[0] for form in forms]
            log("planned", perf_counter() - began, f"{dtype} operands of shapes {shapes} on a GPU")
        return plan

    def _bind(self, launch: FirstLaunch) -> _Start | None:
        """Returns None if the kernel is not compiled yet."""
        key, blocks, places, header, loops = launch
        if key[0] == CUBLAS:
            matrices = [Loop(*loops[at : at + 4]) for at in range(0, 16, 4)]
            call = Gemm(_types_of(key), matrices[0], matrices[1], matrices[2], matrices[3], blocks)
            return partial(_start_gemm, self._device.cublas.product(call), places)
        if (kernel := self._kernels.get(key) or self._find(key)) is None:
            return None
        function, source = kernel
        early = self._device.gpu.starts_kernels_early
        start = launcher(function, blocks, source.threads, source.shared_bytes, early)
        return partial(_start_general, start, places, pack_arguments(header, loops, key[-1]))

    def _find(self, key: KernelKey) -> tuple[Function, Source] | None:
        family, functions = family_of(_types_of(key), key[-1]), self._device.functions
        source = general_source(family, key[0], self._device.gpu)
        if (function := functions.get_if_compiled(source)) is None:
            return None
        functions.build_family(family)
        return self._kernels.setdefault(key, (function, source))


def _types_of(key: KernelKey) -> Types:
    left, right, result = (NUMBERS[code] for code in key[1:4])
    return Types(left.working, left, right, result, tf32=bool(key[4]))


def _start_general(
    start: Callable[[int, bytes], None],
    places: Sequence[int],
    arguments: bytes,
    stream: int,
    slots: Sequence[int],
) -> None:
    left, left_at, right, right_at, result, result_at = places
    addresses = slots[left], left_at, slots[right], right_at, slots[result], result_at
    start(stream, pack_addresses(*addresses) + NO_FACTORS + arguments)


def _start_gemm(
    multiply: Callable[..., None], places: Sequence[int], stream: int, slots: Sequence[int]
) -> None:
    multiply(stream, NO_FACTORS, *[slots[slot] + at for slot, at in zip(places[::2], places[1::2])])
