"""Lower one step to commands, a region at a time.

A window that stays in bounds is only strides. One that is read out of bounds is read from a copy
with margins: of the edges alone, or of the whole tensor where that costs less.
"""

from collections.abc import Sequence
from itertools import product
from math import prod

from einfold.planner.bind import Labels
from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Step, Strides, dense_strides, layout_of
from einfold.planner.pairing import Windowing
from einfold.planner.passes.builder import Builder
from einfold.planner.passes.commands import (
    Clear,
    Combine,
    Repair,
    TapByTap,
    View,
    plain_problem,
    tap_dtype,
    view_of,
)
from einfold.planner.passes.pieces import piece_widths
from einfold.planner.passes.regions import Access, Axis, Region
from einfold.planner.passes.windows.margins import Margined, margins_needed
from einfold.planner.passes.windows.split import disjoint_regions, in_bands, most_taps
from einfold.planner.passes.windows.support import extremes
from einfold.planner.windows import Window

_NO_WINDOWS = Windowing((), (), (), ())


def add_step(builder: Builder, problem: Problem, views: Sequence[View]) -> tuple[Step, Strides]:
    """Add the commands of a problem that has one step, on its inputs and then its result. Returns
    how the step runs, and the result's strides."""
    (pairing,), strides = problem.pairings, problem.result
    if strides is None:
        trial = _region(problem, views, dense_strides(pairing.kept, problem.sizes))
        strides = dense_strides(_layout(builder, problem, trial), problem.sizes)
    region = _region(problem, views, strides)
    add = _add_scaled if problem.is_scaled else _add_whole
    kernel, taps = add(builder, region, region.terms)
    offset = builder.scratch.get(region.result.buffer)
    return Step(pairing, kernel, layout_of(strides), offset, taps), strides


def _add_scaled(builder: Builder, region: Region, terms: int) -> tuple[str, int]:
    """`_add_whole` for a piece of the result at a time, which is then combined with its place."""
    result, working = region.result, working_dtype(builder.problem.dtype)
    whole = view_of(result)
    layout = layout_of(dict(enumerate(whole.strides)))
    # Terms that fall past a clamped axis land on its ends, so it cannot be cut.
    lengths = {at: whole.shape[at] for at in layout if not result.axes[at].clamps}
    widths = dict(enumerate(whole.shape)) | piece_widths(lengths, whole.size)
    size = prod(widths.values())
    buffers = [builder.reserve(size, working) for _ in range(1 + (result.dtype != working))]
    corners = list(product(*(range(0, n, widths[at]) for at, n in enumerate(whole.shape))))
    notes = []
    for number, corner in enumerate(corners):
        target = whole
        for at, start in enumerate(corner):
            target = target.cut(at, start, min(start + widths[at], whole.shape[at]))
        strides = dense_strides(layout, target.shape)
        axes = tuple(
            axis._replace(length=target.shape[at], stride=strides[at], offset=axis.offset - start)
            for at, (axis, start) in enumerate(zip(result.axes, corner))
        )
        piece, *spare = (Access(buffer, working, axes) for buffer in buffers)
        share = (terms + number) // len(corners)
        notes.append(_add_whole(builder, region._replace(result=piece), share))
        builder.commands.append(Combine(view_of(piece), target, view_of(*spare) if spare else None))
    builder.release(buffers)
    kernel, taps = notes[0]
    return f"{kernel}, scaled in {len(corners)} piece(s)", taps


def _add_whole(builder: Builder, region: Region, terms: int) -> tuple[str, int]:
    """Add the commands that write the region's result, and count `terms` as progress. Returns the
    kernel in words, and the most taps that it may add one by one."""
    regions, working = disjoint_regions(region), working_dtype(builder.problem.dtype)
    suspects = sorted({at for each in regions or () for at in each.times_padding})
    # Nothing can tell afterwards what a Python object has made of zero.
    if regions is None or (suspects and working.kind == "O"):
        builder.commands.append(TapByTap(region))
        each = working.itemsize + tap_dtype(working).itemsize  # A product and a sum.
        builder.allow(view_of(region.result).size * each)
        builder.count(terms)
        return "tap by tap", most_taps(region)
    kernel = _add_regions(builder, region.result, regions, terms)
    if not suspects or working.kind not in "fc":
        return kernel, 0
    builder.commands.append(Repair(region, tuple(view_of(region.inputs[at]) for at in suspects)))
    return kernel, most_taps(region)


def _region(problem: Problem, views: Sequence[View], result_strides: Strides) -> Region:
    (pairing,), sizes = problem.pairings, problem.sizes
    windowing = pairing.windowing or _NO_WINDOWS

    def access(view: View, strides: Strides, windows: Sequence[Window]) -> Access:
        under, axes = {window.axis: window for window in windows}, []
        for label, stride in strides.items():
            _, terms, offset, clamps = under.get(label) or Window(label, ((label, 1),), 0, False)
            moving = tuple(term for term in terms if term[1])
            axes.append(Axis(sizes[label], stride, moving, offset, clamps))
        return Access(view.buffer, view.dtype, tuple(axes))

    # An axis of length 1 has no stride. Either input can keep its window in bounds.
    flat = {window.axis: 0 for window in windowing.read if sizes[window.axis] == 1}
    first, *others = (dict(tensor.strides) for tensor in problem.operands)
    written = {window.axis: 0 for window in windowing.written} | dict(result_strides)
    labels = pairing.batch + pairing.rows + pairing.columns + pairing.summed
    return Region(
        {label: range(sizes[label]) for label in labels},
        tuple(access(*each, windowing.read) for each in zip(views, (flat | first, *others))),
        access(views[-1], written, windowing.written),
        tuple(Axis(max(extremes(c, sizes)[1], 0) + 1, 0, *c) for c in windowing.conditions),
        tuple(at for at, tensor in enumerate(problem.operands) if tensor.is_conjugated),
    )


def _layout(builder: Builder, problem: Problem, region: Region) -> Labels:
    """The result's axes, in the order that the device would choose for the main region."""
    (pairing,), regions = problem.pairings, disjoint_regions(region)
    if not regions:
        return pairing.kept
    inputs = tuple(
        Margined(access, ranges, access.buffer, access.dtype).access
        if (ranges := margins_needed(access, regions[0].box))
        else access
        for access in regions[0].inputs
    )
    main, _ = plain_problem(regions[0]._replace(inputs=inputs), builder.problem)
    chosen = builder.lower_plain(main._replace(result=None)).result
    under = {window.axis: window.labels for window in (pairing.windowing or _NO_WINDOWS).written}

    def stride(axis: int) -> float:
        strides = [chosen[n] for n in under.get(axis, (axis,)) if n in chosen]
        return max(strides, default=float("inf"))

    return tuple(sorted(pairing.kept, key=stride, reverse=True))


def _add_regions(builder: Builder, result: Access, regions: Sequence[Region], terms: int) -> str:
    """Add the commands of a step's disjoint regions, and return its kernel in words."""
    margined = None
    regions = [band for each in regions for band in in_bands(each, builder.terms_per_report)]
    if any(axis.leaves(each.box) for each in regions for axis in each.result.axes):
        margined = _with_margins(builder, result, regions)
        regions = [_redirected(each, result, margined.access) for each in regions]
    written = view_of(margined.access if margined else result)
    if sum(map(_elements_written, regions)) < written.size:
        builder.commands.append(Clear(written))
    kernels, all_terms = [], sum(each.terms for each in regions)
    for each in regions:
        kernels.append(_add_region(builder, each))
        builder.count(terms * each.terms // all_terms)  # Splitting adds and drops terms.
    notes = kernels[:1] or ["none: every term is left out"]
    if margined:
        builder.commands += margined.folding()
        builder.copy(margined.inside, margined.outside)
        builder.release([margined.access.buffer])
        notes.append("written with margins")
    return ", ".join(notes + [f"in {len(regions)} regions"] * (len(regions) > 1))


def _add_region(builder: Builder, region: Region) -> str:
    inputs, copies = list(region.inputs), []
    for at, access in enumerate(inputs):
        if ranges := margins_needed(access, region.box):
            copies.append(builder.reserve(prod(map(len, ranges)), access.dtype))
            copy = Margined(access, ranges, copies[-1], access.dtype)
            builder.copy(copy.outside, copy.inside)
            builder.commands += copy.filling()
            inputs[at] = copy.access
    problem, views = plain_problem(region._replace(inputs=tuple(inputs)), builder.problem)
    schedule = builder.contract(problem, views, region)
    builder.release(copies)
    return schedule.steps[0].kernel + ", read with margins" * bool(copies)


def _with_margins(builder: Builder, result: Access, regions: Sequence[Region]) -> Margined:
    ranges, dtype = [], working_dtype(result.dtype)
    for at, axis in enumerate(result.axes):
        reaches = [range(axis.length), *(r.result.axes[at].reach(r.box) for r in regions)]
        ranges.append(range(min(r.start for r in reaches), max(r.stop for r in reaches)))
    return Margined(result, ranges, builder.reserve(prod(map(len, ranges)), dtype), dtype)


def _redirected(region: Region, result: Access, margined: Access) -> Region:
    """The region, writing to the copy of its result that has margins."""
    axes = (
        new._replace(terms=own.terms, offset=own.offset + new.offset - old.offset)
        for own, old, new in zip(region.result.axes, result.axes, margined.axes)
    )
    return region._replace(result=margined._replace(axes=tuple(axes)))


def _elements_written(region: Region) -> int:
    return prod(len(region.box[label]) for label in region.kept)
