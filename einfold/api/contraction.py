"""The callable that `compile` returns."""

from typing import Any, NoReturn

from einfold.adapters.dispatch import contract
from einfold.engine.compiled import Compiled
from einfold.errors import ArgumentError
from einfold.planner.plan import Plan


class Contraction:
    """An equation planned for fixed shapes and dtypes. Call it with operands of any strides."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled

    def __call__(self, *operands: Any, out: Any = None) -> Any:
        """Contract the operands, leaving out those that were given as constants."""
        for fast_path in self._compiled.fast_paths:
            result = fast_path(operands, out)
            if result is not None:
                return result
        return contract(self._compiled, operands, out)

    @property
    def plan(self) -> Plan:
        """The plan for operands laid out like those it was compiled for."""
        return self._compiled.plan

    def __repr__(self) -> str:
        return f"<einfold.Contraction {self._compiled.equation}>"

    def __deepcopy__(self, memo: object = None) -> "Contraction":
        return self  # Nothing that a caller can see ever changes.

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a Contraction holds machine code and cannot be pickled; "
            "send its plan, and compile again with optimize=plan"
        )
