"""From a sparse tensor to its stored values and back, under autograd.

Each is the other's derivative. PyTorch's own constructors make a compressed tensor's gradient
dense, refuse complex values, and lose second derivatives without a word.
"""

from typing import Any

import torch

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def values_of(tensor: Any) -> Any:
    """A COO tensor must be coalesced."""
    if tensor.layout in _LAYOUTS and tensor.sparse_dim() == tensor.ndim:
        return _ValuesAt.apply(tensor, tensor.detach())
    return tensor.values()


def with_values(like: Any, values: Any) -> Any:
    """A tensor with the indices of one that is coalesced or compressed, and these values."""
    return _WithValues.apply(values, like)


class _Conversion(torch.autograd.Function):  # type: ignore[misc]
    """It takes what it converts, and a tensor that has the indices."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, Any], output: Any) -> None:
        ctx.layout, ctx.like = inputs[0].layout, inputs[1]


class _WithValues(_Conversion):
    @staticmethod
    def forward(values: Any, like: Any) -> Any:
        return _build(like, values)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        return _ValuesAt.apply(gradient, ctx.like), None


class _ValuesAt(_Conversion):
    @staticmethod
    def forward(tensor: Any, like: Any) -> Any:
        return _elements(tensor, like)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        tensor = _WithValues.apply(gradient.contiguous(), ctx.like)
        if ctx.layout is tensor.layout:
            return tensor, None
        is_dense = ctx.layout is torch.strided
        return tensor.to_dense() if is_dense else tensor.to_sparse(layout=ctx.layout), None


def _build(like: Any, values: Any) -> Any:
    parts = *_indices_of(like), values, like.shape
    if like.layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, check_invariants=False, is_coalesced=True)
    return torch.sparse_compressed_tensor(*parts, layout=like.layout, check_invariants=False)


def _elements(tensor: Any, like: Any) -> Any:
    """Those of a tensor in any layout, at the entries of another."""
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.coalesce()
    if tensor.layout is like.layout and all(map(_are_equal, *map(_indices_of, (tensor, like)))):
        return tensor.values()
    if like.layout is torch.sparse_csc:
        return _elements(tensor.mT, like.mT)
    source = tensor if tensor.layout is torch.strided else tensor.to_sparse_coo().coalesce()
    return source.sparse_mask(like.to_sparse_coo()).coalesce().values()


def _indices_of(tensor: Any) -> tuple[Any, ...]:
    if tensor.layout is torch.sparse_coo:
        return (tensor._indices(),)
    if tensor.layout is torch.sparse_csr:
        return tensor.crow_indices(), tensor.col_indices()
    return tensor.ccol_indices(), tensor.row_indices()


def _are_equal(a: Any, b: Any) -> bool:
    """Comparing the elements would make a GPU's caller wait."""
    return bool(a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b)))
