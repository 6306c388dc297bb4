"""What a fast path keeps: a call's signature, and the plan for it.

A signature is words: the number of operands, 1 for an `out` plus 2 for alpha and beta, and for each
array its dtype's code, its rank, its shape and its strides. A plan is a program, unless the result
is a view, and then a `ResultRecord`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.executor.cpu.records import ResultRecord, Span
from einfold.native.words import WORD, WordReader, from_bytes
from einfold.planner.bind import Shape
from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import Storage


class Layout(NamedTuple):
    """An array as a signature has it."""

    dtype_code: int
    shape: Shape
    strides: Sequence[int]
    """In bytes."""


class DirectTarget(NamedTuple):
    """What the direct calls on one list of dtypes are planned for."""

    machine: Machine
    dtype_codes: Sequence[int]
    """Of the operands, and last of the result."""
    storages: Sequence[Storage]
    kernels: int
    """The address of their table."""
    most_bytes: int
    """Of an intermediate or the result. A larger one may have to be sliced."""


class Signature(NamedTuple):
    operands: Sequence[Layout]
    out: Layout | None
    is_scaled: bool


def write_signature(signature: Signature) -> list[int]:
    operands, out, is_scaled = signature
    words = [len(operands), bool(out) + 2 * is_scaled]
    for code, shape, strides in (*operands, out) if out else operands:
        words.extend((code, len(shape), *shape, *strides))
    return words


def read_signature(words: list[int]) -> Signature:
    reader = WordReader(words)
    count, flags = reader.word(), reader.word()
    operands = [_read_layout(reader) for _ in range(count)]
    return Signature(operands, _read_layout(reader) if flags & 1 else None, flags > 1)


def _read_layout(reader: WordReader) -> Layout:
    code, rank = reader.word(), reader.word()
    return Layout(code, reader.take(rank), reader.take(rank))


def add_result_record(
    program: list[int], head: ResultRecord, arrays: Sequence[Layout], itemsizes: Sequence[int]
) -> list[int]:
    """The arrays are the call's operands, and last the result."""
    start = len(program)
    program.extend(head)
    program.extend(arrays[-1].shape)
    program.extend(arrays[-1].strides)
    for (_, shape, strides), itemsize in zip(arrays, itemsizes):
        lowest = highest = 0
        for length, stride in zip(shape, strides):
            lowest += min((length - 1) * stride, 0)
            highest += max((length - 1) * stride, 0)
        program.extend(Span(lowest, highest + itemsize))
    program.append((len(program) + 1 - start) * WORD)
    return program


def factor_parts(machine: Machine) -> int:
    """A `ResultRecord`'s field of that name."""
    return machine.parts if machine.is_inexact else 0


def is_view(plan: bytes) -> bool:
    """Whether a plan is a `ResultRecord` alone."""
    return from_bytes(plan[-WORD:]) == [len(plan)]
