"""Each launch of a launch list as a function that puts it on a stream."""

import struct
from collections.abc import Callable, Container, Mapping, Sequence
from ctypes import addressof, c_char_p
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from einfold.executor.cuda import source as sources
from einfold.executor.cuda.device import Device
from einfold.executor.cuda.factors import is_alpha_zero
from einfold.executor.cuda.functions import Function
from einfold.executor.cuda.libraries import driver, driver_error
from einfold.executor.cuda.source import FEW_ADDRESSES, Family, Source
from einfold.executor.cuda.specialised import step_source
from einfold.executor.cuda.tables import build_table
from einfold.planner.cuda import merging, repair, rescale
from einfold.planner.cuda.arguments import (
    LOOP_FIELDS,
    general_launch,
    loop_fields,
    simplest_launch,
    tensor_flags,
)
from einfold.planner.cuda.fused import Fused
from einfold.planner.cuda.gemm import Gemm
from einfold.planner.cuda.general import General
from einfold.planner.cuda.launch_list import Launch, LaunchList, Place
from einfold.planner.cuda.loops import LEFT, RESULT, RIGHT, VECTOR_BYTES, count
from einfold.planner.cuda.lower import MOST_ADDRESSES
from einfold.planner.cuda.merging import Merged
from einfold.planner.cuda.repair import Repair
from einfold.planner.cuda.rescale import Rescale
from einfold.planner.cuda.specialise import Specialised

Enqueue = Callable[[int, Sequence[int], bytes], None]
"""It takes a stream, an address for each slot, and the call's packed factors. In a graph, a slot's
entry may be the complement of the address at which its address will be, and one more entry leads to
the table of them all."""

pack_addresses = struct.Struct("6q").pack
"""It takes a base and an offset for each of a step's three tensors."""

_WHOLE, _MEASURE, _SHIFT = range(3)  # The phases of `rescale.cu`.
_MOST_SIMPLE_TERMS = 10**12  # On more, the simplest kernel takes longer than compiling a tiled one.


class Bound(NamedTuple):
    """A launch list's launches, ready for a stream."""

    launches: list[Enqueue]
    is_provisional: bool
    """Whether the simplest general kernel took the place of one that was not yet compiled."""


def bind_launches(launch_list: LaunchList, unaligned: Container[int], device: Device) -> Bound:
    """The addresses in the `unaligned` slots may be off a vector's boundary."""
    launches, is_provisional = [], False
    for launch in launch_list.launches:
        kernel = launch.kernel
        if isinstance(kernel, General):
            enqueue, is_replaced = _bind_general(kernel, _places(launch, launch_list), device)
            is_provisional |= is_replaced
        elif isinstance(kernel, Gemm):
            enqueue = _bind_gemm(kernel, launch, launch_list.places, device)
        elif isinstance(kernel, Merged):
            enqueue = _bind_merged(kernel, launch_list, device)
        elif isinstance(kernel, Repair):
            enqueue = _bind_repair(kernel, launch, launch_list, device)
        elif isinstance(kernel, Rescale):
            used = (*launch.reads, *launch.writes, launch.scratch or launch.writes[-1])
            enqueue = bind_rescale(kernel, [launch_list.places[n] for n in used], device)
        else:
            source = specialised_source(launch, launch_list, unaligned)
            assert source
            places = _places(launch, launch_list)
            if isinstance(kernel, Fused):
                places = [launch_list.places[n] for n in launch.reads + launch.writes]
            enqueue = bind_specialised(kernel, source, places, device)
        launches.append(enqueue)
    return Bound(launches, is_provisional)


def specialised_source(
    launch: Launch, launch_list: LaunchList, unaligned: Container[int]
) -> Source | None:
    """Returns None unless the launch's kernel is specialised."""
    if not isinstance(launch.kernel, Specialised):
        return None
    sides = zip((LEFT, RIGHT, RESULT), _places(launch, launch_list))
    off_boundary = [side for side, (slot, at) in sides if slot in unaligned or at % VECTOR_BYTES]
    return step_source(launch.kernel, off_boundary)


def _places(launch: Launch, launch_list: LaunchList) -> list[Place]:
    """The places of a step's left input, its right and its result."""
    return [launch_list.places[n] for n in (launch.reads[0], launch.reads[-1], *launch.writes)]


def launcher(
    function: Function, blocks: int, threads: int, shared_bytes: int, early: bool
) -> Callable[[int, bytes], None]:
    """Returns a function of a stream and the kernel's one argument. Threads may share it."""
    launch, new_config, attributes = (
        driver().cuLaunchKernelEx,
        driver().CUlaunchConfig,
        _attributes(early),
    )
    latest: tuple[int, Any] = -1, None  # A stream and its configuration, replaced together.

    def enqueue(stream: int, argument: bytes) -> None:
        nonlocal latest
        known, config = latest
        if known != stream:
            config = new_config()
            config.gridDimX, config.blockDimX, config.hStream = blocks, threads, stream
            config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
            config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, early
            latest = stream, config
        pointer = c_char_p(argument)
        if status := launch(config, function.handle, addressof(pointer), 0)[0]:
            raise driver_error("cuLaunchKernelEx", status)

    return enqueue


@cache
def _attributes(early: bool) -> list[Any]:
    """Those that let a kernel start early, if it may. See `await_predecessors` in hardware.cuh."""
    attribute = driver().CUlaunchAttribute()
    attribute.id = (
        driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    )
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute] * early


def bind_specialised(
    kernel: Specialised, source: Source, places: Sequence[Place], device: Device
) -> Enqueue:
    function, early = device.functions.get(source), device.gpu.starts_kernels_early
    launch = launcher(function, kernel.blocks, kernel.threads, source.shared_bytes, early)
    if len(places) == 3:
        return _with_three_addresses(launch, places, b"")
    pack = struct.Struct(f"{2 * len(places)}q").pack

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        launch(stream, pack(*[n for slot, at in places for n in (slots[slot], at)]) + factors)

    return enqueue


def _bind_general(kernel: General, places: Sequence[Place], device: Device) -> tuple[Enqueue, bool]:
    """It also says whether the simplest kernel has to take this one's place."""
    functions, gpu, nest = device.functions, device.gpu, kernel.nest
    plan = general_launch(kernel, gpu)
    family = sources.family_of(nest.types, plan.is_large)
    source = wanted = sources.general_source(family, plan.member, gpu)
    if (
        functions.get_if_compiled(source) is None
        and nest.outputs * nest.sizes[3] <= _MOST_SIMPLE_TERMS
    ):
        plan = simplest_launch(kernel, gpu)
        source = sources.general_source(
            sources.family_of(nest.types, plan.is_large), plan.member, gpu
        )
    function, early = functions.get(source), gpu.starts_kernels_early
    functions.build_family(family)
    launch = launcher(function, plan.blocks, source.threads, source.shared_bytes, early)
    rest = pack_arguments(plan.header, plan.loops, plan.is_large)
    return _with_three_addresses(launch, places, rest), source != wanted


def pack_arguments(header: Sequence[int], loops: Sequence[int], is_large: bool) -> bytes:
    """What a general kernel takes after its tensors' addresses and the factors."""
    return _argument_layout(len(header), len(loops) // LOOP_FIELDS, is_large).pack(*header, *loops)


@cache
def _argument_layout(header: int, loops: int, is_large: bool) -> struct.Struct:
    word, loop = ("Q", "5Q3q") if is_large else ("I", "5I3i")
    unused = (sources.loop_capacity(is_large) - loops) * struct.calcsize(loop)
    return struct.Struct(f"{header}{word}{loop * loops}{unused + 12}x")  # 12 for its alignment.


def _with_three_addresses(
    launch: Callable[[int, bytes], None], places: Sequence[Place], rest: bytes
) -> Enqueue:
    (left, left_at), (right, right_at), (result, result_at) = places

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        addresses = slots[left], left_at, slots[right], right_at, slots[result], result_at
        launch(stream, pack_addresses(*addresses) + factors + rest)

    return enqueue


def _bind_repair(
    kernel: Repair, launch: Launch, launch_list: LaunchList, device: Device
) -> Enqueue:
    function = device.functions.get(sources.repair_source(sources.family_of(kernel.types, True)))
    start = launcher(function, kernel.blocks, repair.THREADS, 0, device.gpu.starts_kernels_early)
    left, right, total, result = (launch_list.places[n] for n in launch.reads + launch.writes)
    records = []
    for first, length, outputs, terms in ((0, 0, kernel.outputs, kernel.terms), *kernel.bounds):
        layout = "qQ" + "5Q3q" * len(outputs + terms)
        records.append(struct.pack(layout, first, length, *loop_fields(outputs + terms, True)))
    table = device.upload(b"".join(records))
    sizes = count(kernel.outputs), count(kernel.terms), len(kernel.outputs), len(kernel.terms)
    rest = struct.pack("7Q", *sizes, len(kernel.bounds), kernel.blocks, tensor_flags(kernel.types))

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        addresses = [n for slot, at in (left, right, result, total) for n in (slots[slot], at)]
        start(stream, struct.pack("9q", *addresses, table.ptr) + rest)

    return enqueue


def bind_rescale(kernel: Rescale, places: Sequence[Place], device: Device) -> Enqueue:
    """The places are the sources', the targets', the largest magnitudes' and the scratch's. Only
    those in the workspace have offsets, so each address takes one word."""
    function = device.functions.get(sources.rescale_source(kernel.real_bytes))
    launch = launcher(function, kernel.blocks, rescale.THREADS, 0, device.gpu.starts_kernels_early)
    arrays, length = len(kernel.lengths), kernel.lengths[0]
    layout = "6q" + "2q2i" * arrays + f"{struct.calcsize('2q2i') * (rescale.MOST_ARRAYS - arrays)}x"
    phases, counts = (
        ((_MEASURE, _SHIFT), [kernel.strip]) if kernel.strip else ((_WHOLE,), kernel.lengths)
    )

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        *ends, found, of_strips = [slots[slot] + at for slot, at in places]
        records = chain.from_iterable(zip(ends, ends[arrays:], counts, kernel.positions))
        fields = kernel.ceiling, found, of_strips, kernel.blocks, length, *records
        for phase in phases:
            launch(stream, struct.pack(layout, phase, *fields))

    return enqueue


def _bind_gemm(
    kernel: Gemm, launch: Launch, places: Mapping[int, Place], device: Device
) -> Enqueue:
    assert launch.scratch is not None
    multiply = device.cublas.product(kernel)
    used = [places[number] for number in (*launch.reads, *launch.writes, launch.scratch)]

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        if kernel.types.is_scaled and is_alpha_zero(factors, kernel.types.value.name):
            # cuBLAS would skip the product, and so hide a NaN in it.
            general, _ = _bind_general(kernel.as_general(device.gpu), used[:3], device)
            general(stream, slots, factors)
        else:
            multiply(stream, factors, *[slots[slot] + at for slot, at in used])

    return enqueue


def _bind_merged(kernel: Merged, launch_list: LaunchList, device: Device) -> Enqueue:
    passed = 0 if launch_list.graphed else launch_list.slots
    capacity = _capacity(passed)
    family = Family(kernel.value, kernel.converted, kernel.semiring)
    function = device.functions.get(sources.merged_source(family, capacity, device.gpu))
    table = device.upload(build_table(kernel, launch_list.places))
    launch = launcher(
        function,
        len(kernel.subtrees),
        merging.THREADS,
        kernel.shared_bytes,
        device.gpu.starts_kernels_early,
    )
    pack = struct.Struct(f"{2 + passed}q{8 * (capacity - passed)}x").pack

    def enqueue(stream: int, slots: Sequence[int], factors: bytes) -> None:
        launch(stream, pack(table.ptr, 0, *slots) if passed else pack(table.ptr, slots[-1]))

    return enqueue


def _capacity(addresses: int) -> int:
    return FEW_ADDRESSES if addresses <= FEW_ADDRESSES else MOST_ADDRESSES


def bind_address_writer(slots: int, device: Device) -> Callable[[int, int, Sequence[int]], None]:
    """Returns a function that writes addresses, in stream order, to a table on the GPU."""
    capacity = _capacity(slots)
    function = device.functions.get(sources.addresses_source(capacity))
    launch = launcher(function, 1, sources.ADDRESS_THREADS, 0, early=False)

    def write(stream: int, table: int, addresses: Sequence[int]) -> None:
        for first in range(0, slots, capacity):
            part = addresses[first : first + capacity]
            layout = f"{2 + len(part)}q{8 * (capacity - len(part))}x"
            launch(stream, struct.pack(layout, table + 8 * first, len(part), *part))

    return write
