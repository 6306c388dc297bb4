"""Lower a problem with windows to a script, on top of any device's own lowering.

A window that stays in bounds is only strides. One that is read out of bounds is read from a copy
with margins: of the edges alone, or of the whole tensor where that costs less.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod

from einfold.planner.bind import Labels
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import (
    Problem,
    Schedule,
    Step,
    Strides,
    Tensor,
    dense_strides,
    layout_of,
)
from einfold.planner.pairing import Pairing, Windowing
from einfold.planner.passes.commands import (
    Action,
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
from einfold.planner.passes.regions import Access, Axis, Region
from einfold.planner.passes.windows.margins import Margined, margins_needed
from einfold.planner.passes.windows.split import disjoint_parts, most_taps
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.windows import Window
from einfold.planner.workspace import Workspace

Lower = Callable[[Problem], Schedule]

_ALIGNMENT = 256
_ELEMENTS_WORTH_A_KERNEL = 2**16  # A smaller copy is left to the array library.


def lower(problem: Problem, lower_plain: Lower) -> Schedule:
    """The schedule of a problem. Its `code` is a `Script`."""
    return _Lowering(problem, lower_plain).schedule()


class _Lowering:
    def __init__(self, problem: Problem, lower_plain: Lower) -> None:
        self._problem, self._lower_plain = problem, lower_plain
        self._dtype = working_dtype(problem.dtype)
        self._tensors = {tensor.number: (at, tensor) for at, tensor in enumerate(problem.operands)}
        self._workspace = Workspace(_ALIGNMENT)
        self._scratch: dict[int, int] = {}
        self._actions: list[Action] = []
        self._steps: dict[int, Step] = {}
        self._other_bytes = 0  # The most that any one action needs beyond the workspace.

    def schedule(self) -> Schedule:
        problem = self._problem
        for *earlier, root in _stages(problem.pairings):
            made = {pairing.result for pairing in earlier}
            numbers = [n for pairing in (*earlier, root) for n in pairing.inputs if n not in made]
            inputs = list(map(self._tensors.pop, numbers))
            if root is problem.pairings[-1]:
                target, strides = Slab(len(problem.operands), problem.dtype, 0), problem.result
            else:
                elements = prod(problem.sizes[label] for label in root.kept)
                target, strides = Slab(self._reserve(elements, self._dtype), self._dtype, 0), None
            if root.windowing:
                strides = self._add_windowed(root, root.windowing, inputs, target, strides)
            else:
                strides = self._add_plain((*earlier, root), inputs, target, strides)
            self._tensors[root.result] = target.buffer, Tensor(root.result, strides, target.dtype)
            self._release([buffer for buffer, _ in inputs])
        return Schedule(
            problem,
            tuple(self._steps[pairing.result] for pairing in problem.pairings),
            self._tensors[problem.pairings[-1].result][1].strides,
            self._workspace.size + self._other_bytes,
            Script(tuple(self._actions), self._scratch, self._workspace.size),
        )

    def _add_plain(
        self,
        pairings: tuple[Pairing, ...],
        inputs: Sequence[tuple[int, Tensor]],
        target: Slab,
        strides: Strides | None,
    ) -> Strides:
        tensors = tuple(tensor for _, tensor in inputs)
        problem = self._problem._replace(
            operands=tensors, pairings=pairings, dtype=target.dtype, result=strides
        )
        schedule = self._run(problem, [*(Slab(at, t.dtype, 0) for at, t in inputs), target])
        self._steps |= {step.pairing.result: step._replace(offset=None) for step in schedule.steps}
        return schedule.result

    def _add_windowed(
        self,
        pairing: Pairing,
        windowing: Windowing,
        inputs: Sequence[tuple[int, Tensor]],
        target: Slab,
        strides: Strides | None,
    ) -> Strides:
        sizes = self._problem.sizes
        labels = pairing.batch + pairing.rows + pairing.columns + pairing.summed
        # An axis of length 1 has no stride. Either input can keep its window in bounds.
        flat = {window.axis: 0 for window in windowing.read if sizes[window.axis] == 1}
        accesses = [
            Access(buffer, tensor.dtype, self._axes(tensor.strides, windowing.read))
            for buffer, tensor in inputs
        ]
        accesses[0] = accesses[0]._replace(axes=self._axes(flat, windowing.read) + accesses[0].axes)

        def region_for(strides: Strides) -> Region:
            every = {window.axis: 0 for window in windowing.written} | dict(strides)
            result = Access(target.buffer, target.dtype, self._axes(every, windowing.written))
            return Region({label: range(sizes[label]) for label in labels}, tuple(accesses), result)

        if strides is None:
            layout = self._layout(
                region_for(dense_strides(pairing.kept, sizes)), pairing.kept, windowing
            )
            strides = dense_strides(layout, sizes)
        region = region_for(strides)
        kernel = self._add_region(region)
        taps = most_taps(region) if isinstance(self._actions[-1], TapByTap) else 0
        offset = self._scratch.get(target.buffer)
        self._steps[pairing.result] = Step(pairing, kernel, layout_of(strides), offset, taps)
        return strides

    def _axes(self, strides: Strides, windows: Sequence[Window]) -> tuple[Axis, ...]:
        under = {window.axis: window for window in windows}
        axes = []
        for label, stride in strides.items():
            _, terms, offset, clamps = under.get(label) or Window(label, ((label, 1),), 0, False)
            moving = tuple(term for term in terms if term[1])
            axes.append(Axis(self._problem.sizes[label], stride, moving, offset, clamps))
        return tuple(axes)

    def _layout(self, region: Region, stored: Labels, windowing: Windowing) -> Labels:
        """The result's axes in the order that the device would choose for the main part."""
        parts = disjoint_parts(region)
        if not parts:
            return stored
        inputs = tuple(
            Margined(access, ranges, access.buffer, access.dtype).access
            if (ranges := margins_needed(access, parts[0].box))
            else access
            for access in parts[0].inputs
        )
        problem, _ = plain_problem(parts[0]._replace(inputs=inputs), self._problem)
        chosen = self._lower_plain(problem._replace(result=None)).result
        under = {window.axis: window.labels for window in windowing.written}

        def pace(axis: int) -> float:
            paces = [chosen[n] for n in under.get(axis, (axis,)) if n in chosen]
            return max(paces, default=float("inf"))

        return tuple(sorted(stored, key=pace, reverse=True))

    def _add_region(self, region: Region) -> str:
        """Returns the step's kernel in words."""
        parts, result = disjoint_parts(region), region.result
        if parts is None:
            self._actions.append(TapByTap(region))
            each = self._dtype.itemsize + tap_dtype(self._dtype).itemsize  # A product and a sum.
            self._other_bytes = max(self._other_bytes, whole(result).size * each)
            return "tap by tap"

        margined = None
        if any(axis.leaves(part.box) for part in parts for axis in part.result.axes):
            margined = self._with_margins(result, parts)
            parts = [_redirected(part, result, margined.access) for part in parts]
        written = whole(margined.access if margined else result)
        if sum(map(_elements_written, parts)) < written.size:
            self._actions.append(Clear(written))
        notes = [self._add_part(part) for part in parts][:1] or ["none: every term is left out"]
        if margined:
            self._actions += margined.folding()
            self._copy(margined.inside, margined.outside)
            self._release([margined.access.buffer])
            notes.append("written with margins")

        padded = {
            at
            for part in parts
            for at, access in enumerate(part.inputs)
            if any(axis.leaves(part.box) and not axis.clamps for axis in access.axes)
        }
        if padded and len(region.inputs) == 2 and self._dtype.kind in "fc":
            met = tuple(whole(region.inputs[1 - at]) for at in padded)
            self._actions.append(TapByTap(region, met))
        return ", ".join(notes + [f"in {len(parts)} parts"] * (len(parts) > 1))

    def _add_part(self, part: Region) -> str:
        inputs, copies = list(part.inputs), []
        for at, access in enumerate(inputs):
            if ranges := margins_needed(access, part.box):
                copies.append(self._reserve(prod(map(len, ranges)), access.dtype))
                copy = Margined(access, ranges, copies[-1], access.dtype)
                self._copy(copy.outside, copy.inside)
                self._actions += copy.filling()
                inputs[at] = copy.access
        problem, slabs = plain_problem(part._replace(inputs=tuple(inputs)), self._problem)
        schedule = self._run(problem, slabs, part)
        self._release(copies)
        return schedule.steps[0].kernel + ", read with margins" * bool(copies)

    def _with_margins(self, result: Access, parts: Sequence[Region]) -> Margined:
        ranges = []
        for at, axis in enumerate(result.axes):
            reaches = [range(axis.length), *(p.result.axes[at].reach(p.box) for p in parts)]
            ranges.append(range(min(r.start for r in reaches), max(r.stop for r in reaches)))
        buffer = self._reserve(prod(map(len, ranges)), self._dtype)
        return Margined(result, ranges, buffer, self._dtype)

    def _copy(self, source: Slab, target: Slab) -> None:
        if source.size < _ELEMENTS_WORTH_A_KERNEL:
            self._actions.append(Copy(source, target))
            return
        labels = tuple(at for at, length in enumerate(source.shape) if length > 1)
        problem = self._problem._replace(
            sizes=source.shape,
            operands=(Tensor(0, {n: source.strides[n] for n in labels}, source.dtype),),
            pairings=(Pairing((0,), 1, (), labels, (), ()),),
            dtype=target.dtype,
            result={n: target.strides[n] for n in labels},
            semiring=SUM_PRODUCT,
        )
        self._run(problem, [slab._replace(shape=(), strides=()) for slab in (source, target)])

    def _run(self, problem: Problem, slabs: Sequence[Slab], part: Region | None = None) -> Schedule:
        schedule = self._lower_plain(problem)
        self._actions.append(Run(schedule, tuple(slabs[:-1]), slabs[-1], part))
        self._other_bytes = max(self._other_bytes, schedule.peak_bytes)
        return schedule

    def _reserve(self, elements: int, dtype: DType) -> int:
        buffer = len(self._problem.operands) + 1 + len(self._scratch)
        self._scratch[buffer] = self._workspace.reserve(elements * dtype.itemsize)
        return buffer

    def _release(self, buffers: Sequence[int]) -> None:
        for buffer in buffers:
            if buffer in self._scratch:
                self._workspace.release(self._scratch[buffer])


def _stages(pairings: Sequence[Pairing]) -> Iterator[list[Pairing]]:
    """Each step with windows alone, and each subtree of plain steps together."""
    plain_inputs = {n for pairing in pairings if not pairing.windowing for n in pairing.inputs}
    waiting: dict[int, list[Pairing]] = {}
    for pairing in pairings:
        stage = [step for number in pairing.inputs for step in waiting.pop(number, ())] + [pairing]
        if not pairing.windowing and pairing.result in plain_inputs:
            waiting[pairing.result] = stage
        else:
            yield sorted(stage, key=lambda step: step.result)


def _redirected(part: Region, result: Access, stand_in: Access) -> Region:
    """A part that writes to the stand-in of its result."""
    axes = (
        new._replace(terms=own.terms, offset=own.offset + new.offset - old.offset)
        for own, old, new in zip(part.result.axes, result.axes, stand_in.axes)
    )
    return part._replace(result=stand_in._replace(axes=tuple(axes)))


def _elements_written(part: Region) -> int:
    return prod(len(part.box[n]) for n in {n for axis in part.result.axes for n, _ in axis.terms})
