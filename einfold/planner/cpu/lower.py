"""Lower a whole problem: tile each step, and give every tensor its place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from einfold.planner import reference
from einfold.planner.cpu.choice import Task
from einfold.planner.cpu.fusion import Cluster, clusters
from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import RIGHT, Axis, Nest, Place, Program, Stage, Tiling, packed_layout
from einfold.planner.cpu.tiling import CYCLES_WORTH_SHARING, Setting, tile
from einfold.planner.lowering import Problem, Schedule, Sizes, Step, Strides, layout_of
from einfold.planner.pairing import Pairing
from einfold.planner.workspace import Workspace

# A problem this small runs on the scalar kernel alone, whose bits NumPy can reproduce.
SCALAR_TERMS = 1024
_CYCLES_WORTH_WAKING = 40_000  # Waking a sleeping worker costs the caller several microseconds.
_ADDRESSABLE_ELEMENTS = 2**48
_CACHE_LINE = 64
_COLD_CACHES = 12
_SMALLEST_COLD = 16
_SPLIT = -1  # The label that tells partial results apart.
_ROLES = ("left", "right", "result")


class _Stored(NamedTuple):
    place: Place
    strides: Strides
    is_cold: bool = False


_ONES = _Stored(Place("ones"), {})


def lower(problem: Problem, machine: Machine) -> Schedule:
    """The schedule of a problem. Its `code` is a `Program`."""
    if any(
        prod([problem.sizes[n] for n in p.kept]) > _ADDRESSABLE_ELEMENTS for p in problem.pairings
    ):
        unrunnable = reference.lower(problem)
        steps = tuple(step._replace(kernel="none: too large") for step in unrunnable.steps)
        return unrunnable._replace(steps=steps)
    return _Lowering(problem, machine).schedule()


def is_tiny(problem: Problem) -> bool:
    return sum(pairing.terms(problem.sizes) for pairing in problem.pairings) <= SCALAR_TERMS


class _Lowering:
    def __init__(self, problem: Problem, machine: Machine) -> None:
        self._problem, self._machine = problem, machine
        self._itemsize = problem.dtype.itemsize
        self._scalar_only = is_tiny(problem)
        self._spaces = {"shared": Workspace(_CACHE_LINE), "private": Workspace(_CACHE_LINE)}
        self._outer_bytes = sum(self._bytes(t.strides) for t in problem.operands) + self._bytes(
            problem.pairings[-1].kept
        )
        self._tensors = {
            tensor.number: _Stored(
                Place("operand", 0, position), tensor.strides, self._is_cold(tensor.strides, True)
            )
            for position, tensor in enumerate(problem.operands)
        }
        self._clusters = clusters(problem, machine)
        order = [pairing for cluster in self._clusters for pairing in cluster.pairings]
        self._summed_at = {label: at for at, step in enumerate(order) for label in step.summed}
        self._reader_cuts = {
            n: c.cuts for c in self._clusters for p in c.pairings for n in p.inputs
        }
        self._stages: list[Stage] = []
        self._steps: dict[int, Step] = {}

    def schedule(self) -> Schedule:
        for cluster in self._clusters:
            self._add_cluster(cluster)
        stages = self._stages
        shared = sum(s.pieces * n.tiling.cycles for s in stages if s.is_shared for n in s.nests)
        workers = min(self._machine.workers, 1 + int(shared / _CYCLES_WORTH_WAKING))
        sizes = self._spaces["shared"].size, self._spaces["private"].size
        program = Program(self._machine, tuple(stages), workers, *sizes)
        result = self._tensors[self._problem.pairings[-1].result].strides
        peak_bytes = program.shared_bytes + workers * program.private_bytes
        return Schedule(self._problem, tuple(self._steps.values()), result, peak_bytes, program)

    def _add_cluster(self, cluster: Cluster) -> None:
        problem, root = self._problem, cluster.pairings[-1]
        if root is problem.pairings[-1]:
            place, strides = Place("result"), problem.result
        else:
            place, strides = self._reserve("shared", root.kept, problem.sizes), None
        if cluster.cuts:
            self._add_fused(cluster, place, strides)
        else:
            inputs = [self._tensors[number] for number in root.inputs]
            setting = Setting(self._machine, self._urgency(root), problem.sizes, self._scalar_only)
            nests, strides = self._nests(
                root, inputs, place, strides, problem.sizes, setting, "shared"
            )
            for nest in nests:
                turns = nest.tiling.kept_turns * nest.tiling.splits
                is_shared = turns > 1 and nest.tiling.cycles > CYCLES_WORTH_SHARING
                self._stages.append(Stage((nest,), 1, is_shared))
            self._record(
                root,
                _Stored(place, strides, self._is_cold(root.kept, place.home == "result")),
                nests[0].tiling,
            )
        for pairing in cluster.pairings:
            for number in pairing.inputs:
                if self._tensors[number].place.home == "shared":
                    self._release(self._tensors[number].place)

    def _add_fused(self, cluster: Cluster, place: Place, strides: Strides | None) -> None:
        """One stage for the whole pieces and, if a label does not divide evenly, one for the rest."""
        full_sizes, root = self._problem.sizes, cluster.pairings[-1]
        machine = self._machine._replace(workers=1)
        *_, (last_label, last_extent) = cluster.cuts.items()
        remainder = full_sizes[last_label] % last_extent
        for start in (0, full_sizes[last_label] - remainder)[: 1 + bool(remainder)]:
            cuts = {**cluster.cuts, last_label: remainder} if start else cluster.cuts
            sizes = [cuts.get(label, size) for label, size in enumerate(full_sizes)]
            turns = {label: full_sizes[label] // extent for label, extent in cluster.cuts.items()}
            if start:
                turns[last_label] = 1
            stage: list[Nest] = []
            for pairing in cluster.pairings:
                inputs = [self._tensors[number] for number in pairing.inputs]
                is_root = pairing is root
                target = place if is_root else self._reserve("private", pairing.kept, sizes)
                stored_sizes = full_sizes if is_root else sizes
                setting = Setting(machine, self._urgency(pairing), stored_sizes, False)
                fixed = strides if is_root else None
                nests, chosen = self._nests(
                    pairing, inputs, target, fixed, sizes, setting, "private"
                )
                if is_root:
                    strides = chosen = self._with_cut_labels(chosen, root)
                result = _Stored(
                    target, chosen, is_root and self._is_cold(root.kept, place.home == "result")
                )
                by_place = {stored.place: stored.strides for stored in (*inputs, result)}
                stage += [self._in_pieces(nest, by_place, cuts, turns, start) for nest in nests]
                for stored in inputs:
                    if stored.place.home == "private":
                        self._release(stored.place)
                self._record(pairing, result, nests[0].tiling, prod(turns.values()))
            self._stages.append(Stage(tuple(stage), prod(turns.values()), True, waits=not start))

    def _with_cut_labels(self, strides: Strides, root: Pairing) -> Strides:
        """Labels that a piece has only one position of go outside all the others."""
        sizes = self._problem.sizes
        extended = dict(strides)
        for label in root.kept:
            if label not in extended:
                extended[label] = prod([sizes[inner] for inner in extended])
        return extended

    def _in_pieces(
        self,
        nest: Nest,
        strides: Mapping[Place, Strides],
        cuts: Mapping[int, int],
        turns: Mapping[int, int],
        start: int,
    ) -> Nest:
        """A nest moved along the cut labels, from `start` on the last, in what is not private."""

        def along(label: int) -> tuple[int, int, int]:
            left, right, result = (
                0 if place.home == "private" else strides.get(place, {}).get(label, 0)
                for place in nest.places
            )
            return left, right, result

        pieces = [Axis(n, turns[n] * cuts[n], along(n), cuts[n]) for n in reversed(list(cuts))]
        places = tuple(
            place._replace(offset=place.offset + start * stride * self._itemsize)
            for place, stride in zip(nest.places, pieces[0].strides)
        )
        return nest._replace(places=places, pieces=tuple(pieces))

    def _nests(
        self,
        pairing: Pairing,
        inputs: Sequence[_Stored],
        place: Place,
        strides: Strides | None,
        sizes: Sizes,
        setting: Setting,
        scratch: str,
    ) -> tuple[list[Nest], Strides]:
        """A step's nest, then those that add its partial results; and the strides of its result."""
        left, right = (*inputs, _ONES)[:2]
        a, b, c = left.strides, right.strides, strides or {}
        groups = tuple(
            tuple(
                [
                    Axis(n, sizes[n], (a.get(n, 0), b.get(n, 0), c.get(n, 0)), sizes[n])
                    for n in group
                    if sizes[n] > 1
                ]
            )
            for group in (pairing.batch, pairing.rows, pairing.columns, pairing.summed)
        )
        cold = (
            left.is_cold,
            right.is_cold,
            place.home != "private" and self._is_cold(pairing.kept, place.home == "result"),
        )
        ones = RIGHT if right is _ONES else None
        tiling, is_swapped, chosen = tile(
            Task(groups, self._problem.dtype, ones, strides is None, cold), setting
        )
        places = (right.place, left.place) if is_swapped else (left.place, right.place)
        if tiling.splits == 1:
            return [Nest(tiling, (*places, place), self._buffers(tiling), 0, ())], strides or chosen

        split_sizes = {label: sizes[label] for label in pairing.kept} | {_SPLIT: tiling.splits}
        partials = self._reserve(scratch, tuple(split_sizes), split_sizes)
        split_stride = prod([sizes[label] for label in pairing.kept])
        nest = Nest(tiling, (*places, partials), self._buffers(tiling), split_stride, ())
        adding = Pairing((pairing.result,), pairing.result, (), pairing.kept, (), (_SPLIT,))
        source = _Stored(partials, {**chosen, _SPLIT: split_stride})
        rest, chosen = self._nests(adding, [source], place, strides, split_sizes, setting, scratch)
        self._release(partials)
        return [nest, *rest], chosen

    def _buffers(self, tiling: Tiling) -> tuple[int, ...]:
        """Places for a nest's packed copies, which last only while it runs."""
        private, lanes = self._spaces["private"], self._machine.isa.lanes(self._problem.dtype)
        offsets = {
            tensor: private.reserve(
                packed_layout(tiling, tiling.groups, tensor, lanes).size * lanes * self._itemsize
            )
            for tensor, pack in enumerate(tiling.packs)
            if pack
        }
        for offset in offsets.values():
            private.release(offset)
        return tuple(offsets.get(tensor, 0) for tensor in range(3))

    def _urgency(self, pairing: Pairing) -> Callable[[int], int]:
        """Labels that are summed last go innermost, where they give later steps long vectors.
        Labels that the reader takes one position at a time go outermost."""
        cuts, never = self._reader_cuts.get(pairing.result, {}), len(self._problem.pairings)
        return lambda label: 1 if cuts.get(label) == 1 else -self._summed_at.get(label, never)

    def _bytes(self, labels: Iterable[int]) -> int:
        return prod([self._problem.sizes[label] for label in labels]) * self._itemsize

    def _is_cold(self, labels: Iterable[int], is_outer: bool) -> bool:
        """Operands and the result push each other out of the cache; intermediates are recent."""
        nbytes, cache = self._bytes(labels), self._machine.cache_bytes
        rivals = self._outer_bytes if is_outer else 2 * nbytes
        return nbytes > cache // _SMALLEST_COLD and rivals > cache * _COLD_CACHES

    def _reserve(self, home: str, labels: Sequence[int], sizes: Sizes) -> Place:
        return Place(
            home, self._spaces[home].reserve(prod([sizes[n] for n in labels]) * self._itemsize)
        )

    def _release(self, place: Place) -> None:
        self._spaces[place.home].release(place.offset)

    def _record(self, pairing: Pairing, stored: _Stored, tiling: Tiling, pieces: int = 1) -> None:
        self._tensors[pairing.result] = stored
        if pairing.result in self._steps:
            return
        notes = [
            tiling.kind if tiling.kind == "scalar" else "{} {}x{}".format(tiling.kind, *tiling.tile)
        ]
        notes += [
            f"{role} packed by {pack.method}" for role, pack in zip(_ROLES, tiling.packs) if pack
        ]
        notes += [f"sum split {tiling.splits} ways"] * (tiling.splits > 1)
        notes += [f"fused, in {pieces} pieces"] * (pieces > 1)
        layout = tuple(n for n in pairing.kept if n not in stored.strides) + layout_of(
            stored.strides
        )
        offset = stored.place.offset if stored.place.home == "shared" else None
        self._steps[pairing.result] = Step(pairing, ", ".join(notes), layout, offset)
