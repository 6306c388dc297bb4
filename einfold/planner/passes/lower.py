"""Lower a problem to a list of commands, on top of a device's own lowering.

The device gets as much of the tree at once as it can, because it fuses neighbouring steps. The tree
is cut only around a step that has windows, where progress is to be reported or a tensor rescaled,
and before a last step whose result the device cannot scale.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf, prod

from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import (
    Problem,
    Rescaling,
    Schedule,
    Step,
    Strides,
    Tensor,
    axes_of,
    packed,
)
from einfold.planner.pairing import Pairing
from einfold.planner.passes.builder import Builder
from einfold.planner.passes.commands import Rescale, View
from einfold.planner.passes.windows.lower import add_step


def lower_to_commands(
    problem: Problem,
    lower_plain: Callable[[Problem], Schedule],
    scales: bool,
    terms_per_report: float = inf,
    rescaling: Rescaling | None = None,
) -> Schedule:
    """The schedule of a problem. Its `code` is a `CommandList`. `scales` is as in `Target`."""
    builder = Builder(problem._replace(is_scaled=False), lower_plain, terms_per_report)
    sizes, last = problem.sizes, problem.pairings[-1]
    working = working_dtype(problem.dtype)
    tensors = {tensor.number: (at, tensor) for at, tensor in enumerate(problem.operands)}
    steps: dict[int, Step] = {}
    alone = {
        pairing.result
        for pairing in problem.pairings
        if pairing.windowing or pairing.terms(sizes) // 2 >= terms_per_report
    }
    if problem.is_scaled and not scales:
        alone.add(last.result)
    rescaling = rescaling or Rescaling()
    rescaled, ceiling = set(rescaling.tensors), rescaling.ceiling
    for subtree in _subtrees(problem, alone, rescaled, terms_per_report):
        root, made = subtree[-1], {pairing.result for pairing in subtree}
        numbers = [n for pairing in subtree for n in pairing.inputs if n not in made]
        for number in numbers:
            if number in rescaled and tensors[number][0] < len(problem.operands):
                tensors[number] = _rescaled_copy(builder, *tensors[number], ceiling)
        buffers, operands = zip(*map(tensors.pop, numbers))
        if root is last:
            target, strides = View(len(problem.operands), problem.dtype), problem.result
        else:
            elements = prod(sizes[label] for label in root.kept)
            target, strides = View(builder.reserve(elements, working), working), None
        own = problem._replace(
            operands=operands,
            pairings=tuple(subtree),
            dtype=target.dtype,
            result=strides,
            is_scaled=problem.is_scaled and root is last,
        )
        views = [*(View(at, tensor.dtype) for at, tensor in zip(buffers, operands)), target]
        if root.result in alone:
            steps[root.result], strides = add_step(builder, own, views)
        else:
            schedule = builder.contract(own, views)
            builder.count(sum(pairing.terms(sizes) for pairing in subtree))
            steps |= {step.pairing.result: step._replace(offset=None) for step in schedule.steps}
            strides = schedule.result
        if root.result in rescaled:
            whole = _flattened(_view(target, strides, sizes))
            builder.commands.append(Rescale(whole, ceiling * (root is not last)))
        tensors[root.result] = target.buffer, Tensor(root.result, strides, target.dtype)
        builder.release(buffers)
    return Schedule(
        problem,
        tuple(steps[pairing.result] for pairing in problem.pairings),
        tensors[last.result][1].strides,
        builder.peak_bytes,
        builder.finish(),
    )


def _rescaled_copy(
    builder: Builder, buffer: int, tensor: Tensor, ceiling: int
) -> tuple[int, Tensor]:
    sizes, dtype = builder.problem.sizes, builder.problem.dtype
    strides = packed(tensor.strides, sizes)
    source = _view(View(buffer, tensor.dtype), tensor.strides, sizes)
    copy = _view(View(builder.reserve(source.size, dtype), dtype), strides, sizes)
    builder.copy(source, copy)
    builder.commands.append(Rescale(_flattened(copy), ceiling))
    return copy.buffer, tensor._replace(strides=strides, dtype=dtype)


def _view(start: View, strides: Strides, sizes: Sequence[int]) -> View:
    axes = axes_of(strides)
    return start._replace(
        shape=tuple(sizes[n] for n in axes), strides=tuple(strides[n] for n in axes)
    )


def _flattened(view: View) -> View:
    """With one axis, unless it has gaps. A view with dozens of axes is slow to make."""
    reach = sum((length - 1) * stride for length, stride in zip(view.shape, view.strides))
    return view._replace(shape=(view.size,), strides=(1,)) if reach + 1 == view.size else view


def _subtrees(
    problem: Problem, alone: set[int], ends: Collection[int], most_terms: float
) -> Iterator[Sequence[Pairing]]:
    """Each step whose result is in `alone`, and the subtrees between those. A subtree also stops at
    one of the `ends`, or once it has `most_terms`."""
    may_wait = {n for step in problem.pairings if step.result not in alone for n in step.inputs}
    may_wait.difference_update(alone, ends)
    waiting: dict[int, tuple[list[Pairing], int]] = {}
    for pairing in problem.pairings:
        subtree, terms = [pairing], pairing.terms(problem.sizes)
        for number in pairing.inputs:
            earlier, earlier_terms = waiting.pop(number, ([], 0))
            subtree, terms = earlier + subtree, terms + earlier_terms
        if pairing.result in may_wait and terms < most_terms:
            waiting[pairing.result] = subtree, terms
        else:
            yield sorted(subtree, key=lambda step: step.result)
