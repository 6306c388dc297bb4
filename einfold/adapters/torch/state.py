"""What PyTorch is doing around a call, and what kinds of tensor the call has.

PyTorch has no public way to ask most of this, so its private ones are gathered here.
"""

import sys
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from einfold.errors import ArgumentError, TraceError

Size = Any
"""An `int` or a `torch.SymInt`."""
ORDINARY = frozenset((torch.Tensor, torch.nn.Parameter))
"""The classes of tensor that add no behaviour of their own."""

below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
without_modes = torch.utils._python_dispatch._disable_current_modes
is_jit_tracing = torch._C._is_tracing
has_dispatch_mode = torch._C._len_torch_dispatch_stack
are_transforms_active = torch._C._are_functorch_transforms_active
unwrap_if_dead = torch._C._functorch.unwrap_if_dead
gpu_matmul_precision = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")

_is_any_autocast_on = torch._C._is_any_autocast_enabled
_Key = torch._C.DispatchKey
_keys_of, _thread_keys = torch._C._dispatch_keys, torch._C._dispatch_tls_local_include_set


class Runs(Enum):
    """Who can compute with some tensors."""

    KERNELS = "einfold's kernels, on the tensors' memory"
    OPERATION = "the registered operation, because the tensors have no memory or PyTorch records"
    PYTORCH = "PyTorch's own operations, because the device or the class is unknown to einfold"


def signature(tensors: Sequence[Any]) -> Hashable:
    """All that decides how tensors are contracted, apart from gradients and autocast. It is None
    if an operand is not an ordinary tensor.

    The dispatch keys tell of lazy conjugation, of `torch.func`'s wrappers and of active modes."""
    if not tensors or not ORDINARY.issuperset(map(type, tensors)):
        return None
    try:
        forms = [(x.shape, x.stride(), x.dtype, x.device, _keys_of(x).raw_repr()) for x in tensors]
    except RuntimeError:  # It is nested or sparse.
        return None
    return _thread_keys().raw_repr(), tensors[0].is_cuda and gpu_matmul_precision(), *forms


def who_runs(tensors: Sequence[Any]) -> Runs:
    """It raises if nobody can."""
    if is_jit_tracing():
        raise TraceError(
            "torch.jit.trace cannot record einfold's work, and would take its result for a "
            "constant; use torch.export"
        )
    runs = Runs.KERNELS
    if has_dispatch_mode() or _thread_keys().has(_Key.PreDispatch):
        runs = Runs.OPERATION
    for tensor in tensors:
        require_dense(tensor)
        if isinstance(tensor, FakeTensor | FunctionalTensor) or tensor.is_meta:
            runs = Runs.OPERATION
        elif not (tensor.is_cpu or tensor.is_cuda) or _is_opaque(tensor):
            return Runs.PYTORCH
    return runs


def require_dense(tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentError("a tensor must be dense, not sparse or nested")


def is_recording() -> bool:
    """Whether a graph is being recorded from the operations that PyTorch sees."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(is_jit_tracing() or (proxies and proxies.get_proxy_mode()))


def has_memory(tensor: Any) -> bool:
    return bool(torch._C._has_storage(tensor) and not _keys_of(tensor).has(_Key.Python))


def _is_opaque(tensor: Any) -> bool:
    """Whether its class dispatches for itself, or it is a wrapper that no node can see through:
    those of `vectorize=True`, of `functionalize` and of a tangent that is known to be zero."""
    functorch = torch._C._functorch
    is_wrapper = functorch.is_legacy_batchedtensor(tensor) or functorch.is_functionaltensor(tensor)
    return bool(_keys_of(tensor).has(_Key.Python) or is_wrapper or tensor._is_zerotensor())


def has_dead_wrapper(tensors: Sequence[Any]) -> bool:
    """Whether a tensor is still wrapped for a transform of `torch.func` that has returned."""
    return any(unwrap_if_dead(tensor) is not tensor for tensor in tensors)


def autocast_dtype(tensor: Any) -> Any:
    """The dtype that autocast gives on the tensor's device, or None if it is off there."""
    if not _is_any_autocast_on() or not (tensor.is_cuda or tensor.is_cpu):
        return None
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast(tensor: Any, dtype: Any) -> Any:
    """The tensor in autocast's dtype. On a GPU autocast casts a weight only once in its region,
    and an einsum that does nothing is the way to get that copy."""
    if tensor.is_cuda and tensor.requires_grad and tensor.is_leaf:
        return torch._VF.einsum("...->...", (tensor,))
    return tensor.to(dtype)


def is_transformed() -> bool:
    """Whether forward mode or a transform of `torch.func` is active."""
    return bool(forward_ad._current_level >= 0 or are_transforms_active())


def wanted_of(operands: Sequence[Any]) -> tuple[int, ...]:
    """The positions of the operands whose gradients a backward pass would want."""
    if not torch.is_grad_enabled():
        return ()
    return tuple([at for at, x in enumerate(operands) if getattr(x, "requires_grad", False)])


def is_tracked(operands: Sequence[Any]) -> bool:
    """Whether autograd or `torch.func` has to see the call."""
    return is_transformed() or bool(wanted_of(operands))


def example(size: Size) -> int:
    """The size that a symbol had when tracing began. One that depends on data had none, and counts
    as 1, which fits any other."""
    return size if type(size) is int else 1 if size.node.hint is None else int(size.node.hint)


def is_one(size: Size) -> bool:
    """PyTorch makes no symbol for a size of 1."""
    return type(size) is int and size == 1
