"""Each group of a list of operations as a launch, with its places in memory."""

import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from einfold.executor.backend import Backend
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.graphs import replay_bytes
from einfold.executor.cuda.launches import launcher
from einfold.executor.cuda.programs.chains import chain_kernel, factors_of
from einfold.executor.cuda.runner import CudaRunner, Unaligned
from einfold.executor.graphs import problem_of
from einfold.planner.arithmetic import round_up
from einfold.planner.cuda.launch_list import ALIGNMENT, Place
from einfold.planner.cuda.loops import VECTOR_BYTES
from einfold.planner.graphs.operations import Access, Home, Operation
from einfold.planner.graphs.registers import THREADS
from einfold.planner.graphs.storage import Placed

# Up to here nothing shares memory, so a graph can run whatever is independent at the same time.
_MOST_UNSHARED_BYTES = 2**29
WORKSPACE_SLOT, LITERALS_SLOT = -2, -1
"""They follow those of the inputs and the outputs."""


class Queue:
    """A `LendingStream`, which lends each contraction its part of the workspace."""

    def __init__(self, stream: int, is_captured: bool) -> None:
        self.ptr, self._is_captured = stream, is_captured
        self.scratch = _Lent(0)

    def is_capturing(self) -> bool:
        return self._is_captured

    def lend(self, nbytes: int) -> Any:
        return self.scratch  # Specialising never adds to a launch list's workspace.


class _Lent(NamedTuple):
    ptr: int


Launch = Callable[[Queue, Sequence[int]], None]
"""It takes the address of each slot."""


class Launches:
    def __init__(
        self, placed: Placed, inputs: int, is_frugal: bool, backend: Backend, device: Device
    ) -> None:
        self._device, self._inputs, self._buffers = device, inputs, list(placed.buffers)
        self._placed, self._backend = placed, backend
        problems = {
            at: operations[0].anonymous
            for at, (operations, cuts, *_) in enumerate(placed.groups)
            if operations[0].is_contraction and not cuts
        }
        schedules = {x: backend.lower(problem_of(x)) for x in set(problems.values())}
        self._schedules, self._problems = schedules, problems
        self._scratch = {
            at: round_up(replay_bytes(schedules[x].code), ALIGNMENT) for at, x in problems.items()
        }
        self.used: set[tuple[CudaRunner, Unaligned]] = set()
        """The contractions that have been started."""
        self.after: list[Sequence[int]] = [range(at)[-1:] for at in range(len(placed.groups))]
        """The launches that each must wait for."""
        self._scratch_at = dict.fromkeys(problems, placed.shared_bytes)
        self.workspace_bytes = placed.shared_bytes + max(self._scratch.values(), default=0)
        if not is_frugal:
            self._spread_out()

    def _spread_out(self) -> None:
        """Give every buffer memory of its own, if that is not too much."""
        touched = [
            [x.buffer for each in group.operations for x in each.accesses]
            for group in self._placed.groups
        ]
        shared = {n for own in touched for n in own if self._buffers[n].home is Home.SHARED}
        sizes = {n: round_up(self._buffers[n].nbytes, ALIGNMENT) for n in sorted(shared)}
        if sum(sizes.values()) + sum(self._scratch.values()) > _MOST_UNSHARED_BYTES:
            return
        end = 0
        for number, nbytes in sizes.items():
            self._buffers[number] = self._buffers[number]._replace(position=end)
            end += nbytes
        for at, nbytes in self._scratch.items():
            self._scratch_at[at], end = end, end + nbytes
        self.workspace_bytes = end
        writers: dict[int, int] = {}
        readers: defaultdict[int, set[int]] = defaultdict(set)
        for at, (group, own) in enumerate(zip(self._placed.groups, touched)):
            written = {operation.result.buffer for operation in group.operations}
            earlier = {writers[n] for n in own if n in writers}
            self.after[at] = sorted(earlier.union(*(readers.pop(n, ()) for n in written)))
            writers |= dict.fromkeys(written, at)
            for number in set(own) - written:
                readers[number].add(at)

    def load(self) -> list[Launch]:
        """This compiles the kernels of chains that have never been needed, on all cores."""
        groups, device = self._placed.groups, self._device
        runners: dict[Operation, Any] = {
            x: self._backend.load(s) for x, s in self._schedules.items()
        }
        kernels = {
            at: chain_kernel(group, self._placed)
            for at, group in enumerate(groups)
            if at not in self._problems
        }
        sources = list(dict.fromkeys(kernel.source for kernel in kernels.values()))
        functions = dict(zip(sources, device.functions.get_all(sources)))

        def chain(at: int) -> Launch:
            source, arrays, rest, blocks = kernels[at]
            start = launcher(functions[source], blocks, THREADS, 0, device.gpu.starts_kernels_early)
            places, pack = list(map(self._place, arrays)), struct.Struct(f"{len(arrays)}q").pack
            return lambda queue, slots: start(
                queue.ptr, pack(*[slots[n] + offset for n, offset in places]) + rest
            )

        return [
            chain(at) if at in kernels else self._contraction(at, runners[self._problems[at]])
            for at in range(len(groups))
        ]

    def _contraction(self, at: int, runner: CudaRunner) -> Launch:
        (operation,) = self._placed.groups[at].operations
        places, factors = list(map(self._place, operation.accesses)), factors_of(operation)
        scratch_at, used = self._scratch_at[at], self.used

        def launch(queue: Queue, slots: Sequence[int]) -> None:
            addresses = [slots[slot] + offset for slot, offset in places]
            unaligned = frozenset([n for n, x in enumerate(addresses) if x % VECTOR_BYTES])
            queue.scratch = _Lent(slots[WORKSPACE_SLOT] + scratch_at)
            runner.start(queue, addresses, (), factors, unaligned)
            used.add((runner, unaligned))

        return launch

    def _place(self, access: Access) -> Place:
        home, _, position = self._buffers[access.buffer]
        if home in (Home.INPUT, Home.OUTPUT):
            return Place(position + self._inputs * (home is Home.OUTPUT), access.offset)
        slot = LITERALS_SLOT if home is Home.LITERAL else WORKSPACE_SLOT
        return Place(slot, position + access.offset)
