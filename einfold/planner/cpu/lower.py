"""Lower a whole problem: tile each step, and give every tensor its place."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner.arithmetic import size_of
from einfold.planner.cpu.choice import NO_TENSOR, Product, is_better_summed_last
from einfold.planner.cpu.fusion import Cluster, Cut, clusters
from einfold.planner.cpu.machine import CACHE_LINE, CYCLES_WORTH_WAKING, Machine
from einfold.planner.cpu.nest import (
    RIGHT,
    SUMMED,
    TENSORS,
    Axis,
    Nest,
    Place,
    Stage,
    Storage,
    Tiling,
    iterations,
    packed_layout,
)
from einfold.planner.cpu.problem import CpuProblem
from einfold.planner.cpu.tiling import CYCLES_PER_WORKER, Setting, tile
from einfold.planner.lowering import Strides
from einfold.planner.pairing import Pairing
from einfold.planner.workspace import Workspace

# Up to here a whole problem runs on scalar tiles in less time than choosing others would take.
_TINY_TERMS = 1024
# Data of this many caches' size comes mostly from main memory. Below that, fetching ahead costs
# more than it saves, as it does for any tensor smaller than this share of the cache.
_COLD_CACHES, _LEAST_COLD_SHARE = 16, 1 / 16
_NO_STRIDES: Strides = {}


class Placed(NamedTuple):
    """A tensor with its place."""

    place: Place
    strides: Strides
    storage: Storage
    is_cold: bool = False
    is_free: bool = False
    """Whether it is a result whose strides are still to be chosen."""


class LoweredStep(NamedTuple):
    pairing: Pairing
    result: Placed
    tiling: Tiling
    pieces: int


class Lowered(NamedTuple):
    stages: Sequence[Stage]
    steps: Sequence[LoweredStep]
    workers: int
    shared_bytes: int
    private_bytes: int
    """For each worker."""

    @property
    def workspace_bytes(self) -> int:
        return self.shared_bytes + self.workers * self.private_bytes


def lower(problem: CpuProblem) -> Lowered:
    return _Lowering(problem).lowered()


class _Lowering:
    def __init__(self, problem: CpuProblem) -> None:
        machine, sizes = problem.machine, problem.sizes
        self._problem, self._machine = problem, machine
        self._is_tiny = sum(step.terms(sizes) for step in problem.pairings) <= _TINY_TERMS
        self._plain = Storage(machine.itemsize)
        self._shared, self._private = Workspace(CACHE_LINE), Workspace(CACHE_LINE)
        self._clusters = clusters(problem)
        self._summed_at = [len(problem.pairings)] * len(sizes)
        self._reader_cuts: dict[int, Sequence[Cut]] = {}
        self._stages: list[Stage] = []
        self._steps: list[LoweredStep] = []
        self._tensors: dict[int, Placed] = {}
        self._outer_elements = size_of(problem.pairings[-1].kept, sizes)
        elements = [prod(sizes[label] for label in each.strides) for each in problem.operands]
        self._outer_elements += sum(elements)
        for position, (number, strides, storage) in enumerate(problem.operands):
            is_cold = self._is_cold(elements[position], self._outer_elements)
            self._tensors[number] = Placed(Place("operand", 0, position), strides, storage, is_cold)
        steps = [(step, cluster.cuts) for cluster in self._clusters for step in cluster.pairings]
        for position, (step, cuts) in enumerate(steps):
            for label in step.summed:
                self._summed_at[label] = position
            for number in step.inputs if cuts else ():
                self._reader_cuts[number] = cuts

    def lowered(self) -> Lowered:
        for cluster in self._clusters:
            root = cluster.pairings[-1]
            if cluster.cuts:
                self._add_fused(cluster, self._target(root))
            else:
                self._add_alone(root, self._target(root))
            for step in cluster.pairings:
                self._release("shared", step.inputs)
        cycles = 0.0
        for stage in self._stages:
            cycles += stage.cycles if stage.is_shared else 0
        workers = int(min(self._machine.workers, 1 + cycles / CYCLES_WORTH_WAKING))
        return Lowered(self._stages, self._steps, workers, self._shared.size, self._private.size)

    def _target(self, root: Pairing) -> Placed:
        problem = self._problem
        elements = size_of(root.kept, problem.sizes)
        if root.result != problem.pairings[-1].result:
            # Operands and the result push each other out of the caches. An intermediate is recent.
            is_cold = self._is_cold(elements, 2 * elements)
            return self._scratch("shared", elements)._replace(is_cold=is_cold)
        return Placed(
            Place("result"),
            problem.result or _NO_STRIDES,
            problem.result_storage,
            self._is_cold(elements, self._outer_elements),
            is_free=problem.result is None,
        )

    def _add_alone(self, pairing: Pairing, target: Placed) -> None:
        sizes = self._problem.sizes
        inputs = [self._tensors[number] for number in pairing.inputs]
        context = _Context(self._machine, sizes, self._setting(pairing, sizes), "shared")
        nests, result = self._nests(pairing, inputs, target, context)
        for nest in nests:
            has_shares = iterations(nest.tiling.kept_loops) * nest.tiling.splits > 1
            is_shared = has_shares and nest.tiling.cycles > 2 * CYCLES_PER_WORKER
            self._stages.append(Stage((nest,), 1, is_shared))
        self._tensors[pairing.result] = result
        self._steps.append(LoweredStep(pairing, result, nests[0].tiling, 1))

    def _add_fused(self, cluster: Cluster, target: Placed) -> None:
        """One stage for the whole pieces, and one for what the last cut leaves over."""
        counts = [self._problem.sizes[label] // extent for label, extent in cluster.cuts]
        self._add_pieces(cluster, target, counts, 0)
        label, extent = cluster.cuts[-1]
        rest = self._problem.sizes[label] % extent
        if rest:
            laid_out, start = self._tensors[cluster.pairings[-1].result], counts[-1] * extent
            self._add_pieces(cluster.with_last_extent(rest), laid_out, [*counts[:-1], 1], start)

    def _add_pieces(self, cluster: Cluster, target: Placed, counts: list[int], start: int) -> None:
        """`counts` pieces along each cut label, from `start` on along the last."""
        full_sizes, sizes = self._problem.sizes, list(self._problem.sizes)
        for label, extent in cluster.cuts:
            sizes[label] = extent
        one_core = self._machine._replace(workers=1)
        stage: list[Nest] = []
        for pairing in cluster.pairings:
            is_root = pairing.result == cluster.pairings[-1].result
            inputs = [self._tensors[number] for number in pairing.inputs]
            into = target if is_root else self._scratch("private", size_of(pairing.kept, sizes))
            setting = self._setting(pairing, full_sizes if is_root else sizes)
            context = _Context(one_core, sizes, setting, "private")
            nests, result = self._nests(pairing, inputs, into, context)
            if is_root:  # Labels that a piece has one position of go outside all the others.
                strides = {label: stride for label, stride in result.strides.items()}  # noqa: C416
                for label in pairing.kept:
                    if label not in strides:
                        strides[label] = prod(full_sizes[inner] for inner in strides)
                result = result._replace(strides=strides)
            moving = [each for each in (*inputs, result) if each.place.home != "private"]
            stage.extend([_in_pieces(nest, moving, cluster.cuts, counts, start) for nest in nests])
            self._release("private", pairing.inputs)
            self._tensors[pairing.result] = result
            if not start:
                self._steps.append(LoweredStep(pairing, result, nests[0].tiling, prod(counts)))
        self._stages.append(Stage(stage, prod(counts), is_shared=True, waits=not start))

    def _nests(
        self, pairing: Pairing, inputs: Sequence[Placed], target: Placed, context: "_Context"
    ) -> tuple[list[Nest], Placed]:
        """A step's nest, then any that add up its partial results; and its result."""
        machine, sizes, setting, scratch = context
        only_sums = len(inputs) == 1
        left = inputs[0]
        right = Placed(Place("ones"), _NO_STRIDES, self._plain) if only_sums else inputs[1]
        if machine.parts > 1 and (left.storage.conversion or right.storage.conversion):
            machine = machine._replace(can_shuffle=False)  # It moves real numbers one for one.
        a, b, c = left.strides, right.strides, target.strides
        product = Product(
            groups=[
                [
                    Axis(n, sizes[n], (a.get(n, 0), b.get(n, 0), c.get(n, 0)), sizes[n])
                    for n in group
                    if sizes[n] > 1
                ]
                for group in (pairing.batch, pairing.rows, pairing.columns, pairing.summed)
            ],
            machine=machine,
            storages=(left.storage, right.storage, target.storage),
            ones=RIGHT if only_sums else NO_TENSOR,
            is_free=target.is_free,
            cold=(left.is_cold, right.is_cold, target.is_cold),
        )
        tiling, is_swapped, chosen = tile(product, setting)
        first, second = (right.place, left.place) if is_swapped else (left.place, right.place)
        if _gathers_much(tiling) and is_better_summed_last(product, tiling.groups[SUMMED][0].label):
            last = tiling.groups[SUMMED][0].label
            others = tuple([label for label in pairing.summed if label != last])
            keeping = pairing._replace(batch=(*pairing.batch, last), summed=others)
            into = self._scratch(scratch, size_of(keeping.kept, sizes))
            own = context._replace(setting=self._setting(keeping, sizes))
            nests, partials = self._nests(keeping, inputs, into, own)
        elif tiling.splits > 1:
            last, stride = len(sizes), size_of(pairing.kept, sizes)  # A new label tells them apart.
            context = context._replace(sizes=[*sizes, tiling.splits])
            strides = {label: each for label, each in (chosen or _NO_STRIDES).items()}  # noqa: C416
            strides[last] = stride
            partials = _laid_out(self._scratch(scratch, stride * tiling.splits), strides)
            nests = [
                Nest(tiling, (first, second, partials.place), self._buffers(tiling), stride, ())
            ]
        else:
            is_scaled = self._problem.is_scaled and target.place.home == "result"
            places = first, second, target.place
            nest = Nest(tiling, places, self._buffers(tiling), 0, (), is_scaled)
            return [nest], target if chosen is None else _laid_out(target, chosen)

        adding = Pairing((pairing.result,), pairing.result, (), pairing.kept, (), (last,))
        rest, result = self._nests(adding, [partials], target, context)
        self._space(scratch).release(partials.place.offset)
        return nests + rest, result

    def _buffers(self, tiling: Tiling) -> list[int]:
        """Places for a nest's packed copies, which last only while it runs."""
        lanes, offsets = self._machine.lanes, [0, 0, 0]
        packed = [tensor for tensor in TENSORS if tiling.packs[tensor]]
        for tensor in packed:
            vectors = packed_layout(tiling, tiling.groups, tensor, lanes).size
            offsets[tensor] = self._private.reserve(vectors * lanes * self._machine.itemsize)
        for tensor in packed:
            self._private.release(offsets[tensor])
        return offsets

    def _setting(self, pairing: Pairing, stored_sizes: Sequence[int]) -> Setting:
        # Labels that are summed last go innermost, where they give later steps long vectors.
        # Labels that the reader takes one position at a time go outermost.
        kept = pairing.kept
        urgency = {label: -self._summed_at[label] for label in kept}
        for label, extent in self._reader_cuts.get(pairing.result, ()):
            if extent == 1:
                urgency[label] = 1
        return Setting(urgency, stored_sizes, size_of(kept, stored_sizes), self._is_tiny)

    def _is_cold(self, elements: int, crowd: int) -> bool:
        """`crowd` counts the elements that compete for the caches."""
        cache = self._machine.cache_bytes // self._machine.itemsize
        return elements > cache * _LEAST_COLD_SHARE and crowd > cache * _COLD_CACHES

    def _space(self, home: str) -> Workspace:
        return self._shared if home == "shared" else self._private

    def _scratch(self, home: str, elements: int) -> Placed:
        place = Place(home, self._space(home).reserve(elements * self._machine.itemsize))
        return Placed(place, _NO_STRIDES, self._plain, is_free=True)

    def _release(self, home: str, tensors: Iterable[int]) -> None:
        for number in tensors:
            place = self._tensors[number].place
            if place.home == home:
                self._space(home).release(place.offset)


class _Context(NamedTuple):
    """Where a step runs: alone on all cores, or on one piece on one core."""

    machine: Machine
    sizes: Sequence[int]
    setting: Setting
    scratch: str
    """The home of its partial results."""


def _laid_out(tensor: Placed, strides: Strides) -> Placed:
    return tensor._replace(strides=strides, is_free=False)


def _gathers_much(tiling: Tiling) -> bool:
    is_long_dot = tiling.kind == "dot" and tiling.cycles > CYCLES_PER_WORKER
    return is_long_dot and any(
        pack is not None and pack.method == "gather" for pack in tiling.packs
    )


def _in_pieces(
    nest: Nest, moving: Sequence[Placed], cuts: Sequence[Cut], counts: list[int], start: int
) -> Nest:
    """A nest with loops that move some of its tensors along the cut labels."""
    strides: list[Strides] = [_NO_STRIDES] * len(TENSORS)
    for tensor in TENSORS:
        for each in moving:
            strides[tensor] = each.strides if each.place == nest.places[tensor] else strides[tensor]
    a, b, c = strides
    loops = [
        Axis(n, count * extent, (a.get(n, 0), b.get(n, 0), c.get(n, 0)), extent)
        for (n, extent), count in zip(reversed(cuts), reversed(counts))
    ]
    places = [
        place._replace(offset=place.offset + start * stride * storage.itemsize)
        for place, stride, storage in zip(nest.places, loops[0].strides, nest.tiling.storages)
    ]
    return nest._replace(places=places, pieces=loops)
