"""Taking a common operand out of a sum of einsums, as in `(A + B) t`, where that costs less."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from math import prod
from operator import mul
from typing import Any, NamedTuple

from einfold.planner.bind import Labels
from einfold.planner.form import Form
from einfold.planner.order.graph import MULTIPLY_ADDS_PER_ELEMENT
from einfold.program.einsums import tree_of
from einfold.program.graph import Graph, repeat, trace
from einfold.program.primitive import ZERO
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Add, Multiply, Negative, Subtract
from einfold.program.primitives.shapes import Transpose, transpose
from einfold.program.subscripts import Subscripts, has_window, labels_of
from einfold.program.tracer import Tracer
from einfold.program.trees import dissect

_MOST_OPERANDS = 5  # Taking each one out means ordering the others.
_MOST_ROUNDS = 3  # What is left inside the brackets may have a common factor too.


class _Term(NamedTuple):
    number: int
    axes: tuple[int, ...]
    """How the value is transposed."""
    is_negated: bool
    scales: tuple[int, ...]
    """The scalars that it is multiplied by."""


class _Split(NamedTuple):
    """A term's einsum as one operand times the rest."""

    term: _Term
    einsum: Einsum
    operands: tuple[int, ...]
    position: int
    rest: Labels
    """The axes of the rest, in the order that they have in every term with this factor."""

    @property
    def inner(self) -> Subscripts:
        terms, _, sizes = self.einsum.subscripts
        return Subscripts(terms[: self.position] + terms[self.position + 1 :], self.rest, sizes)

    @property
    def outer(self) -> Subscripts:
        terms, output, sizes = self.einsum.subscripts
        ordered = tuple(output[axis] for axis in self.term.axes)
        return Subscripts((self.rest, terms[self.position]), ordered, sizes)


_Sum = tuple[list[_Term], list[list[_Split]]]
"""The terms that stay as they are, and the groups of those with a common factor."""


def factored(graph: Graph) -> Graph:
    for _ in range(_MOST_ROUNDS):
        uses = graph.uses
        found = ((n, _grouped(graph, terms, uses)) for n, terms in _sums(graph, uses))
        if not (sums := {number: each for number, each in found if each[1]}):
            break
        graph = _rewritten(graph, sums)
    return graph


def _sums(graph: Graph, uses: Counter[int]) -> Iterator[tuple[int, list[_Term]]]:
    """Each largest sum whose partial results nothing else uses."""
    forms, count, inner = graph.forms, len(graph.inputs), set()
    for root, (primitive, _, (shape, dtype)) in reversed(list(enumerate(graph.steps, count))):
        if root in inner or not isinstance(primitive, Add | Subtract) or dtype.char not in "fdFD":
            continue
        terms, pending = [], [_Term(root, tuple(range(len(shape))), False, ())]
        while pending:
            number, axes, is_negated, scales = term = pending.pop()
            if number < count or (number != root and uses[number] > 1):
                terms.append(term)
                continue
            primitive, operands, form = graph.steps[number - count]
            whole = [n for n in operands if forms[n] == form]
            scalars = [n for n in operands if not forms[n].shape]
            if isinstance(primitive, Add | Subtract | Negative) and len(whole) == len(operands):
                is_last_negated = is_negated != (type(primitive) is not Add)
                pending.append(_Term(operands[-1], axes, is_last_negated, scales))
                pending += [_Term(n, axes, is_negated, scales) for n in operands[:-1]]
            elif isinstance(primitive, Multiply) and len(whole) == len(scalars) == 1:
                pending.append(_Term(whole[0], axes, is_negated, (*scales, *scalars)))
            elif isinstance(primitive, Transpose):
                moved = tuple(primitive.axes[axis] for axis in axes)
                pending.append(_Term(operands[0], moved, is_negated, scales))
            else:
                terms.append(term)
                continue
            inner.add(number)
        yield root, terms


def _grouped(graph: Graph, terms: Sequence[_Term], uses: Counter[int]) -> _Sum:
    count, by_factor = len(graph.inputs), defaultdict(list)
    for term in terms:
        if term.number >= count and uses[term.number] == 1:
            for key, split in _splits(term, *graph.steps[term.number - count][:2]):
                by_factor[key].append(split)
    candidates = []
    for splits in by_factor.values():
        if len(splits := list({split.term: split for split in splits}.values())) > 1:
            dtype = graph.steps[splits[0].term.number - count].form.dtype
            last = _cost(splits[0].einsum, splits[0].outer, dtype)
            add = 3 * MULTIPLY_ADDS_PER_ELEMENT * prod(splits[0].inner.shape_of(splits[0].rest))
            saved = [
                _cost(x.einsum, x.einsum.subscripts, dtype) - _cost(x.einsum, x.inner, dtype) - add
                for x in splits
            ]
            candidates.append((last - add, [each for each in zip(saved, splits) if each[0] > 0]))
    groups = []
    taken: set[_Term] = set()
    for price, members in sorted(candidates, key=lambda x: x[0] - sum(n for n, _ in x[1])):
        members = [(saving, split) for saving, split in members if split.term not in taken]
        if len(members) > 1 and sum(saving for saving, _ in members) > price:
            groups.append([split for _, split in members])
            taken.update(split.term for _, split in members)
    return [term for term in terms if term not in taken], groups


def _splits(
    term: _Term, einsum: Any, operands: tuple[int, ...]
) -> Iterator[tuple[Hashable, _Split]]:
    """Each has a key that is equal for those whose last steps differ only in the rest's values."""
    if not isinstance(einsum, Einsum) or not 1 < len(operands) <= _MOST_OPERANDS:
        return
    terms, output, _ = einsum.subscripts
    kept, held = labels_of(output[n] for n in term.axes), labels_of(n for x in terms for n in x)
    is_plain = not has_window(einsum.subscripts.axes) and len(set(kept) & set(held)) == len(output)
    if (
        not is_plain
        or einsum.semiring != "sum-product"
        or einsum.is_limited
        or not einsum.has_best_order
    ):
        return
    for position, own in enumerate(terms):
        names = labels_of((*kept, *own))
        others = labels_of(n for at, each in enumerate(terms) if at != position for n in each)
        rest = tuple(label for label in names if label in others)
        key = operands[position], einsum.options, *(tuple(map(names.index, x)) for x in (own, rest))
        yield key, _Split(term, einsum, operands, position, rest)


def _cost(einsum: Einsum, subscripts: Subscripts, dtype: Any) -> int:
    """Its time in multiply-adds, in the best order."""
    if (count := len(subscripts.terms)) == 1:
        return 0
    einsum = einsum.rewritten(subscripts)
    forms = [Form(subscripts.shape_of(term), dtype) for term in subscripts.terms]
    tree = tree_of(einsum.call, forms) if count > 2 else ((0, 1),)
    return sum(dissect(einsum, tree, range(count), {}).costs.values())


def _rewritten(graph: Graph, sums: dict[int, _Sum]) -> Graph:
    def function(*inputs: Tracer) -> list[Tracer]:
        values = list(inputs)

        def added(total: Any, term: _Term, value: Tracer) -> Any:
            value = reduce(mul, (values[n] for n in term.scales), value)
            return total - value if term.is_negated else total + value

        for step in graph.steps:
            if len(values) not in sums:
                values.append(repeat(step, [values[n] for n in step.operands]))
                continue
            (terms, groups), total = sums[len(values)], ZERO
            for term in terms:
                total = added(total, term, transpose(values[term.number], term.axes))
            for splits in groups:
                rest: Any = ZERO
                for x in splits:
                    others = [values[n] for at, n in enumerate(x.operands) if at != x.position]
                    rest = added(rest, x.term, x.einsum.over(*x.inner[:2], others))
                first = splits[0]
                factor = values[first.operands[first.position]]
                total = total + first.einsum.over(*first.outer[:2], [rest, factor])
            values.append(total)  # type: ignore[arg-type]
        return [values[number] for number in graph.outputs]

    return trace(function, graph.inputs).graph
