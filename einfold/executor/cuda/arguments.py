"""A step as the arguments of a general kernel. The layouts follow the structures in kernels/."""

from struct import Struct, pack
from typing import NamedTuple

from einfold.executor.cuda.source import (
    FEW_LOOPS,
    Family,
    Source,
    family_of,
    general_direct_source,
    general_tiled_source,
)
from einfold.planner.cuda.general import OUTPUTS_HELD, THREADS, General, GeneralDirect, GeneralTiled
from einfold.planner.cuda.loops import Loops, Types, count, divide_up, fits_32_bits
from einfold.planner.cuda.repair import Repair

_LOOP = {False: Struct("5I3i"), True: Struct("5Q3q")}
_FIRST_OWN_FLAG = 8


class GeneralLaunch(NamedTuple):
    family: Family
    source: Source
    blocks: int
    threads: int
    arguments: bytes
    """The arguments that follow the tensors' addresses."""


def direct_launch(kernel: GeneralDirect, is_short: bool) -> GeneralLaunch:
    """With `is_short` it takes the kernel that gives each thread several outputs."""
    nest, splits, outputs = kernel.nest, kernel.choice.splits, count(kernel.outputs)
    blocks = divide_up(
        outputs, THREADS * OUTPUTS_HELD if is_short else THREADS // kernel.sum_threads
    )
    flags = _narrow_flags(nest.types) + _FIRST_OWN_FLAG * (nest.types.right is not None)
    header = (
        *(outputs, nest.sizes[3], blocks, splits, nest.outputs),
        *(kernel.output_lanes.bit_length() - 1, kernel.sum_threads.bit_length() - 1, flags),
    )
    family, arguments = _with_loops(header, (kernel.outputs, kernel.terms), kernel)
    source = general_direct_source(family, is_short)
    return GeneralLaunch(family, source, blocks * splits, THREADS, arguments)


def tiled_launch(kernel: GeneralTiled) -> GeneralLaunch:
    tile, splits = kernel.tile, kernel.choice.splits
    batch, rows, columns, terms = map(count, kernel.groups)
    flags = _narrow_flags(kernel.nest.types)
    flags += sum([_FIRST_OWN_FLAG << at for at, is_on in enumerate(kernel.switches) if is_on])
    header = (
        *(batch, rows, columns, terms, splits, divide_up(terms, splits * tile.terms)),
        *(kernel.nest.outputs, kernel.row_period, flags),
    )
    blocks = batch * divide_up(rows, tile.rows) * divide_up(columns, tile.columns) * splits
    family, arguments = _with_loops(header, kernel.groups, kernel)
    return GeneralLaunch(
        family, general_tiled_source(family, tile), blocks, tile.threads, arguments
    )


def repair_table(kernel: Repair) -> bytes:
    records = [(0, 0, kernel.outputs, kernel.terms), *kernel.bounds]
    return b"".join(
        pack("qQ", start, length) + _packed(outputs + terms, True)
        for start, length, outputs, terms in records
    )


def repair_arguments(kernel: Repair) -> bytes:
    sizes = count(kernel.outputs), count(kernel.terms), len(kernel.outputs), len(kernel.terms)
    return pack("7Q", *sizes, len(kernel.bounds), kernel.blocks, _narrow_flags(kernel.types))


def _narrow_flags(types: Types) -> int:
    _, left, right, result, _, _ = types
    return (left.itemsize < 4) + 2 * ((right or left).itemsize < 4) + 4 * (result.itemsize < 4)


def _with_loops(
    header: tuple[int, ...], groups: tuple[Loops, ...], kernel: General
) -> tuple[Family, bytes]:
    """The family that has room for the step, and its arguments.

    Those are the header, the range of each group's loops, and an array of all the loops.
    """
    fields, loops = list(header), groups[0][:0]
    for group in groups:
        fields += len(loops), len(group)
        loops += group
    nest = kernel.nest
    largest = max(nest.reach, 2 * nest.outputs * kernel.choice.splits)  # Outputs may overlap.
    is_large = len(loops) > FEW_LOOPS or not fits_32_bits(largest)
    family = family_of(nest.types, is_large)
    padding = (family.most_loops - len(loops)) * _LOOP[is_large].size + 4  # Up to its alignment.
    start = pack(f"{len(fields)}{'Q' if is_large else 'I'}", *fields)
    return family, start + _packed(loops, is_large) + bytes(padding)


def _packed(loops: Loops, is_large: bool) -> bytes:
    """Each loop has its rounded-up reciprocal, which divides any index without the top bit."""
    pack_loop, bits, records = _LOOP[is_large].pack, 63 if is_large else 31, []
    for size, left, right, result, step, overlap in loops:
        shift = (size - 1).bit_length()
        multiplier, last = -(-(1 << bits + shift) // size), (size - 1) * step - overlap
        strides = left // step, right // step, result // step
        records.append(pack_loop(size, multiplier, shift - 1, step, last, *strides))
    return b"".join(records)
