"""The loops over a sliced problem's chunks, on any backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from einfold.executor.backend import Array, ArrayForm, Backend, FastPath, prepare
from einfold.executor.commands import CommandRunner, wait_for
from einfold.executor.interruption import look
from einfold.executor.rescaling import Exponent, RescalingRunner
from einfold.executor.schedules import load
from einfold.executor.slices.copies import Copies
from einfold.executor.slices.gathering import Gatherer
from einfold.executor.slices.position import Position
from einfold.executor.slices.streaming import Streaming
from einfold.executor.slices.transfers import Transfers
from einfold.executor.views import view_by_strides
from einfold.planner.lowering import Strides, axes_of
from einfold.planner.passes.slices.lower import Slices, Stage, doubled_operands
from einfold.planner.passes.slices.overheads import longest_chunk
from einfold.progress import Report, Resumable

STEP_BYTES = 2**15  # Of host memory, for a step's schedules and their tables.
_LEAST_REPORTS = 100  # One for each per cent.
# A report comes after this share of the longest chunk: a tenth of a second, or less. It waits for a
# GPU, whose queue so stays short.
_REPORTS_PER_LONGEST_CHUNK = 25
_MOST_CHUNKS_PER_REPORT = 2**13  # As long, if the chunks are tiny.


class _LoadedStage(NamedTuple):
    stage: Stage
    inputs: list[int]
    result: int
    runners: dict[tuple[int, ...], Any]

    def bound(self, stream: Any, position: Position) -> Callable[..., Any]:
        """A function that runs it for the chunk at the position, on a GPU's stream if given."""
        runs = {
            key: partial(runner.run_on, stream) if stream else runner.run
            for key, runner in self.runners.items()
        }
        if not self.stage.uneven:
            return runs[()]

        def run(*arguments: Any) -> Any:
            starts = ((position.box[n].start, each) for n, each in self.stage.uneven.items())
            return runs[tuple([at if at in each else each[0] for at, each in starts])](*arguments)

        return run


class SlicedRunner:
    """Slices that are ready to run, from any number of threads at once."""

    def __init__(self, slices: Slices, backend: Backend) -> None:
        self._slices, self._backend = slices, backend
        source = slices.source
        self._start = position = Position(source.problem, slices.widths)
        load_one: Callable[..., Any] = CommandRunner if slices.reported_terms else load
        load_one = RescalingRunner if source.is_rescaled else load_one
        self._stages = [
            _LoadedStage(
                stage,
                [tensor.number for tensor in stage.usual.problem.operands],
                stage.result,
                {key: load_one(each, backend) for key, each in stage.schedules.items()},
            )
            for stage in slices.stages
        ]
        loaded = [runner for stage in self._stages for runner in stage.runners.values()]
        self.nbytes = sum(each.nbytes for each in loaded) + STEP_BYTES * len(slices.steps)
        """About how much host memory it holds."""

        operands = source.problem.operands
        self._not_copied = [
            (at, x.number) for at, x in enumerate(operands) if x.number not in source.copied
        ]
        self._conjugated = {tensor.number for tensor in operands if tensor.is_conjugated}
        self._copies = Copies(slices, backend)
        self.nbytes += self._copies.nbytes
        self._doubled = doubled_operands(source, slices.widths)
        self._fetched = [
            (position.level_of(axes_of(tensor.strides)), tensor)
            for tensor in operands
            if tensor.number in source.buffered or position.moving(axes_of(tensor.strides))
        ]
        longest = longest_chunk(source.problem, backend.name)
        by_work = longest * position.count // _REPORTS_PER_LONGEST_CHUNK // slices.terms
        self._chunks_per_wait = max(min(by_work, _MOST_CHUNKS_PER_REPORT), 1)
        self._chunks_per_report = max(
            min(position.count // _LEAST_REPORTS, self._chunks_per_wait), 1
        )

    def specialise(self) -> None:
        """Wait now for the kernels that it would get only once it has run for a while."""
        for stage in self._stages:
            prepare(next(iter(stage.runners.values())))

    def rescaled_fast_path(self, forms: Sequence[ArrayForm], result: ArrayForm) -> FastPath | None:
        """That of `RescalingRunner`, if one run of that is all there is to do."""
        slices = self._slices
        if slices.widths or slices.buffers or slices.sums:
            return None
        runner: RescalingRunner = self._stages[0].runners[()]
        numbers = [tensor.number for tensor in slices.source.problem.operands]
        return runner.fast_path(forms, result) if self._stages[0].inputs == numbers else None

    def run(
        self,
        operands: Sequence[Array],
        result: Array,
        report: Report | None,
        factors: Array | None = None,
        resumable: Resumable | None = None,
    ) -> Exponent:
        """Buffered and copied operands, and the result, have an axis for each of `axes_of` their
        strides, and may be on the host. Of the others only the address matters. `report` is told
        how much of `Slices.total` is done. An exception in it stops the run. `factors` are as
        in `Runner.run`. It returns the power of two that a rescaled result was divided by."""
        slices, source, empty = self._slices, self._slices.source, self._backend.arrays.empty
        transfers = Transfers(source.promoted)
        if source.is_streamed:
            others = {number: empty(*slices.buffers[number]) for number in self._doubled}
            transfers = Streaming(source.promoted, self._backend, others)
        position = copy(self._start)
        with (
            np.errstate(all="ignore"),  # As in `numpy.einsum`, overflow is silent.
            closing(transfers),
            self._copies.made(operands, transfers) as (tensors, of_copies),
            self._sharing() as stream,
        ):
            tensors |= {number: operands[at] for at, number in self._not_copied}
            exponents, read = {-1: of_copies}, tensors.__getitem__
            fetches = self._fetches(tensors, position, transfers)
            tensors |= {
                each.result: empty(*slices.buffers[each.result]) for each in self._stages[:-1]
            }
            sums = [empty(*buffer) for buffer in slices.sums]
            gatherer = Gatherer(slices, position, result, sums, factors, transfers)
            first = gatherer.restore(resumable.restore()) if resumable else 0
            in_place = None if sums else _Cursor(result, slices.result, position, self._backend)
            extra = [None if sums else factors, *[report] * bool(slices.reported_terms)]
            *inner, (_, last_inputs, last, run_last) = (
                (each.stage.level, each.inputs, each.result, each.bound(stream, position))
                for each in self._stages
            )

            interval = self._chunks_per_report if report else self._chunks_per_wait
            countdown = 0 if first else interval
            for level in position.walk(first):
                for deepest, number, fetch in fetches:
                    if deepest < level:
                        break
                    tensors[number] = fetch()
                if not countdown:  # After the copies, which a GPU's last chunk can overlap.
                    countdown = interval
                    look()
                    wait_for(self._backend)
                    if report:
                        report(position.slices_before())
                    if resumable and level and resumable.is_due():
                        resumable.save(gatherer.state(level))
                for deepest, inputs, number, run in inner:
                    if deepest >= level:
                        exponents[number] = run(list(map(read, inputs)), tensors[number])
                target = in_place.here() if in_place else gatherer.target(level)
                exponents[last] = run_last(list(map(read, last_inputs)), target, *extra)
                exponent = sum(exponents.values()) if source.is_rescaled else 0
                if sums:
                    gatherer.take(exponent)
                countdown -= 1
            gatherer.finish()
        if report:
            wait_for(self._backend)
            report(slices.total)
        return gatherer.exponent if sums else exponent

    def _sharing(self) -> AbstractContextManager[Any]:
        nbytes = self._slices.shared_bytes
        return cast(Any, self._backend).sharing(nbytes) if nbytes else nullcontext()

    def _fetches(
        self, tensors: dict[int, Array], position: Position, transfers: Transfers
    ) -> list[tuple[int, int, Callable[[], Array]]]:
        """For each operand that chunks differ in or copy, innermost first: its level, its number,
        and a function that gives its chunk."""
        backend, slices = self._backend, self._slices

        def fill(number: int, array: Array, axes: tuple[int, ...], buffer: Array) -> Array:
            filled = transfers.fill(number, array[position.index(axes)], buffer)
            if number in self._conjugated:
                backend.arrays.conjugate(filled, out=filled)
            return filled

        fetches: list[tuple[int, int, Callable[[], Array]]] = []
        for level, (number, strides, *_) in self._fetched:
            if number in slices.source.buffered:
                buffer = backend.arrays.empty(*slices.buffers[number])
                fetch = partial(fill, number, tensors[number], axes_of(strides), buffer)
                fetches.append((level, number, fetch))
            else:
                fetches.append(
                    (level, number, _Cursor(tensors[number], strides, position, backend).here)
                )
        return sorted(fetches, key=lambda each: -each[0])


class _Cursor:
    """The address of a tensor's chunk, which follows a position."""

    def __init__(
        self, array: Array, strides: Strides, position: Position, backend: Backend
    ) -> None:
        self._position, self._origin = position, 0
        self._strides = [(label, strides[label]) for label in position.moving(strides)]
        self._at: Callable[[int], Array] = lambda _: array
        if self._strides and backend.device is not None:
            new, dtype, memory = backend.arrays.ndarray, array.dtype, array.data
            self._at = lambda offset: new((), dtype, memory + offset * dtype.itemsize)
        elif self._strides:
            reaches = [stride * (position.sizes[label] - 1) for label, stride in strides.items()]
            self._origin = -sum(reach for reach in reaches if reach < 0)
            lowest = view_by_strides(array, {0: -self._origin}, [2])[1:]
            # NumPy takes a contiguous array's start for a bound, which negative strides cross.
            lengths = [1 + sum(map(abs, reaches)), 2 if self._origin else 1]
            flat = view_by_strides(lowest, {0: 1, 1: 0}, lengths)
            self._at = lambda offset: flat[offset:]

    def here(self) -> Array:
        offset, spans = self._origin, self._position.spans
        for label, stride in self._strides:
            offset += spans[label].start * stride
        return self._at(offset)
