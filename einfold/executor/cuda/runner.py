"""A launch list on a GPU. It runs at once on the general kernels, and on its own once it recurs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from threading import main_thread
from time import perf_counter, sleep
from typing import Any
from weakref import ref

from einfold.executor.backend import Array, ArrayForm, FastPath
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.factors import NO_FACTORS, pack_factors, scaled_fast_path
from einfold.executor.cuda.fast_paths import (
    Start,
    address_of,
    any_fast_path,
    by_address,
    out_fast_path,
    pair_fast_path,
)
from einfold.executor.cuda.launches import specialised_source
from einfold.executor.cuda.loaded import LoadedLaunches
from einfold.executor.cuda.source import Source
from einfold.log import log
from einfold.planner.cuda.fusion import fuse
from einfold.planner.cuda.general import General
from einfold.planner.cuda.launch_list import LaunchList
from einfold.planner.cuda.loops import VECTOR_BYTES
from einfold.planner.cuda.specialise import specialise

Unaligned = frozenset[int]
"""The slots whose addresses may be off a vector's boundary. General kernels do not mind."""
_ALIGNED: Unaligned = frozenset()

# Choosing a specialised kernel takes some 10 ms of Python and saves perhaps a third of a step. So a
# call recurs once its general kernels have run this long on average, with the time to launch them.
_RECURRING_MICROSECONDS = 2000
_LAUNCH_MICROSECONDS = 8
_PAUSE_RATIO = 3  # The background takes a quarter of the interpreter's time at most.
_LAUNCH_BYTES = 16384  # Of host memory, with its source and its arguments.


class CudaRunner:
    """Any number of threads may share it. A race among them can only repeat or delay some work."""

    def __init__(self, launch_list: LaunchList, device: Device, is_scaled: bool) -> None:
        self._launch_list, self._device, self._is_scaled = launch_list, device, is_scaled
        self.nbytes = _LAUNCH_BYTES * len(launch_list.launches)
        self._general: LoadedLaunches | None = None
        self._specialised: dict[Unaligned, LoadedLaunches] = {}
        self._unaligned = _ALIGNED
        self._calls_left: dict[Unaligned, float] = {}

    def run(self, operands: Sequence[Array], result: Array, factors: Array | None = None) -> None:
        with self._device.current() as stream:
            self.run_on(stream, operands, result, factors)

    def run_on(
        self, stream: Any, operands: Sequence[Array], result: Array, factors: Array | None = None
    ) -> None:
        """`run` on a stream of the current GPU, which may be a `LendingStream`."""
        arrays = (*operands, result)
        addresses = list(map(address_of, arrays))
        unaligned = frozenset(slot for slot, at in enumerate(addresses) if at % VECTOR_BYTES)
        if unaligned:  # Slices start at all kinds of offsets, which should share their kernels.
            unaligned = self._unaligned = self._unaligned | unaligned
        packed = NO_FACTORS if factors is None else pack_factors(factors)
        self.start(stream, addresses, arrays, packed, unaligned)

    def specialise(self) -> None:
        """Compile the launch list's own kernels now, on all cores."""
        launch_list = _specialised(self._launch_list, self._device, lambda: None)
        functions = self._device.functions.get_all(_sources(launch_list, _ALIGNED))
        self._adopt(launch_list, _ALIGNED, functions)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> FastPath | None:
        specialised = self._specialised.get(_ALIGNED)
        start: Start = specialised.start if specialised else self.start
        if is_out:
            path = out_fast_path(operands, constants, result, start, self._device)
        elif len(operands) == 2 and not constants:
            path = pair_fast_path(operands, result, start, self._device)
        else:
            path = any_fast_path(operands, constants, result, start, self._device)
        if self._is_scaled:
            return scaled_fast_path(path, result.dtype)
        path.by_address = by_address(constants, result, start)  # type: ignore[attr-defined]
        return path

    def start(
        self,
        stream: Any,
        addresses: list[int],
        arrays: Iterable[object],
        factors: bytes,
        unaligned: Unaligned = _ALIGNED,
    ) -> None:
        """As `LoadedLaunches.start`, on the best kernels that there are yet."""
        if loaded := self._specialised.get(unaligned):
            loaded.start(stream, addresses, arrays, factors)
            return
        loaded = self._general
        if loaded is None or loaded.is_outdated():
            loaded = self._general = LoadedLaunches(self._launch_list, unaligned, self._device)
        loaded.start(stream, addresses, arrays, factors)
        calls_left = self._calls_left.get(unaligned) or _calls_until_recurring(self._launch_list)
        self._calls_left[unaligned] = calls_left - 1 or inf
        if calls_left == 1:
            self._device.planning.submit(partial(_specialise_in_background, ref(self), unaligned))

    def specialise_later(self, unaligned: Unaligned) -> None:
        """For a caller that replays its launches, so that `start` cannot count them."""
        if self._calls_left.get(unaligned, inf) < inf:
            self._calls_left[unaligned] = inf
            self._device.planning.submit(partial(_specialise_in_background, ref(self), unaligned))

    @property
    def generation(self) -> int:
        """It grows whenever `start` gets better kernels."""
        return len(self._specialised) + self._device.functions.general_count

    def _adopt(self, launch_list: LaunchList, unaligned: Unaligned, _functions: object) -> None:
        """Switch to a specialised list. The last argument keeps its kernels loaded till then."""
        self._specialised[unaligned] = LoadedLaunches(launch_list, unaligned, self._device)
        if self._general is not None:
            self._general.drop_graphs()


def _calls_until_recurring(launch_list: LaunchList) -> float:
    times = [
        launch.kernel.choice.microseconds + _LAUNCH_MICROSECONDS
        for launch in launch_list.launches
        if isinstance(launch.kernel, General)
    ]
    return max(_RECURRING_MICROSECONDS * len(times) // sum(times), 2) if times else inf


def _specialised(launch_list: LaunchList, device: Device, pause: Callable[[], None]) -> LaunchList:
    launch_list = fuse(launch_list, device.gpu, pause)
    launches = (
        launch._replace(kernel=specialise(launch.kernel, device.gpu, pause))
        if isinstance(launch.kernel, General)
        else launch
        for launch in launch_list.launches
    )
    return launch_list._replace(launches=tuple(launches))


def _sources(launch_list: LaunchList, unaligned: Unaligned) -> Iterable[Source]:
    sources = (
        specialised_source(launch, launch_list, unaligned) for launch in launch_list.launches
    )
    return dict.fromkeys(filter(None, sources))


class _Abandoned(Exception):
    """The call has been evicted, or the process is ending."""


def _specialise_in_background(owner: "ref[CudaRunner]", unaligned: Unaligned) -> None:
    """Choose, compile and adopt a runner's own kernels. If that fails, the general ones stay."""
    if (runner := owner()) is None:
        return
    launch_list, device, began = runner._launch_list, runner._device, perf_counter()
    runner, resumed = None, began

    def pause() -> None:
        nonlocal resumed
        if owner() is None or not main_thread().is_alive():
            raise _Abandoned
        sleep(_PAUSE_RATIO * min(perf_counter() - resumed, 1e-3))
        resumed = perf_counter()

    try:
        launch_list = _specialised(launch_list, device, pause)
        futures = []
        for source in _sources(launch_list, unaligned):
            futures.append(device.functions.get_later(source))
            pause()
        functions = [future.result() for future in futures]
        if (runner := owner()) is not None:
            runner._adopt(launch_list, unaligned, functions)
            log("specialised", perf_counter() - began, f"{len(functions)} kernels")
    except Exception as error:
        log("not specialised", perf_counter() - began, repr(error))
