"""An einsum as a node of autograd's graph, with derivatives of every order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, count
from operator import add
from typing import Any

import torch

from einfold.adapters.torch.autograd import Operation
from einfold.adapters.torch.errors import raise_if_out_of_memory
from einfold.adapters.torch.evaluation import evaluate, operation_for
from einfold.adapters.torch.shapes import bind_tensors
from einfold.adapters.torch.state import Runs, is_tracked, who_runs
from einfold.adapters.torch.steps import Contract, Steps, steps_of
from einfold.engine.arguments import template_of
from einfold.engine.template import Template
from einfold.planner.parse import Equation
from einfold.planner.plan import SavedOrder
from einfold.program.functions import of_einsum


@dataclass(slots=True)
class Call:
    """What a node knows beside its operands."""

    template: Template
    contract: Contract
    """How to run any einsum so that autograd sees it, for derivatives of derivatives."""
    wanted: tuple[int, ...] = ()
    steps: Steps | None = None

    def __call__(self, operands: Sequence[Any]) -> Any:
        """The result, as a `PlannedNode`. This goes past the checks in `Function.apply`, which are
        about `torch.func`."""
        return super(torch.autograd.Function, PlannedNode).apply(self, *operands)  # type: ignore[misc]

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes if self.steps else 0


class PlannedNode(torch.autograd.Function):  # type: ignore[misc]
    """For reverse mode. It saves the intermediates that its plan keeps, and the operands that some
    other operand's gradient needs."""

    @staticmethod
    def forward(context: Any, call: Call, *operands: Any) -> Any:
        context.call = call
        if call.steps is None:
            context.save_for_backward(*operands)
            return _own(evaluate(call.template, operands))
        result, kept = call.steps.forward(operands)
        if len(call.wanted) == 1:
            operands = tuple(None if at in call.wanted else x for at, x in enumerate(operands))
        context.save_for_backward(*operands, *kept)
        return _own(result)

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        if torch.compiler.is_dynamo_compiling():  # `backward()` was called in compiled code.
            return torch.compiler.disable(PlannedNode.backward)(context, cotangent)  # type: ignore[no-any-return]
        call, saved = context.call, list(context.saved_tensors)
        operands = len(call.template.equation.terms)
        try:
            if call.steps is None:
                return _placed(gradients(call, saved, cotangent), call.wanted, operands)
            context.maybe_clear_saved_tensors()
            if torch.is_grad_enabled():  # Autograd does not know where the intermediates came from.
                del saved[operands:]
            found = call.steps.backward(call.contract, saved, cotangent)
        except (MemoryError, RuntimeError) as error:
            raise_if_out_of_memory(error, [cotangent])
            raise
        return _placed(found, call.wanted, operands)


class TransformedNode(torch.autograd.Function):  # type: ignore[misc]
    """For forward mode and `torch.func`, which let a node save only its operands and results."""

    @staticmethod
    def forward(call: Call, *operands: Any) -> Any:
        return _own(evaluate(call.template, operands))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Any) -> None:
        context.call, *operands = inputs
        context.set_materialize_grads(False)
        context.save_for_backward(*operands)
        context.save_for_forward(*operands)

    @staticmethod
    def backward(context: Any, cotangent: Any) -> tuple[Any, ...]:
        needs = context.needs_input_grad[1:]
        wanted = tuple(at for at, need in enumerate(needs) if need and cotangent is not None)
        call = replace(context.call, wanted=wanted)
        found = gradients(call, context.saved_tensors, cotangent) if wanted else []
        return _placed(found, wanted, len(needs))

    @staticmethod
    def jvp(context: Any, _: Any, *tangents: Any) -> Any:
        template, operands = context.call.template, context.saved_tensors
        moving = {at: x for at, x in enumerate(tangents) if x is not None}
        if template.options.semiring != "sum-product" or template.options.boundary == "normalize":
            push = _function_of(template).pushed_forward(len(operands), tuple(moving))
            return Operation(push)(*operands, *moving.values())[0]
        terms = ([*operands[:at], x, *operands[at + 1 :]] for at, x in moving.items())
        return reduce(add, (context.call.contract(template, each) for each in terms))

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], call: Call, *operands: Any) -> tuple[Any, int]:
        return call.contract(*_batched(call.template, operands, axes[1:])), 0


def gradients(call: Call, operands: Sequence[Any], cotangent: Any) -> Sequence[Any]:
    """The wanted gradients, from the operands alone."""
    template, wanted = call.template, call.wanted
    if steps := steps_of(template, operands, wanted):
        return steps.backward(call.contract, list(operands), cotangent)
    every = (*operands, cotangent)
    if who_runs(every) is Runs.OPERATION and not is_tracked(every):
        backward = operation_for("einsum_backward", template, bind_tensors(template, operands))
        return backward(operands, cotangent, list(wanted))  # type: ignore[no-any-return]
    return Operation(_function_of(template).pulled_back(len(operands), wanted))(*every)


def _batched(
    template: Template, operands: Sequence[Any], axes: Sequence[int | None]
) -> tuple[Template, list[Any]]:
    """The same einsum over a batch, which is on these axes, and on the result's first."""
    equation, options = template.equation, template.options
    taken = set(chain(*equation.terms, equation.output))
    label = next(name for number in count() if (name := f"_batch{number}") not in taken)
    shifts = [int(axis is not None) for axis in (*axes, 0)]
    *terms, output = (
        (label,) * shift + term for shift, term in zip(shifts, (*equation.terms, equation.output))
    )
    groups = tuple(
        tuple((start + shift, stop + shift) for start, stop in own)
        for shift, own in zip(shifts, equation.groups)
    )
    if isinstance(options.optimize, SavedOrder):  # It is only for the sizes that it was made for.
        options = options._replace(optimize=options.optimize.path)
    moved = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(operands, axes)]
    return template_of(Equation(tuple(terms), output, groups), template.dtype, options), moved


def _function_of(template: Template) -> Any:
    return of_einsum(template.equation, template.dtype, template.options)


def _own(result: Any) -> Any:
    """Autograd forbids writing to a node's result if that is a view, as a matrix product's is."""
    return result.detach() if result._is_view() else result


def _placed(found: Sequence[Any], wanted: Sequence[int], operands: int) -> tuple[Any, ...]:
    """What `backward` returns: None for the `Call`, and then something for each operand."""
    if len(found) == operands:
        return None, *found
    by_position = dict(zip(wanted, found))
    return None, *map(by_position.get, range(operands))
