"""What `FlopCounterMode` counts for the registered operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry, register_flop_formula

from einfold.adapters.torch import spelling
from einfold.adapters.torch.shapes import bind_tensors


def register() -> None:
    register_flop_formula(torch.ops.einfold.einsum, get_raw=True)(_of_einsum)
    register_flop_formula(torch.ops.einfold.einsum_backward, get_raw=True)(_of_backward)


def inform_active_counters() -> None:
    """A counter copies the formulas when it is made, which may be before einfold's first call."""
    for mode in _get_current_dispatch_mode_stack():
        if known := getattr(getattr(mode, "counter", None), "flop_registry", None):
            for operation in (torch.ops.einfold.einsum, torch.ops.einfold.einsum_backward):
                known.setdefault(operation, flop_registry[operation])


def _of_einsum(equation: str, operands: Sequence[Any], options: str = "", **_: Any) -> int:
    """As for PyTorch's own operations, only matrix products count, and a term counts twice."""
    bound = bind_tensors(spelling.read(equation, options), operands)
    steps = [step for step in bound.order()[1] if len(step.inputs) == 2 and step.summed]
    return 2 * sum(step.terms(bound.sizes) for step in steps)


def _of_backward(
    equation: str, operands: Sequence[Any], _: Any, wanted: list[int], options: str = "", **__: Any
) -> int:
    """An estimate: each step has a product of its own size for each input that varies."""
    return min(len(wanted), 2) * _of_einsum(equation, operands, options)
