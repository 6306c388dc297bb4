"""How an einsum of tensors runs: what is cast or viewed first, and whether autograd sees it."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from string import ascii_letters
from typing import Any

import torch

from einfold.adapters.templates import is_numpys, spell_for_numpy
from einfold.adapters.torch import state
from einfold.adapters.torch.dtypes import autocast_dtypes, promoted
from einfold.adapters.torch.errors import raise_if_out_of_memory
from einfold.adapters.torch.evaluation import evaluator
from einfold.adapters.torch.matmuls import matmuls_for
from einfold.adapters.torch.nodes import Call, TransformedNode
from einfold.adapters.torch.prepared import Evaluator, Prepared
from einfold.adapters.torch.shapes import Bound, bind_tensors
from einfold.adapters.torch.state import Runs, autocast_dtype, is_transformed, wanted_of
from einfold.adapters.torch.steps import steps_of
from einfold.adapters.torch.views import is_view, rearranged, viewer
from einfold.engine.arguments import template_of
from einfold.engine.factors import Factors
from einfold.engine.operands import is_sparse
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.lazy import loading
from einfold.options import DEFAULTS
from einfold.planner.order.paths import path_from_tree


def contract(template: Template, tensors: Sequence[Any]) -> Any:
    """The einsum as `torch.einsum` would give it."""
    try:
        mode = wanted_of(tensors), is_transformed(), autocast_dtype(tensors[0])
        return _route_for(template, tensors, *mode)(tensors)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, tensors)
        raise


def contract_sparse(
    template: Template, operands: Sequence[Any], out: Any = None, factors: Factors | None = None
) -> Any:
    with loading():
        from einfold.adapters.torch import sparse

    return sparse.contract(template, operands, out, factors)


def node_for(template: Template, tensors: Sequence[Any], wanted: tuple[int, ...]) -> Evaluator:
    """The call as one node of autograd's graph."""
    if is_transformed():
        return partial(_transformed, Call(template, contract))
    return Call(template, contract, wanted, steps_of(template, tensors, wanted))


def _transformed(call: Call, tensors: Sequence[Any]) -> Any:
    return TransformedNode.apply(call, *tensors)


def cast(tensors: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
    """The tensors in the dtypes that autocast gives them."""
    return [
        x if x.dtype is dtype else state.autocast(x, dtype) for x, dtype in zip(tensors, dtypes)
    ]


def _route(
    template: Template, tensors: Sequence[Any], wanted: tuple[int, ...], transformed: bool, low: Any
) -> Evaluator:
    """`low` is autocast's dtype, if that is on."""
    if any(map(is_sparse, tensors)):
        return partial(contract_sparse, template)
    runs = state.who_runs(tensors)
    if state.has_dead_wrapper(tensors):
        return _after(state.unwrap_if_dead, template)
    device = next((x.device for x in tensors if not x.is_cpu), None)
    if device and any(x.is_cpu and not x.ndim for x in tensors):
        return _after(lambda x: x if x.ndim else x.to(device), template)
    if low and not all(x.dtype is low for x in tensors):
        return partial(_cast_first, template, autocast_dtypes(template, tensors, low))
    if runs is not Runs.PYTORCH:
        template = promoted(template, tensors, None)
    bound = bind_tensors(template, tensors)
    if is_view(template, bound):
        view_of = viewer(bound)
        return lambda given: view_of(given[0])
    if runs is Runs.PYTORCH:
        return _by_pytorch(template, bound, tensors)
    is_tracked = transformed or (wanted and not torch.compiler.is_exporting())
    if bound.is_rearranged and bound.network.is_plain and (is_tracked or runs is Runs.OPERATION):
        return _rearranged_first(template, bound)
    if not is_tracked:
        return evaluator(template, tensors, bound)
    return matmuls_for(bound, tensors) or node_for(template, tensors, wanted)


_route_for = Prepared(_route).get


def _after(change: Callable[[Any], Any], template: Template) -> Evaluator:
    return lambda tensors: contract(template, list(map(change, tensors)))


def _cast_first(template: Template, dtypes: Sequence[Any], tensors: Sequence[Any]) -> Any:
    tensors = cast(tensors, dtypes)
    with state.without_autocast():
        return contract(template, tensors)


def _rearranged_first(template: Template, bound: Bound) -> Evaluator:
    """PyTorch's views split the axes and take the diagonals, and autograd undoes them."""
    equation, views = rearranged(bound)
    options = template.options._replace(sizes=DEFAULTS.sizes)
    plain, shape = template_of(equation, template.dtype, options), bound.shape

    def evaluate(tensors: Sequence[Any]) -> Any:
        return contract(plain, [view_of(x) for view_of, x in zip(views, tensors)]).reshape(shape)

    return evaluate


def _by_pytorch(template: Template, bound: Bound, tensors: Sequence[Any]) -> Evaluator:
    """`torch.einsum` in einfold's order."""
    network, options = bound.network, template.options
    if bound.is_rearranged and network.is_plain:
        return _rearranged_first(template, bound)
    is_usual = template.dtype is None and not options.conjugate
    if not (is_usual and is_numpys(network) and len(network.sizes) <= len(ascii_letters)):
        like = next(x for x in tensors if state.who_runs([x]) is Runs.PYTORCH)
        raise ArgumentError(
            f"a {type(like).__name__} on {like.device} has no memory that einfold can read, so the "
            "call must be one that torch.einsum takes. For batched derivatives of other calls use "
            "torch.func, not vectorize=True"
        )
    equation, (tree, _) = spell_for_numpy(network), bound.order()
    path = list(chain(*path_from_tree(tree))) if len(tree) > 1 else None
    # The wrappers of `vectorize=True` have no rule for einsum, but have one for each of its parts.
    einsum = torch.ops.aten.einsum.default.decompose
    return lambda given: einsum(equation, list(given), path=path).contiguous()
