"""The `cuda` backend's entry points, which load CuPy only once a GPU is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from einfold.errors import DeviceError
from einfold.executor.backend import Runner
from einfold.executor.cuda.borrowed import SharedWorkspace
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.runner import CudaRunner
from einfold.executor.cuda.scaler import CudaScaler, RescalingLaunches
from einfold.lazy import loading
from einfold.planner.cuda.commands import join
from einfold.planner.cuda.lower import lower
from einfold.planner.dtypes import DType, is_float8, is_numpy_only, working_dtype
from einfold.planner.lowering import Problem, Rescaling, Schedule


class CudaBackend:
    """Generated kernels and cuBLAS, on one GPU."""

    name = "cuda"
    scales_and_conjugates = True

    def __init__(self, device: int) -> None:
        self.arrays = _cupy_with_gpu()
        self._device = open_device(device)
        self.device: int | None = device
        self.capacity = self._device.capacity

    def storage_dtype(self, dtype: DType) -> DType:
        # The kernels widen half precision as they read it.
        return working_dtype(dtype) if is_float8(dtype) else dtype

    def converts(self, given: DType, dtype: DType) -> bool:
        if dtype.itemsize < 4:
            return False  # A general kernel converts one dtype, and here that is the result's.
        has_kernel = given.isnative and not is_numpy_only(given) and not is_float8(given)
        return has_kernel and np.can_cast(working_dtype(given), dtype, "same_kind")

    def lower(self, problem: Problem) -> Schedule:
        return lower(problem, self._device.gpu)

    def lower_rescaling(self, problem: Problem, rescaling: Rescaling) -> Schedule:
        return lower(problem, self._device.gpu, rescaling)

    def join(self, schedule: Schedule) -> Schedule:
        return join(schedule, self._device.gpu)

    def load(self, schedule: Schedule) -> Runner:
        return CudaRunner(schedule.code, self._device, schedule.problem.is_scaled)

    def load_rescaling(self, schedule: Schedule, count: int) -> RescalingLaunches:
        return RescalingLaunches(schedule.code, self._device, schedule.problem.dtype, count)

    def scaler(self, dtype: DType, count: int) -> CudaScaler:
        return CudaScaler(self._device, dtype, count)

    @contextmanager
    def sharing(self, nbytes: int) -> Iterator[Any]:
        """A stream for `CudaRunner.run_on`, on which all calls have one workspace of this size."""
        with self._device.current() as stream:
            if stream.ptr and stream.is_capturing():  # The caller's graph has such a workspace.
                yield stream
            else:
                yield SharedWorkspace(stream.ptr, self._device.allocate(nbytes))


@cache
def open_device(number: int) -> Device:
    return Device(number, _cupy_with_gpu())


def current_device() -> int:
    """The number of the calling thread's GPU."""
    return int(_cupy_with_gpu().cuda.runtime.getDevice())


def _cupy_with_gpu() -> ModuleType:
    try:
        with loading():
            import cupy
    except ImportError as error:
        raise DeviceError(
            "backend='cuda' needs an NVIDIA GPU and CuPy, which einfold's extra 'cuda12' or "
            f"'cuda13' installs: {error}"
        ) from None
    try:
        cupy.cuda.runtime.getDevice()
    except RuntimeError as error:
        raise DeviceError(
            f"backend='cuda' needs an NVIDIA GPU, and none was found: {error}"
        ) from None
    module: ModuleType = cupy
    return module
