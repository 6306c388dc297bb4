"""The primitives that contract."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np

from einfold.errors import DTypeError, OptionError, TraceError
from einfold.executor.backend import Array
from einfold.planner.dtypes import is_narrow_float, working_dtype
from einfold.planner.form import Form
from einfold.program.einsums import tree_of
from einfold.program.primitive import ZERO, Machine, Tangent
from einfold.program.primitives.contracting import LIMITS, Contracting, replaced
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.selection import (
    SELECTING,
    apart_from_infinity,
    is_plain,
    made_plain,
    selected_tangent,
)
from einfold.program.primitives.shapes import broadcast_to, reshape, transpose
from einfold.program.promotion import astype
from einfold.program.subscripts import Term, has_window, labels_of
from einfold.program.tracer import Tracer
from einfold.program.trees import along_tree, has_gaps, reads_padding

_MOST_SOLVED_SOON = 8  # Operands. The search is exact up to here, with windows too.


class Einsum(Contracting):
    @property
    def may_be_view(self) -> bool:
        (first, *others), output, sizes = self.subscripts
        return not others and all(sizes[n] == 1 for n in {*labels_of(first)} - {*labels_of(output)})

    @property
    def has_best_order(self) -> bool:
        """Whether its order is left to the planner, which can soon find the best there is."""
        search = self.options.get("optimize", "auto"), self.options.get("minimize", "time")
        is_small = len(self.subscripts.terms) <= _MOST_SOLVED_SOON
        return is_small and self.path is None and search == ("auto", "time")

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return self._contraction(machine, operands)

    def decompose(self, operands: Sequence[Form], varies: Sequence[bool]) -> Any:
        """An einsum is cut into the pairs of its tree. Each has two transposes of its own cost."""
        if len(operands) > 2 and not self.is_limited and not self._has_one_transpose(varies):
            tree = tree_of(self.call, operands)
            if not has_gaps(self, tree):
                return along_tree(self, tree, varies)
            if self.semiring in SELECTING:
                return partial(apart_from_infinity, self, along_tree(self, tree, varies))
        if self.semiring != "sum-product" and is_narrow_float(dtype := operands[0].dtype):
            wide = partial(astype, dtype=working_dtype(dtype))
            return lambda *given: astype(self(*map(wide, given)), dtype)
        if self.semiring not in SELECTING:
            return None
        if self.is_limited:
            raise TraceError(
                f"the derivative of a {self.semiring} einsum keeps every step's result, "
                f"so it takes neither of {' and '.join(LIMITS)}"
            )
        if is_plain(self.subscripts):
            return None
        if len(operands) > 1 and reads_padding(self.subscripts):
            return partial(apart_from_infinity, self, partial(made_plain, self))
        return partial(made_plain, self)

    def _has_one_transpose(self, varies: Sequence[bool]) -> bool:
        """Whether the derivative is one einsum. That costs no more than this one, and if it is kept
        whole it can be planned with a batch."""
        return self.semiring == "sum-product" and sum(varies) == 1 and self.has_best_order

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        terms, output, _ = self.subscripts
        varying = [(at, tangent) for at, tangent in enumerate(tangents) if tangent is not ZERO]
        if self.semiring == "sum-product":
            return sum((self(*replaced(operands, *each)) for each in varying), ZERO)
        if self.semiring in SELECTING:
            return selected_tangent(self, operands, tangents)
        # Under "log" a term weighs exp(term - result), or nothing if no term is possible.
        logs = (where(result == -np.inf, result, -result), *operands)
        mean = WeightedSum(self.subscripts, "log", self.options, None, 1)
        parts = (mean.over((terms[at], output, *terms), output, (dx, *logs)) for at, dx in varying)
        return sum(parts, ZERO)

    def over(self, terms: Sequence[Term], output: Term, operands: Sequence[Tracer]) -> Tracer:
        """What only permutes or broadcasts is left to views."""
        held = labels_of(axis for term in terms for axis in term)
        is_simple = not has_window(output) and len(set(output)) == len(output)
        core = tuple(axis for axis in output if axis in held or not is_simple)
        if is_simple and len(terms) == 1 and Counter(terms[0]) == Counter(core):
            result = transpose(operands[0], map(terms[0].index, core))
        else:
            result = super().over(terms, core, operands)
        shape = self.subscripts.shape_of(output)
        lengths = [length if axis in core else 1 for axis, length in zip(output, shape)]
        return broadcast_to(reshape(result, lengths), shape)


@dataclass(frozen=True)
class WeightedSum(Contracting):
    """An einsum of the first `factors` operands and the exponentials of the others. It runs in the
    log semiring, so that no exponential overflows. It is the derivative of that semiring."""

    factors: int

    @property
    def runs(self) -> int:
        return 1 << self.factors

    def infer(self, *operands: Form) -> Form:
        if self.semiring != "log" or not 0 < self.factors < len(operands):
            raise OptionError(f"{self.name} needs the log semiring, a factor and a logarithm")
        if is_narrow_float(operands[0].dtype):
            raise DTypeError(f"{self.name} does not take {operands[0].dtype}")
        return super().infer(*operands)

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        factors = operands[: self.factors]
        nbytes = 3 * (result.nbytes + sum(form.nbytes for form in factors))
        return nbytes // result.dtype.itemsize * self.runs, nbytes

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        xp, contract = machine.arrays, self._contraction(machine, operands)

        def signed_logs(factor: Array) -> list[tuple[int, Array]]:
            """A cotangent often has one sign, and then one contraction is enough."""
            signs = [-1] if (factor <= 0).all() else [1] if (factor >= 0).all() else [1, -1]
            return [(sign, xp.asarray(xp.log(xp.maximum(factor * sign, 0)))) for sign in signs]

        def weighted_sum(*arrays: Array) -> Array:
            total = 0
            for parts in product(*map(signed_logs, arrays[: self.factors])):
                signs, logs = zip(*parts)
                total = total + prod(signs) * xp.exp(contract(*logs, *arrays[self.factors :]))
            return total

        return weighted_sum

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        terms, output, _ = self.subscripts

        def part(position: int, tangent: Tracer) -> Tracer:
            if position < self.factors:
                return self(*replaced(operands, position, tangent))
            wider = replace(self, factors=self.factors + 1)
            return wider.over((terms[position], *terms), output, (tangent, *operands))

        return sum((part(at, dx) for at, dx in enumerate(tangents) if dx is not ZERO), ZERO)
