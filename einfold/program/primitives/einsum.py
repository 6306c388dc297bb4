"""The primitives that contract."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, Self

import numpy as np

from einfold.errors import DTypeError, OptionError, TraceError
from einfold.executor.backend import Array
from einfold.options import ByLabel, read_options
from einfold.planner.bind import bind
from einfold.planner.dtypes import is_half, working_dtype
from einfold.planner.form import Form
from einfold.planner.order.paths import Path, tree_from_path
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import parse
from einfold.program.checks import same_dtype
from einfold.program.primitive import ZERO, Machine, Planner, Primitive, Tangent
from einfold.program.primitives.elementwise import where
from einfold.program.primitives.selection import SELECTING, is_plain, made_plain, selected_tangent
from einfold.program.primitives.shapes import broadcast_to, reshape, transpose
from einfold.program.promotion import astype
from einfold.program.subscripts import Subscripts, Term, has_window, labels_of
from einfold.program.tracer import Tracer
from einfold.program.trees import along_tree

_MOST_SOLVED_SOON = 8  # Operands. The search is exact up to here, with windows too.
LIMITS = ("memory_limit", "max_size")
STORED_OPTIONS = ("optimize", "minimize", "time_limit", "seed", "backend", "precision", *LIMITS)
"""Those that say how a contraction is computed, and not what."""


@dataclass(frozen=True)
class Contracting(Primitive, is_abstract=True):
    """Its operands have the dtype of its result."""

    subscripts: Subscripts
    semiring: str
    options: ByLabel
    path: Path | None
    """The order that planning chose. It comes before `optimize`."""

    arity = None

    @property
    def call(self) -> tuple[str, dict[str, Any]]:
        """The equation and the options of the einsum that it runs."""
        equation, options = self.subscripts.spelled()
        planned = {} if self.path is None else {"optimize": self.path}
        return equation, {**self.options, **options, **planned, "semiring": self.semiring}

    @property
    def runs(self) -> int:
        """At most how many times it runs that einsum."""
        return 1

    @property
    def is_limited(self) -> bool:
        """If so it is never cut into steps, whose results would have to be kept whole."""
        return any(self.options.get(limit) is not None for limit in LIMITS)

    def infer(self, *operands: Form) -> Form:
        shapes = [form.shape for form in operands]
        self.subscripts.require_fit(shapes)
        require_stored(self.options)
        if self.path is not None:
            tree_from_path(self.path, len(operands))
        equation, options = self.call
        dtype = same_dtype(*operands)
        network = bind(parse(equation), shapes, [dtype] * len(shapes), None, read_options(options))
        return Form(network.shape, dtype)

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        subscripts = self.subscripts.batched(len(operands[is_mapped.index(True)]), is_mapped)
        return replace(self, subscripts=subscripts, path=None)(*operands)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        """An operand and the output change places."""
        terms, output, _ = self.subscripts
        swapped = (*terms[:position], output, *terms[position + 1 :])
        return self.over(swapped, terms[position], _with(operands, position, cotangent))

    def over(self, terms: Sequence[Term], output: Term, operands: Sequence[Tracer]) -> Tracer:
        """Another contraction of this kind, written in this one's labels."""
        subscripts = Subscripts(tuple(terms), output, self.subscripts.sizes)
        return self.rewritten(subscripts)(*operands)

    def rewritten(self, subscripts: Subscripts) -> Self:
        """Another equation with the same options, but for a path, which would not fit it."""
        options = ByLabel((k, v) for k, v in self.options.items() if not isinstance(v, tuple))
        return replace(self, subscripts=subscripts.renumbered(), options=options, path=None)


class Einsum(Contracting):
    @property
    def may_be_view(self) -> bool:
        (first, *others), output, sizes = self.subscripts
        kept = labels_of(output)
        return not others and all(n in kept or sizes[n] == 1 for n in labels_of(first))

    @property
    def has_best_order(self) -> bool:
        """Whether its order is left to the planner, which can soon find the best there is."""
        search = self.options.get("optimize", "auto"), self.options.get("minimize", "time")
        is_small = len(self.subscripts.terms) <= _MOST_SOLVED_SOON
        return is_small and self.path is None and search == ("auto", "time")

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        return machine.contraction(self, operands)

    def decompose(self, plan: Planner, operands: Sequence[Form], varies: Sequence[bool]) -> Any:
        """Pair by pair along the forward tree, each step has two transposes of its own cost."""
        if len(operands) > 2 and not self.is_limited and not self._has_one_transpose(varies):
            return along_tree(self, plan(self, operands), varies)
        if self.semiring != "sum-product" and is_half(dtype := operands[0].dtype):
            wide = partial(astype, dtype=working_dtype(dtype))
            return lambda *given: astype(self(*map(wide, given)), dtype)
        if self.semiring not in SELECTING:
            return None
        if self.is_limited:
            raise TraceError(
                f"the derivative of a {self.semiring} einsum keeps every step's result, "
                f"so it takes neither of {' and '.join(LIMITS)}"
            )
        return None if is_plain(self.subscripts) else partial(made_plain, self)

    def _has_one_transpose(self, varies: Sequence[bool]) -> bool:
        """If so that costs no more than the einsum. Kept whole, it can be planned with a batch."""
        return self.semiring == "sum-product" and sum(varies) == 1 and self.has_best_order

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        terms, output, _ = self.subscripts
        varying = [(at, tangent) for at, tangent in enumerate(tangents) if tangent is not ZERO]
        if self.semiring == "sum-product":
            return sum((self(*_with(operands, *each)) for each in varying), ZERO)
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
        if is_half(operands[0].dtype):
            raise DTypeError(f"{self.name} does not take {operands[0].dtype}")
        return super().infer(*operands)

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        factors = operands[: self.factors]
        nbytes = 3 * (result.nbytes + sum(form.nbytes for form in factors))
        return nbytes // result.dtype.itemsize * self.runs, nbytes

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        xp, contract = machine.arrays, machine.contraction(self, operands)

        def signed_logs(factor: Array) -> list[tuple[int, Array]]:
            """A cotangent often has one sign, and then one contraction is enough."""
            signs = [-1] if (factor <= 0).all() else [1] if (factor >= 0).all() else [1, -1]
            return [(sign, xp.log(xp.maximum(factor * sign, 0))) for sign in signs]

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
                return self(*_with(operands, position, tangent))
            wider = replace(self, factors=self.factors + 1)
            return wider.over((terms[position], *terms), output, (tangent, *operands))

        return sum((part(at, dx) for at, dx in enumerate(tangents) if dx is not ZERO), ZERO)


def require_stored(options: Mapping[str, Any]) -> None:
    for name in options:
        if name not in STORED_OPTIONS:
            raise OptionError(
                f"a program takes no option {name!r} here; it takes {', '.join(STORED_OPTIONS)}"
            )
    read_options_and_strategy(options)


def _with(operands: Sequence[Tracer], position: int, operand: Tracer) -> list[Tracer]:
    return [*operands[:position], operand, *operands[position + 1 :]]
