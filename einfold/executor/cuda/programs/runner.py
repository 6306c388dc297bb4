"""A list of operations on a GPU. A call whose addresses recur is replayed as one graph."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from einfold.cache import Cache
from einfold.executor.backend import Array, Backend, dense_form
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.graphs import record
from einfold.executor.cuda.libraries import call_driver
from einfold.executor.cuda.programs.expressions import has_expression
from einfold.executor.cuda.programs.launches import Launch, Launches, Queue
from einfold.executor.graphs import OperationList, problem_of
from einfold.planner.arithmetic import round_up
from einfold.planner.bind import Labels
from einfold.planner.cuda.launch_list import ALIGNMENT
from einfold.planner.graphs.grouping import group
from einfold.planner.graphs.operations import Group, Operation
from einfold.planner.graphs.registers import RegisterPolicy
from einfold.planner.graphs.storage import place
from einfold.planner.lowering import layout_of

_LEAST_GRAPHED_LAUNCHES = 3
_GRAPHS_KEPT, _CALLS_REMEMBERED = 16, 64
_ENTRY_BYTES = 2**20  # Each cache counts its entries in these units.
_SMALL_OUTPUT_BYTES = 2**20
_REPLAYS_BETWEEN_LOOKS = 32  # For better kernels, which are compiled in the background.
_LAUNCH_BYTES = 2**15

_form_of = attrgetter("shape", "strides", "dtype")
_memory_of = attrgetter("data")


class GpuFuser:
    reduces_by_ufunc, most_unrolled_terms = False, 4
    has_loop = staticmethod(has_expression)

    def __init__(self, backend: Backend, device: Device) -> None:
        self.backend, self._device = backend, device

    def best_layout(self, operation: Operation) -> Labels:
        return layout_of(self.backend.lower(problem_of(operation)).result)

    def readable(self, array: Array) -> Array:
        itemsize = array.dtype.itemsize
        is_whole = not any(n % itemsize for n in (array.data.ptr, *array.strides))
        return array if is_whole else array.copy()

    def plan(self, listed: OperationList, most_bytes: int | None) -> "GpuGraphRunner":
        return GpuGraphRunner(listed, most_bytes, self.backend, self._device)


class _Graph:
    """The launches at one set of addresses. It holds none of that memory."""

    handle: Any


class GpuGraphRunner:
    """A call's workspace comes from the allocator, which tends to give the same block again."""

    def __init__(
        self, listed: OperationList, most_bytes: int | None, backend: Backend, device: Device
    ) -> None:
        policy, inputs = RegisterPolicy(ALIGNMENT), len(listed.inputs) + len(listed.constants)
        self.groups: Sequence[Group] = group(listed.operations, listed.buffers, policy)
        placed = place(self.groups, listed.buffers, policy)
        self._listed, self._device = listed, device
        self._plan = Launches(placed, inputs, most_bytes is not None, backend, device)
        self.workspace_bytes = self._plan.workspace_bytes
        self.nbytes = _LAUNCH_BYTES * len(self.groups)
        self._launches: list[Launch] = []
        self._graphs: Cache[tuple[int, ...], _Graph] = Cache(_GRAPHS_KEPT * _ENTRY_BYTES)
        self._seen: Cache[tuple[int, ...], bool] = Cache(_CALLS_REMEMBERED * _ENTRY_BYTES)
        self._replays = self._generation = 0

    def fast_path(self) -> Callable[[tuple[Any, ...]], Any]:
        device, (*_, literals, inputs, constants, outputs) = self._device, self._listed
        self._launches = self._plan.load()
        uploaded = device.upload(literals)
        forms, fixed = list(map(tuple, inputs)), [array.data.ptr for array in constants]
        dense = [dense_form(*form) for form in outputs]
        sizes, places = _blocks([form.nbytes for form in outputs])
        number, cupy, allocate = device.number, device.cupy, device.allocate
        ndarray, only_here = cupy.ndarray, {number}
        current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

        def run(arrays: tuple[Any, ...]) -> Any:
            if not {ndarray}.issuperset(map(type, arrays)) or list(map(_form_of, arrays)) != forms:
                return None
            memories = list(map(_memory_of, arrays))
            if {current_device(), *[x.device_id for x in memories]} != only_here:
                return None
            call_driver("cuCtxSetCurrent", device.context.handle)  # A new thread has none yet.
            stream, blocks = current_stream(number), list(map(allocate, sizes))
            made = [blocks[block] + offset if offset else blocks[block] for block, offset in places]
            slots = [*[x.ptr for x in memories], *fixed, *[x.ptr for x in made]]
            if (handle := stream.ptr) and stream.is_capturing():  # The caller's graph takes them.
                capture = device.captures.of(handle)
                workspace = capture.workspace(handle, self.workspace_bytes, allocate)
                self._enqueue(handle, True, [*slots, workspace.ptr, uploaded.ptr])
                capture.keep((self, uploaded))
            else:
                workspace = allocate(self.workspace_bytes)
                self._start((*slots, workspace.ptr, uploaded.ptr), handle)
            return tuple([ndarray(x.shape, x.dtype, at, x.strides) for x, at in zip(dense, made)])

        return run

    def _start(self, slots: tuple[int, ...], stream: int) -> None:
        if len(self._launches) < _LEAST_GRAPHED_LAUNCHES:
            self._enqueue(stream, False, slots)
            return
        key = (stream, *slots)
        graph = self._graphs.get(key)
        if graph is None and not self._seen.get(key):
            self._seen.put(key, True, _ENTRY_BYTES)
            self._enqueue(stream, False, slots)
            return
        self._replays += 1
        if graph is None:
            graph = self._graphs.put(key, self._recorded(slots), _ENTRY_BYTES)
        elif not self._replays % _REPLAYS_BETWEEN_LOOKS:
            self._look_for_better_kernels()
        call_driver("cuGraphLaunch", graph.handle, stream)

    def _enqueue(self, stream: int, is_captured: bool, slots: Sequence[int]) -> None:
        queue = Queue(stream, is_captured)
        for launch in self._launches:
            launch(queue, slots)

    def _recorded(self, slots: Sequence[int]) -> _Graph:
        graph, queue = _Graph(), Queue(0, True)

        def enqueue(at: int, stream: int) -> None:
            queue.ptr = stream
            self._launches[at](queue, slots)

        self._generation = self._generation or self._newest_generation()
        graph.handle = record(graph, self._device.context, self._plan.after, enqueue)
        return graph

    def _look_for_better_kernels(self) -> None:
        for runner, unaligned in list(self._plan.used):
            runner.specialise_later(unaligned)
        if self._generation != (newest := self._newest_generation()):
            self._generation = newest
            self._graphs.clear()

    def _newest_generation(self) -> int:
        return sum(runner.generation for runner, _ in list(self._plan.used))


def _blocks(outputs: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """From the outputs' bytes: those of the blocks, and each output's block and offset.

    An allocator would shuffle the addresses of equal blocks, so small outputs of one size share a
    block. Those of other sizes stay apart, or a loss that is kept would hold on to its gradients.
    """
    sizes: list[int] = []
    places, shared = [], {}
    for nbytes in (round_up(each, ALIGNMENT) for each in outputs):
        if nbytes > _SMALL_OUTPUT_BYTES or nbytes not in shared:
            shared[nbytes] = len(sizes)
            sizes.append(0)
        places.append((shared[nbytes], sizes[shared[nbytes]]))
        sizes[shared[nbytes]] += nbytes
    return sizes, places
