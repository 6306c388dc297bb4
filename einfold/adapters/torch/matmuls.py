"""Einsums that are left to PyTorch, because each of their steps is a plain matrix product.

PyTorch then differentiates them in C++, and its compiler fuses them with their neighbours.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch

from einfold.adapters.torch.prepared import Evaluator
from einfold.adapters.torch.shapes import Bound, product_of
from einfold.adapters.torch.state import Runs, Size, example, is_one, who_runs
from einfold.executor.host import instruction_set, is_amd
from einfold.planner.arithmetic import size_of
from einfold.planner.backward import Einsum, Product, plan_backward
from einfold.planner.bind import Labels
from einfold.planner.cpu.machine import AVX512
from einfold.planner.lowering import Strides, dense_strides, layout_of

_MOST_OPERANDS = 5  # For more, one list of launches beats PyTorch's time on the host.
# einfold's kernels are the quicker ones on matrices that are thinner than this.
_LEAST_TENSOR_CORE_SIDE, _LEAST_CPU_SIDE = 16, 128
_LEAST_BFLOAT16_SIDE = _LEAST_TENSOR_CORE_SIDE if torch.cpu._is_amx_tile_supported() else 64
_MOST_TINY_ELEMENTS = 2**15  # Up to here the time goes to autograd, which is quicker in C++.
_HAS_BFLOAT16_UNITS = torch.cpu._is_avx512_bf16_supported()
# MKL does not use AVX-512 on AMD's processors, so it takes twice as long as einfold's kernels.
_IS_BLAS_SLOW = torch.backends.mkl.is_available() and is_amd() and instruction_set() == AVX512

Axes = tuple[Labels, ...]
"""The labels of each axis of a tensor, slowest first. Those of size 1 are left out."""


class Matmul(NamedTuple):
    """A step as `left[batch, rows, summed] @ right[batch, summed, columns]`."""

    left: int
    right: int
    result: int
    batch: Labels
    rows: Labels
    summed: Labels
    columns: Labels

    def axes(self, down: Labels, across: Labels) -> Axes:
        return (self.batch, down, across) if self.batch else (down, across)


class Work(NamedTuple):
    """What a call asks of PyTorch."""

    steps: int
    least_side: int
    elements: int
    """Those that its steps read and write."""
    copies: bool
    """Whether some tensor has to be copied, to be a batch of matrices or to be the result."""
    is_interleaved: bool
    """Whether a batch label is some tensor's fastest, so that copying it is a transpose."""


def matmuls_for(bound: Bound, tensors: Sequence[Any]) -> Evaluator | None:
    """The call by PyTorch's matrix products, or None if einfold's kernels are quicker."""
    if not 1 < len(tensors) <= _MOST_OPERANDS or bound.options.precision != "auto":
        return None
    if (product := product_of(bound, tensors)) is None:
        return None
    sizes = [*bound.sizes, *product.sizes[len(bound.sizes) :]]
    strides = {
        at: {n: example(stride) for n, stride in zip(term, x.stride()) if not is_one(sizes[n])}
        for at, (term, x) in enumerate(zip(product.terms, tensors))
    }
    matmuls = []
    for step in plan_backward(product, (), None).forward:
        if (matmul := _as_matmul(step, strides)) is None:
            return None
        matmuls.append(matmul)
        made = (*matmul.batch, *matmul.rows, *matmul.columns)
        strides[step.result] = dense_strides(made, product.sizes)
    work = _work_of(matmuls, strides, product)
    if not suits_pytorch(work, tensors[0], who_runs(tensors) is Runs.OPERATION):
        return None
    return _multiplier(matmuls, product, sizes)


def suits_pytorch(work: Work, like: Any, is_compiled: bool) -> bool:
    """Whether PyTorch is at least as quick, on tensors that are `like` this one."""
    if like.is_cpu and like.dtype in (torch.float16, torch.bfloat16):
        return has_cpu_units_for(like) and work.least_side >= _LEAST_BFLOAT16_SIDE
    if like.is_cpu:
        is_tiny = work.elements <= _MOST_TINY_ELEMENTS and work.least_side > 1
        is_wide = work.least_side >= _LEAST_CPU_SIDE and not _IS_BLAS_SLOW
        return not work.copies and (is_tiny or is_wide)
    # Inductor makes the copies of one product part of the operations around it.
    is_fused = is_compiled and work.steps == 1 and not work.is_interleaved
    return work.least_side >= _LEAST_TENSOR_CORE_SIDE and (not work.copies or is_fused)


def has_cpu_units_for(tensor: Any) -> bool:
    """Whether the processor multiplies this half-precision dtype in hardware. einfold's kernels
    widen it to float32, so PyTorch is far quicker with such hardware, and far slower without."""
    return bool(tensor.is_cpu and tensor.dtype is torch.bfloat16 and _HAS_BFLOAT16_UNITS)


def _as_matmul(step: Einsum, strides: Mapping[int, Strides]) -> Matmul | None:
    """None if the step sums a label that only one input has."""
    left, right = step.inputs
    first, second = strides[left], strides[right]
    output = [n for n in step.output if n in first or n in second]
    if not (first.keys() ^ second.keys()).issubset(output):
        return None
    batch = tuple(n for n in output if n in first and n in second)
    if next((n in second for n in output if n not in batch), False):  # The rows come first.
        left, right, first, second = right, left, second, first
    rows = tuple(n for n in output if n not in second)
    columns = tuple(n for n in output if n not in first)
    summed = tuple(n for n in layout_of(first) if n not in output)
    return Matmul(left, right, step.result, batch, rows, summed, columns)


def _work_of(matmuls: Sequence[Matmul], strides: Mapping[int, Strides], product: Product) -> Work:
    sizes, last = product.sizes, strides[matmuls[-1].result]
    output = tuple(n for n in product.output if n in last)
    copies, sides, elements = layout_of(last) != output, [], 0
    is_interleaved = bool(output) and output[-1] in matmuls[-1].batch
    for left, right, result, batch, rows, summed, columns in matmuls:
        sides += [size_of(group, sizes) for group in (rows, summed, columns)]
        elements += sum(size_of(strides[number], sizes) for number in (left, right, result))
        for own, down, across in ((strides[left], rows, summed), (strides[right], summed, columns)):
            has_unit_stride = 1 in [own[group[-1]] if group else 1 for group in (down, across)]
            is_merged = all(_merges(group, own, sizes) for group in (batch, down, across))
            copies |= not (has_unit_stride and is_merged)
            is_interleaved |= any(own[label] == 1 for label in batch)
    return Work(len(matmuls), min(sides), elements, copies, is_interleaved)


def _merges(group: Labels, strides: Strides, sizes: Sequence[int]) -> bool:
    """Whether the labels follow each other in memory, as those of one axis do."""
    return all(strides[a] == strides[b] * sizes[b] for a, b in pairwise(group))


def _multiplier(matmuls: Sequence[Matmul], product: Product, sizes: Sequence[Size]) -> Evaluator:
    def axes_of(term: Labels) -> Axes:
        return tuple(() if is_one(sizes[label]) else (label,) for label in term)

    axes, steps = dict(enumerate(map(axes_of, product.terms))), []
    for each in matmuls:
        left = _regrouper(axes[each.left], each.axes(each.rows, each.summed), sizes)
        right = _regrouper(axes[each.right], each.axes(each.summed, each.columns), sizes)
        steps.append((each, left, right, torch.bmm if each.batch else torch.mm))
        axes[each.result] = each.axes(each.rows, each.columns)
    last = matmuls[-1].result
    finish = _regrouper(axes[last], axes_of(product.output), sizes)

    def multiply_all(tensors: Sequence[Any]) -> Any:
        values = dict(enumerate(tensors))
        for step, left, right, multiply in steps:
            values[step.result] = multiply(
                left(values.pop(step.left)), right(values.pop(step.right))
            )
        return finish(values[last]).contiguous()

    return multiply_all


def _regrouper(given: Axes, wanted: Axes, sizes: Sequence[Size]) -> Callable[[Any], Any]:
    """A function from a tensor with the `given` axes to one with those `wanted`. Each view that it
    can spare saves a few microseconds, and a node in the backward pass."""
    if given == wanted:
        return lambda x: x
    if sorted(given) == sorted(wanted) and given.count(()) < 2:
        order = list(map(given.index, wanted))
        return lambda x: x.permute(*order)
    before, after = (list(chain(*each)) for each in (given, wanted))
    shape = [size_of(axis, sizes) for axis in wanted]
    if before == after:
        return lambda x: x.reshape(shape)
    order, split = list(map(before.index, after)), [sizes[label] for label in before]
    if all(len(axis) == 1 for axis in given):
        return lambda x: x.permute(*order).reshape(shape)
    return lambda x: x.view(split).permute(*order).reshape(shape)
