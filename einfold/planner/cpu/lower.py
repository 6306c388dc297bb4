"""Lower a whole problem: tile each step, and give every tensor its place."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner import reference
from einfold.planner.cpu.choice import Product, is_better_summed_last
from einfold.planner.cpu.fusion import Cluster, clusters
from einfold.planner.cpu.light import TINY_TERMS, settle
from einfold.planner.cpu.machine import CACHE_LINE, CYCLES_WORTH_WAKING, Machine
from einfold.planner.cpu.nest import (
    RIGHT,
    SUMMED,
    Axis,
    Nest,
    Place,
    Program,
    Stage,
    Tiling,
    packed_layout,
)
from einfold.planner.cpu.tiling import CYCLES_PER_WORKER, Setting, tile
from einfold.planner.dtypes import DType, is_half, working_dtype
from einfold.planner.lowering import Problem, Schedule, Sizes, Step, Strides, layout_of
from einfold.planner.pairing import Pairing
from einfold.planner.semiring import SUM_PRODUCT
from einfold.planner.workspace import Workspace

_ADDRESSABLE_ELEMENTS, _COUNTABLE_TERMS = 2**48, 2**70
# Data of this many caches' size comes mostly from main memory. Below that, fetching ahead costs
# more than it saves, as it does for any tensor smaller than this share of the cache.
_COLD_CACHES, _LEAST_COLD_SHARE = 16, 1 / 16
_SPLIT = -1  # The label that tells partial results apart.
_ROLES = ("left", "right", "result")


class _Stored(NamedTuple):
    place: Place
    strides: Strides | None
    """None for a result whose layout is still to be chosen."""
    dtype: DType
    is_cold: bool = False


def lower(problem: Problem, machine: Machine) -> Schedule:
    """The schedule of a problem. Its `code` is a `Program`."""
    largest = max(prod([problem.sizes[label] for label in step.kept]) for step in problem.pairings)
    longest = max(step.terms(problem.sizes) for step in problem.pairings)
    if largest > _ADDRESSABLE_ELEMENTS or longest > _COUNTABLE_TERMS:
        unrunnable = reference.lower(problem)
        steps = tuple(step._replace(kernel="none: too large") for step in unrunnable.steps)
        return unrunnable._replace(steps=steps)
    light = settle(problem, machine.isa)
    return _Lowering(light or problem, machine, light is not None).schedule()


def is_tiny(problem: Problem) -> bool:
    """Whether each step is one block of scalar tiles, whose bits NumPy can reproduce."""
    terms = sum(pairing.terms(problem.sizes) for pairing in problem.pairings)
    dtypes = {problem.dtype, *(tensor.dtype for tensor in problem.operands)}
    return terms <= TINY_TERMS and not any(map(is_half, dtypes)) and problem.semiring == SUM_PRODUCT


class _Lowering:
    def __init__(self, problem: Problem, machine: Machine, is_light: bool) -> None:
        self._problem, self._machine = problem, machine
        self._dtype = working_dtype(problem.dtype)
        self._ones = _Stored(Place("ones"), {}, self._dtype)
        self._is_tiny = is_tiny(problem)
        self._is_chained = is_light and not self._is_tiny
        self._spaces = {"shared": Workspace(CACHE_LINE), "private": Workspace(CACHE_LINE)}
        outer = [*(tensor.strides for tensor in problem.operands), problem.pairings[-1].kept]
        self._outer_bytes = sum(self._bytes(labels, problem.sizes) for labels in outer)
        self._tensors = {
            tensor.number: self._stored(
                Place("operand", 0, at), tensor.strides, tensor.strides, tensor.dtype
            )
            for at, tensor in enumerate(problem.operands)
        }
        self._clusters = clusters(problem, machine)
        order = [(step, cluster) for cluster in self._clusters for step in cluster.pairings]
        self._summed_at = {label: at for at, (step, _) in enumerate(order) for label in step.summed}
        self._reader_cuts = {n: cluster.cuts for step, cluster in order for n in step.inputs}
        self._stages: list[Stage] = []
        self._steps: dict[int, Step] = {}

    def schedule(self) -> Schedule:
        problem = self._problem
        for cluster in self._clusters:
            root = cluster.pairings[-1]
            if root is problem.pairings[-1]:
                target = self._stored(Place("result"), problem.result, root.kept, problem.dtype)
            else:
                target = self._stored(
                    self._reserve("shared", root.kept, problem.sizes), None, root.kept, self._dtype
                )
            if cluster.cuts:
                self._add_fused(cluster, target)
            else:
                self._add_alone(root, target)
            self._release("shared", (n for step in cluster.pairings for n in step.inputs))

        shared_cycles = sum(stage.cycles for stage in self._stages if stage.is_shared)
        workers = min(self._machine.workers, 1 + int(shared_cycles / CYCLES_WORTH_WAKING))
        shared, private = self._spaces["shared"].size, self._spaces["private"].size
        program = Program(self._machine, tuple(self._stages), workers, shared, private)
        result = self._tensors[problem.pairings[-1].result].strides or {}
        return Schedule(
            problem, tuple(self._steps.values()), result, program.workspace_bytes, program
        )

    def _add_alone(self, pairing: Pairing, target: _Stored) -> None:
        sizes = self._problem.sizes
        inputs = [self._tensors[number] for number in pairing.inputs]
        setting = self._setting(pairing, sizes, self._machine)
        nests, result = self._nests(pairing, inputs, target, sizes, setting, "shared")
        for nest in nests:
            has_shares = nest.tiling.kept_turns * nest.tiling.splits > 1
            self._stages.append(
                Stage((nest,), 1, has_shares and nest.tiling.cycles > 2 * CYCLES_PER_WORKER)
            )
        self._record(pairing, result, nests[0].tiling, 1)

    def _add_fused(self, cluster: Cluster, target: _Stored) -> None:
        """One stage for the whole pieces, and one for what the last cut leaves over."""
        turns = {n: self._problem.sizes[n] // extent for n, extent in cluster.cuts.items()}
        *_, (label, extent) = cluster.cuts.items()
        self._add_pieces(cluster, target, turns, 0)
        if rest := self._problem.sizes[label] % extent:
            shorter = cluster._replace(cuts={**cluster.cuts, label: rest})
            laid_out = self._tensors[cluster.pairings[-1].result]
            self._add_pieces(shorter, laid_out, {**turns, label: 1}, turns[label] * extent)

    def _add_pieces(
        self, cluster: Cluster, target: _Stored, turns: Mapping[int, int], start: int
    ) -> None:
        """`turns` pieces along each cut label, from `start` on along the last."""
        full_sizes, pieces = self._problem.sizes, prod(turns.values())
        sizes = [cluster.cuts.get(label, size) for label, size in enumerate(full_sizes)]
        one_core = self._machine._replace(workers=1)
        stage: list[Nest] = []
        for pairing in cluster.pairings:
            is_root = pairing is cluster.pairings[-1]
            inputs = [self._tensors[number] for number in pairing.inputs]
            into = target if is_root else self._scratch("private", pairing.kept, sizes)
            setting = self._setting(pairing, full_sizes if is_root else sizes, one_core)
            nests, result = self._nests(pairing, inputs, into, sizes, setting, "private")
            if is_root:  # Labels that a piece has one position of go outside all the others.
                strides = dict(result.strides or {})
                for label in pairing.kept:
                    strides.setdefault(label, prod([full_sizes[inner] for inner in strides]))
                result = result._replace(strides=strides)
            moving = {
                t.place: t.strides or {} for t in (*inputs, result) if t.place.home != "private"
            }
            stage += [self._in_pieces(nest, moving, cluster.cuts, turns, start) for nest in nests]
            self._release("private", pairing.inputs)
            self._record(pairing, result, nests[0].tiling, pieces)
        self._stages.append(Stage(tuple(stage), pieces, is_shared=True, waits=not start))

    def _in_pieces(
        self,
        nest: Nest,
        moving: Mapping[Place, Strides],
        cuts: Mapping[int, int],
        turns: Mapping[int, int],
        start: int,
    ) -> Nest:
        """A nest with loops that move some of its tensors along the cut labels."""
        loops = []
        for label, extent in reversed(list(cuts.items())):
            left, right, result = (moving.get(place, {}).get(label, 0) for place in nest.places)
            loops.append(Axis(label, turns[label] * extent, (left, right, result), extent))
        places = tuple(
            place._replace(offset=place.offset + start * stride * dtype.itemsize)
            for place, stride, dtype in zip(nest.places, loops[0].strides, nest.tiling.stored)
        )
        return nest._replace(places=places, pieces=tuple(loops))

    def _nests(
        self,
        pairing: Pairing,
        inputs: Sequence[_Stored],
        target: _Stored,
        sizes: Sizes,
        setting: Setting,
        scratch: str,
    ) -> tuple[list[Nest], _Stored]:
        """A step's nest, then any that add up its partial results; and its result."""
        left, right = (*inputs, self._ones)[:2]
        a, b, c = (tensor.strides or {} for tensor in (left, right, target))

        def axis(label: int) -> Axis:
            return Axis(
                label,
                sizes[label],
                (a.get(label, 0), b.get(label, 0), c.get(label, 0)),
                sizes[label],
            )

        groups = pairing.batch, pairing.rows, pairing.columns, pairing.summed
        product = Product(
            groups=tuple(tuple([axis(n) for n in group if sizes[n] > 1]) for group in groups),
            dtype=self._dtype,
            stored=(left.dtype, right.dtype, target.dtype),
            ones=RIGHT if right is self._ones else None,
            is_free=target.strides is None,
            cold=(left.is_cold, right.is_cold, target.is_cold),
            is_chained=self._is_chained,
        )
        tiling, is_swapped, chosen = tile(product, setting)
        places = (right.place, left.place) if is_swapped else (left.place, right.place)
        gathers = tiling.kind == "dot" and any(p and p.method == "gather" for p in tiling.packs)
        last = (
            tiling.groups[SUMMED][0].label
            if gathers and tiling.cycles > CYCLES_PER_WORKER
            else None
        )
        if last is not None and is_better_summed_last(product, last, self._machine.isa):
            others = tuple(label for label in pairing.summed if label != last)
            first = pairing._replace(batch=(*pairing.batch, last), summed=others)
            into, own = (
                self._scratch(scratch, first.kept, sizes),
                setting._replace(stored_labels=first.kept, stored_sizes=sizes),
            )
            nests, partials = self._nests(first, inputs, into, sizes, own, scratch)
        elif tiling.splits > 1:
            last, stride = _SPLIT, prod([sizes[label] for label in pairing.kept])
            sizes = {label: sizes[label] for label in pairing.kept} | {_SPLIT: tiling.splits}
            partials = self._scratch(scratch, sizes, sizes)._replace(
                strides={**chosen, _SPLIT: stride}
            )
            nests = [Nest(tiling, (*places, partials.place), self._buffers(tiling), stride, ())]
        else:
            nest = Nest(tiling, (*places, target.place), self._buffers(tiling), 0, ())
            return [nest], target._replace(strides=chosen) if product.is_free else target

        adding = Pairing((pairing.result,), pairing.result, (), pairing.kept, (), (last,))
        rest, result = self._nests(adding, [partials], target, sizes, setting, scratch)
        self._spaces[scratch].release(partials.place.offset)
        return nests + rest, result

    def _buffers(self, tiling: Tiling) -> tuple[int, ...]:
        """Places for a nest's packed copies, which last only while it runs."""
        private, lanes = self._spaces["private"], self._machine.isa.lanes(self._dtype)
        packed = [tensor for tensor, pack in enumerate(tiling.packs) if pack]
        offsets = [0, 0, 0]
        for tensor in packed:
            vectors = packed_layout(tiling, tiling.groups, tensor, lanes).size
            offsets[tensor] = private.reserve(vectors * lanes * self._dtype.itemsize)
        for tensor in packed:
            private.release(offsets[tensor])
        return tuple(offsets)

    def _setting(self, pairing: Pairing, stored_sizes: Sizes, machine: Machine) -> Setting:
        cuts, never = self._reader_cuts.get(pairing.result, {}), len(self._problem.pairings)

        def urgency(label: int) -> int:
            """Labels that are summed last go innermost, where they give later steps long vectors.
            Labels that the reader takes one position at a time go outermost."""
            return 1 if cuts.get(label) == 1 else -self._summed_at.get(label, never)

        return Setting(machine, urgency, pairing.kept, stored_sizes, self._is_tiny)

    def _stored(
        self, place: Place, strides: Strides | None, labels: Iterable[int], dtype: DType
    ) -> _Stored:
        # Operands and the result push each other out of the caches. An intermediate is recent.
        nbytes, cache = self._bytes(labels, self._problem.sizes), self._machine.cache_bytes
        crowd = 2 * nbytes if place.home == "shared" else self._outer_bytes
        return _Stored(
            place,
            strides,
            dtype,
            nbytes > cache * _LEAST_COLD_SHARE and crowd > cache * _COLD_CACHES,
        )

    def _scratch(self, home: str, labels: Iterable[int], sizes: Sizes) -> _Stored:
        return _Stored(self._reserve(home, labels, sizes), None, self._dtype)

    def _bytes(self, labels: Iterable[int], sizes: Sizes) -> int:
        return prod([sizes[label] for label in labels]) * self._dtype.itemsize

    def _reserve(self, home: str, labels: Iterable[int], sizes: Sizes) -> Place:
        return Place(home, self._spaces[home].reserve(self._bytes(labels, sizes)))

    def _release(self, home: str, tensors: Iterable[int]) -> None:
        for number in tensors:
            if (place := self._tensors[number].place).home == home:
                self._spaces[home].release(place.offset)

    def _record(self, pairing: Pairing, result: _Stored, tiling: Tiling, pieces: int) -> None:
        self._tensors[pairing.result] = result
        layout = layout_of(result.strides or {})
        layout = (*(label for label in pairing.kept if label not in layout), *layout)
        offset = result.place.offset if result.place.home == "shared" else None
        self._steps.setdefault(
            pairing.result, Step(pairing, _describe(tiling, pieces), layout, offset)
        )


def _describe(tiling: Tiling, pieces: int) -> str:
    height, width = tiling.tile
    notes = [tiling.kind if tiling.kind == "scalar" else f"{tiling.kind} {height}x{width}"]
    notes += [f"{role} packed by {pack.method}" for role, pack in zip(_ROLES, tiling.packs) if pack]
    notes += [f"sum split {tiling.splits} ways"] * (tiling.splits > 1)
    notes += [f"fused in {pieces} pieces"] * (pieces > 1)
    return ", ".join(notes)
