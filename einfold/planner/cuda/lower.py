"""From a problem to launches: choose each step's route and layout, then merge and arrange them."""

from collections.abc import Iterable

from einfold.planner.cuda import merging
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.launch_list import Launch, arrange
from einfold.planner.cuda.merging import Cluster, Merged
from einfold.planner.cuda.rescaler import Rescaler
from einfold.planner.cuda.steps import GpuProblem, GpuTensor, Steps
from einfold.planner.cuda.types import Rounding, number_of, stored_as
from einfold.planner.lowering import (
    Problem,
    Rescaling,
    Schedule,
    Step,
    dense_strides,
    layout_of,
)
from einfold.planner.pairing import Pairing

MOST_ADDRESSES = 500
"""One launch takes no more addresses than this, because its arguments are limited to 4 KiB."""

_NO_RESCALING = Rescaling()
_LEAST_GRAPHED_LAUNCHES = 2
_MOST_PLAIN_LAUNCHES = 4  # Up to here, cuBLAS reading the operands in place outweighs a graph.


def lower(problem: Problem, gpu: Gpu, rescaling: Rescaling = _NO_RESCALING) -> Schedule:
    """The schedule's `code` is a `LaunchList`."""
    rescaler, is_frugal = Rescaler(problem, rescaling, gpu), rescaling.is_frugal
    clusters, stages = merging.cluster(rescaler.problem, gpu, set(rescaling.tensors))
    # A step on its own is quickest in a kernel of its own, unless that adds a launch to a graph.
    is_short = len(problem.pairings) <= _MOST_PLAIN_LAUNCHES or is_frugal
    clusters = [cluster for cluster in clusters if len(cluster.steps) > 1 or not is_short]
    launches = len(problem.pairings) - sum(len(cluster.steps) for cluster in clusters)
    launches += len({cluster.stage for cluster in clusters})
    is_long = launches > _MOST_PLAIN_LAUNCHES or len(rescaler.given) + 2 > MOST_ADDRESSES
    lowering = _Lowering(rescaler, gpu, is_long and not is_frugal)
    if not is_frugal:  # Otherwise each is copied only when its step comes.
        lowering.rescale(tensor.number for tensor in problem.operands)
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
            continue
        lowering.rescale(inputs)
        if group:
            lowering.add_merged(group)
        else:
            lowering.add_step(pairings[number])
    return lowering.finish(may_graph=not is_frugal)._replace(problem=problem)


class _Lowering:
    """The launches so far."""

    def __init__(self, rescaler: Rescaler, gpu: Gpu, in_graph: bool) -> None:
        self._rescaler, problem = rescaler, rescaler.problem
        self._problem, self._in_graph, self._dtype = problem, in_graph, number_of(problem.dtype)
        operands = [GpuTensor(n.number, n.strides, stored_as(n)) for n in problem.operands]
        parts = problem.sizes, operands, problem.pairings, self._dtype, problem.result
        rounding = Rounding.of(problem.precision)
        own = GpuProblem(*parts, rounding, problem.semiring, problem.is_scaled)
        self._steps = Steps(own, gpu, in_graph)
        self.tensors = self._steps.tensors
        self._launches: list[Launch] = []
        self._kernels: dict[int, str] = {}

    def rescale(self, numbers: Iterable[int]) -> None:
        self._launches += self._rescaler.launches(numbers, self.tensors, self._steps.nbytes)

    def add_merged(self, clusters: list[Cluster]) -> None:
        sizes = self._problem.sizes
        total = sum(len(cluster.steps) for cluster in clusters)
        for cluster in clusters:
            for _, pairing in cluster.steps:
                self._kernels[pairing.result] = f"merged: {total} in one launch"
                self._steps.define(
                    pairing, dense_strides(pairing.kept, sizes), pairing is cluster.steps[-1][1]
                )
        subtrees = tuple(cluster.subtree(self.tensors) for cluster in clusters)
        shared_bytes = max(cluster.shared_bytes for cluster in clusters)
        dtypes = {tensor.dtype for tree in subtrees for tensor in (*tree.inputs, tree.root)}
        (converted,) = dtypes - {self._dtype.working} or dtypes
        self._launches.append(
            Launch(
                Merged(
                    self._dtype.working,
                    self._problem.semiring,
                    converted,
                    sizes,
                    subtrees,
                    shared_bytes,
                ),
                tuple(tensor.number for tree in subtrees for tensor in tree.inputs),
                tuple(tree.root.number for tree in subtrees),
            )
        )

    def add_step(self, pairing: Pairing) -> None:
        route, launches = self._steps.add(pairing)
        self._kernels[pairing.result] = route.describe()
        for launch in launches:
            scratch = launch.writes[1] if launch.gemm else None
            self._launches.append(Launch(launch.kernel, launch.reads, launch.writes[:1], scratch))

    def finish(self, may_graph: bool) -> Schedule:
        problem, last = self._problem, self._problem.pairings[-1].result
        # The last launch follows the graph if it cannot take its arguments from a table: factors,
        # or for cuBLAS the result's address.
        stays_out = problem.is_scaled or isinstance(self._launches[-1].kernel, Gemm)
        before_last = len(self._launches) - 1
        self.rescale([last])
        graphed = before_last if stays_out else len(self._launches)
        has_library = any(isinstance(launch.kernel, Gemm) for launch in self._launches)
        is_worth = self._in_graph or (not has_library and graphed >= _LEAST_GRAPHED_LAUNCHES)
        given, nbytes = [*self._rescaler.given, last], self._steps.nbytes
        launch_list = arrange(self._launches, given, nbytes, graphed * (may_graph and is_worth))
        steps = tuple(
            Step(
                pairing,
                self._kernels[pairing.result],
                layout_of(self.tensors[pairing.result].strides),
                launch_list.places[pairing.result].offset if pairing.result in nbytes else None,
            )
            for pairing in problem.pairings
        )
        result = self.tensors[last].strides
        return Schedule(problem, steps, result, launch_list.workspace_bytes, launch_list)
