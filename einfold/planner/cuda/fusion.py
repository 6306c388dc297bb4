"""Which launches of a call that recurs become one fused kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from einfold.planner.cuda import fused
from einfold.planner.cuda.cost import Gpu
from einfold.planner.cuda.fused import Fused
from einfold.planner.cuda.general import General
from einfold.planner.cuda.launch_list import Launch, LaunchList, arrange
from einfold.planner.cuda.specialise import price, specialise

_MOST_STEPS = 6  # By then the arithmetic hides the memory's time, and each step adds to the code.
_LEAST_GAIN = 0.05  # The estimates are no better than this.


class _Fusion(NamedTuple):
    saving: float
    """In microseconds."""
    positions: Sequence[int]
    kernel: Fused


def fuse(launch_list: LaunchList, gpu: Gpu, pause: Callable[[], None]) -> LaunchList:
    """The list with chains of general kernels fused, in no more workspace than it had. It calls
    `pause` after each chain that it prices."""
    if not launch_list.nbytes:
        return launch_list
    launches = launch_list.launches
    found = [each for run in runs(launches) for each in _best(launches, run, gpu, pause)]
    found.sort(key=lambda fusion: -fusion.saving)
    if not found:
        return launch_list
    if (whole := _with(launch_list, found)).workspace_bytes <= launch_list.workspace_bytes:
        return whole
    # A chain's input and result are alive together, which its steps' may never have been.
    taken: list[_Fusion] = []
    for fusion in found:
        if _with(launch_list, [*taken, fusion]).workspace_bytes <= launch_list.workspace_bytes:
            taken.append(fusion)
        pause()
    return _with(launch_list, taken)


def runs(launches: Sequence[Launch]) -> Iterator[list[int]]:
    """The positions of launches that could be fused, each of which reads the one before."""
    found: dict[int, list[int]] = {}  # By the buffer that each ends in.
    ended: list[list[int]] = []
    for at, launch in enumerate(launches):
        kernel = launch.kernel
        if isinstance(kernel, General) and kernel.choice.splits == 1 and fused.takes(kernel.nest):
            found[launch.writes[0]] = [*found.pop(launch.reads[0], ()), at]
        else:  # It may change a buffer in place, which must then be in memory.
            ended += [found.pop(number) for number in launch.writes if number in found]
    return (run for run in (*ended, *found.values()) if len(run) > 1)


def _best(
    launches: Sequence[Launch], run: list[int], gpu: Gpu, pause: Callable[[], None]
) -> list[_Fusion]:
    """The chains within a run that save the most, by dynamic programming."""
    kernels = [each for at in run if isinstance(each := launches[at].kernel, General)]
    alone = [price(specialise(kernel, gpu, pause), gpu) for kernel in kernels]
    best: list[list[_Fusion]] = [[]]  # For the first launches of the run, by their number.
    for end in range(1, len(run) + 1):
        choices = [best[-1]]
        for start in reversed(range(max(end - _MOST_STEPS, 0), end - 1)):
            nests = [kernel.nest for kernel in kernels[start:end]]
            priced = [(price(kernel, gpu), kernel) for kernel in fused.candidates(nests, gpu)]
            pause()
            if not priced:
                break  # A longer chain has these labels too.
            microseconds, kernel = min(priced, key=lambda row: row[0])
            apart = sum(alone[start:end])
            if microseconds < (1 - _LEAST_GAIN) * apart:
                choices.append(
                    [*best[start], _Fusion(apart - microseconds, run[start:end], kernel)]
                )
        best.append(max(choices, key=lambda fusions: sum(each.saving for each in fusions)))
    return best[-1]


def _with(launch_list: LaunchList, fusions: Sequence[_Fusion]) -> LaunchList:
    """Each fused kernel takes the place of its last step, by when all its matrices exist."""
    launches = dict(enumerate(launch_list.launches))
    for _, positions, kernel in fusions:
        *earlier, last = positions
        steps = [*map(launches.pop, earlier), launches[last]]
        reads = (steps[0].reads[0], *(step.reads[1] for step in steps))
        launches[last] = Launch(kernel, reads, steps[-1].writes)
    graphed = sum(at < launch_list.graphed for at in launches)
    return arrange(list(launches.values()), launch_list.given, launch_list.nbytes, graphed)
