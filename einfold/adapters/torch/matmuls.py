"""Einsums that are left to PyTorch, because each of their steps is a plain matrix product.

PyTorch then differentiates them in C++, and its compiler fuses them with their neighbours.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import torch

from einfold.adapters.torch.prepared import Evaluator
from einfold.adapters.torch.shapes import Bound, product_of
from einfold.adapters.torch.state import Runs, Size, example, is_one, who_runs
from einfold.planner.arithmetic import size_of
from einfold.planner.backward import Einsum, plan_backward
from einfold.planner.bind import Labels
from einfold.planner.lowering import dense_strides

_LEAST_GPU_SIDE, _LEAST_CPU_SIDE = 16, 128
_MOST_TINY_TERMS = 2**20
HAS_BFLOAT16_UNITS = torch.cpu._is_avx512_bf16_supported()
_MOST_OPERANDS = 5  # For more, one list of launches beats PyTorch's time on the host.


class Matmul(NamedTuple):
    """A step as `left[batch, rows, summed] @ right[batch, summed, columns]`."""

    step: Einsum
    batch: Labels
    rows: Labels
    summed: Labels
    columns: Labels
    copied: int
    """How many elements have to be moved, before and after, for the tensors to be matrices."""
    is_interleaved: bool
    """Whether a batch label is the fastest in memory, so that each such move is a transpose."""


def matmuls_for(bound: Bound, tensors: Sequence[Any]) -> Evaluator | None:
    """The call by PyTorch's matrix products, if they are the quickest way for every step."""
    if not 1 < len(tensors) <= _MOST_OPERANDS or bound.options.precision != "auto":
        return None
    if (product := product_of(bound, tensors)) is None:
        return None
    is_compiled = who_runs(tensors) is Runs.OPERATION
    sizes = [*bound.sizes, *product.sizes[len(bound.sizes) :]]
    strides = {
        at: dict(zip(term, map(example, tensor.stride())))
        for at, (term, tensor) in enumerate(zip(product.terms, tensors))
    }
    matmuls = []
    for step in plan_backward(product, (), None).forward:
        strides[step.result] = dense_strides(step.output, product.sizes)
        matmul = _as_matmul(step, strides, sizes)
        if matmul is None or not suits_pytorch(matmul, product.sizes, tensors[0], is_compiled):
            return None
        matmuls.append(matmul)
    steps = [(each.step.inputs, each.step.result, _multiplier(each, sizes)) for each in matmuls]

    def multiply_all(given: Sequence[Any]) -> Any:
        values = dict(enumerate(given))
        for (left, right), result, multiply in steps:
            values[result] = multiply(values.pop(left), values.pop(right))
        return values[result]

    return multiply_all


def suits_pytorch(matmul: Matmul, sizes: Sequence[int], like: Any, is_compiled: bool) -> bool:
    """Whether PyTorch is at least as quick at this step of tensors that are `like` this one."""
    sides = [size_of(group, sizes) for group in (matmul.rows, matmul.summed, matmul.columns)]
    # The compiler makes a copy part of the operation before it, unless that needs a transpose.
    is_in_place = not matmul.copied or (is_compiled and not matmul.is_interleaved)
    if not like.is_cpu:
        return is_in_place and min(sides) >= _LEAST_GPU_SIDE
    if like.dtype in (torch.float16, torch.bfloat16):
        # einfold multiplies them as float32. PyTorch is far quicker, or else far slower.
        return like.dtype is torch.bfloat16 and HAS_BFLOAT16_UNITS and min(sides) >= _LEAST_GPU_SIDE
    is_tiny = prod(sides) * size_of(matmul.batch, sizes) <= _MOST_TINY_TERMS
    return is_in_place and (is_tiny or min(sides) >= _LEAST_CPU_SIDE)


def _as_matmul(
    step: Einsum, strides: Mapping[int, Mapping[int, int]], sizes: Sequence[Size]
) -> Matmul | None:
    """None if the step sums a label that only one input has. Labels of size 1 are left out."""
    left, right, output = (
        [n for n in term if not is_one(sizes[n])] for term in (*step.terms, step.output)
    )
    if not set(left).symmetric_difference(right) <= set(output):
        return None
    batch = tuple(n for n in output if n in left and n in right)
    if next((n not in left for n in output if n not in batch), False):  # The rows come first.
        left, right = right, left
        step = step._replace(inputs=step.inputs[::-1], terms=step.terms[::-1])
    rows = tuple(n for n in output if n not in right)
    columns = tuple(n for n in output if n not in left)
    first, second, last = (strides[number] for number in (*step.inputs, step.result))
    summed = tuple(sorted((n for n in left if n not in output), key=lambda n: -first[n]))

    lengths, copied = list(map(example, sizes)), 0
    for own, down, across in ((first, rows, summed), (second, summed, columns)):
        has_unit_stride = 1 in [own[group[-1]] if group else 1 for group in (down, across)]
        if not (has_unit_stride and all(_merges(n, own, lengths) for n in (batch, down, across))):
            copied += size_of(own, lengths)
    if tuple(output) != batch + rows + columns:
        copied += size_of(output, lengths)
    is_interleaved = any(own[n] == 1 for own in (first, second, last) for n in batch)
    return Matmul(step, batch, rows, summed, columns, copied, is_interleaved)


def _merges(group: Labels, strides: Mapping[int, int], sizes: Sequence[int]) -> bool:
    """Whether the labels follow each other in memory, as those of one axis do."""
    return all(strides[a] == strides[b] * sizes[b] for a, b in pairwise(group))


def _multiplier(matmul: Matmul, sizes: Sequence[Size]) -> Callable[[Any, Any], Any]:
    step, batch, rows, summed, columns, *_ = matmul
    head = (batch,) if batch else ()
    left = _as_matrices(step.terms[0], (*head, rows, summed), sizes)
    right = _as_matrices(step.terms[1], (*head, summed, columns), sizes)
    multiply = torch.bmm if batch else torch.mm
    made = [*batch, *rows, *columns]
    if made == [n for n in step.output if n in made]:
        if [(n,) for n in step.output] == [*head, rows, columns]:
            return lambda a, b: multiply(left(a), right(b))
        shape = [sizes[n] for n in step.output] or [()]
        return lambda a, b: multiply(left(a), right(b)).view(*shape)
    made += [n for n in step.output if n not in made]
    shape, order = [sizes[n] for n in made], [made.index(n) for n in step.output]
    return lambda a, b: multiply(left(a), right(b)).view(*shape).permute(*order).contiguous()


def _as_matrices(term: Labels, axes: Sequence[Labels], sizes: Sequence[Size]) -> Any:
    """A function that gives the tensor these axes. Each view that it can spare saves two
    microseconds, and a node in the backward pass."""
    labels = [label for axis in axes for label in axis]
    shape = [prod(sizes[label] for label in axis) for axis in axes]
    if labels == [label for label in term if label in labels]:
        return (lambda x: x) if [(n,) for n in term] == list(axes) else lambda x: x.reshape(*shape)
    order = [term.index(label) for label in labels]
    order += [axis for axis in range(len(term)) if axis not in order]
    if len(term) == len(axes) and all(len(axis) == 1 for axis in axes):
        return lambda x: x.permute(*order)
    return lambda x: x.permute(*order).reshape(*shape)
