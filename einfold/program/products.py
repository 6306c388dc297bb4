"""A sum of a product, as in `(x * y).sum(1)`, becomes one contraction, which stores no product."""

from einfold.program.graph import Graph, repeat, trace
from einfold.program.primitives.einsum import Einsum
from einfold.program.primitives.elementwise import Multiply
from einfold.program.primitives.shapes import reshape
from einfold.program.subscripts import has_window
from einfold.program.tracer import Tracer


def with_products_in_sums(graph: Graph) -> Graph:
    count, forms = len(graph.inputs), graph.forms
    uses = graph.uses
    factors = {
        number: product.operands
        for number, (einsum, (summed, *others), form) in enumerate(graph.steps, count)
        if isinstance(einsum, Einsum)
        and not (others or einsum.may_be_view or has_window(einsum.subscripts.axes))
        and (einsum.semiring == "sum-product" and form.dtype.char in "fdFD")
        and (summed >= count and uses[summed] == 1)
        and isinstance((product := graph.steps[summed - count]).primitive, Multiply)
    }
    if not factors:
        return graph

    def function(*inputs: Tracer) -> list[Tracer]:
        values = list(inputs)
        for number, step in enumerate(graph.steps, count):
            if number not in factors:
                values.append(repeat(step, [values[n] for n in step.operands]))
                continue
            assert isinstance(step.primitive, Einsum)
            (term,), output, _ = step.primitive.subscripts
            whole, terms, operands = forms[step.operands[0]].shape, [], []
            for x in map(values.__getitem__, factors[number]):
                axes = [n for n in range(-x.ndim, 0) if x.shape[n] == whole[n]]
                terms.append(tuple(term[n] for n in axes))
                operands.append(reshape(x, [x.shape[n] for n in axes]))
            values.append(step.primitive.over(terms, output, operands))
        return [values[number] for number in graph.outputs]

    return trace(function, graph.inputs).graph
