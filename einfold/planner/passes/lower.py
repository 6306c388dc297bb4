"""Lower a problem to a list of commands, on top of a device's own lowering.

The device gets as much of the tree at once as it can, because it fuses neighbouring steps. The tree
is cut only around a step that has windows, where progress is to be reported, and before a last step
whose result the device cannot scale.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf, prod

from einfold.planner.dtypes import working_dtype
from einfold.planner.lowering import Problem, Schedule, Step, Tensor
from einfold.planner.pairing import Pairing
from einfold.planner.passes.builder import Builder
from einfold.planner.passes.commands import View
from einfold.planner.passes.windows.lower import add_step


def lower_to_commands(
    problem: Problem,
    lower_plain: Callable[[Problem], Schedule],
    scales: bool,
    terms_per_report: float = inf,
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
    for subtree in _subtrees(problem, alone, terms_per_report):
        root, made = subtree[-1], {pairing.result for pairing in subtree}
        numbers = [n for pairing in subtree for n in pairing.inputs if n not in made]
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
        tensors[root.result] = target.buffer, Tensor(root.result, strides, target.dtype)
        builder.release(buffers)
    return Schedule(
        problem,
        tuple(steps[pairing.result] for pairing in problem.pairings),
        tensors[last.result][1].strides,
        builder.peak_bytes,
        builder.finish(),
    )


def _subtrees(problem: Problem, alone: set[int], most_terms: float) -> Iterator[Sequence[Pairing]]:
    """Each step whose result is in `alone`, and the subtrees between those. A subtree also ends
    once it has `most_terms`."""
    may_wait = {n for step in problem.pairings if step.result not in alone for n in step.inputs}
    waiting: dict[int, tuple[list[Pairing], int]] = {}
    for pairing in problem.pairings:
        subtree, terms = [pairing], pairing.terms(problem.sizes)
        for number in pairing.inputs:
            earlier, earlier_terms = waiting.pop(number, ([], 0))
            subtree, terms = earlier + subtree, terms + earlier_terms
        if pairing.result in may_wait and pairing.result not in alone and terms < most_terms:
            waiting[pairing.result] = subtree, terms
        else:
            yield sorted(subtree, key=lambda step: step.result)
