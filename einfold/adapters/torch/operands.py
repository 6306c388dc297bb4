"""The operands that stand beside tensors in a call: Python's numbers, arrays and lists."""

from collections.abc import Sequence
from typing import Any

import torch

from einfold.adapters.torch.dtypes import dtype_of_number, torch_dtype
from einfold.adapters.torch.memory import as_torch_would, to_tensor
from einfold.adapters.torch.state import is_tracked
from einfold.engine.compiled import Compiled
from einfold.engine.operands import as_plain
from einfold.engine.template import Template
from einfold.errors import DTypeError
from einfold.options import shown

_NUMBERS = (bool, int, float, complex, torch.SymInt, torch.SymFloat)


def tensors_and_arrays(operands: Sequence[Any]) -> list[Any]:
    return [
        x if isinstance(x, torch.Tensor) else as_plain(x, f"operand {at}")
        for at, x in enumerate(operands)
    ]


def as_tensors(operands: Sequence[Any], template: Template | None = None) -> list[Any]:
    """Operands of which one at least is a tensor, all as tensors. A number takes the dtype that a
    compiled template expects, or else the one that PyTorch would promote it to."""
    every = list(operands)
    for at, operand in enumerate(operands):
        if not isinstance(operand, torch.Tensor) and type(operand) not in _NUMBERS:
            with as_torch_would(operands):
                every[at] = to_tensor(as_plain(operand, f"operand {at}"))
            if is_tracked(operands):  # Autograd would not notice if the array changed.
                every[at] = every[at].clone()
    tensors = [x for x in every if isinstance(x, torch.Tensor)]
    forms = template.first.forms if isinstance(template, Compiled) else ()
    for at, number in enumerate(every):
        if not isinstance(number, torch.Tensor):
            dtype = dtype_of_number(number, tensors)
            if at < len(forms) and torch.can_cast(dtype, torch_dtype(forms[at].dtype)):
                dtype = torch_dtype(forms[at].dtype)
            every[at] = _scalar(number, dtype, tensors, f"operand {at}")
    return every


def _scalar(number: Any, dtype: Any, tensors: Sequence[Any], owner: str) -> Any:
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    try:
        return torch.full((), number, dtype=dtype, device=device)
    except (OverflowError, RuntimeError) as error:
        if "overflow" not in repr(error).lower():
            raise
        raise DTypeError(f"{owner} is {shown(number)}, which {dtype} cannot hold") from None
