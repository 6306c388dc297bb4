"""One einsum of tensors, with no autocast and no derivative of einfold's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from einfold.adapters.torch import spelling
from einfold.adapters.torch.flops import inform_active_counters
from einfold.adapters.torch.kernels import kernel_for
from einfold.adapters.torch.matmuls import matmuls_for
from einfold.adapters.torch.prepared import Evaluator, Prepared
from einfold.adapters.torch.shapes import Bound, bind_tensors
from einfold.adapters.torch.state import Runs, who_runs
from einfold.engine.template import Template


def evaluate(template: Template, tensors: Sequence[Any]) -> Any:
    """The result, which shares no memory with the operands."""
    return evaluator_for(template, tensors)(tensors)


def evaluator(template: Template, tensors: Sequence[Any], bound: Bound | None = None) -> Evaluator:
    bound = bound or bind_tensors(template, tensors)
    if matmuls := matmuls_for(bound, tensors):
        return matmuls
    if who_runs(tensors) is Runs.KERNELS:
        return kernel_for(template, tensors, bound.network)
    return operation_for("einsum", template, bound)


def operation_for(name: str, template: Template, bound: Bound) -> Callable[..., Any]:
    """One of the registered operations, as a function of the arguments between its two strings."""
    equation, options = spelling.write(template, bound)
    overloads = getattr(torch.ops.einfold, name)
    operation = overloads.default if bound.is_stepwise else overloads.uncaptured

    def call(operands: Sequence[Any], *others: Any) -> Any:
        inform_active_counters()
        return operation(equation, list(operands), *others, options)

    return call


evaluator_for = Prepared(evaluator).get
