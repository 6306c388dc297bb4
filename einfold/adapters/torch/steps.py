"""A backward plan as templates, and running it on tensors."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import is_grad_enabled

from einfold.adapters.templates import letter_for
from einfold.adapters.torch.evaluation import evaluator_for
from einfold.adapters.torch.matmuls import has_cpu_units_for
from einfold.adapters.torch.prepared import Evaluator, Prepared
from einfold.adapters.torch.shapes import bind_tensors, product_of
from einfold.adapters.torch.state import (
    Runs,
    autocast_dtype,
    has_dead_wrapper,
    is_transformed,
    signature,
    who_runs,
)
from einfold.engine.arguments import template_of
from einfold.engine.template import Template
from einfold.options import Options
from einfold.planner.backward import BackwardPlan, Costs, Einsum, plan_backward, steps_for
from einfold.planner.bind import Labels
from einfold.planner.parse import Equation

Contract = Callable[[Template, Sequence[Any]], Any]

# A CPU computes an intermediate again piece by piece in its cache, but must take fresh pages to
# store one. A GPU writes it to memory either way, so storing costs only the room.
_CPU_COSTS = Costs(read=12, store=24, call=300_000)
_GPU_COSTS = Costs(read=30, store=8, call=0)
_MOST_COTANGENT_LAYOUTS = 8
_STEP_BYTES = 5000  # With its evaluator.


class _Step(NamedTuple):
    template: Template
    inputs: tuple[int, ...]
    result: int
    spent: tuple[int, ...]
    """The tensors that nothing needs after it."""


class Steps:
    """The steps of one call's forward and backward pass, for operands of one signature."""

    def __init__(
        self,
        template: Template,
        plan: BackwardPlan,
        operands: Sequence[Any],
        terms: Sequence[Labels],
    ) -> None:
        self._options = Options(
            precision=template.options.precision, minimize=template.options.minimize
        )
        self._count, self._kept = len(operands), plan.kept
        self._saved = (*range(self._count), *plan.kept)
        self._forward_evaluators: dict[int, Evaluator] = {}
        self._backward_evaluators: dict[Hashable, dict[int, Evaluator]] = {}
        self._is_complex = operands[0].is_complex()
        self._forward = self._load(plan.forward, plan.kept)
        if len(plan.forward) == 1:  # The call itself, with its options, which has its own order.
            step = self._forward[0]._replace(template=template, inputs=tuple(range(self._count)))
            self._forward = [step]
        self._again = self._load(steps_for(plan.kept, plan.forward), plan.kept)
        self._backward = self._load(plan.backward, ())
        self.nbytes = _STEP_BYTES * (len(plan.forward) + len(plan.backward))
        self._gradients = [
            (step.result, _as_operand(step.output, terms[at], operands[at].shape))
            for at, step in sorted(plan.gradients.items())
        ]

    def forward(self, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result, and the intermediates to keep for `backward`."""
        values = dict(enumerate(operands))
        _run(self._forward, values, self._forward_evaluators, evaluator_for)
        return values[self._forward[-1].result], [values[number] for number in self._kept]

    def backward(self, contract: Contract, saved: list[Any], cotangent: Any) -> list[Any]:
        """The wanted gradients. `saved` holds the operands and then the kept intermediates, or
        else those are computed again. It is emptied, so that each is freed after its last use."""
        evaluators = self._evaluators_of([*[x for x in saved if x is not None], cotangent])
        prepare: Any = evaluator_for
        if evaluators is None:
            evaluators, prepare = {}, lambda template, _: partial(contract, template)
        values = dict(zip(self._saved, saved))
        if len(saved) < len(self._saved):
            operands = values.copy()
            _run(self._again, values, evaluators, prepare)
            values |= operands
        saved.clear()
        if self._is_complex:
            values = {number: x.conj() for number, x in values.items() if x is not None}
        values[self._count] = cotangent
        _run(self._backward, values, evaluators, prepare)
        return [finish(values[number]) for number, finish in self._gradients]

    def _evaluators_of(self, tensors: Sequence[Any]) -> dict[int, Evaluator] | None:
        """Those of the backward steps, whose own signatures follow from that of these tensors.
        None if PyTorch has to see the steps."""
        if is_grad_enabled() or is_transformed() or autocast_dtype(tensors[-1]):
            return None
        known, key = self._backward_evaluators, signature(tensors)
        if (evaluators := known.get(key)) is None:
            if key is None or who_runs(tensors) is not Runs.KERNELS or has_dead_wrapper(tensors):
                return None
            if len(known) >= _MOST_COTANGENT_LAYOUTS:
                known.clear()
            evaluators = known[key] = {}
        return evaluators

    def _load(self, steps: Sequence[Einsum], spared: Collection[int]) -> list[_Step]:
        last_readers = {number: step for step in steps for number in step.inputs}
        return [
            _Step(
                template_of(_equation_of(step), None, self._options),
                step.inputs,
                step.result,
                tuple(n for n in step.inputs if last_readers[n] is step and n not in spared),
            )
            for step in steps
        ]


def _run(
    steps: Iterable[_Step],
    values: dict[int, Any],
    evaluators: dict[int, Evaluator],
    prepare: Callable[[Template, Sequence[Any]], Evaluator],
) -> None:
    """`evaluators` keeps what was prepared for each step, by the number of its result."""
    for template, inputs, result, spent in steps:
        tensors = [values[number] for number in inputs]
        if result not in evaluators:
            evaluators[result] = prepare(template, tensors)
        values[result] = evaluators[result](tensors)
        for number in spent:
            del values[number]


def _equation_of(step: Einsum) -> Equation:
    *terms, output = (tuple(map(letter_for, term)) for term in (*step.terms, step.output))
    return Equation(tuple(terms), output)


def _as_operand(labels: Labels, term: Labels, shape: Sequence[Any]) -> Callable[[Any], Any]:
    """From a tensor with these labels to a view of it with an operand's axes."""
    if labels == term:
        return lambda x: x
    order = [labels.index(label) for label in term if label in labels]
    if len(labels) == len(term):
        return lambda x: x.permute(order)
    index = tuple(slice(None) if label in labels else None for label in term)
    return lambda x: x.permute(order)[index].expand(shape)


def _steps_of(template: Template, operands: Sequence[Any], wanted: tuple[int, ...]) -> Steps | None:
    if (product := product_of(bind_tensors(template, operands), operands)) is None:
        return None
    plan = plan_backward(product, wanted, _costs_of(template, operands[0]))
    return Steps(template, plan, operands, product.terms)


def _costs_of(template: Template, like: Any) -> Costs | None:
    """None makes a step of each pair. The engine would reorder an einsum of several pairs, and
    would not leave the wide ones to PyTorch."""
    if template.options.optimize != "auto":
        return None
    if template.options.precision == "auto" and has_cpu_units_for(like):
        return None
    return _CPU_COSTS if like.is_cpu else _GPU_COSTS


steps_of = Prepared(_steps_of).get
"""From a template, its operands and the positions of the wanted gradients to the steps, or to None
if the call cannot be split into steps."""
