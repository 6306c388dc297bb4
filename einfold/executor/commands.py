"""Networks with windows on any backend: its plain schedules, and copies at the edges."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Protocol, runtime_checkable

import numpy as np

from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, Backend, Runner
from einfold.executor.sums import add_up
from einfold.executor.views import view_at
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule, dense_strides, layout_of
from einfold.planner.passes.commands import (
    Add,
    Clear,
    Copy,
    Run,
    Script,
    Slab,
    TapByTap,
    plain_problem,
    tap_dtype,
    whole,
)
from einfold.planner.passes.regions import Region
from einfold.planner.passes.windows.lower import lower
from einfold.planner.passes.windows.split import tap_by_tap

_ACTION_BYTES = 4096
_PLACES_KEPT = 256
_TAPS_KEPT = 64  # Most taps of a step are the same problem at another address.


@runtime_checkable
class JoinsScripts(Protocol):
    """A backend that can run some scripts whole."""

    def join(self, schedule: Schedule) -> Schedule:
        """With its own kind of code in place of the script, if it has kernels for every action."""


class WindowBackend:
    """A backend that also takes pairings with windows."""

    def __init__(self, plain: Backend) -> None:
        self._plain = plain
        self.name, self.device, self.arrays = plain.name, plain.device, plain.arrays
        self.capacity = plain.capacity

    def storage_dtype(self, dtype: DType) -> DType:
        return self._plain.storage_dtype(dtype)

    def lower(self, problem: Problem) -> Schedule:
        schedule = lower(problem, self._plain.lower)
        return self._plain.join(schedule) if isinstance(self._plain, JoinsScripts) else schedule

    def load(self, schedule: Schedule) -> Runner:
        if not isinstance(schedule.code, Script):
            return self._plain.load(schedule)
        match schedule.code.actions:
            case [Run(only, operands, result)] if all(
                (slab.buffer, slab.offset) == (at, 0) for at, slab in enumerate((*operands, result))
            ):
                return self._plain.load(only)  # Windows that stay in bounds are only strides.
        return ScriptRunner(schedule, self._plain)


class ScriptRunner:
    """Runs a script one action at a time. Each call has its own workspace."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._problem, self._backend = schedule.problem, backend
        self._script: Script = schedule.code
        self._semiring = schedule.problem.semiring
        self._add = getattr(backend.arrays, self._semiring.add)
        self._dtype = dtype = working_dtype(schedule.problem.dtype)
        elements = self._script.workspace_bytes // dtype.itemsize
        self._workspace = ArrayForm((elements,), (dtype.itemsize,), dtype)
        self._place = lru_cache(_PLACES_KEPT)(partial(_place, self._script.scratch))
        self._loaded = [
            backend.load(action.schedule) if isinstance(action, Run) else None
            for action in self._script.actions
        ]
        self.nbytes = sum(_ACTION_BYTES + (each.nbytes if each else 0) for each in self._loaded)

    def run(self, operands: Sequence[Array], result: Array) -> None:
        buffers = [*operands, result, allocate(self._backend, self._workspace)]
        with np.errstate(all="ignore"):  # As in `numpy.einsum`, overflow is silent.
            for action, loaded in zip(self._script.actions, self._loaded):
                match action:
                    case Run(_, inputs, target) if loaded:
                        loaded.run(
                            [self._view(s, buffers) for s in inputs], self._view(target, buffers)
                        )
                    case Clear(target):
                        self._view(target, buffers).fill(self._semiring.zero)
                    case Copy(source, target):
                        self._view(target, buffers)[...] = self._view(source, buffers)
                    case Add(source, target, axis):
                        edge = self._view(target, buffers).squeeze(axis)
                        total = add_up(
                            self._semiring, self._view(source, buffers), axis, self._backend.arrays
                        )
                        self._add(edge, total, out=edge)
                    case TapByTap(region, met) if not met or self._is_spoiled(region, met, buffers):
                        self._run_tap_by_tap(region, buffers)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> None:
        return None

    def _view(self, slab: Slab, buffers: Sequence[Array]) -> Array:
        at, offset, form = self._place(slab)
        return view_at(buffers[at], offset, form)

    def _is_spoiled(self, region: Region, met: Sequence[Slab], buffers: Sequence[Array]) -> bool:
        """Whether padding may have made NaN. If it has, both sides show it, so the smaller is asked
        first."""
        arrays, semiring, result = self._backend.arrays, self._semiring, whole(region.result)
        multiply = getattr(arrays, semiring.multiply)

        def result_has_nan() -> bool:
            return bool(arrays.isnan(self._view(result, buffers)).any())

        def padding_makes_nan() -> bool:
            views = (self._view(slab, buffers) for slab in met)
            return any(arrays.isnan(multiply(view, semiring.zero)).any() for view in views)

        if result.size < sum(slab.size for slab in met):
            return result_has_nan() and padding_makes_nan()
        return padding_makes_nan() and result_has_nan()

    def _run_tap_by_tap(self, region: Region, buffers: Sequence[Array]) -> None:
        arrays, dtype, result = self._backend.arrays, self._dtype, region.result
        shape = whole(result).shape
        total = arrays.full(shape, self._semiring.zero, tap_dtype(dtype))
        strides = dense_strides(range(len(shape)), shape)
        axes = tuple(axis._replace(stride=strides[at]) for at, axis in enumerate(result.axes))
        loaded: dict[str, Runner] = {}
        for tap in tap_by_tap(region._replace(result=result._replace(dtype=dtype, axes=axes))):
            problem, (*inputs, target) = plain_problem(tap, self._problem)
            layout = layout_of(problem.result or {})
            product = arrays.empty([problem.sizes[label] for label in layout], dtype)
            dense = problem._replace(result=dense_strides(layout, problem.sizes))
            if (key := repr(dense)) not in loaded:
                loaded = loaded if len(loaded) < _TAPS_KEPT else {}
                loaded[key] = self._backend.load(self._backend.lower(dense))
            loaded[key].run([self._view(slab, buffers) for slab in inputs], product)
            steps = tuple((problem.result or {})[label] * total.itemsize for label in layout)
            into = view_at(
                total, target.offset * total.itemsize, ArrayForm(product.shape, steps, total.dtype)
            )
            self._add(into, product, out=into)
        self._view(whole(result), buffers)[...] = total


def _place(scratch: Mapping[int, int], slab: Slab) -> tuple[int, int, ArrayForm]:
    """Which of a run's arrays holds a slab, at what offset and in what form, all in bytes."""
    buffer, dtype, offset, shape, strides = slab
    form = ArrayForm(shape, tuple(stride * dtype.itemsize for stride in strides), dtype)
    at = -1 if buffer in scratch else buffer
    return at, scratch.get(buffer, 0) + offset * dtype.itemsize, form
