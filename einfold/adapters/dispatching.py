"""Arrays that run NumPy's functions in their own way, such as units and autograd's boxes. Their
library computes the result, or raises its own error."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from einfold.adapters.library import Library
from einfold.adapters.templates import is_numpys, order_for, spell_for_numpy
from einfold.engine.operands import Kind, kind_of
from einfold.engine.template import Template
from einfold.errors import ArgumentError
from einfold.planner.order.paths import path_from_tree
from einfold.program.functions import Function


class Dispatching(Library):
    def __init__(self, operands: Sequence[Any]) -> None:
        first = next(x for x in operands if kind_of(x) is Kind.DISPATCHING)
        self._name = type(first).__name__
        if not hasattr(type(first), "__array_function__"):
            self.namespace = first.__array_namespace__()

    def contract(self, template: Template, operands: Sequence[Any]) -> Any:
        ordered, options = order_for(template, operands), template.options
        network = ordered.network
        if not is_numpys(network):
            raise self._no_rule("windows, semirings or a repeated label in the output")
        if options.memory_limit or options.max_size or options.is_watched:
            raise self._no_rule("memory_limit, max_size, executor or progress")
        if not hasattr(self.namespace, "einsum"):
            raise self._no_rule("einsum")
        keywords: dict[str, Any] = {} if options.order in ("K", "any") else {"order": options.order}
        dtypes = {operand.dtype for operand in network.operands}
        # Along a path NumPy sums before it promotes, which would wrap narrow integers.
        if template.dtype is not None:
            keywords.update(dtype=template.dtype, casting=options.casting)
        elif ordered.tree and all(each.kind in "fc" or each == network.dtype for each in dtypes):
            keywords.update(optimize=["einsum_path", *path_from_tree(ordered.tree)])
        return self.namespace.einsum(spell_for_numpy(network), *operands, **keywords)

    def apply(self, name: str, function: Function, operands: Sequence[Any]) -> Any:
        raise self._no_rule(name)

    def own(self, array: Any) -> Any:
        return copy(array)

    def reshape(self, array: Any, shape: tuple[int, ...], order: str = "K") -> Any:
        reshaped = super().reshape(array, shape)
        return np.copy(reshaped, order="F", subok=True) if order == "F" else reshaped

    def stop_gradient(self, array: Any) -> Any:
        raise self._no_rule("stop_gradient")

    def broadcast(self, array: Any, shape: tuple[int, ...]) -> Any:
        if isinstance(array, np.ndarray):  # By default NumPy would drop the subclass.
            return np.broadcast_to(array, shape, subok=True)
        return super().broadcast(array, shape)

    def _no_rule(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"the library of {self._name} has no rule for {what}; pass the bare numbers instead"
        )
