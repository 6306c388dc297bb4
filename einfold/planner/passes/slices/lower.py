"""Lower the subtrees and the chunks of a sliced problem, and add up their real memory."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up
from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule, Step, Strides, Tensor, dense_strides
from einfold.planner.passes.slices.split import (
    Sliceable,
    Widths,
    axes_of,
    packed,
    restrict,
    sizes_within,
    split,
    subproblem,
)
from einfold.planner.passes.target import Target

MOST_RAGGED = 3  # Labels whose last chunk is narrower. Each doubles the number of schedules.
_GPU_GRANULE_BYTES = 512  # CuPy's pool rounds every allocation up to this.
_ADDRESS_BYTES = 8


class Buffer(NamedTuple):
    elements: int
    dtype: DType


class Slices(NamedTuple):
    """A lowered sliced problem. An executor runs it and decides nothing."""

    source: Sliceable
    widths: Widths
    """They are in the order of the loops."""
    once: tuple[Schedule, ...]
    """The subtrees that no slice changes."""
    chunks: Mapping[tuple[int, ...], Schedule]
    """A schedule for each extent of the `ragged` labels. The first has their full widths."""
    ragged: Labels
    """The labels whose last chunk is narrower."""
    result: Strides
    buffers: Mapping[int, Buffer]
    """By tensor: the copied operands, a chunk of each buffered one, and the results of `once`."""
    sums: tuple[Buffer, ...]
    """A chunk's result, then the running sums. With none, a chunk writes the result in place."""
    peak_bytes: int
    reported_terms: int = 0
    """If its one chunk has checkpoints, these count up to this number."""

    @property
    def total(self) -> int:
        """What its progress counts up to."""
        sizes = self.source.problem.sizes
        return self.reported_terms or prod([sizes[label] for label in self.widths])

    @property
    def full_chunk(self) -> Schedule:
        return next(iter(self.chunks.values()))

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps in the order in which they run, with their labels in the whole problem."""
        whole = {pairing.result: pairing for pairing in self.source.problem.pairings}
        steps = []
        for step in (step for each in (*self.once, self.full_chunk) for step in each.steps):
            pairing = whole[step.pairing.result]
            fixed = (label for label in pairing.kept if self.widths.get(label) == 1)
            steps.append(step._replace(pairing=pairing, layout=(*fixed, *step.layout)))
        return tuple(steps)


def lower_slices(source: Sliceable, widths: Widths, target: Target) -> Slices:
    problem = source.problem
    sizes, working = problem.sizes, working_dtype(problem.dtype)
    result = _result_strides(source, widths)
    widths = {label: widths[label] for label in source.loops(widths)}
    widest = sizes_within(sizes, widths)

    filled = source.buffered | source.copied  # These are conjugated as they are copied.
    known = {
        tensor.number: tensor._replace(is_conjugated=False) if tensor.number in filled else tensor
        for tensor in problem.operands
    }
    buffers = {
        number: Buffer(stored_elements(known[number], widest), known[number].dtype)
        for number in source.buffered
    }
    buffers |= {n: Buffer(stored_elements(known[n], sizes), known[n].dtype) for n in source.copied}
    subtrees, repeated = split(problem, widths)
    once = []
    for pairings in subtrees:
        own = subproblem(problem, pairings, known)
        once.append(target.lower(own._replace(dtype=working, result=None, is_scaled=False)))
        root = pairings[-1]
        known[root.result] = Tensor(root.result, once[-1].result, working)
        buffers[root.result] = Buffer(_count(root.kept, sizes), working)

    addends = prod(
        [divide_up(sizes[n], width) for n, width in widths.items() if n not in source.kept]
    )
    count = sum_buffers(source, addends)
    dtype = working if count > 1 else problem.dtype
    sums = (Buffer(_count(source.kept, widest), dtype),) * count
    every = subproblem(problem, repeated, known)._replace(dtype=dtype, result=result)
    every = every._replace(is_scaled=problem.is_scaled and not sums)  # Else their total is.
    ragged = tuple(label for label, width in widths.items() if sizes[label] % width)
    chunks = {}
    for extents in product(*((widths[n], sizes[n] % widths[n]) for n in ragged)):
        one = restrict(every, widths | dict(zip(ragged, extents)))
        chunks[extents] = target.lower(_in_buffers(one, source.buffered, bool(sums)))

    held = [each.elements * each.dtype.itemsize for each in (*buffers.values(), *sums)]
    workspaces = [schedule.peak_bytes for schedule in (*once, *chunks.values())]
    if target.is_gpu:  # Each schedule's graph keeps a workspace, and a table of addresses after it.
        workspaces = [n + _ADDRESS_BYTES * (len(problem.operands) + 2) for n in workspaces]
        peak = sum(divide_up(n, _GPU_GRANULE_BYTES) * _GPU_GRANULE_BYTES for n in held + workspaces)
    elif target.needs_commands(problem):
        peak = sum(held + workspaces)  # Each one's memory is kept for its next run.
    else:  # They use one workspace, one after another.
        peak = sum(held) + max(workspaces)
    return Slices(source, widths, tuple(once), chunks, ragged, result, buffers, sums, peak)


def terms_per_sum(problem: Problem) -> int:
    """A running sum takes this many terms and is then added to the next, so that rounding grows
    with the logarithm of the number of chunks. `numpy.sum` starts pairing at 128. A sum that is
    kept as its logarithm has fewer digits to spare."""
    return 4 if problem.semiring.add == "logaddexp" else 256


def sum_buffers(source: Sliceable, addends: int) -> int:
    """How many buffers it takes to add up this many chunks and deliver the total."""
    if addends == 1:
        return source.buffers_result * (1 + source.problem.is_scaled)  # Scaling takes a spare.
    if working_dtype(source.problem.dtype).kind not in "fc":
        return 2
    return 1 + divide_up((addends - 1).bit_length(), terms_per_sum(source.problem).bit_length() - 1)


def _result_strides(source: Sliceable, widths: Widths) -> Strides:
    """The result's strides. If there is a choice, each chunk fills one stretch of memory."""
    strides = source.problem.result
    assert strides is not None
    if not source.is_layout_free:
        return strides
    layout = sorted(axes_of(strides), key=lambda label: label not in widths)
    return dense_strides(layout, source.problem.sizes)


def _in_buffers(problem: Problem, buffered: frozenset[int], has_sums: bool) -> Problem:
    assert problem.result is not None
    return problem._replace(
        operands=tuple(
            tensor._replace(strides=packed(tensor.strides, problem.sizes))
            if tensor.number in buffered
            else tensor
            for tensor in problem.operands
        ),
        result=packed(problem.result, problem.sizes) if has_sums else problem.result,
    )


def stored_elements(tensor: Tensor, sizes: Sequence[int]) -> int:
    return _count(axes_of(tensor.strides), sizes)


def _count(labels: Iterable[int], sizes: Sequence[int]) -> int:
    return prod([sizes[label] for label in labels])
