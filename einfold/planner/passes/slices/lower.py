"""Lower each part of a sliced problem, and add up the memory that they really need."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule, Step, Strides, Tensor, dense_strides
from einfold.planner.passes.slices.split import (
    Sliceable,
    Widths,
    axes_of,
    packed,
    part_of,
    restrict,
    sizes_within,
    split,
    turns,
)
from einfold.planner.passes.target import Target

_GPU_GRANULE_BYTES = 512  # CuPy's pool rounds every allocation up to this.
_ADDRESS_BYTES = 8


class Buffer(NamedTuple):
    elements: int
    dtype: DType


class Slices(NamedTuple):
    """A lowered sliced problem. An executor runs it and decides nothing."""

    source: Sliceable
    widths: Widths
    """In the order of the loops."""
    once: tuple[Schedule, ...]
    """The subtrees that no slice changes."""
    passes: Mapping[tuple[int, ...], Schedule]
    """By the extents of the `ragged` labels. The first has their full widths."""
    ragged: Labels
    """The labels whose last turn is narrower."""
    result: Strides
    buffers: Mapping[int, Buffer]
    """By tensor: the copied operands, a piece of each staged one, and the results of `once`."""
    sums: tuple[Buffer, ...]
    """A pass's result, then the running sums. With none, a pass writes the result in place."""
    peak_bytes: int

    @property
    def full_pass(self) -> Schedule:
        return next(iter(self.passes.values()))

    @property
    def steps(self) -> tuple[Step, ...]:
        """In the order in which they run, with the labels that they have in the whole problem."""
        whole = {pairing.result: pairing for pairing in self.source.problem.pairings}
        steps = []
        for step in (step for each in (*self.once, self.full_pass) for step in each.steps):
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

    known = {tensor.number: tensor for tensor in problem.operands}
    buffers = {
        number: Buffer(stored_elements(known[number], widest), known[number].dtype)
        for number in source.staged
    }
    buffers |= {n: Buffer(stored_elements(known[n], sizes), known[n].dtype) for n in source.copied}
    subtrees, repeated = split(problem, widths)
    once = []
    for pairings in subtrees:
        once.append(
            target.lower(part_of(problem, pairings, known)._replace(dtype=working, result=None))
        )
        root = pairings[-1]
        known[root.result] = Tensor(root.result, once[-1].result, working)
        buffers[root.result] = Buffer(_count(root.kept, sizes), working)

    count = sum_buffers(source, widths)
    dtype = working if count > 1 else problem.dtype
    sums = (Buffer(_count(source.kept, widest), dtype),) * count
    every = part_of(problem, repeated, known)._replace(dtype=dtype, result=result)
    ragged = tuple(label for label, width in widths.items() if sizes[label] % width)
    passes = {}
    for extents in product(*((widths[n], sizes[n] % widths[n]) for n in ragged)):
        one = restrict(every, widths | dict(zip(ragged, extents)))
        passes[extents] = target.lower(_in_buffers(one, source.staged, bool(sums)))

    held = [each.elements * each.dtype.itemsize for each in (*buffers.values(), *sums)]
    workspaces = [schedule.peak_bytes for schedule in (*once, *passes.values())]
    if target.is_gpu:  # Each schedule's graph keeps a workspace, and a table of addresses after it.
        workspaces = [n + _ADDRESS_BYTES * (len(problem.operands) + 2) for n in workspaces]
        peak = sum(turns(n, _GPU_GRANULE_BYTES) * _GPU_GRANULE_BYTES for n in held + workspaces)
    elif any(pairing.windowing for pairing in problem.pairings):
        peak = sum(held + workspaces)  # Each one's memory is kept for its next run.
    else:  # They take turns in one workspace.
        peak = sum(held) + max(workspaces)
    return Slices(source, widths, tuple(once), passes, ragged, result, buffers, sums, peak)


def terms_per_sum(problem: Problem) -> int:
    """A running sum takes this many terms and is then added to the next, so that rounding grows
    with the logarithm of the number of passes. `numpy.sum` starts pairing at 128. A sum that is
    kept as its logarithm has fewer digits to spare."""
    return 4 if problem.semiring.add == "logaddexp" else 256


def sum_buffers(source: Sliceable, widths: Widths) -> int:
    """How many buffers it takes to add up the passes and deliver the total."""
    sizes, kept = source.problem.sizes, source.kept
    terms = prod([turns(sizes[n], width) for n, width in widths.items() if n not in kept])
    if terms == 1:
        return int(source.stages_result)
    if working_dtype(source.problem.dtype).kind not in "fc":
        return 2
    return 1 + turns((terms - 1).bit_length(), terms_per_sum(source.problem).bit_length() - 1)


def _result_strides(source: Sliceable, widths: Widths) -> Strides:
    """If there is a choice, each pass fills one stretch of memory."""
    strides = source.problem.result
    assert strides is not None
    if not source.is_layout_free:
        return strides
    layout = sorted(axes_of(strides), key=lambda label: label not in widths)
    return dense_strides(layout, source.problem.sizes)


def _in_buffers(problem: Problem, staged: frozenset[int], has_sums: bool) -> Problem:
    assert problem.result is not None
    return problem._replace(
        operands=tuple(
            tensor._replace(strides=packed(tensor.strides, problem.sizes))
            if tensor.number in staged
            else tensor
            for tensor in problem.operands
        ),
        result=packed(problem.result, problem.sizes) if has_sums else problem.result,
    )


def stored_elements(tensor: Tensor, sizes: Sequence[int]) -> int:
    return _count(axes_of(tensor.strides), sizes)


def _count(labels: Iterable[int], sizes: Sequence[int]) -> int:
    return prod([sizes[label] for label in labels])
