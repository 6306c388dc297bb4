"""The einsum with sparse operands.

A sparse operand counts as two: a *pattern*, which is 1 where an entry has its indices, and the
vector of its values. Both have a label that numbers the entries. The einsum is then linear in
each vector as in any dense operand, and every derivative is an einsum with the same patterns.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from operator import is_
from typing import Any, NamedTuple

from einfold.engine.arguments import template_of
from einfold.engine.sparse.executable import CountedForm, SparseExecutable, contract_sparse
from einfold.engine.sparse.steps import PAIR_BYTES
from einfold.engine.template import Template
from einfold.errors import DTypeError, ShapeError, TraceError
from einfold.executor.backend import Array
from einfold.executor.sparse.checks import entries_of
from einfold.executor.sparse.entries import Entries
from einfold.options import ByLabel
from einfold.planner.form import Form
from einfold.planner.order.search import read_options_and_strategy
from einfold.planner.parse import Equation
from einfold.planner.semiring import SEMIRINGS, SUM_PRODUCT
from einfold.program.checks import same_dtype
from einfold.program.primitive import ZERO, Machine, Primitive, Tangent
from einfold.program.primitives.contracting import replaced, require_stored
from einfold.program.primitives.shapes import broadcast_to, reshape
from einfold.program.promotion import astype
from einfold.program.subscripts import Subscripts
from einfold.program.tracer import Tracer

_Labels = tuple[int, ...]


class Pattern(NamedTuple):
    entry: int
    """The label that numbers its entries."""
    labels: tuple[int, ...]
    compressed: int | None
    """As in `Entries`."""


@dataclass(frozen=True)
class SparseEinsum(Primitive):
    """Its operands are the indices of each pattern, axis by axis, and then one for each term."""

    patterns: tuple[Pattern, ...]
    terms: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    sizes: tuple[int, ...]
    semiring: str
    options: ByLabel

    arity = None

    @property
    def ignored_tangents(self) -> int:
        return sum(len(pattern.labels) for pattern in self.patterns)

    @property
    def subscripts(self) -> Subscripts:
        """Its equation, with each pattern as the dense array that it stands for."""
        patterns = tuple((entry, *labels) for entry, labels, _ in self.patterns)
        return Subscripts((*patterns, *self.terms), self.output, self.sizes)

    def infer(self, *operands: Form) -> Form:
        held = [label for term in self.subscripts.terms for label in term]
        if not (
            self.patterns and self.terms and {*self.output} <= {*held} <= {*range(len(self.sizes))}
        ):
            raise ShapeError("it needs a pattern and a term, and each label needs a size")
        shapes: list[tuple[int, ...]] = [
            (self.sizes[label] + 1 if axis == compressed else self.sizes[entry],)
            for entry, labels, compressed in self.patterns
            for axis, label in enumerate(labels)
        ]
        shapes += map(self._shape, self.terms)
        has_axes = all(x.compressed in (None, *range(len(x.labels))) for x in self.patterns)
        if shapes != [form.shape for form in operands] or not has_axes or min(self.sizes) < 0:
            raise ShapeError(f"operands of shapes {[x.shape for x in operands]} do not fit it")
        if any(form.dtype.kind not in "iu" for form in operands[: self.ignored_tangents]):
            raise DTypeError("the indices of a sparse operand must be integers")
        require_stored(self.options)
        self._call(self.output)  # It checks the semiring.
        return Form(self._shape(self.output), same_dtype(*operands[self.ignored_tangents :]))

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        template, _ = self._call(self.output)
        terms = template.equation.terms
        counts = [self.sizes[x.entry] for x in self.patterns] + [None] * len(terms)
        forms = [CountedForm(self._shape(term), result.dtype, n) for term, n in zip(terms, counts)]
        plan = SparseExecutable(template, tuple(forms), None, None, True).describe()
        work = plan.multiply_adds + sum(prod(form.shape) for form in (result, *operands))
        joined = 0
        if len(self.patterns) > 1:  # How many entries meet is known only once they are read.
            joined = self.options.get("memory_limit") or prod(filter(None, counts)) * PAIR_BYTES
        return work, joined + plan.peak_bytes + 2 * sum(form.nbytes for form in (result, *operands))

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        general, pattern = self._contraction(machine, self.output), self.patterns[0]
        if not self._is_sampled:
            return lambda *arrays: general(arrays)[0]
        sampled = self._contraction(machine, pattern.labels)

        def values(*arrays: Array) -> Array:
            result, given = sampled(arrays)
            if not all(map(is_, result.indices, given.indices)):  # The plan has reordered them.
                return general(arrays)[0]
            return result.values.copy() if result.values is given.values else result.values

        return values

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        if any(is_mapped[: self.ignored_tangents]):
            raise TraceError("the indices of a sparse operand cannot have a batch")
        batch, size = (len(self.sizes),), len(operands[is_mapped.index(True)])
        mapped = is_mapped[self.ignored_tangents :]
        terms = tuple(batch * is_own + term for term, is_own in zip(self.terms, mapped))
        sizes = (*self.sizes, size)
        return replace(self, terms=terms, output=batch + self.output, sizes=sizes)(*operands)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        if self.semiring != SUM_PRODUCT.name:
            raise TraceError(f"a {self.semiring} einsum with a sparse operand has no derivative")
        varying = [(at, tangent) for at, tangent in enumerate(tangents) if tangent is not ZERO]
        return sum((self(*replaced(operands, *each)) for each in varying), ZERO)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        """An operand and the output change places. A label that only it had is broadcast."""
        terms, at = list(self.terms), position - self.ignored_tangents
        wanted, terms[at] = terms[at], self.output
        held = {n for x in self.patterns for n in (x.entry, *x.labels)}.union(*terms)
        lone = [n for n in dict.fromkeys(wanted) if n not in held and wanted.count(n) > 1]
        ones = [broadcast_to(astype(1, cotangent.dtype), (self.sizes[n],)) for n in lone]
        held.update(lone)  # A diagonal cannot be broadcast.
        swapped = replace(
            self,
            terms=(*terms, *((label,) for label in lone)),
            output=tuple(label for label in wanted if label in held),
        )
        result = swapped(*replaced(operands, position, cotangent), *ones)
        lengths = [self.sizes[label] if label in held else 1 for label in wanted]
        return broadcast_to(reshape(result, lengths), self._shape(wanted))

    @property
    def _is_sampled(self) -> bool:
        """Whether the output is the values of the sparse result that has the pattern's labels."""
        (entry, labels, _), *others = self.patterns
        numbered = [term for term in self.terms if entry in term]
        is_plain = len({entry, *labels}) == len(labels) + 1 > 1 and numbered in ([], [(entry,)])
        is_linear = self.semiring == SUM_PRODUCT.name
        return is_plain and is_linear and not others and self.output == (entry,)

    def _call(self, output: _Labels) -> tuple[Template, list[int | None]]:
        """The einsum that runs, with the patterns first, and the term that serves as the values of
        each. A pattern keeps its entries' label only if something else has that."""
        uses = Counter(label for term in (*self.subscripts.terms, output) for label in term)
        owners: list[int | None] = []
        terms = []
        for entry, labels, _ in self.patterns:
            is_owned = (entry,) in self.terms and self.terms.index((entry,)) not in owners
            owners.append(self.terms.index((entry,)) if is_owned else None)
            terms.append((*labels, entry) if uses[entry] > 1 + is_owned else labels)
        terms += [term for at, term in enumerate(self.terms) if at not in owners]
        options = read_options_and_strategy({**self.options, "semiring": self.semiring})
        return template_of(Equation(tuple(terms), output), None, options), owners

    def _contraction(self, machine: Machine, output: _Labels) -> Callable[..., Any]:
        """A function from the operands to the result and the first sparse operand."""
        (template, owners), xp = self._call(output), machine.arrays
        count, one = self.ignored_tangents, SEMIRINGS[self.semiring].one
        shapes = list(map(self._shape, template.equation.terms))

        def contract(arrays: Sequence[Array]) -> tuple[Any, Entries]:
            indices, dense, sparse = iter(arrays[:count]), dict(enumerate(arrays[count:])), []
            for (entry, labels, compressed), owner, shape in zip(self.patterns, owners, shapes):
                size, own = self.sizes[entry], [next(indices) for _ in labels]
                values = xp.full(size, one, arrays[-1].dtype) if owner is None else dense.pop(owner)
                own += [xp.arange(size)] if len(shape) > len(labels) else []
                sparse.append(entries_of(shape, values, own, compressed, "a sparse operand"))
            every = [*sparse, *dense.values()]
            return contract_sparse(template, every, is_dense=output == self.output), sparse[0]

        return contract

    def _shape(self, term: Sequence[Any]) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in term)
