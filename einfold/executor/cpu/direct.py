"""Planning a direct call: one whose NumPy arrays the kernels can take just as they are.

It calls the stages that `einfold.engine` calls, with nothing in between, so that all of it can be
compiled. A call that needs more, such as a conversion, slices or an error message, gets no plan.
"""

from collections.abc import Hashable, Sequence
from itertools import chain, count
from typing import NamedTuple

from einfold.executor.cpu.encode import encode
from einfold.executor.cpu.plans import (
    Layout,
    WordReader,
    add_delivery,
    factor_parts,
    read_signature,
)
from einfold.executor.cpu.records import Delivery
from einfold.native.words import to_bytes
from einfold.planner.arithmetic import size_of
from einfold.planner.bind import MOST_AXES, Labels, Shape, size_labels
from einfold.planner.brackets import Affine
from einfold.planner.cpu.lower import lower
from einfold.planner.cpu.machine import Machine
from einfold.planner.cpu.nest import Storage
from einfold.planner.cpu.problem import CpuOperand, CpuProblem
from einfold.planner.groups import (
    by_axis,
    infer_sizes,
    labels_per_axis,
    merge_shape,
    split_rank,
    split_shape,
    split_strides,
)
from einfold.planner.layout import Strided, keeps_views, result_order
from einfold.planner.lowering import Strides, contiguous_strides, label_strides
from einfold.planner.order.exact import best_tree
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import pair_terms
from einfold.planner.parse import Equation, Groups

ORDERS = ("K", "C", "F", "A", "any")
_ELLIPSIS = -1  # The axes under it are named by negative numbers, counted from the right.


class Target(NamedTuple):
    """What the direct calls on one list of dtypes are planned for."""

    machine: Machine
    dtype_codes: Sequence[int]
    """Of the operands, and last of the result."""
    storages: Sequence[Storage]
    kernels: int
    """The address of their table."""
    most_bytes: int
    """Of an intermediate or the result. A larger one may have to be sliced."""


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
    numbers: dict[Hashable, int] = {...: _ELLIPSIS}
    words = [*head, *map(len, terms), *map(numbers.setdefault, chain(*terms), count())]
    if Affine in map(type, numbers):
        return None
    if sizes is not None:
        for pairs in (*equation.groups, [(numbers[name], n) for name, n in sizes.items()]):
            words += [len(pairs), *chain(*pairs)]
    return to_bytes(words)


def _read_pattern(words: list[int]) -> Pattern:
    reader = WordReader(words)
    _, order, most_workspace_bytes, operands, conjugates, steps = reader.take(6)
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


def plan_direct(pattern_words: list[int], signature: list[int], target: Target) -> list[int]:
    """The plan, or no words."""
    machine, codes, storages, kernels, most_bytes = target
    pattern, (operands, out, is_scaled) = _read_pattern(pattern_words), read_signature(signature)
    itemsizes = [storage.itemsize for storage in storages]
    code, itemsize = codes[-1], itemsizes[-1]
    if not len(operands) == len(pattern.terms) == len(codes) - 1:
        return []
    if not all(_is_readable(a, own, size) for a, own, size in zip(operands, codes, itemsizes)):
        return []
    ranks = [len(each.shape) for each in operands]
    if pattern.groups:
        ranks = [split_rank(groups, rank) for groups, rank in zip(pattern.groups, ranks)]
    terms = [_expanded(term, rank) for term, rank in zip(pattern.terms, ranks)]
    if any(len(term) != rank or rank > MOST_AXES for term, rank in zip(terms, ranks)):
        return []
    split = _split_operands(pattern, terms, operands) if pattern.groups else operands
    numbers, sizes, axes, labels = size_labels(terms, [each.shape for each in split])
    if any(name not in numbers or sizes[numbers[name]] != n for name, n in pattern.sizes.items()):
        return []
    rank = len(pattern.output) - 1 + sum(name < 0 for name in numbers)
    output = tuple([numbers.get(name, -1) for name in _expanded(pattern.output, rank)])
    if len(output) > MOST_AXES or any(n < 0 or n in output[:at] for at, n in enumerate(output)):
        return []
    shape = tuple([sizes[label] for label in output])
    strides = [_in_elements(own, each, size) for own, each, size in zip(axes, split, itemsizes)]
    counts: list[int] = []  # Of each axis's labels, if the output has groups.
    if pattern.groups and pattern.groups[-1]:
        counts = labels_per_axis(pattern.output, _ELLIPSIS, pattern.groups[-1], len(output))
    merged = merge_shape(shape, counts) if counts else shape
    if len(merged) > MOST_AXES:
        return []
    kept = tuple([label for label in output if sizes[label] > 1])
    if len(operands) == 1 and len(kept) == len(labels[0]):  # There is no arithmetic.
        if out or not keeps_views(pattern.order) or len(output) < len(sizes):
            return []
        if is_scaled or pattern.conjugated or codes[0] != code:
            return []
        view = _merged(_result(code, output, shape, strides[0], itemsize), counts)
        if not view:
            return []
        return add_delivery([], Delivery(len(merged), True, 0), (operands[0], view), itemsizes)

    required: Strides | None = None
    result = out
    if out:
        if out.shape != merged or not _is_readable(out, code, itemsize):
            return []
        required = _in_elements(output, _split(out, counts, shape), itemsize)
        if not all(stride for stride in required.values()):
            return []
    else:
        given = [Strided(x.shape, x.strides, size) for x, size in zip(operands, itemsizes)]
        order = result_order(pattern.order, given)
        if order != "any" or counts:
            dense = Layout(code, merged, [n * itemsize for n in contiguous_strides(merged, order)])
            result, required = dense, _in_elements(output, _split(dense, counts, shape), itemsize)
    tree = pattern.tree if pattern.tree or len(operands) == 1 else best_tree(labels, kept, sizes)
    pairings = pair_terms(labels, kept, len(sizes), tree)
    if any(size_of(step.kept, sizes) > most_bytes // machine.itemsize for step in pairings):
        return []
    inputs = [
        CpuOperand(n, strides[n], storages[n]._replace(is_conjugated=n in pattern.conjugated))
        for n in range(len(operands))
    ]
    problem = CpuProblem(machine, sizes, inputs, pairings, required, storages[-1], is_scaled)
    lowered = lower(problem)
    if lowered.workspace_bytes > pattern.most_workspace_bytes:
        return []
    made = result or _result(code, output, shape, lowered.steps[-1].result.strides, itemsize)
    head = Delivery(len(merged), False, factor_parts(machine))
    return add_delivery(encode(problem, lowered, kernels), head, (*operands, made), itemsizes)


def _split_operands(
    pattern: Pattern, terms: Sequence[Labels], operands: Sequence[Layout]
) -> Sequence[Layout]:
    """The operands with an axis for each label."""
    counts = [
        labels_per_axis(written, _ELLIPSIS, groups, len(term))
        for written, groups, term in zip(pattern.terms, pattern.groups, terms)
    ]
    sizes = {name: size for name, size in pattern.sizes.items()}  # noqa: C416
    infer_sizes(terms, counts, [each.shape for each in operands], sizes)
    return [
        _split(each, counts[at], split_shape(terms[at], counts[at], each.shape, sizes, at))
        for at, each in enumerate(operands)
    ]


def _split(array: Layout, counts: Sequence[int], shape: Shape) -> Layout:
    if not counts:
        return array
    return Layout(array.dtype_code, shape, split_strides(array.strides, counts, shape))


def _merged(view: Layout, counts: Sequence[int]) -> Layout | None:
    """None if the labels of some axis do not follow each other in memory."""
    if not counts:
        return view
    strides: list[int] = []
    for lengths, own in zip(by_axis(view.shape, counts), by_axis(view.strides, counts)):
        varying = [stride for length, stride in zip(lengths, own) if length != 1]
        strides.append(varying[-1] if varying else 0)
    again = split_strides(strides, counts, view.shape)
    if any(length != 1 and a != b for length, a, b in zip(view.shape, view.strides, again)):
        return None
    return Layout(view.dtype_code, merge_shape(view.shape, counts), strides)


def _is_readable(array: Layout, dtype_code: int, itemsize: int) -> bool:
    is_whole = all(stride & itemsize - 1 == 0 for stride in array.strides)
    return is_whole and array.dtype_code == dtype_code and 0 not in array.shape


def _expanded(term: Labels, rank: int) -> Labels:
    """A term with as many axes under its ellipsis as make it `rank` long."""
    if _ELLIPSIS not in term:
        return term
    at = term.index(_ELLIPSIS)
    return (*term[:at], *list(range(len(term) - 1 - rank, 0)), *term[at + 1 :])


def _in_elements(axes: Labels, array: Layout, itemsize: int) -> Strides:
    shift = itemsize.bit_length() - 1
    return label_strides(axes, array.shape, [stride >> shift for stride in array.strides])


def _result(code: int, output: Labels, shape: Shape, strides: Strides, itemsize: int) -> Layout:
    return Layout(code, shape, [strides.get(label, 1) * itemsize for label in output])
