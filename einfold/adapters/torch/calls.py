"""What `einsum`, a `Contraction` and a program do when an operand is a tensor."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import handle_torch_function, has_torch_function

from einfold.adapters.arrays import contract_into
from einfold.adapters.templates import order_for, promoted_by, unfolded, with_constants
from einfold.adapters.torch.autograd import Operation, is_tracked
from einfold.adapters.torch.memory import as_torch_would, numpy_dtype, on_memory, unwrapped
from einfold.cache import MIB, cached
from einfold.engine.arguments import template_of
from einfold.engine.compiled import Compiled
from einfold.engine.factors import Factors, is_widened, widest_type
from einfold.engine.operands import as_plain
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.executor.views import diagonals_and_order
from einfold.options import DEFAULTS, ByLabel, Options
from einfold.planner.bind import Shape, bind, require_count
from einfold.planner.dtypes import DType
from einfold.planner.parse import Equation
from einfold.program.compiled import CompiledGraph
from einfold.program.functions import of_einsum, of_graph
from einfold.program.primitive import FORM_BYTES

_WIDE = np.dtype(np.int64)
_CACHE_BYTES = 4 * MIB


def contract(template: Template, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
    if torch.compiler.is_dynamo_compiling():  # There is no Python here that it could compile.
        return torch.compiler.disable(contract)(template, operands, out, factors)
    if has_torch_function(operands):  # A subclass calls back, and gives the result its own class.
        return handle_torch_function(_einsum, operands, template, factors, *operands, out=out)
    operands = _tensors_and_arrays(operands)
    if out is not None:
        return _into(out, template, operands, factors)
    if isinstance(template, Compiled):
        return _call(template, operands, factors)
    equation = template.equation
    require_count(equation, len(operands))
    is_usual = template.dtype is None and not factors
    if len(operands) == 1 and is_usual and _has_only_sizes(template.options):
        (tensor,), options = operands, template.options
        if view_of := _viewer(equation, tuple(tensor.shape), numpy_dtype(tensor.dtype), options):
            return view_of(tensor)
    template = widened(template, operands, factors)
    if not is_tracked(operands):
        return _untracked(template, operands, factors)
    if factors:
        template = promoted_by(factors, template, operands)
    function = of_einsum(equation, template.dtype, template.options)
    operation = Operation(function, lambda given: (_untracked(template, given),))
    return _scaled(operation(*operands)[0], factors)


def run_graph(
    compiled: CompiledGraph, inputs: Sequence[Any], movable: Collection[int], options: ByLabel
) -> list[Any]:
    if torch.compiler.is_dynamo_compiling():
        return list(torch.compiler.disable(run_graph)(compiled, inputs, movable, options))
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
    return list(operation(*_tensors_and_arrays(inputs), *compiled.constants))


def _einsum(template: Template, factors: Factors | None, *operands: Any, out: Any) -> Any:
    return contract(template, operands, out, factors)


def _program(compiled: CompiledGraph, movable: Any, options: ByLabel, *inputs: Any) -> list[Any]:
    return run_graph(compiled, inputs, movable, options)


def _tensors_and_arrays(operands: Sequence[Any]) -> list[Any]:
    return [
        x if isinstance(x, torch.Tensor) else as_plain(x, f"operand {at}")
        for at, x in enumerate(operands)
    ]


def _call(compiled: Compiled, operands: Sequence[Any], factors: Factors | None) -> Any:
    """A `Contraction`'s derivatives follow its order, and need its constants unfolded."""
    ordered = compiled.ordered
    if len(operands) != len(ordered.variables) or ordered.network.dtype.kind in "biu":
        order_for(compiled, operands)
        if widens(compiled, every := with_constants(compiled, operands)):
            return contract(unfolded(compiled), every, None, factors)
    if not is_tracked(operands):
        return _untracked(compiled, operands, factors)
    if factors:
        promoted_by(factors, compiled, with_constants(compiled, operands))  # Only for its checks.
    operation = Operation(
        of_einsum(compiled.equation, compiled.dtype, unfolded(compiled).options),
        lambda every: (_untracked(compiled, [every[at] for at in ordered.variables]),),
        ordered.originals,
        ordered.originals,
    )
    return _scaled(operation(*with_constants(compiled, operands))[0], factors)


def _scaled(result: Any, factors: Factors | None) -> Any:
    """No derivative needs the product itself, so it is scaled in place."""
    return result.mul_(factors[0]) if factors and factors[0] != 1 else result


def _untracked(template: Template, operands: Sequence[Any], factors: Factors | None = None) -> Any:
    template, operands = _as_stored(template, operands)
    return on_memory(partial(_own_result, template, factors), operands)[0]


def _as_stored(template: Template, operands: Sequence[Any]) -> tuple[Template, Sequence[Any]]:
    """Each lazily conjugated view as the tensor under it, with a template that conjugates that.
    A GPU's kernels would need a copy all the same."""
    lazy = [at for at, x in enumerate(operands) if _is_lazy(x)]
    if not lazy or len(positions := template.variables) != len(operands):
        return template, operands
    conjugate = {positions[at] for at in lazy}.symmetric_difference(template.options.conjugate)
    stored = [x.conj() if at in lazy else x for at, x in enumerate(operands)]
    return template.varied(template.options.order, tuple(sorted(conjugate))), stored


def _is_lazy(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and operand.is_conj() and operand.is_cpu


def _own_result(template: Template, factors: Factors | None, arrays: Sequence[Any]) -> list[Any]:
    """A view is copied, since autograd would not know that it shares its operand's memory."""
    result = _row_major(template, arrays).contract(arrays, None, factors)
    may_be_view = len(arrays) == 1 and type(result) is type(arrays[0])
    if may_be_view and np.may_share_memory(result, *arrays):
        return [result.copy("C" if template.options.order == "K" else "K")]
    return [result]


def _row_major(template: Template, arrays: Sequence[Any]) -> Template:
    """By default a tensor is C-contiguous even where a NumPy array would follow its operands."""
    if template.options.order == "K":
        constants = template.ordered.originals.values() if isinstance(template, Compiled) else ()
        for array in (*arrays, *constants):
            if (flags := array.flags).f_contiguous and not flags.c_contiguous:
                return template.varied("C", template.options.conjugate)
    return template


def widened(template: Template, operands: Sequence[Any], factors: Factors | None) -> Template:
    if not widens(template, operands, factors):
        return template
    return template_of(template.equation, _WIDE, template.options._replace(casting="safe"))


def widens(template: Template, operands: Sequence[Any], factors: Factors | None = None) -> bool:
    """Whether `torch.einsum` would take a sum of one integer or bool operand, which is in int64."""
    if getattr(operands[0].dtype, "is_floating_point", False) or template.dtype is not None:
        return False
    if factors and is_widened(_WIDE, widest_type(factors)):
        return False
    dtypes = [x.dtype if isinstance(x.dtype, np.dtype) else numpy_dtype(x.dtype) for x in operands]
    if not all(np.can_cast(dtype, _WIDE) for dtype in dtypes):
        return False
    shapes = tuple([tuple(x.shape) for x in operands])
    return _sums_one_operand(template.equation, shapes, template.options.sizes)


def _has_only_sizes(options: Options) -> bool:
    return options is DEFAULTS or options == Options(sizes=options.sizes)


def _entry_bytes(_: Any, equation: Equation, *__: Any) -> int:
    return equation.nbytes + FORM_BYTES * len(equation.terms)


@cached(_CACHE_BYTES, _entry_bytes)
def _sums_one_operand(equation: Equation, shapes: tuple[Shape, ...], sizes: Any) -> bool:
    network = bind(equation, shapes, [_WIDE] * len(shapes), None, Options(sizes=sizes))
    if not network.is_plain:
        return False
    if len(shapes) == 1:  # Only here does PyTorch count a sum over a label of size 1.
        return len(set(network.output)) < len(network.sizes)
    holders = Counter(label for operand in network.operands for label in operand.labels)
    return any(count == 1 and label not in network.output for label, count in holders.items())


@cached(_CACHE_BYTES, _entry_bytes)
def _viewer(
    equation: Equation, shape: Shape, dtype: DType, options: Options
) -> Callable[[Any], Any] | None:
    """The function that gives PyTorch's own view, or None if the equation computes anything."""
    network = bind(equation, [shape], [dtype], None, options)
    axes = network.operands[0].axes
    if not network.is_plain or sorted(set(axes)) != sorted(network.output):
        return None
    diagonals, order = diagonals_and_order(axes, network.output)

    def view_of(tensor: Any) -> Any:
        for first, second in diagonals:
            tensor = tensor.diagonal(0, first, second)
        return tensor.permute(order)

    split, merged = network.operands[0].shape, network.merged_shape
    return (lambda x: view_of(x.view(split)).reshape(merged)) if equation.groups else view_of


def _into(out: Any, template: Template, operands: Sequence[Any], factors: Factors | None) -> Any:
    if is_tracked((*operands, out)):
        raise ArgumentError("out= cannot be differentiated; leave it out, or use torch.no_grad()")
    if isinstance(out, torch.Tensor) and (out.is_conj() or out.is_neg()):
        raise ArgumentError("out cannot be a lazily conjugated or negated view")
    template, operands = _as_stored(template, operands)
    with as_torch_would((*operands, out)):
        *arrays, target = unwrapped((*operands, out))
        contract_into(target, template, arrays, factors)
    if isinstance(out, torch.Tensor):  # So that autograd notices, if it had saved the old values.
        torch.autograd.graph.increment_version(out)
    return out
