"""The callable that `compile` returns."""

from itertools import count
from typing import TYPE_CHECKING, Any

from einfold.adapters.compiling import from_state, state_of
from einfold.adapters.dispatch import contract, contract_scaled
from einfold.adapters.registry import functions
from einfold.adapters.traceable import is_traced, record
from einfold.engine.compiled import Compiled
from einfold.engine.factors import read_factors
from einfold.errors import ArgumentError
from einfold.planner.plan import Plan

if TYPE_CHECKING:
    from einfold.adapters.sparse.compiled import SparseCompiled

_numbers = count()


class Contraction:
    """An equation planned for fixed shapes and dtypes. Call it with operands of any strides."""

    __module__ = "einfold"  # A pickle then refers to the public name.

    def __init__(self, compiled: "Compiled | SparseCompiled") -> None:
        self._compiled, self._name = compiled, f"contraction {next(_numbers)}"
        functions[self._name] = self

    def __call__(self, *operands: Any, out: Any = None, **scaling: Any) -> Any:
        """Contract the operands, leaving out those that were given as constants. With `alpha=1` and
        `beta=0` it gives `alpha * product + beta * out`."""
        if is_traced():
            return record(self._name, *operands, out=out, **scaling)
        if scaling:  # As parameters, the two would slow every call.
            factors = read_factors(out, scaling.pop("alpha", 1), scaling.pop("beta", 0))
            for name in scaling:
                raise ArgumentError(f"a Contraction takes out, alpha and beta, but not {name!r}")
            if factors:
                return contract_scaled(self._compiled, operands, out, factors)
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

    def __getstate__(self) -> dict[str, Any]:
        return state_of(self._compiled)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Contraction.__init__(self, from_state(state))
        self._compiled.prepare()
