"""What a fast path keeps: a call's signature, and the plan for it.

A signature is words: the number of operands, whether there is an `out`, and for each of those
arrays its dtype's code, its rank, its shape and its strides. A plan is a program, unless the result
is a view, and then a `Delivery`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from einfold.executor.cpu.records import Delivery, Span
from einfold.native.words import WORD, from_bytes
from einfold.planner.bind import Shape


class Layout(NamedTuple):
    """An array as a signature has it."""

    dtype_code: int
    shape: Shape
    strides: Sequence[int]
    """In bytes."""


class WordReader:
    def __init__(self, words: list[int]) -> None:
        self._words, self._position = words, 0

    def word(self) -> int:
        self._position += 1
        return self._words[self._position - 1]

    def take(self, count: int) -> tuple[int, ...]:
        self._position += count
        return tuple(self._words[self._position - count : self._position])


def write_signature(layouts: Sequence[Layout], has_out: bool) -> list[int]:
    words = [len(layouts) - has_out, has_out]
    for code, shape, strides in layouts:
        words.extend((code, len(shape), *shape, *strides))
    return words


def read_signature(words: list[int]) -> tuple[list[Layout], Layout | None]:
    """The operands, and `out`."""
    reader = WordReader(words)
    count, has_out = reader.word(), reader.word()
    operands = [_read_layout(reader) for _ in range(count)]
    return operands, _read_layout(reader) if has_out else None


def _read_layout(reader: WordReader) -> Layout:
    code, rank = reader.word(), reader.word()
    return Layout(code, reader.take(rank), reader.take(rank))


def add_delivery(
    program: list[int], operands: Sequence[Layout], result: Layout, itemsize: int, views: bool
) -> list[int]:
    start = len(program)
    program.extend(Delivery(len(result.shape), is_view=views))
    program.extend(result.shape)
    program.extend(result.strides)
    for _, shape, strides in (*operands, result):
        lowest = highest = 0
        for length, stride in zip(shape, strides):
            lowest += min((length - 1) * stride, 0)
            highest += max((length - 1) * stride, 0)
        program.extend(Span(lowest, highest + itemsize))
    program.append((len(program) + 1 - start) * WORD)
    return program


def is_view(plan: bytes) -> bool:
    """Whether a plan is a `Delivery` alone."""
    return from_bytes(plan[-WORD:]) == [len(plan)]
