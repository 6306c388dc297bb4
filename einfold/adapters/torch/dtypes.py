"""PyTorch's rules for the dtype and the precision of an einsum, where they are not NumPy's."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from einfold.adapters.torch.state import example, gpu_matmul_precision
from einfold.cache import MIB, cached
from einfold.engine.arguments import template_of
from einfold.engine.factors import Factors, dtype_for, is_widened, widest_type
from einfold.engine.template import Template
from einfold.errors import DTypeError
from einfold.options import Options
from einfold.planner.bind import Network, Shape, bind
from einfold.planner.dtypes import DType, is_half, promote, read_dtype, working_dtype
from einfold.planner.order.goal import Goal
from einfold.planner.order.search import choose_order
from einfold.planner.pairing import pair_up
from einfold.planner.parse import Equation
from einfold.program.primitive import FORM_BYTES

_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
_DTYPES = {getattr(torch, name) for name in _NAMES.split()}
_WIDE, _SINGLE = np.dtype(np.int64), np.dtype(np.float32)
AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)
"""The dtypes that autocast casts."""


@cache
def numpy_dtype(dtype: Any) -> DType:
    if dtype not in _DTYPES:
        raise DTypeError(f"einfold cannot multiply and add {dtype}")
    return read_dtype(dtype)


@cache
def torch_dtype(dtype: DType) -> Any:
    if dtype.name not in _NAMES.split():
        raise DTypeError(f"a call on tensors cannot have dtype {dtype}, which PyTorch lacks")
    return getattr(torch, dtype.name)


def dtype_of_number(number: complex, tensors: Sequence[Any]) -> Any:
    """A Python number takes the tensors' dtype, unless it is of a higher kind."""
    dtype = torch_dtype(_common_dtype({numpy_dtype(x.dtype) for x in tensors}))
    return torch.result_type(torch.empty(1, dtype=dtype, device="meta"), number)


def gpu_precision(dtype: DType) -> str:
    """What `precision="auto"` means for a result of this dtype on a GPU."""
    if is_half(dtype):
        return "half"
    return "tf32" if gpu_matmul_precision() == "tf32" else "highest"


def autocast_dtypes(template: Template, tensors: Sequence[Any], low: Any) -> list[Any]:
    """The dtypes that give the result the one of `torch.einsum`, under autocast to `low`."""
    dtypes = [x.dtype for x in tensors]
    if template.dtype is not None or template.options.semiring != "sum-product":
        return dtypes
    if tensors[0].is_cpu:
        shapes = [tuple(map(example, x.shape)) for x in tensors]
        network = bind(template.equation, shapes, [_SINGLE] * len(shapes), None, template.options)
        if network.is_plain and not _ends_in(low, network, dtypes):
            return dtypes
    return [low if dtype in AUTOCAST else dtype for dtype in dtypes]


def _ends_in(low: Any, network: Network, dtypes: Sequence[Any]) -> bool:
    """On the CPU autocast reaches only the matrix products inside `torch.einsum`. A step that sums
    nothing is promoted as usual, so the result's dtype depends on PyTorch's order."""
    library = torch.backends.opt_einsum
    tree = choose_order(network, library.enabled and library.strategy, Goal()).tree
    is_low = [dtype is low for dtype in dtypes]
    for step in pair_up(network, tree):
        is_matmul = len(step.inputs) == 2 and bool(step.summed)
        is_low.append(is_matmul or all(is_low[number] for number in step.inputs))
    return is_low[-1]


def promoted(template: Template, operands: Sequence[Any], factors: Factors | None) -> Template:
    """The template with the dtype that `torch.einsum` would give. If that is NumPy's, it is the
    same template."""
    if template.dtype is not None:
        return template
    dtypes = {x.dtype if isinstance(x.dtype, np.dtype) else numpy_dtype(x.dtype) for x in operands}
    if all(np.can_cast(dtype, _WIDE) for dtype in dtypes):
        shapes = tuple([tuple(map(example, x.shape)) for x in operands])
        is_inexact = factors and is_widened(_WIDE, widest_type(factors))
        if is_inexact or not _sums_one_operand(template.equation, shapes, template.options.sizes):
            return template
        return template_of(template.equation, _WIDE, template.options._replace(casting="safe"))
    if (dtype := mixed_dtype(dtypes)) is None:
        return template
    if factors:
        dtype = dtype_for(factors, dtype, False, template.options)
    return template_of(template.equation, dtype, template.options._replace(casting="unsafe"))


def mixed_dtype(dtypes: Collection[DType]) -> DType | None:
    """PyTorch's common dtype, or None if NumPy has the same one."""
    dtype = _common_dtype(dtypes)
    with suppress(DTypeError):  # In ml_dtypes 0.5, bfloat16 has none with float16 or int64.
        if dtype == promote(list(dtypes)):
            return None
    return dtype


def _common_dtype(dtypes: Collection[DType]) -> DType:
    """In PyTorch an integer of any width yields to a float, where NumPy would widen the float."""
    inexact = {dtype for dtype in dtypes if dtype.kind not in "biu"}
    return promote(list(map(working_dtype, inexact) if len(inexact) > 1 else inexact or dtypes))


@cached(4 * MIB, lambda _, equation, *__: equation.nbytes + FORM_BYTES * len(equation.terms))
def _sums_one_operand(equation: Equation, shapes: tuple[Shape, ...], sizes: Any) -> bool:
    """PyTorch takes such a sum of integers or bools in int64."""
    network = bind(equation, shapes, [_WIDE] * len(shapes), None, Options(sizes=sizes))
    if not network.is_plain:
        return False
    if len(shapes) == 1:  # Only here does PyTorch count a sum over a label of size 1.
        return len(set(network.output)) < len(network.sizes)
    holders = Counter(label for operand in network.operands for label in operand.labels)
    return any(count == 1 and label not in network.output for label, count in holders.items())
