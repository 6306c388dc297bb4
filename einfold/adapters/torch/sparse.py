"""A call with a sparse operand, of which one at least is a tensor."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from einfold.adapters.sparse.calls import (
    as_einsum,
    as_function,
    bare,
    contract_arrays,
    in_library,
    read_operands,
)
from einfold.adapters.sparse.fast_paths import offer_fast_path
from einfold.adapters.torch.autograd import Operation
from einfold.adapters.torch.dtypes import promoted
from einfold.adapters.torch.layouts import write_tracked
from einfold.adapters.torch.memory import as_torch_would, to_tensor, unwrapped
from einfold.adapters.torch.operands import as_tensors
from einfold.adapters.torch.state import ORDINARY, is_tracked, signature
from einfold.engine.factors import Factors
from einfold.engine.operands import is_sparse
from einfold.engine.sparse.arrays import TORCH, SparseArray
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.executor.devices import is_cupy
from einfold.planner.bind import Shape
from einfold.planner.semiring import SEMIRINGS


class _Tensors:
    """Those on a GPU, as a fast path takes them."""

    def __init__(self, device: int) -> None:
        self._device = device

    def parts(self, operands: Sequence[Any]) -> tuple[Hashable, list[Any]]:
        if not ORDINARY.issuperset(map(type, operands)) or is_tracked(operands):
            return None, []
        kinds, parts = list[Any](), list[Any]()
        for x in operands:
            if (layout := x.layout) is torch.strided:
                parts.append(x)
            elif layout is torch.sparse_csr:
                parts += x.values(), x.crow_indices(), x.col_indices()
            elif layout is torch.sparse_csc:
                parts += x.values(), x.row_indices(), x.ccol_indices()
            else:
                return None, []
            kinds += layout, x.shape
        return (*kinds, signature(parts), torch._C._cuda_getDevice()), parts

    def address(self, array: Any) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def empty(self, shape: Shape, like: Any) -> Any:
        return like.new_empty(shape)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._device)  # type: ignore[no-any-return]


def contract(template: Template, operands: Sequence[Any], out: Any, factors: Factors | None) -> Any:
    # Dynamo leaves a function that has a sparse tensor to Python, but still reads its callees.
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(contract)(template, operands, out, factors)
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if tensors:  # A Python number does not widen a tensor.
        numbers = (bool, int, float, complex)
        operands = [as_tensors([x, *tensors])[0] if type(x) in numbers else x for x in operands]
    given = template
    template, operands = as_einsum(template, operands)
    if all(isinstance(x, torch.Tensor) for x in operands):
        template = promoted(template, operands, factors)
    if is_tracked((*operands, out)):
        if out is not None:
            raise ArgumentError(
                "out= cannot be differentiated; leave it out, or use torch.no_grad()"
            )
        return _tracked(template, operands, factors)
    semiring = SEMIRINGS[template.options.semiring]
    with as_torch_would((*operands, out)):
        target = out if is_sparse(out) else unwrapped([out])[0]
        arrays = read_operands(operands, semiring)
        result = contract_arrays(template, arrays, target, factors)
        if isinstance(result, SparseArray):
            return in_library(result, semiring)
        if isinstance(out, torch.Tensor):
            torch.autograd.graph.increment_version(out)
        if template is given and out is None and not factors and is_cupy(result):
            offer_fast_path(template, operands, bare(arrays), _Tensors(result.device.id))
        return to_tensor(result) if out is None else out


def _tracked(template: Template, operands: Sequence[Any], factors: Factors | None) -> Any:
    with as_torch_would(operands):
        function, inputs, pattern = as_function(template, operands, factors)
    (result,) = Operation(function)(*inputs)
    if pattern is None:
        return result
    if pattern.library != TORCH:
        raise ArgumentError(
            f"the result would be a sparse array of {pattern.library}, which holds no gradient; "
            "give the first sparse operand as a tensor"
        )
    with as_torch_would(operands):
        return write_tracked(pattern, result)
