"""A function of arrays as an operation of PyTorch, with derivatives of every order.

Each derivative is again a function of arrays, which einfold's own transforms derive, and which is
applied in the same way. Only the operands are saved; a backward pass recomputes what else it needs.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from einfold.adapters.arrays import as_arrays
from einfold.adapters.torch.memory import as_torch_would, to_tensor, unwrapped
from einfold.api.transforms import jvp, vjp, vmap
from einfold.planner.form import Form
from einfold.program.compiled import CompiledGraph
from einfold.program.pytree import row
from einfold.program.recording import record
from einfold.program.tracer import form_of

Function = Callable[..., Sequence[Any]]
"""From arrays to arrays."""

_KEPT = 64  # For each operation: its derivatives, and the shapes that it is compiled for.


class Operation:
    def __init__(self, traceable: Function, direct: Function | None = None) -> None:
        """`direct` does the same as `traceable` for arrays, without a trace."""
        self._direct = direct or partial(_run, lru_cache(_KEPT)(partial(_routine, traceable)))
        self.derived = lru_cache(_KEPT)(
            lambda rule, *how: Operation(partial(rule, traceable, *how))
        )

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if not is_tracked(operands):
            return self.untracked(operands)
        node = _Node if torch._C._are_functorch_transforms_active() else _QuickNode
        return node.apply(self, *operands)  # type: ignore[no-any-return]

    def untracked(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        with as_torch_would(operands):
            return tuple(map(to_tensor, self._direct(*unwrapped(operands))))


def is_tracked(operands: Sequence[Any]) -> bool:
    """Whether autograd or `torch.func` has to see the call, which takes several times as long."""
    return bool(
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or (torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in operands))
    )


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(operation: Operation, *operands: Any) -> tuple[Any, ...]:
        return operation.untracked(operands)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], _: Any) -> None:
        context.operation, *operands = inputs
        tensors = [x if isinstance(x, torch.Tensor) else None for x in operands]
        # PyTorch notices if a saved tensor changes. Nothing would notice that of an array.
        context.others = [deepcopy(x) if t is None else None for x, t in zip(operands, tensors)]
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        needs = context.needs_input_grad[1:]
        wanted = tuple(at for at, is_needed in enumerate(needs) if is_needed)
        pull = context.operation.derived(_pulled_back, len(needs), wanted)
        gradients = iter(pull(*_saved(context), *cotangents))
        return None, *(next(gradients) if is_needed else None for is_needed in needs)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        moving = tuple(at for at, tangent in enumerate(tangents) if tangent is not None)
        push = context.operation.derived(_pushed_forward, len(tangents), moving)
        return tuple(push(*_saved(context), *(tangents[at] for at in moving)))

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], operation: Operation, *operands: Any) -> Any:
        flat = tuple(axis if isinstance(axis, int) else None for axis in axes[1:])
        results = operation.derived(_batched, flat)(*operands)
        return results, (0,) * len(results)


class _QuickNode(torch.autograd.Function):  # type: ignore[misc]
    """The older form, which `torch.func` refuses. PyTorch inspects `_Node`'s on every call."""

    backward, jvp = staticmethod(_Node.backward), staticmethod(_Node.jvp)

    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        _Node.setup_context(context, inputs, None)
        return _Node.forward(*inputs)


def _saved(context: Any) -> list[Any]:
    return [x if x is not None else y for x, y in zip(context.saved_tensors, context.others)]


def _pulled_back(fn: Function, count: int, wanted: tuple[int, ...], *arrays: Any) -> Any:
    """`arrays` are `count` operands, and then a cotangent for each result."""
    return vjp(*_varying(fn, arrays[:count], wanted), arrays[count:])[1]


def _pushed_forward(fn: Function, count: int, moving: tuple[int, ...], *arrays: Any) -> Any:
    return jvp(*_varying(fn, arrays[:count], moving), arrays[count:])[1]


def _batched(fn: Function, axes: tuple[int | None, ...], *arrays: Any) -> Any:
    return vmap(fn, axes)(*arrays)


def _varying(
    fn: Function, operands: Sequence[Any], positions: tuple[int, ...]
) -> tuple[Function, tuple[Any, ...]]:
    """`fn` of only the operands at some positions, and those operands."""

    def of_some(*some: Any) -> tuple[Any, ...]:
        return tuple(fn(*map(dict(zip(positions, some)).get, range(len(operands)), operands)))

    return of_some, tuple(operands[at] for at in positions)


def _run(routine_for: Callable[[tuple[Form, ...]], CompiledGraph], *operands: Any) -> list[Any]:
    arrays = as_arrays(operands)
    return routine_for(tuple(map(form_of, arrays)))(arrays)


def _routine(fn: Function, forms: tuple[Form, ...]) -> CompiledGraph:
    stored = record(fn, row(len(forms)), forms)
    return CompiledGraph(stored.graph, stored.constants)
