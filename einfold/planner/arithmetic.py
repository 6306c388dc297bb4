"""Integer arithmetic that the planning rules share."""

from collections.abc import Iterable, Sequence
from math import prod


def divide_up(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def size_of(labels: Iterable[int], sizes: Sequence[int]) -> int:
    """How many elements a tensor with these labels has."""
    return prod(sizes[label] for label in labels)
