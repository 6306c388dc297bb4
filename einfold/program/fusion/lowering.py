"""From a graph's steps to operations on buffers.

Views cost nothing. A scaling waits for its user, and so does a contraction with one user, so that
both end up as a contraction's alpha, and a sum of terms as its beta.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import inf, isfinite, prod
from typing import Any, NamedTuple

import numpy as np

from einfold.engine.call import form_of
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.graphs import Fuser, OperationList
from einfold.planner.form import Form
from einfold.planner.graphs.operations import SHORTEST_LOOP, Access, Contraction, Home, Operation
from einfold.planner.lowering import label_strides
from einfold.planner.order.paths import tree_from_path
from einfold.planner.pairing import pair_terms
from einfold.planner.semiring import SEMIRINGS, SUM_PRODUCT
from einfold.program.fusion.arrays import Listing, Order, Strided
from einfold.program.fusion.support import as_einsum, function_of, is_literal, wanted_orders
from einfold.program.graph import Graph, GraphStep
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Imag, Real, StopGradient
from einfold.program.primitives.joining import Concatenate
from einfold.program.primitives.reductions import Reduction
from einfold.program.primitives.shapes import Broadcast, Reshape, Transpose
from einfold.program.primitives.slices import AddSlices, Embed, SetSlice, Slice, Span
from einfold.program.promotion import Cast
from einfold.program.subscripts import labels_of

_SMALL_RESULT = 1024  # Elements. Its layout makes no difference.
# A factor further from 1 may be what keeps a product within range, so it is applied first.
_FURTHEST_FACTOR = 2**12


class _Product(NamedTuple):
    """A contraction whose result has no place yet."""

    operation: Operation
    labels: tuple[int | None, ...]
    """Of each axis, unless that has length 1."""

    @property
    def form(self) -> Form:
        sizes = self.operation.sizes
        shape = tuple(1 if label is None else sizes[label] for label in self.labels)
        return Form(shape, self.operation.result.dtype)


_Value = Strided | _Product


def lower(
    graph: Graph, inputs: Sequence[ArrayForm], constants: Sequence[Array], fuser: Fuser
) -> OperationList:
    """The constants follow the inputs. A single number on the host becomes a literal."""
    lowering, arrays = _Lowering(graph, fuser), []
    listing = lowering.listing
    lowering.values += [listing.given(at, form) for at, form in enumerate(inputs)]
    for form, array in zip(graph.inputs[len(inputs) :], constants):
        if is_literal(array):
            lowering.values.append(listing.literal(array.flat[0], form))
        else:
            arrays.append(array := fuser.readable(array))
            lowering.values.append(listing.given(len(inputs) + len(arrays) - 1, form_of(array)))
    for step in graph.steps:
        lowering.add(step)
    for at, number in enumerate(graph.outputs):
        lowering.deliver(at, number)
    literals = bytes(listing.literals)
    return OperationList(
        listing.operations, listing.buffers, literals, inputs, arrays, graph.results
    )


class _Lowering:
    def __init__(self, graph: Graph, fuser: Fuser) -> None:
        self.listing, self._fuser = Listing(), fuser
        self.values: list[_Value] = []
        self._wanted = wanted_orders(graph)
        self._uses = Counter([*graph.outputs, *(n for step in graph.steps for n in step.operands)])

    def add(self, step: GraphStep) -> None:
        number = self.listing.origin = len(self.values)
        self.values.append(self._deferred(step) or self._performed(step))
        if self._uses[number] > 1:
            value = self.values[number]
            value = self._array(number) if isinstance(value, _Product) else value
            self.values[number] = value._replace(is_spare=False)

    def deliver(self, position: int, number: int) -> None:
        """Its buffer becomes the output, if that holds just this value, in row-major order."""
        listing, x = self.listing, self._array(number)
        home, nbytes, _ = listing.buffers[x.buffer]
        result = listing.new(x.form)
        if (home, nbytes, x.offset, x.strides) == (Home.SHARED, x.form.nbytes, 0, result.strides):
            result = x
        else:
            listing.write(result, "copy", x)
        buffer = listing.buffers[result.buffer]
        listing.buffers[result.buffer] = buffer._replace(home=Home.OUTPUT, position=position)

    def _deferred(self, step: GraphStep) -> _Value | None:
        """The step's value, if it needs no pass over memory of its own."""
        primitive, numbers, form = step
        first, last = self.values[numbers[0]], self.values[numbers[-1]]
        if isinstance(primitive, Transpose):
            if isinstance(first, _Product):
                return first._replace(labels=tuple(first.labels[n] for n in primitive.axes))
            return first.viewed(form.shape, [first.strides[n] for n in primitive.axes])
        match primitive.name if form.dtype.char in "fdFD" else "":
            case "negative":
                return _scaled(first, -1)
            case "multiply":
                for x, other in ((first, last), (last, first)):
                    if (factor := self._factor_in(other)) and x.form == form:
                        return _scaled(x, factor)
            case "divide" if isinstance(first, _Product) and first.form == form:
                return _scaled(first, 1 / factor) if (factor := self._factor_in(last)) else None
            case "add" if numbers[0] == numbers[1]:
                return _scaled(first, 2)
            case "add" if isinstance(first, _Product) and isinstance(last, Strided):
                return self._accumulated(numbers[1], first, form)
            case "add" if isinstance(last, _Product):
                return self._accumulated(numbers[0], last, form)
            case "subtract" if isinstance(last, _Product):
                return self._accumulated(numbers[0], _scaled(last, -1), form)
        return None

    def _factor_in(self, x: _Value) -> float | None:
        number = self.listing.number_in(x) if isinstance(x, Strided) else None
        if number is None or number.imag or not isfinite(number.real):
            return None
        return float(number.real)

    def _accumulated(self, number: int, product: Any, form: Form) -> _Value | None:
        """The product added to another value, in that value's memory."""
        if product is None or product.form != form:
            return None
        total = self._array(number)
        if self.listing.number_in(total) == 0:
            return product  # type: ignore[no-any-return]
        return (
            self._contract(product, total, True) if total.is_spare and total.form == form else None
        )

    def _performed(self, step: GraphStep) -> _Value:
        primitive, numbers, form = step
        listing, wanted = self.listing, self._wanted.get(self.listing.origin)
        if isinstance(primitive, Reduction) and not self._fuser.reduces_by_ufunc:
            return self._product(as_einsum(primitive, self.values[numbers[0]].form), numbers, form)
        if isinstance(primitive, Einsum) and not primitive.may_be_view:
            return self._product(primitive, numbers, form)
        if wanted is None and not primitive.may_be_view:
            arrays = (x for n in numbers if isinstance(x := self.values[n], Strided))
            like = (x for x in arrays if len(x.shape) == len(form.shape) and x.is_full)
            like = (x for x in like if prod(x.shape) >= prod(form.shape))
            wanted = next((x.order for x in like), None)
        first, *others = operands = [
            self._array(n, wanted if self.values[n].form.shape == form.shape else None)
            for n in numbers
        ]
        if wanted is None and first.shape == form.shape and first.is_full:
            wanted = first.order
        match primitive:
            case StopGradient():
                return first
            case Broadcast():
                return first.broadcast(form.shape)
            case Slice():
                return first.sliced(primitive.spans)
            case Real():
                return first.part(isinstance(primitive, Imag))
            case Reshape():
                view = first.reshaped(form.shape)
                return view or self._copy(first, None).reshaped(form.shape)  # type: ignore[return-value]
            case Einsum():
                (term,), output, _ = primitive.subscripts
                strides = label_strides(term, first.shape, first.strides)  # type: ignore[arg-type]
                return first.viewed(form.shape, [strides.get(n, 0) for n in output])  # type: ignore[arg-type]
            case Cast():
                return self._cast(first, form, wanted)
            case Reduction():
                total = listing.filled(_neutral(primitive.name, form), form, wanted)
                spread = total.broadcast(first.shape)
                listing.write(spread, function_of(primitive), spread, first)
                return total
            case Concatenate():
                result, axis = listing.new(form, wanted), primitive.axis
                for x, end in zip(operands, accumulate(x.shape[axis] for x in operands)):
                    spans = [Span(0, 1, length) for length in x.shape]
                    spans[axis] = Span(end - x.shape[axis], 1, x.shape[axis])
                    listing.write(result.sliced(spans), "copy", x)
                return result
            case Embed():
                result = listing.filled(0, form, wanted)
                listing.write(result.sliced(primitive.spans), "copy", first)
                return result
            case SetSlice():
                result = first if first.is_spare else self._copy(first, wanted)
                listing.write(result.sliced(primitive.spans), "copy", *others)
                return result
            case AddSlices():
                result = first if first.is_spare else self._copy(first, wanted)
                for part, x in zip(map(result.sliced, primitive.slices), others):
                    listing.write(part, np.add, part, x)
                return result
        return self._mapped(function_of(primitive), operands, form, wanted)

    def _mapped(
        self, function: Any, operands: Sequence[Strided], form: Form, order: Order | None
    ) -> Strided:
        """The loop runs along a long axis, and a small operand is first made dense along that."""
        long = [axis for axis, length in enumerate(form.shape) if length >= SHORTEST_LOOP]
        if order is None:
            order = sorted(range(len(form.shape)), key=lambda axis: axis in long[-1:])
        inner = [axis for axis in order if axis in long][-1:]

        def dense(x: Strided) -> Strided:
            x = x.viewed(
                (1,) * (len(form.shape) - len(x.shape)) + x.shape, x.broadcast(form.shape).strides
            )
            is_small = prod(x.shape) * SHORTEST_LOOP <= prod(form.shape)
            has_gaps = any(x.strides[axis] not in (0, x.dtype.itemsize) for axis in inner)
            if is_small and has_gaps and prod(form.shape) > _SMALL_RESULT:
                return self._copy(x, sorted(order, key=inner.__contains__))
            return x

        return self.listing.write(self.listing.new(form, order), function, *map(dense, operands))

    def _cast(self, x: Strided, form: Form, order: Order | None) -> Strided:
        listing = self.listing
        if x.dtype == form.dtype:
            return x
        result = listing.new(form, order)
        if form.dtype.kind != "c":
            pairs = [(result, x.part(False) if x.dtype.kind == "c" else x)]
        elif x.dtype.kind == "c":
            pairs = [(result.part(n), x.part(n)) for n in (False, True)]
        else:
            pairs = [(result, listing.literal(0, form)), (result.part(False), x)]
        for target, source in pairs:
            listing.write(target, "copy" if source.dtype == target.dtype else "cast", source)
        return result

    def _copy(self, x: Strided, order: Order | None) -> Strided:
        return self.listing.write(self.listing.new(x.form, order), "copy", x)

    def _array(self, number: int, order: Order | None = None) -> Strided:
        """The value in memory. If it is not there yet, it is laid out in `order` if that helps."""
        x, listing = self.values[number], self.listing
        order = self._wanted.get(number, order)
        if isinstance(x, _Product):
            x = self._contract(
                x, listing.new(x.form, _best_order(x, self._fuser) if order is None else order)
            )
        elif x.factor != 1 and (known := listing.number_in(x)) is not None:
            x = listing.literal(known, x.form)
        elif x.factor != 1:
            result = listing.new(x.form, x.order if order is None and x.is_full else order)
            if x.factor == -1:
                x = listing.write(result, np.negative, x)
            else:
                x = listing.write(result, np.multiply, x, listing.literal(x.factor, x.form))
        self.values[number] = x = x._replace(is_spare=x.is_spare and self._uses[number] == 1)
        return x

    def _product(self, einsum: Einsum, numbers: Sequence[int], form: Form) -> _Value:
        terms, output, all_sizes = einsum.subscripts
        semiring, alpha = SEMIRINGS[einsum.semiring], 1.0
        is_scalable = semiring == SUM_PRODUCT and form.dtype.char in "fdFD"
        labels = {old: n for n, old in enumerate(n for n, size in enumerate(all_sizes) if size > 1)}
        operands = []
        for number, term in zip(numbers, terms):
            x = self.values[number]
            is_near = isinstance(x, Strided) and is_scalable and x.dtype == form.dtype
            if not (is_near and 1 / _FURTHEST_FACTOR <= abs(alpha * x.factor) <= _FURTHEST_FACTOR):  # type: ignore[union-attr]
                x = self._array(number)
            assert isinstance(x, Strided)
            alpha *= x.factor
            strides = label_strides(term, x.shape, x.strides)  # type: ignore[arg-type]
            operands.append(
                Access(x.buffer, x.offset, tuple([strides.get(n, 0) for n in labels]), x.dtype)
            )
        *own, kept = (
            tuple(labels[n] for n in labels_of(x) if n in labels) for x in (*terms, output)
        )
        tree = tree_from_path(einsum.path, len(own)) if einsum.path else ((0, 1),) * (len(own) - 1)
        pairings = tuple(pair_terms(own, kept, len(labels), tree))
        precision = einsum.options.get("precision", "auto")
        operation = Operation(
            Contraction(tuple(own), pairings, semiring, alpha, False, precision),
            tuple(all_sizes[n] for n in labels),
            tuple(operands),
            Access(0, 0, (), form.dtype),
            self.listing.origin,
        )
        product = _Product(operation, tuple(map(labels.get, output)))  # type: ignore[arg-type]
        if is_scalable:
            return product
        order = self._wanted.get(self.listing.origin) or _best_order(product, self._fuser)
        return self._contract(product, self.listing.new(form, order))

    def _contract(self, product: _Product, result: Strided, adds: bool = False) -> Strided:
        operation, strides = product.operation, dict(zip(product.labels, result.strides))
        own = tuple([strides.get(label, 0) for label in range(len(operation.sizes))])
        access = Access(result.buffer, result.offset, own, result.dtype)
        function = operation.function._replace(adds=adds)
        self.listing.operations.append(operation._replace(function=function, result=access))
        return result


def _scaled(x: _Value, factor: float) -> _Value | None:
    """None if waiting would round an elementwise product otherwise, or could overflow."""
    if isinstance(x, Strided):
        is_exact = abs(factor) == 1 or (abs(x.factor) == 1 and x.dtype.kind == "f")
        return x._replace(factor=x.factor * factor) if is_exact else None
    function, limits = x.operation.function, np.finfo(x.form.dtype)
    if not float(limits.tiny) < abs(alpha := function.alpha * factor) < float(limits.max):
        return None
    return x._replace(operation=x.operation._replace(function=function._replace(alpha=alpha)))


def _best_order(product: _Product, fuser: Fuser) -> Order:
    axes = range(len(product.labels))
    if prod(product.form.shape) <= _SMALL_RESULT or len(set(product.labels) - {None}) < 2:
        return axes
    layout = [None, *fuser.best_layout(product.operation)]
    return sorted(axes, key=lambda axis: layout.index(product.labels[axis]))


def _neutral(reduction: str, form: Form) -> Any:
    if reduction not in ("max", "min") or form.dtype == bool:
        return reduction not in ("max", "any")
    if form.dtype.kind == "f":
        return -inf if reduction == "max" else inf
    return np.iinfo(form.dtype).min if reduction == "max" else np.iinfo(form.dtype).max
