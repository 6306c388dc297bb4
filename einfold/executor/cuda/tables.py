"""Subtrees of tiny steps, as the table that `merged.cu` interprets."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat

from einfold.planner.cuda.launch_list import Place
from einfold.planner.cuda.merging import Merged, Subtree
from einfold.planner.cuda.steps import GpuTensor
from einfold.planner.lowering import Strides, dense_strides
from einfold.planner.pairing import Pairing

# These follow the structures in the kernel.
_ELEMENT, _ITEM, _TERM, _LEVEL_END, _SPAN = map(struct.Struct, ("qii", "4H", "2H", "I", "2I"))
_SPANS_PER_SUBTREE = 5
_NO_RIGHT = 0xFFFF


def build_table(kernel: Merged, places: Mapping[int, Place]) -> bytes:
    """A header for each subtree, and then the records that the headers lead to."""
    headers = bytearray()
    table = bytearray(_SPAN.size * _SPANS_PER_SUBTREE * len(kernel.subtrees))
    for subtree in kernel.subtrees:
        for records in _records(kernel, subtree, places):
            table += bytes(-len(table) % _ELEMENT.size)
            headers += _SPAN.pack(len(table), len(records))
            table += b"".join(records)
    table[: len(headers)] = headers
    return bytes(table)


def _records(kernel: Merged, subtree: Subtree, places: Mapping[int, Place]) -> list[list[bytes]]:
    sizes = kernel.sizes

    def elements(tensor: GpuTensor, labels: Sequence[int]) -> list[bytes]:
        slot, start = places[tensor.number]
        itemsize = tensor.dtype.itemsize
        is_converted = tensor.dtype.is_converted_to(kernel.value)
        offsets = _offsets(labels, sizes, tensor.strides, 0)
        return [_ELEMENT.pack(start + offset * itemsize, slot, is_converted) for offset in offsets]

    held: dict[int, tuple[int, Strides]] = {}  # Each tensor's start and strides in shared memory.
    inputs: list[bytes] = []
    for tensor in subtree.inputs:
        labels = tuple(tensor.strides)
        held[tensor.number] = (len(inputs), dense_strides(labels, sizes))
        inputs += elements(tensor, labels)

    items: list[bytes] = []
    terms: list[bytes] = []

    def add(pairing: Pairing) -> None:
        outputs: list[Iterable[int]] = [repeat(_NO_RIGHT)] * 2
        steps: list[Iterable[int]] = [repeat(0)] * 2
        for side, number in enumerate(pairing.inputs):
            start, strides = held[number]
            outputs[side] = _offsets(pairing.kept, sizes, strides, start)
            steps[side] = _offsets(pairing.summed, sizes, strides, 0)
        held[pairing.result] = (len(inputs) + len(items), dense_strides(pairing.kept, sizes))
        first = len(terms)
        terms.extend(map(_TERM.pack, *steps))
        items.extend(map(_ITEM.pack, *outputs, repeat(first), repeat(len(terms) - first)))

    level_ends = []
    for level in subtree.levels:
        for pairing in level:
            add(pairing)
        level_ends.append(_LEVEL_END.pack(len(items)))
    return [inputs, items, terms, level_ends, elements(subtree.root, subtree.levels[-1][0].kept)]


def _offsets(
    labels: Sequence[int], sizes: Sequence[int], strides: Strides, start: int
) -> list[int]:
    """The offset of every index of the labels, the last label fastest."""
    offsets = [start]
    for label in labels:
        steps = [index * strides.get(label, 0) for index in range(sizes[label])]
        offsets = [offset + step for offset in offsets for step in steps]
    return offsets
