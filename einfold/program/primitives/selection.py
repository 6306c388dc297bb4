"""The derivative of an einsum whose sum picks one term, as max-plus does.

A step picks the same term for both its operands, so the gradient of a whole tree marks one
assignment even where several are best.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from einfold.errors import ShapeError
from einfold.executor.backend import Array
from einfold.planner.bind import Labels
from einfold.planner.form import Form
from einfold.planner.lowering import dense_strides
from einfold.planner.semiring import SEMIRINGS
from einfold.program.checks import same_dtype
from einfold.program.primitive import ZERO, Machine, Primitive, Tangent
from einfold.program.primitives.contracting import Contracting
from einfold.program.primitives.elementwise import StopGradient, where
from einfold.program.primitives.indexing import INDEX_BYTES, positions
from einfold.program.primitives.shapes import broadcast_to
from einfold.program.promotion import astype
from einfold.program.subscripts import Subscripts, Term, has_window, labels_of
from einfold.program.tracer import Tracer

SELECTING = ("max-plus", "min-plus", "max-times")
_TERMS_AT_ONCE = 2**16  # So that they stay in the core's own cache.
_GPU_TERMS_AT_ONCE = 2**22  # So that a launch takes longer than asking for it.
_fixed = StopGradient()


@dataclass(frozen=True)
class Select(Primitive):
    """For each element of an einsum's result, the product of the first `values` operands at that
    element's best term. The other operands are the einsum's own.

    Transposed, the first operand is shaped like that result, and each product is added at its
    term's place in the output.
    """

    subscripts: Subscripts
    semiring: str
    values: int
    is_transposed: bool

    arity = None

    @property
    def _einsum(self) -> Subscripts:
        terms, output, sizes = self.subscripts
        return Subscripts(terms[self.values :], terms[0] if self.is_transposed else output, sizes)

    def infer(self, *operands: Form) -> Form:
        self.subscripts.require_fit([form.shape for form in operands])
        terms, output, sizes = self.subscripts
        if not (
            self.semiring in SELECTING
            and same_dtype(*operands).name in ("float32", "float64")
            and 0 < self.values < len(operands)
            and is_plain(self._einsum)
            and all(labels_of(term) == term for term in (*terms, output))
            and len(labels_of(self._einsum.axes)) == len(sizes)
            and all(size > 0 for n, size in enumerate(sizes) if n not in self._einsum.output)
        ):
            raise ShapeError(f"{self.name} needs a plain einsum of floats that picks a term")
        return Form(self.subscripts.shape_of(output), operands[0].dtype)

    def cost(self, result: Form, *operands: Form) -> tuple[int, int]:
        terms, places = (
            prod(self.subscripts.sizes),
            prod(self._einsum.shape_of(self._einsum.output)),
        )
        at_once = min(terms, max(terms // max(places, 1), _GPU_TERMS_AT_ONCE))
        words = 2 * places + at_once * (len(operands) + len(self.subscripts.sizes))
        copies = sum(form.nbytes for form in (result, *operands[1:]))
        return terms * len(operands), copies + words * INDEX_BYTES

    def evaluate(self, machine: Machine, *operands: Form) -> Callable[..., Array]:
        """Transposed, it searches only where the cotangent is not zero: from a scalar result, that
        is once in each step."""
        xp, semiring, sizes = machine.arrays, SEMIRINGS[self.semiring], self.subscripts.sizes
        terms, kept = list(map(labels_of, self._einsum.terms)), labels_of(self._einsum.output)
        summed = tuple(label for label in terms[0] if label not in kept)
        sources, target = self.subscripts.terms[: self.values], labels_of(self.subscripts.output)
        strides = {labels: dense_strides(labels, sizes) for labels in (kept, summed, target)}
        own = [[label for label in term if label in kept] for term in terms]
        orders = [[*map(term.index, (*first, *summed))] for term, first in zip(terms, own)]
        width, places = (prod(sizes[label] for label in labels) for labels in (summed, kept))
        chunk = max((_TERMS_AT_ONCE if xp is np else _GPU_TERMS_AT_ONCE) // width, 1)
        times = getattr(xp, semiring.multiply)
        find = xp.argmax if semiring.add == "maximum" else xp.argmin

        def unravel(flat: Array, labels: Labels) -> dict[int, Array]:
            return {label: flat // strides[labels][label] % sizes[label] for label in labels}

        def select(*arrays: Array) -> Array:
            values, factors = arrays[: self.values], arrays[self.values :]
            result = xp.zeros([sizes[label] for label in target], arrays[0].dtype)
            wanted = xp.flatnonzero(values[0] != 0) if self.is_transposed else xp.arange(places)
            tables = [factor.transpose(order) for factor, order in zip(factors, orders)]
            # Rows that are read many times are worth making contiguous.
            tables = [x.copy() if len(wanted) * width > 2 * x.size else x for x in tables]
            for start in range(0, len(wanted), chunk):
                some = wanted[start : start + chunk]
                at = unravel(some, kept)
                rows = (x[tuple(map(at.get, n))].reshape(-1, width) for x, n in zip(tables, own))
                products = reduce(times, rows)
                best = find(products, axis=1)
                at |= unravel(best, summed)
                offsets = sum((at[n] * strides[target][n] for n in target), xp.zeros_like(some))
                picked = prod(
                    x[tuple(at[n] for n in labels_of(term))] for x, term in zip(values, sources)
                )
                if semiring.multiply == "add":  # Where no term is possible, nothing is marked.
                    picked = xp.where(
                        products[xp.arange(len(some)), best] == semiring.zero, 0, picked
                    )
                xp.add.at(result.reshape(-1), offsets, picked)
            return result

        return select

    def batch(self, operands: Sequence[Tracer], is_mapped: Sequence[bool]) -> Tracer:
        size = len(operands[is_mapped.index(True)])
        given, mapped = list(operands), list(is_mapped)
        # The search is over the einsum's labels, and for each element of its result.
        for at in [0] * self.is_transposed + [self.values] * (not any(mapped[self.values :])):
            if not mapped[at]:
                given[at], mapped[at] = broadcast_to(given[at], (size, *given[at].shape)), True
        return replace(self, subscripts=self.subscripts.batched(size, mapped).renumbered())(*given)

    def linearise(self, result: Tracer, operands: Any, tangents: Any) -> Tangent:
        """Which term is best does not change with a small change of the einsum's operands."""
        varying = [(at, dx) for at, dx in enumerate(tangents[: self.values]) if dx is not ZERO]
        return sum((self(*operands[:at], dx, *operands[at + 1 :]) for at, dx in varying), ZERO)

    def transpose(self, cotangent: Tracer, operands: Sequence[Tracer], position: int) -> Tracer:
        terms, output, sizes = self.subscripts
        others = [pair for at, pair in enumerate(zip(terms, operands)) if at != position]
        others.insert(position if self.is_transposed else 0, (output, cotangent))
        swapped = Subscripts(tuple(term for term, _ in others), terms[position], sizes)
        is_transposed = not self.is_transposed or position > 0
        select = replace(self, subscripts=swapped, is_transposed=is_transposed)
        return select(*(operand for _, operand in others))


def is_plain(subscripts: Subscripts) -> bool:
    """Whether it has no window or diagonal, and each label is either kept or in every operand."""
    terms, output, _ = subscripts
    summed = [set(term) - set(output) for term in terms]
    return (
        all(labels_of(term) == term for term in (*terms, output))
        and set(output) <= {label for term in terms for label in term}
        and all(labels == summed[0] for labels in summed)
    )


def selected_tangent(einsum: Contracting, operands: Any, tangents: Any) -> Tangent:
    """For an einsum that `is_plain`: the tangent of its best term."""
    terms, output, sizes = einsum.subscripts
    total = ZERO
    for at, tangent in enumerate(tangents):
        if tangent is ZERO or 0 in sizes:
            continue
        others = [n for n in range(len(terms)) if n != at and einsum.semiring == "max-times"]
        picked = tuple(terms[n] for n in (at, *others))
        select = Select(
            Subscripts(picked + terms, output, sizes), einsum.semiring, len(picked), False
        )
        total = total + select(tangent, *(operands[n] for n in others), *map(_fixed, operands))
    return total


def apart_from_infinity(
    einsum: Contracting, decomposed: Callable[..., Tracer], *operands: Tracer
) -> Tracer:
    """The einsum by way of steps that store the semiring's zero for a term that is left out.

    That zero times an infinity or NaN would be NaN, so the steps get no such operand. An element
    that has a real term with one comes from the whole einsum instead, and has no derivative."""
    semiring = SEMIRINGS[einsum.semiring]
    infinity = np.inf if semiring.add == "maximum" else -np.inf

    def is_spoiled(x: Tracer) -> Any:
        return (x == infinity) | (x != x)

    whole = einsum(*map(_fixed, operands))
    finite = decomposed(*(where(is_spoiled(x), semiring.one, x) for x in operands))
    return where(is_spoiled(whole), whole, finite)


def made_plain(einsum: Contracting, *operands: Tracer) -> Tracer:
    """An einsum of one or two operands, from plain ones and sum-products that only move values."""
    terms, output, _ = einsum.subscripts
    wanted, labels = labels_of(output), list(map(labels_of, terms))
    kept = [
        tuple(n for n in own if n in wanted or sum(n in each for each in labels) > 1)
        for own in labels
    ]
    reduced = [
        einsum.over([own], target, [_read(einsum, x, term)])
        for x, term, own, target in zip(operands, terms, labels, kept)
    ]
    x = einsum.over(kept, wanted, reduced)
    return x if wanted == output else _written(einsum, x)


def _read(einsum: Contracting, x: Tracer, term: Term) -> Tracer:
    """The operand with its windows read, so that it has one axis for each label."""
    plain = _moved(einsum, x, term, labels_of(term))
    if not has_window(term):
        return plain
    is_inside = _moved(einsum, broadcast_to(astype(1, x.dtype), x.shape), term, labels_of(term))
    return where(is_inside, plain, SEMIRINGS[einsum.semiring].zero)


def _written(einsum: Contracting, x: Tracer) -> Tracer:
    """Where several elements land on one place of the output, the last of the best counts."""
    output = einsum.subscripts.output
    labels = labels_of(output)
    best = einsum.over([labels], output, [_fixed(x)])
    ordinals = astype(positions(x.shape) + 1, np.float64)
    rivals = where(_moved(einsum, best, output, labels) == x, ordinals, 0)
    winners = replace(einsum, semiring="max-times").over([labels], output, [rivals])
    chosen = where(_moved(einsum, winners, output, labels) == ordinals, x, 0)
    return where(winners, _moved(einsum, chosen, labels, output), best)


def _moved(einsum: Contracting, x: Tracer, source: Term, target: Term) -> Tracer:
    return replace(einsum, semiring="sum-product").over([source], target, [x])
