"""Slices on an executor: boxes of them as tasks, whose results are added up in a fixed order."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from einfold.errors import DeviceError
from einfold.executor.backend import Array
from einfold.executor.rescaling import Exponent
from einfold.executor.slices.gathering import Gatherer, saved_widths
from einfold.executor.slices.position import Position
from einfold.executor.slices.remote import Box, RemoteProblem, Tensors
from einfold.executor.slices.transfers import Transfers
from einfold.executor.slices.workers import Workers, workers_of
from einfold.executor.views import view_by_strides
from einfold.planner.arithmetic import divide_up, size_of
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Tensor, axes_of, dense_strides
from einfold.planner.passes.slices.boxes import sizes_within
from einfold.planner.passes.slices.lower import Slices, sum_buffers
from einfold.planner.passes.slices.overheads import longest_chunk, overheads_of
from einfold.planner.passes.slices.split import Limits, Widths, runs_by_level, subproblem
from einfold.progress import Report, Resumable

# Enough tasks to keep every thread busy to the end and to lose little with a worker, and few enough
# that the scheduler's millisecond for each does not show.
_LEAST_TASKS_PER_THREAD, _MOST_TASKS_PER_THREAD, _TASKS_FOR_PROGRESS = 2, 16, 64
_QUEUED_PER_THREAD = 4  # Of the tasks whose results come home one by one.
_ATTEMPTS = 4  # Dask repeats lost tasks itself, but cannot bring back operands that it has lost.


class ClusterRunner:
    """It has the interface of `SlicedRunner`, for arrays on the host."""

    def __init__(self, slices: Slices, limits: Limits, backend: str, executor: Any) -> None:
        self._slices, self._executor = slices, executor
        self._backend = backend
        source, problem = slices.source, slices.source.problem
        working = working_dtype(problem.dtype)

        def remote_problem(own: Problem, axes: Sequence[int], widths: Widths) -> RemoteProblem:
            # Each block is scaled as it arrives.
            own = own._replace(is_scaled=False, result=dense_strides(axes, problem.sizes))
            return RemoteProblem(source._replace(problem=own), widths, limits, backend)

        known = {tensor.number: tensor for tensor in problem.operands}
        self._once, done = [], set[int]()
        for stage in (each for each in slices.stages[:-1] if not each.level):
            steps, strides = stage.usual.problem.pairings, stage.usual.result
            own = subproblem(problem, steps, known)._replace(dtype=working)
            self._once.append(remote_problem(own, axes_of(strides), {}))
            known[stage.result] = Tensor(stage.result, strides, working)
            done.update(step.result for step in steps)
        repeated = subproblem(problem, [s for s in problem.pairings if s.result not in done], known)
        self._repeated = remote_problem(repeated, axes_of(slices.result), slices.widths)

    def run(
        self,
        operands: Sequence[Array],
        result: Array,
        report: Report | None,
        factors: Array | None = None,
        resumable: Resumable | None = None,
    ) -> Exponent:
        slices, workers = self._slices, workers_of(self._executor)
        threads, state = workers.count_threads(), resumable.restore() if resumable else None
        adds_remotely = workers.keeps_results and not resumable
        widths = saved_widths(state, slices)
        if widths is None or widths.keys() != slices.widths.keys():
            widths = self._task_widths(threads, are_short=not adds_remotely)
        run = _Run(slices, widths, result, factors, adds_remotely, report, resumable)
        run.next_box, state = run.gatherer.restore(state), None
        arrays = self._to_send(operands)
        for _ in range(_ATTEMPTS):
            try:
                with closing(workers), np.errstate(all="ignore"):
                    workers.start(self._repeated, self._once, arrays)
                    return run.attempt(workers, threads)
            except workers.losses as error:
                cause, threads = error, workers.count_threads()
        raise DeviceError(f"the cluster lost the work {_ATTEMPTS} times: {cause}")

    def _to_send(self, operands: Sequence[Array]) -> Tensors:
        source = self._slices.source
        labelled = source.buffered | source.copied
        firsts: dict[object, int] = {}
        tensors = {}
        for (number, strides, *_), array in zip(source.problem.operands, operands):
            if number not in labelled:
                moving = {label: strides[label] for label in axes_of(strides)}
                array = view_by_strides(array, moving, source.problem.sizes)
            array = np.asarray(array)  # Workers cannot be expected to reach an operand on disk.
            identity = array.ctypes.data, array.shape, array.strides, array.dtype
            first = firsts.setdefault(identity, number)
            tensors[number] = array if first == number else first
        return tensors

    def _task_widths(self, threads: int, are_short: bool) -> Widths:
        """The outer loops are cut first, so that a task keeps what its inner ones do not change.
        Tasks that cannot be stopped, or whose results are to be saved, must be short."""
        slices, problem = self._slices, self._slices.source.problem
        sizes = problem.sizes
        chunks = runs_by_level(sizes, slices.widths)[-1]
        wanted = max(_MOST_TASKS_PER_THREAD * threads, _TASKS_FOR_PROGRESS)
        if are_short:
            effort = slices.terms + chunks * overheads_of(self._backend == "cuda").per_chunk
            wanted = max(wanted, divide_up(effort, longest_chunk(problem, self._backend)))
        wanted = max(min(chunks, wanted), _LEAST_TASKS_PER_THREAD * threads)
        # Whole chunks are shared out if there are enough of them, and otherwise single slices.
        grains = slices.widths if chunks >= wanted else slices.source.narrowest(slices.widths)
        widths = {}
        for label, grain in grains.items():
            count = divide_up(sizes[label], grain)
            widths[label] = divide_up(count, min(count, wanted)) * grain
            wanted = divide_up(wanted, min(count, wanted))
        return widths


class _Run:
    """One call. The results that have arrived outlast a failed attempt."""

    def __init__(
        self,
        slices: Slices,
        widths: Widths,
        result: Array,
        factors: Array | None,
        adds_remotely: bool,
        report: Report | None,
        resumable: Resumable | None,
    ) -> None:
        source, problem = slices.source, slices.source.problem
        self._slices, self._widths, self._adds_remotely = slices, widths, adds_remotely
        self._report, self._resumable, self._reported = report, resumable, 0
        # What comes home is one task's result, or else the sum of all those of a block.
        kept = {label: width for label, width in widths.items() if label in source.kept}
        self._position = Position(problem, kept if adds_remotely else widths)
        addends = self._position.count // runs_by_level(problem.sizes, kept)[-1]
        elements = size_of(source.kept, sizes_within(problem.sizes, widths))
        count = sum_buffers(source._replace(buffers_result=True), addends)
        buffers = [np.empty(elements, working_dtype(problem.dtype)) for _ in range(count)]
        transfers = Transfers(source.promoted)
        self.gatherer = Gatherer(slices, self._position, result, buffers, factors, transfers)
        self.next_box = 0
        """The number of the first result that has not arrived."""
        self._level = 0

    def attempt(self, workers: Workers, threads: int) -> Exponent:
        position, gatherer, resumable = self._position, self.gatherer, self._resumable
        groups, queued = self._groups(), deque[tuple[list[tuple[Box, Any]], Any]]()
        most = position.count if self._adds_remotely else _QUEUED_PER_THREAD * threads
        for level in position.walk(self.next_box):
            level = self._level = level or self._level  # Another attempt starts where this failed.
            self._tell(done := position.slices_before())
            if resumable and level and resumable.is_due():
                resumable.save(gatherer.state(level))
            while len(queued) < most and (boxes := next(groups, None)):
                futures = [workers.contract(box) for box in boxes]
                queued.append((list(zip(boxes, futures)), workers.add(futures)))
            tasks, total = queued.popleft()
            for box, future in tasks if len(tasks) > 1 else ():
                self._tell(done)
                workers.wait(future)
                done += prod([len(span) for _, span in box])
            value, exponent = workers.result(total)
            gatherer.target(level)[...] = value.reshape(-1)
            gatherer.take(exponent)
            self.next_box += 1
        gatherer.finish()
        self._tell(self._slices.total)
        return gatherer.exponent

    def _groups(self) -> Iterator[list[Box]]:
        """For each result that has yet to come home, the boxes whose sum it is."""
        tasks = Position(self._slices.source.problem, self._widths)
        each = tasks.count // self._position.count
        walk = tasks.walk(self.next_box * each)
        for _, group in groupby(walk, lambda _: tasks.number // each):
            yield [tuple(tasks.box.items()) for _ in group]

    def _tell(self, done: int) -> None:
        if self._report and done > self._reported:
            self._reported = done
            self._report(done)
