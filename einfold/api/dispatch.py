"""Operands that are not arrays, such as traced values, and who contracts them."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

from einfold.api.placement import as_arrays, is_tensor

_STAND_INS = {
    ("einfold.program.tracer", "Tracer"): "einfold.program.contracting",
    ("torch", "Tensor"): "einfold.api.pytorch.calls",
}
"""By the module and name of a class, the module whose `einsum` takes a call with such an operand:
`einsum(parsed_equation, operands, out, dtype, options)`. The first that applies wins."""


def stand_in_for(operands: Sequence[Any]) -> Callable[..., Any] | None:
    """What takes the call, if anything does."""
    return _stand_in_for(frozenset(map(type, operands)))


@lru_cache(maxsize=64)
def _stand_in_for(kinds: frozenset[type]) -> Callable[..., Any] | None:
    """A class that was never imported has no instances, so the answer cannot change later."""
    for (module, name), owner in _STAND_INS.items():
        kind = getattr(sys.modules.get(module), name, None)
        if kind and any(issubclass(each, kind) for each in kinds):
            return import_module(owner).einsum  # type: ignore[no-any-return]
    return None


def unlisted(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """As `torch.einsum` does, a call may give all its tensors in one list."""
    is_list = len(operands) == 1 and type(operands[0]) in (list, tuple) and operands[0]
    return tuple(operands[0]) if is_list and all(map(is_tensor, operands[0])) else operands


def with_shapes(operands: Sequence[Any]) -> list[Any]:
    """`as_arrays`, which leaves alone the operands that a stand-in takes."""
    kept = {at: each for at, each in enumerate(operands) if stand_in_for([each])}
    arrays = as_arrays([0 if at in kept else each for at, each in enumerate(operands)])
    return [kept.get(at, array) for at, array in enumerate(arrays)]
