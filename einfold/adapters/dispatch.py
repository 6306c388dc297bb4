"""Operands that are not arrays, such as traced values, and who contracts them."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from einfold.adapters.arrays import as_arrays, is_tensor
from einfold.engine.compiled import Compiled
from einfold.engine.template import Template
from einfold.options import DEFAULTS

_PLAIN = {np.ndarray}
_STAND_INS = {
    ("einfold.program.tracer", "Tracer"): "einfold.program.contracting",
    ("torch", "Tensor"): "einfold.adapters.torch.calls",
}
"""By the module and name of a class, the module whose `einsum` takes a call with such an operand:
`einsum(parsed_equation, operands, out, dtype, options)`. The first that applies wins."""


def contract(template: Template, operands: tuple[Any, ...], out: Any) -> Any:
    """The result of operands of any kind."""
    if out is None and set(map(type, operands)) == _PLAIN:
        return template.contract(operands)
    operands = unlisted(operands)
    every = operands if out is None else (*operands, out)
    if isinstance(template, Compiled):
        if any(map(is_tensor, every)):
            return import_module("einfold.adapters.torch.calls").call(template, operands, out)
    elif stand_in := stand_in_for(every):
        options = template.options._asdict()
        given = {
            name: options[name] for name in options if options[name] != getattr(DEFAULTS, name)
        }
        given = {"order": "K", "casting": "safe", **given}
        return stand_in(template.equation, operands, out, template.dtype, given)
    return template.contract(as_arrays(operands), out)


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
