"""A traced function as a node of autograd's graph, with derivatives of every order. It serves
programs, and the derivatives of einsums that are more than sums of products.

Only the operands are saved, so a backward pass recomputes what else it needs.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from einfold.adapters.torch.memory import on_memory
from einfold.adapters.torch.state import are_transforms_active, is_tracked
from einfold.options import NO_OPTIONS, ByLabel
from einfold.program.functions import Function


@dataclass(slots=True)
class Operation:
    """A function that autograd can see. Its operands are tensors, and NumPy or CuPy arrays."""

    function: Function
    direct: Callable[[Sequence[Any]], tuple[Any, ...]] | None = None
    """A quicker way from the operands to the results, as tensors that autograd does not see."""
    constants: Collection[int] = ()
    """The positions of the arrays that never change."""
    movable: Collection[int] = ()
    """The positions of the host arrays that follow the tensors to their device."""
    options: ByLabel = NO_OPTIONS

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if not is_tracked(operands):
            return self.untracked(operands)
        node = _Node if are_transforms_active() else _QuickNode
        return node.apply(self, *operands)  # type: ignore[no-any-return]

    def untracked(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        return self.direct(operands) if self.direct else on_memory(self._run, operands)

    def derived(self, function: Function) -> "Operation":
        """The operation of a derivative, whose first operands are this one's."""
        return Operation(function, None, self.constants, self.movable, self.options)

    def _run(self, arrays: Sequence[Any]) -> list[Any]:
        return self.function.compiled_for(arrays).run(arrays, self.movable, self.options)


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(operation: Operation, *operands: Any) -> tuple[Any, ...]:
        return operation.untracked(operands)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        context.operation, *operands = inputs
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        # PyTorch notices if a saved tensor changes. Nothing would notice that of an array.
        context.arrays = [
            None if tensor is not None else x if at in context.operation.constants else x.copy()
            for at, (x, tensor) in enumerate(zip(operands, tensors))
        ]
        context.inexact = list(map(_is_inexact, results))
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        needs = context.needs_input_grad[1:]
        wanted = tuple(at for at, is_needed in enumerate(needs) if is_needed)
        pull = context.operation.derived(context.operation.function.pulled_back(len(needs), wanted))
        gradients = iter(pull(*_saved(context), *cotangents))
        return None, *(next(gradients) if is_needed else None for is_needed in needs)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        moving = tuple(at for at, x in enumerate(tangents) if x is not None and _is_inexact(x))
        function = context.operation.function.pushed_forward(len(tangents), moving)
        push = context.operation.derived(function)
        found = iter(push(*_saved(context), *(tangents[at] for at in moving)))
        return tuple(next(found) if is_inexact else None for is_inexact in context.inexact)

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], operation: Operation, *operands: Any) -> Any:
        flat = tuple(axis if isinstance(axis, int) else None for axis in axes[1:])
        results = operation.derived(operation.function.batched(flat))(*operands)
        return results, (0,) * len(results)


class _QuickNode(torch.autograd.Function):  # type: ignore[misc]
    """The older form, which `torch.func` refuses. PyTorch inspects `_Node`'s on every call."""

    backward, jvp = staticmethod(_Node.backward), staticmethod(_Node.jvp)

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        results = _Node.forward(*inputs)
        _Node.setup_context(context, inputs, results)
        return results


def _saved(context: Any) -> list[Any]:
    return [x if x is not None else y for x, y in zip(context.saved_tensors, context.arrays)]


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)
