"""Lower the stages of a sliced problem, and add up their real memory."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import divide_up, round_up, size_of
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import (
    Problem,
    Schedule,
    Step,
    Strides,
    Tensor,
    axes_of,
    dense_strides,
    layout_of,
    packed,
)
from einfold.planner.passes.rescaling import lower_rescaled
from einfold.planner.passes.slices.boxes import (
    followers,
    read_windows,
    restrict,
    sizes_within,
    with_axes,
)
from einfold.planner.passes.slices.disk import elements_in_transit
from einfold.planner.passes.slices.overheads import overheads_of
from einfold.planner.passes.slices.split import (
    Sliceable,
    Widths,
    levels_of,
    runs_by_level,
    split,
    subproblem,
)
from einfold.planner.passes.target import Target

_GPU_GRANULE_BYTES = 512  # CuPy's pool rounds every allocation up to this.
_ADDRESS_BYTES = 8


class Buffer(NamedTuple):
    elements: int
    dtype: DType


class Stage(NamedTuple):
    """A subtree that runs again whenever one of the loops around it advances."""

    level: int
    """How many loops are around it."""
    uneven: Mapping[int, Sequence[int]]
    """The `unlike_starts` of each label whose chunks are not all alike."""
    schedules: Mapping[tuple[int, ...], Schedule]
    """One for each combination of those starts. The first is that of most chunks."""

    @property
    def usual(self) -> Schedule:
        return next(iter(self.schedules.values()))

    @property
    def result(self) -> int:
        return self.usual.problem.pairings[-1].result


class Slices(NamedTuple):
    """A lowered sliced problem. An executor runs it and decides nothing."""

    source: Sliceable
    widths: Widths
    stages: tuple[Stage, ...]
    """In the order in which they run. The last makes a chunk's result."""
    result: Strides
    buffers: Mapping[int, Buffer]
    """By tensor: the copied operands, and a chunk of each buffered one or stage's result."""
    sums: tuple[Buffer, ...]
    """A chunk's result, then the running sums. With none, a chunk writes the result in place."""
    peak_bytes: int
    shared_bytes: int = 0
    """If its stages take turns in one workspace on a GPU, the size of that."""
    reported_terms: int = 0
    """If its one chunk has checkpoints, these count up to this number."""

    @property
    def total(self) -> int:
        """What its progress counts up to."""
        return self.reported_terms or size_of(self.widths, self.source.problem.sizes)

    @property
    def levels(self) -> dict[int, int]:
        """The level of each step's stage, by the step's result."""
        return {s.pairing.result: each.level for each in self.stages for s in each.usual.steps}

    @property
    def terms(self) -> int:
        """About how many terms all its chunks add up."""
        runs = runs_by_level(self.source.problem.sizes, self.widths)
        return sum(
            runs[stage.level] * pairing.terms(stage.usual.problem.sizes)
            for stage in self.stages
            for pairing in stage.usual.problem.pairings
        )

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps in the order in which they run, with their labels in the whole problem."""
        whole = {pairing.result: pairing for pairing in self.source.problem.pairings}
        steps = []
        for step in (step for stage in self.stages for step in stage.usual.steps):
            pairing, present = whole[step.pairing.result], set(step.layout)
            fixed = (label for label in pairing.kept if label not in present)
            steps.append(step._replace(pairing=pairing, layout=(*fixed, *step.layout)))
        return tuple(steps)


def unlike_starts(source: Sliceable, label: int, width: int) -> list[int]:
    """Where the chunks of a label start that need schedules of their own: first one that stands for
    all full chunks without padding, then those that are narrower or meet a window's padding."""
    size = source.problem.sizes[label]
    interior = source.interiors.get(label, range(size))
    first = min(round_up(interior.start, width), size)
    end = max(interior.stop // width * width, first)
    return [*range(first, end, width)[:1], *range(0, first, width), *range(end, size, width)]


def lower_slices(source: Sliceable, widths: Widths, target: Target) -> Slices:
    problem, widths = source.problem, source.loops(widths)
    sizes, working = problem.sizes, working_dtype(problem.dtype)
    widest = sizes_within(sizes, widths, read_windows(problem.pairings))
    if source.is_rescaled and widths:  # Each block of the result has an exponent of its own.
        source = source._replace(buffers_result=True)

    filled = source.buffered | source.copied  # These are conjugated as they are copied.
    known = {
        tensor.number: tensor._replace(is_conjugated=False) if tensor.number in filled else tensor
        for tensor in problem.operands
    }
    buffers = {n: Buffer(stored_elements(known[n], sizes), known[n].dtype) for n in source.copied}
    for number in source.buffered:
        buffers[number] = Buffer(stored_elements(known[number], widest), known[number].dtype)

    addends = prod(
        [divide_up(sizes[n], width) for n, width in widths.items() if n not in source.kept]
    )
    count = sum_buffers(source, addends)
    dtype = working if count > 1 else problem.dtype
    sums = (Buffer(size_of(source.kept, widest), dtype),) * count
    result = _result_strides(source, widths)

    stages: list[Stage] = []
    in_buffers = set(source.buffered)
    *inner, (last_level, last) = split(problem, widths, overheads_of(target.is_gpu))
    for level, pairings in inner:
        own = subproblem(problem, pairings, known)
        own = own._replace(dtype=working, result=None, is_scaled=False)
        stages.append(_lower_stage(source, widths, level, own, in_buffers, True, target))
        root = pairings[-1]
        known[root.result] = Tensor(root.result, _laid_out_as(stages[-1].usual, own), working)
        buffers[root.result] = Buffer(size_of(root.kept, widest), working)
        in_buffers.add(root.result)
    own = subproblem(problem, last, known)._replace(dtype=dtype, result=result)
    own = own._replace(is_scaled=problem.is_scaled and not sums)  # Else their total is.
    stages.append(_lower_stage(source, widths, last_level, own, in_buffers, bool(sums), target))

    held = [*buffers.values(), *sums, *(buffers[n] for n in doubled_operands(source, widths))]
    held.append(_in_transit(source, widest))
    if source.is_rescaled and target.is_gpu:  # Each tensor's largest magnitude.
        held.append(Buffer(len(problem.operands) + len(problem.pairings), working))
    schedules = [schedule for stage in stages for schedule in stage.schedules.values()]
    workspaces = _workspaces(source, schedules, target)
    granule = _GPU_GRANULE_BYTES if target.is_gpu else 1
    nbytes = (*(each.elements * each.dtype.itemsize for each in held), *workspaces)
    peak = sum(round_up(each, granule) for each in nbytes)
    has_several = widths or source.is_rescaled  # Schedules.
    shared = workspaces[0] if target.is_gpu and has_several and _takes_turns(source, target) else 0
    return Slices(source, widths, tuple(stages), result, buffers, sums, peak, shared)


def doubled_operands(source: Sliceable, widths: Widths) -> list[int]:
    """The operands that have a second buffer, to upload a chunk while the last one is in use.
    They are those of the innermost loop. The others change too seldom to be worth the memory."""
    levels = levels_of(source.problem, widths) if source.is_streamed else {}
    return [number for number in source.buffered if levels.get(number) == (len(widths) or -1)]


def _in_transit(source: Sliceable, widest: Sequence[int]) -> Buffer:
    """What the libraries of arrays on disk allocate. They read or write one at a time."""
    counts = (
        elements_in_transit(grains, {label: widest[label] for label in grains})
        for grains in source.grains.values()
        if not source.is_streamed  # Then it is not on the device.
    )
    return Buffer(max(counts, default=0), source.problem.dtype)


def _lower_stage(
    source: Sliceable,
    widths: Widths,
    level: int,
    problem: Problem,
    in_buffers: Collection[int],
    is_packed: bool,
    target: Target,
) -> Stage:
    """`problem` is the stage over all indices. If it has no strides for its result, its usual
    chunk chooses the layout for the others."""
    sizes, windows = problem.sizes, read_windows(source.problem.pairings)
    following = followers(source.problem.pairings)
    labels = {label for tensor in problem.operands for label in tensor.strides}
    starts = {
        label: unlike_starts(source, label, width)
        for label, width in widths.items()
        if label in labels or not labels.isdisjoint(following.get(label, ()))
    }
    uneven = {label: each for label, each in starts.items() if len(each) > 1}
    schedules: dict[tuple[int, ...], Schedule] = {}
    for corner in product(*uneven.values()):
        at = {label: each[0] for label, each in starts.items()} | dict(zip(uneven, corner))
        box = {n: range(start, min(start + widths[n], sizes[n])) for n, start in at.items()}
        one = _in_buffers(restrict(problem, with_axes(box, windows, sizes)), in_buffers, is_packed)
        if source.is_rescaled:  # Only copies and stages' results are known to be in range.
            unknown = {tensor.number for tensor in source.problem.operands} - source.copied
            schedules[corner] = lower_rescaled(one, target, unknown, source.small)
        else:
            schedules[corner] = target.lower(one)
        if problem.result is None:
            problem = problem._replace(result=_laid_out_as(schedules[corner], problem))
    return Stage(level, uneven, schedules)


def _laid_out_as(chunk: Schedule, problem: Problem) -> Strides:
    """Strides for the problem's whole result, in the order of those that one of its chunks has."""
    fixed = [label for label in problem.pairings[-1].kept if label not in chunk.result]
    return dense_strides((*fixed, *layout_of(chunk.result)), problem.sizes)


def _workspaces(source: Sliceable, schedules: Sequence[Schedule], target: Target) -> list[int]:
    """The sizes of those that are alive at once."""
    # On a GPU a table of addresses follows each.
    per_array, others = _ADDRESS_BYTES * target.is_gpu, 2 + source.is_rescaled
    sizes = [
        each.peak_bytes + per_array * (len(each.problem.operands) + others) for each in schedules
    ]
    if _takes_turns(source, target):
        return [max(sizes)]
    if source.is_rescaled and not target.is_gpu and len(schedules) > 1:
        return [max(sizes), *(each.code.quick.code.workspace_bytes for each in schedules)]
    return sizes


def _takes_turns(source: Sliceable, target: Target) -> bool:
    """Whether all schedules use one workspace. A list of commands keeps one of its own."""
    if source.is_rescaled:
        return target.rescales(source.problem)
    return not target.needs_commands(source.problem)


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


def _in_buffers(problem: Problem, buffered: Collection[int], is_packed: bool) -> Problem:
    """The problem with its buffered operands, and its result if that `is_packed`, without gaps."""
    return problem._replace(
        operands=tuple(
            tensor._replace(strides=packed(tensor.strides, problem.sizes))
            if tensor.number in buffered
            else tensor
            for tensor in problem.operands
        ),
        result=problem.result and packed(problem.result, problem.sizes)
        if is_packed
        else problem.result,
    )


def stored_elements(tensor: Tensor, sizes: Sequence[int]) -> int:
    return size_of(axes_of(tensor.strides), sizes)
