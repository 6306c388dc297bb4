"""From a problem to launches: choose each step's route and layout, then merge and arrange them."""

from collections.abc import Mapping
from itertools import count
from math import prod

from einfold.planner.bind import Labels
from einfold.planner.cuda import merging
from einfold.planner.cuda.cost import Gpu, copy_microseconds
from einfold.planner.cuda.gemm import SCRATCH_BYTES, Gemm
from einfold.planner.cuda.launch_list import Launch, arrange
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, WARP, Loop, Types
from einfold.planner.cuda.merging import Cluster, Merged
from einfold.planner.cuda.route import Route, Task, route_for
from einfold.planner.dtypes import is_half, working_dtype
from einfold.planner.lowering import (
    Problem,
    Schedule,
    Step,
    Strides,
    Tensor,
    dense_strides,
    layout_of,
)
from einfold.planner.pairing import Pairing

MOST_ADDRESSES = 500
"""One launch takes no more addresses than this, because its arguments are limited to 4 KiB."""

_LEAST_GRAPHED_LAUNCHES = 2
_MOST_PLAIN_LAUNCHES = 4  # Up to here, cuBLAS reading the operands in place outweighs a graph.
_LEAST_LIBRARY_SIDE = 128  # A product at least this long each way is worth laying out for cuBLAS.


def lower(problem: Problem, gpu: Gpu) -> Schedule:
    """The schedule's `code` is a `LaunchList`."""
    clusters, stages = merging.cluster(problem, gpu)
    # A step on its own is quickest in a kernel of its own, unless that adds a launch to a graph.
    is_short = len(problem.pairings) <= _MOST_PLAIN_LAUNCHES
    clusters = [cluster for cluster in clusters if len(cluster.steps) > 1 or not is_short]
    launches = len(problem.pairings) - sum(len(cluster.steps) for cluster in clusters)
    launches += len({cluster.stage for cluster in clusters})
    in_graph = launches > _MOST_PLAIN_LAUNCHES or len(problem.operands) + 2 > MOST_ADDRESSES
    lowering = _Lowering(problem, gpu, in_graph)
    tiny = {pairing.result for cluster in clusters for _, pairing in cluster.steps}
    roots = {cluster.steps[-1][1].result: cluster for cluster in clusters}
    by_stage: dict[int, list[Cluster]] = {}
    for cluster in clusters:
        by_stage.setdefault(cluster.stage, []).append(cluster)

    # Depth first, which keeps few intermediates alive, with a stage's clusters launched together.
    pairings = {pairing.result: pairing for pairing in problem.pairings}
    pending = [
        pairing.result
        for pairing in reversed(problem.pairings)
        if pairing.result not in tiny or pairing.result in roots
    ]
    while pending:
        number = pending.pop()
        if number in lowering.tensors:
            continue
        group = by_stage[stages[number]] if number in roots else []
        steps = [pairing for cluster in group for _, pairing in cluster.steps] or [pairings[number]]
        made = {pairing.result for pairing in steps}
        inputs = [n for pairing in steps for n in pairing.inputs if n not in made]
        if missing := [n for n in inputs if n not in lowering.tensors]:
            pending += [number, *missing]
        elif group:
            lowering.add_merged(group)
        else:
            lowering.add_step(pairings[number])
    return lowering.finish()


class _Lowering:
    """The tensors, buffers and launches so far."""

    def __init__(self, problem: Problem, gpu: Gpu, in_graph: bool) -> None:
        self.tensors = {tensor.number: tensor for tensor in problem.operands}
        self._problem = problem
        self._gpu = gpu
        self._in_graph = in_graph
        self._operands = set(self.tensors)
        self._value = working_dtype(problem.dtype)
        self._last = problem.pairings[-1]
        self._readers = {n: pairing for pairing in problem.pairings for n in pairing.inputs}
        self._temporaries = count(-1, -1)
        self._nbytes: dict[int, int] = {}
        self._launches: list[Launch] = []
        self._kernels: dict[int, str] = {}

    def add_merged(self, clusters: list[Cluster]) -> None:
        sizes = self._problem.sizes
        total = sum(len(cluster.steps) for cluster in clusters)
        for cluster in clusters:
            for _, pairing in cluster.steps:
                self._kernels[pairing.result] = f"merged: {total} in one launch"
                self._define(
                    pairing, dense_strides(pairing.kept, sizes), pairing is cluster.steps[-1][1]
                )
        subtrees = tuple(cluster.subtree(self.tensors) for cluster in clusters)
        shared_bytes = max(cluster.shared_bytes for cluster in clusters)
        dtypes = {tensor.dtype for tree in subtrees for tensor in (*tree.inputs, tree.root)}
        narrow = min(dtypes, key=lambda dtype: dtype.itemsize)
        self._launches.append(
            Launch(
                Merged(self._value, self._problem.semiring, narrow, sizes, subtrees, shared_bytes),
                tuple(tensor.number for tree in subtrees for tensor in tree.inputs),
                tuple(tree.root.number for tree in subtrees),
            )
        )

    def add_step(self, pairing: Pairing) -> None:
        inputs = sorted((self.tensors[n] for n in pairing.inputs), key=self._elements, reverse=True)
        route = self._route(
            pairing, inputs, self._problem.result if pairing is self._last else None
        )
        strides = dict(zip(pairing.kept, route.result))
        if pairing is not self._last and route.microseconds < float("inf"):
            layout, saving = self._suited_to_reader(pairing.result, layout_of(strides))
            if layout != layout_of(strides):
                other = self._route(pairing, inputs, dense_strides(layout, self._problem.sizes))
                if other.microseconds < route.microseconds + saving:
                    route, strides = other, dict(zip(pairing.kept, other.result))
        self._define(pairing, strides, True)
        self._kernels[pairing.result] = route.description

        names = dict(zip((LEFT, RIGHT), (tensor.number for tensor in inputs)))
        names[RESULT] = pairing.result
        names |= dict(enumerate(map(self._temporary, route.temporaries), RESULT + 1))
        for call in route.launches:
            scratch = self._temporary(SCRATCH_BYTES) if isinstance(call.kernel, Gemm) else None
            reads = tuple(names[name] for name in call.reads)
            self._launches.append(Launch(call.kernel, reads, (names[call.writes],), scratch))

    def finish(self) -> Schedule:
        problem = self._problem
        given = [*(tensor.number for tensor in problem.operands), self._last.result]
        # The result's address changes too, so a last product by cuBLAS follows the graph.
        graphed = len(self._launches) - isinstance(self._launches[-1].kernel, Gemm)
        has_library = any(isinstance(launch.kernel, Gemm) for launch in self._launches)
        if not self._in_graph and (has_library or graphed < _LEAST_GRAPHED_LAUNCHES):
            graphed = 0
        launch_list = arrange(self._launches, given, self._nbytes, graphed)
        steps = tuple(
            Step(
                pairing,
                self._kernels[pairing.result],
                layout_of(self.tensors[pairing.result].strides),
                launch_list.places[pairing.result].offset
                if pairing.result in self._nbytes
                else None,
            )
            for pairing in problem.pairings
        )
        result = self.tensors[self._last.result].strides
        return Schedule(problem, steps, result, launch_list.workspace_bytes, launch_list)

    def _route(self, pairing: Pairing, inputs: list[Tensor], result: Strides | None) -> Route:
        left, right = inputs[0], inputs[1] if len(inputs) > 1 else None
        right_strides: Mapping[int, int] = right.strides if right else {}
        strides = dict.fromkeys(pairing.kept, 1) if result is None else result
        loops = tuple(
            Loop(
                self._problem.sizes[n],
                left.strides.get(n, 0),
                right_strides.get(n, 0),
                strides.get(n, 0),
            )
            for n in pairing.kept + pairing.summed
        )
        dtype = self._problem.dtype if pairing is self._last else self._value
        semiring = self._problem.semiring
        tf32 = right is not None and self._value.char in "fF"
        tf32 &= self._problem.precision == "tf32" or all(is_half(each.dtype) for each in inputs)
        types = Types(
            self._value, left.dtype, right.dtype if right else None, dtype, semiring, tf32
        )
        sides = zip((LEFT, RIGHT), inputs)
        moving = tuple(side for side, each in sides if each.number in self._operands)
        task = Task(loops, types, result is not None, moving if self._in_graph else None)
        return route_for(task, self._gpu)

    def _suited_to_reader(self, number: int, layout: Labels) -> tuple[Labels, float]:
        """A layout near to `layout` that the next step reads well, and the time it might save."""
        reader, sizes = self._readers[number], self._problem.sizes
        groups = (reader.rows, reader.columns, reader.summed)
        side = min(prod([sizes[label] for label in group]) for group in groups)
        if side < 8 or prod([sizes[label] for label in layout]) < WARP * 1024:
            return layout, 0.0
        copy = copy_microseconds(
            2 * prod([sizes[label] for label in layout]) * self._value.itemsize
        )
        batch = [label for label in layout if label in reader.batch]
        others = [label for label in layout if label not in reader.batch]
        if side < _LEAST_LIBRARY_SIDE:
            # Tiles gather any layout, as long as batch labels do not break up the sectors.
            strides = dense_strides(layout, sizes)
            is_fine = all(strides[label] >= WARP // 2 for label in batch)
            return (layout, 0.0) if is_fine else (tuple(batch + others), copy / 2)
        kept = [label for label in others if label not in reader.summed]
        summed = [label for label in others if label in reader.summed]
        for sibling in reader.inputs:
            if sibling in self.tensors:
                summed = [n for n in layout_of(self.tensors[sibling].strides) if n in reader.summed]
        matrix = kept + summed if others[-1] in reader.summed else summed + kept
        return tuple(batch + matrix), copy / 2

    def _define(self, pairing: Pairing, strides: Strides, in_memory: bool) -> None:
        if pairing is self._last:
            tensor = Tensor(pairing.result, self._problem.result or strides, self._problem.dtype)
        else:
            tensor = Tensor(pairing.result, strides, self._value)
            if in_memory:
                self._nbytes[pairing.result] = self._elements(tensor) * self._value.itemsize
        self.tensors[pairing.result] = tensor

    def _temporary(self, nbytes: int) -> int:
        number = next(self._temporaries)
        self._nbytes[number] = nbytes
        return number

    def _elements(self, tensor: Tensor) -> int:
        return prod([self._problem.sizes[n] for n, stride in tensor.strides.items() if stride])
