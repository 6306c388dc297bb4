"""What `einsum`, a `Contraction` and a program do when an operand is a tensor."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from einfold.adapters.arrays import contract_into
from einfold.adapters.torch import contractions, library, routes  # noqa: F401  It registers.
from einfold.adapters.torch.autograd import Operation
from einfold.adapters.torch.dtypes import autocast_dtypes, numpy_dtype, promoted
from einfold.adapters.torch.errors import InferenceError, raise_if_out_of_memory
from einfold.adapters.torch.kernels import as_stored, conjugating, kernel_for, with_precision
from einfold.adapters.torch.memory import as_torch_would, on_memory, unwrapped
from einfold.adapters.torch.operands import as_tensors, tensors_and_arrays
from einfold.adapters.torch.shapes import bind_tensors
from einfold.adapters.torch.state import ORDINARY, Runs, autocast_dtype, is_tracked, who_runs
from einfold.engine.arguments import template_of
from einfold.engine.compiled import Compiled
from einfold.engine.executable import require_out_shape
from einfold.engine.factors import Factors, dtype_for
from einfold.engine.operands import is_sparse
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.options import ByLabel
from einfold.planner.dtypes import dtype_with_out, require_cast
from einfold.program.compiled import CompiledGraph
from einfold.program.functions import of_graph


def contract(template: Template, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
    if has_torch_function(operands):  # A subclass calls back, and gives the result its own class.
        return handle_torch_function(_einsum, operands, template, factors, *operands, out=out)
    is_plain = out is None and not factors and type(template) is Template
    if is_plain and ORDINARY.issuperset(map(type, operands)):
        return routes.contract(template, operands)
    try:
        return _contract(template, operands, out, factors)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, operands)
        raise


def run_graph(
    compiled: CompiledGraph, inputs: Sequence[Any], movable: Collection[int], options: ByLabel
) -> list[Any]:
    if has_torch_function(inputs):
        return list(handle_torch_function(_program, inputs, compiled, movable, options, *inputs))
    count = len(inputs)
    constants = range(count, count + len(compiled.constants))
    operation = Operation(
        of_graph(compiled.graph),
        partial(on_memory, lambda arrays: compiled.run(arrays[:count], movable, options)),
        constants,
        (*movable, *constants),
        options,
    )
    return list(operation(*tensors_and_arrays(inputs), *compiled.constants))


def _einsum(template: Template, factors: Factors | None, *operands: Any, out: Any) -> Any:
    return contract(template, operands, out, factors)


def _program(compiled: CompiledGraph, movable: Any, options: ByLabel, *inputs: Any) -> list[Any]:
    return run_graph(compiled, inputs, movable, options)


def _contract(
    template: Template, operands: Sequence[Any], out: Any, factors: Factors | None
) -> Any:
    if any(map(is_sparse, (*operands, out))):
        return routes.contract_sparse(template, operands, out, factors)
    if out is not None:
        return _into(out, template, operands, factors)
    tensors = as_tensors(operands, template)
    if isinstance(template, Compiled):
        if kernel := contractions.kernel_of(template, tensors, factors):
            return kernel(tensors)
        template, tensors = contractions.as_einsum(template, tensors)
    if not factors:
        return routes.contract(template, tensors)
    return _scaled(template, tensors, factors)


def _scaled(template: Template, tensors: Sequence[Any], factors: Factors) -> Any:
    """The kernels apply alpha before they round. If PyTorch has to see the call, it scales."""
    if low := autocast_dtype(tensors[0]):
        tensors = routes.cast(tensors, autocast_dtypes(template, tensors, low))
    template = promoted(template, tensors, factors)
    network = bind_tensors(template, tensors).network
    dtype = dtype_for(factors, network.dtype, template.dtype is not None, template.options)
    if not is_tracked(tensors) and who_runs(tensors) is Runs.KERNELS:
        return kernel_for(template, tensors, network._replace(dtype=dtype), factors)(tensors)
    if dtype != network.dtype:
        template = template_of(template.equation, dtype, template.options)
    return routes.contract(template, tensors) * factors[0]


def _into(out: Any, template: Template, operands: Sequence[Any], factors: Factors | None) -> Any:
    if is_tracked((*operands, out)):
        raise ArgumentError("out= cannot be differentiated; leave it out, or use torch.no_grad()")
    has_tensor = any(isinstance(x, torch.Tensor) for x in operands)
    operands = as_tensors(operands, template) if has_tensor else tensors_and_arrays(operands)
    tensors = [x for x in (*operands, out) if isinstance(x, torch.Tensor)]
    if isinstance(out, torch.Tensor):
        if out.is_conj() or out.is_neg():
            raise ArgumentError("out cannot be a lazily conjugated or negated view")
        if has_tensor and who_runs(tensors) is not Runs.KERNELS:
            return _copied_into(out, template, operands, factors)
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise InferenceError("out is an inference tensor, which only inference mode may write")
        template = with_precision(template, tensors, numpy_dtype(out.dtype))
    with as_torch_would(tensors):
        *arrays, target = unwrapped((*as_stored(operands), out))
        contract_into(target, conjugating(template, operands), arrays, factors)
    if isinstance(out, torch.Tensor):  # So that autograd notices, if it had saved the old values.
        torch.autograd.graph.increment_version(out)
    return out


def _copied_into(
    out: Any, template: Template, tensors: Sequence[Any], factors: Factors | None
) -> Any:
    """A tracer sees a new result, and a copy that its compiler may then do without."""
    alpha, beta = factors or (1, 0)
    if isinstance(template, Compiled):
        template, tensors = contractions.as_einsum(template, tensors)
    dtypes, given = [numpy_dtype(x.dtype) for x in tensors], numpy_dtype(out.dtype)
    dtype = dtype_with_out(dtypes, template.dtype, given, template.options.casting)
    require_cast(dtype, given, template.options.casting, "the result")
    template = template_of(template.equation, dtype, template.options)
    result = _contract(template, tensors, None, None if alpha == 1 else (alpha, 0))
    require_out_shape(result.shape, out.shape)
    return out.copy_(result + beta * out if beta else result)
