"""Launches with their places in memory and their dependencies: what the executor is given."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from einfold.planner.arithmetic import round_up
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.repair import Repair
from einfold.planner.cuda.rescale import Rescale
from einfold.planner.cuda.route import Kernel
from einfold.planner.cuda.specialise import Specialised
from einfold.planner.workspace import Workspace

ALIGNMENT = 256  # What cuBLAS asks of its scratch space.
# A step that writes more fills the GPU alone, so it loses nothing by waiting for used space.
_LARGE_BYTES = 2**24


class Place(NamedTuple):
    """Where a buffer starts."""

    slot: int
    """Which of a run's addresses: the operands', then the result's, then the workspace's."""
    offset: int


class Launch(NamedTuple):
    """A kernel and the numbers of its buffers."""

    kernel: Kernel | Specialised | Merged | Repair | Rescale
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scratch: int | None = None
    after: tuple[int, ...] = ()
    """In a graph, the earlier launches that it must wait for."""


class LaunchList(NamedTuple):
    launches: tuple[Launch, ...]
    """They are in an order in which they can run one by one."""
    places: Mapping[int, Place]
    slots: int
    workspace_bytes: int
    graphed: int
    """How many of the first launches are replayed as one graph."""
    given: Sequence[int] = ()
    nbytes: Mapping[int, int] = MappingProxyType({})
    """These two are what `arrange` was given, if it placed the buffers."""


def arrange(
    launches: Sequence[Launch], given: Sequence[int], nbytes: Mapping[int, int], graphed: int
) -> LaunchList:
    """Place every buffer but the `given` ones, which are the operands and the result. Each
    of the others is read by one later launch, after any that change it in place.

    In a graph, taking over a dead buffer means waiting for its reader. So small buffers are reused
    only by launches that wait for that reader anyway, which keeps subtrees independent.
    """
    shared, private_bytes = Workspace(ALIGNMENT), 0
    offsets: dict[int, int] = {}
    private: dict[int, tuple[int, int]] = {}  # The length and offset of each small buffer.
    spare: dict[int, list[tuple[int, int]]] = {}  # Such spans that are free once a launch is done.
    vacated: list[tuple[int, int, int]] = []  # Start, end and last user of dead shared buffers.
    writers: dict[int, int] = {}
    ordered = []
    for at, launch in enumerate(launches):
        after = {writers[number] for number in launch.reads if number in writers}
        free = sorted(span for earlier in after for span in spare.pop(earlier, ()))
        scratch = () if launch.scratch is None else (launch.scratch,)
        in_place = set(launch.writes).intersection(launch.reads)
        for number in (*launch.writes, *scratch):
            writers[number] = at
            if number not in nbytes or number in in_place:
                continue
            size = round_up(nbytes[number], ALIGNMENT)
            if graphed and size < _LARGE_BYTES:
                span = next((span for span in free if span[0] >= size), None)
                if span:
                    free.remove(span)
                else:
                    span, private_bytes = (size, private_bytes), private_bytes + size
                private[number] = span
            else:
                start = offsets[number] = shared.reserve(size)
                after |= {
                    user for low, high, user in vacated if low < start + size and start < high
                }
                vacated = [span for span in vacated if span[0] < start or span[1] > start + size]
        for number in (*launch.reads, *scratch):
            if number in in_place:
                continue
            if number in private:
                free.append(private[number])
            elif number in offsets:
                shared.release(offsets[number])
                vacated.append((offsets[number], offsets[number] + nbytes[number], at))
        spare[at] = free
        ordered.append(launch._replace(after=tuple(sorted(after))))

    offsets |= {number: shared.size + offset for number, (_, offset) in private.items()}
    places = {number: Place(slot, 0) for slot, number in enumerate(given)}
    places |= {number: Place(len(given), offset) for number, offset in offsets.items()}
    total = shared.size + private_bytes
    return LaunchList(tuple(ordered), places, len(given) + 1, total, graphed, given, nbytes)
