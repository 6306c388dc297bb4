"""A script for windows as one program, so that a call starts one graph and waits for nothing."""

from collections.abc import Sequence
from itertools import count

from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.loops import Loop, round_up
from einfold.planner.cuda.lower import MOST_ADDRESSES, lower
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.program import ALIGNMENT, Launch, Place, Program
from einfold.planner.cuda.repair import repair_for
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.commands import Clear, Copy, Run, Script, Slab, TapByTap, whole
from einfold.planner.semiring import SUM_PRODUCT


def join(schedule: Schedule, gpu: Gpu) -> Schedule:
    """The schedule with a `Program` for its `Script`, or as it is if some action has no kernel."""
    script: Script = schedule.code
    if len(schedule.problem.operands) + 2 > MOST_ADDRESSES:
        return schedule
    joiner = _Joiner(schedule.problem, script, gpu)
    for action in script.actions:
        match action:
            case Run():
                joiner.add_run(action)
            case Copy(source, target):
                joiner.add_copy(source, target)
            case Clear(target):
                joiner.add_clear(target)
            case TapByTap(_, only_if_spoiled) if only_if_spoiled:
                pass  # Each run has been followed by its repairs.
            case _:
                return schedule
    program = joiner.finish()
    return schedule._replace(peak_bytes=program.workspace_bytes, code=program)


class _Joiner:
    """The workspace holds the script's scratch, then two sums for repairs, then each run's own."""

    def __init__(self, problem: Problem, script: Script, gpu: Gpu) -> None:
        self._problem, self._scratch, self._gpu = problem, script.scratch, gpu
        self._workspace = len(problem.operands) + 1  # Its slot.
        self._launches: list[Launch] = []
        self._places: dict[int, Place] = {}
        self._numbers = count(-1, -1)
        self._sums_start = round_up(script.workspace_bytes, ALIGNMENT)
        self._runs_start = self._sums_start + 2 * ALIGNMENT
        self._summed: dict[int, Slab] = {}  # The tensor whose sum each of the two places holds.
        self._nbytes = script.workspace_bytes

    def add_run(self, run: Run) -> None:
        given = [self._place(slab) for slab in (*run.operands, run.result)]
        self._splice(run.schedule.code, given)
        part, value = run.part, working_dtype(self._problem.dtype)
        if part is None or len(part.inputs) < 2 or value.kind not in "fc":
            return
        left, right = (
            [axis for axis in access.axes if axis.leaves(part.box) and not axis.clamps]
            for access in part.inputs
        )
        for at, meets_padding in enumerate((right, left)):
            if meets_padding:
                total = self._sum_of(whole(part.inputs[at]), at, value)
                kernel = repair_for(run.schedule.problem, left + right, part.box, self._gpu)
                *reads, result = map(self._name, (*given[:2], total, given[2]))
                self._launches.append(Launch(kernel, tuple(reads), (result,), None, self._last()))

    def add_copy(self, source: Slab, target: Slab) -> None:
        problem = self._elementwise(source, target)._replace(semiring=SUM_PRODUCT)
        self._splice(lower(problem, self._gpu).code, [self._place(source), self._place(target)])

    def add_clear(self, target: Slab) -> None:
        """As a sum of no terms."""
        source = target._replace(shape=(1,) * len(target.shape))
        program: Program = lower(self._elementwise(source, target), self._gpu).code
        (launch,) = program.launches
        assert isinstance(launch.kernel, Direct)
        launch = launch._replace(kernel=launch.kernel._replace(terms=(Loop(0, 0, 0, 0),)))
        self._splice(program._replace(launches=(launch,)), [self._place(target)] * 2)

    def finish(self) -> Program:
        launches = tuple(self._launches)
        # In a graph only the workspace stays at one address, which cuBLAS needs.
        can_graph = len(launches) > 1 and all(
            self._places[number].slot == self._workspace
            for launch in launches
            if isinstance(launch.kernel, Gemm)
            for number in launch.reads + launch.writes
        )
        nbytes = round_up(self._nbytes, ALIGNMENT)
        return Program(
            launches, self._places, self._workspace + 1, nbytes, len(launches) * can_graph
        )

    def _elementwise(self, source: Slab, target: Slab) -> Problem:
        labels = tuple(at for at, length in enumerate(target.shape) if length > 1)
        strides = {n: source.strides[n] * (source.shape[n] > 1) for n in labels}
        return self._problem._replace(
            sizes=target.shape,
            operands=(Tensor(0, strides, source.dtype),),
            pairings=(Pairing((0,), 1, (), labels, (), ()),),
            dtype=target.dtype,
            result={n: target.strides[n] for n in labels},
        )

    def _sum_of(self, slab: Slab, side: int, value: DType) -> Place:
        """If any element makes NaN with zero, so does the sum of them all, in every semiring."""
        place = Place(self._workspace, self._sums_start + side * ALIGNMENT)
        if self._summed.get(side) != slab:
            self._summed[side] = slab
            copy = self._elementwise(slab, slab)
            pairing = Pairing((0,), 1, (), (), (), copy.pairings[0].rows)
            problem = copy._replace(pairings=(pairing,), dtype=value, result={})
            self._splice(lower(problem, self._gpu).code, [self._place(slab), place])
            self._nbytes = max(self._nbytes, self._runs_start)
        return place

    def _splice(self, program: Program, given: Sequence[Place]) -> None:
        """Append a program's launches, with its operands and then its result in these places."""
        starts = [*given, Place(self._workspace, self._runs_start)]
        places = {
            number: Place(starts[slot].slot, starts[slot].offset + offset)
            for number, (slot, offset) in program.places.items()
        }
        names = {number: self._name(place) for number, place in places.items()}
        first, before = len(self._launches), self._last()
        for kernel, reads, writes, scratch, after in program.launches:
            if isinstance(kernel, Merged):  # Its table uses the network's own numbers.
                self._places |= {number: places[number] for number in reads + writes}
            self._launches.append(
                Launch(
                    kernel,
                    tuple(names[number] for number in reads),
                    tuple(names[number] for number in writes),
                    None if scratch is None else names[scratch],
                    tuple(first + earlier for earlier in after) or before,
                )
            )
        if program.workspace_bytes:
            self._nbytes = max(self._nbytes, self._runs_start + program.workspace_bytes)

    def _last(self) -> tuple[int, ...]:
        """The launch that all those so far come before."""
        return (len(self._launches) - 1,) if self._launches else ()

    def _place(self, slab: Slab) -> Place:
        offset = slab.offset * slab.dtype.itemsize
        if slab.buffer in self._scratch:
            return Place(self._workspace, self._scratch[slab.buffer] + offset)
        return Place(slab.buffer, offset)

    def _name(self, place: Place) -> int:
        number = next(self._numbers)
        self._places[number] = place
        return number
