"""A template as numbers, which compiled code can bind to shapes and order, for any device."""

from collections.abc import Hashable, Sequence
from itertools import chain, count
from typing import NamedTuple

from einfold.native.words import WORD, WordReader, from_bytes, to_bytes
from einfold.planner.bind import MOST_AXES, Labels, Shape, size_labels
from einfold.planner.brackets import Affine
from einfold.planner.order.exact import best_tree
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import Pairing, pair_terms
from einfold.planner.parse import Equation, Groups

ORDERS = ("K", "C", "F", "A", "any")
ELLIPSIS = -1  # The axes under it are named by negative numbers, counted from the right.
_HEAD_WORDS = 6


class Pattern(NamedTuple):
    """A template as numbers. Equations that differ only in their labels' names have the same."""

    conjugated: Sequence[int]
    order: str
    most_workspace_bytes: int
    terms: Sequence[Labels]
    output: Labels
    tree: Tree
    """Empty if the order depends on the sizes."""
    groups: Sequence[Groups]
    """As an `Equation` has them."""
    sizes: dict[int, int]
    """The option of that name, which only a pattern with groups has."""


def pattern_head(
    promotion: int,
    conjugated: Sequence[int],
    order: str,
    most_workspace_bytes: int,
    operands: int,
    tree: Tree,
) -> tuple[int, ...]:
    """The words of a pattern that do not depend on its labels."""
    numbers = ORDERS.index(order), most_workspace_bytes, operands, len(conjugated), len(tree)
    return promotion, *numbers, *conjugated, *chain(*tree)


def write_pattern(
    head: tuple[int, ...], equation: Equation, sizes: dict[Hashable, int] | None
) -> bytes | None:
    """None if the equation has windows. A name's number is the place where it first appears."""
    terms = (*equation.terms, equation.output)
    numbers: dict[Hashable, int] = {...: ELLIPSIS}
    words = [*head, *map(len, terms), *map(numbers.setdefault, chain(*terms), count())]
    if Affine in map(type, numbers):
        return None
    if sizes is not None:
        for pairs in (*equation.groups, [(numbers[name], n) for name, n in sizes.items()]):
            words += [len(pairs), *chain(*pairs)]
    return to_bytes(words)


def has_tree(pattern: bytes) -> bool:
    return from_bytes(pattern[: _HEAD_WORDS * WORD])[-1] > 0


def with_tree(pattern: bytes, tree: Tree) -> bytes:
    """A pattern that had no tree, with this one."""
    *head, conjugates, _ = from_bytes(pattern[: _HEAD_WORDS * WORD])
    end = (_HEAD_WORDS + conjugates) * WORD
    start = to_bytes([*head, conjugates, len(tree)]) + pattern[_HEAD_WORDS * WORD : end]
    return start + to_bytes([node for pair in tree for node in sorted(pair)]) + pattern[end:]


def read_pattern(words: list[int]) -> Pattern:
    reader = WordReader(words)
    _, order, most_workspace_bytes, operands, conjugates, steps = reader.take(_HEAD_WORDS)
    conjugated = reader.take(conjugates)
    tree = _read_pairs(reader, steps)
    terms = [reader.take(length) for length in reader.take(operands + 1)]
    output = terms.pop()
    groups: list[Groups] = []
    sizes: dict[int, int] = {}
    if reader.has_more():
        groups = [_read_pairs(reader, reader.word()) for _ in range(operands + 1)]
        sizes = {name: size for name, size in _read_pairs(reader, reader.word())}  # noqa: C416
    return Pattern(
        conjugated, ORDERS[order], most_workspace_bytes, terms, output, tree, groups, sizes
    )


def _read_pairs(reader: WordReader, count: int) -> tuple[tuple[int, int], ...]:
    return tuple([(reader.word(), reader.word()) for _ in range(count)])


class BoundPattern(NamedTuple):
    """A pattern with sizes. The fields are those of `Network` and of its operands."""

    sizes: Sequence[int]
    axes: Sequence[Labels]
    labels: Sequence[Labels]
    output: Labels
    shape: Shape
    kept: Labels

    @property
    def rearranges(self) -> bool:
        """Whether there is no arithmetic."""
        return len(self.labels) == 1 and len(self.kept) == len(self.labels[0])


def expand_terms(pattern: Pattern, ranks: Sequence[int]) -> list[Labels]:
    """The terms with a name for each axis, or no terms if the ranks do not fit."""
    terms = [_expanded(term, rank) for term, rank in zip(pattern.terms, ranks)]
    fits = all(len(term) == rank <= MOST_AXES for term, rank in zip(terms, ranks))
    return terms if fits else []


def bind_terms(
    pattern: Pattern, terms: Sequence[Labels], shapes: Sequence[Shape]
) -> BoundPattern | None:
    """Returns None unless the given sizes hold, and the output is some distinct labels."""
    numbers, sizes, axes, labels = size_labels(terms, shapes)
    if any(name not in numbers or sizes[numbers[name]] != n for name, n in pattern.sizes.items()):
        return None
    rank = len(pattern.output) - 1 + sum(name < 0 for name in numbers)
    output = tuple([numbers.get(name, -1) for name in _expanded(pattern.output, rank)])
    if len(output) > MOST_AXES or any(n < 0 or n in output[:at] for at, n in enumerate(output)):
        return None
    shape = tuple([sizes[label] for label in output])
    kept = tuple([label for label in output if sizes[label] > 1])
    return BoundPattern(sizes, axes, labels, output, shape, kept)


def pairings_of(pattern: Pattern, bound: BoundPattern) -> list[Pairing]:
    is_ordered = len(pattern.tree) + 1 == len(bound.labels)
    tree = pattern.tree if is_ordered else best_tree(bound.labels, bound.kept, bound.sizes)
    return pair_terms(bound.labels, bound.kept, len(bound.sizes), tree)


def _expanded(term: Labels, rank: int) -> Labels:
    """A term with as many axes under its ellipsis as make it `rank` long."""
    if ELLIPSIS not in term:
        return term
    at = term.index(ELLIPSIS)
    return (*term[:at], *list(range(len(term) - 1 - rank, 0)), *term[at + 1 :])
