"""Run a list of commands on any backend: its own schedules, and copies by its array library."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from einfold.cache import MIB, Cache
from einfold.executor.allocation import allocate
from einfold.executor.backend import Array, ArrayForm, Backend, Runner, prepare
from einfold.executor.sums import add_up, combine
from einfold.executor.views import view_at
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Schedule, dense_strides, layout_of
from einfold.planner.passes.commands import (
    Add,
    Checkpoint,
    Clear,
    Combine,
    CommandList,
    Contract,
    Copy,
    Repair,
    Rescale,
    TapByTap,
    View,
    plain_problem,
    tap_dtype,
    view_of,
)
from einfold.planner.passes.regions import Region
from einfold.planner.passes.windows.split import tap_by_tap
from einfold.progress import Report

_COMMAND_BYTES = 4096
_TAPS_BYTES = MIB  # For loaded taps. Most taps of a step are the same problem at another address.

_Place = tuple[int, int, ArrayForm]
"""Which of a run's arrays holds a view, at what offset and in what form, all in bytes."""


class _Loaded(NamedTuple):
    """A `Contract`. Most of its inputs, of which there may be hundreds, are whole operands."""

    runner: Runner
    buffers: list[int]
    """Those of its inputs, apart from the `viewed` ones."""
    viewed: list[int]
    """The positions of the inputs that need a view made."""


def load_commands(schedule: Schedule, backend: Backend) -> Runner:
    """The runner of a schedule that was lowered to commands, and may have been joined since."""
    match schedule.code:
        case CommandList([Contract(only, operands, result)]) if all(
            (view.buffer, view.offset) == (at, 0) for at, view in enumerate((*operands, result))
        ):
            return backend.load(only)  # Windows that stay in bounds are only strides.
        case CommandList():
            return CommandRunner(schedule, backend)
    return backend.load(schedule)


def wait_for(backend: Backend) -> None:
    """Return once the work so far is done. On a GPU a launch returns before that."""
    if backend.device is not None:
        backend.arrays.cuda.get_current_stream().synchronize()


class CommandRunner:
    """It runs one command at a time. Each call has its own workspace."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._problem, self._backend = schedule.problem._replace(is_scaled=False), backend
        self._code: CommandList = schedule.code
        self._semiring = schedule.problem.semiring
        self._add = getattr(backend.arrays, self._semiring.add)
        self._dtype = dtype = working_dtype(schedule.problem.dtype)
        elements = self._code.workspace_bytes // dtype.itemsize
        self._workspace = ArrayForm((elements,), (dtype.itemsize,), dtype)
        self._places: dict[View, _Place] = {}  # Those of the commands' own views, once worked out.
        self._loaded = [
            self._load(command) if isinstance(command, Contract) else None
            for command in self._code.commands
        ]
        self.nbytes = sum(_COMMAND_BYTES + (x.runner.nbytes if x else 0) for x in self._loaded)

    def run(
        self,
        operands: Sequence[Array],
        result: Array,
        factors: Array | None = None,
        report: Report | None = None,
        rescale: Callable[[Array, int], None] | None = None,
    ) -> None:
        buffers = [*operands, result, allocate(self._backend, self._workspace)]
        places = self._places

        def array(view: View) -> Array:
            at, offset, form = places.get(view) or places.setdefault(view, self._place(view))
            return view_at(buffers[at], offset, form)

        with np.errstate(all="ignore"):  # As in `numpy.einsum`, overflow is silent.
            for command, loaded in zip(self._code.commands, self._loaded):
                match command:
                    case Contract(schedule, inputs, target) if loaded:
                        own = factors if schedule.problem.is_scaled else None
                        given = list(map(buffers.__getitem__, loaded.buffers))
                        for at in loaded.viewed:
                            given[at] = array(inputs[at])
                        loaded.runner.run(given, array(target), own)
                    case Rescale(target, ceiling) if rescale:
                        rescale(array(target), ceiling)
                    case Combine(product, target, spare):
                        combine(array(target), array(product), factors, spare and array(spare))
                    case Clear(target):
                        array(target).fill(self._semiring.zero)
                    case Copy(source, target):
                        array(target)[...] = array(source)
                    case Add(source, target, axis):
                        edge = array(target).squeeze(axis)
                        total = add_up(self._semiring, array(source), axis, self._backend.arrays)
                        self._add(edge, total, out=edge)
                    case TapByTap(region):
                        self._run_tap_by_tap(region, buffers)
                    case Repair(region, suspects):
                        written = array(view_of(region.result))
                        if self._is_spoiled(written, list(map(array, suspects))):
                            self._run_tap_by_tap(region, buffers)
                    case Checkpoint(terms) if report:
                        wait_for(self._backend)
                        report(terms)

    def specialise(self) -> None:
        for loaded in filter(None, self._loaded):
            prepare(loaded.runner)

    def fast_path(
        self,
        operands: Sequence[ArrayForm],
        constants: Sequence[Array],
        result: ArrayForm,
        is_out: bool,
    ) -> None:
        return None

    def _load(self, command: Contract) -> _Loaded:
        count, inputs = len(self._problem.operands), command.operands
        viewed = [at for at, view in enumerate(inputs) if view.buffer >= count or view.offset]
        buffers = [min(view.buffer, count) for view in inputs]
        return _Loaded(self._backend.load(command.schedule), buffers, viewed)

    def _place(self, view: View) -> _Place:
        buffer, dtype, offset, shape, strides = view
        form = ArrayForm(shape, tuple(stride * dtype.itemsize for stride in strides), dtype)
        at = -1 if buffer in self._code.scratch else buffer
        return at, self._code.scratch.get(buffer, 0) + offset * dtype.itemsize, form

    def _array(self, view: View, buffers: Sequence[Array]) -> Array:
        at, offset, form = self._place(view)
        return view_at(buffers[at], offset, form)

    def _is_spoiled(self, result: Array, suspects: Sequence[Array]) -> bool:
        """Whether padding may have made NaN. If it has, both the result and a suspect show it, so
        the smaller is asked first."""
        arrays, semiring = self._backend.arrays, self._semiring
        multiply = getattr(arrays, semiring.multiply)

        def result_has_nan() -> bool:
            return bool(arrays.isnan(result).any())

        def padding_makes_nan() -> bool:
            return any(arrays.isnan(multiply(each, semiring.zero)).any() for each in suspects)

        if result.size < sum(each.size for each in suspects):
            return result_has_nan() and padding_makes_nan()
        return padding_makes_nan() and result_has_nan()

    def _run_tap_by_tap(self, region: Region, buffers: Sequence[Array]) -> None:
        arrays, dtype, result = self._backend.arrays, self._dtype, region.result
        shape = view_of(result).shape
        total = arrays.full(shape, self._semiring.zero, tap_dtype(dtype))
        strides = dense_strides(range(len(shape)), shape)
        axes = tuple(axis._replace(stride=strides[at]) for at, axis in enumerate(result.axes))
        loaded: Cache[str, Runner] = Cache(_TAPS_BYTES)
        for tap in tap_by_tap(region._replace(result=result._replace(dtype=dtype, axes=axes))):
            problem, (*inputs, target) = plain_problem(tap, self._problem)
            layout = layout_of(problem.result or {})
            product = arrays.empty([problem.sizes[label] for label in layout], dtype)
            dense = problem._replace(result=dense_strides(layout, problem.sizes))
            if (runner := loaded.get(key := repr(dense))) is None:
                runner = self._backend.load(self._backend.lower(dense))
                loaded.put(key, runner, _COMMAND_BYTES + runner.nbytes)
            runner.run([self._array(view, buffers) for view in inputs], product)
            steps = tuple((problem.result or {})[label] * total.itemsize for label in layout)
            into = view_at(
                total, target.offset * total.itemsize, ArrayForm(product.shape, steps, total.dtype)
            )
            self._add(into, product, out=into)
        self._array(view_of(result), buffers)[...] = total
