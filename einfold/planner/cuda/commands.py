"""A list of commands as one launch list, so that a call starts one graph and waits for nothing."""

from collections.abc import Sequence
from itertools import count

from einfold.planner.arithmetic import round_up
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.general import General
from einfold.planner.cuda.launch_list import ALIGNMENT, Launch, LaunchList, Place
from einfold.planner.cuda.lower import MOST_ADDRESSES, lower
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.repair import repair_for
from einfold.planner.dtypes import DType, working_dtype
from einfold.planner.lowering import Problem, Schedule
from einfold.planner.pairing import Pairing
from einfold.planner.passes.commands import (
    Clear,
    CommandList,
    Contract,
    Copy,
    Repair,
    View,
    copy_problem,
    view_of,
)


def join(schedule: Schedule, gpu: Gpu) -> Schedule:
    """The schedule with a `LaunchList` for its code, or as it is if some command has no kernel."""
    code: CommandList = schedule.code
    if len(schedule.problem.operands) + 2 > MOST_ADDRESSES:
        return schedule
    joiner = _Joiner(schedule.problem, code, gpu)
    for command in code.commands:
        match command:
            case Contract():
                joiner.add_contraction(command)
            case Copy(source, target):
                joiner.add_copy(source, target)
            case Clear(target):
                joiner.add_clear(target)
            case Repair():
                pass  # Each region has been followed by its own repairs.
            case _:
                return schedule
    launch_list = joiner.finish()
    return schedule._replace(peak_bytes=launch_list.workspace_bytes, code=launch_list)


class _Joiner:
    """The workspace holds the commands' scratch, two sums for repairs, then what each one needs."""

    def __init__(self, problem: Problem, code: CommandList, gpu: Gpu) -> None:
        self._problem, self._scratch, self._gpu = problem, code.scratch, gpu
        self._workspace = len(problem.operands) + 1  # Its slot.
        self._launches: list[Launch] = []
        self._places: dict[int, Place] = {}
        self._numbers = count(-1, -1)
        self._sums_start = round_up(code.workspace_bytes, ALIGNMENT)
        self._private_start = self._sums_start + 2 * ALIGNMENT
        self._summed: dict[int, View] = {}  # The tensor whose sum each of the two places holds.
        self._nbytes = code.workspace_bytes

    def add_contraction(self, command: Contract) -> None:
        given = [self._place(view) for view in (*command.operands, command.result)]
        self._splice(command.schedule.code, given)
        region, value = command.region, working_dtype(self._problem.dtype)
        if region is None or value.kind not in "fc":
            return
        for at in region.times_padding:
            total = self._sum_of(view_of(region.inputs[at]), at, value)
            kernel = repair_for(command.schedule.problem, region.padded, region.box, self._gpu)
            *reads, result = map(self._name, (*given[:2], total, given[2]))
            self._launches.append(Launch(kernel, tuple(reads), (result,), None, self._last()))

    def add_copy(self, source: View, target: View) -> None:
        launch_list = lower(copy_problem(source, target, self._problem), self._gpu).code
        self._splice(launch_list, [self._place(source), self._place(target)])

    def add_clear(self, target: View) -> None:
        """The semiring's zero is written as a sum of no terms."""
        source = target._replace(shape=(1,) * len(target.shape))
        launch_list: LaunchList = lower(self._in_semiring(source, target), self._gpu).code
        (launch,) = launch_list.launches
        assert isinstance(launch.kernel, General)
        launch = launch._replace(kernel=launch.kernel.without_terms())
        self._splice(launch_list._replace(launches=(launch,)), [self._place(target)] * 2)

    def finish(self) -> LaunchList:
        launches = tuple(self._launches)
        # In a graph only the workspace stays at one address, which cuBLAS needs.
        can_graph = len(launches) > 1 and all(
            self._places[number].slot == self._workspace
            for launch in launches
            if isinstance(launch.kernel, Gemm)
            for number in launch.reads + launch.writes
        )
        nbytes = round_up(self._nbytes, ALIGNMENT)
        return LaunchList(
            launches, self._places, self._workspace + 1, nbytes, len(launches) * can_graph
        )

    def _in_semiring(self, source: View, target: View) -> Problem:
        return copy_problem(source, target, self._problem)._replace(semiring=self._problem.semiring)

    def _sum_of(self, view: View, side: int, value: DType) -> Place:
        """Where the sum of a tensor is. If any element makes NaN with zero, so does that sum, in
        every semiring."""
        place = Place(self._workspace, self._sums_start + side * ALIGNMENT)
        if self._summed.get(side) != view:
            self._summed[side] = view
            copy = self._in_semiring(view, view)
            pairing = Pairing((0,), 1, (), (), (), copy.pairings[0].rows)
            problem = copy._replace(pairings=(pairing,), dtype=value, result={})
            self._splice(lower(problem, self._gpu).code, [self._place(view), place])
            self._nbytes = max(self._nbytes, self._private_start)
        return place

    def _splice(self, launch_list: LaunchList, given: Sequence[Place]) -> None:
        """Append a list's launches, with its operands and then its result in these places."""
        starts = [*given, Place(self._workspace, self._private_start)]
        places = {
            number: Place(starts[slot].slot, starts[slot].offset + offset)
            for number, (slot, offset) in launch_list.places.items()
        }
        names = {number: self._name(place) for number, place in places.items()}
        first, before = len(self._launches), self._last()
        for kernel, reads, writes, scratch, after in launch_list.launches:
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
        if launch_list.workspace_bytes:
            self._nbytes = max(self._nbytes, self._private_start + launch_list.workspace_bytes)

    def _last(self) -> tuple[int, ...]:
        """The launch that all those so far come before."""
        return (len(self._launches) - 1,) if self._launches else ()

    def _place(self, view: View) -> Place:
        offset = view.offset * view.dtype.itemsize
        if view.buffer in self._scratch:
            return Place(self._workspace, self._scratch[view.buffer] + offset)
        return Place(view.buffer, offset)

    def _name(self, place: Place) -> int:
        number = next(self._numbers)
        self._places[number] = place
        return number
