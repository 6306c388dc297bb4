"""The operations `einfold::einsum` and `einfold::einsum_backward`, which PyTorch's tracers record.

An ordinary call goes past them, since the dispatcher would take as long as a small contraction.
Each has a second overload, `uncaptured`, for calls that may wait for the GPU or keep memory there.
Inductor leaves those out of its CUDA graphs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from einfold.adapters.torch import flops, routes, spelling, state
from einfold.adapters.torch.dtypes import autocast_dtypes, torch_dtype
from einfold.adapters.torch.errors import raise_if_out_of_memory
from einfold.adapters.torch.evaluation import evaluate
from einfold.adapters.torch.nodes import Call, gradients
from einfold.adapters.torch.shapes import bind_tensors

_SCHEMAS = {
    "einsum": '(str equation, Tensor[] operands, str options="") -> Tensor',
    "einsum_backward": (
        "(str equation, Tensor[] operands, Tensor cotangent, int[] wanted, "
        'str options="") -> Tensor[]'
    ),
}


def _einsum(equation: str, operands: Sequence[Any], options: str = "") -> Any:
    try:
        return evaluate(spelling.read(equation, options), operands)
    except (MemoryError, RuntimeError) as error:
        raise_if_out_of_memory(error, operands)
        raise


def _fake_einsum(equation: str, operands: Sequence[Any], options: str = "") -> Any:
    bound = bind_tensors(spelling.read(equation, options), operands)
    shape, dtype = bound.shape, torch_dtype(bound.network.dtype)
    if bound.options.order != "F":
        return operands[0].new_empty(shape, dtype=dtype)
    axes = range(len(shape))[::-1]
    return torch.empty_permuted(shape, list(axes), dtype=dtype, device=operands[0].device)


def _tracked_einsum(
    overload: Any, equation: str, operands: Sequence[Any], options: str = ""
) -> Any:
    if state.is_tracked(operands):
        template = spelling.read(equation, options)
        return routes.node_for(template, operands, state.wanted_of(operands))(operands)
    with state.below_autograd():
        return overload(equation, operands, options)


def _autocast_einsum(
    overload: Any, equation: str, operands: Sequence[Any], options: str = ""
) -> Any:
    """It follows the region's dtype, which `torch.library.register_autocast` cannot."""
    template = spelling.read(equation, options)
    dtypes = autocast_dtypes(template, operands, state.autocast_dtype(operands[0]))
    with state.without_autocast():
        return overload(equation, [x.to(dtype) for x, dtype in zip(operands, dtypes)], options)


def _transformed_einsum(equation: str, operands: Sequence[Any], options: str = "") -> Any:
    """The rule for `vmap` and all else in `torch.func`. A rule that is registered in the usual way
    runs inside the transform, where no node of autograd can be made."""
    return routes.contract(spelling.read(equation, options), operands)


def _backward(
    equation: str, operands: Sequence[Any], cotangent: Any, wanted: list[int], options: str = ""
) -> list[Any]:
    """It orders the steps for the true sizes, and computes the intermediates again."""
    call = Call(spelling.read(equation, options), routes.contract, tuple(wanted))
    with torch.no_grad():
        found = gradients(call, operands, cotangent)
        if len(operands) == 1:  # Its gradient may be a view of the cotangent.
            return [found[0].clone(memory_format=torch.contiguous_format)]
        return [gradient.contiguous() for gradient in found]


def _fake_backward(
    _: str, operands: Sequence[Any], __: Any, wanted: list[int], options: str = ""
) -> list[Any]:
    return [operands[at].new_empty(operands[at].shape) for at in wanted]


def _register(library: Any, overload: str, tags: tuple[Any, ...]) -> None:
    suffix = "" if overload == "default" else f".{overload}"
    for name, kernel, fake in (
        ("einsum", _einsum, _fake_einsum),
        ("einsum_backward", _backward, _fake_backward),
    ):
        library.define(name + suffix + _SCHEMAS[name], tags=(torch.Tag.pt2_compliant_tag, *tags))
        library.impl(name + suffix, kernel, "CPU")
        library.impl(name + suffix, kernel, "CUDA")
        torch.library.register_fake(f"einfold::{name}{suffix}", fake, lib=library)
    einsum = getattr(torch.ops.einfold.einsum, overload)
    library.impl(einsum, partial(_tracked_einsum, einsum), "Autograd")
    library.impl(einsum, partial(_autocast_einsum, einsum), "AutocastCPU")
    library.impl(einsum, partial(_autocast_einsum, einsum), "AutocastCUDA")
    library.impl(einsum, _transformed_einsum, "FuncTorchDynamicLayerFrontMode")


_library = torch.library.Library("einfold", "DEF")
_register(_library, "default", ())
_register(_library, "uncaptured", (torch.Tag.cudagraph_unsafe,))
flops.register()
