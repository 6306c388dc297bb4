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
from einfold.planner.layout import Strided, keeps_views, result_order
from einfold.planner.lowering import Strides, contiguous_strides, label_strides
from einfold.planner.order.exact import best_tree
from einfold.planner.order.graph import Tree
from einfold.planner.pairing import pair_terms
from einfold.planner.parse import Equation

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


def write_pattern(head: tuple[int, ...], equation: Equation) -> bytes | None:
    """None if the equation has windows. A name's number is the place where it first appears."""
    terms = (*equation.terms, equation.output)
    numbers: dict[Hashable, int] = {...: _ELLIPSIS}
    words = [*head, *map(len, terms), *map(numbers.setdefault, chain(*terms), count())]
    return None if Affine in map(type, numbers) else to_bytes(words)


def _read_pattern(words: list[int]) -> Pattern:
    reader = WordReader(words)
    _, order, most_workspace_bytes, operands, conjugates, steps = reader.take(6)
    conjugated = reader.take(conjugates)
    tree = tuple([(reader.word(), reader.word()) for _ in range(steps)])
    terms = [reader.take(length) for length in reader.take(operands + 1)]
    output = terms.pop()
    return Pattern(conjugated, ORDERS[order], most_workspace_bytes, terms, output, tree)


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
    terms = [_expanded(term, len(each.shape)) for term, each in zip(pattern.terms, operands)]
    if any(len(term) != len(each.shape) for term, each in zip(terms, operands)):
        return []
    numbers, sizes, axes, labels = size_labels(terms, [each.shape for each in operands])
    rank = len(pattern.output) - 1 + sum(name < 0 for name in numbers)
    output = tuple([numbers.get(name, -1) for name in _expanded(pattern.output, rank)])
    if len(output) > MOST_AXES or any(n < 0 or n in output[:at] for at, n in enumerate(output)):
        return []
    shape = tuple([sizes[label] for label in output])
    strides = [_in_elements(own, each, size) for own, each, size in zip(axes, operands, itemsizes)]
    kept = tuple([label for label in output if sizes[label] > 1])
    if len(operands) == 1 and len(kept) == len(labels[0]):  # There is no arithmetic.
        if out or not keeps_views(pattern.order) or len(output) < len(sizes):
            return []
        if is_scaled or pattern.conjugated or codes[0] != code:
            return []
        view = _result(code, output, shape, strides[0], itemsize)
        return add_delivery([], Delivery(len(shape), True, 0), (operands[0], view), itemsizes)

    required: Strides | None = None
    result = out
    if out:
        required = _in_elements(output, out, itemsize)
        if out.shape != shape or not _is_readable(out, code, itemsize):
            return []
        if not all(stride for stride in required.values()):
            return []
    else:
        given = [Strided(x.shape, x.strides, size) for x, size in zip(operands, itemsizes)]
        order = result_order(pattern.order, given)
        if order != "any":
            contiguous = contiguous_strides(shape, order)
            required = label_strides(output, shape, contiguous)
            result = Layout(code, shape, [stride * itemsize for stride in contiguous])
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
    head = Delivery(len(shape), False, factor_parts(machine))
    return add_delivery(encode(problem, lowered, kernels), head, (*operands, made), itemsizes)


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
