"""The loop over a sliced problem's chunks, on any backend."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import cast

import numpy as np

from einfold.executor.backend import Array, Backend
from einfold.executor.commands import CommandRunner, wait_for
from einfold.executor.schedules import load
from einfold.executor.slices.sums import Cascade
from einfold.executor.sums import combine
from einfold.executor.views import view_by_strides
from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.dtypes import is_rounded_first
from einfold.planner.lowering import Strides
from einfold.planner.passes.slices.lower import Slices, terms_per_sum
from einfold.planner.passes.slices.split import Widths, axes_of
from einfold.progress import Report

STEP_BYTES = 2**15  # Of host memory, for a step's schedules and their tables.
_LEAST_REPORTS = 100  # One for each per cent.
_MOST_TERMS_PER_REPORT = 2**32  # A tenth of a second on a CPU. A GPU's queue stays as short.
_MOST_CHUNKS_PER_REPORT = 2**13  # As long, if the chunks are tiny.


class SlicedRunner:
    """Slices that are ready to run, from any number of threads at once."""

    def __init__(self, slices: Slices, backend: Backend) -> None:
        self._slices, self._backend = slices, backend
        self._conjugated = {t.number for t in slices.source.problem.operands if t.is_conjugated}
        self._once = [load(schedule, backend) for schedule in slices.once]
        load_chunk = CommandRunner if slices.reported_terms else load
        self._chunks = {key: load_chunk(each, backend) for key, each in slices.chunks.items()}
        loaded = (*self._once, *self._chunks.values())
        self.nbytes = sum(each.nbytes for each in loaded) + STEP_BYTES * len(slices.steps)
        """About how much host memory it holds."""
        sizes, one = slices.source.problem.sizes, slices.full_chunk.problem
        chunks = prod([divide_up(sizes[label], width) for label, width in slices.widths.items()])
        terms = sum(pairing.terms(one.sizes) for pairing in one.pairings)
        self._chunks_per_report = max(
            min(chunks // _LEAST_REPORTS, _MOST_TERMS_PER_REPORT // terms, _MOST_CHUNKS_PER_REPORT),
            1,
        )

    def run(
        self, operands: Sequence[Array], result: Array, report: Report, factors: Array | None = None
    ) -> None:
        """Buffered and copied operands, and the result, have an axis for each of `axes_of` their
        strides, and may be on the host. Of the others only the address matters. `report` is told
        how much of `Slices.total` is done. An exception in it stops the run. `factors` are as
        in `Runner.run`."""
        slices, source = self._slices, self._slices.source
        given = {tensor.number: array for tensor, array in zip(source.problem.operands, operands)}
        buffers = {n: self._backend.arrays.empty(*each) for n, each in slices.buffers.items()}
        position = _Position(slices.widths, source.problem.sizes)
        with np.errstate(all="ignore"):  # As in `numpy.einsum`, overflow is silent.
            for number in source.copied:
                self._fill(number, given[number], buffers[number])
                given[number] = buffers.pop(number)
            for schedule, runner in zip(slices.once, self._once):
                tensors = schedule.problem.operands
                for number in source.buffered.intersection(tensor.number for tensor in tensors):
                    self._fill(number, given[number], buffers[number])
                inputs = [buffers.get(tensor.number, given[tensor.number]) for tensor in tensors]
                runner.run(inputs, buffers[schedule.problem.pairings[-1].result])
            self._run_chunks(given, buffers, result, position, report, factors)

    def _run_chunks(
        self,
        given: dict[int, Array],
        buffers: dict[int, Array],
        result: Array,
        position: "_Position",
        report: Report,
        factors: Array | None,
    ) -> None:
        slices, backend = self._slices, self._backend
        source, sizes = slices.source, slices.source.problem.sizes
        whole = {tensor.number: tensor.strides for tensor in source.problem.operands}
        numbers = [tensor.number for tensor in slices.full_chunk.problem.operands]
        arrays = [buffers[number] if number in buffers else given[number] for number in numbers]

        # For each loop, what must be moved or copied again when it advances. The last is the start.
        moves: list[list[tuple[int, _Cursor, int]]] = [[] for _ in range(position.depth + 1)]
        copies: list[list[tuple[int, Labels]]] = [[] for _ in moves]
        for at, number in enumerate(numbers):
            if number in source.buffered:
                axes = axes_of(whole[number])
                for loop in (*position.loops_that_change(axes), -1):
                    copies[loop].append((number, axes))
            elif number in given and position.loops_that_change(axes_of(whole[number])):
                cursor = _Cursor(given[number], whole[number], sizes, backend)
                for loop, jump in position.jumps(whole[number]):
                    moves[loop].append((at, cursor, jump))

        output: _Gathered | _InPlace
        if slices.sums:
            output, factors = _Gathered(slices, backend, result, position, factors), None
        else:
            output = _InPlace(slices, backend, result, position)
        runner = next(iter(self._chunks.values()))
        countdown = self._chunks_per_report
        for loop in position.walk():
            for at, cursor, jump in moves[loop]:
                arrays[at] = cursor.move(jump)
            for number, axes in copies[loop]:
                self._fill(number, given[number][position.box(axes)], buffers[number])
            if not countdown:  # After the copies, which a GPU's last chunk can overlap.
                wait_for(backend)
                report(position.slices_done())
                countdown = self._chunks_per_report
            if slices.ragged:
                runner = self._chunks[tuple(map(position.extent, slices.ragged))]
            if slices.reported_terms:
                cast(CommandRunner, runner).run(arrays, output.target(loop), factors, report)
            else:
                runner.run(arrays, output.target(loop), factors)
            output.take()
            countdown -= 1
        output.finish()
        wait_for(backend)
        report(slices.total)

    def _fill(self, number: int, chunk: Array, buffer: Array) -> None:
        """Copy a chunk of an operand to the start of a flat buffer."""
        promoted = self._slices.source.promoted
        if is_rounded_first(chunk.dtype, promoted, buffer.dtype):
            chunk = chunk.astype(promoted, copy=False)
        start = buffer[: chunk.size]
        if isinstance(chunk, np.ndarray) and not isinstance(buffer, np.ndarray):
            start.set(chunk.astype(buffer.dtype, order="C", copy=False).reshape(-1))
        else:
            start.reshape(chunk.shape)[...] = chunk
        if number in self._conjugated:
            self._backend.arrays.conjugate(start, out=start)


class _Position:
    """The loops over the sliced labels, and where they are."""

    def __init__(self, widths: Widths, sizes: Sequence[int]) -> None:
        self.depth = len(widths)
        self._widths, self._sizes = widths, sizes
        self._starts = dict.fromkeys(widths, 0)

    def walk(self) -> Iterator[int]:
        """For each chunk, the outermost loop that has advanced, or -1 for the first."""
        starts = self._starts
        loops = [(at, n, self._widths[n], self._sizes[n]) for at, n in enumerate(starts)][::-1]
        yield -1
        while True:
            for at, label, width, size in loops:
                if starts[label] + width < size:
                    starts[label] += width
                    yield at
                    break
                starts[label] = 0
            else:
                return

    def extent(self, label: int) -> int:
        return min(self._widths[label], self._sizes[label] - self._starts[label])

    def box(self, axes: Labels) -> tuple[object, ...]:
        """The index of this chunk of an array."""
        starts, widths = self._starts, self._widths
        spans = [
            slice(starts[n], starts[n] + widths[n]) if n in starts else slice(None) for n in axes
        ]
        return (*spans, ...)

    def slices_done(self) -> int:
        """How many slices come before this chunk."""
        done, across = 0, 1
        for label, start in self._starts.items():
            done = done * self._sizes[label] + across * start
            across *= self.extent(label)
        return done

    def loops_that_change(self, labels: Labels) -> range:
        """The loops that move these labels. One that advances restarts those inside it."""
        return range(max((at + 1 for at, n in enumerate(self._widths) if n in labels), default=0))

    def jumps(self, strides: Strides) -> Iterator[tuple[int, int]]:
        """The loops that move a tensor's address, and by how many elements."""
        rewind = 0
        for at, (label, width) in reversed(list(enumerate(self._widths.items()))):
            step = strides.get(label, 0) * width
            if step != rewind:
                yield at, step - rewind
            rewind += step * (divide_up(self._sizes[label], width) - 1)


class _Cursor:
    """An address that moves through a tensor."""

    def __init__(
        self, array: Array, strides: Strides, sizes: Sequence[int], backend: Backend
    ) -> None:
        self._offset = 0
        self._at: Callable[[int], Array]
        if backend.device is not None:
            new, dtype, memory = backend.arrays.ndarray, array.dtype, array.data
            self._at = lambda offset: new((), dtype, memory + offset * dtype.itemsize)
            return
        reaches = [stride * (sizes[label] - 1) for label, stride in strides.items()]
        self._offset = -sum(reach for reach in reaches if reach < 0)
        lowest = view_by_strides(array, {0: -self._offset}, [2])[1:]
        # NumPy takes a contiguous array's start for a bound, which negative strides would cross.
        lengths = [1 + sum(map(abs, reaches)), 2 if self._offset else 1]
        flat = view_by_strides(lowest, {0: 1, 1: 0}, lengths)
        self._at = lambda offset: flat[offset:]

    def move(self, elements: int) -> Array:
        self._offset += elements
        return self._at(self._offset)


class _InPlace:
    """Each chunk writes its own block of the result."""

    def __init__(self, slices: Slices, backend: Backend, result: Array, position: _Position):
        self._result = result
        self._cursor = _Cursor(result, slices.result, slices.source.problem.sizes, backend)
        self._jumps = dict(position.jumps(slices.result))

    def target(self, loop: int) -> Array:
        return self._result if loop < 0 else self._cursor.move(self._jumps.get(loop, 0))

    def take(self) -> None:
        pass

    def finish(self) -> None:
        pass


class _Gathered:
    """Chunks write to buffers, and each block of the result is delivered when its sum is whole."""

    def __init__(
        self,
        slices: Slices,
        backend: Backend,
        result: Array,
        position: _Position,
        factors: Array | None,
    ):
        self._factors = factors
        self._result, self._position, self._axes = result, position, axes_of(slices.result)
        self._outer_loops = len(position.loops_that_change(self._axes))
        self._buffers = [backend.arrays.empty(*buffer) for buffer in slices.sums]
        self._add = getattr(backend.arrays, slices.source.problem.semiring.add)
        self._terms_per_sum = terms_per_sum(slices.source.problem)
        self._begin()

    def target(self, loop: int) -> Array:
        if 0 <= loop < self._outer_loops:
            self.finish()
            self._begin()
        return self._cascade.target

    def finish(self) -> None:
        block = self._block
        total, spare = (
            x.reshape(block.shape) for x in (self._cascade.total(), self._cascade.spare)
        )
        if isinstance(block, np.ndarray) and not isinstance(total, np.ndarray):
            total, spare = total.get(), None
        if self._factors is None:
            block[...] = total
        else:
            combine(block, total, self._factors, spare)

    def _begin(self) -> None:
        self._block = block = self._result[self._position.box(self._axes)]
        buffers = [buffer[: block.size] for buffer in self._buffers]
        self._cascade = Cascade(buffers, self._add, self._terms_per_sum)
        self.take = self._cascade.take
