"""`scaled_einsum` for any library's arrays. Its exponent depends on their values, so it computes
with their elements at once, and can be neither traced nor differentiated."""

import sys
from typing import Any

import numpy as np

from einfold.adapters.arrays import as_arrays, on_disk
from einfold.adapters.dispatch import unlisted
from einfold.engine.operands import Kind, kind_of, leading_kind
from einfold.engine.rescaled import rescaled
from einfold.engine.template import Template
from einfold.errors import ArgumentError, TraceError
from einfold.lazy import loading


def contract_rescaled(template: Template, operands: tuple[Any, ...]) -> tuple[Any, int]:
    """The mantissa, as an array of the operands' library, and the exponent."""
    template = rescaled(template)
    for fast_path in template.fast_paths:
        if found := fast_path(operands, None):
            return found  # type: ignore[no-any-return]
    operands = unlisted(operands)
    kind, contract = leading_kind(operands), template.contract
    if kind is Kind.TRACED:
        raise TraceError("scaled_einsum cannot be traced, since its exponent is a Python integer")
    if kind is Kind.TORCH:
        return _of_tensors(contract, operands)
    mantissa, exponent = contract(as_arrays(on_disk(operands)))
    if kind is Kind.JAX:
        mantissa = sys.modules["jax"].numpy.asarray(mantissa)
    elif kind is Kind.DASK:
        mantissa = sys.modules["dask.array"].from_array(np.asarray(mantissa))
    return mantissa, exponent


def _of_tensors(contract: Any, operands: tuple[Any, ...]) -> tuple[Any, int]:
    with loading():
        import torch

        from einfold.adapters.torch.memory import as_torch_would, to_tensor, unwrapped

    for at, operand in enumerate(operands):
        if kind_of(operand) is Kind.TORCH and operand.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"operand {at} requires a gradient, which scaled_einsum cannot give; detach() it"
            )
    with as_torch_would(operands):
        mantissa, exponent = contract(as_arrays(unwrapped(operands)))
        return to_tensor(mantissa), exponent
