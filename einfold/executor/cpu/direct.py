"""Planning a direct call: one whose NumPy arrays the kernels can take just as they are.

It calls the stages that `einfold.engine` calls, with nothing in between, so that all of it can be
compiled. A call that needs more, such as a copy, slices or an error message, gets no plan.
"""

from collections.abc import Sequence

from einfold.executor.cpu.encode import encode
from einfold.executor.cpu.plans import (
    DirectTarget,
    Layout,
    add_result_record,
    factor_parts,
    read_signature,
)
from einfold.executor.cpu.records import ResultRecord
from einfold.executor.patterns import (
    ELLIPSIS,
    BoundPattern,
    Pattern,
    bind_terms,
    expand_terms,
    pairings_of,
    read_pattern,
)
from einfold.planner.arithmetic import size_of
from einfold.planner.bind import MOST_AXES, Labels, Shape
from einfold.planner.cpu.lower import lower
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


def plan_direct(pattern_words: list[int], signature: list[int], target: DirectTarget) -> list[int]:
    """The plan, or no words."""
    machine, codes, storages, kernels, most_bytes = target
    pattern, (operands, out, is_scaled) = read_pattern(pattern_words), read_signature(signature)
    itemsizes = [storage.itemsize for storage in storages]
    code, itemsize = codes[-1], itemsizes[-1]
    if len(operands) != len(codes) - 1:
        return []
    if not all(_is_readable(a, own, size) for a, own, size in zip(operands, codes, itemsizes)):
        return []
    split, bound = bind_direct(pattern, operands)
    if bound is None:
        return []
    sizes, axes, _, output, shape, _ = bound
    strides = [_in_elements(own, each, size) for own, each, size in zip(axes, split, itemsizes)]
    counts: list[int] = []  # Of each axis's labels, if the output has groups.
    if pattern.groups and pattern.groups[-1]:
        counts = labels_per_axis(pattern.output, ELLIPSIS, pattern.groups[-1], len(output))
    merged = merge_shape(shape, counts) if counts else shape
    if len(merged) > MOST_AXES:
        return []
    if bound.rearranges:
        if out or not keeps_views(pattern.order) or len(output) < len(sizes):
            return []
        if is_scaled or pattern.conjugated or codes[0] != code:
            return []
        view = _merged(_result(code, output, shape, strides[0], itemsize), counts)
        if not view:
            return []
        return add_result_record(
            [], ResultRecord(len(merged), True, 0), (operands[0], view), itemsizes
        )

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
    pairings = pairings_of(pattern, bound)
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
    head = ResultRecord(len(merged), False, factor_parts(machine))
    return add_result_record(encode(problem, lowered, kernels), head, (*operands, made), itemsizes)


def bind_direct(
    pattern: Pattern, operands: Sequence[Layout]
) -> tuple[Sequence[Layout], BoundPattern | None]:
    """The operands with an axis for each label, and the pattern with their sizes if they fit it."""
    ranks = [len(each.shape) for each in operands]
    if pattern.groups:
        ranks = [split_rank(groups, rank) for groups, rank in zip(pattern.groups, ranks)]
    terms = expand_terms(pattern, ranks)
    if not terms or len(operands) != len(pattern.terms):
        return operands, None
    split = _split_operands(pattern, terms, operands) if pattern.groups else operands
    return split, bind_terms(pattern, terms, [each.shape for each in split])


def _split_operands(
    pattern: Pattern, terms: Sequence[Labels], operands: Sequence[Layout]
) -> Sequence[Layout]:
    counts = [
        labels_per_axis(written, ELLIPSIS, groups, len(term))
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


def _in_elements(axes: Labels, array: Layout, itemsize: int) -> Strides:
    shift = itemsize.bit_length() - 1
    return label_strides(axes, array.shape, [stride >> shift for stride in array.strides])


def _result(code: int, output: Labels, shape: Shape, strides: Strides, itemsize: int) -> Layout:
    return Layout(code, shape, [strides.get(label, 1) * itemsize for label in output])
