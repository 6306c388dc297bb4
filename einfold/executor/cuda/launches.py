"""Each launch of a program as a function that puts it on a stream."""

import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, byref, c_char_p, create_string_buffer
from typing import TYPE_CHECKING, Literal

from einfold.executor.cuda import source as sources
from einfold.executor.cuda.compiler import Function
from einfold.executor.cuda.libraries import driver, driver_error
from einfold.executor.cuda.source import Source
from einfold.executor.cuda.tables import build_table
from einfold.planner.cuda import merging, repair
from einfold.planner.cuda.direct import Direct
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.loops import (
    LEFT,
    RESULT,
    RIGHT,
    VECTOR_BYTES,
    WARP,
    Loop,
    count,
    divide_up,
    merged,
    power_of_two_above,
)
from einfold.planner.cuda.lower import MOST_ADDRESSES
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.program import Launch, Place, Program
from einfold.planner.cuda.repair import Repair
from einfold.planner.cuda.tiled import Tiled

if TYPE_CHECKING:
    from einfold.executor.cuda.device import Device

Enqueue = Callable[[int, Sequence[int]], None]
"""Takes a stream and an address for each slot. In a graph, a slot's entry may be the complement
of the address at which its address will be, and one more entry leads to the table of them all."""

Variant = frozenset[int] | Literal["general"]
"""Kernels for which these slots' addresses may be off a vector's boundary, or the general one."""
ALIGNED: frozenset[int] = frozenset()

_FEW_ADDRESSES = 16  # Arguments cost time by the byte, so most launches take a short list.
_CONFIG = struct.Struct("7I4xQQI4x")  # CUlaunchConfig.
# A CUlaunchAttribute that lets a kernel start early. See `await_predecessors` in hardware.cuh.
_START_EARLY = create_string_buffer(struct.pack("I4xi60x", 6, 1))
_THREE_ADDRESSES = struct.Struct("6q")  # Each as a base and an offset.
_GENERAL_FULL = 2**18  # Threads that fill a GPU.


def bind_program(program: Program, variant: Variant, device: "Device") -> list[Enqueue]:
    """Compile and load what is missing. The device must be current."""
    needed = program_sources(program, variant)
    functions = device.kernels.get(source for source in needed if source)
    bound = []
    for launch, source in zip(program.launches, needed):
        kernel = launch.kernel
        if isinstance(kernel, Gemm):
            bound.append(_bind_gemm(kernel, launch, program.places, device))
            continue
        assert source
        if isinstance(kernel, Merged):
            bound.append(_bind_merged(kernel, functions[source], program, device))
        elif isinstance(kernel, Repair):
            bound.append(_bind_repair(kernel, functions[source], launch, program, device))
        else:
            bind = _bind_general if source.template == "general.cu" else bind_step
            bound.append(bind(kernel, functions[source], _places(launch, program), device))
    return bound


def program_sources(program: Program, variant: Variant) -> list[Source | None]:
    """The source of each launch that has one."""

    def source_of(launch: Launch) -> Source | None:
        kernel = launch.kernel
        if isinstance(kernel, Gemm):
            return None
        if isinstance(kernel, Merged):
            return sources.merged_source(kernel, _merged_capacity(program))
        if isinstance(kernel, Repair):
            return sources.repair_source(kernel)
        if variant == "general":
            return sources.general_source(kernel.types)
        sides = zip((LEFT, RIGHT, RESULT), _places(launch, program))
        unaligned = [side for side, (slot, at) in sides if slot in variant or at % VECTOR_BYTES]
        return sources.step_source(kernel, unaligned)

    return list(map(source_of, program.launches))


def _places(launch: Launch, program: Program) -> list[Place]:
    """Those of a step's left input, its right and its result."""
    return [program.places[n] for n in (launch.reads[0], launch.reads[-1], *launch.writes)]


def launcher(
    function: Function, blocks: int, threads: int, shared_bytes: int, early: bool
) -> Callable[[int, bytes], None]:
    """A function of a stream and the kernel's one argument. It shares no state between calls."""
    launch, attribute = driver().cuLaunchKernelEx, addressof(_START_EARLY)

    def config_for(stream: int) -> bytes:
        return _CONFIG.pack(
            blocks, 1, 1, threads, 1, 1, shared_bytes, stream, attribute, int(early)
        )

    default = config_for(0)

    def enqueue(stream: int, argument: bytes) -> None:
        config = config_for(stream) if stream else default
        if status := launch(config, function.handle, byref(c_char_p(argument)), None):
            raise driver_error("cuLaunchKernelEx", status)

    return enqueue


def bind_step(
    kernel: Direct | Tiled, function: Function, places: Sequence[Place], device: "Device"
) -> Enqueue:
    shared_bytes = kernel.shared_bytes if isinstance(kernel, Tiled) else 0
    launch = launcher(
        function, kernel.blocks, kernel.threads, shared_bytes, device.gpu.starts_kernels_early
    )
    (left, left_at), (right, right_at), (result, result_at) = places
    pack = _THREE_ADDRESSES.pack

    def enqueue(stream: int, slots: Sequence[int]) -> None:
        launch(stream, pack(slots[left], left_at, slots[right], right_at, slots[result], result_at))

    return enqueue


def _bind_general(
    kernel: Direct | Tiled, function: Function, places: Sequence[Place], device: "Device"
) -> Enqueue:
    kept, summed = (merged(n for n in kernel.loops if bool(n.result) == k) for k in (True, False))
    outputs, terms = count(kept), count(n for n in kernel.loops if not n.result)
    sharers = power_of_two_above(min(_GENERAL_FULL / outputs, terms / kernel.splits, WARP))
    header = (
        outputs,
        terms,
        len(kept),
        len(summed),
        sharers,
        kernel.splits,
        kernel.split_stride,
        0,
    )
    fields = [*header]
    for loop in kept + summed + (Loop(1, 0, 0, 0),) * (sources.GENERAL_LOOPS - len(kept + summed)):
        strides = (loop.left, loop.right, loop.result)
        fields += [loop.size, *(stride // loop.step for stride in strides), loop.step, loop.overlap]
    constant = struct.pack(f"{len(fields)}i", *fields)
    blocks = divide_up(outputs, sources.GENERAL_THREADS // sharers) * kernel.splits
    launch = launcher(function, blocks, sources.GENERAL_THREADS, 0, device.gpu.starts_kernels_early)
    return _with_addresses(launch, places, constant)


def _bind_repair(
    kernel: Repair, function: Function, launch: Launch, program: Program, device: "Device"
) -> Enqueue:
    start = launcher(function, kernel.blocks, repair.THREADS, 0, device.gpu.starts_kernels_early)
    left, right, total, result = (program.places[n] for n in launch.reads + launch.writes)
    return _with_addresses(start, (left, right, result, total))


def _with_addresses(
    launch: Callable[[int, bytes], None], places: Sequence[Place], rest: bytes = b""
) -> Enqueue:
    pack = struct.Struct(f"{2 * len(places)}q").pack

    def enqueue(stream: int, slots: Sequence[int]) -> None:
        launch(stream, pack(*[n for slot, at in places for n in (slots[slot], at)]) + rest)

    return enqueue


def _bind_gemm(
    kernel: Gemm, launch: Launch, places: Mapping[int, Place], device: "Device"
) -> Enqueue:
    assert launch.scratch is not None
    multiply = device.cublas.product(kernel)
    used = [places[number] for number in (*launch.reads, *launch.writes, launch.scratch)]

    def enqueue(stream: int, slots: Sequence[int]) -> None:
        multiply(stream, *[slots[slot] + at for slot, at in used])

    return enqueue


def _bind_merged(kernel: Merged, function: Function, program: Program, device: "Device") -> Enqueue:
    table = device.upload(build_table(kernel, program.places))
    launch = launcher(
        function,
        len(kernel.subtrees),
        merging.THREADS,
        kernel.shared_bytes,
        device.gpu.starts_kernels_early,
    )
    passed = 0 if program.graphed else program.slots
    pack = struct.Struct(f"{2 + passed}q{8 * (_merged_capacity(program) - passed)}x").pack

    def enqueue(stream: int, slots: Sequence[int]) -> None:
        launch(stream, pack(table.ptr, 0, *slots) if passed else pack(table.ptr, slots[-1]))

    return enqueue


def _merged_capacity(program: Program) -> int:
    return _FEW_ADDRESSES if program.graphed or program.slots <= _FEW_ADDRESSES else MOST_ADDRESSES


def bind_address_writer(slots: int, device: "Device") -> Callable[[int, int, Sequence[int]], None]:
    """A function that writes addresses, in stream order, to a table on the GPU."""
    capacity = _FEW_ADDRESSES if slots <= _FEW_ADDRESSES else MOST_ADDRESSES
    (function,) = device.kernels.get([sources.addresses_source(capacity)]).values()
    launch = launcher(function, 1, sources.ADDRESS_THREADS, 0, early=False)

    def write(stream: int, table: int, addresses: Sequence[int]) -> None:
        for first in range(0, slots, capacity):
            part = addresses[first : first + capacity]
            layout = f"{2 + len(part)}q{8 * (capacity - len(part))}x"
            launch(stream, struct.pack(layout, table + 8 * first, len(part), *part))

    return write
