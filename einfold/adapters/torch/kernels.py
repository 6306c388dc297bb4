"""einfold's kernels on tensors' memory. PyTorch allocates the result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from einfold.adapters.torch.dtypes import gpu_precision
from einfold.adapters.torch.launches import Launcher
from einfold.adapters.torch.memory import (
    allocator,
    as_torch_would,
    form_of,
    host_array,
    on_memory,
    threads,
    unwrapped,
)
from einfold.adapters.torch.prepared import Evaluator
from einfold.engine.call import order_of
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors
from einfold.engine.template import Template
from einfold.executor.backend import ArrayForm, dense_form
from einfold.planner.bind import Network
from einfold.planner.dtypes import DType


def kernel_for(
    template: Template, tensors: Sequence[Any], network: Network, factors: Factors | None = None
) -> Evaluator:
    """The contraction of any tensors that have the signature of these, which the `network` was
    bound to. The result is never a view, and autograd does not see the call."""
    if any(x.is_conj() or x.is_neg() for x in tensors):
        kernel = kernel_for(conjugating(template, tensors), as_stored(tensors), network, factors)
        return lambda given: kernel(as_stored(given))
    device, forms = tensors[0].device, tuple(map(form_of, tensors))
    order = _order_of(template, forms)
    template = with_precision(template, tensors, network.dtype)
    if order != order_of(template.options.order, _with_constants(template, forms)):
        template = template.varied(order=order)

    result = dense_form(network.merged_shape, network.dtype, order)
    if order == "any":
        general = partial(_in_any_order, template, factors)
    elif device.type == "cpu" and all(0 not in form.shape for form in (*forms, result)):
        return partial(_on_host, template, factors, allocator(result, device), forms, result)
    else:
        general = partial(_through_arrays, template, factors, allocator(result, device))
    if factors or device.type == "cpu" or network.is_empty:
        return general
    return Launcher(template, forms, device, general)


def conjugating(template: Template, operands: Sequence[Any]) -> Template:
    """The template for the operands `as_stored`, which spares a copy of a conjugated view."""
    lazy = {at for at, x in zip(template.variables, operands) if _is_conjugated(x)}
    conjugate = tuple(sorted(lazy.symmetric_difference(template.options.conjugate)))
    return template.varied(conjugate=conjugate) if lazy else template


def as_stored(operands: Sequence[Any]) -> list[Any]:
    """Each lazily conjugated view as the tensor under it, and a copy of each negated one."""
    stored = [x.conj() if _is_conjugated(x) else x for x in operands]
    return [x.resolve_neg() if isinstance(x, torch.Tensor) else x for x in stored]


def with_precision(template: Template, tensors: Sequence[Any], dtype: DType) -> Template:
    """The template with PyTorch's meaning of `precision="auto"`, for a result of this dtype."""
    if template.options.precision != "auto" or not any(x.is_cuda for x in tensors):
        return template
    precision = gpu_precision(dtype)
    return template if precision == "highest" else template.varied(precision=precision)


def _is_conjugated(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and operand.is_conj()


def _with_constants(template: Template, forms: Sequence[ArrayForm]) -> Sequence[ArrayForm]:
    return (*forms, *template.ordered.constant_forms) if isinstance(template, Compiled) else forms


def _order_of(template: Template, forms: Sequence[ArrayForm]) -> str:
    """By default a tensor is C-contiguous even where a NumPy array would follow its operands. So
    is the copy that stands for a view of one operand."""
    asked = template.options.order
    if asked == "K" or (asked == "any" and len(template.equation.terms) == 1):
        return "C"
    return order_of(asked, _with_constants(template, forms))


def _on_host(
    template: Template,
    factors: Factors | None,
    new: Callable[[], Any],
    forms: Sequence[ArrayForm],
    result_form: ArrayForm,
    tensors: Sequence[Any],
) -> Any:
    arrays, result = tuple(map(host_array, tensors, forms)), new()
    with threads():
        template.contract(arrays, host_array(result, result_form), factors)
    return result


def _through_arrays(
    template: Template, factors: Factors | None, new: Callable[[], Any], tensors: Sequence[Any]
) -> Any:
    result = new()
    with as_torch_would(tensors):
        *arrays, out = unwrapped((*tensors, result))
        template.contract(arrays, out, factors)
    return result


def _in_any_order(template: Template, factors: Factors | None, tensors: Sequence[Any]) -> Any:
    """Only the engine knows the result's strides, so it allocates."""
    return on_memory(lambda arrays: [template.contract(arrays, None, factors)], tensors)[0]
