"""Each step's route and its result's layout, one step after another."""

from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from einfold.planner.arithmetic import size_of
from einfold.planner.bind import Labels
from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.loops import LEFT, RIGHT, WARP, Loop
from einfold.planner.cuda.route import Route, RouteLaunch, Task, route_for
from einfold.planner.cuda.types import Number, Rounding, Types
from einfold.planner.lowering import Strides, dense_strides, layout_of
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import Semiring

_LEAST_LIBRARY_SIDE = 128  # A product at least this long each way is worth laying out for cuBLAS.


class GpuTensor(NamedTuple):
    number: int
    strides: Strides
    dtype: Number


class GpuProblem(NamedTuple):
    """The fields are those of `Problem`, in a form that compiled code can read."""

    sizes: Sequence[int]
    operands: Sequence[GpuTensor]
    pairings: Sequence[Pairing]
    dtype: Number
    result: Strides | None
    rounding: Rounding
    semiring: Semiring
    is_scaled: bool = False


class Steps:
    """The tensors so far. A buffer has its tensor's number, or if temporary a negative one."""

    def __init__(self, problem: GpuProblem, gpu: Gpu, in_graph: bool) -> None:
        self.tensors = {tensor.number: tensor for tensor in problem.operands}
        self.nbytes: dict[int, int] = {}
        """The size of each buffer in the workspace."""
        self._problem, self._gpu, self._in_graph = problem, gpu, in_graph
        self._value, self._last = problem.dtype.working, problem.pairings[-1].result
        self._intermediate = problem.dtype if problem.rounding.to_half else self._value
        self._readers = {n: pairing for pairing in problem.pairings for n in pairing.inputs}
        self._temporaries = 0

    def add(self, pairing: Pairing) -> tuple[Route, list[RouteLaunch]]:
        """Returns the step's route, and its launches with the numbers of their buffers."""
        inputs = sorted([self.tensors[n] for n in pairing.inputs], key=lambda n: -self._elements(n))
        is_last = pairing.result == self._last
        route = self._route(pairing, inputs, self._problem.result if is_last else None)
        if not is_last and route.microseconds < inf:
            given = layout_of(_strides_of(pairing, route))
            layout, saving = self._suited_to_reader(pairing.result, given)
            if layout != given:
                other = self._route(pairing, inputs, dense_strides(layout, self._problem.sizes))
                if other.microseconds < route.microseconds + saving:
                    route = other
        self.define(pairing, _strides_of(pairing, route), True)
        names = [0, inputs[0].number, inputs[-1].number, pairing.result]
        for nbytes in route.temporaries:
            self._temporaries += 1
            self.nbytes[-self._temporaries] = nbytes
            names.append(-self._temporaries)
        return route, [launch.renamed(names) for launch in route.launches]

    def define(self, pairing: Pairing, strides: Strides, in_memory: bool) -> None:
        """Give a step's result its strides, unless it is the last and has been given others."""
        problem, number = self._problem, pairing.result
        if number == self._last:
            self.tensors[number] = GpuTensor(number, problem.result or strides, problem.dtype)
            return
        dtype = self._intermediate if in_memory else self._value
        self.tensors[number] = GpuTensor(number, strides, dtype)
        if in_memory:
            self.nbytes[number] = self._elements(self.tensors[number]) * dtype.itemsize

    def _route(self, pairing: Pairing, inputs: list[GpuTensor], result: Strides | None) -> Route:
        problem, left, right = self._problem, inputs[0], inputs[-1]
        is_pair = len(inputs) == 2
        loops: list[Loop] = []
        for label in pairing.kept + pairing.summed:
            in_result = int(label not in pairing.summed) if result is None else result.get(label, 0)
            in_right = right.strides.get(label, 0) * is_pair
            loops.append(
                Loop(problem.sizes[label], left.strides.get(label, 0), in_right, in_result)
            )
        is_exact = left.dtype.is_half and right.dtype.is_half
        may_round = is_exact or problem.rounding.to_tf32
        tf32 = is_pair and self._value.real_bytes == 4 and may_round
        is_last = pairing.result == self._last
        dtype = problem.dtype if is_last else self._intermediate
        second, is_scaled = right.dtype if is_pair else None, is_last and problem.is_scaled
        types = Types(self._value, left.dtype, second, dtype, problem.semiring, tf32, is_scaled)
        moving: tuple[int, ...] | None = None
        if self._in_graph:
            are_operands = [each.number not in self.nbytes for each in inputs]
            moving = tuple([side for side, is_so in zip((LEFT, RIGHT), are_operands) if is_so])
        return route_for(Task(tuple(loops), types, result is not None, moving), self._gpu)

    def _suited_to_reader(self, number: int, layout: Labels) -> tuple[Labels, float]:
        """A layout near to `layout` that the next step reads well, and the time it might save."""
        reader, sizes = self._readers[number], self._problem.sizes
        side = min(size_of(group, sizes) for group in (reader.rows, reader.columns, reader.summed))
        if side < 8 or size_of(layout, sizes) < WARP * 1024:
            return layout, 0.0
        saving = copy_microseconds(2 * size_of(layout, sizes) * self._intermediate.itemsize) / 2
        batch = [label for label in layout if label in reader.batch]
        others = [label for label in layout if label not in reader.batch]
        if side < _LEAST_LIBRARY_SIDE:
            # Tiles gather any layout, as long as batch labels do not break up the sectors.
            strides = dense_strides(layout, sizes)
            is_fine = all(strides[label] >= WARP // 2 for label in batch)
            return (layout, 0.0) if is_fine else (tuple(batch + others), saving)
        kept = [label for label in others if label not in reader.summed]
        summed = [label for label in others if label in reader.summed]
        for sibling in reader.inputs:
            if sibling in self.tensors:
                summed = [n for n in layout_of(self.tensors[sibling].strides) if n in reader.summed]
        matrix = kept + summed if others[-1] in reader.summed else summed + kept
        return tuple(batch + matrix), saving

    def _elements(self, tensor: GpuTensor) -> int:
        return prod([self._problem.sizes[n] for n, stride in tensor.strides.items() if stride])


def _strides_of(pairing: Pairing, route: Route) -> Strides:
    return {label: stride for label, stride in zip(pairing.kept, route.result)}  # noqa: C416
