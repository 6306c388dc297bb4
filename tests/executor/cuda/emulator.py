"""The `cuda` backend on machines without a GPU: its own host code and kernels, on stand-ins for
CuPy and for NVIDIA's libraries."""

import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from einfold import cache
from einfold.executor.cuda import (
    backend,
    captures,
    compiler,
    context,
    cublas,
    functions,
    graphs,
    launches,
    libraries,
)
from einfold.executor.cuda.device import Device
from einfold.planner.cuda.cost import H100
from tests.executor.cuda.emulated_libraries import Cublas, Driver, Nvrtc


def finish_compiling():
    """Wait until the backend has no more work in the background."""
    while any(thread.name.startswith("einfold-") for thread in threading.enumerate()):
        time.sleep(0.001)


class DeviceArray:
    """CuPy's array, as far as the backend uses it."""

    def __init__(self, shape, dtype, data, strides):
        self.shape, self.dtype, self.data, self.strides = shape, dtype, data, strides

    @classmethod
    def of(cls, array):
        data = SimpleNamespace(ptr=array.ctypes.data, device_id=0, owner=array)
        return cls(array.shape, array.dtype, data, array.strides)

    def as_numpy(self):
        return np.ndarray(self.shape, self.dtype, np.asarray(self.data), 0, self.strides)


class Memory:
    device_id = 0

    def __init__(self, driver, nbytes):
        self.ptr = driver.malloc(nbytes)
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "u1", "data": (self.ptr, False)}
        weakref.finalize(self, driver.free, self.ptr)


class EmulatedBackend(backend.CudaBackend):
    """An H100 whose memory is the host's, so that the engine hands it NumPy's arrays."""

    device, arrays, capacity = None, np, 2**32

    def __init__(self, monkeypatch):
        self.driver, self.nvrtc, self.stream, self.launch_lists = Driver(), Nvrtc(), 0, []
        toolkit = {"nvrtc": self.nvrtc, "cublas": Cublas(self.driver)}
        for module in (libraries, launches, graphs, captures, functions):
            monkeypatch.setattr(module, "driver", lambda: self.driver)
        for module in (compiler, cublas):
            monkeypatch.setattr(module, "toolkit", toolkit.get)
        monkeypatch.setattr(cache, "_releases", cache._releases.copy())
        monkeypatch.setattr(context, "weakref", SimpleNamespace(finalize=self._finalize))
        self._finalizers = []
        self.restart()

    def restart(self):
        """Forget all but the disk, as a new process does."""
        cache.release_all()
        self._device = Device(0, self._cupy())

    def load(self, schedule):
        self.launch_lists.append(schedule.code)
        return HostRunner(super().load(schedule))

    def load_rescaling(self, schedule, count):
        self.launch_lists.append(schedule.code)
        own, placed = super().load_rescaling(schedule, count), DeviceArray.of

        def fast_path(operands, result):
            path = own.fast_path(operands, result)

            def contract(arrays):
                found = path([placed(x) if type(x) is np.ndarray else x for x in arrays])
                return found and (found[0].as_numpy(), found[1])

            return contract

        return SimpleNamespace(
            nbytes=own.nbytes,
            run=lambda inputs, result, _: own.run(list(map(placed, inputs)), placed(result)),
            specialise=own.specialise,
            fast_path=fast_path,
        )

    def scaler(self, dtype, count):
        own, placed = super().scaler(dtype, count), DeviceArray.of

        def copy_rows(sources, matrix):
            dense = [np.array(each, dtype, order="C") for each in sources]
            own.copy_rows(list(map(placed, dense)), placed(matrix))

        return SimpleNamespace(
            rescale=lambda array, ceiling: own.rescale(placed(array), ceiling),
            copy_rows=copy_rows,
            largest=own.largest,
        )

    def finish_compiling(self):
        self.nvrtc.in_background.set()
        finish_compiling()

    def close(self):
        """Leave nothing that could reach the real driver, or be found by another test."""
        self.finish_compiling()
        cache.release_all()
        for finalizer in self._finalizers:
            finalizer.detach()

    @contextmanager
    def capturing(self):
        """Gives the caller's own graph, which is complete afterwards."""
        driver, stream = self.driver, self.driver.new()
        driver.cuStreamBeginCapture(stream, 0)
        self.stream, graph = stream, driver.captures[stream].number
        yield SimpleNamespace(
            launch=lambda: driver.cuGraphLaunch(graph, None),
            destroy=lambda: driver.cuGraphDestroy(graph),
        )
        self.stream = 0
        driver.cuStreamEndCapture(stream)

    def _finalize(self, *arguments):
        self._finalizers.append(weakref.finalize(*arguments))
        return self._finalizers[-1]

    def _cupy(self):
        facts = {
            "totalGlobalMem": self.capacity,
            "major": H100.capability[0],
            "minor": H100.capability[1],
            "multiProcessorCount": H100.multiprocessors,
            "sharedMemPerBlockOptin": H100.shared_bytes,
            "l2CacheSize": H100.cache_bytes,
        }
        cuda = SimpleNamespace(
            runtime=SimpleNamespace(getDeviceProperties=lambda _: facts, getDevice=lambda: 0),
            Device=lambda number: nullcontext(),
            alloc=lambda nbytes: Memory(self.driver, nbytes),
            alloc_pinned_memory=lambda nbytes: Memory(self.driver, nbytes),
            get_current_stream=lambda number=0: SimpleNamespace(
                ptr=self.stream, is_capturing=lambda: self.stream in self.driver.captures
            ),
        )
        return SimpleNamespace(cuda=cuda, ndarray=DeviceArray)


class HostRunner:
    """It passes NumPy's arrays to a runner as if they were CuPy's."""

    def __init__(self, runner):
        self._runner, self.nbytes, self.specialise = runner, runner.nbytes, runner.specialise

    def run(self, operands, result, factors=None):
        self._runner.run(list(map(DeviceArray.of, operands)), DeviceArray.of(result), factors)

    def fast_path(self, operands, constants, result, is_out):
        path = self._runner.fast_path(operands, [*map(DeviceArray.of, constants)], result, is_out)

        def contract(arrays, out, *factors):
            if any(type(array) is not np.ndarray for array in arrays):
                return None
            got = path(
                tuple(map(DeviceArray.of, arrays)),
                out if out is None else DeviceArray.of(out),
                *factors,
            )
            return got and (got.as_numpy() if out is None else out)

        contract.by_address = getattr(path, "by_address", None)
        return path and contract
