"""From a graph's steps to operations on buffers.

Views cost nothing. A scaling waits for its user, and so does a contraction with one user, so that
both end up as a contraction's alpha, and a sum of terms as its beta.
"""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite, prod

import numpy as np

from einfold.engine.call import form_of
from einfold.executor.backend import Array, ArrayForm
from einfold.executor.graphs import Fuser, OperationList
from einfold.planner.form import Form
from einfold.planner.graphs.operations import Home
from einfold.program.fusion.arrays import Listing, Order, Strided
from einfold.program.fusion.contractions import Product, unrolled
from einfold.program.fusion.steps import performed, viewed
from einfold.program.fusion.support import as_einsum, is_literal, wanted_orders
from einfold.program.graph import Graph, GraphStep
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Elementwise
from einfold.program.primitives.reductions import Reduction
from einfold.program.primitives.shapes import Transpose
from einfold.program.primitives.slices import AddSlices, SetSlice, Slice

# A factor further from 1 may be what keeps a product within range, so it is applied first.
_FURTHEST_FACTOR = 2**12
_SCALABLE = "fdFD"  # The dtypes whose products are not rounded again as they are stored.

_Value = Strided | Product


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
    operations, literals = listing.operations, bytes(listing.literals)
    return OperationList(operations, listing.buffers, literals, inputs, arrays, graph.results)


class _Lowering:
    def __init__(self, graph: Graph, fuser: Fuser) -> None:
        self.listing, self._fuser = Listing(), fuser
        self.values: list[_Value] = []
        self._wanted, self._early_slices = wanted_orders(graph), _early_slices(graph)
        self._uses = graph.uses
        self._mapped = {
            n for x in graph.steps if isinstance(x.primitive, Elementwise) for n in x.operands
        }
        """The values that an elementwise step reads."""
        self._copied: dict[int, Strided] = {}

    def add(self, step: GraphStep) -> None:
        number = self.listing.origin = len(self.values)
        self.values.append(self._copied.get(number) or self._deferred(step) or self._done(step))
        if self._uses[number] > 1:
            value = self.values[number]
            value = self._array(number) if isinstance(value, Product) else value
            self.values[number] = value._replace(is_spare=False)
        for later, primitive in self._early_slices.get(number, ()):
            self._copied[later] = self.listing.copy(self._array(number).sliced(primitive.spans))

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
            return first.transposed(primitive.axes)
        match primitive.name if form.dtype.char in _SCALABLE else "":
            case "negative":
                return first.scaled(-1)
            case "multiply":
                for x, other in ((first, last), (last, first)):
                    if (factor := self._factor_in(other)) and x.form == form:
                        return x.scaled(factor)
            case "divide" if isinstance(first, Product) and first.form == form:
                return first.scaled(1 / factor) if (factor := self._factor_in(last)) else None
            case "add" if numbers[0] == numbers[1]:
                return first.scaled(2)
            case "add" if isinstance(last, Product):
                return self._accumulated(numbers[0], last, form)
            case "add" if isinstance(first, Product):
                return self._accumulated(numbers[1], first, form)
            case "subtract" if isinstance(last, Product):
                return self._accumulated(numbers[0], last.scaled(-1), form)
        return None

    def _factor_in(self, x: _Value) -> float | None:
        number = self.listing.number_in(x) if isinstance(x, Strided) else None
        if number is None or number.imag or not isfinite(number.real):
            return None
        return float(number.real)

    def _accumulated(self, number: int, product: Product | None, form: Form) -> _Value | None:
        """The product added to another value, in that value's memory."""
        if product is None or product.form != form:
            return None
        total = self._array(number)
        if self.listing.number_in(total) == 0:
            return product
        if not total.is_spare or total.form != form:
            return None
        self.listing.operations.append(product.into(total, adds=True))
        return total

    def _done(self, step: GraphStep) -> _Value:
        primitive, numbers, form = step
        order = self._wanted.get(self.listing.origin)
        if isinstance(primitive, Reduction) and not self._fuser.reduces_by_ufunc:
            return self._product(as_einsum(primitive, self.values[numbers[0]].form), numbers, form)
        if primitive.may_be_view:
            return viewed(self.listing, primitive, self._array(numbers[0]), form)
        if isinstance(primitive, Einsum):
            return self._product(primitive, numbers, form)
        # An operand that is in memory already decides the layout of those that are not.
        order = order or _order_of([self.values[n] for n in numbers], form)
        operands = [
            self._array(n, order if self.values[n].form.shape == form.shape else None)
            for n in numbers
        ]
        order = order or _order_of(operands, form)
        return performed(self.listing, primitive, operands, form, order)

    def _product(self, einsum: Einsum, numbers: Sequence[int], form: Form) -> _Value:
        is_scalable = einsum.semiring == "sum-product" and form.dtype.char in _SCALABLE
        operands, alpha = [], 1.0
        for number in numbers:
            x = self.values[number]
            if not (
                isinstance(x, Strided)
                and (is_scalable and x.dtype == form.dtype)
                and 1 / _FURTHEST_FACTOR <= abs(alpha * x.factor) <= _FURTHEST_FACTOR
            ):
                x = self._array(number)
            operands.append(x)
            alpha *= x.factor
        if (
            self.listing.origin in self._mapped
            and (is_scalable and {form.dtype} == {x.dtype for x in operands})
            and (total := unrolled(self.listing, einsum, operands, self._fuser.most_unrolled_terms))
        ):
            return total._replace(factor=alpha)
        product = Product.of(einsum, operands, form, self.listing.origin)
        return (
            product if is_scalable else self._stored(product, self._wanted.get(self.listing.origin))
        )

    def _array(self, number: int, order: Order | None = None) -> Strided:
        """The value in memory. If it is not there yet, it is laid out in `order` if that helps."""
        x = self._stored(self.values[number], self._wanted.get(number, order))
        self.values[number] = x = x._replace(is_spare=x.is_spare and self._uses[number] == 1)
        return x

    def _stored(self, x: _Value, order: Order | None) -> Strided:
        listing = self.listing
        if isinstance(x, Product):
            result = listing.new(x.form, order or x.best_order(self._fuser))
            listing.operations.append(x.into(result))
            return result
        if x.factor == 1:
            return x
        if (known := listing.number_in(x)) is not None:
            return listing.literal(known, x.form)
        result = listing.new(x.form, order or _order_of([x], x.form))
        if x.factor == -1:
            return listing.write(result, np.negative, x)
        return listing.write(result, np.multiply, x, listing.literal(x.factor, x.form))


def _order_of(operands: Sequence[_Value], form: Form) -> Order | None:
    """That of the first array with the result's axes, and at least as many distinct elements."""
    rank, count = len(form.shape), prod(form.shape)
    arrays = (x for x in operands if isinstance(x, Strided) and x.is_full)
    return next((x.order for x in arrays if len(x.shape) == rank and prod(x.shape) >= count), None)


def _early_slices(graph: Graph) -> dict[int, list[tuple[int, Slice]]]:
    """By array, the small slices of one that is also updated. They are copied at once, or each
    update in a loop would have to keep the whole array as it was."""
    forms, count = graph.forms, len(graph.inputs)
    updated = {x.operands[0] for x in graph.steps if isinstance(x.primitive, SetSlice | AddSlices)}
    slices = defaultdict(list)
    for number, (primitive, (array, *_), _) in enumerate(graph.steps, count):
        if isinstance(primitive, Slice) and array in updated:
            slices[array].append((number, primitive))
    return {
        array: own
        for array, own in slices.items()
        if 2 * sum(forms[number].nbytes for number, _ in own) <= forms[array].nbytes
    }
